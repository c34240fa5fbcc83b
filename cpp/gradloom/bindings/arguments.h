// Converting an op's arguments, with a short message for one that does not convert.
//
// The exception's attribute `refused` holds the value and what is wrong with it. Python's wrappers use that to name the
// parameter, which only they know.
#pragma once

#include "gradloom/bindings/bindings.h"

namespace gradloom::bindings {

// `wanted` completes "must be".
[[noreturn]] void refuse(py::handle value, std::string_view wanted);
// A setting is read once, which is a surprise if it is a tensor whose value can change.
void warn_if_changing_tensor(py::handle value);
// Of the tensor that a gradloom.Tensor wraps.
std::optional<Tensor> handle_in(py::handle value);
// One integer or several. Unlike pybind11's conversion, this takes only what Python takes as an index.
Ints integers_in(py::handle values);

template <class T>
std::string_view description(const T*) {
  if (std::is_same_v<T, bool>) return "True or False";
  if (std::is_integral_v<T>) return "an integer";
  if (std::is_floating_point_v<T> || std::is_same_v<T, Scalar>) return "a number";
  if (std::is_convertible_v<T, std::string_view> || std::is_same_v<T, DType>) return "a string";
  if (std::is_same_v<T, Tensor>) return "a Tensor, which ctx.constant, ctx.param and ctx.input make";
  return std::is_same_v<T, Ints> ? "an integer or a sequence of integers" : "a sequence of numbers";
}

template <class T>
std::string_view description(const std::optional<T>*) {
  return description(static_cast<const T*>(nullptr));
}

template <class T>
T convert(py::handle value) {
  py::detail::make_caster<T> caster;
  if (!caster.load(value, false)) {
    if (!caster.load(value, true)) refuse(value, description(static_cast<const T*>(nullptr)));
    warn_if_changing_tensor(value);
  }
  return py::detail::cast_op<const T&>(caster);
}

template <>
inline Tensor convert(py::handle value) {
  if (py::isinstance<Tensor>(value)) return value.cast<Tensor>();
  const std::optional<Tensor> handle = handle_in(value);
  if (!handle) refuse(value, description(static_cast<const Tensor*>(nullptr)));
  return *handle;
}

template <>
inline Ints convert(py::handle value) {
  return integers_in(value);
}

template <>
inline std::optional<Ints> convert(py::handle value) {
  return value.is_none() ? std::nullopt : std::optional(integers_in(value));
}

template <class T>
struct Argument {
  std::optional<T> value;
};

// The function, with arguments that go through `convert`.
template <class Result, class... Parameters>
auto checked(Result (*function)(Parameters...)) {
  return
      [function](Argument<std::decay_t<Parameters>>... arguments) { return function(std::move(*arguments.value)...); };
}

}  // namespace gradloom::bindings

template <class T>
struct pybind11::detail::type_caster<gradloom::bindings::Argument<T>> {
  PYBIND11_TYPE_CASTER(gradloom::bindings::Argument<T>, make_caster<T>::name);
  bool load(handle source, bool) {
    value.value = gradloom::bindings::convert<T>(source);
    return true;
  }
};
