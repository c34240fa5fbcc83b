// Runs a Plan's jobs: one after another on all threads, or slice by slice on a thread each.
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"
#include "gradloom/core/shared_memory.h"
#include "gradloom/plan/plan.h"

namespace gradloom::cpu {

class Tuner;

// `tuner` may be null.
std::unique_ptr<Executable> make_executable(const Plan& plan, const Setting& setting, std::shared_ptr<ThreadPool> pool,
                                            std::shared_ptr<SharedMemory> memory, Tuner* tuner);

}  // namespace gradloom::cpu
