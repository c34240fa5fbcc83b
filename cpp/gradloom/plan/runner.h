// Runs a graph on its context's backend. The first run plans and allocates; later ones allocate nothing.
#pragma once

#include <unordered_map>

#include "gradloom/plan/plan.h"

namespace gradloom {

class Runner final : public Resource {
 public:
  struct Timing {
    std::string label;
    Shape shape;
    double seconds;
  };

  // A frozen graph is compiled at once, and so keeps the values that its parameters have now.
  static std::shared_ptr<Runner> create(Graph graph);
  explicit Runner(Graph graph);
  ~Runner();

  const Graph& graph() const { return graph_; }
  const Plan& plan();
  // The leaf to feed under this name. Throws if there is none, or more than one.
  const Tensor& leaf_named(const std::string& name);

  // Throws if an input has never been set.
  void compute();
  // Row-major, as of the last run.
  void read_output(size_t index, void* destination);
  // The median time of each step. Leaves that the graph writes are put back afterwards.
  std::vector<Timing> profile(int repeats = 5);

  void release() override;

 private:
  struct Dependency {
    Storage* storage;
    uint64_t version;
  };

  void load();
  void refresh_setup();

  Graph graph_;
  std::unordered_multimap<std::string, Tensor> leaves_;
  std::once_flag leaves_found_;
  std::optional<Plan> plan_;
  std::vector<std::shared_ptr<Buffer>> leaf_memory_;  // While it is held, a leaf keeps its layout.
  std::shared_ptr<Buffer> arena_, persistent_;
  std::unique_ptr<Executable> executable_;
  Tensors inputs_;
  std::vector<Storage*> written_;
  std::vector<Dependency> setup_dependencies_;
  bool is_set_up_ = false, has_run_ = false;
};

// Copies out any tensor's value, computing it if it is not a leaf. Nothing else changes.
void read_tensor(const Tensor& tensor, void* destination);

}  // namespace gradloom
