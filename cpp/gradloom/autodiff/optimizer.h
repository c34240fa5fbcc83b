// Optimizers. A step is ordinary graph nodes and writes, so it fuses with the gradients that feed it.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>

#include "gradloom/core/graph.h"

namespace gradloom {

// Holds the state of every live parameter that it has met, so graphs for different batch sizes train one model. It
// serves one context.
class Optimizer {
 public:
  // Every setting can change between runs. A term whose setting is zero when a graph is built is left out of that
  // graph, so such a setting cannot later leave zero.
  struct Settings {
    double learning_rate = 1e-3;
    double weight_decay = 0;
    double max_grad_norm = 0;  // Scales the gradients down until their joint 2-norm is at most this.
    double momentum = 0;       // SGD.
    double l1_decay = 0;       // SGD.
    double beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8;  // AdamW.
  };
  enum class Rule { SGD, AdamW };
  using NamedState = std::vector<std::pair<std::string, Tensor>>;
  // Settings by name. They include "max_grad_norm".
  using Values = std::map<std::string, double>;
  class Step;
  // Gives one parameter's next value, from its present one and its gradient. Both are float32.
  using Update = std::function<Tensor(const Tensor& weight, const Tensor& gradient, Step& step)>;

  Optimizer(Rule rule, const Settings& settings);
  Optimizer(Update update, const Values& values);

  // Of an optimizer that was made from a Rule.
  const Settings& settings() const { return settings_; }
  void set_settings(const Settings& settings);
  // Overrides weight_decay for one parameter, before the first graph that updates it is built.
  void set_weight_decay(const Tensor& param, double weight_decay);

  // Gives these parameters settings of their own, before the first graph that updates them is built. Group 0 holds all
  // that are in no other.
  void add_group(const Tensors& params, const Values& values);
  // One entry for each group. Nothing changes unless all are accepted.
  void set_values(const std::vector<Values>& groups);

  // Adds one step to the graph's writes.
  void step(const std::vector<Gradient>& gradients, Graph& graph);

  // The moments of a parameter under PyTorch's names; empty before a graph has been built for it.
  NamedState state_of(const Tensor& param) const;
  // Whether a graph has been built for it.
  bool updates(const Tensor& param) const;
  int64_t steps_of(const Tensor& param) const;
  void set_steps_of(const Tensor& param, int64_t steps);
  void reset();

 private:
  // Does not keep its parameter alive, and gives up the moments when that is dropped.
  struct Slot final : Resource {
    std::weak_ptr<Node> param;
    size_t group = 0;
    std::optional<double> weight_decay;
    NamedState moments;
    Tensor steps;  // Shared by the parameters that were met together, so one small op advances them all.
    int64_t steps_index = 0;

    void release() override { moments.clear(); }
  };
  // What a graph reads of a setting. It is worked out in double precision: 1 - 0.999f is off by 1e-5.
  enum class Form { Value, Complement, Logarithm };
  struct Group {
    Values values;
    std::set<std::string> fixed;  // Those that have shaped a graph.
    std::map<std::pair<std::string, Form>, Tensor> leaves;
  };

  Slot& slot_of(const Tensor& param);
  const Slot* find_slot(const Tensor& param) const;
  double value_of(size_t group, const std::string& name) const;
  Tensor leaf_of(size_t group, const std::string& name, Form form);
  static void upload(const Tensor& leaf, double value, Form form);
  bool uses(size_t group, const std::string& name);
  std::vector<Gradient> clipped(std::vector<Gradient> gradients);
  std::unordered_map<const Node*, Tensor> count_step(const std::vector<Gradient>& gradients, Graph& graph);

  Update update_;
  Settings settings_;
  ContextPtr context_;
  std::deque<Group> groups_;
  std::unordered_map<uint64_t, std::shared_ptr<Slot>> slots_;  // By the parameter's id.
};

// What an Update reads and writes for one parameter. The settings are those of its group, as float32 scalars.
class Optimizer::Step {
 public:
  const Tensor& param() const { return param_; }
  Tensor setting(const std::string& name);
  // 1 - setting.
  Tensor complement(const std::string& name);
  // 1 - setting ** count.
  Tensor bias_correction(const std::string& name);
  // False if the setting is zero, which it then has to stay.
  bool uses(const std::string& name);
  // A setting that shapes the graph, and so has to stay as it is.
  double fixed(const std::string& name);
  // The parameter's steps, this one included. They are counted only by graphs that read this.
  Tensor count();

  // float32 that starts as zeros, with the parameter's shape unless another is given.
  Tensor state(const std::string& name, const std::optional<Shape>& shape = {});
  // Makes `value` the state for the next step.
  void store(const std::string& name, const Tensor& value);

 private:
  friend Optimizer;
  Step(Optimizer& optimizer, const Tensor& param, Tensor counts);
  std::vector<Write> writes(const Tensor& updated) const;

  Optimizer& optimizer_;
  Slot& slot_;
  Tensor param_, counts_, count_;
  std::vector<Write> stored_;
};

// The Updates behind the two Rules.
Tensor sgd_update(const Tensor& weight, const Tensor& gradient, Optimizer::Step& step);
Tensor adamw_update(const Tensor& weight, const Tensor& gradient, Optimizer::Step& step);

// `backward`, which then also takes one step. If it accumulates, the step uses the accumulated gradients and clears
// them; if not, the gradients are never stored.
Graph optimize(const Graph& backward, Optimizer& optimizer);
// A graph that only takes one step from the parameters' accumulated gradients, and clears them.
Graph step_from_accumulators(const Tensors& params, Optimizer& optimizer);

}  // namespace gradloom
