// Everything that is written in PTX or depends on the compiler, so that the other headers are plain C++.

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(16) char shared_bytes[];

template <class T>
DEVICE T* shared_memory() {
  return reinterpret_cast<T*>(shared_bytes);
}

// The address must be a multiple of T's alignment.
template <class T>
DEVICE T& aligned(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

DEVICE float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Starts to copy 1 or 4 floats to shared memory. Unless `inside`, it writes zeros and reads nothing.
template <int kCount>
DEVICE void start_copy(float* destination, const float* source, bool inside) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(destination));
  const int bytes = inside ? 4 * kCount : 0;
  if constexpr (kCount == 4)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(source), "r"(bytes) : "memory");
#else
  for (int i = 0; i < kCount; ++i) destination[i] = inside ? source[i] : 0;
#endif
}

// Makes a group of the copies that this thread has started since the last group.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the last kPending.
template <int kPending>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

DEVICE unsigned to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// A warp adds a (16, 8) by (8, 8) product to c. Lane 4 g + t holds a[g][t], a[g + 8][t], a[g][t + 4], a[g + 8][t + 4],
// then b[t][g], b[t + 4][g], then c[g][2 t], c[g][2 t + 1], c[g + 8][2 t], c[g + 8][2 t + 1].
DEVICE void multiply_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
