// Stands in for CUDA's built-ins and for the kernels' hardware.cuh, so that the host's compiler takes the real kernels.
#pragma once

#define DEVICE inline
#define __global__
#define __launch_bounds__(threads)
#define memcpy __builtin_memcpy

struct Coordinate {
  unsigned x;
};

// In threads.cpp.
extern Coordinate threadIdx, blockIdx;
extern char* shared_bytes;
void __syncthreads();
const unsigned (*exchange_in_warp(const unsigned* words, int count))[8];
void queue_copy(float* destination, const float* source, int count, bool inside);
void commit_copies();
void finish_copies(int pending);
void check_access(const void* address, unsigned long size, unsigned long alignment);

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(shared_bytes);
}

template <class T>
T& aligned(const void* address) {
  check_access(address, sizeof(T), alignof(T));
  return *static_cast<T*>(const_cast<void*>(address));
}

template <int kCount>
void start_copy(float* destination, const float* source, bool inside) {
  queue_copy(destination, source, kCount, inside);
}

template <int kPending>
void await_copies() {
  finish_copies(kPending);
}

inline unsigned __shfl_xor_sync(unsigned, unsigned word, int mask) {
  return exchange_in_warp(&word, 1)[threadIdx.x % 32 ^ mask][0];
}

template <class T>
T atomicAdd(T* total, T term) {
  check_access(total, sizeof(T), alignof(T));
  return (*total += term) - term;
}

template <class T>
T atomicCAS(T* place, T expected, T replacement) {
  const T old = *place;
  if (old == expected) *place = replacement;
  return old;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float from_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_float16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline unsigned to_tf32(float value) {
  return value != value ? 0x7fffe000u : (__float_as_uint(value) + 0x1000) & ~0x1fffu;
}

// The fragments are those of mma.m16n8k8 for .tf32 in the PTX manual.
inline void multiply_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const unsigned own[] = {a[0], a[1], a[2], a[3], b[0], b[1]}, lane = threadIdx.x % 32;
  const auto lanes = exchange_in_warp(own, 6);
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k) {
      c[i] += __uint_as_float(lanes[row % 8 * 4 + k % 4][row / 8 + k / 4 * 2]) *
              __uint_as_float(lanes[column * 4 + k % 4][4 + k / 4]);
    }
  }
}

#define UNARY(name) \
  inline float name(float a) { return __builtin_##name##f(a); }
#define BINARY(name) \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); }
// clang-format off
UNARY(acos) UNARY(asin) UNARY(atan) UNARY(ceil) UNARY(cos) UNARY(erf) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(floor)
UNARY(log) UNARY(log1p) UNARY(rint) UNARY(sin) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(fmax) BINARY(fmod) BINARY(pow)
    // clang-format on
