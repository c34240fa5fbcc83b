// An op's settings: named values, each of the type that the op declares.
#pragma once

#include <memory>
#include <string_view>
#include <variant>
#include <vector>

#include "gradloom/core/dtype.h"
#include "gradloom/core/shape.h"

namespace gradloom {

// A user's callback. It equals only itself.
using Payload = std::shared_ptr<const void>;

using AttrValue = std::variant<bool, int64_t, double, Ints, DType, Scalar, Payload>;
// In the order of AttrValue.
enum class AttrType { Flag, Integer, Real, List, DType, Scalar, Payload };

// Names are string literals.
struct AttrSpec {
  std::string_view name;
  AttrType type;
};
using AttrSpecs = std::vector<AttrSpec>;

struct Attr {
  std::string_view name;
  AttrValue value;
};

class Attrs {
 public:
  Attrs() = default;
  Attrs(std::initializer_list<Attr> entries);

  // Each throws std::logic_error if there is no attribute of that name and type.
  bool flag(std::string_view name) const;
  int64_t one(std::string_view name) const;
  double real(std::string_view name) const;
  const Ints& list(std::string_view name) const;
  DType dtype(std::string_view name) const;
  Scalar scalar(std::string_view name) const;
  const void* payload(std::string_view name) const;

  bool has(std::string_view name) const;
  // Whether these are just the attributes that are specified.
  bool matches(const AttrSpecs& specs) const;
  Attrs with(std::string_view name, AttrValue value) const;

  const std::vector<Attr>& entries() const { return entries_; }
  // The values' bits. Among the attributes of one op, equal bits mean equal values.
  Ints bits() const;
  bool operator==(const Attrs& other) const;

 private:
  template <class Value>
  const Value& get(std::string_view name) const;

  std::vector<Attr> entries_;  // Sorted by name.
};

}  // namespace gradloom
