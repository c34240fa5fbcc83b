// The exceptions that gradloom raises. The bindings map each to the Python exception of the same name.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace gradloom {

struct ValueError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
// Tensors or graphs of different contexts have met.
struct ContextMismatchError : ValueError {
  using ValueError::ValueError;
};
struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct IndexError : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct MemoryError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class Error = ValueError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

}  // namespace gradloom
