// The loops that a map is made of: one op over a tile, folds, and copies between memory and tiles.
#pragma once

#include "gradloom/backends/cpu/isa/math.h"

namespace gradloom::cpu {
namespace {

// Cheap formulas are unrolled, or the loop itself would be most of their cost.
template <auto kFormula, bool kUnrolls>
void float_map(void* out, const MapValue& a, const MapValue& b, const MapValue& c, int64_t count) {
  const float *x = static_cast<const float*>(a.data), *y = static_cast<const float*>(b.data),
              *z = static_cast<const float*>(c.data);
  const int64_t x_mask = a.mask, y_mask = b.mask, z_mask = c.mask;
  // The compiler drops the loads that a formula does not use.
  float* result = static_cast<float*>(out);
  if constexpr (kUnrolls) {
    for (; count >= kRepeated; count -= kRepeated) {
      UNROLLED for (int i = 0; i < kRepeated; i += kWidth)
          store(result + i, kFormula(load(x + i), load(y + i), load(z + i)));
      result += kRepeated;
      x += kRepeated & x_mask;
      y += kRepeated & y_mask;
      z += kRepeated & z_mask;
    }
  }
  for_each_vector(count, [&](int64_t i, auto access) INLINED {
    access.store(result + i,
                 kFormula(access.load(x + (i & x_mask)), access.load(y + (i & y_mask)), access.load(z + (i & z_mask))));
  });
}

INLINE Vec truth(IntVec mask) { return from_bits(mask & bits_of(splat(1))); }

// Turns `plain`, which was computed with gradient * slope, into what the op "chain" gives: `rest` where that product
// vanishes. The two can differ only where `plain` is NaN.
INLINE Vec chained(Vec plain, Vec gradient, Vec slope, Vec rest = Vec{}) {
  if (__builtin_expect(!any_nan(plain), 1)) return plain;
  return (gradient == 0) | ((slope == 0) & (gradient == gradient)) ? rest : plain;
}

#define FORMULA(...) \
  ([]([[maybe_unused]] Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) INLINED -> Vec { return __VA_ARGS__; })
#define FLOATS(...) float_map<FORMULA(__VA_ARGS__), false>
#define CHEAP(...) float_map<FORMULA(__VA_ARGS__), (kWidth > 4)>

// An op that is missing here still runs, element by element, through its formula.
constexpr Named<MapFunction> kFloatMaps[] = {{"add", CHEAP(a + b)},
                                             {"subtract", CHEAP(a - b)},
                                             {"multiply", CHEAP(a * b)},
                                             {"divide", FLOATS(a / b)},
                                             {"multiply + c", CHEAP(a * b + c)},
                                             {"multiply - c", CHEAP(a * b - c)},
                                             {"c - multiply", CHEAP(c - a * b)},
                                             {"chain", CHEAP(chained(a * b, a, b))},
                                             {"chain_over", FLOATS(chained(a / b, a, 1 / b))},
                                             {"chain + c", CHEAP(chained(a * b + c, a, b, c))},
                                             {"chain - c", CHEAP(chained(a * b - c, a, b, -c))},
                                             {"c - chain", CHEAP(chained(c - a * b, a, b, c))},
                                             {"negative", CHEAP(-a)},
                                             {"abs", CHEAP(magnitude(a))},
                                             {"sign", CHEAP(magnitude(a) > 0 ? times_sign_of(splat(1), a) : a)},
                                             {"floor", CHEAP(rounded_down(a))},
                                             {"ceil", CHEAP(rounded_up(a))},
                                             {"round", CHEAP(nearest(a))},
                                             {"trunc", FLOATS(truncated(a))},
                                             {"exp", FLOATS(exponential(a))},
                                             {"expm1", FLOATS(exponential_minus_one(a))},
                                             {"log", FLOATS(logarithm(a))},
                                             {"log1p", FLOATS(logarithm_of_one_plus(a))},
                                             {"sqrt", FLOATS(square_root(a))},
                                             {"rsqrt", FLOATS(1 / square_root(a))},
                                             {"sin", FLOATS(sine<false>(a))},
                                             {"cos", FLOATS(sine<true>(a))},
                                             {"tan", FLOATS(sine<false>(a) / sine<true>(a))},
                                             {"asin", FLOATS(angle(a, square_root((1 - a) * (1 + a))))},
                                             {"acos", FLOATS(angle(square_root((1 - a) * (1 + a)), a))},
                                             {"atan", FLOATS(angle(a, splat(1)))},
                                             {"atan2", FLOATS(angle(a, b))},
                                             {"tanh", FLOATS(hyperbolic_tangent(a))},
                                             {"erf", FLOATS(error_function(a))},
                                             {"sigmoid", FLOATS(logistic(a))},
                                             {"softplus", FLOATS(soft_plus(a))},
                                             {"relu", CHEAP(rectified(a))},
                                             {"relu_grad", CHEAP(gated(a, b))},
                                             {"pow", FLOATS(power(a, b))},
                                             {"maximum", CHEAP(maximum(a, b))},
                                             {"minimum", CHEAP(minimum(a, b))},
                                             {"equal", CHEAP(truth(a == b))},
                                             {"not_equal", FLOATS(truth(a != b))},
                                             {"less", CHEAP(truth(a < b))},
                                             {"less_equal", FLOATS(truth(a <= b))},
                                             {"greater", CHEAP(truth(a > b))},
                                             {"greater_equal", FLOATS(truth(a >= b))},
                                             {"logical_not", FLOATS(truth(a == 0))},
                                             {"logical_and", FLOATS(a * b)},
                                             {"logical_or", FLOATS(at_least(a, b))},
                                             {"logical_xor", FLOATS(truth(a != b))},
                                             {"bitwise_and", FLOATS(a * b)},
                                             {"bitwise_or", FLOATS(at_least(a, b))},
                                             {"bitwise_xor", FLOATS(truth(a != b))},
                                             {"where", CHEAP(a != 0 ? b : c)},
                                             {"a < b ? b : a", CHEAP(at_least(a, b))},
                                             {"b < a ? b : a", CHEAP(at_most(a, b))},
                                             {"a from b to c", CHEAP(at_most(at_least(a, b), c))},
                                             {"0 < a ? a : a * b", CHEAP(0 < a ? a : a * b)},
                                             {"0 < a ? b : c", CHEAP(0 < a ? b : c)},
                                             {"a < b ? c : 0", CHEAP(a < b ? c : Vec{})},
                                             {"abs of subtract", CHEAP(magnitude(a - b))},
                                             {"multiply of subtract", CHEAP((a - b) * c)},
                                             {"remainder", FLOATS(floored_remainder(a, b))},
                                             {"floor_divide", FLOATS(floored_quotient(a, b))},
                                             {"to bool", FLOATS(truth(a != 0))},
                                             {nullptr, nullptr}};

// Scalar loops, which the compiler vectorizes. `First` is the type of a, and `Rest` that of b and c. An op with one
// operand gets it as all three.
template <class Out, class First, class Rest, auto kFormula>
void scalar_map(void* out, const MapValue& a, const MapValue& b, const MapValue& c, int64_t count) {
  const auto* x = static_cast<const First*>(a.data);
  const auto *y = static_cast<const Rest*>(b.data), *z = static_cast<const Rest*>(c.data);
  const int64_t x_mask = a.mask, y_mask = b.mask, z_mask = c.mask;
  int64_t i = 0;
  for (; i + kMaxWidth <= count; i += kMaxWidth) {
    _Pragma("GCC ivdep") for (int j = 0; j < kMaxWidth; ++j) {
      static_cast<Out*>(out)[i + j] =
          static_cast<Out>(kFormula(x[(i & x_mask) + j], y[(i & y_mask) + j], z[(i & z_mask) + j]));
    }
  }
  _Pragma("GCC unroll 1") for (; i < count; ++i) static_cast<Out*>(out)[i] =
      static_cast<Out>(kFormula(x[i & x_mask], y[i & y_mask], z[i & z_mask]));
}

INLINE int64_t saturated(float x) {
  return x != x ? 0 : x >= 0x1p63f ? INT64_MAX : x <= -0x1p63f ? INT64_MIN : static_cast<int64_t>(x);
}

#define SCALARS(Out, First, Rest, ...)                                                       \
  scalar_map<Out, First, Rest,                                                               \
             ([]([[maybe_unused]] First a, [[maybe_unused]] Rest b, [[maybe_unused]] Rest c) \
                  INLINED { return __VA_ARGS__; })>
#define INTEGERS(...) SCALARS(int64_t, int64_t, int64_t, __VA_ARGS__)
#define COMPARISON(...) SCALARS(float, int64_t, int64_t, __VA_ARGS__ ? 1.0f : 0.0f)

// The ops on integers, and every conversion.
constexpr Named<MapFunction> kIntegerMaps[] = {
    {"add", INTEGERS(a + b)},
    {"subtract", INTEGERS(a - b)},
    {"multiply", INTEGERS(a * b)},
    {"maximum", INTEGERS(a > b ? a : b)},
    {"minimum", INTEGERS(a < b ? a : b)},
    {"equal", COMPARISON(a == b)},
    {"not_equal", COMPARISON(a != b)},
    {"less", COMPARISON(a < b)},
    {"less_equal", COMPARISON(a <= b)},
    {"greater", COMPARISON(a > b)},
    {"greater_equal", COMPARISON(a >= b)},
    {"where", SCALARS(int64_t, float, int64_t, a != 0 ? b : c)},
    {"from int64", SCALARS(float, int64_t, int64_t, static_cast<double>(a))},
    {"from int32", SCALARS(float, int64_t, int64_t, static_cast<int32_t>(a))},
    {"to int64", SCALARS(int64_t, float, float, saturated(a))},
    {"to int32", INTEGERS(static_cast<int32_t>(a))},
    {"to uint8", INTEGERS(a & 0xff)},
    {"to float16", SCALARS(float, float, float, widen_half(narrow_half(a)))},
    {"to bfloat16", SCALARS(float, float, float, widen_brain(narrow_brain(a)))},
    {nullptr, nullptr}};

template <auto kCombine>
void float_fold(void* out, const void* in, int64_t rows, int64_t columns) {
  const float neutral = kCombine(0);
  for (int64_t r = 0; r < rows; ++r) {
    const float* row = static_cast<const float*>(in) + r * columns;
    Vec total = splat(neutral);
    int64_t start = 0;
    // In pieces, which keeps the rounding error of a long sum near that of a pairwise one.
    while (start + 4 * kWidth <= columns) {
      Vec parts[4] = {splat(neutral), splat(neutral), splat(neutral), splat(neutral)};
      for (const int64_t end = smaller(start + 64 * kWidth, columns); start + 4 * kWidth <= end; start += 4 * kWidth) {
        UNROLLED for (int i = 0; i < 4; ++i) parts[i] = kCombine(parts[i], load(row + start + i * kWidth));
      }
      total = kCombine(total, kCombine(kCombine(parts[0], parts[1]), kCombine(parts[2], parts[3])));
    }
    for_each_vector(columns - start, [&](int64_t i, auto access) INLINED {
      total = kCombine(total, access.or_else(access.load(row + start + i), neutral));
    });
    static_cast<float*>(out)[r] = fold_lanes(total, kCombine);
  }
}

// Called with one number, each gives its neutral element.
#define COMBINER(Name, neutral, ...)                                  \
  struct Name {                                                       \
    INLINE float operator()(int) const { return neutral; }            \
    INLINE Vec operator()(Vec a, Vec b) const { return __VA_ARGS__; } \
  }
COMBINER(Sum, 0, a + b);
COMBINER(Product, 1, a* b);
COMBINER(Largest, -kInfinity, maximum(a, b));
COMBINER(Smallest, kInfinity, minimum(a, b));

constexpr Named<FoldFunction> kFloatFolds[] = {{"add", float_fold<Sum{}>},
                                               {"multiply", float_fold<Product{}>},
                                               {"maximum", float_fold<Largest{}>},
                                               {"minimum", float_fold<Smallest{}>},
                                               {nullptr, nullptr}};

template <auto kCombine>
void integer_fold(void* out, const void* in, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t* row = static_cast<const int64_t*>(in) + r * columns;
    int64_t total = row[0];
    for (int64_t i = 1; i < columns; ++i) total = kCombine(total, row[i]);
    static_cast<int64_t*>(out)[r] = total;
  }
}

#define FOLD(...) integer_fold<([](int64_t a, int64_t b) INLINED { return __VA_ARGS__; })>
constexpr Named<FoldFunction> kIntegerFolds[] = {{"add", FOLD(a + b)},
                                                 {"multiply", FOLD(a * b)},
                                                 {"maximum", FOLD(a > b ? a : b)},
                                                 {"minimum", FOLD(a < b ? a : b)},
                                                 {nullptr, nullptr}};

template <class From, class To, auto kConvert>
void convert_grid(const Grid& from, const Grid& to, int64_t rows, int64_t columns) {
  const int64_t in_step = from.column_stride, out_step = to.column_stride;
  if (columns < kWidth && rows > columns &&
      (from.row_stride != columns || to.row_stride != columns || in_step != 1 || out_step != 1)) {
    // The long side goes inside.
    return convert_grid<From, To, kConvert>({from.data, in_step, from.row_stride}, {to.data, out_step, to.row_stride},
                                            columns, rows);
  }
  if (in_step == 1 && out_step == 1 && from.row_stride == columns && to.row_stride == columns) {
    columns *= rows;
    rows = 1;
  }
  for (int64_t r = 0; r < rows; ++r) {
    const From* __restrict in = static_cast<const From*>(from.data) + r * from.row_stride;
    To* __restrict out = static_cast<To*>(to.data) + r * to.row_stride;
    if (in_step == 1 && out_step == 1) {
      for (int64_t i = 0; i < columns; ++i) out[i] = static_cast<To>(kConvert(in[i]));
    } else if (in_step == -1 && out_step == 1) {
      for (int64_t i = 0; i < columns; ++i) out[i] = static_cast<To>(kConvert(in[-i]));
    } else if (in_step == 0 && out_step == 1) {
      const To value = static_cast<To>(kConvert(in[0]));
      for (int64_t i = 0; i < columns; ++i) out[i] = value;
    } else {
      // A loop of one load and one store would run at the speed that its alignment happens to allow.
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i, in += in_step, out += out_step) *out = static_cast<To>(kConvert(*in));
    }
  }
}

constexpr auto kUnchanged = [](auto value) INLINED { return value; };
constexpr auto kIsSet = [](uint8_t value) INLINED { return value != 0 ? 1.0f : 0.0f; };

#if defined(WITH_AVX2) || defined(WITH_AVX512)
// Contiguous rows of float16 convert in hardware, eight at a time.
template <bool kLoads>
void copy_halves(const Grid& from, const Grid& to, int64_t rows, int64_t columns) {
  using From = std::conditional_t<kLoads, uint16_t, float>;
  using To = std::conditional_t<kLoads, float, uint16_t>;
  const int64_t done = from.column_stride == 1 && to.column_stride == 1 ? columns / 8 * 8 : 0;
  for (int64_t r = 0; r < rows; ++r) {
    const From* in = static_cast<From*>(from.data) + r * from.row_stride;
    To* out = static_cast<To*>(to.data) + r * to.row_stride;
    for (int64_t i = 0; i < done; i += 8) {
      if constexpr (kLoads)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i))));
      else
        _mm_storeu_si128(reinterpret_cast<__m128i*>(out + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
    }
  }
  if (done == columns) return;
  const Grid in{static_cast<From*>(from.data) + done, from.row_stride, from.column_stride},
      out{static_cast<To*>(to.data) + done, to.row_stride, to.column_stride};
  if constexpr (kLoads)
    convert_grid<From, To, widen_half>(in, out, rows, columns - done);
  else
    convert_grid<From, To, narrow_half>(in, out, rows, columns - done);
}
constexpr CopyFunction kLoadHalves = copy_halves<true>, kStoreHalves = copy_halves<false>;
#else
constexpr CopyFunction kLoadHalves = convert_grid<uint16_t, float, widen_half>,
                       kStoreHalves = convert_grid<float, uint16_t, narrow_half>;
#endif

void store_floats_as_int32(const Grid& from, const Grid& to, int64_t rows, int64_t columns) {
  constexpr auto kWrapped = [](float x) INLINED { return static_cast<int32_t>(saturated(x)); };
  for (int64_t r = 0; r < rows; ++r) {
    float* in = static_cast<float*>(from.data) + r * from.row_stride;
    int32_t* out = static_cast<int32_t*>(to.data) + r * to.row_stride;
    int64_t i = 0;
    for (; from.column_stride == 1 && to.column_stride == 1 && i + kWidth <= columns &&
           !any_lane(~(magnitude(load(in + i)) < 0x1p31f));
         i += kWidth) {
      const IntVec whole = __builtin_convertvector(load(in + i), IntVec);
      __builtin_memcpy(out + i, &whole, sizeof whole);
    }
    convert_grid<float, int32_t, kWrapped>({in + i, 0, from.column_stride}, {out + i, 0, to.column_stride}, 1,
                                           columns - i);
  }
}

// Copies to floats if one side lies by rows and the other by columns, and says whether it did.
template <class Element>
bool transpose_grid(const Grid& from, const Grid& to, int64_t rows, int64_t columns) {
  const auto* in = static_cast<const Element*>(from.data);
  auto* out = static_cast<float*>(to.data);
  const int64_t in_row = from.row_stride, in_step = from.column_stride, out_row = to.row_stride,
                out_step = to.column_stride;
  const bool gathers = in_row == 1 && out_step == 1, scatters = in_step == 1 && out_row == 1;
  if (!(gathers || scatters) || rows < kWidth || columns < kWidth) return false;
  // The last square of each side steps back and copies some elements twice.
  for (int64_t row = 0; row < rows; row += kWidth) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      const int64_t r = smaller(row, rows - kWidth), c = smaller(column, columns - kWidth);
      transpose_square(in + r * in_row + c * in_step, gathers ? in_step : in_row, out + r * out_row + c * out_step,
                       gathers ? out_row : out_step);
    }
  }
  return true;
}

template <class Element, CopyFunction kByRows>
void load_narrow(const Grid& from, const Grid& to, int64_t rows, int64_t columns) {
  if (!transpose_grid<Element>(from, to, rows, columns)) kByRows(from, to, rows, columns);
}

void copy_floats(const Grid& from, const Grid& to, int64_t rows, int64_t columns) {
  const auto* in = static_cast<const float*>(from.data);
  auto* out = static_cast<float*>(to.data);
  const int64_t in_row = from.row_stride, in_step = from.column_stride, out_row = to.row_stride,
                out_step = to.column_stride;
  if (out_step == 1 && (in_step == 1 || in_step == 0)) {
    for (int64_t r = 0; r < rows; ++r, in += in_row, out += out_row) {
      const Vec repeated = splat(*in);
      if (in_step)
        for_each_vector(columns, [&](int64_t i, auto access) INLINED { access.store(out + i, access.load(in + i)); });
      else
        for_each_vector(columns, [&](int64_t i, auto access) INLINED { access.store(out + i, repeated); });
    }
    return;
  }
  if (out_step == 1 && in_step == -1 && columns >= kWidth) {
    for (int64_t r = 0; r < rows; ++r, in += in_row, out += out_row) {
      for (int64_t next = 0; next < columns; next += kWidth) {
        const int64_t i = smaller(next, columns - kWidth);
        store(out + i, swap_lanes<kWidth - 1>(load(in - i - (kWidth - 1)), Lanes()));
      }
    }
    return;
  }
  if (!transpose_grid<float>(from, to, rows, columns)) convert_grid<float, float, kUnchanged>(from, to, rows, columns);
}

}  // namespace
}  // namespace gradloom::cpu
