#include <bit>
#include <charconv>

#include "gradloom/core/leaves.h"
#include "gradloom/core/node_map.h"
#include "gradloom/core/system.h"
#include "gradloom/files/graph_format.h"
#include "gradloom/files/leaf_data.h"
#include "gradloom/files/saved_graph.h"
#include "gradloom/ops/checks.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/registry.h"
#include "gradloom/ops/scan.h"
#include "gradloom/ops/sources.h"

namespace gradloom {
namespace graph_format {
namespace {

using gguf::excerpt;

// Takes what comes before the first `mark` off `rest`, and the mark too.
std::string_view cut(std::string_view& rest, std::string_view mark) {
  const std::string_view first = rest.substr(0, rest.find(mark));
  rest.remove_prefix(std::min(first.size() + mark.size(), rest.size()));
  return first;
}

template <class Number = int64_t>
Number number_from(std::string_view digits, int base = 10) {
  Number value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  if (error != std::errc() || end != digits.data() + digits.size()) fail(excerpt(digits), " is not a 64-bit number");
  return value;
}

double real_from(std::string_view bits) {
  if (!bits.starts_with("0x")) fail(excerpt(bits), " is not the bits of a double");
  return std::bit_cast<double>(number_from<uint64_t>(bits.substr(2), 16));
}

DType dtype_from(std::string_view name) {
  if (std::ranges::count(all_dtypes(), name, &DTypeTraits::name) == 0) fail("the dtype ", excerpt(name), " is unknown");
  return dtype_named(name);
}

AttrValue value_from(std::string_view value, AttrType type) {
  switch (type) {
    case AttrType::Flag: return number_from(value) != 0;
    case AttrType::Integer: return number_from(value);
    case AttrType::Real: return real_from(value);
    case AttrType::DType: return dtype_from(value);
    case AttrType::Scalar: return Scalar{real_from(cut(value, ",")), number_from(value)};
    case AttrType::List: {
      Ints list;
      while (!value.empty()) list.push_back(number_from(cut(value, ",")));
      return list;
    }
    default: fail("a file cannot hold a callback");
  }
}

// The name=value pairs of a node, each of which must be used once.
class Settings {
 public:
  void add(std::string_view pair) {
    const std::string_view name = cut(pair, "=");
    if (!values_.emplace(name, pair).second) fail("it has the attribute ", excerpt(name), " twice");
  }

  bool has(std::string_view name) const { return values_.contains(name); }

  Attrs take(const AttrSpecs& specs) {
    Attrs attrs;
    for (const auto& [name, type] : specs) {
      const auto entry = values_.extract(name);
      if (!entry) fail("it lacks the attribute ", name);
      attrs = attrs.with(name, value_from(entry.mapped(), type));
    }
    return attrs;
  }

  void check_all_taken() const {
    if (!values_.empty()) fail("it has the unknown attribute ", excerpt(values_.begin()->first));
  }

 private:
  std::map<std::string_view, std::string_view> values_;
};

Tensors lost_rule(const Tensor&, const Tensor&, const Tensors&) {
  fail(
      "grad: a saved graph does not keep the gradient rules of mean, var, std, batch_norm in training and custom ops; "
      "call backward before saving");
}

class GraphReader {
 public:
  GraphReader(const ContextPtr& context, gguf::Bytes bytes, std::shared_ptr<const std::byte> owner)
      : graph_(context, {}), file_(gguf::parse(bytes)), owner_(std::move(owner)), is_used_(file_.tensors.size()) {}

  Graph read() {
    check_version();
    if (!file_.is_padded) fail<FormatError>("truncated GGUF file: the padding at its end is cut off");
    each_line(kNodesKey, "node", &GraphReader::add_node);
    each_line(kStatementsKey, "statement", &GraphReader::add_statement);
    explaining([] { return "it"; }, [&] { check_whole(); });
    // Last, so that a bad file takes no name from the context's other tensors.
    for (const Tensor& node : nodes_) {
      if (!node.name().empty()) node.set_name(node.name());
    }
    return graph_;
  }

 private:
  void check_version() const {
    const auto found = file_.metadata.find(kVersionKey);
    if (found == file_.metadata.end()) fail<FormatError>("not a saved graph: it has no key ", kVersionKey);
    const auto& version = found->second.integers;
    if (version.size() != 1 || version[0] < 1)
      fail<FormatError>("corrupt saved graph: its version is not a number from 1");
    if (version[0] > kVersion) {
      fail<FormatError>("the saved graph has version ", version[0], ", and this gradloom reads up to ", kVersion,
                        ": it needs a newer gradloom");
    }
  }

  // Whatever an op or a graph refuses here is the file's fault.
  template <class Place, class Action>
  static void explaining(Place place, Action action) {
    try {
      action();
    } catch (const MemoryError&) {
      throw;
    } catch (const std::runtime_error& error) {
      fail<FormatError>("cannot read the saved graph: ", place(), " is invalid: ", error.what());
    }
  }

  void each_line(std::string_view key, std::string_view what, void (GraphReader::*add)(std::string_view)) {
    const auto found = file_.metadata.find(key);
    if (found == file_.metadata.end() || found->second.type != GgufValue::Type::String)
      fail<FormatError>("corrupt saved graph: it has no strings under the key ", key);
    const auto& lines = found->second.strings;
    for (size_t i = 0; i < lines.size(); ++i)
      explaining([&] { return text(what, " ", i, ", ", excerpt(lines[i]), ","); }, [&] { (this->*add)(lines[i]); });
  }

  const Tensor& earlier_node(int64_t place) const {
    if (place < 0 || place >= std::ssize(nodes_))
      fail("node ", place, " does not come before it, so there is a cycle or no such node");
    return nodes_[place];
  }

  void add_node(std::string_view name) {
    std::string_view words = cut(name, kNameMark);
    const std::string_view op_name = cut(words, " ");
    const auto op = std::ranges::lower_bound(all_ops(), op_name, {}, &OpDef::name);
    if (op == all_ops().end() || (*op)->name != op_name)
      fail("the op ", excerpt(op_name), " is unknown, and may need a newer gradloom");
    if (!gguf::is_text(name)) fail("its name is not UTF-8");
    Tensors inputs;
    Settings settings;
    while (!words.empty()) {
      const std::string_view word = cut(words, " ");
      if (word.find('=') == word.npos)
        inputs.push_back(earlier_node(number_from(word)));
      else
        settings.add(word);
    }
    if (inputs.empty() != !(*op)->infer) fail(op_name, inputs.empty() ? " needs inputs" : " takes no inputs");
    nodes_.push_back(inputs.empty() ? source(**op, settings) : computed(**op, inputs, settings));
    nodes_.back().node()->name = name;
    settings.check_all_taken();
  }

  Tensor source(const OpDef& op, Settings& settings) {
    const Attrs declared = settings.take({{"dtype", AttrType::DType}, {"shape", AttrType::List}});
    const TensorType type{declared.dtype("dtype"), declared.list("shape")};
    check_shape(op.name, type.shape);
    if (&op == &kLiteral && type.shape.empty())
      return literal(graph_.context, settings.take(op.attributes).scalar("value"), type.dtype);
    if (&op == &kIota && type.dtype == DType::Int64 && type.shape.size() == 1)
      return iota(graph_.context, type.shape[0]);
    if (&op == &kArgument) return argument(graph_.context, type);
    if (op.kind != OpKind::Leaf) fail(op.name, " cannot give this dtype and shape");
    if (&op == &kInput && !settings.has("tensor")) return make_leaf(graph_.context, op, type.shape, type.dtype);

    const int64_t index = settings.take({{"tensor", AttrType::Integer}}).one("tensor");
    if (index < 0 || index >= std::ssize(is_used_) || is_used_[index]) fail("its tensor is missing, or another leaf's");
    is_used_[index] = true;
    const gguf::StoredTensor& stored = file_.tensors[index];
    if ((stored.type != gguf::type_of(type.dtype) && type.dtype != DType::UInt8) ||
        std::ssize(stored.data) != byte_size(type.dtype, element_count(type.shape))) {
      fail("its tensor ", excerpt(stored.name), " is ", stored.type, show(stored.shape));
    }
    return gguf::leaf_from(graph_.context, op, type, stored.data, owner_);
  }

  Attrs scan_attributes(Settings& settings) const {
    const Attrs given = settings.take({{"arguments", AttrType::List},
                                       {"results", AttrType::List},
                                       {"carries", AttrType::Integer},
                                       {"sliced", AttrType::Integer},
                                       {"length", AttrType::Integer},
                                       {"reverse", AttrType::Flag}});
    const auto count = [&](std::string_view name) {
      return static_cast<size_t>(std::min<uint64_t>(given.one(name), SIZE_MAX));
    };
    ScanBody body{{}, count("carries"), count("sliced"), given.one("length"), given.flag("reverse")};
    for (const int64_t place : given.list("arguments")) body.arguments.push_back(earlier_node(place));
    for (const int64_t place : given.list("results")) body.results.push_back(earlier_node(place));
    return {{"body", std::make_shared<ScanBody>(std::move(body))}};
  }

  // Planning and freeing a body recurse.
  void check_nesting(const Tensor& scan) {
    constexpr int kMostNestedScans = 16;
    int depth = 1;
    for (const Tensor& inner : topological_order(body_of(scan).results)) {
      if (inner.made_by(kScan)) depth = std::max(depth, scan_depths_.at(inner.node()) + 1);
    }
    if (depth > kMostNestedScans) fail("scans are nested more than ", kMostNestedScans, " deep");
    scan_depths_[scan.node()] = depth;
  }

  Tensor computed(const OpDef& op, const Tensors& inputs, Settings& settings) {
    if (&op == &kCustomGradient)
      return custom_gradient(std::string(op.name), inputs[0], {inputs.begin() + 1, inputs.end()}, lost_rule);
    if (!op.accepts) fail("a file cannot hold the op ", op.name);
    const Attrs attrs = &op == &kScan ? scan_attributes(settings) : settings.take(op.attributes);
    if (!op.accepts(op, inputs, attrs)) {
      std::string given;
      for (size_t i = 0; i < inputs.size() && i < 8; ++i) given += text(i ? ", " : "", inputs[i]);
      fail(op.name, " does not take ", given, attrs.entries().empty() ? "" : " with these attributes");
    }
    const Tensor node = apply_op(op, inputs, attrs);
    outputs_of(node);  // Checks the shapes of the others.
    if (&op == &kScan) check_nesting(node);
    return node;
  }

  void add_statement(std::string_view words) {
    const std::string_view word = cut(words, " ");
    Ints numbers;
    while (!words.empty()) numbers.push_back(number_from(cut(words, " ")));
    const auto says = [&](std::string_view known, size_t count) { return word == known && numbers.size() == count; };
    const auto node = [&](size_t i) -> const Tensor& { return earlier_node(numbers[i]); };
    for (const auto& [known, flag] : kFlags) {
      if (says(known, 0)) return static_cast<void>(graph_.*flag = true);
    }
    for (const auto& [known, list] : kLists) {
      if (says(known, 1)) return (graph_.*list).push_back(node(0));
    }
    if (says("write", 2)) {
      graph_.writes.push_back(Graph(graph_.context, {}).assigning(node(0), node(1)).writes[0]);
    } else if (says("gradient", 2)) {
      check_serves(node(1), node(0));
      graph_.gradients.push_back({node(0), node(1)});
    } else if (says("accumulator", 2)) {
      check_serves(made_by(kState, node(1)), node(0));
      node(0).node()->accumulator = node(1);
    } else if (says("ordered_like", 2)) {
      check_serves(made_by(kState, node(0)), node(1));
      node(0).storage().ordered_like = node(1).node()->storage;
    } else if (says("step_count", 2)) {
      if (!has_rank(made_by(kState, node(0)), DType::Int64, 1) || numbers[1] < 0 || numbers[1] >= node(0).count())
        fail(node(0), " has no such count");
      graph_.step_counts.emplace_back(node(0), numbers[1]);
    } else if (says("untrained", 1)) {
      made_by(kParam, node(0)).node()->trainable = false;
    } else if (says("memory_budget", 1) && numbers[0] >= 0) {
      graph_.memory_budget = numbers[0];
    } else {
      fail("it is unknown, and may need a newer gradloom");
    }
  }

  static const Tensor& made_by(const OpDef& role, const Tensor& node) {
    if (!node.made_by(role)) fail(node, " must be a ", role.name, " leaf");
    return node;
  }

  static void check_serves(const Tensor& tensor, const Tensor& param) {
    if (!has_type(tensor, DType::Float32, made_by(kParam, param).shape())) fail(tensor, " does not fit ", param);
  }

  void check_whole() const {
    check_input_names(nodes_);
    for (const Tensor& param : graph_.params) made_by(kParam, param);
    for (const Tensor& state : graph_.optimizer_state) made_by(kState, state);
    if (graph_.frozen && !(graph_.writes.empty() && graph_.gradients.empty())) fail("a frozen graph writes nothing");
    NodeSet targets;
    const auto check_once = [&](const Tensor& target) {
      if (!targets.insert(target.node())) fail("the graph writes ", target, " twice in one run");
    };
    for (const Write& write : graph_.writes) check_once(write.target);
    for (const Gradient& gradient : graph_.gradients) {
      if (!gradient.param.node()->accumulator) fail(gradient.param, " has a gradient and no accumulator");
      check_once(gradient.param.node()->accumulator);
    }
    for (const Tensor& node : saved_nodes(graph_)) {
      if (node.made_by(kArgument)) fail("the argument ", node, " is used outside its scan");
    }
  }

  Graph graph_;
  gguf::File file_;
  std::shared_ptr<const std::byte> owner_;
  std::vector<bool> is_used_;  // By tensor.
  Tensors nodes_;
  NodeMap<int> scan_depths_;
};

}  // namespace
}  // namespace graph_format

Graph load_graph(const ContextPtr& context, const std::filesystem::path& path) {
  const os::MappedFile file = os::map_file(path);
  return graph_format::GraphReader(context, {file.data.get(), static_cast<size_t>(file.bytes)}, file.data).read();
}

Graph load_graph(const ContextPtr& context, std::span<const std::byte> bytes) {
  return graph_format::GraphReader(context, bytes, nullptr).read();
}

}  // namespace gradloom
