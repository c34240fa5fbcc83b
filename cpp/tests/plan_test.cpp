// The memory planner.
#include <map>
#include <random>
#include <set>

#include "helpers.h"

namespace gradloom::testing {
namespace {

struct Lifetime {
  size_t first, last;
};

// Counts the pairs of buffers that are wanted at the same time and share a byte, and those outside their memory.
int faults_among(const Plan& plan, const Steps& steps, bool maps_work_in_place = false) {
  std::map<int, Lifetime> lifetimes;
  std::set<std::tuple<size_t, int, int>> handovers;
  int64_t threads = 1;
  size_t position = 0;
  for (const Step& outer : steps) {
    const auto* region = outer.as<Region>();
    if (region) threads = std::max(threads, region->threads);
    if (const auto* map = outer.as<MapStep>(); map && maps_work_in_place && map->outputs.size() == 1) {
      const Operand& output = map->outputs[0];
      for (const Operand& input : map->inputs) {
        if (input.layout.same_elements(output.layout) &&
            plan.buffers[input.buffer].offset == plan.buffers[output.buffer].offset)
          handovers.insert({position, input.buffer, output.buffer});
      }
    }
    const Steps parts = region ? region->steps : Steps{outer};
    const Lifetime whole{position, position + parts.size() - 1};
    for (const Step& step : parts) {
      for (const Indices& used : {step.reads(), step.writes()}) {
        for (const int buffer : used) {
          const BufferInfo& info = plan.buffers[buffer];
          if ((info.place != Place::Arena && info.place != Place::Slice) || info.bytes == 0) continue;
          Lifetime now = info.place == Place::Arena ? whole : Lifetime{position, position};
          if (info.is_output) now.last = SIZE_MAX;
          lifetimes.try_emplace(buffer, now).first->second.last = now.last;
        }
      }
      ++position;
    }
  }
  int faults = 0;
  for (const auto& [i, life] : lifetimes) {
    const BufferInfo& a = plan.buffers[i];
    const int64_t end = a.offset + a.bytes + (a.place == Place::Slice ? (threads - 1) * plan.slice_bytes : 0);
    faults += a.offset < 0 || a.offset % kBufferAlignment != 0;
    faults += end > plan.arena_bytes;
    for (const auto& [j, other] : lifetimes) {
      const BufferInfo& b = plan.buffers[j];
      if (i == j || (life.last == other.first && handovers.contains({life.last, i, j})) ||
          (other.last == life.first && handovers.contains({other.last, j, i})))
        continue;
      const bool coexist = life.first <= other.last && other.first <= life.last;
      faults += coexist && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
      // The next thread's buffers may be at any point of their lives.
      if (b.place == Place::Slice && threads > 1) faults += b.offset + plan.slice_bytes < a.offset + a.bytes;
    }
  }
  return faults;
}

int faults_in(const Plan& plan) { return faults_among(plan, plan.steps) + faults_among(plan, plan.setup); }

// Matrices of many widths, each made from earlier ones picked at random, so that lifetimes interleave.
Graph tangled_graph(const ContextPtr& context, unsigned seed) {
  std::mt19937 random(seed);
  Tensors pool{random_leaf(context, kInput, {24, 7})};
  for (int i = 0; i < 12; ++i) {
    const Tensor a = pool[random() % pool.size()], b = pool[random() % pool.size()];
    const int64_t width = 1 + random() % 40;
    switch (random() % 4) {
      case 0: pool.push_back(concat({a, relu(b)}, 1)); break;
      case 1: pool.push_back(softmax(a) * sum(b, Ints{1}, true)); break;
      default: pool.push_back(linear(a, make_leaf(context, kParam, {width, a.size(1)}) * 0.5));
    }
  }
  return with_gradients(pool.back()).extended({pool[pool.size() / 2]});
}

TEST_CASE("buffers that are alive together never overlap") {
  for (const ContextPtr& context : {reference_context(), cpu_context(1), cpu_context(3)}) {
    const Target& target = context->backend().target();
    for (unsigned seed = 0; seed < 12; ++seed) {
      CAPTURE(seed);
      CHECK(faults_in(make_plan(tangled_graph(context, seed), target)) == 0);
    }
    Optimizer adamw(Optimizer::Rule::AdamW, {});
    CHECK(faults_in(make_plan(convolutional_step(context, 4096, adamw), target)) == 0);
  }
}

TEST_CASE("the check for overlaps finds a planted one") {
  const Tensor x = make_leaf(reference_context(), kInput, {100});
  Plan plan = make_plan({x.context(), {-relu(x)}}, x.context()->backend().target());
  REQUIRE(faults_in(plan) == 0);
  for (BufferInfo& buffer : plan.buffers) buffer.offset = 0;
  CHECK(faults_in(plan) > 0);
}

TEST_CASE("a chain of any length needs two buffers") {
  Tensor x = make_leaf(reference_context(), kInput, {1024});
  for (int i = 0; i < 50; ++i) x = unary("tanh", x);
  CHECK(make_plan({x.context(), {x}}, x.context()->backend().target()).arena_bytes == 2 * 4096);
}

// Counts the bytes that a context holds.
class CountingBackend final : public Backend {
 public:
  std::string name() const override { return inner_->name(); }
  const Target& target() const override { return inner_->target(); }
  std::unique_ptr<Executable> prepare(const Plan& plan) override { return inner_->prepare(plan); }
  std::shared_ptr<Buffer> allocate(int64_t bytes) override {
    const std::shared_ptr<Buffer> buffer = inner_->allocate(bytes);
    *held += bytes;
    return {buffer.get(), [buffer, bytes, held = held](Buffer*) { *held -= bytes; }};
  }

  std::shared_ptr<int64_t> held = std::make_shared<int64_t>();

 private:
  std::shared_ptr<Backend> inner_ = make_cpu_backend({.threads = 1});
};

TEST_CASE("graphs of many shapes share one arena and one copy of the packed weights") {
  const auto backend = std::make_shared<CountingBackend>();
  const ContextPtr context = Context::create(backend);
  const Tensor x = random_leaf(context, kInput, {200, 96}), weight = random_leaf(context, kParam, {96, 96});
  const int64_t leaves = *backend->held;
  std::vector<std::shared_ptr<Runner>> runners;
  for (int64_t rows = 100; rows <= 200; rows += 20)
    runners.emplace_back(Runner::create({context, {linear(slice(x, 0, 0, rows), weight)}}))->run();
  const Plan& largest = runners.back()->plan();
  CHECK(largest.persistent_bytes >= 96 * 96 * 4);
  CHECK(*backend->held - leaves == largest.arena_bytes + largest.persistent_bytes);
  runners.pop_back();
  runners.front()->run();
  CHECK(*backend->held - leaves == runners.front()->plan().arena_bytes + runners.front()->plan().persistent_bytes);
  runners.clear();
  CHECK(*backend->held == leaves);
}

TEST_CASE("a change reruns only the setup that depends on it, and constant memory never counts as changed") {
  const ContextPtr context = cpu_context();
  float borrowed = 2;
  const auto memory = std::make_shared<HostBuffer>(reinterpret_cast<std::byte*>(&borrowed), 4, nullptr);
  const Tensor fixed =
      leaf_over(context, kConstant, Storage::adopt(*context, DType::Float32, Layout::row_major({1}), memory, true));
  const Tensor x = leaf_of(context, kInput, {2}, {1, 1}), weight = leaf_of(context, kParam, {2}, {3, 3});
  const auto runner = Runner::create({context, {x * (fixed * fixed), x * (weight * weight)}});
  CHECK(run(*runner) == std::vector<Values>{{4, 4}, {9, 9}});
  // Behind the context's back, so that a rerun would show.
  borrowed = 100;
  weight.storage().clear();
  CHECK(run(*runner) == std::vector<Values>{{4, 4}, {0, 0}});
}

TEST_CASE("under a budget, buffers do not overlap and the results stay the same") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const ContextPtr context = cpu_context();
    Graph graph = tangled_graph(context, seed);
    const auto wanted = run(*Runner::create(graph));
    graph.memory_budget = Runner::create(graph)->plan().arena_bytes;
    try {
      for (;; graph.memory_budget = *graph.memory_budget * 7 / 8) {
        const auto runner = Runner::create(graph);
        CHECK(runner->plan().arena_bytes <= *graph.memory_budget);
        CHECK(faults_among(runner->plan(), runner->plan().steps, true) == 0);
        CHECK(run(*runner) == wanted);
      }
    } catch (const BudgetError&) {
    }
  }
}

TEST_CASE("an output survives the steps after it and the next run") {
  for (const ContextPtr& context : {reference_context(), cpu_context()}) {
    const Tensor y = leaf_of(context, kInput, {2}, {1, 2}) * 2.0;
    const auto runner = Runner::create({context, {y, sum(y + 1.0)}});
    for (int i = 0; i < 2; ++i) CHECK(run(*runner) == std::vector<Values>{{2, 4}, {8}});
  }
}

}  // namespace
}  // namespace gradloom::testing
