#include "gradloom/bindings/arguments.h"

#include "gradloom/core/leaves.h"

namespace gradloom::bindings {
namespace {

bool is_list_or_tuple(py::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

bool holds_tensor(py::handle value) {
  if (!is_list_or_tuple(value)) return handle_in(value).has_value();
  return std::any_of(value.begin(), value.end(), [](py::handle item) { return handle_in(item).has_value(); });
}

[[noreturn]] void raise_refusal(py::handle type, py::handle value, const std::string& problem) {
  const py::object error = type("an argument " + problem);
  error.attr("refused") = py::make_tuple(value, problem);
  py::set_error(type, error);
  throw py::error_already_set();
}

[[noreturn]] void refuse_size(py::handle value) { raise_refusal(PyExc_ValueError, value, "does not fit 64 bits"); }

}  // namespace

std::optional<Tensor> handle_in(py::handle value) {
  const py::object handle = py::getattr(value, "_handle", py::none());
  return py::isinstance<Tensor>(handle) ? std::optional(handle.cast<Tensor>()) : std::nullopt;
}

Ints integers_in(py::handle values) {
  const bool is_several = !PyLong_Check(values.ptr()) && py::hasattr(values, "__iter__") &&
                          !py::getattr(values, "ndim", py::none()).equal(py::int_(0));
  Ints result;
  for (const py::handle item : is_several ? py::reinterpret_borrow<py::object>(values) : py::make_tuple(values)) {
    const auto index = py::reinterpret_steal<py::object>(PyNumber_Index(item.ptr()));
    if (!index) {
      PyErr_Clear();
      refuse(values, description(&result));
    }
    int overflow = 0;
    result.push_back(PyLong_AsLongLongAndOverflow(index.ptr(), &overflow));
    if (overflow || result.back() == INT64_MIN) refuse_size(values);
  }
  return result;
}

void warn_if_changing_tensor(py::handle value) {
  const std::optional<Tensor> tensor = handle_in(value);
  const auto can_change = [](const Tensor& node) { return node.op().kind == OpKind::Leaf && !node.made_by(kConstant); };
  if (!tensor || std::ranges::none_of(topological_order({*tensor}), can_change)) return;
  const std::string message = text("settings are fixed when a graph is built, so the op keeps the value that ", *tensor,
                                   " has now, and gives it no gradient; pass tensor.item() if that is meant");
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) throw py::error_already_set();
}

void refuse(py::handle value, std::string_view wanted) {
  const bool wants_number =
      wanted == description(static_cast<int64_t*>(nullptr)) || wanted == description(static_cast<double*>(nullptr));
  if (wants_number && PyLong_Check(value.ptr())) refuse_size(value);
  const bool has_tensor = holds_tensor(value), wants_tensor = wanted.find("Tensor") != wanted.npos;
  const bool is_plain = value.is_none() || PyUnicode_Check(value.ptr()) || is_list_or_tuple(value) ||
                        py::isinstance(value, py::module_::import("numbers").attr("Number"));
  const py::object shown = is_plain ? py::module_::import("reprlib").attr("repr")(value)
                                    : py::object(py::type::handle_of(value).attr("__name__"));
  const char* const cause =
      has_tensor && !wants_tensor
          ? ": shapes, axes and settings are fixed when a graph is built, before a tensor has its "
            "value. tensor.item() or tensor.numpy() gives the value that it has now"
          : "";
  raise_refusal(PyExc_TypeError, value, text("must be ", wanted, ", not ", shown.cast<std::string>(), cause));
}

void bind_arguments(py::module_& module) {
  module.def("refuse", [](const py::object& value, std::string_view wanted) { refuse(value, wanted); });
  module.def("ints", [](const py::object& values) { return integers_in(values); });
  module.def("integer", [](const py::object& value) {
    if (!PyIndex_Check(value.ptr()) || handle_in(value)) refuse(value, "an integer");
    return convert<int64_t>(value);
  });
}

}  // namespace gradloom::bindings
