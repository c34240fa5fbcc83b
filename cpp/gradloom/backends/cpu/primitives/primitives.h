// The kernels that are neither maps nor products, and what makes a simple one short.
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

// A job that calls body(frame, first, end, scratch) on ranges of `count` items.
template <class Body>
JobPtr range_job(const Setting& setting, int64_t count, double cycles_each, Body body, int64_t scratch_bytes = 0) {
  const int64_t tasks = task_count(setting, cycles_each * static_cast<double>(count));
  return make_job(
      [=](const Frame& frame) {
        frame.for_each_range(count, tasks,
                             [&](int64_t first, int64_t end, std::byte* scratch) { body(frame, first, end, scratch); });
      },
      scratch_bytes);
}

// A job that calls body(input row, output row, scratch) for each row.
template <class In, class Out, class Body>
JobPtr each_row_job(const KernelStep& step, const Setting& setting, double cycles_per_element, Body body,
                    int64_t scratch_bytes = 0) {
  const int64_t columns = step.inputs[0].layout.shape.back(), results = step.shape().back();
  return range_job(
      setting, element_count(step.shape()) / results, cycles_per_element * static_cast<double>(columns) + 10,
      [=](const Frame& frame, int64_t first, int64_t end, std::byte* scratch) {
        for (int64_t row = first; row < end; ++row)
          body(frame.operand<In>(0) + row * columns, frame.operand<Out>(1) + row * results, scratch);
      },
      scratch_bytes);
}

JobMaker softmax_job, log_softmax_job, standardize_job, rms_norm_job, label_loss_job, arg_extreme_job, argsort_job;
JobMaker gather_job, scatter_add_job, update_slice_job;
JobMaker max_pool_job, max_pool_pick_job, max_pool_grad_job, sum_pool_job, sum_pool_grad_job;
JobMaker attention_job, attention_grad_job, rotary_job;
JobMaker host_call_job;

}  // namespace gradloom::cpu
