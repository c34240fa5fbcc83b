// The tuned CPU backend.
#pragma once

#include "gradloom/core/backend.h"

namespace gradloom {

inline constexpr int kMaxThreads = 1024;

struct CpuOptions {
  int threads = 0;           // 0 means default_thread_count().
  bool fast_math = false;    // Allows Winograd convolution.
  std::string isa{};         // Empty means default_isa().
  int64_t memory_limit = 0;  // For all tensors and runs together, in bytes. 0 means none.
  // The GOMP_parallel of an OpenMP runtime that the program uses anyway, to run on its threads and start none.
  void (*openmp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
};

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions& options = {});

// The instruction sets that this build and this machine can run, fastest first.
std::vector<std::string> available_isas();
// The one that GRADLOOM_ISA names, or else the fastest.
std::string default_isa();
// The cores that the affinity mask and the container's quota leave to this process.
int default_thread_count();
// The GFLOP/s of bare multiply-adds on this many threads: the ceiling for any product.
double measure_fma_peak(int threads);

}  // namespace gradloom
