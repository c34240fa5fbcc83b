#include "gradloom/files/weights.h"

#include <cstring>

#include "gradloom/core/leaves.h"
#include "gradloom/core/quantized.h"
#include "gradloom/core/system.h"
#include "gradloom/files/leaf_data.h"
#include "gradloom/ops/quantized.h"

namespace gradloom {
namespace {

// A tensor that cannot keep its dtype is stored wider, and this key plus its name gives the dtype back.
const std::string kDTypeKey = "gradloom.dtype.";

template <class Stored, class Element>
Tensor converted(const ContextPtr& context, const gguf::StoredTensor& stored, DType dtype) {
  std::vector<Element> values(stored.data.size() / sizeof(Stored));
  for (size_t i = 0; i < values.size(); ++i) {
    Stored value;
    std::memcpy(&value, &stored.data[i * sizeof value], sizeof value);
    values[i] = static_cast<Element>(value);
  }
  return make_constant(context, stored.shape, dtype, values.data());
}

Tensor constant_from(const ContextPtr& context, const gguf::StoredTensor& stored, std::string_view original,
                     const os::MappedFile& file) {
  const auto as_stored = [&](DType dtype, const Shape& shape) {
    return gguf::leaf_from(context, kConstant, {dtype, shape}, stored.data, file.data);
  };
  if (stored.type == "f64") return converted<double, float>(context, stored, DType::Float32);
  if (stored.type == "i8") {
    return original == "bool" ? as_stored(DType::Bool, stored.shape)
                              : converted<int8_t, int32_t>(context, stored, DType::Int32);
  }
  if (stored.type == "i16") {
    return original == "uint8" ? converted<int16_t, uint8_t>(context, stored, DType::UInt8)
                               : converted<int16_t, int32_t>(context, stored, DType::Int32);
  }
  for (const DType dtype : {DType::Int32, DType::Int64, DType::Float16, DType::BFloat16, DType::Float32}) {
    if (stored.type == gguf::type_of(dtype)) return as_stored(dtype, stored.shape);
  }
  Shape blocks = stored.shape;
  blocks.back() = quantized_formats()[quantized_format_named(stored.type)].bytes_of(blocks.back());
  return dequantize(as_stored(DType::UInt8, blocks), stored.type);
}

}  // namespace

Weights load_weights(const ContextPtr& context, const std::filesystem::path& path) {
  if (!context) fail("load_weights: no context was given");
  const os::MappedFile mapped = os::map_file(path);
  gguf::File file = gguf::parse({mapped.data.get(), static_cast<size_t>(mapped.bytes)});
  Weights weights{.metadata = std::move(file.metadata)};
  for (const gguf::StoredTensor& stored : file.tensors) {
    const auto key = weights.metadata.extract(kDTypeKey + stored.name);
    const std::string original = key && key.mapped().strings.size() == 1 ? key.mapped().strings[0] : "";
    weights.tensors[stored.name] = constant_from(context, stored, original, mapped).set_name(stored.name);
  }
  return weights;
}

void save_weights(const std::filesystem::path& path, const Weights& weights) {
  gguf::File file{.metadata = weights.metadata};
  file.metadata.emplace(gguf::kArchitectureKey, GgufValue::of("gradloom"));
  Tensors sources;
  for (const auto& [name, tensor] : weights.tensors) {
    if (!tensor) fail("save_weights: the tensor ", gguf::excerpt(name), " is undefined");
    std::string_view type = tensor.dtype() == DType::UInt8 ? "i16" : gguf::type_of(tensor.dtype());
    if (tensor.dtype() <= DType::UInt8) file.metadata[kDTypeKey + name] = GgufValue::of(text(tensor.dtype()));
    if (tensor.made_by(kDequantize)) {
      type = quantized_formats()[tensor.attrs().one("format")].name;
      file.metadata.emplace("general.quantization_version", GgufValue::of_integer(2));
    }
    file.tensors.push_back({name, type, tensor.shape()});
    sources.push_back(tensor.made_by(kDequantize) ? tensor.input(0) : tensor);
  }
  gguf::write_file(path, [&](const gguf::Sink& sink) {
    const gguf::Sink widening = [&](const void* data, size_t count) {
      const auto* bytes = static_cast<const uint8_t*>(data);
      sink(std::vector<int16_t>(bytes, bytes + count).data(), count * sizeof(int16_t));
    };
    gguf::write(file, sink,
                [&](size_t i) { gguf::write_value(sources[i], file.tensors[i].type == "i16" ? widening : sink); });
  });
}

}  // namespace gradloom
