#include "gradloom/backends/reference/maps.h"

#include "gradloom/ops/elementwise.h"

namespace gradloom::reference {
namespace {

Scalar combined(const OpDef& op, DType dtype, Scalar a, Scalar b) {
  return is_float(dtype) ? Scalar::of_real(op.formula.real(a.real, b.real, 0))
                         : Scalar::of_integer(op.formula.integer(a.integer, b.integer, 0));
}

}  // namespace

void run_map(const MapStep& step, const ReferenceCall& call) {
  std::vector<std::optional<Totals>> totals(step.results.size());
  for (size_t i = 0; i < totals.size(); ++i) {
    if (step.results[i].combine) totals[i].emplace(call.out[i], step.results[i].neutral);
  }
  std::vector<Scalar> values(step.code.size());
  for_each_index(step.shape(), [&](const Ints& index) {
    for (size_t i = 0; i < values.size(); ++i) {
      const auto& [kind, dtype, args, op, constant] = step.code[i];
      if (kind != Instruction::Kind::Apply) {
        values[i] = kind == Instruction::Kind::Load ? call.in[args[0]].get(index) : constant;
        continue;
      }
      std::array<Scalar, 3> operands;
      for (size_t arg = 0; arg < args.size(); ++arg) operands[arg] = values[args[arg]];
      values[i] = evaluate(*op, step.code[args.back()].dtype, dtype, operands);
    }
    for (size_t i = 0; i < totals.size(); ++i) {
      const Result& result = step.results[i];
      if (!result.combine) {
        call.out[i].set(index, values[result.value]);
        continue;
      }
      Scalar& total = (*totals[i])[offset_of(call.out[i].layout, index)];
      total = combined(*result.combine, call.out[i].dtype, total, values[result.value]);
    }
  });
  for (const auto& total : totals) {
    if (total) total->store();
  }
}

}  // namespace gradloom::reference
