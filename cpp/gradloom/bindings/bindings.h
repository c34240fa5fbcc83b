// The parts of the extension module gradloom._core.
//
// A call that takes a context's lock releases the GIL first: the lock's holder may be waiting for the GIL, in a
// backend or an op that is written in Python.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "gradloom/core/tensor.h"

namespace gradloom::bindings {

namespace py = pybind11;

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which would abort the
// process in a destructor. Such a thread sleeps here until the process is gone.
class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};
using WithoutGil = py::call_guard<ReleasedGil>;

void bind_tensors(py::module_& module);
void bind_graphs(py::module_& module);
void bind_ops(py::module_& module);
void bind_backends(py::module_& module);

const py::dtype& numpy_dtype(DType dtype);
py::array new_array(const TensorType& type);
// Whether the object is a C-contiguous, aligned NumPy array of exactly this type.
bool is_array_of(py::handle object, const TensorType& type);

// A Python object that any thread may drop.
std::shared_ptr<py::object> hold(py::object object);
// The buffer object of a backend written in Python, as a Buffer, and back; None if it is not one.
std::shared_ptr<Buffer> buffer_from_python(py::object buffer);
py::object buffer_to_python(const Buffer& buffer);

}  // namespace gradloom::bindings

namespace pybind11::detail {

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
