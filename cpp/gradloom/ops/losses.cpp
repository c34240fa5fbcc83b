#include "gradloom/ops/losses.h"

#include <cmath>

#include "gradloom/ops/checks.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

constexpr std::string_view kCrossEntropy = "cross_entropy";

// A mean divides by `total_weight` if that is given.
Tensor reduced(std::string_view op, const Tensor& losses, const std::string& reduction, DType dtype,
               const Tensor& total_weight = {}) {
  if (reduction == "none") return astype(losses, dtype);
  if (reduction == "sum") return astype(sum(losses), dtype);
  if (reduction != "mean") fail(op, ": reduction '", reduction, "' is not one of 'mean', 'sum' and 'none'");
  const double shrink = headroom(losses.count());
  const Tensor divisor = total_weight ? total_weight : real_like(losses, static_cast<double>(losses.count()));
  return astype(sum(losses * shrink) / divisor * (1 / shrink), dtype);
}

// Broadcasting (n, 1) against (n,) is nearly always a mistake, and would train on nonsense in silence.
void check_target(std::string_view op, const Tensor& x, const Tensor& target) {
  check_same_context(op, x, target);
  check_float(op, x);
  if (broadcast_shapes(x.shape(), target.shape()) != x.shape()) fail(op, ": the target ", target, " does not fit ", x);
}

Tensors label_loss_gradient(const Tensor& y, const Tensor& g) {
  const Tensor &logits = y.input(0), labels = expand_dims(y.input(1), {1});
  const Tensor ignored = equal(labels, integer_like(labels, y.attrs().one("ignore")));
  // Floats compare faster, and they hold every class index up to 2^24.
  const DType index_type = logits.size(1) <= 1 << 24 ? DType::Float32 : DType::Int64;
  const Tensor chosen = equal(astype(iota(y.context(), logits.size(1)), index_type), astype(labels, index_type));
  return {where(ignored, 0, chain(expand_dims(g, {1}), softmax(logits) - as_float32(chosen))), {}};
}

Tensor losses_from_probabilities(const Tensor& rows, const Tensor& given, const Tensor& class_weight,
                                 double smoothing) {
  const Tensor probabilities = given * (1 - smoothing) + smoothing / static_cast<double>(rows.size(1));
  const Tensor logs = log_softmax(rows);
  const Tensor terms = probabilities * where(both(equal(logs, -INFINITY), equal(probabilities, 0)), 0, logs);
  return -sum(class_weight ? terms * class_weight : terms, Ints{1});
}

void label_loss_loop(const ReferenceCall& call) {
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    const int64_t label = call.in[1].get(at).integer;
    if (label == call.attrs.one("ignore")) return call.out[0].set(at, {});
    if (label < 0 || label >= call.in[0].size(1)) fail_label(label, call.in[0].size(1));
    Row row = row_at(call.in[0], {at[0], 0});
    log_softmax_row(row, call);
    call.out[0].set(at, {-row[label].real});
  });
}

Tensors decomposed_label_loss(const Tensors& inputs, const Attrs& attrs) {
  const Tensor &labels = inputs[1], ignored = equal(labels, integer_like(labels, attrs.one("ignore")));
  const Tensor picked =
      apply_op(kGather, {expand_dims(log_softmax(inputs[0]), {2}), expand_dims(where(ignored, 0, labels), {1, 2})},
               {{"wraps", false}, {"rechecks", false}});
  return {where(ignored, 0, -reshape(picked, labels.shape()))};
}

bool accepts_labels(const OpDef&, const Tensors& inputs, const Attrs&) {
  return inputs.size() == 2 && has_rank(inputs[0], DType::Float32, 2) &&
         has_type(inputs[1], DType::Int64, {inputs[0].size(0)});
}

}  // namespace

const OpDef kLabelLoss{.name = "label_loss",
                       .attributes = {{"ignore", AttrType::Integer}},
                       .infer = [](const OpDef&, const Tensors& inputs,
                                   const Attrs&) { return TensorType{DType::Float32, inputs[1].shape()}; },
                       .accepts = accepts_labels,
                       .gradient = label_loss_gradient,
                       .divisions = along_batch,
                       .reference = label_loss_loop,
                       .decompose = decomposed_label_loss,
                       .may_fail = true};

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& class_weight, int64_t ignore_index,
                     const std::string& reduction, double smoothing) {
  check_same_context(kCrossEntropy, logits, target);
  check_float(kCrossEntropy, logits);
  if (logits.rank() == 0) fail(kCrossEntropy, ": the logits need an axis of classes, and they are ", logits);
  if (!(smoothing >= 0 && smoothing <= 1))
    fail(kCrossEntropy, ": label_smoothing must be from 0 to 1, not ", smoothing);
  const int64_t axis = logits.rank() > 1, classes = logits.size(axis);
  check_companion(kCrossEntropy, "weight", class_weight, {classes}, logits);
  Shape samples = logits.shape();
  samples.erase(samples.begin() + axis);
  const auto as_rows = [&](const Tensor& x) {
    return reshape(moveaxis(as_float32(x), axis, -1), {element_count(samples), classes});
  };
  const Tensor rows = as_rows(logits);

  if (is_float(target.dtype()) && target.shape() == logits.shape()) {
    return reduced(kCrossEntropy,
                   reshape(losses_from_probabilities(rows, as_rows(target), class_weight, smoothing), samples),
                   reduction, logits.dtype());
  }
  if (target.shape() != samples) {
    fail(kCrossEntropy, ": for the logits ", logits, " the target must be class indices of shape ", show(samples),
         " or float probabilities of shape ", show(logits.shape()), ", and it is ", target);
  }
  if (!is_integer(target.dtype())) fail<TypeError>(kCrossEntropy, ": class indices must be integers, not ", target);
  const Tensor labels = reshape(astype(target, DType::Int64), {target.count()});
  const Tensor counts = binary("not_equal", labels, integer_like(labels, ignore_index));
  Tensor losses = apply_op(kLabelLoss, {rows, labels}, {{"ignore", ignore_index}}), weights = as_float32(counts);
  if (class_weight) {
    weights = where(counts, take(as_float32(class_weight), where(counts, labels, 0), 0), 0);
    losses = losses * weights;
  }
  if (smoothing > 0) {
    const Tensor logs = class_weight ? log_softmax(rows) * class_weight : log_softmax(rows);
    losses = losses * (1 - smoothing) - where(counts, mean(logs, Ints{1}), 0) * smoothing;
  }
  return reduced(kCrossEntropy, reshape(losses, samples), reduction, logits.dtype(), sum(weights));
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const Tensor& weight,
                                        const std::string& reduction, const Tensor& positive_weight) {
  constexpr std::string_view op = "binary_cross_entropy_with_logits";
  for (const Tensor* other : {&target, &weight, &positive_weight}) {
    if (*other) check_target(op, logits, *other);
  }
  // Two softplus terms: deriving one from the other would cancel for confident, right predictions.
  const Tensor x = as_float32(logits), positive = as_float32(target);
  // A term with a weight of zero is zero, even at an infinite logit.
  const Tensor losses = chain(positive_weight ? positive * positive_weight : positive, unary("softplus", -x)) +
                        chain(1 - positive, unary("softplus", x));
  return reduced(op, weight ? losses * weight : losses, reduction, logits.dtype());
}

Tensor mse_loss(const Tensor& x, const Tensor& target, const std::string& reduction) {
  check_target("mse_loss", x, target);
  const Tensor error = as_float32(x) - target;
  if (reduction != "mean") return reduced("mse_loss", binary("pow", error, 2), reduction, x.dtype());
  // One square may overflow where the mean does not.
  const auto count = static_cast<double>(x.count());
  const double shrink = headroom(to_integer(std::sqrt(count)));
  return astype(sum(binary("pow", error * shrink, 2)) / (count * shrink * shrink), x.dtype());
}

Tensor l1_loss(const Tensor& x, const Tensor& target, const std::string& reduction) {
  check_target("l1_loss", x, target);
  return reduced("l1_loss", unary("abs", as_float32(x) - target), reduction, x.dtype());
}

void fail_label(int64_t label, int64_t classes) {
  fail<IndexError>(kCrossEntropy, ": label ", label, " is out of range for ", classes, " classes");
}

OpList loss_ops() { return {&kLabelLoss}; }

}  // namespace gradloom
