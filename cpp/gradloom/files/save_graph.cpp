#include <bit>
#include <charconv>
#include <set>
#include <unordered_map>

#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/core/quantized.h"
#include "gradloom/files/graph_format.h"
#include "gradloom/files/leaf_data.h"
#include "gradloom/files/saved_graph.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/ops/scan.h"

namespace gradloom {
namespace graph_format {
namespace {

const std::string kRandomStateName = "random_state";

// Not through a stream, whose locale may group the digits.
struct AttrText {
  std::string operator()(int64_t value) const { return std::to_string(value); }
  std::string operator()(bool value) const { return value ? "1" : "0"; }
  std::string operator()(DType value) const { return std::string(name_of(value)); }
  std::string operator()(const Scalar& value) const { return (*this)(value.real) + "," + (*this)(value.integer); }
  std::string operator()(const Payload&) const { throw std::logic_error("an op with a callback cannot be saved"); }
  std::string operator()(double value) const {
    char digits[16];
    return "0x" + std::string(digits, std::to_chars(digits, std::end(digits), std::bit_cast<uint64_t>(value), 16).ptr);
  }
  std::string operator()(const Ints& values) const {
    std::string list;
    for (const int64_t value : values) list += (list.empty() ? "" : ",") + std::to_string(value);
    return list;
  }
};

// It is saved as the identity that it is in a run. A scan's body keeps the marks of updates that the scan has taken
// over.
bool is_mere_mark(const Tensor& node) {
  return node.made_by(kCustomGradient) || (node.op().updates_state && node.input(1).made_by(kArgument));
}

Tensors with_scan_bodies(Tensors nodes) {
  NodeSet seen;
  for (const Tensor& node : nodes) seen.insert(node.node());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!nodes[i].made_by(kScan)) continue;
    Tensors roots = body_of(nodes[i]).arguments;
    std::ranges::copy(body_of(nodes[i]).results, std::back_inserter(roots));
    for (const Tensor& inner : topological_order(roots)) {
      if (seen.insert(inner.node())) nodes.push_back(inner);
    }
  }
  std::ranges::sort(nodes, {}, [](const Tensor& node) { return node.node()->id; });
  return nodes;
}

void check_can_be_saved(const Tensor& node) {
  const OpDef& op = node.op();
  if (node.made_by(kHostCall)) {
    fail("save: ", node, " comes from a NumPy op, which a file cannot hold; build it from gradloom's ops instead");
  }
  if (!node.inputs().empty() && !is_mere_mark(node) && !(op.accepts && op.accepts(op, node.inputs(), node.attrs()))) {
    fail("save: a file cannot hold the op ", op.name, ", which gives ", node);
  }
  if (!gguf::is_text(node.name())) fail("save: the name ", gguf::excerpt(node.name()), " is not UTF-8 without zeros");
}

class GraphWriter {
 public:
  explicit GraphWriter(const Graph& graph) : graph_(graph) {
    Tensors nodes;
    for (const Tensor& node : with_scan_bodies(saved_nodes(graph))) {
      check_can_be_saved(node);
      // Each random tensor has a leaf of its own over the one random state.
      const Storage* storage = node.node()->storage.get();
      const size_t place = storage ? leaf_places_.try_emplace(storage, nodes.size()).first->second : nodes.size();
      places_[node.node()] = place;
      if (place == nodes.size()) nodes.push_back(node);
      if (node.made_by(kDequantize)) expansions_.try_emplace(node.input(0).node(), node);
      if (node.op().updates_state) written_.insert(node.input(1).node());
    }
    check_input_names(nodes);
    for (const Write& write : graph.writes) written_.insert(write.target.node());
    const Tensor random_state = graph.context->random_state();
    const bool name_is_free = std::ranges::count(nodes, kRandomStateName, &Tensor::name) == 0;
    for (const Tensor& node : nodes) {
      const bool is_random_state = node.node()->storage == random_state.node()->storage;
      add_node(node, is_random_state && name_is_free ? kRandomStateName : node.name());
    }
    add_statements(nodes);
  }

  void write(const gguf::Sink& sink) {
    file_.metadata = {{std::string(gguf::kArchitectureKey), GgufValue::of("gradloom")},
                      {std::string(kVersionKey), GgufValue::of_integer(kVersion)},
                      {std::string(kNodesKey), {.is_array = true, .strings = std::move(lines_)}},
                      {std::string(kStatementsKey), {.is_array = true, .strings = std::move(statements_)}}};
    gguf::write(file_, sink, [&](size_t index) { gguf::write_value(stored_[index], sink); });
  }

 private:
  int64_t place_of(const Tensor& node) const { return places_.at(node.node()); }

  void add_node(const Tensor& node, const std::string& name) {
    std::string line((is_mere_mark(node) ? kCustomGradient : node.op()).name);
    const auto add = [&](std::string_view key, const AttrValue& value) {
      line.append(" ").append(key).append("=").append(std::visit(AttrText(), value));
    };
    for (const Tensor& input : node.inputs()) line += " " + std::to_string(place_of(input));
    if (node.inputs().empty()) {
      add("dtype", node.dtype());
      add("shape", node.shape());
    }
    if (node.made_by(kScan)) {
      const ScanBody& body = body_of(node);
      for (const auto& [key, list] : {std::pair{"arguments", &body.arguments}, {"results", &body.results}}) {
        Ints places;
        for (const Tensor& inner : *list) places.push_back(place_of(inner));
        add(key, places);
      }
      add("carries", static_cast<int64_t>(body.carries));
      add("sliced", static_cast<int64_t>(body.sliced));
      add("length", body.length);
      add("reverse", body.reverse);
    } else if (!is_mere_mark(node)) {
      for (const auto& [key, value] : node.attrs().entries()) add(key, value);
    }
    // An input that the graph writes carries a value from one run to the next.
    if (node.made_by(kInput) ? written_.contains(node.node()) && node.storage().has_value() : !!node.node()->storage) {
      add("tensor", std::ssize(stored_));
      add_tensor(node, name);
    }
    lines_.push_back(name.empty() ? line : line.append(kNameMark).append(name));
  }

  // As other programs expect a weight: a quantized one under its own type and name.
  void add_tensor(const Tensor& leaf, const std::string& name) {
    gguf::StoredTensor tensor{name, gguf::type_of(leaf.dtype()), leaf.shape()};
    if (const auto found = expansions_.find(leaf.node()); found != expansions_.end()) {
      const Tensor& values = found->second;
      tensor = {name.empty() ? values.name() : name, quantized_formats()[values.attrs().one("format")].name,
                values.shape()};
    }
    if (tensor.shape.size() > gguf::kMaxAxes) tensor.shape = {element_count(tensor.shape)};
    if (tensor.name.empty() || tensor.name[0] == '#' || tensor.name.size() > gguf::kMaxNameBytes ||
        !names_.insert(tensor.name).second) {
      tensor.name = "#" + std::to_string(place_of(leaf));
    }
    file_.tensors.push_back(std::move(tensor));
    stored_.push_back(leaf);
  }

  void state(std::string_view word, const Ints& numbers = {}) {
    std::string& statement = statements_.emplace_back(word);
    for (const int64_t number : numbers) statement += " " + std::to_string(number);
  }

  void add_statements(const Tensors& nodes) {
    for (const auto& [word, flag] : kFlags) {
      if (graph_.*flag) state(word);
    }
    for (const auto& [word, list] : kLists) {
      for (const Tensor& node : graph_.*list) state(word, {place_of(node)});
    }
    for (const auto& [target, value] : graph_.writes) state("write", {place_of(target), place_of(value)});
    for (const auto& [param, value] : graph_.gradients) state("gradient", {place_of(param), place_of(value)});
    for (const auto& [counts, index] : graph_.step_counts) state("step_count", {place_of(counts), index});
    if (graph_.memory_budget) state("memory_budget", {*graph_.memory_budget});
    for (const Tensor& node : nodes) {
      if (!node.node()->storage) continue;
      if (node.made_by(kParam) && !node.node()->trainable) state("untrained", {place_of(node)});
      if (const Tensor& accumulator = node.node()->accumulator; accumulator && places_.contains(accumulator.node()))
        state("accumulator", {place_of(node), place_of(accumulator)});
      if (const auto model = leaf_places_.find(node.storage().ordered_like.lock().get()); model != leaf_places_.end())
        state("ordered_like", {place_of(node), static_cast<int64_t>(model->second)});
    }
  }

  const Graph& graph_;
  NodeMap<size_t> places_;
  std::unordered_map<const Storage*, size_t> leaf_places_;
  NodeMap<Tensor> expansions_;
  NodeSet written_;
  std::set<std::string> names_;
  std::vector<std::string> lines_, statements_;
  gguf::File file_;
  Tensors stored_;
};

}  // namespace

void check_input_names(const Tensors& nodes) {
  std::unordered_map<std::string_view, int> leaves_named;
  for (const Tensor& node : nodes) leaves_named[node.name()] += node.op().kind == OpKind::Leaf;
  for (const Tensor& node : nodes) {
    if (!node.made_by(kInput)) continue;
    if (node.name().empty()) fail("the input ", node, " has no name, and a saved graph is fed by names");
    if (leaves_named[node.name()] > 1) fail("the input ", node, " shares its name, and a saved graph is fed by names");
  }
}

}  // namespace graph_format

Tensors saved_nodes(const Graph& graph) {
  Tensors roots = graph.roots();
  for (const Tensors* list : {&graph.params, &graph.optimizer_state})
    roots.insert(roots.end(), list->begin(), list->end());
  for (const Write& write : graph.writes) roots.push_back(write.target);
  for (const Gradient& gradient : graph.gradients)
    roots.insert(roots.end(), {gradient.param, accumulator_of(gradient.param)});
  for (const auto& [counts, index] : graph.step_counts) roots.push_back(counts);
  Tensors nodes = topological_order(roots);
  // Running statistics are updated in this order.
  std::ranges::sort(nodes, {}, [](const Tensor& node) { return node.node()->id; });
  return nodes;
}

void save_graph(const Graph& graph, const gguf::Sink& sink) {
  const auto held = graph.context->lock();
  graph_format::GraphWriter(graph).write(sink);
}

void save_graph(const Graph& graph, const std::filesystem::path& path) {
  const auto held = graph.context->lock();
  graph_format::GraphWriter writer(graph);
  gguf::write_file(path, [&](const gguf::Sink& sink) { writer.write(sink); });
}

}  // namespace gradloom
