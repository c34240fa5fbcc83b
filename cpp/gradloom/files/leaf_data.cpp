#include "gradloom/files/leaf_data.h"

#include "gradloom/core/host_buffer.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/system.h"
#include "gradloom/plan/reading.h"

namespace gradloom::gguf {
namespace {

// A file with only small constants is then not held open, and Windows lets it be replaced.
constexpr size_t kLeastSharedBytes = 64 << 10;
constexpr int64_t kElementsPerPiece = 1 << 20;

}  // namespace

Tensor leaf_from(const ContextPtr& context, const OpDef& role, const TensorType& type, Bytes data,
                 const std::shared_ptr<const std::byte>& owner) {
  const std::string backend = context->backend().name();
  const bool is_aligned = reinterpret_cast<uintptr_t>(data.data()) % alignof(int64_t) == 0;
  if (owner && &role == &kConstant && data.size() >= kLeastSharedBytes && is_aligned &&
      (backend == "cpu" || backend == "reference")) {
    const auto buffer = std::make_shared<HostBuffer>(const_cast<std::byte*>(data.data()), data.size(),
                                                     std::const_pointer_cast<std::byte>(owner));
    return leaf_over(context, role, Storage::adopt(*context, type.dtype, Layout::row_major(type.shape), buffer, true));
  }
  const Tensor leaf = make_leaf(context, role, type.shape, type.dtype);
  if (type.dtype != DType::Bool) {
    leaf.storage().write(data.data());
    return leaf;
  }
  // Kernels count on a bool being 0 or 1.
  std::vector<uint8_t> truths(data.size());
  std::ranges::transform(data, truths.begin(), [](std::byte value) { return value != std::byte{0}; });
  leaf.storage().write(truths.data());
  return leaf;
}

void write_value(const Tensor& tensor, const Sink& sink) {
  const int64_t total = tensor.count();
  const bool is_in_order = tensor.op().kind == OpKind::Leaf && tensor.storage().layout().is_row_major();
  // In pieces, so that a large tensor is not in memory twice.
  const int64_t piece = is_in_order ? std::min(total, kElementsPerPiece) : total;
  const HostBuffer values(byte_size(tensor.dtype(), piece));
  for (int64_t start = 0; start < total; start += piece) {
    const int64_t count = std::min(piece, total - start);
    if (is_in_order)
      tensor.storage().read(values.data(), start, count);
    else
      read_tensor(tensor, values.data());
    sink(values.data(), byte_size(tensor.dtype(), count));
  }
}

void write_file(const std::filesystem::path& path, const std::function<void(const Sink&)>& write) {
  os::replace_file(path, [&](std::ostream& stream) {
    write([&](const void* data, size_t bytes) { stream.write(static_cast<const char*>(data), bytes); });
  });
}

}  // namespace gradloom::gguf
