// The kernels for quantized weights. They are compiled once more for each kind of integer dot product, so, like
// kernels.h, this header holds no inline function.
#pragma once

#include "gradloom/backends/cpu/isa/kernels.h"

namespace gradloom::cpu {

// Values that share a scale when they are rounded to 8 bits.
inline constexpr int64_t kGroupLength = 32;
// The most values of a row that are unpacked at once: a panel of this depth stays in the level-1 cache.
inline constexpr int64_t kMostPanelDepth = 768;

// One group of a row of x, rounded. Each pair has the whole group's value, and then that of its first half.
struct RoundedGroup {
  int8_t codes[kGroupLength];
  float scale;
  int32_t starts[2];  // Integer sums start from these, which cancel the offset of the panel's codes.
  float sums[2];
};

// Rows of blocks.
struct BlockRows {
  const uint8_t* data;
  int64_t rows, stride, values;
};

// c = x @ panel, or c += that. x is tiles of `mr` rows, with the rows of each group side by side.
struct PanelArgs {
  const RoundedGroup* x;
  int64_t tile_stride, rows, groups;
  const std::byte* panel;
  float* c;
  int64_t c_stride, columns;
  bool accumulates;
  // The blocks that will be unpacked next, and the bytes of each row. They are fetched meanwhile.
  BlockRows next;
  int64_t next_bytes;
};
using PanelKernel = void (*)(const PanelArgs&);

struct FormatKernels {
  // To row-major floats, exactly.
  void (*expand)(const BlockRows&, float* out, int64_t out_stride);
  // Each row times one row of x from `round_for_dots`.
  void (*dots)(const BlockRows&, const std::byte* x, float* out);
  // Up to `nr` rows become the columns of a panel of 8-bit codes, with the same values.
  void (*pack_rows)(const BlockRows&, std::byte* panel);
  PanelKernel multiply_panel;
};

struct QuantizedKernels {
  const Named<const FormatKernels*>* formats;
  int64_t mr, nr;
  // A strip is the values that are decoded together. A row for `dots` and a panel take so many bytes for each.
  int64_t strip_length, dots_strip_bytes, panel_strip_bytes;
  void (*round_for_dots)(const float* x, int64_t count, std::byte* out);
  // Writes every `mr`th group.
  void (*round_for_panels)(const float* x, int64_t count, RoundedGroup* out);
  // Rounds a group's rows of `nr` floats to 8 bits, and makes them that group of a panel.
  void (*round_columns)(const float* rows, int64_t stride, int64_t group, std::byte* panel);
  PanelKernel multiply_rounded_panel;
};

}  // namespace gradloom::cpu
