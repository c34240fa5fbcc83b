// Optimizers. A step is ordinary graph nodes and writes, so it fuses with the gradients that feed it.
#pragma once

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

  Optimizer(Rule rule, const Settings& settings);

  const Settings& settings() const { return settings_; }
  void set_settings(const Settings& settings);
  // Overrides weight_decay for one parameter, before the first graph that updates it is built.
  void set_weight_decay(const Tensor& param, double weight_decay);

  // Adds one step to the graph's writes.
  void step(const std::vector<Gradient>& gradients, Graph& graph);

  // The moments of a parameter under PyTorch's names; empty before a graph has been built for it.
  NamedState state_of(const Tensor& param) const;
  int64_t steps_of(const Tensor& param) const;
  void set_steps_of(const Tensor& param, int64_t steps);
  void reset();

 private:
  // Does not keep its parameter alive, and gives up the moments when that is dropped.
  struct Slot final : Resource {
    std::weak_ptr<Node> param;
    std::optional<double> weight_decay;
    NamedState moments;
    Tensor steps;  // Shared by the parameters that were met together, so one small op advances them all.
    int64_t steps_index = 0;

    void release() override { moments.clear(); }
  };
  using Corrections = std::unordered_map<const Node*, std::pair<Tensor, Tensor>>;

  Slot& slot_of(const Tensor& param);
  const Slot* find_slot(const Tensor& param) const;
  void upload_settings() const;
  Tensor setting(int64_t index) const;
  // Undefined if the setting is zero, which it then has to stay.
  Tensor optional_setting(int64_t index);
  Tensor decay_of(const Slot& slot);
  std::vector<Gradient> clipped(std::vector<Gradient> gradients);
  Corrections count_step(const std::vector<Gradient>& gradients, Graph& graph);
  Tensor moment(Slot& slot, const std::string& name);
  Tensor sgd_update(Slot& slot, Tensor gradient, Graph& graph);
  Tensor adamw_update(Slot& slot, const Tensor& gradient, const Corrections& corrections, Graph& graph);

  Rule rule_;
  Settings settings_;
  Tensor settings_tensor_;
  Tensors each_setting_;  // Its elements, which all parameters and graphs share.
  uint32_t omitted_settings_ = 0;
  std::unordered_map<uint64_t, std::shared_ptr<Slot>> slots_;  // By the parameter's id.
};

// `backward`, which then also takes one step. If it accumulates, the step uses the accumulated gradients and clears
// them; if not, the gradients are never stored.
Graph optimize(const Graph& backward, Optimizer& optimizer);
// A graph that only takes one step from the parameters' accumulated gradients, and clears them.
Graph step_from_accumulators(const Tensors& params, Optimizer& optimizer);

}  // namespace gradloom
