#include "gradloom/backends/cpu/runtime/machine.h"

#include <algorithm>
#include <cstdlib>

#include "gradloom/backends/cpu/cpu.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/system.h"

namespace gradloom {
namespace cpu {

#define DECLARE_KERNELS(isa)                       \
  namespace isa {                                  \
  extern const Kernels kKernels;                   \
  extern const QuantizedKernels kQuantizedKernels; \
  }
DECLARE_KERNELS(avx512_bf16)
DECLARE_KERNELS(avx512_quads)
DECLARE_KERNELS(avx512_vnni)
DECLARE_KERNELS(avx512)
DECLARE_KERNELS(avx2_vnni)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(neon_sdot)
DECLARE_KERNELS(neon)
DECLARE_KERNELS(baseline)
DECLARE_KERNELS(wide)
#undef DECLARE_KERNELS

namespace {

// The best comes first. A set with integer dot products shares its float kernels with the one that lacks them.
std::vector<Kernels> list_usable_kernels() {
  std::vector<Kernels> usable;
  const auto add = [&](const char* name, const Kernels& kernels, const QuantizedKernels& quantized) {
    usable.emplace_back(kernels).name = name;
    usable.back().quantized = &quantized;
  };
  [[maybe_unused]] const os::CpuFeatures has = os::cpu_features();
#if defined(__x86_64__) && !defined(GRADLOOM_BASELINE_ONLY)
  if (has.avx512_vnni) add("avx512_vnni", avx512::kKernels, avx512_vnni::kQuantizedKernels);
  if (has.avx512_bf16) usable.back().pairs = &avx512_bf16::kKernels;
  if (has.avx512) add("avx512", avx512::kKernels, avx512::kQuantizedKernels);
  for (Kernels& each : usable) each.quads = &avx512_quads::kKernels;
  if (has.avx2_vnni) add("avx2_vnni", avx2::kKernels, avx2_vnni::kQuantizedKernels);
  if (has.avx2) add("avx2", avx2::kKernels, avx2::kQuantizedKernels);
#endif
#if defined(__aarch64__)
  if (has.neon_sdot) add("neon_sdot", neon::kKernels, neon_sdot::kQuantizedKernels);
  add("neon", neon::kKernels, neon::kQuantizedKernels);
#else
  add("baseline", baseline::kKernels, baseline::kQuantizedKernels);
#endif
#ifdef GRADLOOM_WIDE_VECTORS
  add("wide", wide::kKernels, *usable.back().quantized);
#endif
  return usable;
}

// Never freed, as other threads may still run when statics are.
const std::vector<Kernels>& usable_kernels() {
  static const auto& usable = *new std::vector(list_usable_kernels());
  return usable;
}

}  // namespace

const Kernels& kernels_named(const std::string& isa) {
  std::string known;
  for (const Kernels& kernels : usable_kernels()) {
    if (isa == kernels.name) return kernels;
    known += text(known.empty() ? "" : ", ", kernels.name);
  }
  fail("the instruction set '", isa, "' (see GRADLOOM_ISA) is not one that this machine has: ", known);
}

const Kernels& narrower(const Kernels& kernels) {
  return std::string_view(kernels.name).starts_with("avx512") ? kernels_named("avx2") : kernels;
}

bool halves_vectors_of(const Kernels& kernels) {
  static const bool halves = os::cpu_features().halves_avx512;
  return halves && (kernels.width == kMaxWidth || kernels.packing == Packing::Quads);
}

int64_t first_cache_bytes() {
  static const int64_t bytes = os::cache_bytes(1);
  return std::clamp<int64_t>(bytes, 32 << 10, 64 << 10);
}

int64_t core_cache_bytes() {
  static const int64_t bytes = os::cache_bytes(2);
  return std::clamp<int64_t>(bytes, 512 << 10, 1 << 20);
}

int64_t shared_cache_bytes() {
  constexpr int64_t kMost = 16000 << 10;  // Other programs take their part of a larger one.
  static const int64_t bytes = os::cache_bytes(3);
  return bytes == 0 ? kMost : std::clamp<int64_t>(bytes, 4 << 20, kMost);
}

}  // namespace cpu

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::usable_kernels()) names.emplace_back(kernels.name);
  return names;
}

std::string default_isa() {
  const char* forced = std::getenv("GRADLOOM_ISA");
  return forced && *forced ? cpu::kernels_named(forced).name : available_isas().front();
}

int default_thread_count() { return std::min(os::usable_cores(), kMaxThreads); }

}  // namespace gradloom
