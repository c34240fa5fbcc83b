// Float32 arrays to and from the blocks of ggml's quantized formats.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace gradloom {

// Those that quantize_blocks can write.
std::vector<std::string_view> encoded_formats();

// Writes whole blocks in the named format. Throws if a value is NaN or too large for it.
void quantize_blocks(std::string_view format, std::span<const float> values, std::span<uint8_t> blocks);
void expand_blocks(std::string_view format, std::span<const uint8_t> blocks, std::span<float> values);

}  // namespace gradloom
