#include "gradloom/passes/steps.h"

#include <algorithm>

namespace gradloom {
namespace {

Indices buffers_of(const std::vector<Operand>& operands) {
  Indices buffers;
  for (const Operand& operand : operands) buffers.push_back(operand.buffer);
  return buffers;
}

Indices buffers_of(const Region& region, Indices (Step::*used)() const) {
  Indices buffers;
  for (const Step& step : region.steps) buffers.insert(buffers.end(), (step.*used)());
  return buffers;
}

}  // namespace

bool MapStep::reduces() const {
  return std::ranges::any_of(results, [](const Result& result) { return result.combine != nullptr; });
}

const Computation* Step::computation() const {
  if (const auto* map = as<MapStep>()) return map;
  return as<KernelStep>();
}

const KernelStep* Step::product() const {
  const auto* kernel = as<KernelStep>();
  return kernel && kernel->op->is_product ? kernel : nullptr;
}

Indices Step::reads() const {
  if (const auto* map = as<MapStep>()) return buffers_of(map->inputs);
  if (const auto* pack = as<PackStep>()) return {pack->weights().buffer};
  if (const auto* region = as<Region>()) return buffers_of(*region, &Step::reads);
  const KernelStep& kernel = *as<KernelStep>();
  Indices buffers = buffers_of(kernel.inputs);
  if (!kernel.epilogue) return buffers;
  for (const Operand& input : kernel.epilogue->inputs) {
    if (input.buffer != kernel.outputs[0].buffer) buffers.push_back(input.buffer);
  }
  return buffers;
}

Indices Step::writes() const {
  if (const auto* map = as<MapStep>()) return buffers_of(map->outputs);
  if (const auto* pack = as<PackStep>()) return {pack->output.buffer};
  if (const auto* region = as<Region>()) return buffers_of(*region, &Step::writes);
  const KernelStep& kernel = *as<KernelStep>();
  return buffers_of(kernel.epilogue ? kernel.epilogue->outputs : kernel.outputs);
}

const Shape& Step::shape() const {
  const auto* pack = as<PackStep>();
  return pack ? pack->output.layout.shape : computation()->shape();
}

std::string Step::label() const {
  if (const auto* pack = as<PackStep>()) return text("pack for ", pack->product.op->name);
  std::vector<std::string> parts;
  const auto mention = [&](std::string part) {
    if (std::ranges::find(parts, part) == parts.end()) parts.push_back(std::move(part));
  };
  const auto* kernel = as<KernelStep>();
  if (kernel) mention(std::string(kernel->op->name));
  if (const MapStep* map = kernel && kernel->epilogue ? &*kernel->epilogue : as<MapStep>()) {
    for (const Instruction& instruction : map->code) {
      if (instruction.op) mention(std::string(instruction.op->name));
    }
    for (const Result& result : map->results) {
      if (result.combine) mention(text("reduce ", result.combine->name));
    }
    if (parts.empty()) mention(map->inputs.empty() ? "fill" : "copy");
  }
  std::string joined = parts[0];
  for (size_t i = 1; i < parts.size(); ++i) joined.append(" + ").append(parts[i]);
  const std::string& name = computation()->name;
  return name.empty() ? joined : text(joined, " \"", name, '"');
}

Operand Schedule::new_operand(DType dtype, Layout dense) {
  buffers.push_back({.bytes = byte_size(dtype, dense.count())});
  return {static_cast<int>(buffers.size()) - 1, dtype, std::move(dense)};
}

bool Schedule::covers_buffer(const Operand& operand) const {
  return operand.layout.is_dense() && byte_size(operand.dtype, operand.layout.count()) == buffers[operand.buffer].bytes;
}

bool Schedule::writes_leaf(const Step& step) const {
  return std::ranges::any_of(step.writes(), [&](int buffer) { return buffers[buffer].place == Place::Leaf; });
}

MapStep copy_step(const Operand& source, const Operand& destination) {
  return {{{source}, {destination}}, {{Instruction::Kind::Load, source.dtype, {0}}}, {{0}}};
}

Ints order_of(Arrangement arrangement, int64_t rank) {
  if (arrangement == Arrangement::ChannelsLast) return {0, 2, 3, 1};
  return arrangement == Arrangement::Filter ? Ints{2, 3, 1, 0} : first_axes(rank);
}

}  // namespace gradloom
