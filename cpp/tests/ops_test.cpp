// What an op's definition promises: its name, attributes, outputs, axis rule and decomposition.
#include <algorithm>
#include <set>

#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/scan.h"
#include "gradloom/passes/passes.h"
#include "helpers.h"

namespace gradloom::testing {
namespace {

// Gives x * x, the integer 1 in x's shape, and "factor" * x.
const OpDef kThreeOutputs{
    .name = "three_outputs",
    .attributes = {{"factor", AttrType::Real}},
    .infer = [](const OpDef&, const Tensors& inputs, const Attrs&) { return inputs[0].type(); },
    .infer_more =
        [](const Tensors& inputs, const Attrs&) {
          return std::vector<TensorType>{{DType::Int64, inputs[0].shape()}, inputs[0].type()};
        },
    .joint_gradient =
        [](const Tensors& outputs, const Tensors& incoming) {
          const Tensor& x = outputs[0].input(0);
          const auto or_zeros = [&](const Tensor& g) { return g ? g : full_like(x, 0); };
          return Tensors{or_zeros(incoming[0]) * x * 2.0 + or_zeros(incoming[2]) * outputs[0].attrs().real("factor")};
        },
    .reference =
        [](const ReferenceCall& call) {
          for_each_index(call.in[0].layout.shape, [&](const Ints& at) {
            const double x = call.in[0].get(at).real;
            call.out[0].set(at, {x * x});
            call.out[1].set(at, Scalar::of_integer(1));
            call.out[2].set(at, {x * call.attrs.real("factor")});
          });
        },
    .decompose =
        [](const Tensors& inputs, const Attrs& attrs) {
          const Tensor& x = inputs[0];
          return Tensors{x * x, full(x.context(), x.shape(), Scalar::of_integer(1), DType::Int64),
                         x * attrs.real("factor")};
        }};

// It has the products, pools, row ops, lookups, views and reductions, some only through a second derivative.
Graph graph_of_many_ops(const ContextPtr& context) {
  const auto param = [&](const Shape& shape) { return random_leaf(context, kParam, shape); };
  const Tensor images = param({3, 2, 6, 6}), filter = param({4, 2, 3, 3}), table = param({5, 4});
  const Tensor pooled = avg_pool(2, max_pool(2, conv(2, images, filter), {2}, {}), {2}, {});
  const Tensor rows =
      layer_norm(flatten(pooled, 2, 3), {4}, {}, {}) + embedding(indices_below(context, {3, 4}, 5), table);
  const Tensor mixed = matmul(softmax(rows), log_softmax(cumulative_sum(rows, 1)));
  const Tensor logits = prod(slice(mixed, 1, 0, 2), Ints{1}) + max(mixed, Ints{1}) - min(mixed, Ints{1});
  const Tensor loss = cross_entropy(logits, indices_below(context, {3}, 4), {}, 2);
  const Tensor slope = grad(loss, {images})[0];
  return Graph(context, grad(sum(slope * slope), {filter, table}))
      .extended({loss, argmax(logits, Ints{1}), argsort(logits, 1, false)});
}

TEST_CASE("every op is found by its name, and a backend can run every kernel") {
  for (const OpDef* op : all_ops()) {
    CAPTURE(op->name);
    CHECK(&op_named(op->name) == op);
    if (op == &kScan) continue;  // The plan runs its body.
    CHECK((op->kind != OpKind::Kernel || op->reference || op->decompose));
    CHECK((op->kind != OpKind::Kernel || op->decompose || cpu_context()->backend().target().has_kernel(*op)));
  }
  for (const Tensor& node : topological_order(graph_of_many_ops(reference_context()).roots()))
    CHECK(&op_named(node.op().name) == &node.op());
  CHECK_THROWS_AS(op_named("no_such_op"), ValueError);
}

TEST_CASE("attributes must be those that the op declares") {
  const Tensor x = random_leaf(reference_context(), kInput, {2});
  CHECK(apply_op(kThreeOutputs, {x}, {{"factor", 3.0}}).attrs().real("factor") == 3);
  CHECK_THROWS_AS(apply_op(kThreeOutputs, {x}, {{"factor", 3}}), std::logic_error);
  CHECK_THROWS_AS(apply_op(kThreeOutputs, {x}), std::logic_error);
  CHECK_THROWS_AS(apply_op(kThreeOutputs, {x}, {{"factor", 3.0}, {"other", true}}), std::logic_error);
  CHECK(Attrs{{"a", 1}, {"b", 2}} == Attrs{{"b", 2}}.with("a", 1));
  CHECK_FALSE(Attrs{{"a", 0.0}} == Attrs{{"a", -0.0}});
}

TEST_CASE("an op with several outputs runs and is differentiated, by its loop and by its decomposition") {
  for (const ContextPtr& context : {reference_context(), cpu_context()}) {
    const Tensor x = leaf_of(context, kParam, {2}, {1, 2});
    const Tensors outputs = outputs_of(apply_op(kThreeOutputs, {x}, {{"factor", 10.0}}));
    const Tensor last_again = outputs_of(outputs[0])[2];
    CHECK(run(*Runner::create({context, outputs})) == std::vector<Values>{{1, 4}, {1, 1}, {10, 20}});
    CHECK(values_of(grad(sum(outputs[2]), {x})[0]) == Values{10, 10});
    CHECK(values_of(grad(sum(outputs[0] * outputs[1] + outputs[2] + last_again), {x})[0]) == Values{22, 24});
    CHECK(values_of(grad(sum(outputs[2]), {outputs[0]})[0]) == Values{0, 0});
  }
}

TEST_CASE("a step with several outputs is in the setup whole or not at all") {
  OpDef fallible = kThreeOutputs;
  fallible.may_fail = true;
  const ContextPtr context = reference_context();
  const Tensors outputs = outputs_of(apply_op(fallible, {make_leaf(context, kParam, {100'000})}, {{"factor", 2.0}}));
  const Tensor x = make_leaf(context, kInput, {});
  CHECK_NOTHROW(make_plan({context, {outputs[0] * x, sum(outputs[2]) * x}}, {}));
}

TEST_CASE("a decomposition gives what the reference loop does") {
  const Graph graph = graph_of_many_ops(reference_context());
  const Graph decomposed = decompose(graph, {.has_kernel = [](const OpDef&) { return false; }});
  const auto can_be_decomposed = [](const Tensor& node) { return node.op().decompose != nullptr; };
  CHECK(std::ranges::count_if(topological_order(graph.roots()), can_be_decomposed) >= 4);
  CHECK(std::ranges::none_of(topological_order(decomposed.roots()), can_be_decomposed));
  const auto expected = run(*Runner::create(graph)), actual = run(*Runner::create(decomposed));
  for (size_t i = 0; i < expected.size(); ++i) CHECK(relative_error(actual[i], expected[i]) < 1e-4);
}

TEST_CASE("along each axis that an op's rule names, the parts do not see each other") {
  const ContextPtr context = reference_context();
  std::set<std::string_view> checked;
  for (const Tensor& node : topological_order(graph_of_many_ops(context).roots())) {
    if (!node.op().divisions) continue;
    Shapes shapes;
    Tensors inputs;
    for (const Tensor& input : node.inputs()) {
      shapes.push_back(input.shape());
      inputs.push_back(random_leaf(context, kInput, input.shape()));
      if (!is_float(input.dtype())) inputs.back() = indices_below(context, input.shape(), 2);
    }
    for (const auto& [input_axes, axis] : divisions_of(node.op(), shapes, node.shape(), node.attrs())) {
      CAPTURE(node.op().name);
      CAPTURE(axis);
      // Reversing the parts reverses the output, or leaves its sum as it was.
      Tensors reversed = inputs;
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (input_axes[i] != Division::kWhole) reversed[i] = flip(inputs[i], Ints{input_axes[i]});
      }
      const Tensor plain = apply_op(node.op(), inputs, node.attrs());
      CHECK(relative_error(values_of(apply_op(node.op(), reversed, node.attrs())),
                           values_of(axis == Division::kWhole ? plain : flip(plain, Ints{axis}))) < 1e-6);
      checked.insert(node.op().name);
    }
  }
  CHECK(checked.size() >= 26);
}

}  // namespace
}  // namespace gradloom::testing
