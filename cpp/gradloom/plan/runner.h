// Runs a graph on its context's backend. The first run plans and allocates; later ones allocate nothing.
#pragma once

#include <unordered_map>

#include "gradloom/core/host_buffer.h"
#include "gradloom/plan/setup_state.h"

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
  // Its runs compute the graph's last outputs straight into these row-major inputs, which the graph may not read.
  // Unlike a write, that costs no copy and changes no fusion, and a run that raises leaves them with any values.
  static std::shared_ptr<Runner> with_homes(Graph graph, Tensors homes);
  explicit Runner(Graph graph);
  ~Runner();

  const Graph& graph() const { return graph_; }
  const Tensors& homes() const { return homes_; }
  const Plan& plan();
  // Whether a frozen graph's parameters or state have changed since, so that they no longer have the values it uses.
  bool differs_from_leaves() const;
  // The leaf to feed under this name. Throws if there is none, or more than one.
  const Tensor& leaf_named(const std::string& name);

  // Runs, and copies each output, row-major, to its destination if any are given. Throws if an input has no value.
  void run(std::span<void* const> destinations = {});
  // Runs, and keeps a copy of the outputs, as the arena goes to whichever graph runs next.
  void compute();
  // Row-major, as of the last compute().
  void read_output(size_t index, void* destination);
  // The median time of each step. Leaves that the graph writes are put back afterwards.
  std::vector<Timing> profile(int repeats = 5);

  // Frees the plan until the next run, if making it again takes under half the time of a run. A reference that plan()
  // gave is then void, so whoever shares this runner holds the context's lock while using one.
  void rest();
  void release() override;

 private:
  // Makes all ready for a run, during which the arena that it returns must be held.
  std::shared_ptr<Buffer> prepare();
  // Gives each home the buffer of its output, unless that holds more than the output or is another output too.
  void place_homes();
  void read(const Operand& output, const Buffer& arena, void* destination) const;

  Graph graph_;
  Tensors homes_;
  std::vector<size_t> copied_homes_;  // Those that place_homes() could not serve.
  std::unordered_multimap<std::string, Tensor> leaves_;
  std::once_flag leaves_found_;
  std::optional<Plan> plan_;
  std::vector<std::shared_ptr<Buffer>> leaf_memory_;  // While it is held, a leaf keeps its layout.
  std::unique_ptr<SharedMemory::Claim> arena_;
  std::byte* arena_address_ = nullptr;  // As the executable knows it.
  std::optional<SetupState> setup_;
  std::unique_ptr<Executable> executable_;
  Tensors inputs_;
  std::vector<Storage*> written_;
  std::vector<HostBuffer> results_;
  std::vector<void*> result_addresses_;
  bool has_results_ = false;
  uint64_t frozen_versions_ = 0;
  std::optional<bool> is_cheap_to_plan_;  // As the first run found.
};

}  // namespace gradloom
