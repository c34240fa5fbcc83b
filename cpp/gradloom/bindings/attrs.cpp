// An op's attributes as a dict, and back.
#include "gradloom/bindings/arguments.h"

namespace gradloom::bindings {
namespace {

struct ToPython {
  py::object operator()(const Scalar& value) const { return scalar_to_python(value, dtype); }
  py::object operator()(const Payload&) const { return py::none(); }
  py::object operator()(const auto& value) const { return py::cast(value); }

  DType dtype;
};

AttrValue attr_from_python(py::handle value, AttrType type) {
  switch (type) {
    case AttrType::Flag: return convert<bool>(value);
    case AttrType::Integer: return convert<int64_t>(value);
    case AttrType::Real: return convert<double>(value);
    case AttrType::List: return convert<Ints>(value);
    case AttrType::DType: return convert<DType>(value);
    case AttrType::Scalar: return convert<Scalar>(value);
    default: fail<TypeError>("a callback cannot be given as an attribute");
  }
}

}  // namespace

py::object scalar_to_python(Scalar scalar, DType dtype) {
  return is_float(dtype) ? py::cast(scalar.real) : py::cast(scalar.integer);
}

py::dict attrs_to_python(const Attrs& attrs, DType dtype) {
  py::dict result;
  for (const auto& [name, value] : attrs.entries()) result[py::cast(name)] = std::visit(ToPython{dtype}, value);
  return result;
}

Attrs attrs_from_python(const OpDef& op, const py::dict& given) {
  Attrs attrs;
  for (const auto& [name, type] : op.attributes)
    attrs = attrs.with(name, attr_from_python(given[py::cast(name)], type));
  return attrs;
}

}  // namespace gradloom::bindings
