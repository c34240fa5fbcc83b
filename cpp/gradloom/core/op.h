// What defines an op: its shape rule, its gradient rule, and the traits that generic passes read.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "gradloom/core/attrs.h"

namespace gradloom {

class Tensor;
struct ReferenceCall;
using Tensors = std::vector<Tensor>;

struct TensorType {
  DType dtype = DType::Float32;
  Shape shape;
  bool operator==(const TensorType&) const = default;
};

enum class OpKind {
  Leaf,         // Has storage.
  Literal,      // One value, known when the graph is built.
  Identity,     // The value of its first input; it matters only to gradients or for a side effect.
  View,         // Another layout over its input's memory.
  Elementwise,  // Inputs broadcast. Runs in a map step.
  Reduction,    // Folds the axes "axes" with `combine`, keeping them with size 1. Runs in a map step.
  Assembly,     // Its inputs lie at "starts" along "axis" in a tensor of zeros.
  Kernel,       // A step of its own, which a backend implements or decomposes.
  Output,       // Output "index" of the kernel that is its input. That node itself is output 0.
};

// How a kernel needs an operand to lie in memory.
enum class Arrangement {
  Strided,       // Any strides.
  Rows,          // Any strides, but the last axis is contiguous.
  Matrix,        // Any batch strides; the last two axes form a row-major or column-major matrix, maybe with gaps.
  RowMajor,      // Dense.
  ChannelsLast,  // Logically NCHW, dense in the order NHWC.
  Filter,        // Logically OIHW, dense in the order HWIO.
};

// One way to cut an op's work into parts that know nothing of each other: the axis that is cut in each input, and in
// the outputs. An input that broadcasts along its axis serves every part.
struct Division {
  // For an input: every part reads all of it. For the outputs: they are the sum of what the parts give.
  static constexpr int64_t kWhole = -1;

  Ints inputs;
  int64_t output;
};
using Divisions = std::vector<Division>;
using Shapes = std::vector<Shape>;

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
  AttrSpecs attributes{};
  // Checks and converts the inputs of a caller who applies the op by its name. An op without this is applied only by
  // its own C++ function.
  Tensors (*prepare)(Tensors inputs) = nullptr;
  // Gives the output's type. It may assume what the op's own function ensures.
  TensorType (*infer)(const OpDef&, const Tensors& inputs, const Attrs&) = nullptr;
  // Whether one or more inputs, and attributes of the declared types, are all that `infer`, the passes and the kernels
  // assume. It guards them from a saved graph, which cannot hold an op without this. It may throw for "no".
  bool (*accepts)(const OpDef&, const Tensors& inputs, const Attrs&) = nullptr;
  // One gradient per input, left undefined where none flows. The caller undoes broadcasting.
  Tensors (*gradient)(const Tensor& output, const Tensor& incoming) = nullptr;
  // A cheaper tensor with the same value, or an undefined one.
  Tensor (*simplify)(const Tensor& output) = nullptr;
  // The axis rule. Read it through divisions_of(), which knows that of elementwise ops and identities.
  Divisions (*divisions)(const Shapes& inputs, const Shape& output, const Attrs&) = nullptr;

  // View: the output's layout, or nothing if the input must first be copied to row-major order.
  std::optional<Layout> (*view)(const Layout& input, const Attrs&) = nullptr;
  // Elementwise. Without a formula, the op converts its input to the output's dtype.
  Formula formula{};
  // Reduction.
  std::string_view combine{};  // The name of an elementwise op.
  double neutral = 0;
  // Kernel with several outputs: the types of those after the first, and a rule in place of `gradient`. That gets a
  // gradient for each output, undefined where none arrived.
  std::vector<TensorType> (*infer_more)(const Tensors& inputs, const Attrs&) = nullptr;
  Tensors (*joint_gradient)(const Tensors& outputs, const Tensors& incoming) = nullptr;
  // Kernel: what the op means, as a plain loop for the reference backend.
  void (*reference)(const ReferenceCall&) = nullptr;
  // Kernel: the same outputs from other ops, for a backend that has no kernel for this one.
  Tensors (*decompose)(const Tensors& inputs, const Attrs&) = nullptr;
  // Kernel: how its first input, its other inputs and its outputs lie in memory.
  std::array<Arrangement, 2> input_arrangements{Arrangement::RowMajor, Arrangement::RowMajor};
  Arrangement output_arrangement = Arrangement::RowMajor;
  // Kernel: a sum of products of its two inputs, so it can take an epilogue and packed weights.
  bool is_product = false;
  // Kernel: a product whose output channels (axis 1) each come from one slice of the weights along axis 0.
  bool scales_with_filters = false;
  // Kernel: draws from the random state that is its first input, on the stream "stream".
  bool is_random = false;
  // Kernel: calls back into the user's code, so it runs on every run.
  bool is_opaque = false;
  // Kernel: a run may raise in it, as on an index out of range. The flag "rechecks" says that a gradient rule
  // built it over indices which the differentiated op checks too.
  bool may_fail = false;
  // Kernel: its output is its first input with a part changed, and the two may be the same memory.
  bool can_work_in_place = false;
  // Identity: gradients treat its value as a constant.
  bool stops_gradient = false;
  // Identity: with inputs (value, target, addend), a run also sets target to "keep" * target + addend.
  bool updates_state = false;
};

// Whether an op that may fail has the flag "rechecks" set.
inline bool only_rechecks(const Attrs& attrs) { return attrs.has("rechecks") && attrs.flag("rechecks"); }

// The ops of one source file, for the registry.
using OpList = std::vector<const OpDef*>;

Divisions divisions_of(const OpDef& op, const Shapes& inputs, const Shape& output, const Attrs& attrs);
// Along each axis of the output but `excluded`, with the inputs aligned at their last axes.
Divisions along_all_but(const Ints& excluded, const Shapes& inputs, const Shape& output);

}  // namespace gradloom
