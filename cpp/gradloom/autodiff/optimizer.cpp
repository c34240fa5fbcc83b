#include "gradloom/autodiff/optimizer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "gradloom/core/leaves.h"
#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// Places in the settings tensor. The derived values are worked out in double precision: 1 - 0.999f is off by 1e-5.
enum Setting : int64_t {
  kRate,
  kWeightDecay,
  kMaxNorm,
  kMomentum,
  kL1Decay,
  kBeta1,
  kBeta2,
  kEpsilon,
  kBeta1Complement,
  kSquareWeight,
  kLogBeta1,
  kLogBeta2,
  kSettingCount
};

// AdamW scales a gradient by this before squaring it, or the square could overflow where its share of the second moment
// does not. A power of two changes no rounding.
constexpr double kSquaredScale = 0x1p-5;

constexpr std::string_view kSettingNames[] = {"lr",       "weight_decay", "max_grad_norm", "momentum",
                                              "l1_decay", "betas[0]",     "betas[1]",      "eps"};

std::array<double, kSettingCount> values_of(const Optimizer::Settings& s) {
  return {s.learning_rate,   s.weight_decay,
          s.max_grad_norm,   s.momentum,
          s.l1_decay,        s.beta1,
          s.beta2,           s.epsilon,
          1 - s.beta1,       (1 - s.beta2) / (kSquaredScale * kSquaredScale),
          std::log(s.beta1), std::log(s.beta2)};
}

void check_setting(std::string_view name, double value) {
  if (!(value >= 0) || std::isinf(value))
    fail("optimizer: ", name, " must be finite and not negative, and it is ", value);
}

Tensor element(const Tensor& vector, int64_t index) { return reshape(slice(vector, 0, index, 1), {}); }

void write_state(Graph& graph, const Tensor& state, const Tensor& value) {
  graph.writes.push_back({state, value});
  graph.optimizer_state.push_back(state);
}

}  // namespace

Optimizer::Optimizer(Rule rule, const Settings& settings) : rule_(rule) { set_settings(settings); }

void Optimizer::set_settings(const Settings& settings) {
  const auto values = values_of(settings);
  for (int64_t i = 0; i < std::ssize(kSettingNames); ++i) {
    check_setting(kSettingNames[i], values[i]);
    if (omitted_settings_ >> i & 1 && values[i] != 0) {
      fail("optimizer: ", kSettingNames[i],
           " was 0 when a graph was built, so that graph leaves it out; make a new optimizer");
    }
  }
  if (settings.beta1 >= 1 || settings.beta2 >= 1) fail("optimizer: betas must be less than 1");
  settings_ = settings;
  if (settings_tensor_) upload_settings();
}

void Optimizer::upload_settings() const {
  std::array<float, kSettingCount> values;
  std::ranges::transform(values_of(settings_), values.begin(), [](double value) { return static_cast<float>(value); });
  settings_tensor_.storage().write(values.data());
}

Optimizer::Slot& Optimizer::slot_of(const Tensor& param) {
  if (!param.made_by(kParam)) fail("optimizer: ", param, " is not a parameter");
  if (!settings_tensor_) {
    settings_tensor_ = make_leaf(param.context(), kState, {kSettingCount}).set_name("optimizer.settings");
    for (int64_t i = 0; i < kSettingCount; ++i) each_setting_.push_back(element(settings_tensor_, i));
    upload_settings();
  }
  if (param.context() != settings_tensor_.context())
    fail("optimizer: it already serves another context than that of ", param);
  if (const auto found = slots_.find(param.node()->id); found != slots_.end()) return *found->second;
  const auto slot = std::make_shared<Slot>();
  slot->param = param.weak();
  const auto held = param.context()->lock();
  std::erase_if(param.node()->dependents, [](const auto& dependent) { return dependent.expired(); });
  param.node()->dependents.push_back(slot);
  return *(slots_[param.node()->id] = slot);
}

const Optimizer::Slot* Optimizer::find_slot(const Tensor& param) const {
  const auto found = slots_.find(param.node()->id);
  return found == slots_.end() ? nullptr : found->second.get();
}

void Optimizer::set_weight_decay(const Tensor& param, double weight_decay) {
  check_setting("weight_decay", weight_decay);
  Slot& slot = slot_of(param);
  if (slot.steps) fail("optimizer: set the weight decay of ", param, " before building a graph that updates it");
  slot.weight_decay = weight_decay;
}

Tensor Optimizer::setting(int64_t index) const { return each_setting_[index]; }

Tensor Optimizer::optional_setting(int64_t index) {
  if (values_of(settings_)[index] != 0) return setting(index);
  omitted_settings_ |= 1u << index;
  return {};
}

Tensor Optimizer::decay_of(const Slot& slot) {
  if (!slot.weight_decay) return optional_setting(kWeightDecay);
  return *slot.weight_decay == 0 ? Tensor() : real_like(settings_tensor_, *slot.weight_decay);
}

std::vector<Gradient> Optimizer::clipped(std::vector<Gradient> gradients) {
  const Tensor limit = optional_setting(kMaxNorm);
  if (!limit) return gradients;
  // If the squares overflow, the norm comes from a second sum over scaled elements. The floor is then too small to
  // count, and keeps that sum clear of subnormal numbers, which are slow.
  constexpr double kScale = 0x1p-80, kFloor = 0x1p20;
  Tensors squares, scaled_squares;
  for (const auto& [param, value] : gradients) {
    // Both sums start from one tensor, so that they fuse into one pass.
    const Tensor size = unary("abs", value), scaled = binary("maximum", size, kFloor) * kScale;
    squares.push_back(sum(size * size));
    scaled_squares.push_back(sum(scaled * scaled));
  }
  const auto norm = [](const Tensors& parts) { return unary("sqrt", sum(stack(parts, 0))); };
  const Tensor plain = norm(squares), shrunk = limit / norm(scaled_squares), is_off = equal(limit, 0);
  const Tensor is_scaled = both(both(equal(plain, INFINITY), less(shrunk, 1 / kScale)), less(0, limit));
  const Tensor scale = where(is_scaled, kScale, 1), is_whole = binary("logical_or", is_off, equal(plain, INFINITY));
  const Tensor factor = where(is_scaled, shrunk, where(is_whole, 1, binary("minimum", limit / (plain + 1e-6), 1)));
  for (Gradient& gradient : gradients) gradient.value = gradient.value * scale * factor;
  return gradients;
}

// Advances the step counts. For each tensor of counts, gives AdamW's step size and its second moment's correction.
Optimizer::Corrections Optimizer::count_step(const std::vector<Gradient>& gradients, Graph& graph) {
  std::vector<Slot*> newcomers;
  for (const Gradient& gradient : gradients) {
    if (Slot& slot = slot_of(gradient.param); !slot.steps) newcomers.push_back(&slot);
  }
  const Tensor new_steps = make_leaf(graph.context, kState, {std::ssize(newcomers)}, DType::Int64);
  for (size_t i = 0; i < newcomers.size(); ++i) {
    newcomers[i]->steps = new_steps;
    newcomers[i]->steps_index = i;
  }
  Corrections corrections;
  for (const Gradient& gradient : gradients) {
    const Tensor& steps = slot_of(gradient.param).steps;
    graph.step_counts.emplace_back(steps, slot_of(gradient.param).steps_index);
    if (corrections.contains(steps.node())) continue;
    Ints takes_part(steps.count());
    for (const Gradient& other : gradients) {
      if (const Slot& slot = slot_of(other.param); slot.steps.is(steps)) takes_part[slot.steps_index] = 1;
    }
    const Tensor counted = steps + make_constant(graph.context, steps.shape(), DType::Int64, takes_part.data());
    if (rule_ == Rule::AdamW) graph.writes.push_back({steps, counted});
    const auto correction = [&](int64_t log_beta) { return -unary("expm1", as_float32(counted) * setting(log_beta)); };
    corrections[steps.node()] = {-setting(kRate) / correction(kLogBeta1), unary("rsqrt", correction(kLogBeta2))};
  }
  return corrections;
}

Tensor Optimizer::moment(Slot& slot, const std::string& name) {
  for (const auto& [existing, tensor] : slot.moments) {
    if (existing == name) return tensor;
  }
  const Tensor param(slot.param.lock()), tensor = state_like(param);
  if (!param.name().empty()) tensor.set_name(param.name() + "." + name);
  return slot.moments.emplace_back(name, tensor).second;
}

Tensor Optimizer::sgd_update(Slot& slot, Tensor gradient, Graph& graph) {
  const Tensor weight = as_float32(Tensor(slot.param.lock()));
  if (const Tensor decay = decay_of(slot)) gradient = weight * decay + gradient;
  if (const Tensor decay = optional_setting(kL1Decay)) gradient = unary("sign", weight) * decay + gradient;
  if (const Tensor momentum = optional_setting(kMomentum)) {
    const Tensor velocity = moment(slot, "momentum_buffer");
    gradient = velocity * momentum + gradient;
    write_state(graph, velocity, gradient);
  }
  return weight - gradient * setting(kRate);
}

Tensor Optimizer::adamw_update(Slot& slot, const Tensor& gradient, const Corrections& corrections, Graph& graph) {
  const Tensor first = moment(slot, "exp_avg"), second = moment(slot, "exp_avg_sq");
  const Tensor new_first = first * setting(kBeta1) + gradient * setting(kBeta1Complement);
  const Tensor small = gradient * kSquaredScale;
  const Tensor new_second = second * setting(kBeta2) + small * small * setting(kSquareWeight);
  write_state(graph, first, new_first);
  write_state(graph, second, new_second);
  const auto& [step_sizes, second_corrections] = corrections.at(slot.steps.node());
  const Tensor spread = unary("sqrt", new_second) * element(second_corrections, slot.steps_index) + setting(kEpsilon);
  Tensor weight = as_float32(Tensor(slot.param.lock()));
  if (const Tensor decay = decay_of(slot)) weight = weight * (1 - setting(kRate) * decay);
  return new_first / spread * element(step_sizes, slot.steps_index) + weight;
}

void Optimizer::step(const std::vector<Gradient>& gradients, Graph& graph) {
  std::erase_if(slots_, [](const auto& entry) { return entry.second->param.expired(); });
  const Corrections corrections = count_step(gradients, graph);
  for (const auto& [param, gradient] : clipped(gradients)) {
    Slot& slot = slot_of(param);
    const Tensor updated =
        rule_ == Rule::SGD ? sgd_update(slot, gradient, graph) : adamw_update(slot, gradient, corrections, graph);
    graph.writes.push_back({param, astype(updated, param.dtype())});
    if (graph.accumulates) graph.writes.push_back({accumulator_of(param), full_like(gradient, 0)});
  }
}

Optimizer::NamedState Optimizer::state_of(const Tensor& param) const {
  const Slot* slot = find_slot(param);
  return slot ? slot->moments : NamedState();
}

int64_t Optimizer::steps_of(const Tensor& param) const {
  int64_t steps = 0;
  if (const Slot* slot = find_slot(param); slot && slot->steps)
    slot->steps.storage().read(&steps, slot->steps_index, 1);
  return steps;
}

void Optimizer::set_steps_of(const Tensor& param, int64_t steps) {
  const Slot* slot = find_slot(param);
  if (!slot || !slot->steps) fail("optimizer: no graph has been built that updates ", param);
  slot->steps.storage().write(&steps, slot->steps_index, 1);
}

void Optimizer::reset() {
  for (const auto& [id, slot] : slots_) {
    const auto param = slot->param.lock();
    if (!param) continue;
    if (slot->steps) slot->steps.storage().clear();
    for (const auto& [name, tensor] : slot->moments) tensor.storage().clear();
  }
}

Graph optimize(const Graph& backward, Optimizer& optimizer) {
  if (backward.gradients.empty()) fail("optimize: needs a backward graph; call backward(loss) first");
  Graph graph = backward;
  std::vector<Gradient> gradients = std::exchange(graph.gradients, {});
  for (Gradient& gradient : gradients) {
    if (graph.accumulates) gradient.value = gradient.value + accumulator_of(gradient.param);
  }
  optimizer.step(gradients, graph);
  return graph;
}

Graph step_from_accumulators(const Tensors& params, Optimizer& optimizer) {
  if (params.empty()) fail("optimizer: there are no parameters to update");
  Graph graph(params[0].context(), {});
  graph.accumulates = true;
  graph.params = params;
  std::vector<Gradient> gradients;
  for (const Tensor& param : params) gradients.push_back({param, accumulator_of(param)});
  optimizer.step(gradients, graph);
  return graph;
}

}  // namespace gradloom
