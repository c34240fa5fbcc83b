// Products in bfloat16, for AVX-512 BF16. Two neighbouring steps along K fill the room of one float32, and one
// instruction multiplies and adds both, so the float32 micro-kernels run on such pairs as they are.
#define GRADLOOM_PAIRS
#include "gradloom/backends/cpu/isa/packing.h"

namespace gradloom::cpu {
namespace {

INLINE Vec paired(Vec even, Vec odd) {
  const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                                         23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return reinterpret_cast<Vec>(
      _mm512_permutexvar_epi16(order, reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(odd, even))));
}

INLINE int64_t clamped(int64_t count) { return count < 0 ? 0 : smaller(count, kWidth); }

template <class Element>
void pair_from_rows(float* out, int64_t panel_stride, int64_t nr, const Element* b, const int64_t* b_rows, int64_t k,
                    int64_t n) {
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < k; first += kRowsAtOnce) {
    const int64_t end = smaller(first + kRowsAtOnce, k), ahead = end < k ? b_rows[end] - b_rows[first] : 0;
    float* panel = out + first / 2 * nr;
    for (int64_t start = 0; start < n; start += nr, panel += panel_stride) {
      float* to = panel;
      for (int64_t p = first; p < end; p += 2, to += nr) {
        const bool has_odd = p + 1 < end;
        const Element *const even = b + start + b_rows[p], *const odd = b + start + b_rows[p + has_odd];
        for (int64_t j = 0; j < nr; j += kWidth) {
          __builtin_prefetch(even + ahead + j, 0, 2);
          __builtin_prefetch(odd + ahead + j, 0, 2);
          const int64_t present = clamped(n - start - j);
          store(to + j, paired(load(even + j, present), load(odd + j, has_odd ? present : 0)));
        }
      }
    }
  }
}

template <class Element>
void pair_from_columns(float* panel, int64_t nr, const Element* b, const int64_t* b_rows, int64_t column_stride,
                       int64_t k, int64_t n) {
  for (int64_t j = 0; j < nr; j += kWidth) {
    const Element* const source = b + j * column_stride;
    for (int64_t p = 0; p < k; p += 2 * kWidth) {
      const int64_t steps = smaller(k - p, 2 * kWidth), present = clamped(n - j);
      const bool is_one_stretch = is_contiguous(b_rows + p, steps);
      Vec columns[kWidth];
      UNROLLED for (int i = 0; i < kWidth; ++i) {
        Vec low{}, high{};
        const Element* const column = source + i * column_stride;
        if (i < present && is_one_stretch) {
          __builtin_prefetch(column + kWidth * column_stride + b_rows[p], 0, 2);
          __builtin_prefetch(column + kWidth * column_stride + b_rows[p] + kWidth, 0, 2);
          low = load(column + b_rows[p], clamped(steps));
          high = load(column + b_rows[p] + kWidth, clamped(steps - kWidth));
        } else if (i < present) {
          float gathered[2 * kWidth] = {};
          for (int64_t step = 0; step < steps; ++step) gathered[step] = widened(column[b_rows[p + step]]);
          low = load(gathered);
          high = load(gathered + kWidth);
        }
        columns[i] = reinterpret_cast<Vec>(_mm512_cvtne2ps_pbh(high, low));
      }
      transpose(columns);
      UNROLLED for (int i = 0; i < kWidth; ++i) {
        if (2 * i < steps) store(panel + (p / 2 + i) * nr + j, columns[i]);
      }
    }
  }
}

template <class Element>
void pair_b(float* out, int64_t panel_stride, int64_t nr, const void* elements, const int64_t* b_rows,
            int64_t column_stride, int64_t k, int64_t n) {
  const auto* const b = static_cast<const Element*>(elements);
  if (column_stride == 1) return pair_from_rows(out, panel_stride, nr, b, b_rows, k, n);
  for (int64_t start = 0; start < n; start += nr, out += panel_stride)
    pair_from_columns(out, nr, b + start * column_stride, b_rows, column_stride, k, n - start);
}

// Calls body(first, count) for the stretches of neighbouring offsets.
INLINE void for_each_stretch(const int64_t* offsets, int64_t count, auto body) {
  for (int64_t first = 0, end; first < count; first = end) {
    for (end = first + 1; end < count && offsets[end] == offsets[end - 1] + 1;) ++end;
    body(first, end - first);
  }
}

void pair_along_rows(const GemmArgs& args, float* out, const int64_t* out_rows) {
  const auto row_of = [&](int64_t m) INLINED { return reinterpret_cast<uint16_t*>(out + out_rows[m]); };
  for_each_stretch(args.a_columns, args.k, [&](int64_t first, int64_t count) INLINED {
    for (int64_t m = 0; m < args.m; ++m) {
      const float* const from = args.a + args.a_rows[m] + args.a_columns[first];
      uint16_t* const to = row_of(m) + first;
      int64_t p = 0;
      for (; p + 2 * kWidth <= count; p += 2 * kWidth)
        _mm512_storeu_si512(to + p,
                            reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(load(from + p + kWidth), load(from + p))));
      if (const int64_t rest = count - p) {
        const auto both =
            _mm512_cvtne2ps_pbh(load(from + p + kWidth, clamped(rest - kWidth)), load(from + p, clamped(rest)));
        _mm512_mask_storeu_epi16(to + p, (1u << rest) - 1, reinterpret_cast<__m512i>(both));
      }
    }
  });
  for (int64_t m = 0; m < args.m && args.k % 2; ++m) row_of(m)[args.k] = 0;
}

void pair_across_rows(const GemmArgs& args, float* out, int64_t pair_step) {
  constexpr int64_t kStepsAhead = 16;
  for_each_stretch(args.a_rows, args.m, [&](int64_t first, int64_t count) INLINED {
    const float* const a = args.a + args.a_rows[first];
    for (int64_t p = 0; p < args.k; p += 2) {
      const bool has_odd = p + 1 < args.k;
      const int64_t ahead = args.a_columns[smaller(p + kStepsAhead, args.k - 1)] - args.a_columns[p];
      const float *const even = a + args.a_columns[p], *const odd = a + args.a_columns[p + has_odd];
      for_each_vector(count, [&](int64_t m, auto access) INLINED {
        __builtin_prefetch(even + ahead + m);
        __builtin_prefetch(odd + ahead + m);
        access.store(out + p / 2 * pair_step + first + m,
                     paired(access.load(even + m), has_odd ? access.load(odd + m) : Vec{}));
      });
    }
  });
}

void pair_a(const GemmArgs& given, float* out, const int64_t* out_rows, int64_t pair_step) {
  const GemmArgs args = given;
  pair_step == 1 ? pair_along_rows(args, out, out_rows) : pair_across_rows(args, out, pair_step);
}

constexpr Kernels pair_kernels() {
  Kernels kernels{.width = kWidth,
                  .packing = Packing::Pairs,
                  .tile_vectors = kTileVectors,
                  .pack_a = pair_a,
                  .float32 = {pair_b<float>},
                  .float16 = {pair_b<Float16>},
                  .bfloat16 = {pair_b<BFloat16>}};
  add_micro_kernels<1, false>(kernels);
  return kernels;
}

}  // namespace

namespace GRADLOOM_ISA {
extern constinit const Kernels kKernels = pair_kernels();
}  // namespace GRADLOOM_ISA

}  // namespace gradloom::cpu
