#include "gradloom/autodiff/optimizer.h"
#include "gradloom/ops/elementwise.h"

namespace gradloom {

Tensor sgd_update(const Tensor& weight, const Tensor& gradient, Optimizer::Step& step) {
  Tensor direction = gradient;
  if (step.uses("weight_decay")) direction = weight * step.setting("weight_decay") + direction;
  if (step.uses("l1_decay")) direction = unary("sign", weight) * step.setting("l1_decay") + direction;
  if (step.uses("momentum")) {
    direction = step.state("momentum_buffer") * step.setting("momentum") + direction;
    step.store("momentum_buffer", direction);
  }
  return weight - direction * step.setting("lr");
}

Tensor adamw_update(const Tensor& weight, const Tensor& gradient, Optimizer::Step& step) {
  // The gradient is scaled by this before it is squared, or the square could overflow where its share of the second
  // moment does not. A power of two changes no rounding.
  constexpr double kScale = 0x1p-5;
  const Tensor small = gradient * kScale, square_share = step.complement("beta2") * (1 / (kScale * kScale));
  const Tensor first = step.state("exp_avg") * step.setting("beta1") + gradient * step.complement("beta1");
  const Tensor second = step.state("exp_avg_sq") * step.setting("beta2") + small * small * square_share;
  step.store("exp_avg", first);
  step.store("exp_avg_sq", second);
  const Tensor rate = step.setting("lr"), step_size = -rate / step.bias_correction("beta1");
  const Tensor spread = unary("sqrt", second) * unary("rsqrt", step.bias_correction("beta2")) + step.setting("eps");
  return first / spread * step_size +
         (step.uses("weight_decay") ? weight * (1 - rate * step.setting("weight_decay")) : weight);
}

}  // namespace gradloom
