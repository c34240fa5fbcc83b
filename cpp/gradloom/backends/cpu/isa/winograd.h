// The transforms of Winograd convolution. They interpolate at 0, 1, -1 and infinity, and for m = 4 also at 2 and -2.
#pragma once

#include "gradloom/backends/cpu/isa/micro_kernels.h"

namespace gradloom::cpu {
namespace {

INLINE void spread_taps(const Vec (&g)[3], Vec (&u)[4]) {
  u[0] = g[0];
  u[1] = (g[0] + g[2] + g[1]) * 0.5f;
  u[2] = (g[0] + g[2] - g[1]) * 0.5f;
  u[3] = g[2];
}

INLINE void spread_taps(const Vec (&g)[3], Vec (&u)[6]) {
  const Vec even = g[0] * (1.0f / 24) + g[2] * (1.0f / 6), odd = g[1] * (1.0f / 12);
  u[0] = g[0] * 0.25f;
  u[1] = (g[0] + g[2] + g[1]) * (-1.0f / 6);
  u[2] = (g[0] + g[2] - g[1]) * (-1.0f / 6);
  u[3] = even + odd;
  u[4] = even - odd;
  u[5] = g[2];
}

INLINE void mix_pixels(const Vec (&d)[4], Vec (&v)[4]) {
  v[0] = d[0] - d[2];
  v[1] = d[1] + d[2];
  v[2] = d[2] - d[1];
  v[3] = d[1] - d[3];
}

INLINE void mix_pixels(const Vec (&d)[6], Vec (&v)[6]) {
  const Vec a = d[4] - 4 * d[2], b = d[3] - 4 * d[1], c = d[4] - d[2], e = d[3] - d[1];
  v[0] = 4 * d[0] - 5 * d[2] + d[4];
  v[1] = a + b;
  v[2] = a - b;
  v[3] = c + 2 * e;
  v[4] = c - 2 * e;
  v[5] = 4 * d[1] - 5 * d[3] + d[5];
}

INLINE void gather_results(const Vec (&m)[4], Vec (&y)[2]) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] - m[3];
}

INLINE void gather_results(const Vec (&m)[6], Vec (&y)[4]) {
  const Vec a = m[1] + m[2], b = m[1] - m[2], c = m[3] + m[4], d = m[3] - m[4];
  y[0] = m[0] + a + c;
  y[1] = b + 2 * d;
  y[2] = a + 4 * c;
  y[3] = b + 8 * d + m[5];
}

// A filter's gradient takes the transposes of gather_results and spread_taps.
INLINE void spread_results(const Vec (&y)[2], Vec (&m)[4]) {
  m[0] = y[0];
  m[1] = y[0] + y[1];
  m[2] = y[0] - y[1];
  m[3] = -y[1];
}

INLINE void spread_results(const Vec (&y)[4], Vec (&m)[6]) {
  const Vec a = y[0] + y[2], b = y[1] + y[3], c = y[0] + 4 * y[2], d = y[1] + 4 * y[3];
  m[0] = y[0];
  m[1] = a + b;
  m[2] = a - b;
  m[3] = c + 2 * d;
  m[4] = c - 2 * d;
  m[5] = y[3];
}

INLINE void gather_taps(const Vec (&u)[4], Vec (&g)[3]) {
  const Vec mean = (u[1] + u[2]) * 0.5f;
  g[0] = u[0] + mean;
  g[1] = (u[1] - u[2]) * 0.5f;
  g[2] = mean + u[3];
}

INLINE void gather_taps(const Vec (&u)[6], Vec (&g)[3]) {
  const Vec a = (u[1] + u[2]) * (-1.0f / 6), b = u[3] + u[4];
  g[0] = u[0] * 0.25f + a + b * (1.0f / 24);
  g[1] = (u[2] - u[1]) * (1.0f / 6) + (u[3] - u[4]) * (1.0f / 12);
  g[2] = a + b * (1.0f / 6) + u[5];
}

// Applies a transform from kIn values to kOut along both axes of a square: read(row, column), write(row, column,
// value).
template <int kIn, int kOut, void (*kTransform)(const Vec (&)[kIn], Vec (&)[kOut])>
INLINE void along_both_axes(auto read, auto write) {
  Vec half[kOut][kIn], in[kIn], out[kOut];
  _Pragma("GCC unroll 1") for (int column = 0; column < kIn; ++column) {
    UNROLLED for (int row = 0; row < kIn; ++row) in[row] = read(row, column);
    kTransform(in, out);
    UNROLLED for (int row = 0; row < kOut; ++row) half[row][column] = out[row];
  }
  _Pragma("GCC unroll 1") for (int row = 0; row < kOut; ++row) {
    kTransform(half[row], out);
    UNROLLED for (int column = 0; column < kOut; ++column) write(row, column, out[column]);
  }
}

template <int kPoints>
void transform_filter(const float* taps, int64_t tap_stride, int64_t width, float* points, int64_t point_stride) {
  for (int64_t n = 0; n < width; n += kWidth) {
    along_both_axes<3, kPoints, spread_taps>(
        [&](int row, int column) INLINED { return load(taps + (row * 3 + column) * tap_stride + n); },
        [&](int row, int column, Vec value)
            INLINED { store(points + (row * kPoints + column) * point_stride + n, value); });
  }
}

template <int kSide, int kPoints, void (*kTransform)(const Vec (&)[kSide], Vec (&)[kPoints])>
void to_points(const float* images, const int64_t* pixels, int64_t channels, float* points, int64_t point_stride) {
  constexpr int64_t kPixelsAhead = 8;  // The hardware is slow to follow so many rows of a large image.
  for_each_vector(channels, [&](int64_t c, auto access) INLINED {
    along_both_axes<kSide, kPoints, kTransform>(
        [&](int row, int column) INLINED {
          const int64_t pixel = pixels[row * kSide + column];
          __builtin_prefetch(images + pixel + c + kPixelsAhead * channels);
          return pixel < 0 ? Vec{} : access.load(images + pixel + c);
        },
        [&](int row, int column, Vec value)
            INLINED { store(points + (row * kPoints + column) * point_stride + c, value); });
  });
}

template <int kPoints, int kSide, void (*kTransform)(const Vec (&)[kPoints], Vec (&)[kSide])>
void from_points(const float* points, int64_t point_stride, const GemmArgs& given) {
  const GemmArgs args = given;
  for_each_vector(args.n, [&](int64_t n, auto access) INLINED {
    along_both_axes<kPoints, kSide, kTransform>(
        [&](int row, int column) INLINED { return load(points + (row * kPoints + column) * point_stride + n); },
        [&](int row, int column, Vec value) INLINED {
          if (const int64_t place = args.c_rows[row * kSide + column]; place >= 0)
            store_vector(args, value, place, n, access);
        });
  });
}

template <int kSide, int kPoints = kSide + 2>
constexpr Winograd kWinograd{transform_filter<kPoints>, to_points<kPoints, kPoints, mix_pixels>,
                             to_points<kSide, kPoints, spread_results>, from_points<kPoints, kSide, gather_results>,
                             from_points<kPoints, 3, gather_taps>};

}  // namespace
}  // namespace gradloom::cpu
