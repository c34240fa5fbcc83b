// ggml's block-quantized formats. A quantized tensor is its bytes, as uint8, under the op `dequantize`.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace gradloom {

inline constexpr int64_t kLongestBlock = 256;

struct QuantizedFormat {
  std::string_view name;
  int64_t block_length, block_bytes;
  // What one block means. The kernels are tested against this.
  void (*expand)(const uint8_t* block, float* values);

  int64_t bytes_of(int64_t values) const { return values / block_length * block_bytes; }
  int64_t values_in(int64_t bytes) const { return bytes / block_bytes * block_length; }
};

// Ops, and so saved graphs, name a format by its position here. A new one goes last.
std::span<const QuantizedFormat> quantized_formats();
int64_t quantized_format_named(std::string_view name);

}  // namespace gradloom
