#include "gradloom/autodiff/optimizer.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <utility>

#include "gradloom/core/leaves.h"
#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/ops/sources.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// As the caller wrote it.
std::string setting_label(const std::string& name) {
  return name == "beta1" ? "betas[0]" : name == "beta2" ? "betas[1]" : name;
}

Optimizer::Values values_of(const Optimizer::Settings& s) {
  return {{"lr", s.learning_rate},
          {"weight_decay", s.weight_decay},
          {"max_grad_norm", s.max_grad_norm},
          {"momentum", s.momentum},
          {"l1_decay", s.l1_decay},
          {"beta1", s.beta1},
          {"beta2", s.beta2},
          {"eps", s.epsilon}};
}

// A rule may give any meaning to a name that is not among these, so such a setting may be negative.
bool is_magnitude(const std::string& name) {
  constexpr std::string_view kNames[] = {"lr",
                                         "weight_decay",
                                         "max_grad_norm",
                                         "momentum",
                                         "l1_decay",
                                         "beta1",
                                         "beta2",
                                         "eps",
                                         "alpha",
                                         "lr_decay",
                                         "initial_accumulator_value"};
  return std::ranges::count(kNames, name) > 0;
}

void check_setting(const std::string& name, double value) {
  if (!std::isfinite(value) || (value < 0 && is_magnitude(name))) {
    fail("optimizer: ", setting_label(name), " must be finite", is_magnitude(name) ? " and not negative" : "",
         ", and it is ", value);
  }
  if (value >= 1 && (name == "beta1" || name == "beta2")) fail("optimizer: betas must be less than 1");
}

Tensor element(const Tensor& vector, int64_t index) { return reshape(slice(vector, 0, index, 1), {}); }

// `count` is element `index` of `counts`. Arithmetic on it, such as a bias correction, is done on all of `counts`
// instead. That is the same work for every parameter, so the plan has one small step and not one for each.
void share_work_on_counts(std::vector<Write>& writes, const Tensor& count, const Tensor& counts, int64_t index) {
  std::unordered_map<const Node*, Tensor> vectors{{count.node(), counts}}, replacements;
  const auto through = [](const auto& map, Tensors tensors) {
    for (Tensor& tensor : tensors) {
      if (const auto found = map.find(tensor.node()); found != map.end()) tensor = found->second;
    }
    return tensors;
  };
  const auto is_older = [&](const Tensor& node) { return node.node()->id <= count.node()->id; };
  Tensors values;
  for (const Write& write : writes) values.push_back(write.value);
  for (const Tensor& node : topological_order(values, is_older)) {
    const auto reads = [&](const auto& map) {
      return std::ranges::any_of(node.inputs(), [&](const Tensor& input) { return map.contains(input.node()); });
    };
    if (node.op().kind == OpKind::Elementwise && node.rank() == 0 && reads(vectors)) {
      const Tensor all = apply_op(node.op(), through(replacements, through(vectors, node.inputs())), node.attrs());
      vectors[node.node()] = all;
      replacements[node.node()] = element(all, index);
    } else if (reads(replacements)) {
      replacements[node.node()] = apply_op(node.op(), through(replacements, node.inputs()), node.attrs());
    }
  }
  values = through(replacements, values);
  for (size_t i = 0; i < writes.size(); ++i) writes[i].value = values[i];
}

}  // namespace

Optimizer::Optimizer(Rule rule, const Settings& settings)
    : Optimizer(rule == Rule::SGD ? sgd_update : adamw_update, values_of(settings)) {
  settings_ = settings;
}

Optimizer::Optimizer(Update update, const Values& values) : update_(std::move(update)) { add_group({}, values); }

void Optimizer::set_settings(const Settings& settings) {
  std::vector<Values> groups;
  for (const Group& group : groups_) groups.push_back(groups.empty() ? values_of(settings) : group.values);
  set_values(groups);
  settings_ = settings;
}

void Optimizer::add_group(const Tensors& params, const Values& values) {
  for (const auto& [name, value] : values) check_setting(name, value);
  for (const Tensor& param : params) {
    if (slot_of(param).group != 0) fail("optimizer: ", param, " is already in another group");
    if (updates(param)) fail("optimizer: put ", param, " in its group before building a graph that updates it");
  }
  for (const Tensor& param : params) slot_of(param).group = groups_.size();
  groups_.emplace_back().values = values;
}

void Optimizer::set_values(const std::vector<Values>& groups) {
  if (groups.size() != groups_.size()) fail("optimizer: it has ", groups_.size(), " groups, not ", groups.size());
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const auto& [name, value] : groups[i]) {
      check_setting(name, value);
      if (groups_[i].fixed.contains(name) && value != value_of(i, name)) {
        fail("optimizer: ", setting_label(name), " was ", value_of(i, name), " when a graph was built, so that graph ",
             value_of(i, name) == 0 ? "leaves it out" : "is made for that value", "; make a new optimizer");
      }
    }
  }
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const auto& [key, leaf] : groups_[i].leaves) {
      const auto given = groups[i].find(key.first);
      if (given != groups[i].end() && given->second != value_of(i, key.first)) upload(leaf, given->second, key.second);
    }
    for (const auto& [name, value] : groups[i]) groups_[i].values[name] = value;
  }
}

double Optimizer::value_of(size_t group, const std::string& name) const {
  const auto found = groups_[group].values.find(name);
  if (found == groups_[group].values.end()) fail("optimizer: it has no setting called '", name, "'");
  return found->second;
}

void Optimizer::upload(const Tensor& leaf, double value, Form form) {
  const auto rounded = static_cast<float>(form == Form::Value        ? value
                                          : form == Form::Complement ? 1 - value
                                                                     : std::log(value));
  leaf.storage().write(&rounded);
}

Tensor Optimizer::leaf_of(size_t group, const std::string& name, Form form) {
  const double value = value_of(group, name);
  auto& leaves = groups_[group].leaves;
  if (const auto found = leaves.find({name, form}); found != leaves.end()) return found->second;
  const Tensor leaf = make_leaf(context_, kState, {});
  const char* suffix = form == Form::Value ? "" : form == Form::Complement ? ".complement" : ".log";
  leaf.set_name(text("optimizer.", group ? text("groups.", group, ".") : "", name, suffix));
  upload(leaf, value, form);
  return leaves[{name, form}] = leaf;
}

bool Optimizer::uses(size_t group, const std::string& name) {
  // A group is made to have a decay of its own, so that can always change.
  if (value_of(group, name) != 0 || (group > 0 && name == "weight_decay")) return true;
  groups_[group].fixed.insert(name);
  return false;
}

Optimizer::Slot& Optimizer::slot_of(const Tensor& param) {
  if (!param.made_by(kParam)) fail("optimizer: ", param, " is not a parameter");
  if (!context_) context_ = param.context();
  if (param.context() != context_) fail("optimizer: it already serves another context than that of ", param);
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

std::vector<Gradient> Optimizer::clipped(std::vector<Gradient> gradients) {
  if (!uses(0, "max_grad_norm")) return gradients;
  const Tensor limit = leaf_of(0, "max_grad_norm", Form::Value);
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

// For each tensor of step counts, what it holds after this step.
std::unordered_map<const Node*, Tensor> Optimizer::count_step(const std::vector<Gradient>& gradients, Graph& graph) {
  std::vector<Slot*> newcomers;
  for (const Gradient& gradient : gradients) {
    if (Slot& slot = slot_of(gradient.param); !slot.steps) newcomers.push_back(&slot);
  }
  const Tensor new_steps = make_leaf(graph.context, kState, {std::ssize(newcomers)}, DType::Int64);
  for (size_t i = 0; i < newcomers.size(); ++i) {
    newcomers[i]->steps = new_steps;
    newcomers[i]->steps_index = i;
  }
  std::unordered_map<const Node*, Tensor> counted;
  for (const Gradient& gradient : gradients) {
    const Tensor& steps = slot_of(gradient.param).steps;
    graph.step_counts.emplace_back(steps, slot_of(gradient.param).steps_index);
    if (counted.contains(steps.node())) continue;
    Ints takes_part(steps.count());
    for (const Gradient& other : gradients) {
      if (const Slot& slot = slot_of(other.param); slot.steps.is(steps)) takes_part[slot.steps_index] = 1;
    }
    counted[steps.node()] = steps + make_constant(graph.context, steps.shape(), DType::Int64, takes_part.data());
  }
  return counted;
}

void Optimizer::step(const std::vector<Gradient>& gradients, Graph& graph) {
  std::erase_if(slots_, [](const auto& entry) { return entry.second->param.expired(); });
  const auto counted = count_step(gradients, graph);
  std::unordered_set<const Node*> advanced;
  for (const auto& [param, gradient] : clipped(gradients)) {
    const Tensor steps = slot_of(param).steps;
    Step step(*this, param, as_float32(counted.at(steps.node())));
    const std::vector<Write> writes = step.writes(update_(as_float32(param), gradient, step));
    if (step.count_ && advanced.insert(steps.node()).second) graph.writes.push_back({steps, counted.at(steps.node())});
    graph.writes.insert(graph.writes.end(), writes.begin(), writes.end());
    for (const Write& write : step.stored_) graph.optimizer_state.push_back(write.target);
    if (graph.accumulates) graph.writes.push_back({accumulator_of(param), full_like(gradient, 0)});
  }
}

Optimizer::Step::Step(Optimizer& optimizer, const Tensor& param, Tensor counts)
    : optimizer_(optimizer), slot_(optimizer.slot_of(param)), param_(param), counts_(std::move(counts)) {}

Tensor Optimizer::Step::setting(const std::string& name) {
  if (name == "weight_decay" && slot_.weight_decay) return real_like(counts_, *slot_.weight_decay);
  return optimizer_.leaf_of(slot_.group, name, Form::Value);
}

Tensor Optimizer::Step::complement(const std::string& name) {
  if (name == "weight_decay" && slot_.weight_decay) return real_like(counts_, 1 - *slot_.weight_decay);
  return optimizer_.leaf_of(slot_.group, name, Form::Complement);
}

Tensor Optimizer::Step::bias_correction(const std::string& name) {
  return -unary("expm1", count() * optimizer_.leaf_of(slot_.group, name, Form::Logarithm));
}

bool Optimizer::Step::uses(const std::string& name) {
  return name == "weight_decay" && slot_.weight_decay ? *slot_.weight_decay != 0 : optimizer_.uses(slot_.group, name);
}

double Optimizer::Step::fixed(const std::string& name) {
  if (name == "weight_decay" && slot_.weight_decay) return *slot_.weight_decay;
  const double value = optimizer_.value_of(slot_.group, name);
  optimizer_.groups_[slot_.group].fixed.insert(name);
  return value;
}

Tensor Optimizer::Step::count() {
  if (!count_) count_ = element(counts_, slot_.steps_index);
  return count_;
}

Tensor Optimizer::Step::state(const std::string& name, const std::optional<Shape>& shape) {
  for (const auto& [existing, tensor] : slot_.moments) {
    if (existing != name) continue;
    if (shape && *shape != tensor.shape())
      fail("optimizer: the state '", name, "' of ", param_, " has the shape ", show(tensor.shape()), ", not ",
           show(*shape));
    return tensor;
  }
  if (name.empty() || name == "step") fail("optimizer: state cannot be called '", name, "'");
  const bool is_like_param = !shape || *shape == param_.shape();
  const Tensor tensor = is_like_param ? state_like(param_) : make_leaf(param_.context(), kState, *shape);
  if (!param_.name().empty()) tensor.set_name(param_.name() + "." + name);
  return slot_.moments.emplace_back(name, tensor).second;
}

void Optimizer::Step::store(const std::string& name, const Tensor& value) {
  check_same_context("optimizer", param_, value);
  const Tensor target = state(name, value.shape());
  std::erase_if(stored_, [&](const Write& write) { return write.target.is(target); });
  stored_.push_back({target, as_float32(value)});
}

std::vector<Write> Optimizer::Step::writes(const Tensor& updated) const {
  check_same_context("optimizer", param_, updated);
  if (updated.shape() != param_.shape()) fail("optimizer: its rule gives ", updated, " as the next value of ", param_);
  std::vector<Write> writes = stored_;
  writes.push_back({param_, astype(updated, param_.dtype())});
  if (count_) share_work_on_counts(writes, count_, counts_, slot_.steps_index);
  return writes;
}

Optimizer::NamedState Optimizer::state_of(const Tensor& param) const {
  const Slot* slot = find_slot(param);
  return slot ? slot->moments : NamedState();
}

bool Optimizer::updates(const Tensor& param) const {
  const Slot* slot = find_slot(param);
  return slot && slot->steps;
}

int64_t Optimizer::steps_of(const Tensor& param) const {
  int64_t steps = 0;
  if (const Slot* slot = find_slot(param); updates(param)) slot->steps.storage().read(&steps, slot->steps_index, 1);
  return steps;
}

void Optimizer::set_steps_of(const Tensor& param, int64_t steps) {
  const Slot* slot = find_slot(param);
  if (!updates(param)) fail("optimizer: no graph has been built that updates ", param);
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
