#include "gradloom/ops/pooling.h"

#include <cmath>
#include <numeric>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

using Infer = decltype(OpDef::infer);

TensorType infer_pooled(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  return {DType::Float32, Window::of(attrs).output_shape(inputs[0].shape(), inputs[0].size(1))};
}

bool has_short_padding(const Window& window) {
  return std::max(window.before[0], window.after[0]) < window.span(0) &&
         std::max(window.before[1], window.after[1]) < window.span(1);
}

bool accepts_pooling(const OpDef& op, const Tensors& inputs, const Attrs& attrs) {
  if (inputs.size() != (&op == &kMaxPoolPick || &op == &kMaxPoolGrad ? 2 : 1)) return false;
  if (!has_rank(inputs.back(), DType::Float32, 4)) return false;
  Shape images = inputs.back().shape();
  if (&op == &kSumPoolGrad) {
    images.resize(2);
    images.insert(images.end(), attrs.list("size"));
  }
  const Shape pooled = Window::checked_output(op.name, attrs, images);
  return has_short_padding(Window::of(attrs)) &&
         has_type(inputs[0], DType::Float32, &op == &kMaxPoolGrad || &op == &kSumPoolGrad ? pooled : images);
}

OpDef pooling_op(std::string_view name, AttrSpecs more, Infer infer, decltype(OpDef::gradient) gradient,
                 decltype(OpDef::reference) reference) {
  return {.name = name,
          .attributes = Window::attributes(std::move(more)),
          .infer = infer,
          .accepts = accepts_pooling,
          .gradient = gradient,
          .divisions = along_batch,
          .reference = reference,
          .input_arrangements = {Arrangement::ChannelsLast, Arrangement::ChannelsLast},
          .output_arrangement = Arrangement::ChannelsLast};
}

Tensors route_to_winners(const Tensor& y, const Tensor& g) {
  Tensors gradients(y.inputs().size());
  gradients[0] = apply_op(kMaxPoolGrad, {g, y.inputs().back()}, y.attrs());
  return gradients;
}

Window pooling_window(std::string_view op, int64_t dims, const Tensor& images, const Ints& kernel,
                      const WindowOptions& options) {
  const Window window = Window::checked(op, dims, images, kernel, options);
  if (!has_short_padding(window))
    fail(op, ": padding ", show(options.padding), " must be less than the window ", show(kernel));
  return window;
}

// Adds padding for a last, partial window, provided that it starts inside the input.
Window rounded_up(Window window, const Shape& images) {
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t end = images[2 + axis] + window.before[axis], stride = window.stride[axis];
    const int64_t slack = end + window.after[axis] - window.span(axis), last_start = round_up(slack, stride);
    if (slack > -stride && last_start < end) window.after[axis] += last_start - slack;
  }
  return window;
}

Tensor sum_pool(const Tensor& images, const Window& window, double scale) {
  return apply_op(kSumPool, {images}, window.attrs().with("scale", scale));
}

// Averages PyTorch's uneven, overlapping windows along one axis.
Tensor adaptive_mean(const Tensor& x, int64_t axis, int64_t count) {
  // A few windows are read in place, with a step each. Many are gathered by one step.
  if (count <= 16) {
    Tensors means;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = i * x.size(axis) / count, end = ceil_div((i + 1) * x.size(axis), count);
      const double shrink = headroom(end - start);
      const Tensor total = sum(slice(x, axis, start, end - start) * shrink, Ints{axis}, true);
      means.push_back(total / (static_cast<double>(end - start) * shrink));
    }
    return concat(means, axis);
  }
  const auto size = static_cast<double>(x.size(axis)), windows = static_cast<double>(count);
  const Tensor window = iota(x.context(), count);
  const Tensor start = binary("floor_divide", window * size, windows);
  const Tensor end = binary("floor_divide", (window + 1) * size + (windows - 1), windows);
  // Windows start up to (count - gcd) / count past a whole position.
  const int64_t longest = ceil_div(x.size(axis) + count - std::gcd(x.size(axis), count), count);
  // Taps go outside windows, so that the sum runs over long rows.
  const Tensor position = start + expand_dims(iota(x.context(), longest), {1});
  const Tensor picked = take(x, binary("minimum", position, end - 1), axis);
  Shape spread{longest, count};
  spread.resize(picked.rank() - axis, 1);
  return sum(where(reshape(less(position, end), spread), picked, 0) * headroom(longest), Ints{axis}) /
         along_axis((end - start) * headroom(longest), axis, x.rank());
}

// Empty if the window holds only padding.
Ints window_winner(const Window& window, const HostOperand& images, const Ints& position) {
  Ints best;
  window.for_each_tap(images.layout.shape, position, [&](int64_t h, int64_t w, int64_t, int64_t) {
    const double value = images.real(images.at(position[0], position[1], h, w));
    if (best.empty() || value > images.get(best).real || std::isnan(value)) best = {position[0], position[1], h, w};
  });
  return best;
}

void max_pool_pick_loop(const ReferenceCall& call) {
  const Window window = Window::of(call.attrs);
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    const Ints best = window_winner(window, call.in.back(), at);
    call.out[0].set(at, best.empty() ? Scalar{call.in.size() == 1 ? -INFINITY : 0} : call.in[0].get(best));
  });
}

void max_pool_grad_loop(const ReferenceCall& call) {
  const Window window = Window::of(call.attrs);
  Totals totals(call.out[0]);
  for_each_index(call.in[0].layout.shape, [&](const Ints& at) {
    if (const Ints best = window_winner(window, call.in[1], at); !best.empty())
      totals[offset_of(call.out[0].layout, best)].real += call.in[0].get(at).real;
  });
  totals.store();
}

template <bool kTransposed>
void sum_pool_loop(const ReferenceCall& call) {
  const Window window = Window::of(call.attrs);
  const HostOperand &images = kTransposed ? call.out[0] : call.in[0], &pooled = kTransposed ? call.in[0] : call.out[0];
  Totals totals(call.out[0]);
  for_each_index(pooled.layout.shape, [&](const Ints& at) {
    window.for_each_tap(images.layout.shape, at, [&](int64_t h, int64_t w, int64_t, int64_t) {
      const int64_t x = images.at(at[0], at[1], h, w), y = offset_of(pooled.layout, at);
      totals[kTransposed ? x : y].real += call.in[0].real(kTransposed ? y : x) * call.attrs.real("scale");
    });
  });
  totals.store();
}

}  // namespace

const OpDef kMaxPool = pooling_op("max_pool", {}, infer_pooled, route_to_winners, max_pool_pick_loop);
const OpDef kMaxPoolPick = pooling_op("max_pool_pick", {}, infer_pooled, route_to_winners, max_pool_pick_loop);
const OpDef kMaxPoolGrad = pooling_op(
    "max_pool_grad", {}, [](const OpDef&, const Tensors& inputs, const Attrs&) { return inputs[1].type(); },
    [](const Tensor& y, const Tensor& g) { return Tensors{apply_op(kMaxPoolPick, {g, y.input(1)}, y.attrs()), {}}; },
    max_pool_grad_loop);

const OpDef kSumPool = pooling_op(
    "sum_pool", {{"scale", AttrType::Real}}, infer_pooled,
    [](const Tensor& y, const Tensor& g) {
      return Tensors{apply_op(kSumPoolGrad, {g}, y.attrs().with("size", Ints{y.input(0).size(2), y.input(0).size(3)}))};
    },
    sum_pool_loop<false>);
const OpDef kSumPoolGrad = pooling_op(
    "sum_pool_grad", {{"scale", AttrType::Real}, {"size", AttrType::List}},
    [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
      return TensorType{DType::Float32,
                        {inputs[0].size(0), inputs[0].size(1), attrs.list("size")[0], attrs.list("size")[1]}};
    },
    [](const Tensor& y, const Tensor& g) {
      return Tensors{sum_pool(g, Window::of(y.attrs()), y.attrs().real("scale"))};
    },
    sum_pool_loop<true>);

Tensor max_pool(int64_t dims, const Tensor& x, const Ints& kernel, const WindowOptions& options, bool ceil_mode) {
  const std::string_view op = dims == 1 ? "max_pool1d" : "max_pool2d";
  // float32 holds every uint8, and images are often pooled before they are scaled.
  const Tensor images = as_images(op, x.dtype() == DType::UInt8 ? as_float32(x) : x, dims);
  Window window = pooling_window(op, dims, images, kernel, options);
  if (ceil_mode) window = rounded_up(window, images.shape());
  window.check_fits(op, x, images.shape());
  return from_images(apply_op(kMaxPool, {images}, window.attrs()), x, dims, x.dtype());
}

Tensor avg_pool(int64_t dims, const Tensor& x, const Ints& kernel, const WindowOptions& options, bool ceil_mode,
                bool count_include_pad) {
  const std::string_view op = dims == 1 ? "avg_pool1d" : "avg_pool2d";
  const Tensor images = as_images(op, x, dims);
  const Window asked = pooling_window(op, dims, images, kernel, options);
  const Window window = ceil_mode ? rounded_up(asked, images.shape()) : asked;
  window.check_fits(op, x, images.shape());
  // Pooling ones over the region that counts gives each window's divisor.
  Window counting = window;
  Shape region{1, 1, images.size(2), images.size(3)};
  for (int axis = 0; count_include_pad && axis < 2; ++axis) {
    region[2 + axis] += asked.before[axis] + asked.after[axis];
    counting.before[axis] = 0;
    counting.after[axis] -= asked.after[axis];
  }
  if (counting.before == Window::Pair{} && counting.after == Window::Pair{}) {
    return from_images(sum_pool(images, window, 1.0 / static_cast<double>(window.kernel[0] * window.kernel[1])), x,
                       dims, x.dtype());
  }
  const double shrink = headroom(window.kernel[0] * window.kernel[1]);
  const Tensor counts = sum_pool(full(x.context(), region, Scalar::of_integer(1), DType::Float32), counting, shrink);
  return from_images(sum_pool(images, window, shrink) / counts, x, dims, x.dtype());
}

Tensor adaptive_avg_pool(int64_t dims, const Tensor& x, const Ints& output_size) {
  const std::string_view op = dims == 1 ? "adaptive_avg_pool1d" : "adaptive_avg_pool2d";
  Tensor images = as_images(op, x, dims);
  const auto [rows, columns] = spatial_pair(op, "output size", dims, output_size, 1, 1);
  const int64_t height = images.size(2), width = images.size(3);
  if (height == 0 || width == 0) fail(op, ": ", x, " has nothing to average");
  if (rows == 1 && columns == 1) {
    images = mean(images, Ints{2, 3}, true);
  } else if (height % rows == 0 && width % columns == 0) {
    const Ints kernel{height / rows, width / columns};
    images = avg_pool(2, images, kernel, {.stride = kernel});
  } else {
    // Channels last, so that both passes work on long rows.
    const int64_t batch = images.size(0), channels = images.size(1);
    images = adaptive_mean(reshape(permute_dims(images, {0, 2, 3, 1}), {batch, height, width * channels}), 1, rows);
    images = permute_dims(adaptive_mean(reshape(images, {batch, rows, width, channels}), 2, columns), {0, 3, 1, 2});
  }
  return from_images(images, x, dims, x.dtype());
}

OpList pooling_ops() { return {&kMaxPool, &kMaxPoolPick, &kMaxPoolGrad, &kSumPool, &kSumPoolGrad}; }

}  // namespace gradloom
