// The table from op to job. A new op needs a line in it, and a short kernel can be written just above it.
#include "gradloom/backends/cpu/kernel_table.h"

#include <algorithm>
#include <numeric>

#include "gradloom/backends/cpu/gemm/gemm.h"
#include "gradloom/backends/cpu/maps/map_job.h"
#include "gradloom/backends/cpu/primitives/primitives.h"
#include "gradloom/backends/cpu/quantized/quantized.h"
#include "gradloom/core/random.h"

namespace gradloom::cpu {
namespace {

JobPtr iota_job(const KernelStep& step, const Setting& setting) {
  return range_job(setting, step.shape()[0], 1, [](const Frame& frame, int64_t first, int64_t end, std::byte*) {
    std::iota(frame.operand<int64_t>(0) + first, frame.operand<int64_t>(0) + end, first);
  });
}

JobPtr random_job(const KernelStep& step, const Setting& setting) {
  const int64_t stream = step.attrs.one("stream");
  const auto kernel = setting.kernels.random;
  return range_job(
      setting, element_count(step.shape()), 1, [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
        kernel(frame.operand(1) + first, random_key(frame.operand<int64_t>(0)[0], frame.operand<int64_t>(0)[1], stream),
               first, end - first);
      });
}

template <class Element, class Total>
JobPtr running_totals(const KernelStep& step, const Setting& setting) {
  const int64_t columns = step.shape().back();
  return each_row_job<Element, Element>(step, setting, 3, [=](const Element* in, Element* out, std::byte*) {
    Total total = 0;
    for (int64_t i = 0; i < columns; ++i) out[i] = static_cast<Element>(total += in[i]);
  });
}

JobPtr cumulative_sum_job(const KernelStep& step, const Setting& setting) {
  return (is_float(step.inputs[0].dtype) ? running_totals<float, double> : running_totals<int64_t, int64_t>)(step,
                                                                                                             setting);
}

template <class Element>
JobPtr binary_searches(const KernelStep& step, const Setting& setting) {
  const int64_t size = step.inputs[0].layout.count();
  const bool right = step.attrs.flag("right");
  return range_job(
      setting, element_count(step.shape()), 50, [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
        const auto is_less = [](Element a, Element b) { return a < b || (b != b && a == a); };
        const Element* sorted = frame.operand<Element>(0);
        for (int64_t i = first; i < end; ++i) {
          const Element value = frame.operand<Element>(1)[i];
          const auto comes_before = [&](Element x) { return right ? !is_less(value, x) : is_less(x, value); };
          frame.operand<int64_t>(2)[i] = std::partition_point(sorted, sorted + size, comes_before) - sorted;
        }
      });
}

JobPtr searchsorted_job(const KernelStep& step, const Setting& setting) {
  return (is_float(step.inputs[0].dtype) ? binary_searches<float> : binary_searches<int64_t>)(step, setting);
}

constexpr Named<JobMaker*> kKernelTable[] = {
    {"matmul", product_job},
    {"conv", product_job},
    {"conv_input_grad", product_job},
    {"conv_filter_grad", product_job},
    {"max_pool", max_pool_job},
    {"max_pool_pick", max_pool_pick_job},
    {"max_pool_grad", max_pool_grad_job},
    {"sum_pool", sum_pool_job},
    {"sum_pool_grad", sum_pool_grad_job},
    {"softmax", softmax_job},
    {"log_softmax", log_softmax_job},
    {"standardize", standardize_job},
    {"rms_norm", rms_norm_job},
    {"label_loss", label_loss_job},
    {"cumulative_sum", cumulative_sum_job},
    {"arg_extreme", arg_extreme_job},
    {"argsort", argsort_job},
    {"gather", gather_job},
    {"scatter_add", scatter_add_job},
    {"update_slice", update_slice_job},
    {"dequantize", dequantize_job},
    {"quantized_matmul", quantized_matmul_job},
    {"attention", attention_job},
    {"attention_grad", attention_grad_job},
    {"rotary", rotary_job},
    {"searchsorted", searchsorted_job},
    {"iota", iota_job},
    {"random", random_job},
    {"host_call", host_call_job},
    {nullptr, nullptr},
};

}  // namespace

bool has_kernel(const OpDef& op) { return find_named(kKernelTable, op.name); }

JobPtr job_for(const Step& step, const Setting& setting) {
  if (const auto* map = step.as<MapStep>()) return map_job(*map, setting);
  if (const auto* pack = step.as<PackStep>()) return pack_job(*pack, setting);
  const KernelStep& kernel = *step.as<KernelStep>();
  JobMaker* const make = find_named(kKernelTable, kernel.op->name);
  if (!make) fail("the cpu backend has no kernel for ", kernel.op->name);
  return make(kernel, setting);
}

}  // namespace gradloom::cpu
