#include "graph_mutation.h"

#include <random>

#include "gradloom/files/graph_format.h"
#include "gradloom/gradloom.h"
#include "gradloom/gradloom_c.h"

namespace gradloom::testing {
namespace {

constexpr int64_t kMemoryLimit = 8 << 20;
constexpr double kMostWork = 3e5, kMostReferenceWork = 1e4;

using Words = std::vector<std::string>;

gguf::Bytes bytes_of(std::string_view file) { return std::as_bytes(std::span(file)); }

// A valid graph may take any time, as in a sum over a huge broadcast.
double work_of(const Graph& graph) {
  double work = 0;
  for (const Tensor& node : saved_nodes(graph)) {
    double most = static_cast<double>(node.count());
    for (const Tensor& input : node.inputs()) most = std::max(most, static_cast<double>(input.count()));
    if (node.attrs().has("kernel")) most *= static_cast<double>(element_count(node.attrs().list("kernel")));
    work += most;
  }
  return work;
}

// Mostly valid as indices and labels.
std::vector<std::byte> values_for(DType dtype, int64_t count, std::minstd_rand& random) {
  std::vector<std::byte> data(byte_size(dtype, count));
  const bool is_wild = random() % 8 == 0;
  for (int64_t i = 0; i < count; ++i) {
    const double wild[] = {-1, 3, 200, -1e30, 1e30, NAN}, value = is_wild ? wild[random() % 6] : random() % 16 / 8.0;
    store_scalar(data.data(), i, dtype, Scalar::of_real(value));
  }
  return data;
}

bool succeeded(gl_status status) {
  if (status == GL_ERROR_INTERNAL) throw std::logic_error(gl_error_message());
  return status == GL_OK;
}

void run_on_reference(const Graph& graph, std::minstd_rand& random) try {
  for (const Tensor& node : saved_nodes(graph)) {
    if (node.made_by(kInput)) node.storage().write(values_for(node.dtype(), node.count(), random).data());
  }
  Runner::create(graph)->compute();
} catch (const IndexError&) {
}

Words split(std::string_view text, std::string_view marks) {
  Words parts{""};
  for (const char letter : text) {
    if (marks.find(letter) == marks.npos)
      parts.back() += letter;
    else
      parts.insert(parts.end(), {std::string(1, letter), ""});
  }
  return parts;
}

std::string joined(const Words& parts) {
  std::string text;
  for (const std::string& part : parts) text += part;
  return text;
}

class Mutation {
 public:
  Mutation(gguf::File file, std::minstd_rand& random)
      : file_(std::move(file)),
        nodes_(file_.metadata[std::string(graph_format::kNodesKey)].strings),
        statements_(file_.metadata[std::string(graph_format::kStatementsKey)].strings),
        random_(random) {}

  std::string apply() {
    if (nodes_.empty() || statements_.empty()) fail("there is no graph");
    switch (below(10)) {
      case 0: change_word(pick(statements_)); break;
      case 1: add_statement(); break;
      case 2:
      case 3: change_size(); break;
      case 4: change_size(), end_after(below(nodes_.size())); break;
      case 5:
      case 6: add_node(); break;
      case 7: change_word(pick(nodes_)); break;
      default: end_after(below(nodes_.size())), change_word(nodes_.back());
    }
    std::string bytes;
    const gguf::Sink sink = [&](const void* data, size_t size) { bytes.append(static_cast<const char*>(data), size); };
    gguf::write(file_, sink, [&](size_t i) {
      if (const gguf::Bytes data = file_.tensors[i].data; !data.empty()) sink(data.data(), data.size());
    });
    return bytes;
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }
  template <class List>
  auto pick(List& list) -> decltype(list[0]) {
    return list[below(std::size(list))];
  }

  std::string number() {
    static constexpr int64_t kEdges[] = {-1,      -2,      15,        16,        17,        31,        32,
                                         33,      64,      256,       1000,      1 << 16,   1 << 20,   1 << 30,
                                         1 << 24, 1 << 29, INT32_MAX, 1ll << 32, 1ll << 48, INT64_MAX, INT64_MIN};
    return std::to_string(below(4) ? static_cast<int64_t>(below(1 + below(9))) : pick(kEdges));
  }
  std::string node() { return std::to_string(nodes_.size() - 1 - below(1 + below(nodes_.size()))); }
  std::string dtype() { return std::string(all_dtypes()[below(all_dtypes().size())].name); }
  std::string real() {
    return std::array{"0x0", "0x3ff0000000000000", "0xfff0000000000000", "0x7ff8000000000000"}[below(4)];
  }

  void change_word(std::string& line) {
    Words parts = split(line, " =,");
    const size_t place = below(parts.size() / 2 + 1) * 2;
    std::string& part = parts[place];
    if (place == 0)
      part = below(2) ? std::string(pick(all_ops())->name) : split(pick(below(2) ? nodes_ : statements_), " ")[0];
    else if (below(6) == 0)
      below(2) ? part += parts[place - 1] + part : part = parts[place - 1] = "";
    else if (parts[place - 1] == " ")
      part = node();
    else
      part = part.starts_with("0x") ? real() : parts[place - 2] == "dtype" ? dtype() : number();
    line = joined(parts);
  }

  // In all settings at once, so that shapes still match. A leaf that changes becomes an input, which has no data.
  void change_size() {
    const Words some = split(pick(nodes_), " =,");
    const std::string from = some[below(some.size() / 2 + 1) * 2], to = from.starts_with("float") ? dtype() : number();
    const bool only_shapes = below(2);
    for (size_t place = 0; place < nodes_.size(); ++place) {
      Words parts = split(nodes_[place], " =,");
      std::string key;
      for (size_t i = 2; i < parts.size(); i += 2) {
        if (parts[i - 1] == "=") key = parts[i - 2];
        if (parts[i - 1] != " " && parts[i] == from && key != "tensor" && (key == "shape" || !only_shapes))
          parts[i] = to;
      }
      const std::string line = joined(parts);
      const size_t data = line.find(" tensor=");
      if (line != nodes_[place])
        nodes_[place] =
            data == line.npos ? line : text("input", line.substr(0, data).substr(parts[0].size()), " # ", place);
    }
  }

  void end_after(size_t last) {
    nodes_.resize(last + 1);
    statements_ = {text("output ", last)};
  }

  void add_node() {
    const OpDef& op = *pick(all_ops());
    std::string line(op.name);
    for (size_t count = 1 + below(1 + below(3)); count > 0; --count) line += " " + node();
    for (const auto& [name, type] : op.attributes) {
      line += text(" ", name, "=", type == AttrType::Real ? real() : type == AttrType::DType ? dtype() : number());
      for (size_t more = type == AttrType::List ? below(3) : 0; more > 0; --more) line += "," + number();
    }
    if (below(2)) change_word(line = pick(nodes_));
    statements_.push_back(text("output ", nodes_.size()));
    nodes_.push_back(line);
  }

  void add_statement() {
    const std::string choices[] = {
        "output " + node(), "check " + node(), text("write ", below(nodes_.size()), " ", node()),
        "frozen",           "accumulates",     "memory_budget " + std::to_string(below(8000))};
    (below(4) ? statements_.emplace_back() : pick(statements_)) = pick(choices);
  }

  gguf::File file_;
  Words &nodes_, &statements_;
  std::minstd_rand& random_;
};

}  // namespace

Outcome load_and_run(std::string_view file) {
  const gl_options options{.threads = 1 + static_cast<int32_t>(file.size() / 32 % 4 == 0),
                           .memory_limit = kMemoryLimit};
  gl_graph* handle = nullptr;
  if (!succeeded(gl_load_memory(file.data(), file.size(), &options, &handle))) return Outcome::Refused;
  const std::unique_ptr<gl_graph, decltype(&gl_free)> owner(handle, gl_free);
  const Graph graph = load_graph(Context::create(make_reference_backend()), bytes_of(file));
  const double work = work_of(graph);
  if (work > kMostWork) return Outcome::Loaded;

  std::minstd_rand random(std::hash<std::string_view>()(file));
  for (size_t i = 0; i < gl_count(handle, GL_INPUTS); ++i) {
    const gl_tensor_info& input = *gl_info(handle, GL_INPUTS, i);
    const auto dtype = static_cast<DType>(input.dtype);
    succeeded(
        gl_set(handle, input.name, values_for(dtype, input.bytes / item_size(dtype), random).data(), input.bytes));
  }
  if (!succeeded(gl_run(handle))) return Outcome::Loaded;
  if (work < kMostReferenceWork && !graph.memory_budget) run_on_reference(graph, random);
  std::string saved;
  save_graph(graph, [&](const void* data, size_t size) { saved.append(static_cast<const char*>(data), size); });
  load_graph(graph.context, bytes_of(saved));
  return Outcome::Ran;
}

std::string with_changed_graph(std::string_view file, uint32_t seed) try {
  std::minstd_rand random(seed);
  const gguf::File parsed = gguf::parse(bytes_of(file));
  const ContextPtr context = Context::create(make_cpu_backend({.threads = 1, .memory_limit = kMemoryLimit}));
  for (int attempts = random() % 4 ? 8 : 0;; --attempts) {
    const std::string changed = Mutation(parsed, random).apply();
    try {
      if (attempts > 0) load_graph(context, bytes_of(changed));
      return changed;
    } catch (const std::runtime_error&) {
    }
  }
} catch (const ValueError&) {
  return std::string(file);
}

}  // namespace gradloom::testing
