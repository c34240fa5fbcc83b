// The parts of the extension module gradloom._core.
//
// A call that takes a context's lock releases the GIL first: the lock's holder may be waiting for the GIL, in a
// backend or an op that is written in Python.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <thread>

#include "gradloom/core/tensor.h"

namespace gradloom::bindings {

namespace py = pybind11;

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack. That would abort the
// process in a destructor, or free Python objects without the GIL. So such a thread sleeps here until the process is
// gone. `call` is one call of Python's C API, and holds no object of its own.
template <class Call>
auto parked_at_shutdown(Call call) {
  try {
    return call();
  } catch (...) {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

// Any Python code may give up the GIL, so it is called through this.
inline py::object call_python(py::handle function, const py::tuple& arguments) {
  PyObject* const result = parked_at_shutdown([&] { return PyObject_Call(function.ptr(), arguments.ptr(), nullptr); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    parked_at_shutdown([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};
using WithoutGil = py::call_guard<ReleasedGil>;

void bind_tensors(py::module_& module);
void bind_graphs(py::module_& module);
void bind_optimizers(py::module_& module);
void bind_ops(py::module_& module);
void bind_transforms(py::module_& module);
void bind_backends(py::module_& module);
void bind_arguments(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_quantizing(py::module_& module);

const py::dtype& numpy_dtype(DType dtype);
py::array new_array(const TensorType& type);
// Whether the object is a C-contiguous, aligned NumPy array of exactly this type.
bool is_array_of(py::handle object, const TensorType& type);

// A scalar becomes a float or an int, as `dtype` says.
py::object scalar_to_python(Scalar scalar, DType dtype);
py::dict attrs_to_python(const Attrs& attrs, DType dtype);
Attrs attrs_from_python(const OpDef& op, const py::dict& given);

// A Python object that any thread may drop.
std::shared_ptr<py::object> hold(py::object object);
// The buffer object of a backend written in Python, as a Buffer, and back; None if it is not one.
std::shared_ptr<Buffer> buffer_from_python(py::object buffer);
py::object buffer_to_python(const Buffer& buffer);

}  // namespace gradloom::bindings

namespace pybind11::detail {

template <class Number, uint32_t kInPlace>
struct type_caster<gradloom::ShortVector<Number, kInPlace>>
    : list_caster<gradloom::ShortVector<Number, kInPlace>, Number> {};

// Dtypes cross as their names, and scalars as Python numbers.
template <>
struct type_caster<gradloom::DType> {
  PYBIND11_TYPE_CASTER(gradloom::DType, const_name("str"));
  bool load(handle source, bool) {
    if (!isinstance<str>(source)) return false;
    value = gradloom::dtype_named(source.cast<std::string>());
    return true;
  }
  static handle cast(gradloom::DType dtype, return_value_policy, handle) {
    return pybind11::cast(gradloom::name_of(dtype)).release();
  }
};

template <>
struct type_caster<gradloom::Scalar> {
  PYBIND11_TYPE_CASTER(gradloom::Scalar, const_name("float"));
  bool load(handle source, bool) {
    if (make_caster<int64_t> integer; integer.load(source, false)) {
      value = gradloom::Scalar::of_integer(integer);
      return true;
    }
    make_caster<double> real;
    if (!real.load(source, true)) return false;
    value = gradloom::Scalar::of_real(real);
    return true;
  }
};

}  // namespace pybind11::detail
