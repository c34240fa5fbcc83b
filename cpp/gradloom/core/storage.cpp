#include "gradloom/core/storage.h"

#include <cstring>
#include <utility>

#include "gradloom/core/errors.h"
#include "gradloom/core/host_buffer.h"

namespace gradloom {
namespace {

template <class Item>
void copy_items(const std::byte* source, Layout from, std::byte* destination, Layout to) {
  const int64_t last = from.rank() - 1, length = from.shape[last];
  const int64_t from_step = from.strides[last] * sizeof(Item), to_step = to.strides[last] * sizeof(Item);
  from.shape[last] = 1;
  Ints index(from.rank());
  do {
    const std::byte* in = source + offset_of(from, index) * sizeof(Item);
    std::byte* out = destination + offset_of(to, index) * sizeof(Item);
    for (int64_t i = 0; i < length; ++i) std::memcpy(out + i * to_step, in + i * from_step, sizeof(Item));
  } while (advance(index, from.shape));
}

// Copies between two non-empty layouts of one shape, in the destination's order.
void rearrange(const void* source, const Layout& from, void* destination, const Layout& to, DType dtype) {
  const int64_t size = item_size(dtype);
  const auto copy = size == 1   ? copy_items<uint8_t>
                    : size == 2 ? copy_items<uint16_t>
                    : size == 4 ? copy_items<uint32_t>
                                : copy_items<uint64_t>;
  const Ints order = to.order();
  copy(static_cast<const std::byte*>(source), from.permute(order), static_cast<std::byte*>(destination),
       to.permute(order));
}

}  // namespace

Storage::Storage(Context& context, DType dtype, Layout layout, std::shared_ptr<Buffer> buffer)
    : context_(context),
      dtype_(dtype),
      layout_(std::move(layout)),
      count_(layout_.count()),
      row_major_(layout_.is_row_major()),
      buffer_(std::move(buffer)) {}

Storage::~Storage() { context_.untrack(this); }

std::shared_ptr<Storage> Storage::create(Context& context, DType dtype, const Shape& shape) {
  check_shape("tensor", shape);
  const auto held = context.lock();
  auto storage = std::make_shared<Storage>(context, dtype, Layout::row_major(shape),
                                           context.backend().allocate(byte_size(dtype, element_count(shape))));
  context.track(storage);
  return storage;
}

std::shared_ptr<Storage> Storage::adopt(Context& context, DType dtype, Layout layout, std::shared_ptr<Buffer> buffer,
                                        bool is_constant) {
  check_shape("tensor", layout.shape);
  if (layout.strides.size() != layout.shape.size() || !layout.is_dense()) {
    fail("memory of shape ", show(layout.shape), " and strides ", show(layout.strides), " has gaps or repeats");
  }
  const auto held = context.lock();
  auto storage = std::make_shared<Storage>(context, dtype, std::move(layout), std::move(buffer));
  storage->mark_changed();
  storage->shared_ = !is_constant;
  storage->is_constant_ = is_constant;
  context.track(storage);
  return storage;
}

void Storage::check_range(int64_t start, int64_t count) const {
  if (start < 0 || count < 0 || start > count_ || count > count_ - start) {
    fail<IndexError>(count, " elements from offset ", start, " do not fit a tensor of shape ", show(layout_.shape));
  }
}

void Storage::write(const void* source, int64_t start, int64_t count) {
  check_range(start, count);
  const auto held = context_.lock();
  mark_changed();
  if (row_major_) return buffer_->write(byte_size(dtype_, start), source, byte_size(dtype_, count));
  const int64_t bytes = byte_size(dtype_, count_);
  HostBuffer logical(count == count_ ? 0 : bytes), physical(bytes);
  if (count != count_) {
    read(logical.data());
    logical.write(byte_size(dtype_, start), source, byte_size(dtype_, count));
    source = logical.data();
  }
  rearrange(source, Layout::row_major(layout_.shape), physical.data(), layout_, dtype_);
  buffer_->write(0, physical.data(), bytes);
}

void Storage::read(void* destination, int64_t start, int64_t count) const {
  check_range(start, count);
  const auto held = context_.lock();
  if (row_major_) return buffer_->read(byte_size(dtype_, start), destination, byte_size(dtype_, count));
  const int64_t bytes = byte_size(dtype_, count_);
  HostBuffer logical(count == count_ ? 0 : bytes), physical(bytes);
  buffer_->read(0, physical.data(), bytes);
  rearrange(physical.data(), layout_, count == count_ ? destination : logical.data(), Layout::row_major(layout_.shape),
            dtype_);
  if (count != count_) logical.read(byte_size(dtype_, start), destination, byte_size(dtype_, count));
}

void Storage::clear() {
  const auto held = context_.lock();
  mark_changed();
  buffer_->clear();
}

void Storage::discard() {
  const auto held = context_.lock();
  if (shared_ || is_constant_ || !has_value_ || !buffer_->discard()) return;
  mark_changed();
  has_value_ = false;
}

void Storage::mark_changed() {
  if (is_constant_) fail("a tensor of shape ", show(layout_.shape), " lies in read-only memory, and cannot be written");
  ++version_;
  has_value_ = true;
  if (std::exchange(is_watched_, false)) context_.memos().clear();
}

void Storage::prefer_order(const Ints& order) {
  const auto held = context_.lock();
  if (shared_ || is_constant_ || buffer_.use_count() > 1 || layout_.is_dense_in(order)) return;
  const Layout wanted = Layout::dense(layout_.shape, order);
  if (has_value_) {
    const int64_t bytes = byte_size(dtype_, count_);
    HostBuffer before(bytes), after(bytes);
    buffer_->read(0, before.data(), bytes);
    rearrange(before.data(), layout_, after.data(), wanted, dtype_);
    buffer_->write(0, after.data(), bytes);
  }
  layout_ = wanted;
  row_major_ = layout_.is_row_major();
}

std::shared_ptr<Buffer> Storage::share() {
  const auto held = context_.lock();
  if (is_constant_) return buffer_;
  shared_ = true;
  mark_changed();
  return buffer_;
}

}  // namespace gradloom
