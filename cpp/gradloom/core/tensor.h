// A tensor is a handle to an immutable node: an op applied to other tensors.
#pragma once

#include <functional>
#include <iosfwd>

#include "gradloom/core/context.h"
#include "gradloom/core/errors.h"
#include "gradloom/core/op.h"
#include "gradloom/core/storage.h"

namespace gradloom {

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(std::shared_ptr<Node> node) : node_(std::move(node)) {}

  explicit operator bool() const { return node_ != nullptr; }
  bool is(const Tensor& other) const { return node_ == other.node_; }
  Node* node() const { return node_.get(); }
  std::weak_ptr<Node> weak() const { return node_; }

  const OpDef& op() const;
  bool made_by(const OpDef& definition) const { return &op() == &definition; }
  const Tensors& inputs() const;
  const Tensor& input(size_t index) const { return inputs()[index]; }
  const Attrs& attrs() const;
  const ContextPtr& context() const;
  const TensorType& type() const;
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int64_t rank() const { return std::ssize(shape()); }
  int64_t count() const { return element_count(shape()); }
  // A negative axis counts from the end.
  int64_t size(int64_t axis) const { return shape()[axis < 0 ? axis + rank() : axis]; }

  const std::string& name() const;
  const Tensor& set_name(std::string name) const;
  // Throws unless this is a leaf.
  Storage& storage() const;

 private:
  std::shared_ptr<Node> node_;
};

struct Node {
  ContextPtr context;  // First, so that it outlives the storage.
  const OpDef* op = nullptr;
  Tensors inputs;
  Attrs attrs;
  TensorType type;
  uint64_t id = 0;  // Rises in order of creation.
  std::string name;

  std::shared_ptr<Storage> storage;                 // Leaves only.
  Tensor accumulator;                               // A parameter's gradient, made on first use.
  std::vector<std::weak_ptr<Resource>> dependents;  // A parameter's optimizer state, which goes when it does.
  bool trainable = false;

  Tensor memo;  // A constant with this node's value, while the context's Memos keep it.
  Node* next_to_delete = nullptr;

  ~Node();
};

inline const OpDef& Tensor::op() const { return *node_->op; }
inline const Tensors& Tensor::inputs() const { return node_->inputs; }
inline const Attrs& Tensor::attrs() const { return node_->attrs; }
inline const ContextPtr& Tensor::context() const { return node_->context; }
inline const TensorType& Tensor::type() const { return node_->type; }
inline const std::string& Tensor::name() const { return node_->name; }

// Such as: "images" float32(500, 784).
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

// Builds a node, after the op's shape rule has accepted it. The context is that of the inputs.
Tensor apply_op(const OpDef& op, Tensors inputs, Attrs attrs = {});
// Builds a node without inputs.
Tensor source_op(const ContextPtr& context, const OpDef& op, TensorType type, Attrs attrs = {});
// All outputs of the node, of which it is itself the first.
Tensors outputs_of(const Tensor& node);
extern const OpDef kOutput;
void check_same_context(std::string_view op, const Tensor& a, const Tensor& b);

// The roots and all that they depend on, each after its inputs.
Tensors topological_order(const Tensors& roots);
using TensorTest = std::function<bool(const Tensor&)>;
// The same, without what lies only behind tensors for which `is_end` holds.
Tensors topological_order(const Tensors& roots, const TensorTest& is_end);

}  // namespace gradloom
