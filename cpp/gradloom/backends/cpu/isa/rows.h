// Kernels along contiguous rows.
#pragma once

#include "gradloom/backends/cpu/isa/maps.h"
#include "gradloom/core/random.h"

namespace gradloom::cpu {
namespace {

// The sum of term(index, access) over a row. Long rows are summed in pieces, which bounds the rounding error.
INLINE float sum_over(int64_t columns, auto term) {
  constexpr int64_t kPiece = 256 * kWidth;
  Vec total{};
  for (int64_t start = 0; start < columns; start += kPiece) {
    Vec even{}, odd{};
    for_each_vector(smaller(kPiece, columns - start), [&](int64_t i, auto access) INLINED {
      const Vec sum = even + access.or_else(term(start + i, access), 0);
      even = odd;
      odd = sum;
    });
    total += even + odd;
  }
  return sum_lanes(total);
}

// A NaN is passed over here; it spreads through the sum that follows.
INLINE float row_peak(const float* row, int64_t columns) {
  Vec peak = splat(-kInfinity);
  for_each_vector(columns, [&](int64_t i, auto access)
                               INLINED { peak = at_least(peak, access.or_else(access.load(row + i), -kInfinity)); });
  return fold_lanes(peak, [](Vec a, Vec b) INLINED { return at_least(a, b); });
}

INLINE float log_sum_of_exponentials(const float* row, int64_t columns, float peak) {
  return __builtin_logf(sum_over(columns, [&](int64_t i, auto access) INLINED {
    return exponential(access.or_else(access.load(row + i) - peak, 0));
  }));
}

// Rows this short, such as a pixel's classes, would leave most of a vector empty. So a lane holds a row.
struct ShortRows {
  static constexpr int64_t kMostColumns = 12;

  // Takes up to kWidth rows, and subtracts each one's peak.
  [[gnu::noinline]] ShortRows(const float* in, int64_t given_rows, int64_t given_columns)
      : rows(smaller(given_rows, kWidth)), columns(given_columns) {
    for (int64_t c = 0; c < columns; ++c) shifted[c] = Vec{};
    copy_floats({const_cast<float*>(in), columns, 1}, {shifted, 1, kWidth}, rows, columns);
    Vec peak = splat(-kInfinity);
    for (int64_t c = 0; c < columns; ++c) peak = at_least(peak, shifted[c]);
    for (int64_t c = 0; c < columns; ++c) total += grown[c] = exponential(shifted[c] -= peak);
  }
  INLINE void write(Vec* values, float* out) const {
    copy_floats({values, 1, kWidth}, {out, columns, 1}, rows, columns);
  }

  int64_t rows, columns;
  Vec shifted[kMostColumns], grown[kMostColumns], total{};
};

void softmax(const float* in, float* out, int64_t rows, int64_t columns, float) {
  for (; columns <= ShortRows::kMostColumns && rows > 0;
       rows -= kWidth, in += kWidth * columns, out += kWidth * columns) {
    ShortRows some(in, rows, columns);
    const Vec scale = 1 / some.total;
    for (int64_t c = 0; c < columns; ++c) some.grown[c] *= scale;
    some.write(some.grown, out);
  }
  for (int64_t r = 0; r < rows; ++r, in += columns, out += columns) {
    const float peak = row_peak(in, columns);
    const float scale = 1 / sum_over(columns, [&](int64_t i, auto access) INLINED {
                          const Vec grown = exponential(access.or_else(access.load(in + i) - peak, 0));
                          access.store(out + i, grown);
                          return grown;
                        });
    for_each_vector(columns,
                    [&](int64_t i, auto access) INLINED { access.store(out + i, access.load(out + i) * scale); });
  }
}

void log_softmax(const float* in, float* out, int64_t rows, int64_t columns, float) {
  for (; columns <= ShortRows::kMostColumns && rows > 0;
       rows -= kWidth, in += kWidth * columns, out += kWidth * columns) {
    ShortRows some(in, rows, columns);
    const Vec shift = logarithm(some.total);
    for (int64_t c = 0; c < columns; ++c) some.shifted[c] -= shift;
    some.write(some.shifted, out);
  }
  for (int64_t r = 0; r < rows; ++r, in += columns, out += columns) {
    const float peak = row_peak(in, columns), shift = log_sum_of_exponentials(in, columns, peak);
    for_each_vector(columns,
                    [&](int64_t i, auto access) INLINED { access.store(out + i, access.load(in + i) - peak - shift); });
  }
}

void label_losses(const float* in, const int64_t* labels, int64_t ignored, float* out, int64_t rows, int64_t columns) {
  for (int64_t first = 0; columns <= ShortRows::kMostColumns && first < rows; first += kWidth) {
    const ShortRows some(in + first * columns, rows - first, columns);
    const Vec shift = logarithm(some.total);
    for (int64_t r = 0; r < some.rows; ++r)
      out[first + r] = labels[first + r] == ignored ? 0 : shift[r] - some.shifted[labels[first + r]][r];
  }
  for (int64_t r = 0; columns > ShortRows::kMostColumns && r < rows; ++r, in += columns) {
    if (labels[r] == ignored) {
      out[r] = 0;
      continue;
    }
    const float peak = row_peak(in, columns);
    out[r] = log_sum_of_exponentials(in, columns, peak) - (in[labels[r]] - peak);
  }
}

void standardize_in_double(const float* in, float* out, int64_t columns, float epsilon) {
  double mean = 0, squares = 0;
  for (int64_t i = 0; i < columns; ++i) mean += in[i];
  mean /= static_cast<double>(columns);
  for (int64_t i = 0; i < columns; ++i) squares += (in[i] - mean) * (in[i] - mean);
  const double scale = 1 / __builtin_sqrt(squares / static_cast<double>(columns) + epsilon);
  for (int64_t i = 0; i < columns; ++i) out[i] = static_cast<float>((in[i] - mean) * scale);
}

void standardize(const float* in, float* out, int64_t rows, int64_t columns, float epsilon) {
  const auto count = static_cast<float>(columns);
  for (int64_t r = 0; r < rows; ++r, in += columns, out += columns) {
    const float mean = sum_over(columns, [&](int64_t i, auto access) INLINED { return access.load(in + i); }) / count;
    const float squares = sum_over(columns, [&](int64_t i, auto access) INLINED {
      const Vec centered = access.load(in + i) - mean;
      return centered * centered;
    });
    const float scale = 1 / __builtin_sqrtf(squares / count + epsilon);
    // The squares have left float32's range, or the rounding of the mean would show beside the spread.
    if (!(scale > 0 && scale < 1e15f && __builtin_fabsf(mean) * scale < 1e4f)) {
      standardize_in_double(in, out, columns, epsilon);
      continue;
    }
    for_each_vector(
        columns, [&](int64_t i, auto access) INLINED { access.store(out + i, (access.load(in + i) - mean) * scale); });
  }
}

float rms_norm(const float* row, const float* weight, int64_t columns, float epsilon, float* out) {
  const auto count = static_cast<float>(columns);
  const float mean =
      sum_over(columns, [&](int64_t i, auto access) INLINED { return access.load(row + i) * access.load(row + i); }) /
          count +
      epsilon;
  if (mean > 0x1p-100f && mean < kInfinity) {
    const float scale = 1 / __builtin_sqrtf(mean);
    for_each_vector(columns, [&](int64_t i, auto access) INLINED {
      const Vec normalized = access.load(row + i) * scale;
      access.store(out + i, weight ? normalized * access.load(weight + i) : normalized);
    });
    return scale;
  }
  // The squares have left float32's range.
  double squares = 0;
  for (int64_t i = 0; i < columns; ++i) squares += double{row[i]} * row[i];
  const double scale = 1 / __builtin_sqrt(squares / count + epsilon);
  for (int64_t i = 0; i < columns; ++i) out[i] = static_cast<float>(row[i] * scale * (weight ? weight[i] : 1));
  return static_cast<float>(scale);
}

int64_t arg_extreme(const float* row, int64_t columns, bool largest) {
  float extreme;
  (largest ? float_fold<Largest{}> : float_fold<Smallest{}>)(&extreme, row, 1, columns);
  int64_t i = 0;
  while (i + kWidth <= columns && !any_lane((load(row + i) == extreme) | (load(row + i) != load(row + i)))) i += kWidth;
  while (row[i] != extreme && row[i] == row[i]) ++i;
  return i;
}

void random_floats(float* out, uint64_t key, int64_t first, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = random_unit(key, first + i);
}

}  // namespace
}  // namespace gradloom::cpu
