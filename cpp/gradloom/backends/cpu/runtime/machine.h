// What the machine offers: instruction sets, cores and cache.
#pragma once

#include <string>

#include "gradloom/backends/cpu/isa/kernels.h"

namespace gradloom::cpu {

// Throws if this machine cannot run that instruction set.
const Kernels& kernels_named(const std::string& isa);
// Kernels with half the width, which waste less on a matrix of few columns; or the same ones.
const Kernels& narrower(const Kernels& kernels);
// Whether this processor takes twice the usual time for a vector of these kernels.
bool halves_vectors_of(const Kernels& kernels);
// What blocks are sized for: levels 1 and 2 of one core, and level 3. Each is what the system reports, within the range
// in which the cost models hold.
int64_t first_cache_bytes();
int64_t core_cache_bytes();
int64_t shared_cache_bytes();

}  // namespace gradloom::cpu
