// The functions that an elementwise formula may call. A backend that generates code from the formulas' source
// supplies the same names.
#pragma once

#include <cmath>
#include <cstdint>

namespace gradloom::formulas {

using std::acos, std::asin, std::atan, std::atan2, std::ceil, std::cos, std::erf, std::exp, std::expm1, std::fabs,
    std::floor, std::fmod, std::log, std::log1p, std::pow, std::rint, std::sin, std::sqrt, std::tan, std::tanh,
    std::trunc;

// Division by zero gives 0, as in NumPy.
inline int64_t int_floor_divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t int_power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  int64_t result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

// With the sign of the divisor.
inline double floored_remainder(double a, double b) {
  const double rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace gradloom::formulas
