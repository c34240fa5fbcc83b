// What all kernels share. A job is a generated struct of sizes and pointers, which the templates take as J.

using int64 = long long;
using uint64 = unsigned long long;

constexpr int kThreads = 256;  // In every block.
constexpr int kWarp = 32;

template <int kCount>
struct Addresses {
  void* at[kCount];
};

DEVICE int thread_id() { return threadIdx.x % kThreads; }
DEVICE float infinity() { return __uint_as_float(0x7f800000u); }

// Splits off the last coordinate of a flat index. Unsigned division by a constant is the cheaper kind.
template <int64 kSize>
DEVICE int peel(int& index) {
  const unsigned whole = index;
  index = whole / unsigned(kSize);
  return whole % unsigned(kSize);
}

template <int64 kSize>
DEVICE int64 peel(int64& index) {
  const uint64 whole = index;
  index = whole / kSize;
  return whole % kSize;
}

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Pack {
  T at[kWidth];
};

template <int kWidth, class T>
DEVICE Pack<T, kWidth> load_pack(const T* source) {
  return aligned<Pack<T, kWidth>>(source);
}

template <int kWidth, class T>
DEVICE Pack<T, kWidth> load_strided(const T* source, int64 stride) {
  Pack<T, kWidth> pack;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) pack.at[i] = source[i * stride];
  return pack;
}

template <int kWidth, class T>
DEVICE void store_pack(T* destination, const Pack<T, kWidth>& pack) {
  aligned<Pack<T, kWidth>>(destination) = pack;
}

template <int kWidth, class T>
DEVICE void store_strided(T* destination, const Pack<T, kWidth>& pack, int64 stride) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) destination[i * stride] = pack.at[i];
}

template <int kWidth>
DEVICE void add_to(Pack<float, kWidth>& total, const Pack<float, kWidth>& term) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) total.at[i] += term.at[i];
}

// Combines the values of kCount threads that lie kStride apart, always in the same order, and gives each of them the
// result. Both are powers of two, and the whole block must call it.
template <int kCount, int kStride = 1, class T, class Combine>
DEVICE T fold_threads(T value, Combine combine) {
  constexpr int kSpan = kCount * kStride, kStep = kStride > kWarp ? kStride : kWarp;
#pragma unroll
  for (int mask = kStride; mask < kSpan && mask < kWarp; mask *= 2) {
    constexpr int kWords = sizeof(T) / sizeof(unsigned);
    unsigned words[kWords];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(0xffffffffu, words[i], mask);
    T other;
    memcpy(&other, words, sizeof(T));
    value = combine(value, other);
  }
  if constexpr (kSpan > kStep) {
    T* values = shared_memory<T>();
    values[thread_id()] = value;
    __syncthreads();
    const int first = thread_id() & ~(kSpan - kStep);
    value = values[first];
#pragma unroll
    for (int i = kStep; i < kSpan; i += kStep) value = combine(value, values[first + i]);
    __syncthreads();
  }
  return value;
}

template <int kCount>
DEVICE float sum_threads(float value) {
  return fold_threads<kCount>(value, [](float a, float b) { return a + b; });
}

// Records the first bad index as (kind, index, size). While one is recorded, no kernel writes to a leaf.
DEVICE void report_index(int64* fault, int kind, int64 index, int64 size) {
  if (atomicCAS(reinterpret_cast<uint64*>(fault), uint64(0), uint64(kind)) != 0) return;
  fault[1] = index;
  fault[2] = size;
}

// Conversions, and the functions that the elementwise formulas call.

DEVICE float from_bfloat16(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }

DEVICE unsigned short to_bfloat16(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
}

DEVICE int64 to_integer(float value) {
  if (value != value) return 0;
  if (value >= 0x1p63f) return 0x7fffffffffffffffll;
  return value <= -0x1p63f ? -0x7fffffffffffffffll - 1 : int64(value);
}

DEVICE int64 int_floor_divide(int64 a, int64 b) {
  if (b == 0 || b == -1) return uint64(a) * uint64(b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

DEVICE int64 int_power(int64 base, int64 exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  uint64 result = 1;
  for (uint64 factor = base; exponent; exponent >>= 1, factor *= factor) result *= exponent & 1 ? factor : 1;
  return result;
}

DEVICE float floored_remainder(float a, float b) {
  const float rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
