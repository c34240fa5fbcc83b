// The transforms, on flat lists of tensors. Python's wrappers take nested arguments apart and put results together.
#include "gradloom/autodiff/derivatives.h"
#include "gradloom/autodiff/vmap.h"
#include "gradloom/bindings/bindings.h"
#include "gradloom/ops/scan.h"

namespace gradloom::bindings {
namespace {

py::object call_with_tensors(const py::object& function, const Tensors& tensors) {
  return call_python(function, py::make_tuple(Tensors(tensors)));
}

TensorFunction tensor_function(const py::function& function) {
  return [held = hold(function)](const Tensors& tensors) {
    const py::gil_scoped_acquire gil;
    return call_with_tensors(*held, tensors).cast<Tensors>();
  };
}

FunctionWithRule function_with_rule(const py::function& function) {
  return [held = hold(function)](const Tensors& tensors) {
    const py::gil_scoped_acquire gil;
    const auto [results, rule] = call_with_tensors(*held, tensors).cast<std::pair<Tensors, py::function>>();
    return std::pair(results, tensor_function(rule));
  };
}

}  // namespace

void bind_transforms(py::module_& module) {
  using Owner = const ContextPtr&;
  using Callable = const py::function&;
  module.def("vmap", [](Owner context, Callable function, const Tensors& batches, int64_t size) {
    std::vector<std::pair<Tensor, bool>> results;
    for (const auto& [value, has_batch] : vmap(context, tensor_function(function), all_with(true, batches), size))
      results.emplace_back(value, has_batch);
    return results;
  });
  module.def("jvp", [](Owner context, Callable function, const Tensors& primals, const Tensors& tangents) {
    return jvp(context, tensor_function(function), primals, tangents);
  });
  module.def("jacobian", [](Owner context, Callable function, const Tensors& inputs) {
    return jacobian(context, tensor_function(function), inputs);
  });
  module.def("scan_body", [](const Tensor& node) {
    if (!node.made_by(kScan)) fail(node, " is not a scan");
    const ScanBody& body = body_of(node);
    return std::tuple(body.arguments, body.results, body.carries, body.sliced, body.length, body.reverse);
  });
  module.def("scan", [](Owner context, Callable step, const Tensors& init, const Tensors& xs, int64_t length,
                        bool reverse) { return scan(context, tensor_function(step), init, xs, length, reverse); });
  module.def("apply_with_rule", [](Owner context, const std::string& name, Callable function, const Tensors& given) {
    return apply_with_rule(context, name, function_with_rule(function), given);
  });
}

}  // namespace gradloom::bindings
