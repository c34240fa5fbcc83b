#include "gradloom/ops/assembly.h"

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

Tensor pad_with_constant(const Tensor& x, int64_t axis, int64_t before, int64_t after, Scalar value) {
  const auto border = [&](int64_t width) {
    Shape shape = x.shape();
    shape[axis] = width;
    return full(x.context(), shape, value, x.dtype());
  };
  return concat({border(before), x, border(after)}, axis);
}

Tensor pad_with_elements(const Tensor& x, int64_t axis, int64_t before, int64_t after, const std::string& mode) {
  const int64_t size = x.size(axis);
  if (size == 0) fail("pad: mode '", mode, "' cannot extend the empty axis ", axis, " of ", x);
  Tensor index = iota(x.context(), before + size + after) - static_cast<double>(before);
  if (mode == "wrap") {
    index = binary("remainder", index, static_cast<double>(size));
  } else if (mode == "edge" || size == 1) {
    index = clip(index, integer_like(index, 0), integer_like(index, size - 1));
  } else {
    const auto last = static_cast<double>(size - 1);
    index = last - unary("abs", binary("remainder", index, 2 * last) - last);
  }
  return take(x, index, axis);
}

bool accepts_pieces(const OpDef&, const Tensors& pieces, const Attrs& attrs) {
  const int64_t axis = attrs.one("axis"), size = attrs.one("size");
  const Ints& starts = attrs.list("starts");
  if (starts.size() != pieces.size() || size < 0) return false;
  int64_t end = 0;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (!differ_only_along(axis, pieces[0], pieces[i]) || starts[i] < end || starts[i] > size - pieces[i].size(axis))
      return false;
    end = starts[i] + pieces[i].size(axis);
  }
  return true;
}

}  // namespace

const OpDef kAssemble{
    .name = "assemble",
    .kind = OpKind::Assembly,
    .attributes = {{"axis", AttrType::Integer}, {"starts", AttrType::List}, {"size", AttrType::Integer}},
    .infer =
        [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
          TensorType type = inputs[0].type();
          type.shape[attrs.one("axis")] = attrs.one("size");
          return type;
        },
    .accepts = accepts_pieces,
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          const int64_t axis = y.attrs().one("axis");
          const Ints& starts = y.attrs().list("starts");
          Tensors gradients;
          for (size_t i = 0; i < starts.size(); ++i)
            gradients.push_back(slice(g, axis, starts[i], y.input(i).size(axis)));
          return gradients;
        },
    .divisions = across_axis};

Tensor assemble(Tensors pieces, int64_t axis, const Ints& starts, int64_t size) {
  if (pieces.size() == 1 && pieces[0].size(axis) == size) return pieces[0];
  return apply_op(kAssemble, std::move(pieces), {{"axis", axis}, {"starts", starts}, {"size", size}});
}

Tensor concat(Tensors pieces, int64_t axis) {
  if (pieces.empty()) fail("concat: needs at least one tensor");
  const Tensor first = pieces[0];
  axis = checked_axis("concat", first, axis);
  DType dtype = first.dtype();
  Ints starts;
  int64_t size = 0;
  for (const Tensor& piece : pieces) {
    check_same_context("concat", first, piece);
    Shape shape = piece.shape();
    if (piece.rank() == first.rank()) shape[axis] = first.size(axis);
    if (shape != first.shape()) fail("concat: ", first, " and ", piece, " may differ only along axis ", axis);
    dtype = promote(dtype, piece.dtype());
    starts.push_back(size);
    size += piece.size(axis);
    check_shape("concat", {size});
  }
  for (Tensor& piece : pieces) piece = astype(piece, dtype);
  return assemble(std::move(pieces), axis, starts, size);
}

Tensor stack(Tensors pieces, int64_t axis) {
  if (pieces.empty()) fail("stack: needs at least one tensor");
  const Tensor first = pieces[0];
  axis = checked_axis("stack", first, axis, 1);
  for (Tensor& piece : pieces) {
    if (piece.shape() != first.shape()) fail("stack: ", first, " and ", piece, " differ in shape");
    piece = expand_dims(piece, {axis});
  }
  return concat(std::move(pieces), axis);
}

Tensor pad(const Tensor& x, const Ints& before, const Ints& after, const std::string& mode, Scalar value) {
  if (mode != "constant" && mode != "reflect" && mode != "edge" && mode != "wrap") {
    fail("pad: mode '", mode, "' is not one of 'constant', 'reflect', 'edge' and 'wrap'");
  }
  if (std::ssize(before) != x.rank() || std::ssize(after) != x.rank()) {
    fail("pad: ", x, " needs ", x.rank(), " pairs of widths, not ", before.size());
  }
  Tensor result = x;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const int64_t front = std::max<int64_t>(before[axis], 0), back = std::max<int64_t>(after[axis], 0);
    for (int64_t width : {before[axis], after[axis]}) {
      if (width > kMaxElements || width < -kMaxElements) fail("pad: a width of ", width, " is too large for ", x);
    }
    const int64_t size = x.size(axis) + before[axis] + after[axis];
    if (size < 0) fail("pad: widths ", before[axis], " and ", after[axis], " crop more than axis ", axis, " of ", x);
    if (front > 0 || back > 0) {
      result = mode == "constant" ? pad_with_constant(result, axis, front, back, value)
                                  : pad_with_elements(result, axis, front, back, mode);
    }
    result = slice(result, axis, front - before[axis], size);
  }
  return result;
}

OpList assembly_ops() { return {&kAssemble}; }

}  // namespace gradloom
