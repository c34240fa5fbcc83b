#include "gradloom/core/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "gradloom/core/errors.h"

namespace gradloom {
namespace {

struct Description {
  std::string_view name;
  int64_t size;
};

constexpr std::array<Description, 7> kDescriptions{
    {{"bool", 1}, {"uint8", 1}, {"int32", 4}, {"int64", 8}, {"float16", 2}, {"bfloat16", 2}, {"float32", 4}}};

}  // namespace

std::string_view name_of(DType dtype) { return kDescriptions[static_cast<size_t>(dtype)].name; }
int64_t item_size(DType dtype) { return kDescriptions[static_cast<size_t>(dtype)].size; }
int64_t byte_size(DType dtype, int64_t count) { return item_size(dtype) * count; }
std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

DType dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDescriptions.size(); ++i) {
    if (kDescriptions[i].name == name) return static_cast<DType>(i);
  }
  fail<TypeError>("dtype ", name, " is not supported: use float32, float16, bfloat16, int64, int32, uint8 or bool");
}

DType promote(DType a, DType b) { return a != b && is_float(a) && is_float(b) ? DType::Float32 : std::max(a, b); }

float from_float16(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16, magnitude = (bits & 0x7fffu) << 13;
  if (magnitude >= 0x7c00u << 13) return std::bit_cast<float>(sign | magnitude | 0x7f800000u);
  if (magnitude < 0x400u << 13) return static_cast<float>(bits & 0x3ff) * (sign ? -0x1p-24f : 0x1p-24f);
  return std::bit_cast<float>(sign | (magnitude + (112u << 23)));
}

uint16_t to_float16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), sign = (bits >> 16) & 0x8000u, magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return sign | 0x7e00u;
  if (magnitude >= 0x47800000u) return sign | 0x7c00u;
  // Adding 0.5 leaves a subnormal half, correctly rounded, in the low bits.
  if (magnitude < 0x38800000u) return sign | (std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) - 0x3f000000u);
  return sign | ((magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1)) >> 13);
}

float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

uint16_t to_bfloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
}

int64_t to_integer(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return value <= -0x1p63 ? std::numeric_limits<int64_t>::min() : static_cast<int64_t>(value);
}

Scalar Scalar::as(DType dtype) const {
  switch (dtype) {
    case DType::Bool: return of_integer(real != 0);
    case DType::UInt8: return of_integer(static_cast<uint8_t>(integer));
    case DType::Int32: return of_integer(static_cast<int32_t>(integer));
    case DType::Int64: return of_integer(integer);
    case DType::Float16: return of_real(from_float16(to_float16(static_cast<float>(real))));
    case DType::BFloat16: return of_real(from_bfloat16(to_bfloat16(static_cast<float>(real))));
    default: return of_real(static_cast<float>(real));
  }
}

bool Scalar::same_bits(const Scalar& other) const {
  return integer == other.integer && std::bit_cast<uint64_t>(real) == std::bit_cast<uint64_t>(other.real);
}

Scalar load_scalar(const void* data, int64_t index, DType dtype) {
  switch (dtype) {
    case DType::Bool: return Scalar::of_integer(static_cast<const uint8_t*>(data)[index] != 0);
    case DType::UInt8: return Scalar::of_integer(static_cast<const uint8_t*>(data)[index]);
    case DType::Int32: return Scalar::of_integer(static_cast<const int32_t*>(data)[index]);
    case DType::Int64: return Scalar::of_integer(static_cast<const int64_t*>(data)[index]);
    case DType::Float16: return Scalar::of_real(from_float16(static_cast<const uint16_t*>(data)[index]));
    case DType::BFloat16: return Scalar::of_real(from_bfloat16(static_cast<const uint16_t*>(data)[index]));
    default: return Scalar::of_real(static_cast<const float*>(data)[index]);
  }
}

void store_scalar(void* data, int64_t index, DType dtype, Scalar value) {
  const auto real = static_cast<float>(value.real);
  switch (dtype) {
    case DType::Bool: static_cast<uint8_t*>(data)[index] = value.real != 0; break;
    case DType::UInt8: static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(value.integer); break;
    case DType::Int32: static_cast<int32_t*>(data)[index] = static_cast<int32_t>(value.integer); break;
    case DType::Int64: static_cast<int64_t*>(data)[index] = value.integer; break;
    case DType::Float16: static_cast<uint16_t*>(data)[index] = to_float16(real); break;
    case DType::BFloat16: static_cast<uint16_t*>(data)[index] = to_bfloat16(real); break;
    case DType::Float32: static_cast<float*>(data)[index] = real; break;
  }
}

}  // namespace gradloom
