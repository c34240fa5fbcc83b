#include <pybind11/stl/filesystem.h>

#include "gradloom/autodiff/gradients.h"
#include "gradloom/bindings/bindings.h"
#include "gradloom/core/host_buffer.h"
#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/files/saved_graph.h"
#include "gradloom/passes/passes.h"
#include "gradloom/passes/rewrite.h"
#include "gradloom/plan/inspect.h"

namespace gradloom::bindings {
namespace {

using RunnerPtr = std::shared_ptr<Runner>;

const Tensor& fed_leaf(Runner& runner, py::handle key) {
  static PyObject* const handle_name = PyUnicode_InternFromString("_handle");
  const bool is_name = py::isinstance<py::str>(key);
  const py::object handle = is_name ? py::none() : py::getattr(key, handle_name, py::none());
  if (!is_name && !py::isinstance<Tensor>(handle)) {
    fail<TypeError>("run: feeds are keyed by tensors or their names, not by ", Py_TYPE(key.ptr())->tp_name);
  }
  const Tensor& leaf = is_name ? runner.leaf_named(key.cast<std::string>()) : handle.cast<const Tensor&>();
  if (leaf.context() != runner.graph().context)
    fail<ContextMismatchError>("run: ", leaf, " belongs to a different context");
  if (leaf.made_by(kConstant) || leaf.op().kind != OpKind::Leaf)
    fail("run: ", leaf, " is not an input, so it cannot be fed");
  return leaf;
}

// Feeding, running and reading happen under one lock, so threads that share a graph each get their own results.
// `convert(data, handle)` makes an exact array of whatever else is fed.
py::object run(Runner& runner, const py::dict& feeds, const py::function& convert, bool returns_outputs) {
  struct Feed {
    Tensor leaf;
    py::array array;
    const void* data;
  };
  std::vector<Feed> fed;
  fed.reserve(feeds.size());
  for (const auto& [key, value] : feeds) {
    const Tensor leaf = fed_leaf(runner, key);
    const auto array = is_array_of(value, leaf.type()) ? py::reinterpret_borrow<py::array>(value)
                                                       : py::array(call_python(convert, py::make_tuple(value, leaf)));
    if (!array.is(value) && !is_array_of(array, leaf.type()))
      fail<TypeError>("run: the data for ", leaf, " has the wrong type");
    fed.push_back({leaf, array, array.data()});
  }
  const Tensors& outputs = runner.graph().outputs;
  py::tuple results(returns_outputs ? outputs.size() - runner.homes().size() : 0);
  std::vector<void*> destinations(results.size());
  for (size_t i = 0; i < destinations.size(); ++i) {
    check_host_can_hold(byte_size(outputs[i].dtype(), outputs[i].count()));
    py::array array = new_array(outputs[i].type());
    destinations[i] = array.mutable_data();
    results[i] = std::move(array);
  }
  {
    const ReleasedGil released;
    const auto held = runner.graph().context->lock();
    for (const Feed& feed : fed) feed.leaf.storage().write(feed.data);
    runner.run(destinations);
  }
  return results.size() == 1 ? py::object(results[0]) : py::object(results);
}

template <int64_t Plan::* kSize>
int64_t size_in_plan(Runner& runner) {
  const auto held = runner.graph().context->lock();
  return runner.plan().*kSize;
}

void save(const Runner& runner, const std::filesystem::path& path) {
  const auto held = runner.graph().context->lock();
  if (runner.differs_from_leaves())
    fail("save: the graph's parameters or state have changed since it was frozen; freeze it again");
  save_graph(runner.graph(), path);
}

RunnerPtr load(const ContextPtr& context, const std::filesystem::path& path) {
  return Runner::create(load_graph(context, path));
}

using Pairs = std::vector<std::pair<Tensor, Tensor>>;

RunnerPtr keeping(const Runner& runner, const Pairs& homes_and_values) {
  Tensors homes, values;
  for (const auto& [home, value] : homes_and_values) {
    homes.push_back(home);
    values.push_back(value);
  }
  return Runner::with_homes(runner.graph().extended(values), std::move(homes));
}

// The outputs, computed from the second tensor of each pair in place of the first.
Tensors substituted_outputs(const Runner& runner, const Pairs& pairs) {
  NodeMap<Tensor> substitutes;
  for (const auto& [original, substitute] : pairs) substitutes[original.node()] = substitute;
  const auto is_replaced = [&](const Tensor& node) { return substitutes.contains(node.node()); };
  const auto replace = [&](const Tensor& original, const Tensor& rebuilt) {
    return is_replaced(original) ? substitutes.at(original.node()) : rebuilt;
  };
  return rewritten(runner.graph(), replace, is_replaced).outputs;
}

}  // namespace

void bind_graphs(py::module_& module) {
  py::class_<Runner, RunnerPtr>(module, "Graph")
      .def(py::init(
          [](const ContextPtr& context, const Tensors& outputs) { return Runner::create({context, outputs}); }))
      .def_property_readonly("outputs", [](const Runner& self) { return self.graph().outputs; })
      .def_property_readonly("params", [](const Runner& self) { return self.graph().params; })
      .def("nodes", [](const Runner& self) { return topological_order(self.graph().roots()); })
      .def(
          "extended",
          [](const Runner& self, const Tensors& more) { return Runner::create(self.graph().extended(more)); },
          WithoutGil())
      .def(
          "assigning",
          [](const Runner& self, const std::vector<std::pair<Tensor, Tensor>>& writes) {
            Graph graph = self.graph();
            for (const auto& [target, value] : writes) graph = graph.assigning(target, value);
            return Runner::create(std::move(graph));
          },
          WithoutGil())
      .def(
          "freezing", [](const Runner& self) { return Runner::create(self.graph().freezing()); }, WithoutGil())
      .def("decomposed_outputs",
           [](const Runner& self, const std::set<std::string>& kept) {
             const auto is_kept = [&](const OpDef& op) { return kept.contains(std::string(op.name)); };
             return decompose(self.graph(), {.has_kernel = is_kept}).outputs;
           })
      .def("simplified_outputs",
           [](const Runner& self) { return simplify(shrink_pool_gradients(simplify(self.graph()))).outputs; })
      .def("substituted_outputs", substituted_outputs)
      .def("keeping", keeping, WithoutGil())
      .def("backward",
           [](const Runner& self, const Tensor& loss, bool accumulate, std::optional<int64_t> memory_budget) {
             return Runner::create(backward(self.graph(), loss, accumulate, memory_budget));
           })
      .def(
          "zero_grad", [](const Runner& self) { self.graph().zero_grad(); }, WithoutGil())
      .def(
          "reset_optimizer", [](const Runner& self) { self.graph().reset_optimizer(); }, WithoutGil())
      .def("run", run)
      .def("rest", &Runner::rest, WithoutGil())
      .def("leaf_named", [](Runner& self, const std::string& name) { return self.leaf_named(name); })
      .def(
          "compute", [](Runner& self) { self.run(); }, WithoutGil())
      .def("arena_bytes", size_in_plan<&Plan::arena_bytes>, WithoutGil())
      .def("persistent_bytes", size_in_plan<&Plan::persistent_bytes>, WithoutGil())
      .def(
          "profile",
          [](Runner& self, int repeats) {
            std::vector<std::tuple<std::string, Shape, double>> rows;
            for (const auto& [label, shape, seconds] : self.profile(repeats)) rows.emplace_back(label, shape, seconds);
            return rows;
          },
          WithoutGil())
      .def("save", save, WithoutGil())
      .def(
          "saved_nodes", [](const Runner& self) { return saved_nodes(self.graph()); }, WithoutGil())
      .def("describe", describe, WithoutGil())
      .def(
          "to_dot", [](const Runner& self) { return to_dot(self.graph()); }, WithoutGil())
      .def("first_nan", [](const Runner& self) { return first_nan(self.graph()); }, WithoutGil());
  module.def("load_graph", load, WithoutGil());
  module.def("grad", grad);
}

}  // namespace gradloom::bindings
