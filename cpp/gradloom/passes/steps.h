// The form that a graph takes once layouts are chosen: steps in order, over strided views of numbered buffers.
#pragma once

#include <utility>
#include <variant>

#include "gradloom/core/tensor.h"

namespace gradloom {

enum class Place {
  Leaf,        // A tensor's own storage.
  Arena,       // Shares memory with the buffers that are dead while it lives.
  Persistent,  // Written by the setup steps and kept between runs.
  Slice,       // Holds one slice of a region's batch; each thread has its own copy.
  Tile,        // Never stored: a product hands it to its epilogue.
};

struct BufferInfo {
  Place place = Place::Arena;
  int64_t bytes = 0;
  Tensor leaf{};
  bool is_output = false;
  bool is_assembled = false;         // Its writers fill separate parts, in any order.
  bool is_mostly_zeros = false;      // Of an assembly whose pieces are much smaller than it is.
  bool is_invariant = false;         // A leaf that this graph neither feeds nor writes, or a result of the setup.
  bool holds_partial_sums = false;   // Of a region: one equal part per shard.
  bool is_updated_in_place = false;  // A leaf that one kernel changes, and whose other readers come after that.
  bool is_milestone = false;         // One of a graph's: no pass moves it to the setup, or past the next one.
  int64_t offset = 0;                // In bytes, within the arena.

  // Whether its readers want what it held before the run, and so come before any step that writes it.
  bool is_read_before_written() const { return place == Place::Leaf && !is_updated_in_place; }
};

struct Operand {
  int buffer = -1;
  DType dtype = DType::Float32;
  Layout layout;
  int batch_axis = -1;  // In a region: the axis that is cut, or -1 if every slice sees all of it.
};

// What maps and kernels have in common.
struct Computation {
  std::vector<Operand> inputs, outputs;
  std::string name;  // Of a named tensor that it computes.
  // In a region: its sums over the batch go to one partial result per shard, which lie one after another.
  bool sums_over_batch = false;

  const Shape& shape() const { return outputs[0].layout.shape; }
};

// Instruction i defines value i.
struct Instruction {
  enum class Kind { Load, Constant, Apply };
  Kind kind;
  DType dtype;                // The value is rounded to it.
  Indices args{};             // Load: the input's index. Apply: earlier values.
  const OpDef* op = nullptr;  // Apply.
  Scalar constant{};
};

// What goes to one output of a map.
struct Result {
  int value;
  const OpDef* combine = nullptr;  // If set, the output has stride 0 along the axes that this op folds.
  Scalar neutral{};
};

// A small program run at every index of one shape, which all its operands have. It may write an element that it reads
// at the same index; the loads come first. Its reductions all fold the same axes.
struct MapStep : Computation {
  std::vector<Instruction> code;
  std::vector<Result> results;

  bool reduces() const;
};

// One op that the backend implements.
struct KernelStep : Computation {
  const OpDef* op = nullptr;
  Attrs attrs;

  // The rest is for products. The epilogue is a map over (rows, columns) of the output as that lies in memory, which is
  // then a Tile buffer.
  std::optional<MapStep> epilogue;
  // A buffer that the epilogue reads and whose memory its one output may take, if nothing reads it afterwards.
  int replaceable = -1;
  // The second input's buffer is a PackStep's output; its dtype and layout are those of the original.
  bool has_packed_weights = false;
  // Its graph updates weights or gradients, which take more rounding under fast math than an inference may have.
  bool is_for_training = false;
};

// How a backend packs a product's weights. The same memory packed in equal forms gives the same bytes.
struct PackedForm {
  int64_t bytes = 0;
  Ints format;                    // Whatever else decides those bytes.
  bool saves_arithmetic = false;  // It is a transform, worth keeping even beside weights that are narrower.
  auto operator<=>(const PackedForm&) const = default;
};

// Writes a product's weights, its second input, in the backend's own format.
struct PackStep {
  KernelStep product;  // Is not run.
  PackedForm form;
  Operand output;

  const Operand& weights() const { return product.inputs[1]; }
};

struct Step;
using Steps = std::vector<Step>;

// Maps and kernels that run together on one slice of the batch after another, so that the values between them stay in
// cache. A shard is a share of the slices, which one thread carries and adds up.
struct Region {
  Steps steps;
  int64_t batch = 0, slices = 0, shards = 0, threads = 0;
};

struct Step : std::variant<MapStep, KernelStep, PackStep, Region> {
  using variant::variant;

  // Null if the step is of another kind.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(this);
  }
  template <class Kind>
  Kind* as() {
    return std::get_if<Kind>(this);
  }
  // The map or the kernel, or null.
  const Computation* computation() const;
  Computation* computation() { return const_cast<Computation*>(std::as_const(*this).computation()); }
  // The kernel if it is a product, or null.
  const KernelStep* product() const;
  KernelStep* product() { return const_cast<KernelStep*>(std::as_const(*this).product()); }

  // Buffers. These include an epilogue's operands, but not the tile between the two.
  Indices reads() const;
  Indices writes() const;
  // Not for a region.
  const Shape& shape() const;
  std::string label() const;
};

// Visits the steps in order, and a region's steps in place of the region.
template <class List, class Visit>
void for_each_step(List& steps, const Visit& visit) {
  for (auto& step : steps) {
    if (auto* region = step.template as<Region>())
      for_each_step(region->steps, visit);
    else
      visit(step);
  }
}

struct Schedule {
  std::vector<BufferInfo> buffers;
  // Depends only on invariant leaves. A setup step runs before the first run, and again after such a leaf has changed.
  Steps setup;
  Steps steps;
  std::vector<Operand> outputs;  // Row-major.

  Operand new_operand(DType dtype, Layout dense);
  // Whether `operand` visits each element of its buffer once.
  bool covers_buffer(const Operand& operand) const;
  bool writes_leaf(const Step& step) const;
};

MapStep copy_step(const Operand& source, const Operand& destination);
// The order of the axes in memory, outermost first.
Ints order_of(Arrangement arrangement, int64_t rank);

}  // namespace gradloom
