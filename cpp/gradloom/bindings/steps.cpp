#include "gradloom/bindings/steps.h"

namespace gradloom::bindings {
namespace {

// An operand with what the plan knows of its buffer, so that it can answer questions by itself.
struct PlacedOperand : Operand {
  Place place = Place::Arena;
  int64_t misalignment = 0;  // Of the buffer, which only borrowed memory has. It stays so when the arena moves.

  int64_t offset() const { return byte_size(dtype, layout.offset); }

  bool is_aligned(int64_t width) const {
    return (misalignment + offset()) % std::clamp<int64_t>(byte_size(dtype, width), 1, 16) == 0;
  }

  bool has_packs(int64_t width, int64_t axis) const {
    if (axis < 0) axis += layout.rank();
    if (width < 1 || axis < 0 || axis >= layout.rank())
      fail("has_packs: no such width or axis in ", show(layout.shape));
    for (int64_t other = 0; other < layout.rank(); ++other) {
      if (other != axis && layout.shape[other] > 1 && layout.strides[other] % width != 0) return false;
    }
    return layout.strides[axis] == 1 && layout.shape[axis] % width == 0 && is_aligned(width);
  }

  PlacedOperand viewed(const Shape& shape, const std::optional<Ints>& strides) const {
    if (strides && strides->size() != shape.size()) fail("viewed: needs one stride for each axis of ", show(shape));
    PlacedOperand view = *this;
    view.layout = {shape, strides.value_or(Layout::row_major(shape).strides), layout.offset};
    return view;
  }
};
using PlacedOperands = std::vector<PlacedOperand>;

// The step's own lists of operands are not shown.
template <class Kind>
struct Placed {
  PlacedOperands inputs, outputs;
  Kind step;
};
using PlacedMap = Placed<MapStep>;
struct PlacedKernel : Placed<KernelStep> {
  std::optional<PlacedMap> epilogue;
};

template <class Kind>
Placed<Kind> placed(const Kind& step, const Plan* plan) {
  const auto place_all = [&](const std::vector<Operand>& operands) {
    PlacedOperands all;
    for (const Operand& operand : operands) {
      PlacedOperand& one = all.emplace_back(PlacedOperand{operand});
      if (!plan) continue;
      one.place = plan->buffers[operand.buffer].place;
      one.misalignment = reinterpret_cast<uintptr_t>(plan->addresses[operand.buffer]) % kBufferAlignment;
    }
    return all;
  };
  return {place_all(step.inputs), place_all(step.outputs), step};
}

std::string_view source_of(const OpDef* op, DType operands) {
  return !op ? "" : is_float(operands) ? op->formula.real_source : op->formula.integer_source;
}

// Each input goes to its output, folded as `like` says if that has an entry for it.
PlacedMap copying(const PlacedOperands& inputs, const PlacedOperands& outputs, std::vector<Result> like) {
  PlacedMap map{inputs, outputs, {}};
  like.resize(inputs.size());
  for (int i = 0; i < std::ssize(inputs); ++i) {
    map.step.code.push_back({Instruction::Kind::Load, inputs[i].dtype, {i}});
    map.step.results.push_back({i, like[i].combine, like[i].neutral});
  }
  return map;
}

void bind_operand(py::module_& module) {
  using namespace py::literals;
  using Self = const PlacedOperand&;
  py::class_<PlacedOperand>(module, "Operand", "A strided view of a numbered buffer. Strides count elements.")
      .def(
          py::init([](int buffer, int64_t offset, DType dtype, const Shape& shape) {
            return PlacedOperand{{buffer, dtype, {shape, Layout::row_major(shape).strides, offset / item_size(dtype)}}};
          }),
          "buffer"_a, "offset"_a, "dtype"_a, "shape"_a)
      .def_property_readonly("buffer", [](Self self) { return self.buffer; })
      .def_property_readonly("dtype", [](Self self) { return self.dtype; })
      .def_property_readonly("shape", [](Self self) { return self.layout.shape; })
      .def_property_readonly("strides", [](Self self) { return self.layout.strides; })
      .def_property_readonly("count", [](Self self) { return self.layout.count(); })
      .def_property_readonly("offset", &PlacedOperand::offset,
                             "The bytes from its buffer's start to its first element.")
      .def_property_readonly(
          "span",
          [](Self self) {
            const auto [low, high] = self.layout.bounds();
            return std::pair(byte_size(self.dtype, low), byte_size(self.dtype, high));
          },
          "The bytes of its buffer that it touches lie from the first up to the second.")
      .def_property_readonly(
          "reach",
          [](Self self) {
            return std::max(self.layout.bounds().second - self.layout.bounds().first, self.layout.count());
          },
          "A bound on the indices and offsets of its elements.")
      .def_property_readonly("is_leaf", [](Self self) { return self.place == Place::Leaf; })
      .def_property_readonly(
          "is_tile", [](Self self) { return self.place == Place::Tile; },
          "Whether it is a product's result as its epilogue gets it, which is never stored.")
      .def("as_tile",
           [](PlacedOperand self) {
             self.place = Place::Tile;
             return self;
           })
      .def("is_aligned", &PlacedOperand::is_aligned, "width"_a,
           "Whether a pack of `width` elements may be loaded from its start.")
      .def("has_packs", &PlacedOperand::has_packs, "width"_a, "axis"_a = -1,
           "Whether it consists of aligned packs of `width` elements along `axis`.")
      .def("viewed", &PlacedOperand::viewed, "shape"_a, "strides"_a = py::none());
}

}  // namespace

py::object step_to_python(const Step& step, const Plan* plan) {
  if (const auto* map = step.as<MapStep>()) return py::cast(placed(*map, plan));
  const auto& kernel = std::get<KernelStep>(step);  // This target asks for no packing and no regions.
  PlacedKernel result{placed(kernel, plan), {}};
  if (kernel.epilogue) result.epilogue = placed(*kernel.epilogue, plan);
  return py::cast(std::move(result));
}

void bind_steps(py::module_& module) {
  using namespace py::literals;
  bind_operand(module);
  py::class_<Instruction>(module, "Instruction", "Instruction i of a map defines value i.")
      .def_property_readonly("op",
                             [](const Instruction& self) -> std::string_view {
                               if (self.op) return self.op->name;
                               return self.kind == Instruction::Kind::Load ? "load" : "constant";
                             })
      .def_readonly("dtype", &Instruction::dtype)
      .def_readonly("args", &Instruction::args)
      .def_property_readonly("constant",
                             [](const Instruction& self) { return scalar_to_python(self.constant, self.dtype); })
      .def(
          "source", [](const Instruction& self, DType operands) { return source_of(self.op, operands); }, "operands"_a,
          "A C expression over a, b and c, or nothing for a conversion.");
  py::class_<Result>(module, "Result", "What goes to one output of a map.")
      .def_readonly("value", &Result::value)
      .def_property_readonly("reduces", [](const Result& self) { return self.combine != nullptr; })
      .def(
          "combine", [](const Result& self, DType dtype) { return source_of(self.combine, dtype); }, "dtype"_a,
          "A C expression over a and b.")
      .def("neutral", [](const Result& self, DType dtype) { return scalar_to_python(self.neutral, dtype); }, "dtype"_a);
  py::class_<PlacedMap>(module, "MapStep", "Code that runs at every index of one shape, with a result for each output.")
      .def_static("copying", copying, "inputs"_a, "outputs"_a, "like"_a)
      .def_readonly("inputs", &PlacedMap::inputs)
      .def_readonly("outputs", &PlacedMap::outputs)
      .def_property_readonly("code", [](const PlacedMap& self) { return self.step.code; })
      .def_property_readonly("results", [](const PlacedMap& self) { return self.step.results; })
      .def(
          "over",
          [](const PlacedMap& self, const PlacedOperands& inputs, const PlacedOperands& outputs) {
            return PlacedMap{inputs, outputs, self.step};
          },
          "inputs"_a, "outputs"_a, "The same code over other operands.");
  py::class_<PlacedKernel>(module, "KernelStep", "One op that the backend implements.")
      .def_readonly("inputs", &PlacedKernel::inputs)
      .def_readonly("outputs", &PlacedKernel::outputs)
      .def_readonly("epilogue", &PlacedKernel::epilogue)
      .def_property_readonly("op", [](const PlacedKernel& self) { return self.step.op->name; })
      .def_property_readonly(
          "attrs", [](const PlacedKernel& self) { return attrs_to_python(self.step.attrs, self.outputs[0].dtype); });
}

}  // namespace gradloom::bindings
