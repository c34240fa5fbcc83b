#include <filesystem>

#include "gradloom/bindings/bindings.h"
#include "gradloom/plan/plan.h"

namespace gradloom::bindings {

const py::dtype& numpy_dtype(DType dtype) {
  // Never freed, as the interpreter is gone by the time that statics are.
  static auto& known = *new std::vector<py::dtype*>(all_dtypes().size());
  py::dtype*& entry = known[static_cast<size_t>(dtype)];
  if (!entry) {
    if (dtype == DType::BFloat16) py::module_::import("ml_dtypes");
    entry = new py::dtype(std::string(name_of(dtype)));
  }
  return *entry;
}

py::array new_array(const TensorType& type) { return py::array(numpy_dtype(type.dtype), type.shape); }

bool is_array_of(py::handle object, const TensorType& type) {
  if (!py::isinstance<py::array>(object)) return false;
  const auto array = py::reinterpret_borrow<py::array>(object);
  constexpr int kFlags = int{py::array::c_style} | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
  return (array.flags() & kFlags) == kFlags && array.dtype().equal(numpy_dtype(type.dtype)) &&
         std::equal(type.shape.begin(), type.shape.end(), array.shape(), array.shape() + array.ndim());
}

std::shared_ptr<py::object> hold(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            parked_at_shutdown([&] {
              const PyGILState_STATE state = PyGILState_Ensure();
              Py_XDECREF(held->release().ptr());
              PyGILState_Release(state);
            });
            delete held;
          }};
}

namespace {

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ValueError& error) {
    py::set_error(PyExc_ValueError, error.what());
  } catch (const TypeError& error) {
    py::set_error(PyExc_TypeError, error.what());
  } catch (const IndexError& error) {
    py::set_error(PyExc_IndexError, error.what());
  } catch (const MemoryError& error) {
    py::set_error(PyExc_MemoryError, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    py::set_error(PyExc_OSError,
                  py::make_tuple(error.code().default_error_condition().value(), error.code().message()));
  }
}

// Left to Python's default, pickling with protocol 0 or 1 aborts inside pybind11.
void refuse_pickling(const py::module_& module) {
  for (const auto& [name, type] : py::dict(module.attr("__dict__"))) {
    if (!py::isinstance<py::type>(type) || PyExceptionClass_Check(type.ptr())) continue;
    type.attr("__reduce__") = py::cpp_function(
        [](py::handle) -> std::string {
          fail<TypeError>(
              "graphs and optimizers cannot be pickled or deep-copied; use graph.copy, graph.save or "
              "optimizer.state_dict");
        },
        py::name("__reduce__"), py::is_method(type));
  }
}

}  // namespace
}  // namespace gradloom::bindings

PYBIND11_MODULE(_core, module) {
  using namespace gradloom::bindings;
  module.doc() = "gradloom's C++ core. Private: use the wrappers in the gradloom package.";
  py::register_local_exception_translator(translate);
  // Registered later, so it is tried first.
  py::register_local_exception<gradloom::ContextMismatchError>(module, "ContextMismatchError", PyExc_ValueError);
  py::register_local_exception<gradloom::BudgetError>(
      module, "BudgetError", py::make_tuple(py::handle(PyExc_MemoryError), py::handle(PyExc_ValueError)));
  bind_arguments(module);
  bind_dlpack(module);
  bind_quantizing(module);
  bind_backends(module);
  bind_tensors(module);
  bind_graphs(module);
  bind_optimizers(module);
  bind_ops(module);
  bind_transforms(module);
  refuse_pickling(module);
}
