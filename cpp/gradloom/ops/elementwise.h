// Elementwise ops. Operands broadcast as in NumPy, and their dtypes are promoted as in PyTorch.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kCast;

const OpDef& elementwise_op(std::string_view name);
std::vector<std::string_view> elementwise_names();
// Such as elementwise("exp", {x}).
Tensor elementwise(std::string_view name, Tensors operands);

// One element of an elementwise op, rounded to `dtype`. `operands` is the dtype of its last operand.
Scalar evaluate(const OpDef& op, DType operands, DType dtype, const std::array<Scalar, 3>& values);

Tensor astype(const Tensor& x, DType dtype);
inline Tensor as_float32(const Tensor& x) { return astype(x, DType::Float32); }
// Either bound may be undefined.
Tensor clip(const Tensor& x, const Tensor& low, const Tensor& high);

// A tensor, or a number that takes the dtype of the tensor that it meets.
struct TensorOrNumber {
  TensorOrNumber(const Tensor& value) : tensor(value) {}
  TensorOrNumber(double value) : real(value) {}
  Tensor beside(const TensorOrNumber& other) const;

  Tensor tensor;
  double real = 0;
};

Tensor binary(std::string_view name, const TensorOrNumber& a, const TensorOrNumber& b);
Tensor where(const Tensor& condition, const TensorOrNumber& a, const TensorOrNumber& b);
inline Tensor unary(std::string_view name, const Tensor& x) { return elementwise(name, {x}); }
inline Tensor relu(const Tensor& x) { return unary("relu", x); }
inline Tensor equal(const TensorOrNumber& a, const TensorOrNumber& b) { return binary("equal", a, b); }

inline Tensor operator-(const Tensor& x) { return unary("negative", x); }
inline Tensor operator+(const TensorOrNumber& a, const TensorOrNumber& b) { return binary("add", a, b); }
inline Tensor operator-(const TensorOrNumber& a, const TensorOrNumber& b) { return binary("subtract", a, b); }
inline Tensor operator*(const TensorOrNumber& a, const TensorOrNumber& b) { return binary("multiply", a, b); }
inline Tensor operator/(const TensorOrNumber& a, const TensorOrNumber& b) { return binary("divide", a, b); }
// A step of the chain rule: `gradient * slope`, but a zero gradient stays zero even where the slope is infinite or NaN,
// and a zero slope stops an infinite gradient. Gradient rules use these two, so that an unused branch gets 0.
inline Tensor chain(const Tensor& gradient, const Tensor& slope) { return binary("chain", gradient, slope); }
// The same for a slope of 1 / divisor.
inline Tensor chain_over(const Tensor& gradient, const Tensor& divisor) {
  return binary("chain_over", gradient, divisor);
}
inline Tensor less(const TensorOrNumber& a, const TensorOrNumber& b) { return binary("less", a, b); }
inline Tensor both(const Tensor& a, const Tensor& b) { return binary("logical_and", a, b); }

}  // namespace gradloom
