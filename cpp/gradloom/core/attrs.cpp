#include "gradloom/core/attrs.h"

#include <algorithm>
#include <bit>

#include "gradloom/core/errors.h"

namespace gradloom {
namespace {

struct AppendBits {
  void operator()(int64_t value) const { bits.push_back(value); }
  void operator()(bool value) const { bits.push_back(value); }
  void operator()(double value) const { bits.push_back(std::bit_cast<int64_t>(value)); }
  void operator()(DType value) const { bits.push_back(static_cast<int64_t>(value)); }
  void operator()(const Payload& value) const { bits.push_back(reinterpret_cast<intptr_t>(value.get())); }
  void operator()(const Scalar& value) const {
    (*this)(value.real);
    (*this)(value.integer);
  }
  void operator()(const Ints& values) const {
    bits.push_back(std::ssize(values));
    for (int64_t value : values) bits.push_back(value);
  }

  Ints& bits;
};

}  // namespace

Attrs::Attrs(std::initializer_list<Attr> entries) : entries_(entries) { std::ranges::sort(entries_, {}, &Attr::name); }

template <class Value>
const Value& Attrs::get(std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Attr::name);
  const Value* value = found == entries_.end() ? nullptr : std::get_if<Value>(&found->value);
  if (!value) fail<std::logic_error>("the op has no attribute ", name, " of the type that was asked for");
  return *value;
}

bool Attrs::flag(std::string_view name) const { return get<bool>(name); }
int64_t Attrs::one(std::string_view name) const { return get<int64_t>(name); }
double Attrs::real(std::string_view name) const { return get<double>(name); }
const Ints& Attrs::list(std::string_view name) const { return get<Ints>(name); }
DType Attrs::dtype(std::string_view name) const { return get<DType>(name); }
Scalar Attrs::scalar(std::string_view name) const { return get<Scalar>(name); }
const void* Attrs::payload(std::string_view name) const { return get<Payload>(name).get(); }

bool Attrs::has(std::string_view name) const { return std::ranges::count(entries_, name, &Attr::name) > 0; }

bool Attrs::matches(const AttrSpecs& specs) const {
  return entries_.size() == specs.size() && std::ranges::all_of(specs, [this](const AttrSpec& spec) {
           const auto found = std::ranges::find(entries_, spec.name, &Attr::name);
           return found != entries_.end() && static_cast<AttrType>(found->value.index()) == spec.type;
         });
}

Attrs Attrs::with(std::string_view name, AttrValue value) const {
  Attrs result = *this;
  const auto place = std::ranges::lower_bound(result.entries_, name, {}, &Attr::name);
  if (place != result.entries_.end() && place->name == name)
    place->value = std::move(value);
  else
    result.entries_.insert(place, {name, std::move(value)});
  return result;
}

Ints Attrs::bits() const {
  Ints bits;
  for (const Attr& entry : entries_) std::visit(AppendBits{bits}, entry.value);
  return bits;
}

bool Attrs::operator==(const Attrs& other) const {
  return std::ranges::equal(entries_, other.entries_, {}, &Attr::name, &Attr::name) && bits() == other.bits();
}

}  // namespace gradloom
