// What the passes remove and join, and that the verifier finds planted faults.
#include "gradloom/passes/passes.h"

#include <algorithm>

#include "helpers.h"

namespace gradloom::testing {
namespace {

int64_t count_of(const Graph& graph, std::string_view op) {
  return std::ranges::count(topological_order(graph.roots()), op, [](const Tensor& node) { return node.op().name; });
}

// What the verifier says, or nothing.
template <class Form>
std::string complaint_about(const Form& form) {
  try {
    verify(form, "planted");
  } catch (const std::logic_error& error) {
    return error.what();
  }
  return "";
}

bool mentions(const std::string& message, std::string_view part) { return message.find(part) != std::string::npos; }

TEST_CASE("simplify merges repeats, drops neutral operands and folds literals") {
  const ContextPtr context = cpu_context();
  const Tensor x = random_leaf(context, kInput, {5});
  const Graph graph(context, {unary("exp", x) + unary("exp", x * 1.0) * (real_like(x, 2) + real_like(x, 3))});
  REQUIRE(count_of(graph, "exp") == 2);
  const Graph simple = simplify(graph);
  CHECK(count_of(simple, "exp") == 1);
  CHECK(count_of(simple, "add") == 1);
  CHECK(count_of(simple, "multiply") == 1);
  CHECK(relative_error(values_of(simple.outputs[0]), values_of(unary("exp", x) * 6.0)) < 1e-6);
}

TEST_CASE("simplify keeps random draws apart") {
  const ContextPtr context = cpu_context();
  const Values differences = values_of(random_uniform(context, {8}) - random_uniform(context, {8}));
  CHECK(std::ranges::count(differences, 0) == 0);
}

TEST_CASE("an elementwise chain and its sum become one step") {
  const Tensor x = random_leaf(cpu_context(), kInput, {4, 9});
  Schedule schedule = lower({x.context(), {sum(unary("tanh", x * x + x))}});
  REQUIRE(schedule.steps.size() >= 4);
  fuse_maps(schedule);
  CHECK(schedule.steps.size() == 1);
  CHECK(complaint_about(schedule) == "");
}

TEST_CASE("a product takes its bias and activation if the backend allows") {
  const ContextPtr context = cpu_context();
  const Tensor x = random_leaf(context, kInput, {4, 9}), weight = random_leaf(context, kParam, {5, 9});
  const Graph graph(context, {relu(linear(x, weight, random_leaf(context, kParam, {5})))});
  const Plan fused = make_plan(graph, {.takes_epilogue = [](const KernelStep&) { return true; }});
  REQUIRE(fused.steps.size() == 1);
  CHECK(fused.steps[0].product()->epilogue.has_value());
  CHECK(make_plan(graph, {.takes_epilogue = [](const KernelStep&) { return false; }}).steps.size() == 2);
}

TEST_CASE("work on weights alone is done again only when they change") {
  const ContextPtr context = cpu_context();
  const Tensor x = leaf_of(context, kInput, {1, 2}, {1, 1}), weight = leaf_of(context, kParam, {2, 1}, {2, 3});
  const auto runner = Runner::create({context, {matmul(x, weight * weight)}});
  const auto frozen = Runner::create(runner->graph().freezing());
  CHECK_FALSE(runner->plan().setup.empty());
  CHECK(run(*runner)[0] == Values{13});
  const float changed = 4;
  weight.storage().write(&changed, 0, 1);
  CHECK(run(*runner)[0] == Values{25});
  CHECK(run(*frozen)[0] == Values{13});
}

TEST_CASE("writes see the values from before the run") {
  const ContextPtr context = cpu_context();
  const Tensor a = leaf_of(context, kState, {2}, {1, 2}), b = leaf_of(context, kState, {2}, {3, 4});
  const auto swap = Runner::create(Graph(context, {a - b}).assigning(a, flip(b, {})).assigning(b, a));
  CHECK(run(*swap)[0] == Values{-2, -2});
  CHECK(values_of(a) == Values{4, 3});
  CHECK(values_of(b) == Values{1, 2});
}

TEST_CASE("the verifier finds faults in a graph") {
  const Tensor x = random_leaf(cpu_context(), kInput, {3});
  Graph graph(x.context(), {relu(x)});
  REQUIRE(complaint_about(graph) == "");
  SUBCASE("a wrong shape") {
    graph.outputs[0].node()->type.shape = {4};
    CHECK(mentions(complaint_about(graph), "breaks the shape rule of relu"));
    CHECK(mentions(complaint_about(graph), "'planted'"));
  }
  SUBCASE("a foreign tensor") {
    graph.outputs.push_back(make_leaf(cpu_context(), kInput, {3}));
    CHECK(mentions(complaint_about(graph), "another context"));
  }
  SUBCASE("a write of another type") {
    graph.writes.push_back({make_leaf(x.context(), kState, {2}), x});
    CHECK(mentions(complaint_about(graph), "is written to"));
  }
}

TEST_CASE("the verifier finds faults in a schedule") {
  const Tensor x = random_leaf(cpu_context(), kState, {3});
  Schedule schedule = lower({x.context(), {unary("exp", relu(x))}});
  REQUIRE(schedule.steps.size() == 2);
  REQUIRE(complaint_about(schedule) == "");
  Steps& steps = schedule.steps;
  MapStep &first = *steps[0].as<MapStep>(), &second = *steps[1].as<MapStep>();
  std::string_view expected;
  SUBCASE("steps out of order") {
    std::swap(steps[0], steps[1]);
    expected = "before it is written";
  }
  SUBCASE("an operand past its buffer") {
    first.inputs[0].layout.offset = 1;
    expected = "leaves a buffer";
  }
  SUBCASE("an operand before its buffer") {
    second.inputs[0].layout.strides = {-1};
    expected = "leaves a buffer";
  }
  SUBCASE("a value used before it is defined") {
    first.code.back().args = {7};
    expected = "malformed map";
  }
  SUBCASE("a missing step") {
    steps.pop_back();
    expected = "never written";
  }
  SUBCASE("a buffer written again") {
    steps.push_back(Step(steps[0]));
    expected = "after it has been read";
  }
  SUBCASE("a leaf replaced too early") {
    steps.insert(steps.begin(), copy_step(first.inputs[0], first.inputs[0]));
    expected = "has been replaced";
  }
  CHECK(mentions(complaint_about(schedule), expected));
}

}  // namespace
}  // namespace gradloom::testing
