// Pooling over one channels-last image, a vector of channels at a time.
#pragma once

#include "gradloom/backends/cpu/isa/math.h"

namespace gradloom::cpu {
namespace {

// A window's taps. The four of a 2x2 window stay in registers, and their loops unroll.
struct FourTaps {
  static constexpr int64_t count = 4;
  int64_t offsets[4];
};

struct AnyTaps {
  int64_t count;
  const int64_t* offsets;
};

// Calls body(image offset, pooled offset, taps, access) for each vector of channels of each window.
template <class Body>
INLINE void for_each_window(const Pooling& pooling, Body body) {
  const int64_t channels = pooling.channels, window_step = pooling.window_step;
  for (int64_t i = 0; i < pooling.group_count; ++i) {
    const WindowGroup group = pooling.groups[i];
    const auto visit = [&](const auto taps) INLINED {
      for (int64_t w = 0; w < group.windows; ++w) {
        for_each_vector(channels, [&](int64_t c, auto access) INLINED {
          body(group.image_offset + w * window_step + c, group.pooled_offset + w * channels + c, taps, access);
        });
      }
    };
    if (group.tap_count == 4)
      visit(FourTaps{{group.taps[0], group.taps[1], group.taps[2], group.taps[3]}});
    else
      visit(AnyTaps{group.tap_count, group.taps});
  }
}

// The tap of each channel's winner.
INLINE IntVec winners(const float* window, const auto& taps, auto access) {
  Vec best = taps.count ? access.load(window + taps.offsets[0]) : Vec{};
  IntVec winner{};
  for (int32_t t = 1; t < taps.count; ++t) {
    const Vec value = access.load(window + taps.offsets[t]);
    const IntVec wins = (value > best) | (value != value);
    best = wins ? value : best;
    winner = wins ? IntVec{} + t : winner;
  }
  return winner;
}

void max_pool(const Pooling& pooling, const float* images, float* pooled) {
  for_each_window(pooling, [=](int64_t from, int64_t to, const auto& taps, auto access) INLINED {
    Vec best = splat(-kInfinity);
    IntVec saw_nan{};
    for (int64_t t = 0; t < taps.count; ++t) {
      const Vec value = access.load(images + from + taps.offsets[t]);
      best = at_least(best, value);
      saw_nan |= value != value;
    }
    access.store(pooled + to, from_bits(bits_of(best) | saw_nan));  // All ones is a NaN.
  });
}

void max_pool_pick(const Pooling& pooling, const float* values, const float* images, float* pooled) {
  for_each_window(pooling, [=](int64_t from, int64_t to, const auto& taps, auto access) INLINED {
    const IntVec winner = winners(images + from, taps, access);
    Vec picked{};
    for (int32_t t = 0; t < taps.count; ++t)
      picked = winner == t ? access.load(values + from + taps.offsets[t]) : picked;
    access.store(pooled + to, picked);
  });
}

INLINE void deposit(float* out, Vec share, bool accumulates, auto access) {
  access.store(out, accumulates ? access.load(out) + share : share);
}

void max_pool_grad(const Pooling& pooling, const float* pooled, const float* images, float* out) {
  const bool accumulates = pooling.accumulates;
  for_each_window(pooling, [=](int64_t from, int64_t to, const auto& taps, auto access) INLINED {
    const IntVec winner = winners(images + from, taps, access);
    const Vec gradient = access.load(pooled + to);
    for (int32_t t = 0; t < taps.count; ++t)
      deposit(out + from + taps.offsets[t], winner == t ? gradient : Vec{}, accumulates, access);
  });
}

void sum_pool(const Pooling& pooling, const float* images, float* pooled) {
  const float scale = pooling.scale;
  for_each_window(pooling, [=](int64_t from, int64_t to, const auto& taps, auto access) INLINED {
    Vec total{};
    for (int64_t t = 0; t < taps.count; ++t) total += access.load(images + from + taps.offsets[t]);
    total *= scale;
    if (__builtin_expect(any_nan(total * 0), 0)) {  // The sum may have overflowed where the average does not.
      Vec shares{};
      for (int64_t t = 0; t < taps.count; ++t) shares += access.load(images + from + taps.offsets[t]) * scale;
      total = magnitude(total) < kInfinity ? total : shares;
    }
    access.store(pooled + to, total);
  });
}

void sum_pool_grad(const Pooling& pooling, const float* pooled, float* out) {
  const float scale = pooling.scale;
  const bool accumulates = pooling.accumulates;
  for_each_window(pooling, [=](int64_t from, int64_t to, const auto& taps, auto access) INLINED {
    const Vec share = access.load(pooled + to) * scale;
    for (int64_t t = 0; t < taps.count; ++t) deposit(out + from + taps.offsets[t], share, accumulates, access);
  });
}

}  // namespace
}  // namespace gradloom::cpu
