#include "gradloom/bindings/arguments.h"
#include "gradloom/core/host_buffer.h"
#include "gradloom/core/leaves.h"
#include "gradloom/ops/markers.h"
#include "gradloom/plan/reading.h"

namespace gradloom::bindings {
namespace {

const OpDef& role_named(std::string_view name) {
  for (const OpDef* role : {&kInput, &kParam, &kConstant, &kState}) {
    if (role->name == name) return *role;
  }
  fail("there is no kind of leaf called ", name);
}

py::array read_all(const Tensor& tensor) {
  check_host_can_hold(byte_size(tensor.dtype(), tensor.count()));
  py::array array = new_array(tensor.type());
  void* data = array.mutable_data();
  {
    const ReleasedGil released;
    read_tensor(tensor, data);
  }
  return array;
}

// For writing a file without a second copy in memory. The values change with the leaf's.
py::array borrow(const Tensor& leaf) {
  const Storage& storage = leaf.storage();
  const std::shared_ptr<Buffer> buffer = storage.buffer();
  if (!dynamic_cast<HostBuffer*>(buffer.get()) || !leaf.count()) return read_all(leaf);
  const py::capsule owner(new std::shared_ptr<Buffer>(buffer),
                          [](void* held) { delete static_cast<std::shared_ptr<Buffer>*>(held); });
  std::vector<int64_t> strides;
  for (const int64_t stride : storage.layout().strides) strides.push_back(stride * item_size(leaf.dtype()));
  py::array array(numpy_dtype(leaf.dtype()), std::vector<int64_t>(leaf.shape().begin(), leaf.shape().end()), strides,
                  buffer->data(), owner);
  array.attr("flags").attr("writeable") = false;
  return array;
}

py::array read_part(const Tensor& leaf, int64_t start, int64_t count) {
  py::array array = new_array({leaf.dtype(), {std::clamp<int64_t>(count, 0, leaf.count())}});
  void* data = array.mutable_data();
  {
    const ReleasedGil released;
    leaf.storage().read(data, start, count);
  }
  return array;
}

void write_part(const Tensor& leaf, const py::array& array, int64_t start) {
  const int64_t count = array.size();
  if (!is_array_of(array, {leaf.dtype(), Shape(array.shape(), array.shape() + array.ndim())})) {
    fail<TypeError>("writing to ", leaf, " needs a contiguous array of its dtype");
  }
  const void* data = array.data();
  const ReleasedGil released;
  leaf.storage().write(data, start, count);
}

// Gives (what keeps the memory alive, its address, its strides in elements).
py::tuple share(const Tensor& leaf) {
  std::shared_ptr<Buffer> buffer;
  {
    const ReleasedGil released;
    buffer = leaf.storage().share();
  }
  py::object owner = buffer_to_python(*buffer);
  if (owner.is_none()) {
    owner = py::capsule(new std::shared_ptr<Buffer>(buffer),
                        [](void* held) { delete static_cast<std::shared_ptr<Buffer>*>(held); });
  }
  return py::make_tuple(owner, reinterpret_cast<uintptr_t>(buffer->data()), leaf.storage().layout().strides);
}

void prefer_small_pages(const Tensor& leaf) {
  if (auto* buffer = dynamic_cast<HostBuffer*>(leaf.storage().buffer().get())) buffer->prefer_small_pages();
}

// With an address, `owner` keeps that host memory alive. Without, it is a buffer of the context's Python backend.
Tensor adopt(const ContextPtr& context, std::string_view role, DType dtype, const Shape& shape, const Ints& strides,
             py::object owner, std::optional<uintptr_t> address, bool is_constant) {
  const std::shared_ptr<Buffer> buffer =
      address ? std::make_shared<HostBuffer>(reinterpret_cast<std::byte*>(*address),
                                             byte_size(dtype, element_count(shape)), hold(std::move(owner)))
              : buffer_from_python(std::move(owner));
  const ReleasedGil released;
  return leaf_over(context, role_named(role), Storage::adopt(*context, dtype, {shape, strides}, buffer, is_constant));
}

// Each is the axis that is cut in every input, and that in the output.
std::vector<std::pair<Ints, int64_t>> divisions_of_node(const Tensor& node) {
  Shapes shapes;
  for (const Tensor& input : node.inputs()) shapes.push_back(input.shape());
  std::vector<std::pair<Ints, int64_t>> result;
  for (const auto& [inputs, output] : divisions_of(node.op(), shapes, node.shape(), node.attrs()))
    result.emplace_back(inputs, output);
  return result;
}

}  // namespace

void bind_tensors(py::module_& module) {
  py::class_<Context, ContextPtr> context(module, "Context");
  py::class_<Tensor>(module, "Tensor")
      .def("__bool__", &Tensor::operator bool)
      .def("__str__", [](const Tensor& self) { return text(self); })
      .def_property_readonly("id", [](const Tensor& self) { return self.node()->id; })
      .def_property_readonly("context", [](const Tensor& self) { return self.context(); })
      .def_property_readonly("shape", [](const Tensor& self) { return py::tuple(py::cast(self.shape())); })
      .def_property_readonly("dtype", [](const Tensor& self) { return numpy_dtype(self.dtype()); })
      .def_property_readonly("op", [](const Tensor& self) { return self.op().name; })
      .def_property_readonly("inputs", [](const Tensor& self) { return self.inputs(); })
      .def_property_readonly("attrs", [](const Tensor& self) { return attrs_to_python(self.attrs(), self.dtype()); })
      .def_property_readonly("divisions", divisions_of_node)
      .def_property("name", &Tensor::name, [](const Tensor& self, std::string name) { self.set_name(std::move(name)); })
      .def_property(
          "trainable", [](const Tensor& self) { return self.node()->trainable; },
          [](const Tensor& self, bool trainable) {
            if (trainable && !self.made_by(kParam)) fail(self, " is not a parameter, so it cannot be trained");
            self.node()->trainable = trainable;
          })
      .def("accumulator", py::overload_cast<const Tensor&>(accumulator_of), WithoutGil())
      .def("read", read_all)
      .def("borrow", borrow)
      .def("read_part", read_part)
      .def("write", write_part)
      .def(
          "clear", [](const Tensor& self) { self.storage().clear(); }, WithoutGil())
      .def(
          "discard", [](const Tensor& self) { self.storage().discard(); }, WithoutGil())
      .def("fill_uniform", checked(fill_uniform), WithoutGil())
      .def("fill_normal", checked(fill_normal), WithoutGil())
      .def_property_readonly("is_shared", [](const Tensor& self) { return self.storage().is_shared(); })
      .def("prefer_small_pages", prefer_small_pages)
      .def("share", share);
  module.attr("NO_TENSOR") = Tensor();

  context.def(py::init(&Context::create))
      .def("close", &Context::close, WithoutGil())
      .def_property_readonly("closed", &Context::closed)
      .def("find", &Context::find)
      .def("random_state", &Context::random_state)
      .def(
          "leaf",
          [](const ContextPtr& self, std::string_view role, const Shape& shape, DType dtype) {
            return make_leaf(self, role_named(role), shape, dtype);
          },
          WithoutGil())
      .def("adopt", adopt);
  module.def("topological_order", py::overload_cast<const Tensors&>(topological_order));
  module.def("check_dtype", [](DType dtype) { return dtype; });
}

}  // namespace gradloom::bindings
