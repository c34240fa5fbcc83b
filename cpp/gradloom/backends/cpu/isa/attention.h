// Attention without a matrix of scores: keys are taken a block at a time, with a running softmax.
#pragma once

#include "gradloom/backends/cpu/isa/micro_kernels.h"

namespace gradloom::cpu {
namespace {

// A tile's queries lie along the lanes. The softmax then needs no sums across lanes, and keys and values are read in
// the order in which they are stored.
constexpr int kQueryVectors = kWidth == 16 ? 4 : 2, kQueryTile = kQueryVectors * kWidth;
constexpr float kLowest = -__FLT_MAX__;

INLINE int64_t padded(int64_t width) { return (width + kQueryTile - 1) / kQueryTile * kQueryTile; }
INLINE int64_t within(int64_t value, int64_t most) { return value < 0 ? 0 : smaller(value, most); }

// For x up to about 0. Weights too small to count are 0, as subnormal ones would slow the products down.
INLINE Vec softmax_weight(Vec x) {
  const auto [fraction, exponent] = split_exponential(at_least(x, splat(-60)));
  return x < -60 ? Vec{} : power_of_two(exponent) * fraction + power_of_two(exponent);
}

template <class Element>
INLINE Element* row_of(const HeadRows& rows, int64_t group, int64_t row) {
  return static_cast<Element*>(rows.data) + row / group * rows.position_stride + row % group * rows.head_stride;
}

// The keys that the queries in kVectors vectors of lanes see, and those that any and all of them see.
template <int kVectors>
struct KeyBounds {
  // `row_in(lane)` is negative for a lane without a query.
  INLINE KeyBounds(const AttentionHead& head, auto row_in) {
    for (int lane = 0; lane < kVectors * kWidth; ++lane) {
      const int64_t row = row_in(lane);
      const int64_t first = row < 0 ? 0 : within(*row_of<int64_t>(head.start, head.group, row), head.keys);
      const int64_t last = row < 0 ? 0 : within(*row_of<int64_t>(head.end, head.group, row), head.keys);
      start[lane / kWidth][lane % kWidth] = static_cast<int32_t>(first);
      end[lane / kWidth][lane % kWidth] = static_cast<int32_t>(last);
      if (row < 0) continue;
      if (first > all_start) all_start = first;
      all_end = smaller(all_end, last);
      if (first >= last) continue;
      any_start = smaller(any_start, first);
      if (last > any_end) any_end = last;
    }
  }
  INLINE IntVec sees(int vector, IntVec key) const { return (key >= start[vector]) & (key < end[vector]); }
  INLINE bool all_see(int64_t first, int64_t count) const { return first >= all_start && first + count <= all_end; }

  IntVec start[kVectors], end[kVectors];
  int64_t any_start = INT32_MAX, any_end = 0, all_start = 0, all_end = INT32_MAX;
};

struct TileProduct {
  float* c;
  int64_t c_stride;
  const float* a;
  int64_t a_row_stride, a_step_stride;
  const float* b;
  int64_t b_stride, depth;
  const Vec* keep;  // c starts as itself times this, or as zeros if this is null.
};

template <int kRows>
INLINE void multiply_tile_rows(const TileProduct& p, int64_t first) {
  Vec sums[kRows][kQueryVectors];
  float* const c = p.c + first * p.c_stride;
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int v = 0; v < kQueryVectors; ++v) sums[r][v] =
        p.keep ? load(c + r * p.c_stride + v * kWidth) * p.keep[v] : Vec{};
  }
  const float *a = p.a + first * p.a_row_stride, *b = p.b;
  for (int64_t step = 0; step < p.depth; ++step, a += p.a_step_stride, b += p.b_stride)
    add_step(sums, b, [&](int r) INLINED { return a[r * p.a_row_stride]; });
  UNROLLED for (int r = 0; r < kRows; ++r) {
    UNROLLED for (int v = 0; v < kQueryVectors; ++v) store(c + r * p.c_stride + v * kWidth, sums[r][v]);
  }
}

// c = a @ b, for kQueryTile columns.
[[gnu::noinline]] void multiply_tile(const TileProduct& given, int64_t rows) {
  const TileProduct p = given;
  int64_t row = 0;
  for (; row + 6 <= rows && rows - row != 8; row += 6) multiply_tile_rows<6>(p, row);
  for (; row + 4 <= rows; row += 4) multiply_tile_rows<4>(p, row);
  for (; row < rows; ++row) multiply_tile_rows<1>(p, row);
}

// Copies keys or values to contiguous floats, and fetches those of the next block.
template <class Element>
[[gnu::noinline]] void copy_block(const HeadRows& rows, int64_t first, int64_t count, int64_t width, float* out) {
  for (int64_t key = first; key < first + count; ++key, out += width) {
    const Element* const row = row_of<const Element>(rows, 1, key);
    for_each_vector(width, [&](int64_t i, auto access) INLINED {
      __builtin_prefetch(row + kKeyBlock * rows.position_stride + i, 0, 2);
      access.store(out + i, access.load(row + i));
    });
  }
}

// A tile of rows of some width, as [row][width] and as [width][row].
struct QueryTile {
  INLINE QueryTile(float*& scratch, int64_t size)
      : width(size), stride(padded(size)), rows(scratch), columns(rows + stride * kQueryTile) {
    scratch = columns + stride * kQueryTile;
  }

  void read(const HeadRows& source, int64_t group, int64_t first, int64_t count, float factor) const {
    for (int64_t row = 0; row < kQueryTile; ++row) {
      const float* const from = row < count ? row_of<const float>(source, group, first + row) : nullptr;
      for (int64_t i = 0; i < stride; i += kWidth)
        store(rows + row * stride + i, from && i < width ? load(from + i, smaller(width - i, kWidth)) * factor : Vec{});
    }
    for_each_square([&](int64_t row, int64_t i) {
      transpose_square(rows + row * stride + i, stride, columns + i * kQueryTile + row, kQueryTile);
    });
  }

  void clear() const { __builtin_memset(columns, 0, stride * kQueryTile * sizeof(float)); }

  // Writes the columns, each row times its factor.
  void write(const HeadRows& target, int64_t group, int64_t first, int64_t count, const Vec* factors) const {
    for_each_square([&](int64_t row, int64_t i) {
      transpose_square(columns + i * kQueryTile + row, kQueryTile, rows + row * stride + i, stride);
    });
    for (int64_t row = 0; row < count; ++row) {
      float* const to = row_of<float>(target, group, first + row);
      const float factor = factors[row / kWidth][row % kWidth];
      for_each_vector(
          width, [&](int64_t i, auto access) INLINED { access.store(to + i, load(rows + row * stride + i) * factor); });
    }
  }

  INLINE void for_each_square(auto body) const {
    for (int64_t row = 0; row < kQueryTile; row += kWidth) {
      for (int64_t i = 0; i < width; i += kWidth) body(row, i);
    }
  }

  int64_t width, stride;
  float *rows, *columns;
};

// scores[key][query] = block[key] . tile[query]
INLINE void score_block(float* scores, const float* block, int64_t keys, const QueryTile& tile) {
  multiply_tile({scores, kQueryTile, block, tile.width, 1, tile.columns, kQueryTile, tile.width, nullptr}, keys);
}

// tile[query] = tile[query] * keep + the sum of weights[key][query] * block[key]
INLINE void add_block(const QueryTile& tile, const Vec* keep, const float* weights, const float* block, int64_t keys) {
  multiply_tile({tile.columns, kQueryTile, block, 1, tile.width, weights, kQueryTile, keys, keep}, tile.width);
}

INLINE void hide_unseen(float* scores, const KeyBounds<kQueryVectors>& bounds, int64_t first, int64_t keys) {
  if (bounds.all_see(first, keys)) return;
  for (int64_t key = 0; key < keys; ++key) {
    UNROLLED for (int v = 0; v < kQueryVectors; ++v) {
      float* const at = scores + key * kQueryTile + v * kWidth;
      store(at, bounds.sees(v, IntVec{} + static_cast<int32_t>(first + key)) ? load(at) : splat(-kInfinity));
    }
  }
}

template <class Element>
void attend_tile(const AttentionHead& head, int64_t first, int64_t count, float* scratch) {
  const QueryTile query(scratch, head.width), result(scratch, head.value_width);
  float *const scores = scratch, *const block = scores + kKeyBlock * kQueryTile;
  const KeyBounds<kQueryVectors> bounds(head, [&](int lane) INLINED { return lane < count ? first + lane : -1; });
  query.read(head.query, head.group, first, count, head.scale);
  result.clear();
  Vec peaks[kQueryVectors], totals[kQueryVectors] = {}, factors[kQueryVectors];
  for (Vec& peak : peaks) peak = splat(kLowest);
  for (int64_t start = bounds.any_start; start < bounds.any_end; start += kKeyBlock) {
    const int64_t keys = smaller(bounds.any_end - start, kKeyBlock);
    copy_block<Element>(head.key, start, keys, head.width, block);
    score_block(scores, block, keys, query);
    hide_unseen(scores, bounds, start, keys);
    for (int v = 0; v < kQueryVectors; ++v) {
      float* const column = scores + v * kWidth;
      Vec peak = peaks[v], total{};
      for (int64_t key = 0; key < keys; ++key) peak = at_least(peak, load(column + key * kQueryTile));
      for (int64_t key = 0; key < keys; ++key) {
        const Vec weight = softmax_weight(load(column + key * kQueryTile) - peak);
        store(column + key * kQueryTile, weight);
        total += weight;
      }
      factors[v] = softmax_weight(peaks[v] - peak);
      totals[v] = totals[v] * factors[v] + total;
      peaks[v] = peak;
    }
    copy_block<Element>(head.value, start, keys, head.value_width, block);
    add_block(result, factors, scores, block, keys);
  }
  for (int v = 0; v < kQueryVectors; ++v) {
    factors[v] = totals[v] == 0 ? Vec{} : 1 / totals[v];
    peaks[v] = totals[v] == 0 ? Vec{} : peaks[v] + logarithm(totals[v]);
  }
  result.write(head.result, head.group, first, count, factors);
  for (int64_t row = 0; row < count; ++row)
    *row_of<float>(head.log_sum, head.group, first + row) = peaks[row / kWidth][row % kWidth];
}

// target[key] += the sum of weights[key][query] * tile[query]
void add_to_keys(const HeadRows& target, int64_t first, int64_t keys, const float* weights, const QueryTile& tile,
                 int64_t queries, float* sums) {
  for (int64_t column = 0; column < tile.width; column += kQueryTile) {
    multiply_tile({sums, kQueryTile, weights, kQueryTile, 1, tile.rows + column, tile.stride, queries, nullptr}, keys);
    for (int64_t key = 0; key < keys; ++key) {
      float* const to = row_of<float>(target, 1, first + key) + column;
      for_each_vector(smaller(tile.width - column, kQueryTile), [&](int64_t i, auto access) INLINED {
        access.store(to + i, access.load(to + i) + load(sums + key * kQueryTile + i));
      });
    }
  }
}

void attention_grad_tile(const AttentionHead& head, const AttentionGradients& gradients, int64_t first, int64_t count,
                         float* scratch) {
  const QueryTile query(scratch, head.width), incoming(scratch, head.value_width), at_query(scratch, head.width);
  float *const weights = scratch, *const at_scores = weights + kKeyBlock * kQueryTile;
  float *const sums = at_scores + kKeyBlock * kQueryTile, *const block = sums + kKeyBlock * kQueryTile;
  const KeyBounds<kQueryVectors> bounds(head, [&](int lane) INLINED { return lane < count ? first + lane : -1; });
  query.read(head.query, 1, first, count, head.scale);
  incoming.read(head.result, 1, first, count, 1);
  at_query.clear();
  Vec log_sums[kQueryVectors] = {}, along_results[kQueryVectors] = {}, factors[kQueryVectors];
  for (int64_t row = 0; row < count; ++row) {
    log_sums[row / kWidth][row % kWidth] = *row_of<float>(head.log_sum, 1, first + row);
    along_results[row / kWidth][row % kWidth] = *row_of<float>(gradients.along_result, 1, first + row);
  }
  for (Vec& factor : factors) factor = splat(1);
  for (int64_t start = bounds.any_start; start < bounds.any_end; start += kKeyBlock) {
    const int64_t keys = smaller(bounds.any_end - start, kKeyBlock);
    copy_block<float>(head.value, start, keys, head.value_width, block);
    score_block(at_scores, block, keys, incoming);
    copy_block<float>(head.key, start, keys, head.width, block);
    score_block(weights, block, keys, query);
    hide_unseen(weights, bounds, start, keys);
    for (int64_t at = 0; at < keys * kQueryTile; at += kQueryTile) {
      UNROLLED for (int v = 0; v < kQueryVectors; ++v) {
        const Vec weight = softmax_weight(load(weights + at + v * kWidth) - log_sums[v]);
        store(weights + at + v * kWidth, weight);
        store(at_scores + at + v * kWidth, weight * (load(at_scores + at + v * kWidth) - along_results[v]));
      }
    }
    add_block(at_query, factors, at_scores, block, keys);
    add_to_keys(gradients.key, start, keys, at_scores, query, count, sums);
    add_to_keys(gradients.value, start, keys, weights, incoming, count, sums);
  }
  for (Vec& factor : factors) factor = splat(head.scale);
  at_query.write(gradients.query, 1, first, count, factors);
}

void rotate(const float* x, const float* cos, const float* sin, int64_t pairs, bool interleaved, float* out) {
  if (!interleaved) {
    return for_each_vector(pairs, [&](int64_t i, auto access) INLINED {
      const Vec a = access.load(x + i), b = access.load(x + pairs + i), c = access.load(cos + i),
                s = access.load(sin + i);
      access.store(out + i, a * c - b * s);
      access.store(out + pairs + i, a * s + b * c);
    });
  }
  const auto doubled = []<size_t... kLane>(Vec v, std::index_sequence<kLane...>)
                           INLINED { return __builtin_shufflevector(v, v, (kLane / 2)...); };
  const Vec signs = to_float((lane_numbers(Lanes()) & 1) * 2 - 1);
  for_each_vector(2 * pairs, [&](int64_t i, auto access) INLINED {
    const auto angles = [&](const float* from)
                            INLINED { return doubled(load(from + i / 2, smaller(pairs - i / 2, kWidth)), Lanes()); };
    const Vec both = access.load(x + i);
    access.store(out + i, both * angles(cos) + swap_lanes<1>(both, Lanes()) * signs * angles(sin));
  });
}

}  // namespace
}  // namespace gradloom::cpu
