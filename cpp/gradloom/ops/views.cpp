#include "gradloom/ops/views.h"

#include <algorithm>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/checks.h"

namespace gradloom {
namespace {

TensorType infer_from_shape(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  return {inputs[0].dtype(), attrs.list("shape")};
}

// For gradients and rewrites only: a user's tensor has to stay in the graph, as grad() may be asked about it.
Tensor permute_directly(const Tensor& x, const Ints& axes) {
  return x.made_by(kPermute) ? permute_dims(x.input(0), permuted(x.attrs().list("axes"), axes)) : permute_dims(x, axes);
}

Ints swapping(int64_t rank, int64_t a, int64_t b) {
  Ints axes = first_axes(rank);
  std::swap(axes[a], axes[b]);
  return axes;
}

Tensors slice_gradient(const Tensor& y, const Tensor& incoming) {
  const int64_t axis = y.attrs().one("axis"), count = y.size(axis);
  int64_t start = y.attrs().one("start"), step = y.attrs().one("step");
  Tensor g = incoming;
  if (step < 0) {
    g = flip(g, Ints{axis});
    start += (count - 1) * step;
    step = -step;
  }
  if (step > 1) {  // Zeros go between the elements.
    g = flatten(assemble({expand_dims(g, {axis + 1})}, axis + 1, {0}, step), axis, axis + 1);
    g = slice(g, axis, 0, (count - 1) * step + 1);
  }
  return {assemble({g}, axis, {start}, y.input(0).size(axis))};
}

bool accepts_reshape(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  check_shape(op.name, attrs.list("shape"));
  return inputs.size() == 1 && element_count(attrs.list("shape")) == inputs[0].count();
}

// Rewrites take a permutation of a matrix to be its transpose.
bool accepts_permute(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  const Ints& axes = attrs.list("axes");
  return inputs.size() == 1 && std::ssize(axes) == inputs[0].rank() && !std::ranges::is_sorted(axes) &&
         std::ranges::is_permutation(axes, first_axes(inputs[0].rank()));
}

bool accepts_broadcast(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  return inputs.size() == 1 && broadcast_shapes(inputs[0].shape(), attrs.list("shape")) == attrs.list("shape");
}

bool slice_fits(int64_t size, int64_t start, int64_t count, int64_t step) {
  if (count <= 0 || step == 0) return count == 0 && step != 0;
  return start >= 0 && start < size && (step > 0 ? size - 1 - start : -start) / step >= count - 1;
}

bool accepts_slice(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  const int64_t axis = attrs.one("axis"), start = attrs.one("start"), count = attrs.one("count"),
                step = attrs.one("step");
  return inputs.size() == 1 && is_axis(axis, inputs[0]) && slice_fits(inputs[0].size(axis), start, count, step) &&
         (count > 1 || step == 1) && (count > 0 || start == 0);
}

}  // namespace

const OpDef kReshape{
    .name = "reshape",
    .kind = OpKind::View,
    .attributes = {{"shape", AttrType::List}},
    .infer = infer_from_shape,
    .accepts = accepts_reshape,
    .gradient = [](const Tensor& y, const Tensor& g) { return Tensors{reshape(g, y.input(0).shape())}; },
    .simplify =
        [](const Tensor& y) {
          return y.input(0).made_by(kReshape) ? reshape(y.input(0).input(0), y.shape()) : Tensor();
        },
    .view = [](const Layout& input, const Attrs& attrs) { return input.reshape(attrs.list("shape")); }};

const OpDef kPermute{
    .name = "permute",
    .kind = OpKind::View,
    .attributes = {{"axes", AttrType::List}},
    .infer =
        [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
          return TensorType{inputs[0].dtype(), permuted(inputs[0].shape(), attrs.list("axes"))};
        },
    .accepts = accepts_permute,
    .gradient =
        [](const Tensor& y, const Tensor& g) {
          return Tensors{permute_directly(g, inverse_permutation(y.attrs().list("axes")))};
        },
    .simplify =
        [](const Tensor& y) {
          return y.input(0).made_by(kPermute) ? permute_directly(y.input(0), y.attrs().list("axes")) : Tensor();
        },
    .divisions =
        [](const Shapes&, const Shape&, const Attrs& attrs) {
          Divisions divisions;
          for (int64_t source : attrs.list("axes")) divisions.push_back({{source}, std::ssize(divisions)});
          return divisions;
        },
    .view = [](const Layout& input, const Attrs& attrs) { return std::optional(input.permute(attrs.list("axes"))); }};

const OpDef kBroadcast{.name = "broadcast",
                       .kind = OpKind::View,
                       .attributes = {{"shape", AttrType::List}},
                       .infer = infer_from_shape,
                       .accepts = accepts_broadcast,
                       .gradient = [](const Tensor&, const Tensor& g) { return Tensors{g}; },
                       .divisions = [](const Shapes& inputs, const Shape& output,
                                       const Attrs&) { return along_all_but({}, inputs, output); },
                       .view = [](const Layout& input,
                                  const Attrs& attrs) { return std::optional(input.broadcast(attrs.list("shape"))); }};

const OpDef kSlice{.name = "slice",
                   .kind = OpKind::View,
                   .attributes = {{"axis", AttrType::Integer},
                                  {"start", AttrType::Integer},
                                  {"count", AttrType::Integer},
                                  {"step", AttrType::Integer}},
                   .infer =
                       [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
                         TensorType type = inputs[0].type();
                         type.shape[attrs.one("axis")] = attrs.one("count");
                         return type;
                       },
                   .accepts = accepts_slice,
                   .gradient = slice_gradient,
                   .divisions = across_axis,
                   .view =
                       [](const Layout& input, const Attrs& attrs) {
                         return std::optional(
                             input.slice(attrs.one("axis"), attrs.one("start"), attrs.one("count"), attrs.one("step")));
                       }};

Tensor reshape(const Tensor& x, Shape shape) {
  const Shape asked = shape;
  const auto unknown = std::ranges::find(shape, -1);
  if (unknown != shape.end()) *unknown = 1;
  check_shape("reshape", shape);
  const int64_t known = element_count(shape);
  if (unknown != shape.end() && known > 0) *unknown = x.count() / known;
  if (element_count(shape) != x.count() || (unknown != shape.end() && known == 0)) {
    fail("reshape: cannot give ", x, " the shape ", show(asked));
  }
  return shape == x.shape() ? x : apply_op(kReshape, {x}, {{"shape", shape}});
}

Tensor flatten(const Tensor& x, int64_t first_axis, int64_t last_axis) {
  if (x.rank() == 0) return reshape(x, {1});
  const int64_t first = checked_axis("flatten", x, first_axis), last = checked_axis("flatten", x, last_axis);
  if (first > last) fail("flatten: axis ", first_axis, " comes after axis ", last_axis, " of ", x);
  Shape shape = x.shape();
  for (int64_t axis = first + 1; axis <= last; ++axis) shape[first] *= shape[axis];
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  return reshape(x, shape);
}

Tensor expand_dims(const Tensor& x, const Ints& axes) {
  Shape shape = x.shape();
  for (int64_t axis : checked_axes("expand_dims", x, axes, std::ssize(axes))) shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, const std::optional<Ints>& axes) {
  const Ints chosen = checked_axes("squeeze", x, axes);
  Shape shape = x.shape();
  for (auto axis = chosen.rbegin(); axis != chosen.rend(); ++axis) {
    if (x.size(*axis) == 1)
      shape.erase(shape.begin() + *axis);
    else if (axes)
      fail("squeeze: axis ", *axis, " of ", x, " does not have size 1");
  }
  return reshape(x, shape);
}

Tensor permute_dims(const Tensor& x, Ints axes) {
  if (std::ssize(checked_axes("permute_dims", x, axes)) != x.rank()) {
    fail("permute_dims: ", show(axes), " does not list every axis of ", x);
  }
  for (int64_t& axis : axes) axis = checked_axis("permute_dims", x, axis);
  return std::ranges::is_sorted(axes) ? x : apply_op(kPermute, {x}, {{"axes", axes}});
}

Tensor moveaxis(const Tensor& x, int64_t source, int64_t destination) {
  source = checked_axis("moveaxis", x, source);
  Ints axes = first_axes(x.rank());
  axes.erase(axes.begin() + source);
  axes.insert(axes.begin() + checked_axis("moveaxis", x, destination), source);
  return permute_dims(x, axes);
}

Tensor swapaxes(const Tensor& x, int64_t a, int64_t b) {
  return permute_dims(x, swapping(x.rank(), checked_axis("swapaxes", x, a), checked_axis("swapaxes", x, b)));
}

Tensor transposed(const Tensor& x) { return permute_directly(x, swapping(x.rank(), x.rank() - 2, x.rank() - 1)); }

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  if (broadcast_shapes(x.shape(), shape) != shape) fail("broadcast_to: cannot broadcast ", x, " to ", show(shape));
  return shape == x.shape() ? x : apply_op(kBroadcast, {x}, {{"shape", shape}});
}

Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  axis = checked_axis("slice", x, axis);
  const int64_t size = x.size(axis);
  if (count == 0) start = 0;
  if (count <= 1) step = 1;
  if (!slice_fits(size, start, count, step)) {
    fail<IndexError>("slice: ", count, " elements from ", start, " in steps of ", step, " leave axis ", axis, " of ",
                     x);
  }
  if (count == size && step == 1) return x;
  return apply_op(kSlice, {x}, {{"axis", axis}, {"start", start}, {"count", count}, {"step", step}});
}

Tensor flip(const Tensor& x, const std::optional<Ints>& axes) {
  Tensor result = x;
  for (int64_t axis : checked_axes("flip", x, axes)) result = slice(result, axis, x.size(axis) - 1, x.size(axis), -1);
  return result;
}

Tensor tile(const Tensor& x, Ints repetitions) {
  check_shape("tile", repetitions);
  Shape shape = x.shape();
  while (shape.size() < repetitions.size()) shape.insert(shape.begin(), 1);
  while (repetitions.size() < shape.size()) repetitions.insert(repetitions.begin(), 1);
  Shape apart, repeated;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (repetitions[axis] != 1) {
      apart.push_back(1);
      repeated.push_back(repetitions[axis]);
    }
    apart.push_back(shape[axis]);
    repeated.push_back(shape[axis]);
    check_shape("tile", repeated);
    shape[axis] *= repetitions[axis];
  }
  return reshape(broadcast_to(reshape(x, apart), repeated), shape);
}

Tensor repeat(const Tensor& x, int64_t repeats, int64_t axis) {
  axis = checked_axis("repeat", x, axis);
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis + 1, repeats);
  check_shape("repeat", shape);
  return flatten(broadcast_to(expand_dims(x, {axis + 1}), shape), axis, axis + 1);
}

Tensors split(const Tensor& x, const Ints& sizes, int64_t axis) {
  axis = checked_axis("split", x, axis);
  Tensors parts;
  int64_t start = 0;
  for (int64_t size : sizes) {
    if (size < 0 || size > x.size(axis) - start) break;
    parts.push_back(slice(x, axis, start, size));
    start += size;
  }
  if (start != x.size(axis) || parts.size() != sizes.size()) {
    fail("split: sizes ", show(sizes), " do not add up to axis ", axis, " of ", x);
  }
  return parts;
}

Tensor along_axis(const Tensor& vector, int64_t axis, int64_t rank) {
  Shape shape(rank - axis, 1);
  shape[0] = vector.count();
  return reshape(vector, shape);
}

OpList view_ops() { return {&kReshape, &kPermute, &kBroadcast, &kSlice}; }

}  // namespace gradloom
