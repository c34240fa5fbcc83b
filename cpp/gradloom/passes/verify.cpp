#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

template <class... Parts>
void expect(bool holds, std::string_view after, const Parts&... parts) {
  if (!holds) fail<std::logic_error>("gradloom has a bug: after the pass '", after, "', ", parts...);
}

bool stays_inside(const Operand& operand, const BufferInfo& buffer) {
  const auto [low, high] = operand.layout.bounds();
  return low == high || (low >= 0 && byte_size(operand.dtype, high) <= buffer.bytes);
}

bool is_well_formed(const MapStep& map) {
  for (int value = 0; value < std::ssize(map.code); ++value) {
    const Instruction& instruction = map.code[value];
    for (int arg : instruction.args) {
      if (arg < 0 || arg >= (instruction.kind == Instruction::Kind::Load ? std::ssize(map.inputs) : value))
        return false;
    }
  }
  if (map.results.empty() || map.results.size() != map.outputs.size()) return false;
  for (size_t i = 0; i < map.results.size(); ++i) {
    if (map.code.at(map.results[i].value).dtype != map.outputs[i].dtype || map.outputs[i].layout.shape != map.shape())
      return false;
    if (map.outputs[i].layout.repeats_elements() && !map.results[i].combine) return false;
  }
  for (const Operand& input : map.inputs) {
    if (input.layout.shape != map.shape()) return false;
  }
  return true;
}

bool stays_inside(const Computation& step, const Schedule& schedule, const Operand* packed = nullptr) {
  for (const auto* operands : {&step.inputs, &step.outputs}) {
    for (const Operand& operand : *operands) {
      if (&operand != packed && !stays_inside(operand, schedule.buffers.at(operand.buffer))) return false;
    }
  }
  return true;
}

const char* fault_in(const Step& step, const Schedule& schedule) {
  const auto* kernel = step.as<KernelStep>();
  const auto* pack = step.as<PackStep>();
  const MapStep* map = kernel && kernel->epilogue ? &*kernel->epilogue : step.as<MapStep>();
  if (map && !is_well_formed(*map)) return "is a malformed map";
  if ((map && !stays_inside(*map, schedule)) ||
      (kernel && !stays_inside(*kernel, schedule, kernel->has_packed_weights ? &kernel->inputs[1] : nullptr)) ||
      (pack && !stays_inside(pack->weights(), schedule.buffers.at(pack->weights().buffer)))) {
    return "leaves a buffer";
  }
  return nullptr;
}

}  // namespace

void verify(const Graph& graph, std::string_view after) {
  for (const Tensor& tensor : topological_order(graph.roots())) {
    expect(tensor.context() == graph.context, after, tensor, " is in another context");
    if (tensor.inputs().empty()) continue;
    expect(tensor.op().infer(tensor.op(), tensor.inputs(), tensor.attrs()) == tensor.type(), after, tensor,
           " breaks the shape rule of ", tensor.op().name);
  }
  for (const Write& write : graph.writes)
    expect(write.target.type() == write.value.type(), after, write.value, " is written to ", write.target);
}

void verify(const Schedule& schedule, std::string_view after) {
  std::vector<bool> is_written(schedule.buffers.size()), is_read(schedule.buffers.size());
  const auto check = [&](const Step& step) {
    const char* fault = fault_in(step, schedule);
    const Indices reads = step.reads();
    for (int buffer : reads) {
      const BufferInfo& info = schedule.buffers[buffer];
      if (info.is_read_before_written() && is_written[buffer]) fault = "reads a leaf that has been replaced";
      if (info.place != Place::Leaf && !is_written[buffer] && info.bytes > 0)
        fault = "reads a buffer before it is written";
    }
    for (int buffer : step.writes()) {
      if (schedule.buffers[buffer].place != Place::Leaf && is_read[buffer])
        fault = "writes a buffer after it has been read";
      is_written[buffer] = true;
    }
    for (int buffer : reads) is_read[buffer] = true;
    if (fault) expect(false, after, "the step ", step.label(), " ", fault);
  };
  for_each_step(schedule.setup, check);
  for_each_step(schedule.steps, check);
  for (const Operand& output : schedule.outputs) {
    expect(is_written[output.buffer] || output.layout.count() == 0, after, "an output is never written");
  }
}

}  // namespace gradloom
