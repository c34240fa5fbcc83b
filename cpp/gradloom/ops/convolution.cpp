#include "gradloom/ops/convolution.h"

#include <algorithm>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

TensorType infer_conv(const OpDef&, const Tensors&, const Attrs& attrs) {
  return {DType::Float32, attrs.list("shape")};
}

// Of the images (0), the filter (1) and the results (2), the op gives number kGiven from the two others.
template <int kGiven>
bool accepts_conv(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  if (inputs.size() != 2 || !has_rank(inputs[0], DType::Float32, 4) || !has_rank(inputs[1], DType::Float32, 4))
    return false;
  const Shape &given = attrs.list("shape"), &first = inputs[0].shape(), &second = inputs[1].shape();
  check_shape(op.name, given);
  const Shape &images = kGiven == 0 ? given : first, &filter = kGiven == 1 ? given : second;
  const Shape& results = kGiven == 2 ? given : kGiven == 1 ? second : first;
  const int64_t groups = attrs.one("groups");
  if (given.size() != 4 || groups < 1 || groups > kMaxElements) return false;
  Shape wanted = Window::checked_output(op.name, attrs, images);
  wanted[1] = filter[0];
  return results == wanted && attrs.list("kernel") == Ints{filter[2], filter[3]} && filter[0] % groups == 0 &&
         images[1] % groups == 0 && images[1] / groups == filter[1];
}

// The three ops are bilinear, and each one's gradients are the other two.
Tensor sibling(const OpDef& op, const Tensor& y, size_t input, const Tensor& a, const Tensor& b) {
  return apply_op(op, {a, b}, y.attrs().with("shape", y.input(input).shape()));
}

Tensor as_filter(std::string_view op, const Tensor& x, const Tensor& weight, int64_t dims, int64_t groups) {
  check_same_context(op, x, weight);
  check_float(op, weight);
  if (weight.rank() != dims + 2) fail(op, ": the weight for ", x, " must have ", dims + 2, " axes, and it is ", weight);
  if (groups < 1 || weight.size(0) % groups != 0 || groups > kMaxElements / std::max<int64_t>(weight.size(1), 1)) {
    fail(op, ": ", groups, " groups do not divide the first axis of the weight ", weight);
  }
  return dims == 1 ? expand_dims(as_float32(weight), {2}) : as_float32(weight);
}

Ints kernel_of(const Tensor& weight) { return {weight.shape().begin() + 2, weight.shape().end()}; }

Tensor finish(std::string_view op, const Tensor& images, const Tensor& x, const Tensor& weight, const Tensor& bias,
              int64_t dims) {
  check_companion(op, "bias", bias, {images.size(1)}, weight);
  return from_images(bias ? images + along_axis(bias, 1, 4) : images, x, dims, promote(x.dtype(), weight.dtype()));
}

const AttrSpecs kConvAttributes = Window::attributes({{"groups", AttrType::Integer}, {"shape", AttrType::List}});

Divisions sharing_filter(const Shapes&, const Shape&, const Attrs&) { return {{{0, Division::kWhole}, 0}}; }
Divisions summing_batch(const Shapes&, const Shape&, const Attrs&) { return {{{0, 0}, Division::kWhole}}; }

// Calls `term` with the offsets of every image element, weight and result that a convolution relates.
template <class Term>
void convolve(const ReferenceCall& call, const HostOperand& images, const HostOperand& filter,
              const HostOperand& results, Term term) {
  const Window window = Window::of(call.attrs);
  const int64_t per_group = filter.size(0) / call.attrs.one("groups");
  Totals totals(call.out[0]);
  for_each_index(results.layout.shape, [&](const Ints& at) {
    const int64_t result = offset_of(results.layout, at), first_channel = at[1] / per_group * filter.size(1);
    window.for_each_tap(images.layout.shape, at, [&](int64_t h, int64_t w, int64_t i, int64_t j) {
      for (int64_t c = 0; c < filter.size(1); ++c)
        term(totals, images.at(at[0], first_channel + c, h, w), filter.at(at[1], c, i, j), result);
    });
  });
  totals.store();
}

void conv_loop(const ReferenceCall& call) {
  convolve(call, call.in[0], call.in[1], call.out[0], [&](Totals& totals, int64_t x, int64_t w, int64_t y) {
    totals[y].real += call.in[0].real(x) * call.in[1].real(w);
  });
}

void conv_input_grad_loop(const ReferenceCall& call) {
  convolve(call, call.out[0], call.in[1], call.in[0], [&](Totals& totals, int64_t x, int64_t w, int64_t y) {
    totals[x].real += call.in[0].real(y) * call.in[1].real(w);
  });
}

void conv_filter_grad_loop(const ReferenceCall& call) {
  convolve(call, call.in[0], call.out[0], call.in[1], [&](Totals& totals, int64_t x, int64_t w, int64_t y) {
    totals[w].real += call.in[0].real(x) * call.in[1].real(y);
  });
}

}  // namespace

const OpDef kConv{.name = "conv",
                  .attributes = kConvAttributes,
                  .infer = infer_conv,
                  .accepts = accepts_conv<2>,
                  .gradient =
                      [](const Tensor& y, const Tensor& g) {
                        return Tensors{sibling(kConvInputGrad, y, 0, g, y.input(1)),
                                       sibling(kConvFilterGrad, y, 1, y.input(0), g)};
                      },
                  .divisions = sharing_filter,
                  .reference = conv_loop,
                  .input_arrangements = {Arrangement::ChannelsLast, Arrangement::Filter},
                  .output_arrangement = Arrangement::ChannelsLast,
                  .is_product = true,
                  .scales_with_filters = true};

const OpDef kConvInputGrad{.name = "conv_input_grad",
                           .attributes = kConvAttributes,
                           .infer = infer_conv,
                           .accepts = accepts_conv<0>,
                           .gradient =
                               [](const Tensor& y, const Tensor& g) {
                                 return Tensors{sibling(kConv, y, 0, g, y.input(1)),
                                                sibling(kConvFilterGrad, y, 1, g, y.input(0))};
                               },
                           .divisions = sharing_filter,
                           .reference = conv_input_grad_loop,
                           .input_arrangements = {Arrangement::ChannelsLast, Arrangement::Filter},
                           .output_arrangement = Arrangement::ChannelsLast,
                           .is_product = true};

const OpDef kConvFilterGrad{.name = "conv_filter_grad",
                            .attributes = kConvAttributes,
                            .infer = infer_conv,
                            .accepts = accepts_conv<1>,
                            .gradient =
                                [](const Tensor& y, const Tensor& g) {
                                  return Tensors{sibling(kConvInputGrad, y, 0, y.input(1), g),
                                                 sibling(kConv, y, 1, y.input(0), g)};
                                },
                            .divisions = summing_batch,
                            .reference = conv_filter_grad_loop,
                            .input_arrangements = {Arrangement::ChannelsLast, Arrangement::ChannelsLast},
                            .output_arrangement = Arrangement::Filter,
                            .is_product = true};

Tensor conv(int64_t dims, const Tensor& x, const Tensor& weight, const Tensor& bias, const WindowOptions& options,
            int64_t groups) {
  const std::string_view op = dims == 1 ? "conv1d" : "conv2d";
  const Tensor images = as_images(op, x, dims), filter = as_filter(op, x, weight, dims, groups);
  if (images.size(1) != filter.size(1) * groups) {
    fail(op, ": ", x, " has ", images.size(1), " channels but the weight ", weight, " takes ", filter.size(1) * groups);
  }
  const Window window = Window::checked(op, dims, images, kernel_of(weight), options);
  window.check_fits(op, x, images.shape());
  const Attrs attrs =
      window.attrs().with("groups", groups).with("shape", window.output_shape(images.shape(), filter.size(0)));
  return finish(op, apply_op(kConv, {images, filter}, attrs), x, weight, bias, dims);
}

Tensor conv_transpose(int64_t dims, const Tensor& x, const Tensor& weight, const Tensor& bias,
                      const WindowOptions& options, int64_t groups, const Ints& output_padding) {
  const std::string_view op = dims == 1 ? "conv_transpose1d" : "conv_transpose2d";
  const Tensor images = as_images(op, x, dims), filter = as_filter(op, x, weight, dims, groups);
  if (images.size(1) != filter.size(0)) {
    fail(op, ": ", x, " has ", images.size(1), " channels but the weight ", weight, " takes ", filter.size(0));
  }
  if (options.same_padding) fail(op, ": padding must be given in numbers");
  Window window = Window::checked(op, dims, images, kernel_of(weight), options);
  const Window::Pair extra = spatial_pair(op, "output padding", dims, output_padding, 0, 0);
  Shape shape{images.size(0), filter.size(1) * groups};
  Ints unreached(4);
  for (int axis = 0; axis < 2; ++axis) {
    if (extra[axis] >= std::max(window.stride[axis], window.dilation[axis]))
      fail(op, ": output padding ", show(output_padding), " must be less than the stride or the dilation");
    check_shape(op, {images.size(2 + axis), window.stride[axis]});
    shape.push_back((images.size(2 + axis) - 1) * window.stride[axis] + window.span(axis) - window.before[axis] -
                    window.after[axis] + extra[axis]);
    if (shape.back() < 1 || images.size(2 + axis) < 1)
      fail(op, ": ", x, " with the weight ", weight, " and this padding leaves no output");
    // The kernel needs a shape that convolves back to the input's. Any more undoes padding, and then is zeros.
    const int64_t excess = std::max<int64_t>(extra[axis] - (window.stride[axis] - 1), 0);
    unreached[2 + axis] = std::clamp<int64_t>(excess - window.after[axis], 0, shape.back() - 1);
    window.after[axis] -= excess - unreached[2 + axis];
    shape.back() -= unreached[2 + axis];
    if (window.after[axis] < 0) fail(op, ": the padding crops all that ", x, " gives with the weight ", weight);
  }
  window.check_fits(op, x, shape);
  const Attrs attrs = window.attrs().with("groups", groups).with("shape", shape);
  const Tensor spread = apply_op(kConvInputGrad, {images, filter}, attrs);
  return finish(op, pad(spread, Ints(4), unreached, "constant", {}), x, weight, bias, dims);
}

OpList convolution_ops() { return {&kConv, &kConvInputGrad, &kConvFilterGrad}; }

}  // namespace gradloom
