#include "gradloom/ops/elementwise.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_map>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/formulas.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

using namespace formulas;

// What dtypes an op takes and gives.
enum class Typing {
  Float,   // Integers become float32.
  Number,  // Anything but two booleans.
  Any,
  Compare,  // Gives bool.
  Logic,    // Operands become bool.
  Bits,     // Integers and booleans.
  Select,   // A bool, then two of any type.
};

TensorType infer_value(const OpDef& op, const Tensors& inputs, const Attrs&) {
  Shape shape = inputs[0].shape();
  for (size_t i = 1; i < inputs.size(); ++i) {
    auto joint = broadcast_shapes(shape, inputs[i].shape());
    if (!joint) {
      fail(op.name, ": the shapes of ", inputs[0], inputs.size() > 2 ? text(", ", inputs[1]) : "", " and ",
           inputs.back(), " do not broadcast");
    }
    shape = std::move(*joint);
  }
  return {inputs.back().dtype(), shape};
}

TensorType infer_truth(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  return {DType::Bool, infer_value(op, inputs, attrs).shape};
}

bool accepts_operands(const OpDef& op, const Tensors& operands, const Attrs&);

struct Entry {
  Entry(std::string_view name, size_t operands, Typing types, Formula formula,
        decltype(OpDef::gradient) gradient = nullptr, decltype(OpDef::simplify) simplify = nullptr)
      : op{.name = name,
           .kind = OpKind::Elementwise,
           .infer = types == Typing::Compare ? infer_truth : infer_value,
           .accepts = accepts_operands,
           .gradient = gradient,
           .simplify = simplify,
           .formula = formula},
        arity(operands),
        typing(types) {}

  OpDef op;
  size_t arity;
  Typing typing;
};

bool is_literal(const Tensor& tensor, double value) {
  const auto scalar = literal_value(tensor);
  return scalar && scalar->real == value;
}

// Drops an operand that changes nothing: kNeutral on the right or, if the op commutes, on the left.
template <int kNeutral, bool kCommutes>
Tensor drop_neutral(const Tensor& y) {
  if (is_literal(y.input(1), kNeutral)) return broadcast_to(y.input(0), y.shape());
  return kCommutes && is_literal(y.input(0), kNeutral) ? broadcast_to(y.input(1), y.shape()) : Tensor();
}

Tensor simplify_power(const Tensor& y) {
  const Tensor x = broadcast_to(y.input(0), y.shape());
  const Tensor& exponent = y.input(1);
  if (is_literal(exponent, 1)) return x;
  if (is_literal(exponent, 2)) return x * x;
  if (y.dtype() != DType::Float32) return {};
  if (is_literal(exponent, 3)) return x * x * x;
  if (is_literal(exponent, 0.5)) return unary("sqrt", x);
  if (is_literal(exponent, -0.5)) return unary("rsqrt", x);
  return is_literal(exponent, -1) ? 1 / x : Tensor();
}

bool is_ordinary_literal(const Tensor& tensor) {
  const auto scalar = literal_value(tensor);
  return scalar && std::isnormal(scalar->real);
}

Tensor simplify_chain(const Tensor& y) {
  return std::ranges::any_of(y.inputs(), is_ordinary_literal) ? y.input(0) * y.input(1) : Tensor();
}

// The same op in float32. A slope may leave the range of a 16-bit float although the gradient does not.
Tensor widened(const Tensor& y) {
  if (y.dtype() == DType::Float32) return y;
  Tensors operands;
  for (const Tensor& x : y.inputs()) {
    const auto scalar = literal_value(x);
    operands.push_back(scalar ? full(x.context(), x.shape(), *scalar, DType::Float32) : as_float32(x));
  }
  return apply_op(y.op(), std::move(operands));
}

Tensors power_gradient(const Tensor& y, const Tensor& g) {
  const Tensor &a = y.input(0), &b = y.input(1);
  if (is_literal(b, 0)) return {full_like(a, 0), {}};
  if (literal_value(b)) return {chain(g * b, binary("pow", a, b - 1)), {}};
  // Zeros are swapped out before pow and log see them, which keeps a second derivative finite.
  const Tensor at_zero = both(equal(a, 0), binary("less_equal", 0, b));
  return {chain(chain(g, b), binary("pow", a, where(both(at_zero, equal(b, 0)), 1, b - 1))),
          chain(chain(g, y), unary("log", where(at_zero, 1, a)))};
}

// In units of the longer side, where no square overflows. The origin and infinity get 0.
Tensors angle_gradient(const Tensor& y, const Tensor& g) {
  const Tensor side = stop_gradient(binary("maximum", unary("abs", y.input(0)), unary("abs", y.input(1))));
  const Tensor up = y.input(0) / side, across = y.input(1) / side;
  const Tensor live = where(binary("logical_or", equal(side, 0), equal(side, INFINITY)), 0, g);
  const auto along = [&](const Tensor& other) {
    return chain_over(chain(live, other / (up * up + across * across)), side);
  };
  return {along(across), -along(up)};
}

// A tie shares the gradient, as in PyTorch.
Tensor unless_beaten(const Tensor& g, const Tensor& beaten, const Tensor& tie) {
  return where(beaten, 0, where(tie, g * 0.5, g));
}

#define ARGUMENTS(T) [[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] T c
#define REAL(...) [](ARGUMENTS(double)) -> double { return __VA_ARGS__; }, #__VA_ARGS__
#define INTEGER(...) [](ARGUMENTS(int64_t)) -> int64_t { return __VA_ARGS__; }, #__VA_ARGS__
#define EITHER(...) REAL(__VA_ARGS__), INTEGER(__VA_ARGS__)
// The operands' gradients, from the first operand a, the last operand b, the output y and its gradient g.
#define GRADIENT(...)                                                              \
  [](const Tensor& y, [[maybe_unused]] const Tensor& g) -> Tensors {               \
    [[maybe_unused]] const Tensor &a = y.inputs().front(), &b = y.inputs().back(); \
    return {__VA_ARGS__};                                                          \
  }

// The same, with all four in float32.
#define WIDE_GRADIENT(...) widening<(GRADIENT(__VA_ARGS__))>

template <auto kRule>
Tensors widening(const Tensor& y, const Tensor& g) {
  return kRule(widened(y), as_float32(g));
}

const std::vector<Entry>& table() {
  using enum Typing;
  const auto flat = GRADIENT(full_like(a, 0));
  static const std::vector<Entry> entries{
      {"negative", 1, Number, {EITHER(-a)}, GRADIENT(-g)},
      {"abs", 1, Number, {REAL(fabs(a)), INTEGER(a < 0 ? -a : a)}, GRADIENT(chain(g, unary("sign", a)))},
      {"sign",
       1,
       Number,
       {EITHER(a > 0   ? 1
               : a < 0 ? -1
                       : a)},
       flat},
      {"floor", 1, Number, {REAL(floor(a)), INTEGER(a)}, flat},
      {"ceil", 1, Number, {REAL(ceil(a)), INTEGER(a)}, flat},
      {"round", 1, Number, {REAL(rint(a)), INTEGER(a)}, flat},
      {"trunc", 1, Number, {REAL(trunc(a)), INTEGER(a)}, flat},
      {"exp", 1, Float, {REAL(exp(a))}, WIDE_GRADIENT(chain(g, y))},
      {"expm1", 1, Float, {REAL(expm1(a))}, WIDE_GRADIENT(chain(g, y + 1))},
      {"log", 1, Float, {REAL(log(a))}, GRADIENT(chain_over(g, a))},
      {"log1p", 1, Float, {REAL(log1p(a))}, WIDE_GRADIENT(chain_over(g, a + 1))},
      {"sqrt", 1, Float, {REAL(sqrt(a))}, GRADIENT(chain_over(g, y * 2))},
      {"rsqrt", 1, Float, {REAL(1 / sqrt(a))}, WIDE_GRADIENT(chain_over(chain(g, y * -0.5), a))},
      {"sin", 1, Float, {REAL(sin(a))}, GRADIENT(chain(g, unary("cos", a)))},
      {"cos", 1, Float, {REAL(cos(a))}, GRADIENT(chain(g, -unary("sin", a)))},
      {"tan", 1, Float, {REAL(tan(a))}, WIDE_GRADIENT(chain(g, y * y + 1))},
      {"asin", 1, Float, {REAL(asin(a))}, WIDE_GRADIENT(chain(g, unary("rsqrt", (1 - a) * (1 + a))))},
      {"acos", 1, Float, {REAL(acos(a))}, WIDE_GRADIENT(chain(g, -unary("rsqrt", (1 - a) * (1 + a))))},
      {"atan", 1, Float, {REAL(atan(a))}, WIDE_GRADIENT(angle_gradient(binary("atan2", a, 1), g)[0])},
      {"tanh", 1, Float, {REAL(tanh(a))}, WIDE_GRADIENT(chain(g, 1 - y * y))},
      {"erf",
       1,
       Float,
       {REAL(erf(a))},
       WIDE_GRADIENT(chain(g, unary("exp", -(a * a)) * (2 * std::numbers::inv_sqrtpi)))},
      {"sigmoid", 1, Float, {REAL(1 / (1 + exp(-a)))}, WIDE_GRADIENT(chain(g, y * (1 - y)))},
      {"softplus",
       1,
       Float,
       {REAL((a > 0 ? a : 0) + log1p(exp(-fabs(a))))},
       WIDE_GRADIENT(chain(g, unary("sigmoid", a)))},
      {"relu", 1, Number, {EITHER(a <= 0 ? 0 : a)}, GRADIENT(binary("relu_grad", g, y))},
      {"relu_grad", 2, Float, {REAL(b <= 0 ? 0 : a)}, GRADIENT(binary("relu_grad", g, b), Tensor())},
      {"add", 2, Any, {EITHER(a + b)}, GRADIENT(g, g), drop_neutral<0, true>},
      {"subtract", 2, Number, {EITHER(a - b)}, GRADIENT(g, -g), drop_neutral<0, false>},
      {"multiply", 2, Any, {EITHER(a * b)}, WIDE_GRADIENT(chain(g, b), chain(g, a)), drop_neutral<1, true>},
      {"divide",
       2,
       Float,
       {REAL(a / b)},
       WIDE_GRADIENT(chain_over(g, b), -chain_over(chain(g, y), b)),
       drop_neutral<1, false>},
      // Where a is zero, b has no say in either, so it gets 0 whatever g is.
      {"chain",
       2,
       Float,
       {REAL(a == 0 || (b == 0 && a == a) ? 0 : a * b)},
       WIDE_GRADIENT(chain(g, b), chain(a, g)),
       simplify_chain},
      {"chain_over",
       2,
       Float,
       {REAL(a == 0 || (1 / b == 0 && a == a) ? 0 : a / b)},
       WIDE_GRADIENT(chain_over(g, b), -chain_over(chain(y, g), b)),
       drop_neutral<1, false>},
      {"floor_divide",
       2,
       Number,
       {REAL(b == 0 ? a / b : rint((a - floored_remainder(a, b)) / b)), INTEGER(int_floor_divide(a, b))},
       GRADIENT(full_like(a, 0), full_like(b, 0))},
      {"remainder",
       2,
       Number,
       {REAL(floored_remainder(a, b)), INTEGER(b == 0 ? 0 : a - int_floor_divide(a, b) * b)},
       WIDE_GRADIENT(g, -chain(g, binary("floor_divide", a, b)))},
      {"pow", 2, Number, {REAL(pow(a, b)), INTEGER(int_power(a, b))}, widening<power_gradient>, simplify_power},
      {"atan2", 2, Float, {REAL(atan2(a, b))}, widening<angle_gradient>},
      {"maximum",
       2,
       Any,
       {REAL(a > b || a != a ? a : b), INTEGER(a > b ? a : b)},
       GRADIENT(unless_beaten(g, less(a, b), equal(a, b)), unless_beaten(g, less(b, a), equal(a, b)))},
      {"minimum",
       2,
       Any,
       {REAL(a < b || a != a ? a : b), INTEGER(a < b ? a : b)},
       GRADIENT(unless_beaten(g, less(b, a), equal(a, b)), unless_beaten(g, less(a, b), equal(a, b)))},
      {"equal", 2, Compare, {EITHER(a == b)}},
      {"not_equal", 2, Compare, {EITHER(a != b)}},
      {"less", 2, Compare, {EITHER(a < b)}},
      {"less_equal", 2, Compare, {EITHER(a <= b)}},
      {"greater", 2, Compare, {EITHER(a > b)}},
      {"greater_equal", 2, Compare, {EITHER(a >= b)}},
      {"logical_not", 1, Logic, {EITHER(a == 0)}},
      {"logical_and", 2, Logic, {EITHER(a != 0 && b != 0)}},
      {"logical_or", 2, Logic, {EITHER(a != 0 || b != 0)}},
      {"logical_xor", 2, Logic, {EITHER((a != 0) != (b != 0))}},
      {"bitwise_and", 2, Bits, {nullptr, "", INTEGER(a & b)}},
      {"bitwise_or", 2, Bits, {nullptr, "", INTEGER(a | b)}},
      {"bitwise_xor", 2, Bits, {nullptr, "", INTEGER(a ^ b)}},
      {"where", 3, Select, {EITHER(a != 0 ? b : c)}, GRADIENT(Tensor(), where(a, g, 0), where(a, 0, g))},
  };
  return entries;
}

const Entry& entry_named(std::string_view name) {
  static const auto index = [] {
    std::unordered_map<std::string_view, const Entry*> result;
    for (const Entry& entry : table()) result[entry.op.name] = &entry;
    return result;
  }();
  const auto found = index.find(name);
  if (found == index.end()) fail("there is no elementwise op called ", name);
  return *found->second;
}

// Such an op meets a number or an integer tensor in float32: in float16, 1e5 would be infinite and 1e-8 zero.
bool is_16_bit_arithmetic(const Entry& entry, DType dtype) {
  const bool computes = entry.typing == Typing::Float || entry.typing == Typing::Number || entry.typing == Typing::Any;
  return computes && is_float(dtype) && dtype != DType::Float32;
}

DType operand_dtype(const Entry& entry, const Tensors& operands) {
  const size_t first = entry.typing == Typing::Select;
  if (first && operands[0].dtype() != DType::Bool)
    fail<TypeError>("where: the condition must be bool, not ", operands[0]);
  const DType dtype = promote(operands[first].dtype(), operands.back().dtype());
  if (entry.typing == Typing::Number && dtype == DType::Bool) {
    fail<TypeError>(entry.op.name, ": needs numbers, not ", operands[0]);
  }
  if (entry.typing == Typing::Bits && is_float(dtype)) {
    fail<TypeError>(entry.op.name, ": needs integers or booleans, not ", operands[0], " and ", operands[1]);
  }
  if (entry.typing == Typing::Logic) return DType::Bool;
  return entry.typing == Typing::Float && !is_float(dtype) ? DType::Float32 : dtype;
}

bool accepts_operands(const OpDef& op, const Tensors& operands, const Attrs&) {
  const Entry& entry = entry_named(op.name);
  if (operands.size() != entry.arity) return false;
  const DType dtype = operand_dtype(entry, operands);
  return std::all_of(operands.begin() + (entry.typing == Typing::Select), operands.end(),
                     [&](const Tensor& operand) { return operand.dtype() == dtype; });
}

}  // namespace

const OpDef kCast{.name = "cast",
                  .kind = OpKind::Elementwise,
                  .attributes = {{"dtype", AttrType::DType}},
                  .infer = [](const OpDef&, const Tensors& inputs,
                              const Attrs& attrs) { return TensorType{attrs.dtype("dtype"), inputs[0].shape()}; },
                  .accepts = one_input,
                  .gradient = GRADIENT(g)};

const OpDef& elementwise_op(std::string_view name) { return entry_named(name).op; }

std::vector<std::string_view> elementwise_names() {
  std::vector<std::string_view> names;
  for (const Entry& entry : table()) names.push_back(entry.op.name);
  return names;
}

Tensor elementwise(std::string_view name, Tensors operands) {
  const Entry& entry = entry_named(name);
  if (operands.size() != entry.arity)
    fail<TypeError>(name, ": takes ", entry.arity, " operands, not ", operands.size());
  const DType dtype = operand_dtype(entry, operands);
  const size_t first = entry.typing == Typing::Select;
  // A mistake is reported with the tensors as the caller gave them.
  if (operands[first].dtype() != dtype || operands.back().dtype() != dtype) infer_value(entry.op, operands, {});
  const bool has_integers = is_integer(operands[first].dtype()) || is_integer(operands.back().dtype());
  const DType carrier = has_integers && is_16_bit_arithmetic(entry, dtype) ? DType::Float32 : dtype;
  for (size_t i = first; i < operands.size(); ++i) operands[i] = astype(operands[i], carrier);
  const Tensor result = apply_op(entry.op, std::move(operands));
  return carrier == dtype ? result : astype(result, dtype);
}

Scalar evaluate(const OpDef& op, DType operands, DType dtype, const std::array<Scalar, 3>& values) {
  const auto& [a, b, c] = values;
  if (&op == &kCast) return a.as(dtype);
  if (is_float(operands)) return Scalar::of_real(op.formula.real(a.real, b.real, c.real)).as(dtype);
  return Scalar::of_integer(op.formula.integer(a.integer, b.integer, c.integer)).as(dtype);
}

Tensor astype(const Tensor& x, DType dtype) {
  return x.dtype() == dtype ? x : apply_op(kCast, {x}, {{"dtype", dtype}});
}

Tensor clip(const Tensor& x, const Tensor& low, const Tensor& high) {
  for (const Tensor* bound : {&low, &high}) {
    if (*bound && !broadcast_shapes(x.shape(), bound->shape()))
      fail("clip: the shapes of ", x, " and ", *bound, " do not broadcast");
  }
  // Not maximum and minimum, which would halve the gradient at a bound.
  const Tensor raised = low ? where(less(x, low), low, x) : x;
  return high ? where(less(high, raised), high, raised) : raised;
}

Tensor TensorOrNumber::beside(const TensorOrNumber& other) const {
  if (tensor) return tensor;
  const int64_t whole = to_integer(real);
  const bool is_whole = !is_float(other.tensor.dtype()) && static_cast<double>(whole) == real;
  return is_whole ? integer_like(other.tensor, whole) : real_like(other.tensor, real);
}

Tensor binary(std::string_view name, const TensorOrNumber& a, const TensorOrNumber& b) {
  const Tensor& x = a.tensor ? a.tensor : b.tensor;
  if (!(a.tensor && b.tensor) && is_16_bit_arithmetic(entry_named(name), x.dtype())) {
    return astype(a.tensor ? binary(name, as_float32(x), b) : binary(name, a, as_float32(x)), x.dtype());
  }
  return elementwise(name, {a.beside(b), b.beside(a)});
}

Tensor where(const Tensor& condition, const TensorOrNumber& a, const TensorOrNumber& b) {
  if (a.tensor || b.tensor) return elementwise("where", {condition, a.beside(b), b.beside(a)});
  return elementwise("where", {condition, real_like(condition, a.real), real_like(condition, b.real)});
}

OpList elementwise_ops() {
  OpList ops{&kCast};
  for (const Entry& entry : table()) ops.push_back(&entry.op);
  return ops;
}

}  // namespace gradloom
