// AVX-512's micro-kernels for products with few columns, which would leave its lanes empty or load a factor for every
// multiplication. Here a vector holds four columns by the four steps of a group, and the steps are added up at the end.
#include "gradloom/backends/cpu/isa/micro_kernels.h"

namespace gradloom::cpu {
namespace {

constexpr int kColumns = kWidth / kKR;

// The sums of neighbouring lanes: those of a, then those of b.
INLINE Vec halved(Vec a, Vec b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30) +
         __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
}

template <int kMR, int kVectors>
void quad_kernel(const GemmArgs& args) {
  for (int64_t first = 0; first < args.m; first += kMR) {
    const float *a[kMR], *b = args.b;
    UNROLLED for (int r = 0; r < kMR; ++r) {
      a[r] = args.a + args.a_rows[first + r];
      asm("" : "+r"(a[r]));
    }
    Vec sums[kMR][kVectors];
    UNROLLED for (int r = 0; r < kMR; ++r) { UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{}; }
    const int64_t b_step = kKR * args.b_stride;
    for (const int64_t *k = args.a_columns, *const end = k + args.k; k != end; k += kKR, b += b_step) {
      const int64_t offset = *k;
      Vec row[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * kWidth);
      UNROLLED for (int r = 0; r < kMR; ++r) {
        const Vec group = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(a[r] + offset));
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += group * row[v];
      }
    }
    const GemmArgs local = args;
    UNROLLED for (int r = 0; r < kMR; ++r) {
      const auto at = [&](int v) INLINED { return sums[r][v < kVectors ? v : 0]; };
      const Vec low = halved(at(0), at(1)), high = kVectors > 2 ? halved(at(2), at(3)) : low;
      store_vector(local, halved(low, high), local.c_rows[first + r], 0, Partial{local.n});
    }
  }
}

// Panels are [k / KR][nr][KR].
void pack_quads(float* out, int64_t panel_stride, int64_t nr, const void* elements, const int64_t* b_rows,
                int64_t column_stride, int64_t k, int64_t n) {
  const auto* const b = static_cast<const float*>(elements);
  for (int64_t start = 0; start < n; start += nr, out += panel_stride) {
    for (int64_t p = 0; p < k; p += kKR) {
      const bool is_group = b_rows[p + 1] == b_rows[p] + 1 && b_rows[p + 3] == b_rows[p] + 3;
      for (int64_t j = 0; j < nr; j += kColumns) {
        const int64_t present = n - start - j;
        const float* const corner = b + (start + j) * column_stride;
        float* const to = out + p * nr + j * kKR;
        __m128 parts[kKR];
        if (column_stride == 1) {
          const __mmask8 mask = present > 0 ? (1 << smaller(present, kColumns)) - 1 : 0;
          UNROLLED for (int i = 0; i < kKR; ++i) parts[i] = _mm_maskz_loadu_ps(mask, corner + b_rows[p + i]);
          _MM_TRANSPOSE4_PS(parts[0], parts[1], parts[2], parts[3]);
        } else {
          UNROLLED for (int i = 0; i < kColumns; ++i) {
            const auto at = [&](int step) INLINED { return corner + i * column_stride + b_rows[p + step]; };
            parts[i] = i >= present ? __m128{}
                       : is_group   ? _mm_loadu_ps(at(0))
                                    : __m128{*at(0), *at(1), *at(2), *at(3)};
          }
        }
        UNROLLED for (int i = 0; i < kColumns; ++i) _mm_storeu_ps(to + i * kKR, parts[i]);
      }
    }
  }
}

template <int kVectors = 1, int kMR = kMRs[kVectors - 1]>
constexpr Kernels with_micro_kernels(Kernels kernels) {
  if constexpr (kMR > 0) {
    kernels.mr[kVectors - 1] = kMRs[kVectors - 1];
    kernels.micro_kernel[kVectors - 1][kMR - 1] = quad_kernel<kMR, kVectors>;
    kernels.grouped_micro_kernel[kVectors - 1] = quad_kernel<kMRs[kVectors - 1], kVectors>;
    return with_micro_kernels<kVectors, kMR - 1>(kernels);
  } else if constexpr (kVectors < kTileVectors) {
    return with_micro_kernels<kVectors + 1>(kernels);
  }
  return kernels;
}

}  // namespace

namespace GRADLOOM_ISA {
extern constinit const Kernels kKernels = with_micro_kernels(
    {.width = kColumns, .packing = Packing::Quads, .tile_vectors = kTileVectors, .float32 = {pack_quads}});
}  // namespace GRADLOOM_ISA

}  // namespace gradloom::cpu
