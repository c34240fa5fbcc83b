// Element types, and single values of them.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <span>
#include <string_view>

namespace gradloom {

// In order of promotion.
enum class DType : uint8_t { Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32 };

constexpr bool is_float(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }
DType promote(DType a, DType b);
// The type that sums and products are carried in: float32 or int64.
constexpr DType accumulator_of(DType dtype) { return is_float(dtype) ? DType::Float32 : DType::Int64; }

float from_float16(uint16_t bits);
uint16_t to_float16(float value);
float from_bfloat16(uint16_t bits);
uint16_t to_bfloat16(float value);
// Truncates; NaN gives 0 and values past the range saturate.
int64_t to_integer(double value);

// One value, held both ways so that int64 loses nothing.
struct Scalar {
  double real = 0;
  int64_t integer = 0;

  static Scalar of_real(double value) { return {value, to_integer(value)}; }
  static Scalar of_integer(int64_t value) { return {static_cast<double>(value), value}; }
  // The nearest value that `dtype` holds; integers wrap.
  Scalar as(DType dtype) const;
  bool same_bits(const Scalar& other) const;
};

// All that generic code knows of a dtype.
struct DTypeTraits {
  std::string_view name;
  int64_t bytes;
  Scalar (*load)(const void* data, int64_t index);
  void (*store)(void* data, int64_t index, Scalar value);
};

// In the order of DType.
std::span<const DTypeTraits> all_dtypes();
const DTypeTraits& traits_of(DType dtype);
DType dtype_named(std::string_view name);
inline std::string_view name_of(DType dtype) { return traits_of(dtype).name; }
std::ostream& operator<<(std::ostream& stream, DType dtype);

inline int64_t item_size(DType dtype) { return traits_of(dtype).bytes; }
inline int64_t byte_size(DType dtype, int64_t count) { return count * item_size(dtype); }

inline Scalar load_scalar(const void* data, int64_t index, DType dtype) { return traits_of(dtype).load(data, index); }
inline void store_scalar(void* data, int64_t index, DType dtype, Scalar value) {
  traits_of(dtype).store(data, index, value);
}

}  // namespace gradloom
