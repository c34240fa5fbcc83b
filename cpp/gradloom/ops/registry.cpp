#include "gradloom/ops/registry.h"

#include <algorithm>

#include "gradloom/core/leaves.h"
#include "gradloom/ops/scan.h"

namespace gradloom {

// Each stands at the end of its family's file. Ops do not register themselves, as a linker would leave out a file that
// nothing refers to.
OpList assembly_ops(), attention_ops(), convolution_ops(), elementwise_ops(), indexing_ops(), loss_ops(), marker_ops(),
    matmul_ops(), norm_ops(), pooling_ops(), quantized_ops(), reduction_ops(), rotary_ops(), row_ops(), source_ops(),
    update_ops(), view_ops();

const OpList& all_ops() {
  static const OpList ops = [] {
    OpList all{&kInput, &kParam, &kConstant, &kState, &kOutput, &kArgument, &kScan};
    for (const auto family :
         {assembly_ops, attention_ops, convolution_ops, elementwise_ops, indexing_ops, loss_ops, marker_ops, matmul_ops,
          norm_ops, pooling_ops, quantized_ops, reduction_ops, rotary_ops, row_ops, source_ops, update_ops, view_ops}) {
      std::ranges::copy(family(), std::back_inserter(all));
    }
    std::ranges::sort(all, {}, &OpDef::name);
    return all;
  }();
  return ops;
}

const OpDef& op_named(std::string_view name) {
  const auto found = std::ranges::lower_bound(all_ops(), name, {}, &OpDef::name);
  if (found == all_ops().end() || (*found)->name != name) fail("there is no op called ", name);
  return **found;
}

Tensors apply_named(std::string_view name, Tensors inputs, Attrs attrs) {
  const OpDef& op = op_named(name);
  if (!op.prepare) fail(name, ": this op cannot be applied by its name");
  return outputs_of(apply_op(op, op.prepare(std::move(inputs)), std::move(attrs)));
}

}  // namespace gradloom
