#include "gradloom/ops/matmul.h"

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

Tensor product(const Tensor& a, const Tensor& b) { return apply_op(kMatmul, {a, b}); }

// Not transposed(): the operand has to stay in the graph for a second derivative with respect to it.
Tensor flipped(const Tensor& x) { return swapaxes(x, -2, -1); }

// The gradient of a transposed operand is computed transposed too, so that it lies in memory like its parameter.
Tensor product_laid_out_like(const Tensor& operand, const Tensor& a, const Tensor& b) {
  const bool is_transposed = operand.made_by(kPermute) && operand.attrs().list("axes").back() == operand.rank() - 2;
  return is_transposed ? flipped(product(flipped(b), flipped(a))) : product(a, b);
}

Shape batch_axes(const Tensor& x) { return {x.shape().begin(), x.shape().end() - 2}; }

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Tensor float_product(const Tensor& a, const Tensor& b, const Shape& batch) {
  const int64_t m = a.size(-2), k = a.size(-1), n = b.size(-1);
  if (element_count(batch_axes(b)) == 1) {  // One tall product is faster, and its weight gradient needs no sum.
    return reshape(product(reshape(a, {element_count(batch) * m, k}), reshape(b, {k, n})), with_matrix(batch, m, n));
  }
  return product(broadcast_to(a, with_matrix(batch, m, k)), broadcast_to(b, with_matrix(batch, k, n)));
}

// Along the batch axes, the rows, the columns, and the axis that is summed over.
Divisions matmul_divisions(const Shapes& inputs, const Shape& output, const Attrs&) {
  const int64_t rows = std::ssize(output) - 2, columns = rows + 1, whole = Division::kWhole;
  Divisions divisions = along_all_but({rows, columns}, inputs, output);
  divisions.insert(divisions.end(), {{{rows, whole}, rows}, {{whole, columns}, columns}, {{columns, rows}, whole}});
  return divisions;
}

void matmul_loop(const ReferenceCall& call) {
  const HostOperand &a = call.in[0], &b = call.in[1];
  const int64_t row_axis = a.layout.rank() - 2, column_axis = row_axis + 1;
  for_each_index(call.out[0].layout.shape, [&](const Ints& index) {
    const int64_t row = offset_of(a.layout, index) - index[column_axis] * a.layout.strides[column_axis];
    const int64_t column = offset_of(b.layout, index) - index[row_axis] * b.layout.strides[row_axis];
    double total = 0;
    for (int64_t k = 0; k < a.size(-1); ++k)
      total += a.real(row + k * a.layout.strides[column_axis]) * b.real(column + k * b.layout.strides[row_axis]);
    call.out[0].set(index, {total});
  });
}

bool accepts_matrices(const OpDef&, const Tensors& inputs, const Attrs&) {
  const Tensor &a = inputs[0], &b = inputs.back();
  return inputs.size() == 2 && a.rank() >= 2 && a.dtype() == DType::Float32 &&
         has_type(b, DType::Float32, with_matrix(batch_axes(a), a.size(-1), b.rank() > 0 ? b.size(-1) : 0));
}

}  // namespace

const OpDef kMatmul{
    .name = "matmul",
    .infer =
        [](const OpDef&, const Tensors& inputs, const Attrs&) {
          return TensorType{DType::Float32, with_matrix(batch_axes(inputs[0]), inputs[0].size(-2), inputs[1].size(-1))};
        },
    .accepts = accepts_matrices,
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          const Tensor &a = y.input(0), &b = y.input(1);
          return Tensors{product_laid_out_like(a, g, flipped(b)), product_laid_out_like(b, flipped(a), g)};
        },
    .simplify = product_of_blocks,
    .divisions = matmul_divisions,
    .reference = matmul_loop,
    .input_arrangements = {Arrangement::Matrix, Arrangement::Matrix},
    .is_product = true};

Tensor matmul(const Tensor& a, const Tensor& b) {
  check_same_context("matmul", a, b);
  if (a.rank() == 0 || b.rank() == 0) fail("matmul: needs at least one axis on each side, not ", a, " and ", b);
  if (is_float(a.dtype()) != is_float(b.dtype())) {
    fail<TypeError>("matmul: cannot multiply ", a, " by ", b, "; convert one with astype");
  }
  const Tensor left = a.rank() == 1 ? expand_dims(a, {0}) : a, right = b.rank() == 1 ? expand_dims(b, {1}) : b;
  if (left.size(-1) != right.size(-2)) {
    fail("matmul: ", a, " has ", left.size(-1), " columns but ", b, " has ", right.size(-2), " rows");
  }
  const auto batch = broadcast_shapes(batch_axes(left), batch_axes(right));
  if (!batch) fail("matmul: the batch axes of ", a, " and ", b, " do not broadcast");
  check_shape("matmul", with_matrix(*batch, left.size(-2), right.size(-1)));
  Tensor result = is_float(a.dtype()) ? float_product(as_float32(left), as_float32(right), *batch)
                                      : sum(expand_dims(left, {-1}) * expand_dims(right, {-3}), Ints{-2});
  if (a.rank() == 1) result = squeeze(result, Ints{-2});
  if (b.rank() == 1) result = squeeze(result, Ints{-1});
  return astype(result, promote(a.dtype(), b.dtype()));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  check_same_context("linear", x, weight);
  check_float("linear", x);
  check_float("linear", weight);
  if (x.rank() == 0 || weight.rank() != 2 || x.size(-1) != weight.size(1)) {
    fail("linear: ", x, " does not fit the weight ", weight, ", whose shape must be (outputs, the input's last size)");
  }
  check_companion("linear", "bias", bias, {weight.size(0)}, weight);
  const Tensor result = matmul(as_float32(x), flipped(as_float32(weight)));
  return astype(bias ? result + bias : result, promote(x.dtype(), weight.dtype()));
}

OpList matmul_ops() { return {&kMatmul}; }

}  // namespace gradloom
