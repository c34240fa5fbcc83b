// Jobs that read quantized weights.
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

JobMaker dequantize_job, quantized_matmul_job;

}  // namespace gradloom::cpu
