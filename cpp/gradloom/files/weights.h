// Named tensors in a GGUF file, as Python's gl.save and gl.load have them.
#pragma once

#include <filesystem>

#include "gradloom/core/tensor.h"
#include "gradloom/files/gguf.h"

namespace gradloom {

struct Weights {
  std::map<std::string, Tensor, std::less<>> tensors;
  Metadata metadata{};
};

// The tensors are constants, and on the CPU the large ones stay in the mapped file. Quantized ones stay quantized and
// act as float32. int8 and int16 become int32, and float64 becomes float32. Throws FormatError or
// std::filesystem::filesystem_error.
Weights load_weights(const ContextPtr& context, const std::filesystem::path& path);
// Takes any tensors, and stores a result of dequantize() as its blocks. A failed save leaves the old file.
void save_weights(const std::filesystem::path& path, const Weights& weights);

}  // namespace gradloom
