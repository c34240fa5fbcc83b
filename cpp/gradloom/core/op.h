// What defines an op: its shape rule, its gradient rule, and the traits that generic passes read.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "gradloom/core/dtype.h"
#include "gradloom/core/shape.h"

namespace gradloom {

class Tensor;
using Tensors = std::vector<Tensor>;

struct TensorType {
  DType dtype = DType::Float32;
  Shape shape;
  bool operator==(const TensorType&) const = default;
};

// An op's settings. Keys are string literals.
struct Attrs {
  std::vector<std::pair<std::string_view, Ints>> lists;
  Scalar scalar;
  std::shared_ptr<const void> payload;  // A user's callback; equal only to itself.

  const Ints& list(std::string_view key) const;
  int64_t one(std::string_view key) const { return list(key)[0]; }
  bool has(std::string_view key) const;
  Attrs with(std::string_view key, Ints values) const;
  bool operator==(const Attrs& other) const;
};

enum class OpKind {
  Leaf,         // Has storage.
  Literal,      // One value, known when the graph is built.
  Identity,     // The value of its first input; it matters only to gradients or for a side effect.
  View,         // Another layout over its input's memory.
  Elementwise,  // Inputs broadcast. Runs in a map step.
  Reduction,    // Folds the axes "axes" with `combine`, keeping them with size 1. Runs in a map step.
  Assembly,     // Its inputs lie at "starts" along "axis" in a tensor of zeros.
  Kernel,       // A step of its own, which each backend implements.
};

// How a kernel needs an operand to lie in memory.
enum class Arrangement {
  Strided,       // Any strides.
  Matrix,        // Any batch strides; the last two axes form a row-major or column-major matrix, maybe with gaps.
  RowMajor,      // Dense.
  ChannelsLast,  // Logically NCHW, dense in the order NHWC.
  Filter,        // Logically OIHW, dense in the order HWIO.
};

// How a kernel's work divides along axis 0 of its first input.
enum class Batching {
  None,
  Independent,    // Axis 0 of every operand is the batch.
  Rows,           // The same, if there is more than one axis.
  SharedWeights,  // The same, but the second input serves the whole batch.
  Summed,         // Both inputs have the batch, and the output sums over it.
  MatrixProduct,  // Any of the three, by the operands' shapes.
};

// An elementwise op on up to three values a, b and c, for floats and for integers and booleans. The sources are
// C expressions, for backends that generate code. Either pair is empty where the op does not take such values.
struct Formula {
  double (*real)(double, double, double) = nullptr;
  std::string_view real_source{};
  int64_t (*integer)(int64_t, int64_t, int64_t) = nullptr;
  std::string_view integer_source{};
};

struct OpDef {
  std::string_view name;
  OpKind kind = OpKind::Kernel;
  // Checks the inputs and gives the output's type.
  TensorType (*infer)(const OpDef&, const Tensors& inputs, const Attrs&) = nullptr;
  // One gradient per input, left undefined where none flows. The caller undoes broadcasting.
  Tensors (*gradient)(const Tensor& output, const Tensor& incoming) = nullptr;
  // A cheaper tensor with the same value, or an undefined one.
  Tensor (*simplify)(const Tensor& output) = nullptr;

  // View: the output's layout, or nothing if the input must first be copied to row-major order.
  std::optional<Layout> (*view)(const Layout& input, const Attrs&) = nullptr;
  // Elementwise. Without a formula, the op converts its input to the output's dtype.
  Formula formula{};
  // Reduction.
  std::string_view combine{};  // The name of an elementwise op.
  double neutral = 0;
  // Kernel.
  std::array<Arrangement, 2> input_arrangements{Arrangement::RowMajor, Arrangement::RowMajor};
  Arrangement output_arrangement = Arrangement::RowMajor;
  Batching batching = Batching::None;
  // Kernel: a sum of products of its two inputs, so it can take an epilogue and packed weights.
  bool is_product = false;
  // Kernel: a product whose output channels (axis 1) each come from one slice of the weights along axis 0.
  bool scales_with_filters = false;
  // Kernel: draws from the context's random state, on the stream "stream".
  bool is_random = false;
  // Kernel: calls back into the user's code, so it runs on every run.
  bool is_opaque = false;
  // Kernel: a run may raise in it, as on an index out of range. The attribute "rechecks" says that a gradient rule
  // built it over indices which the differentiated op checks too.
  bool may_fail = false;
  // Identity: gradients treat its value as a constant.
  bool stops_gradient = false;
  // Identity: with inputs (value, target, addend), a run also sets target to scalar * target + addend.
  bool updates_state = false;
};

}  // namespace gradloom
