#include "gradloom/plan/runner.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/core/system.h"
#include "gradloom/plan/loops.h"

namespace gradloom {
namespace {

std::set<int> leaves_among(const Plan& plan, const Steps& steps, Indices (Step::*used)() const) {
  std::set<int> leaves;
  for (const Step& step : steps) {
    for (int buffer : (step.*used)()) {
      if (plan.buffers[buffer].place == Place::Leaf) leaves.insert(buffer);
    }
  }
  return leaves;
}

// Without the random state, which a frozen graph still advances.
uint64_t versions_of_weights(const Graph& graph) {
  uint64_t versions = 0;
  for (const Tensor& node : topological_order(graph.roots(), [](const Tensor& end) { return end.op().is_random; })) {
    if (node.made_by(kParam) || node.made_by(kState)) versions += node.storage().version();
  }
  return versions;
}

}  // namespace

Runner::Runner(Graph graph) : graph_(std::move(graph)) {}

Runner::~Runner() { graph_.context->untrack(this); }

std::shared_ptr<Runner> Runner::create(Graph graph) {
  auto runner = std::make_shared<Runner>(std::move(graph));
  runner->graph_.context->track(runner);
  if (runner->graph_.frozen) {
    const auto held = runner->graph_.context->lock();
    runner->prepare();
    runner->frozen_versions_ = versions_of_weights(runner->graph_);
  }
  return runner;
}

std::shared_ptr<Runner> Runner::with_homes(Graph graph, Tensors homes) {
  if (homes.size() > graph.outputs.size() || graph.frozen)
    fail("each home needs an output of a graph that is not frozen");
  NodeSet taken;
  for (const Tensor& node : topological_order(graph.roots())) taken.insert(node.node());
  for (size_t i = 0; i < homes.size(); ++i) {
    const Tensor &home = homes[i], &output = graph.outputs[graph.outputs.size() - homes.size() + i];
    const bool fits = home.made_by(kInput) && home.context() == graph.context && home.type() == output.type();
    if (!fits || !home.storage().layout().is_row_major() || !taken.insert(home.node()))
      fail(home, " cannot be the home of ", output);
  }
  auto runner = create(std::move(graph));
  runner->homes_ = std::move(homes);
  return runner;
}

const Plan& Runner::plan() {
  const auto held = graph_.context->lock();
  if (plan_) return *plan_;
  Plan plan = make_plan(graph_, graph_.context->backend().target());
  // Planning a large model leaves tens of megabytes behind.
  if (graph_.memory_budget) os::trim_heap();
  leaf_memory_.clear();
  inputs_.clear();
  written_.clear();
  for (const BufferInfo& buffer : plan.buffers) {
    const auto memory = buffer.leaf ? leaf_memory_.emplace_back(buffer.leaf.storage().buffer()) : nullptr;
    plan.addresses.push_back(memory ? memory->data() : nullptr);
  }
  for (int buffer : leaves_among(plan, plan.steps, &Step::writes))
    written_.push_back(&plan.buffers[buffer].leaf.storage());
  for (const Steps* steps : {&plan.setup, &plan.steps}) {
    for (int buffer : leaves_among(plan, *steps, &Step::reads)) {
      const BufferInfo& info = plan.buffers[buffer];
      if (info.leaf.made_by(kInput) && info.bytes > 0) inputs_.push_back(info.leaf);
    }
  }
  for (const Tensor& home : homes_) {
    leaf_memory_.push_back(home.storage().buffer());
    written_.push_back(&home.storage());
  }
  return plan_.emplace(std::move(plan));
}

void Runner::place_homes() {
  std::vector<int> uses(plan_->buffers.size());
  for (const Operand& output : plan_->outputs) ++uses[output.buffer];
  copied_homes_.clear();
  for (size_t i = 0; i < homes_.size(); ++i) {
    const Operand& output = plan_->outputs[plan_->outputs.size() - homes_.size() + i];
    if (uses[output.buffer] == 1 && plan_->buffers[output.buffer].bytes == byte_size(output.dtype, homes_[i].count()))
      plan_->addresses[output.buffer] = homes_[i].storage().buffer()->data();
    else
      copied_homes_.push_back(i);
  }
}

void Runner::read(const Operand& output, const Buffer& arena, void* destination) const {
  const int64_t bytes = byte_size(output.dtype, output.layout.count());
  if (bytes > 0) arena.read(plan_->address_of(output) - arena.data(), destination, bytes);
}

bool Runner::differs_from_leaves() const {
  const auto held = graph_.context->lock();
  return graph_.frozen && versions_of_weights(graph_) != frozen_versions_;
}

const Tensor& Runner::leaf_named(const std::string& name) {
  std::call_once(leaves_found_, [this] {
    for (const Tensor& tensor : topological_order(graph_.roots())) {
      if (tensor.op().kind == OpKind::Leaf && !tensor.name().empty()) leaves_.emplace(tensor.name(), tensor);
    }
  });
  const auto [first, end] = leaves_.equal_range(name);
  if (first != end && std::next(first) == end) return first->second;
  if (first != end) fail("run: several tensors of this graph are named \"", name, "\"; feed the tensor itself");
  std::set<std::string> names;
  for (const auto& [known, leaf] : leaves_) {
    if (leaf.made_by(kInput)) names.insert(known);
  }
  std::string listing;
  for (const std::string& known : names)
    listing += text(listing.empty() ? "; its named inputs are \"" : ", \"", known, '"');
  fail("run: this graph has no input named \"", name, '"', listing);
}

std::shared_ptr<Buffer> Runner::prepare() {
  Context& context = *graph_.context;
  if (!setup_) {
    plan();
    // A mere look runs once, and should not make the other graphs move.
    const auto allocate = [&context](int64_t bytes) { return context.backend().allocate(bytes); };
    arena_ = std::make_unique<SharedMemory::Claim>(
        graph_.has_side_effects ? context.arena() : std::make_shared<SharedMemory>(allocate), plan_->arena_bytes);
    setup_.emplace(*plan_, context, graph_.frozen);
  }
  const std::shared_ptr<Buffer> arena = arena_->buffer();
  if (!executable_ || arena_address_ != arena->data()) {
    for (size_t i = 0; i < plan_->buffers.size(); ++i) {
      const BufferInfo& buffer = plan_->buffers[i];
      if (!buffer.leaf && buffer.place != Place::Persistent) plan_->addresses[i] = arena->data() + buffer.offset;
    }
    place_homes();
    std::unique_ptr<Executable> executable = std::move(executable_);
    if (executable)
      executable->rebind();
    else
      executable = prepare_with_loops(context.backend(), *plan_);
    executable_ = std::move(executable);
    arena_address_ = arena->data();
  }
  setup_->refresh(*executable_);
  return arena;
}

void Runner::run(std::span<void* const> destinations) {
  const auto held = graph_.context->lock();
  has_results_ = false;
  using Clock = std::chrono::steady_clock;
  const auto time_if_first = [this] { return is_cheap_to_plan_ ? Clock::time_point() : Clock::now(); };
  const auto start = time_if_first();
  const std::shared_ptr<Buffer> arena = prepare();
  const auto prepared = time_if_first();
  for (const Tensor& input : inputs_) {
    if (!input.storage().has_value()) fail("the input ", input, " has no value yet: feed it to run(), or set() it");
  }
  for (Storage* storage : written_) storage->mark_changed();
  executable_->run();
  if (!is_cheap_to_plan_) is_cheap_to_plan_ = 2 * (prepared - start) < Clock::now() - prepared;
  const size_t returned = plan_->outputs.size() - homes_.size();
  for (size_t i = 0; i < std::min(destinations.size(), returned); ++i) read(plan_->outputs[i], *arena, destinations[i]);
  for (size_t i : copied_homes_) {
    HostBuffer copy(byte_size(homes_[i].dtype(), homes_[i].count()));
    read(plan_->outputs[returned + i], *arena, copy.data());
    homes_[i].storage().write(copy.data());
  }
}

void Runner::compute() {
  const auto held = graph_.context->lock();
  results_.reserve(graph_.outputs.size());
  result_addresses_.reserve(graph_.outputs.size());
  while (results_.size() < graph_.outputs.size()) {
    const Tensor& output = graph_.outputs[results_.size()];
    result_addresses_.push_back(results_.emplace_back(byte_size(output.dtype(), output.count())).data());
  }
  run(result_addresses_);
  has_results_ = true;
}

void Runner::read_output(size_t index, void* destination) {
  const auto held = graph_.context->lock();
  if (!has_results_) fail("the graph has no results: it has not finished a run");
  const Tensor& output = graph_.outputs.at(index);
  results_[index].read(0, destination, byte_size(output.dtype(), output.count()));
}

std::vector<Runner::Timing> Runner::profile(int repeats) {
  if (repeats < 1) fail("profile: repeats must be positive, not ", repeats);
  const auto held = graph_.context->lock();
  const std::shared_ptr<Buffer> arena = prepare();
  std::vector<HostBuffer> saved;
  for (const Storage* storage : written_) {
    const int64_t bytes = byte_size(storage->dtype(), storage->count());
    storage->buffer()->read(0, saved.emplace_back(bytes).data(), bytes);
  }
  const auto restore = [&] {
    for (size_t i = 0; i < saved.size(); ++i)
      written_[i]->buffer()->write(0, saved[i].data(), byte_size(written_[i]->dtype(), written_[i]->count()));
  };
  std::vector<Timing> timings;
  for_each_step(plan_->steps, [&](const Step& step) { timings.push_back({step.label(), step.shape(), 0}); });
  std::vector<std::vector<double>> samples(timings.size());
  try {
    for (int repeat = 0; repeat < repeats; ++repeat) {
      const std::vector<double> seconds = executable_->profile();
      for (size_t i = 0; i < samples.size(); ++i) samples[i].push_back(seconds.at(i));
    }
  } catch (...) {
    restore();
    throw;
  }
  restore();
  for (size_t i = 0; i < samples.size(); ++i) {
    std::ranges::sort(samples[i]);
    timings[i].seconds = samples[i][repeats / 2];
  }
  return timings;
}

void Runner::rest() {
  const auto held = graph_.context->lock();
  // A frozen graph's setup holds values that its leaves may no longer have. The claim stays, or the arena would shrink
  // and grow as graphs take turns.
  if (graph_.frozen || !is_cheap_to_plan_.value_or(false)) return;
  executable_.reset();
  setup_.reset();
  plan_.reset();
}

void Runner::release() {
  executable_.reset();
  arena_.reset();
  setup_.reset();
  results_.clear();
  leaf_memory_.clear();
}

}  // namespace gradloom
