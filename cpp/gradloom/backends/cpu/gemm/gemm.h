// What the rest of the backend sees of products: their jobs, and the answers to the passes' questions (see Target).
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

JobMaker product_job;
// Its operands are those of the product, with the packed weights as the output.
JobPtr pack_job(const PackStep& step, const Setting& setting);

bool takes_narrow_inputs(const KernelStep& product, const Setting& setting);
bool takes_epilogue(const KernelStep& product, const Setting& setting);
int replaceable_input(const KernelStep& product);
std::optional<PackedForm> packed_form(const KernelStep& product, const Setting& setting);

}  // namespace gradloom::cpu
