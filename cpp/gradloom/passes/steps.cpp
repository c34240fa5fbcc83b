#include "gradloom/passes/steps.h"

#include <algorithm>

namespace gradloom {

bool Step::reduces() const {
  return std::ranges::any_of(results, [](const Result& result) { return result.combine != nullptr; });
}

std::string Step::label() const {
  std::vector<std::string> parts;
  const auto mention = [&](std::string part) {
    if (std::ranges::find(parts, part) == parts.end()) parts.push_back(std::move(part));
  };
  if (kernel) mention(text(packs_weights ? "pack for " : "", kernel->name));
  for (const Instruction& instruction : (epilogue ? *epilogue : *this).code) {
    if (instruction.op) mention(std::string(instruction.op->name));
  }
  for (const Result& result : results) {
    if (result.combine) mention(text("reduce ", result.combine->name));
  }
  if (parts.empty()) mention(inputs.empty() ? "fill" : "copy");
  std::string joined = parts[0];
  for (size_t i = 1; i < parts.size(); ++i) joined.append(" + ").append(parts[i]);
  return name.empty() ? joined : text(joined, " \"", name, '"');
}

Indices Step::reads() const {
  Indices buffers;
  for (const Operand& input : inputs) buffers.push_back(input.buffer);
  if (packs_weights) buffers.erase(buffers.begin());
  if (!epilogue) return buffers;
  for (const Operand& input : epilogue->inputs) {
    if (input.buffer != outputs[0].buffer) buffers.push_back(input.buffer);
  }
  return buffers;
}

Indices Step::writes() const {
  Indices buffers;
  for (const Operand& output : epilogue ? epilogue->outputs : outputs) buffers.push_back(output.buffer);
  return buffers;
}

Operand Schedule::new_operand(DType dtype, Layout dense) {
  buffers.push_back({.bytes = byte_size(dtype, dense.count())});
  return {static_cast<int>(buffers.size()) - 1, dtype, std::move(dense)};
}

bool Schedule::covers_buffer(const Operand& operand) const {
  return operand.layout.is_dense() && byte_size(operand.dtype, operand.layout.count()) == buffers[operand.buffer].bytes;
}

Step copy_step(const Operand& source, const Operand& destination) {
  return {.inputs = {source},
          .outputs = {destination},
          .code = {{Instruction::Kind::Load, source.dtype, {0}}},
          .results = {{0}}};
}

Ints order_of(Arrangement arrangement, int64_t rank) {
  if (arrangement == Arrangement::ChannelsLast) return {0, 2, 3, 1};
  return arrangement == Arrangement::Filter ? Ints{2, 3, 1, 0} : first_axes(rank);
}

}  // namespace gradloom
