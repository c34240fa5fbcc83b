#include "gradloom/plan/runner.h"

#include <algorithm>
#include <set>

#include "gradloom/core/host_buffer.h"
#include "gradloom/core/leaves.h"

namespace gradloom {
namespace {

std::set<int> leaves_among(const Plan& plan, const std::vector<Step>& steps, Indices (Step::*used)() const) {
  std::set<int> leaves;
  for (const Step& step : steps) {
    for (int buffer : (step.*used)()) {
      if (plan.buffers[buffer].place == Place::Leaf) leaves.insert(buffer);
    }
  }
  return leaves;
}

}  // namespace

Runner::Runner(Graph graph) : graph_(std::move(graph)) {}

Runner::~Runner() { graph_.context->untrack(this); }

std::shared_ptr<Runner> Runner::create(Graph graph) {
  auto runner = std::make_shared<Runner>(std::move(graph));
  runner->graph_.context->track(runner);
  if (runner->graph_.frozen) {
    const auto held = runner->graph_.context->lock();
    runner->load();
    runner->refresh_setup();
    runner->setup_dependencies_.clear();
  }
  return runner;
}

const Plan& Runner::plan() {
  const auto held = graph_.context->lock();
  if (plan_) return *plan_;
  plan_ = make_plan(graph_, graph_.context->backend().target());
  for (const BufferInfo& buffer : plan_->buffers) {
    if (buffer.leaf) leaf_memory_.push_back(buffer.leaf.storage().buffer());
  }
  for (int buffer : leaves_among(*plan_, plan_->setup, &Step::reads))
    setup_dependencies_.push_back({&plan_->buffers[buffer].leaf.storage(), 0});
  for (int buffer : leaves_among(*plan_, plan_->steps, &Step::writes))
    written_.push_back(&plan_->buffers[buffer].leaf.storage());
  for (int buffer : leaves_among(*plan_, plan_->steps, &Step::reads)) {
    const BufferInfo& info = plan_->buffers[buffer];
    if (info.leaf.made_by(kInput) && info.bytes > 0) inputs_.push_back(info.leaf);
  }
  return *plan_;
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

void Runner::load() {
  if (executable_) return;
  plan();
  Backend& backend = graph_.context->backend();
  arena_ = backend.allocate(plan_->arena_bytes);
  persistent_ = backend.allocate(plan_->persistent_bytes);
  plan_->addresses.clear();
  for (const BufferInfo& buffer : plan_->buffers) {
    const Buffer& memory = buffer.leaf                         ? *buffer.leaf.storage().buffer()
                           : buffer.place == Place::Persistent ? *persistent_
                                                               : *arena_;
    plan_->addresses.push_back(memory.data() + buffer.offset);
  }
  executable_ = backend.prepare(*plan_);
}

void Runner::refresh_setup() {
  for (Dependency& dependency : setup_dependencies_) {
    if (dependency.version != dependency.storage->version() || dependency.storage->is_shared()) is_set_up_ = false;
    dependency.version = dependency.storage->version();
  }
  if (!is_set_up_) executable_->run_setup();
  is_set_up_ = true;
}

void Runner::compute() {
  const auto held = graph_.context->lock();
  load();
  for (const Tensor& input : inputs_) {
    if (input.storage().version() == 0) fail("the input ", input, " has no value yet: feed it to run(), or set() it");
  }
  refresh_setup();
  for (Storage* storage : written_) storage->mark_changed();
  has_run_ = false;
  executable_->run();
  has_run_ = true;
}

void Runner::read_output(size_t index, void* destination) {
  const auto held = graph_.context->lock();
  if (!has_run_) fail("the graph has no results: it has not finished a run");
  const Operand& output = plan_->outputs.at(index);
  if (output.layout.count() > 0)
    arena_->read(plan_->address_of(output) - arena_->data(), destination,
                 byte_size(output.dtype, output.layout.count()));
}

std::vector<Runner::Timing> Runner::profile(int repeats) {
  if (repeats < 1) fail("profile: repeats must be positive, not ", repeats);
  const auto held = graph_.context->lock();
  load();
  refresh_setup();
  std::vector<HostBuffer> saved;
  for (const Storage* storage : written_) {
    const int64_t bytes = byte_size(storage->dtype(), storage->count());
    storage->buffer()->read(0, saved.emplace_back(bytes).data(), bytes);
  }
  const auto restore = [&] {
    for (size_t i = 0; i < saved.size(); ++i)
      written_[i]->buffer()->write(0, saved[i].data(), byte_size(written_[i]->dtype(), written_[i]->count()));
  };
  has_run_ = false;
  std::vector<std::vector<double>> samples(plan_->steps.size());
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
  std::vector<Timing> timings;
  for (size_t i = 0; i < samples.size(); ++i) {
    std::ranges::sort(samples[i]);
    timings.push_back({plan_->steps[i].label(), plan_->steps[i].shape(), samples[i][repeats / 2]});
  }
  return timings;
}

void Runner::release() {
  executable_.reset();
  arena_.reset();
  persistent_.reset();
  leaf_memory_.clear();
}

void read_tensor(const Tensor& tensor, void* destination) {
  if (tensor.op().kind == OpKind::Leaf) return tensor.storage().read(destination);
  Graph graph(tensor.context(), {tensor});
  graph.has_side_effects = false;
  const auto runner = Runner::create(std::move(graph));
  runner->compute();
  runner->read_output(0, destination);
}

}  // namespace gradloom
