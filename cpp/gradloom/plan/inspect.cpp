#include "gradloom/plan/inspect.h"

#include <algorithm>
#include <iomanip>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/reductions.h"
#include "gradloom/passes/passes.h"

namespace gradloom {
namespace {

struct Listing {
  explicit Listing(const Graph& source) : graph(with_explicit_writes(source)) {
    Tensors roots = graph.roots();
    for (const Write& write : graph.writes) roots.push_back(write.target);
    nodes = topological_order(roots);
    for (const Tensor& node : nodes) numbers.emplace(node.node(), numbers.size());
  }

  size_t number(const Tensor& tensor) const { return numbers.at(tensor.node()); }

  Graph graph;
  Tensors nodes;
  std::unordered_map<const Node*, size_t> numbers;
};

std::string operation(const Tensor& node) {
  return node.op().kind == OpKind::Literal ? text("literal ", node.attrs().scalar("value").real) : op_name(node);
}

// Graphviz reads backslash escapes and character entities in a label.
std::string dot_text(const std::string& raw) {
  std::string escaped;
  for (char letter : raw) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    if (letter == '&')
      escaped += "&amp;";
    else if (letter == '\n')
      escaped += "\\n";
    else
      escaped += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return escaped;
}

}  // namespace

std::string describe(Runner& runner) {
  const Listing listing(runner.graph());
  const auto held = runner.graph().context->lock();
  const Plan& plan = runner.plan();
  size_t steps = 0;
  for_each_step(plan.steps, [&](const Step&) { ++steps; });
  std::ostringstream out;
  for (const Tensor& node : listing.nodes) {
    std::string call = operation(node);
    for (const Tensor& input : node.inputs()) call += text(" %", listing.number(input));
    out << std::setw(6) << std::right << text('%', listing.number(node)) << " = " << std::setw(31) << std::left << call
        << ' ' << node << '\n';
  }
  for (const Write& write : listing.graph.writes)
    out << "write %" << listing.number(write.value) << " to %" << listing.number(write.target) << '\n';
  out << "outputs:";
  for (const Tensor& output : listing.graph.outputs) out << " %" << listing.number(output);
  out << '\n' << listing.nodes.size() << " nodes in " << steps << " steps; arena: " << plan.arena_bytes << " bytes";
  if (plan.persistent_bytes) out << "; folded constants and packed weights: " << plan.persistent_bytes << " bytes";
  return out.str();
}

std::string to_dot(const Graph& graph) {
  const Listing listing(graph);
  std::ostringstream out;
  out << "digraph gradloom {\n";
  for (const Tensor& node : listing.nodes) {
    out << "  n" << listing.number(node) << " [shape=" << (node.inputs().empty() ? "ellipse" : "box") << ", label=\"";
    if (!node.name().empty()) out << dot_text(node.name()) << "\\n";
    out << dot_text(operation(node)) << "\\n" << node.dtype() << show(node.shape()) << "\"];\n";
    for (const Tensor& input : node.inputs())
      out << "  n" << listing.number(input) << " -> n" << listing.number(node) << ";\n";
  }
  for (const Write& write : listing.graph.writes) {
    out << "  n" << listing.number(write.value) << " -> n" << listing.number(write.target)
        << " [style=dashed, constraint=false];\n";
  }
  for (const Tensor& output : listing.graph.outputs) out << "  n" << listing.number(output) << " [peripheries=2];\n";
  out << "}\n";
  return out.str();
}

Tensor first_nan(const Graph& graph) {
  Tensors nodes = topological_order(graph.roots()), flags;
  std::erase_if(nodes, [](const Tensor& node) { return !is_float(node.dtype()); });
  if (nodes.empty()) return {};
  for (const Tensor& node : nodes) flags.push_back(any(binary("not_equal", node, node)));
  std::vector<uint8_t> found(nodes.size());
  // Not read_tensor(), which would draw other random numbers than a run.
  Graph look(graph.context, {stack(flags, 0)});
  look.has_side_effects = false;
  Runner::create(look)->run(std::array<void*, 1>{found.data()});
  const auto first = std::ranges::find(found, 1);
  return first == found.end() ? Tensor() : nodes[first - found.begin()];
}

}  // namespace gradloom
