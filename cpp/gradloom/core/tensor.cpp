#include "gradloom/core/tensor.h"

#include <utility>

#include "gradloom/core/host_buffer.h"
#include "gradloom/core/node_map.h"

namespace gradloom {

namespace {

// Building this many nodes takes a small part of the headroom.
constexpr uint64_t kNodesPerCheck = 2048;

// Not nested, as a long chain would overflow the stack, and without allocating, as memory may just have run out.
struct Deletions {
  Node* waiting = nullptr;
  bool is_under_way = false;
};
thread_local Deletions deletions;
thread_local uint64_t nodes_built = 0;

void delete_node(Node* node) {
  Deletions& own = deletions;
  node->next_to_delete = std::exchange(own.waiting, node);
  if (std::exchange(own.is_under_way, true)) return;
  while (own.waiting) delete std::exchange(own.waiting, own.waiting->next_to_delete);
  own.is_under_way = false;
}

}  // namespace

Node::~Node() {
  if (!name.empty()) context->forget_if_dropped(name);
  for (const auto& dependent : dependents) {
    if (const auto alive = dependent.lock()) alive->release();
  }
}

const Tensor& Tensor::set_name(std::string name) const {
  if (!node_->name.empty() && context()->find(node_->name).is(*this)) {
    context()->remember(node_->name, nullptr);
    context()->forget_if_dropped(node_->name);
  }
  node_->name = std::move(name);
  if (!node_->name.empty()) context()->remember(node_->name, node_);
  return *this;
}

Storage& Tensor::storage() const {
  if (!node_->storage && op().kind == OpKind::Leaf) {
    fail(*this, " is an argument of a function under vmap, scan or custom_gradient, so it has no value, and nor has ",
         "anything that is computed from it; return that from the function");
  }
  if (!node_->storage) fail(*this, " is the result of ", op().name, ": only inputs and parameters hold data");
  return *node_->storage;
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  if (!tensor.name().empty()) stream << '"' << tensor.name() << "\" ";
  return stream << tensor.dtype() << show(tensor.shape());
}

void check_same_context(std::string_view op, const Tensor& a, const Tensor& b) {
  if (a.context() != b.context()) fail<ContextMismatchError>(op, ": ", a, " and ", b, " belong to different contexts");
}

Tensor source_op(const ContextPtr& context, const OpDef& op, TensorType type, Attrs attrs) {
  static std::atomic<uint64_t> next_id = 0;
  if (!context) fail(op.name, ": no context was given");
  context->check_open();
  check_shape(op.name, type.shape);
  if (!attrs.matches(op.attributes)) fail<std::logic_error>(op.name, ": its attributes are not those that it declares");
  if (nodes_built++ % kNodesPerCheck == 0) check_headroom();
  std::shared_ptr<Node> node(new Node, delete_node);
  node->context = context;
  node->op = &op;
  node->attrs = std::move(attrs);
  node->type = std::move(type);
  node->id = next_id++;
  return Tensor(std::move(node));
}

Tensor apply_op(const OpDef& op, Tensors inputs, Attrs attrs) {
  if (inputs.empty()) fail(op.name, ": needs at least one tensor");
  for (const Tensor& input : inputs) check_same_context(op.name, inputs[0], input);
  TensorType type = op.infer(op, inputs, attrs);
  Tensor result = source_op(inputs[0].context(), op, std::move(type), std::move(attrs));
  result.node()->inputs = std::move(inputs);
  return result;
}

namespace {

bool accepts_output(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  if (inputs.size() != 1 || !inputs[0].op().infer_more) return false;
  const auto types = inputs[0].op().infer_more(inputs[0].inputs(), inputs[0].attrs());
  const int64_t index = attrs.one("index");
  return index >= 1 && index <= std::ssize(types) &&
         types[index - 1] == TensorType{attrs.dtype("dtype"), attrs.list("shape")};
}

}  // namespace

const OpDef kOutput{.name = "output",
                    .kind = OpKind::Output,
                    .attributes = {{"index", AttrType::Integer}, {"dtype", AttrType::DType}, {"shape", AttrType::List}},
                    .infer = [](const OpDef&, const Tensors&,
                                const Attrs& attrs) { return TensorType{attrs.dtype("dtype"), attrs.list("shape")}; },
                    .accepts = accepts_output};

Tensors outputs_of(const Tensor& node) {
  Tensors outputs{node};
  if (!node.op().infer_more) return outputs;
  for (const auto& [dtype, shape] : node.op().infer_more(node.inputs(), node.attrs()))
    outputs.push_back(apply_op(kOutput, {node}, {{"index", std::ssize(outputs)}, {"dtype", dtype}, {"shape", shape}}));
  return outputs;
}

Tensors topological_order(const Tensors& roots) { return topological_order(roots, {}); }

Tensors topological_order(const Tensors& roots, const TensorTest& is_end) {
  Tensors order;
  NodeSet seen;
  std::vector<std::pair<const Tensor*, size_t>> path;
  for (const Tensor& root : roots) {
    if (seen.insert(root.node())) path.emplace_back(&root, 0);
    while (!path.empty()) {
      auto& [tensor, next] = path.back();
      if (next == tensor->inputs().size() || (is_end && is_end(*tensor))) {
        order.push_back(*tensor);
        path.pop_back();
      } else if (const Tensor& input = tensor->input(next++); seen.insert(input.node())) {
        path.emplace_back(&input, 0);
      }
    }
  }
  return order;
}

}  // namespace gradloom
