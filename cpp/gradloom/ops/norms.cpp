#include "gradloom/ops/norms.h"

#include <algorithm>
#include <limits>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

void check_has_channels(std::string_view op, const Tensor& x) {
  check_float(op, x);
  if (x.rank() < 2) fail(op, ": the input must be shaped (batch, channels, ...), and it is ", x);
}

// A per-channel vector in float32, shaped to broadcast over x, or `fallback` if it is undefined.
Tensor per_channel(std::string_view op, std::string_view role, const Tensor& vector, const Tensor& x, double fallback) {
  check_companion(op, role, vector, {x.size(1)}, x);
  return vector ? along_axis(as_float32(vector), 1, x.rank())
                : literal(x.context(), Scalar::of_real(fallback), DType::Float32);
}

// The first of the normalized axes.
int64_t check_trailing(std::string_view op, const Tensor& x, const Shape& trailing, const Tensor& weight,
                       const Tensor& bias) {
  check_float(op, x);
  if (trailing.empty() || std::ssize(trailing) > x.rank() ||
      !std::equal(trailing.rbegin(), trailing.rend(), x.shape().rbegin())) {
    fail(op, ": the shape of ", x, " does not end in ", show(trailing));
  }
  check_companion(op, "weight", weight, trailing, x);
  check_companion(op, "bias", bias, trailing, x);
  return x.rank() - std::ssize(trailing);
}

// 1 / sqrt(mean(x * x) + epsilon). Rows whose squares leave float32's range are summed again, scaled into it.
Tensor inverse_rms(const Tensor& x, const Ints& axes, double epsilon) {
  const auto count = static_cast<double>(element_count(permuted(x.shape(), axes)));
  const Tensor plain = sum(x * x, axes, true) / count + epsilon;
  const Tensor fits = both(less(0x1p-100, plain), less(plain, INFINITY)),
               factor = where(less(plain, 1), 0x1p90, 0x1p-90);
  const Tensor scaled = x * factor;
  const Tensor again = sum_if(where(fits, 0, 1), scaled * scaled, axes) / count + factor * epsilon * factor;
  return where(fits, unary("rsqrt", plain), unary("rsqrt", again) * factor);
}

struct BatchStatistics {
  BatchStatistics(const Tensor& x, double epsilon) : axes(first_axes(x.rank())) {
    axes.erase(axes.begin() + 1);
    count = static_cast<double>(element_count(permuted(x.shape(), axes)));
    average = sum(x, axes, true) / count;
    const Tensor centered = x - average;
    variance = sum(centered * centered, axes, true) / count;
    scale = unary("rsqrt", variance + epsilon);
  }

  Ints axes;
  double count;
  Tensor average, variance, scale;
};

// Two sums and one pass, where differentiating the composite would take twice that. The statistics are rebuilt from
// the argument so that they can be differentiated again; compiling merges them with the forward ones.
Tensors batch_norm_gradient(const Tensor& g, const Tensors& arguments, double epsilon) {
  const Tensor &x = arguments[0], &weight = arguments[1];
  const BatchStatistics batch(x, epsilon);
  const Tensor total = sum(g, batch.axes, true);
  const Tensor weight_gradient = sum(g * (x - batch.average), batch.axes, true) * batch.scale;
  const Tensor gain = weight * batch.scale, slope = gain * batch.scale * weight_gradient / -batch.count;
  return {g * gain + ((x - batch.average) * slope + gain * total / -batch.count), weight_gradient, total};
}

void rms_norm_loop(const ReferenceCall& call) {
  for_each_index(call.out[1].layout.shape, [&](Ints at) {
    const Row row = row_at(call.in[0], at);
    double squares = 0;
    for (const Scalar& x : row) squares += x.real * x.real;
    const double scale = 1 / std::sqrt(squares / static_cast<double>(row.size()) + call.attrs.real("epsilon"));
    call.out[1].set(at, {scale});
    for (int64_t& i = at.back(); i < std::ssize(row); ++i)
      call.out[0].set(at, {row[i].real * scale * (call.in.size() > 1 ? call.in[1].get({i}).real : 1)});
  });
}

Tensors rms_norm_gradient(const Tensors& outputs, const Tensors& incoming) {
  const Tensors& inputs = outputs[0].inputs();
  const Tensor &scale = outputs[1], normalized = inputs[0] * scale;
  const Tensor g = incoming[0] ? incoming[0] : full_like(normalized, 0),
               own = inputs.size() > 1 ? chain(g, inputs[1]) : g;
  Tensor along_row = sum(chain(own, normalized), Ints{-1}, true);
  if (incoming[1]) along_row = along_row + chain(incoming[1], scale);
  Tensors gradients{chain(own - chain(along_row / static_cast<double>(normalized.size(-1)), normalized), scale)};
  if (inputs.size() > 1) gradients.push_back(chain(g, normalized));
  return gradients;
}

Tensors decomposed_rms_norm(const Tensors& inputs, const Attrs& attrs) {
  const Tensor scale = inverse_rms(inputs[0], {inputs[0].rank() - 1}, attrs.real("epsilon"));
  return {inputs.size() > 1 ? inputs[0] * scale * inputs[1] : inputs[0] * scale, scale};
}

bool accepts_rms_norm(const OpDef&, const Tensors& inputs, const Attrs&) {
  const Tensor& x = inputs[0];
  return x.dtype() == DType::Float32 && x.rank() > 0 &&
         (inputs.size() == 1 || (inputs.size() == 2 && has_type(inputs[1], DType::Float32, {x.size(-1)})));
}

// (x, and maybe a weight), along the last axis. Also gives each row's 1 / sqrt(mean(x * x) + "epsilon").
const OpDef kRmsNorm{.name = "rms_norm",
                     .attributes = {{"epsilon", AttrType::Real}},
                     .infer = same_type,
                     .accepts = accepts_rms_norm,
                     .divisions = [](const Shapes& inputs, const Shape& output,
                                     const Attrs&) { return along_all_but({std::ssize(output) - 1}, inputs, output); },
                     .infer_more =
                         [](const Tensors& inputs, const Attrs&) {
                           TensorType scales = inputs[0].type();
                           scales.shape.back() = 1;
                           return std::vector{scales};
                         },
                     .joint_gradient = rms_norm_gradient,
                     .reference = rms_norm_loop,
                     .decompose = decomposed_rms_norm};

}  // namespace

Tensor batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, bool training, double momentum, double epsilon, const Tensor& batches) {
  constexpr std::string_view op = "batch_norm";
  check_has_channels(op, input);
  const Tensor x = as_float32(input);
  const Tensor gain = per_channel(op, "weight", weight, input, 1), shift = per_channel(op, "bias", bias, input, 0);
  const Tensor stored_mean = per_channel(op, "running mean", running_mean, input, 0);
  const Tensor stored_var = per_channel(op, "running variance", running_var, input, 1);
  if (!training) {
    if (!running_mean || !running_var) fail(op, ": outside training it needs a running mean and variance");
    const Tensor scale = gain * unary("rsqrt", stored_var + epsilon);
    return astype(x * scale + (shift - stored_mean * scale), input.dtype());
  }
  const BatchStatistics batch(x, epsilon);
  if (batch.count < 2) fail(op, ": training needs more than one value per channel, and the input is ", input);
  Tensor y = custom_gradient("batch_norm", (x - batch.average) * (gain * batch.scale) + shift, {x, gain, shift},
                             [epsilon](const Tensor& g, const Tensor&, const Tensors& arguments) {
                               return batch_norm_gradient(g, arguments, epsilon);
                             });
  const auto track = [&](const Tensor& running, const Tensor& statistic, double factor) {
    if (running)
      y = updating_state(y, running, 1 - momentum, reshape(statistic * (momentum * factor), running.shape()));
  };
  track(running_mean, batch.average, 1);
  track(running_var, batch.variance, batch.count / (batch.count - 1));
  if (batches) y = updating_state(y, batches, 1, full_like(batches, 1));
  return astype(y, input.dtype());
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias,
                  double epsilon) {
  const int64_t first = check_trailing("layer_norm", x, normalized_shape, weight, bias);
  Tensor y = reshape(standardize(flatten(x, first, -1), epsilon), x.shape());
  if (weight) y = y * weight;
  return astype(bias ? y + bias : y, x.dtype());
}

Tensor rms_norm(const Tensor& input, const Shape& normalized_shape, const Tensor& weight,
                std::optional<double> epsilon) {
  Tensors inputs{flatten(as_float32(input), check_trailing("rms_norm", input, normalized_shape, weight, {}), -1)};
  if (weight) inputs.push_back(reshape(as_float32(weight), {weight.count()}));
  const Tensor y = apply_op(kRmsNorm, inputs, {{"epsilon", epsilon.value_or(std::numeric_limits<float>::epsilon())}});
  return astype(reshape(y, input.shape()), input.dtype());
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double epsilon) {
  constexpr std::string_view op = "group_norm";
  check_has_channels(op, x);
  if (groups < 1 || x.size(1) % groups != 0) fail(op, ": ", groups, " groups do not divide the channels of ", x);
  const Tensor rows = reshape(x, {x.size(0), groups, element_count({x.shape().begin() + 1, x.shape().end()}) / groups});
  const Tensor y = reshape(standardize(rows, epsilon), x.shape());
  return astype(y * per_channel(op, "weight", weight, x, 1) + per_channel(op, "bias", bias, x, 0), x.dtype());
}

Tensor local_response_norm(const Tensor& input, int64_t size, double alpha, double beta, double k) {
  check_has_channels("local_response_norm", input);
  if (size < 1) fail("local_response_norm: the size must be positive, not ", size);
  const Tensor x = as_float32(input);
  const int64_t channels = x.size(1), before = std::min(size / 2, channels), after = std::min((size - 1) / 2, channels);
  const Tensor squares = assemble({x * x}, 1, {before}, before + channels + after);
  Tensor total = slice(squares, 1, 0, channels);
  for (int64_t start = 1; start <= before + after; ++start) total = total + slice(squares, 1, start, channels);
  return astype(x * binary("pow", total * (alpha / static_cast<double>(size)) + k, -beta), input.dtype());
}

OpList norm_ops() { return {&kRmsNorm}; }

}  // namespace gradloom
