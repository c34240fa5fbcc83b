// Counter-based random numbers: a value depends on its key and index alone, so every backend and thread count agrees.
#pragma once

#include <cstdint>

namespace gradloom {

// The finalizer of SplitMix64.
constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

constexpr uint64_t random_key(uint64_t seed, uint64_t counter, uint64_t stream) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15u;
  return mix64(mix64(mix64(seed + kGolden) + counter + kGolden) + stream + kGolden);
}

// In [0, 1). Only 32-bit arithmetic, so that it vectorizes.
[[gnu::always_inline]] constexpr float random_unit(uint64_t key, uint64_t index) {
  uint32_t x = static_cast<uint32_t>(index) + static_cast<uint32_t>(key);
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  x = (x ^ (x >> 16)) + static_cast<uint32_t>(key >> 32) + static_cast<uint32_t>(index >> 32);
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return static_cast<float>(static_cast<int32_t>(x >> 8)) * 0x1p-24f;
}

}  // namespace gradloom
