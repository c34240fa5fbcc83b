// The kernels that are compiled once per instruction set. They work on raw pointers and know nothing of plans.
//
// The kernels' source includes this header, so it holds no inline function: the linker could pick a copy that was
// compiled for an instruction set which the machine lacks.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradloom::cpu {

inline constexpr int kMaxWidth = 16, kRepeated = 32, kMaxMR = 8, kMaxTileVectors = 4;
// The sums that skinny_by_rows keeps on its stack.
inline constexpr int kMostSkinnySums = 16 << 10;
// KR: a group of this many steps along K has its elements of a side by side, so that one offset finds them all.
inline constexpr int kKR = 4;

// How a micro-kernel finds a's elements. The instructions that this takes cost little on a core of one's own, but up to
// a fifth of the speed on one that is shared with another hardware thread.
enum class AAccess {
  Indexed,  // One offset per element.
  Grouped,  // One offset per KR elements.
  Packed,   // In panels of MR rows, which have their first groups side by side, then their second, and so on.
};

// What happens to a product's sums before they are stored, in this order. Null parts are skipped.
struct Epilogue {
  const float* addend = nullptr;  // Laid out like the output, which it may be.
  const float* bias = nullptr;    // One per column.
  bool relu = false;
  const float* gate = nullptr;  // Laid out like the output; zeroes it where this is not positive.
};

// c[c_rows[i] + j] = sum over p of a[a_rows[i] + a_columns[p]] * b[p * b_stride + j], for i < m, j < n and p < k. The
// offset tables make one kernel serve plain and transposed matrices and every kind of convolution, with no copy of the
// patches.
struct GemmArgs {
  const float* a;
  const int64_t *a_rows, *a_columns;
  AAccess a_access;  // The best that a allows.
  const float* b;
  int64_t b_stride;
  const int64_t* b_rows;  // Channelwise only, in place of b_stride.
  float* c;
  const int64_t* c_rows;
  int64_t m, n, k;
  Epilogue epilogue;
  // What the next call will need from far memory: for every KR steps, two lines are fetched and this advances by the
  // step.
  const char* prefetch;
  int64_t prefetch_step;
};
using MicroKernel = void (*)(const GemmArgs&);

struct SparseEntry {
  float value;
  int32_t row;  // The offset of the row of b that it multiplies.
};

// Row i of c is the sum over the entries from starts[i] to starts[i + 1]. The rows of b and c have room for
// whole vectors, of which there are at most kMostSparseVectors. Rows of c may overlap if the sums are added to them.
inline constexpr int kMostSparseVectors = 12;
struct SparseBlock {
  const SparseEntry* entries;
  const int32_t* starts;
  int64_t rows;
  const float* b;
  int64_t columns;
  float* c;
  int64_t c_stride;
  bool accumulates;
  const void* const* upcoming;  // Cache lines to fetch meanwhile.
  int64_t upcoming_per_row;
};

// A matrix of any element type; strides count elements.
struct Grid {
  void* data;
  int64_t row_stride, column_stride;
};

// Neighbouring pooling windows with the same taps. Offsets count floats within one image.
struct WindowGroup {
  int64_t image_offset, pooled_offset, windows;
  const int64_t* taps;
  int64_t tap_count;
};

struct Pooling {
  const WindowGroup* groups;
  int64_t group_count, channels, window_step;
  bool accumulates;  // In a gradient: windows overlap or leave gaps, and the output starts as zeros.
  float scale;
};

// A value of a map. Element i is at index i & mask, so a mask of 0 repeats the first, of which there
// are then kRepeated copies.
struct MapValue {
  const void* data;
  int64_t mask;
};

// Floats and booleans are held as float32, and integers as int64.
using MapFunction = void (*)(void* out, const MapValue& a, const MapValue& b, const MapValue& c, int64_t count);
using CopyFunction = void (*)(const Grid& from, const Grid& to, int64_t rows, int64_t columns);
// Folds each of `rows` rows, which follow each other, to one element.
using FoldFunction = void (*)(void* out, const void* in, int64_t rows, int64_t columns);
using RowFunction = void (*)(const float* in, float* out, int64_t rows, int64_t columns, float epsilon);

// Reads a square of pixels, whose offsets are `pixels`, and writes whole vectors of each transformed value.
using WinogradTransform = void (*)(const float* images, const int64_t* pixels, int64_t channels, float* points,
                                   int64_t point_stride);

// Winograd's F(m x m, 3 x 3), over contiguous channels. The (m + 2)^2 transformed values lie `point_stride` apart, and
// a pixel with a negative offset lies outside the image.
struct Winograd {
  // One input channel's nine taps, for `width` columns of a panel.
  void (*filter)(const float* taps, int64_t tap_stride, int64_t width, float* points, int64_t point_stride);
  WinogradTransform input, result_gradient;
  // Each applies the epilogue, and stores at the offsets c_rows: a tile's pixels, or the nine taps.
  void (*output)(const float* points, int64_t point_stride, const GemmArgs& args);
  void (*filter_gradient)(const float* points, int64_t point_stride, const GemmArgs& args);
};

using SkinnyKernel = void (*)(const Grid& a, const Grid& b, const Grid& c, int64_t m, int64_t n, int64_t k);

// Attention takes this many keys at a time, and in decoding, this many queries.
inline constexpr int kKeyBlock = 48, kFewQueries = 4;

// Row i is head i % group at position i / group. Strides count elements.
struct HeadRows {
  void* data;
  int64_t position_stride, head_stride;
};

// One head of keys and values, and the `group` heads of queries that use it.
struct AttentionHead {
  HeadRows query, key, value, start, end, result, log_sum;
  int64_t group, keys, width, value_width;
  float scale;
};

// For one head of queries, whose `result` is the result's gradient. Those of keys and values are added to.
struct AttentionGradients {
  HeadRows along_result, query, key, value;
};

// For one type of keys and values.
struct AttentionKernels {
  // Up to Kernels::query_tile rows from `first` on.
  void (*tile)(const AttentionHead&, int64_t first, int64_t count, float* scratch);
  // All `count` rows, over one part of their keys. Each row gets its weighted sum, its peak score and its total weight.
  void (*part)(const AttentionHead&, int64_t count, int64_t part, int64_t parts, float* partials);
};

// The kernels that read b as it is stored, for one type of element.
struct OperandKernels {
  // Copies b[b_rows[p] + j * column_stride] to float32 panels of [k][nr], `panel_stride` apart, padded with zeros.
  void (*pack_b)(float* out, int64_t panel_stride, int64_t nr, const void* b, const int64_t* b_rows,
                 int64_t column_stride, int64_t k, int64_t n);
  // Products of a few float32 rows, with no packing. The first wants b's rows contiguous, and at most 16 rows and
  // kMostSkinnySums results. The second wants a's rows and b's columns contiguous. Both overwrite c.
  SkinnyKernel skinny_by_rows, skinny_by_dots;
};

template <class Function>
struct Named {
  const char* name;  // Null ends a list.
  Function function;
};

struct QuantizedKernels;

// What a set of micro-kernels multiplies. The sets that are not plain have nothing but those, and their packing.
enum class Packing {
  Plain,
  Pairs,  // Both operands are rounded to bfloat16, with two steps along K in a float's room. They count as one step.
  Quads,  // b has the KR steps of a group side by side, for each column. a must be grouped.
};

struct Kernels {
  const char* name;
  int width;  // Columns in a vector.
  Packing packing = Packing::Plain;

  // micro_kernel[v - 1][r - 1] computes tiles of r rows by at most v vectors; m is a multiple of r.
  int tile_vectors;         // The largest v.
  int mr[kMaxTileVectors];  // The largest r for each v.
  MicroKernel micro_kernel[kMaxTileVectors][kMaxMR];
  // With the largest r, for a k of one or more whole groups. The second also needs b_stride to be v vectors.
  MicroKernel grouped_micro_kernel[kMaxTileVectors], packed_micro_kernel[kMaxTileVectors];
  // Each column has its own a: a[a_rows[i] + a_columns[p] + j].
  MicroKernel channelwise;
  // Copies a to out[out_rows[i] + p / KR * group_step + p % KR]. Pair p goes to out[out_rows[i] + p * group_step],
  // where either the pairs or the rows are neighbours.
  void (*pack_a)(const GemmArgs& args, float* out, const int64_t* out_rows, int64_t group_step);
  OperandKernels float32, float16, bfloat16;

  // False if any is infinite or NaN, and also if their sum overflows. No zero may be skipped beside those.
  bool (*all_finite)(const float* values, int64_t count);
  // Lists each row of `values` after the entries that `starts[0]` counts, and sets the following starts. Column j
  // multiplies the row of b at `b_rows[j]`. The entries need room for a vector more.
  void (*list_nonzeros)(const float* values, int64_t stride, int64_t rows, int64_t columns, const int32_t* b_rows,
                        bool keeps_zeros, SparseEntry* entries, int32_t* starts);
  void (*sparse_rows)(const SparseBlock&);

  Winograd winograd[2];  // For m = 2 and 4.

  const Named<MapFunction>*float_maps, *integer_maps;
  const Named<FoldFunction>*float_folds, *integer_folds;
  // By DType: from memory to the way that a map holds values, and back.
  CopyFunction load[7], store[7];
  CopyFunction store_floats_as_int32;

  void (*max_pool)(const Pooling&, const float* images, float* pooled);
  void (*max_pool_pick)(const Pooling&, const float* values, const float* images, float* pooled);
  void (*max_pool_grad)(const Pooling&, const float* pooled, const float* images, float* out);
  void (*sum_pool)(const Pooling&, const float* images, float* pooled);
  void (*sum_pool_grad)(const Pooling&, const float* pooled, float* out);

  RowFunction softmax, log_softmax, standardize;
  // Returns the row's scale. The weight may be null.
  float (*rms_norm)(const float* row, const float* weight, int64_t columns, float epsilon, float* out);
  // Minus each row's log-softmax at its label, or 0 where that is `ignored`.
  void (*label_losses)(const float* in, const int64_t* labels, int64_t ignored, float* out, int64_t rows,
                       int64_t columns);
  int64_t (*arg_extreme)(const float* row, int64_t columns, bool largest);
  void (*random)(float* out, uint64_t key, int64_t first, int64_t count);

  int query_tile;
  AttentionKernels attend_float32, attend_float16;
  void (*join_parts)(const AttentionHead&, int64_t count, int64_t parts, const float* partials, int64_t part_stride);
  void (*attention_grad_tile)(const AttentionHead&, const AttentionGradients&, int64_t first, int64_t count,
                              float* scratch);
  void (*rotate)(const float* x, const float* cos, const float* sin, int64_t pairs, bool interleaved, float* out);

  // Runs nothing but independent multiply-adds, and returns the number of floating-point operations.
  double (*spin_fma)(int64_t iterations);

  // Like the name, these are set when the machine's instruction sets are listed.
  const QuantizedKernels* quantized;
  const Kernels *pairs, *quads;  // Null if there are none.
};

}  // namespace gradloom::cpu
