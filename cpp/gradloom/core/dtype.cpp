#include "gradloom/core/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "gradloom/core/errors.h"

namespace gradloom {
namespace {

template <class Stored>
constexpr DTypeTraits integer_traits(std::string_view name) {
  return {
      name, sizeof(Stored),
      [](const void* data, int64_t i) { return Scalar::of_integer(static_cast<const Stored*>(data)[i]); },
      [](void* data, int64_t i, Scalar value) { static_cast<Stored*>(data)[i] = static_cast<Stored>(value.integer); }};
}

template <class Stored, float (*kWiden)(Stored), Stored (*kNarrow)(float)>
constexpr DTypeTraits float_traits(std::string_view name) {
  return {name, sizeof(Stored),
          [](const void* data, int64_t i) { return Scalar::of_real(kWiden(static_cast<const Stored*>(data)[i])); },
          [](void* data, int64_t i, Scalar value) {
            static_cast<Stored*>(data)[i] = kNarrow(static_cast<float>(value.real));
          }};
}

float unchanged(float value) { return value; }

constexpr DTypeTraits kDTypes[] = {
    {"bool", 1,
     [](const void* data, int64_t i) { return Scalar::of_integer(static_cast<const uint8_t*>(data)[i] != 0); },
     [](void* data, int64_t i, Scalar value) { static_cast<uint8_t*>(data)[i] = value.real != 0; }},
    integer_traits<uint8_t>("uint8"),
    integer_traits<int32_t>("int32"),
    integer_traits<int64_t>("int64"),
    float_traits<uint16_t, from_float16, to_float16>("float16"),
    float_traits<uint16_t, from_bfloat16, to_bfloat16>("bfloat16"),
    float_traits<float, unchanged, unchanged>("float32"),
};

}  // namespace

std::span<const DTypeTraits> all_dtypes() { return kDTypes; }
const DTypeTraits& traits_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

DType dtype_named(std::string_view name) {
  const auto found = std::ranges::find(kDTypes, name, &DTypeTraits::name);
  if (found != std::end(kDTypes)) return static_cast<DType>(found - kDTypes);
  std::string known(kDTypes[0].name);
  for (const DTypeTraits& traits : all_dtypes().subspan(1))
    known = text(traits.name, &traits == kDTypes + 1 ? " or " : ", ", known);
  fail<TypeError>("dtype ", name, " is not supported: use ", known);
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
  alignas(int64_t) std::byte element[sizeof(int64_t)];
  store_scalar(element, 0, dtype, *this);
  return load_scalar(element, 0, dtype);
}

bool Scalar::same_bits(const Scalar& other) const {
  return integer == other.integer && std::bit_cast<uint64_t>(real) == std::bit_cast<uint64_t>(other.real);
}

}  // namespace gradloom
