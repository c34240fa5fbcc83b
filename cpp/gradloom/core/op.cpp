#include "gradloom/core/op.h"

#include <algorithm>

#include "gradloom/core/errors.h"

namespace gradloom {

const Ints& Attrs::list(std::string_view key) const {
  for (const auto& [name, values] : lists) {
    if (name == key) return values;
  }
  fail<std::logic_error>("the op has no attribute ", key);
}

bool Attrs::has(std::string_view key) const {
  return std::ranges::any_of(lists, [key](const auto& entry) { return entry.first == key; });
}

Attrs Attrs::with(std::string_view key, Ints values) const {
  Attrs result = *this;
  std::erase_if(result.lists, [key](const auto& entry) { return entry.first == key; });
  result.lists.emplace_back(key, std::move(values));
  return result;
}

bool Attrs::operator==(const Attrs& other) const {
  return lists == other.lists && scalar.same_bits(other.scalar) && payload == other.payload;
}

}  // namespace gradloom
