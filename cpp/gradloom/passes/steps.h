// The form that a graph takes once layouts are chosen: steps in order, over strided views of numbered buffers.
#pragma once

#include <functional>

#include "gradloom/core/tensor.h"

namespace gradloom {

enum class Place {
  Leaf,        // A tensor's own storage.
  Arena,       // Shares memory with the buffers that are dead while it lives.
  Persistent,  // Written by the setup steps and kept between runs.
  Slice,       // Holds one slice of the batch; each thread has its own copy.
  Tile,        // Never stored: a product hands it to its epilogue.
};

struct BufferInfo {
  Place place = Place::Arena;
  int64_t bytes = 0;
  Tensor leaf{};
  bool is_output = false;
  bool is_assembled = false;        // Its writers fill separate parts, in any order.
  bool is_invariant = false;        // Depends only on leaves that are neither fed nor written by this graph.
  bool holds_partial_sums = false;  // Of a sliced run: one equal part per lane.
  int64_t offset = 0;               // In bytes, within the memory of its place.
};

struct Operand {
  int buffer = -1;
  DType dtype = DType::Float32;
  Layout layout;
  int batch_axis = -1;  // In a sliced step: the axis that is cut, or -1 if every slice sees all of it.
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

// Either one kernel, or a map: a small program run at every index of one shape, which all its operands have. A map
// may write an element that it reads at the same index; the loads come first. Its reductions all fold the same axes.
struct Step {
  const OpDef* kernel = nullptr;
  Attrs attrs{};
  std::vector<Operand> inputs{}, outputs{};
  std::vector<Instruction> code{};
  std::vector<Result> results{};

  // A map over (rows, columns) of a product's output as that lies in memory, which is then a Tile buffer.
  std::shared_ptr<Step> epilogue{};
  // A buffer that the epilogue reads and whose memory its one output may take, if nothing reads it afterwards.
  int replaceable = -1;
  // Instead of computing the product, whose shape is the attribute "product shape", writes its weights to the
  // output in the backend's own format.
  bool packs_weights = false;
  // The second input's buffer holds packed weights; its layout is that of the original.
  bool has_packed_weights = false;
  // In a sliced step: its sums over the batch go to one partial result per lane, which lie one after another.
  bool sums_over_batch = false;
  bool is_setup = false;
  std::string name{};  // Of a named tensor that it computes.

  bool is_map() const { return kernel == nullptr; }
  bool reduces() const;
  const Shape& shape() const { return outputs[0].layout.shape; }
  std::string label() const;

  // These include the epilogue's operands, but not the tile between the two.
  Indices reads() const;
  Indices writes() const;
};

// Steps that run together on one slice of the batch after another, so that the values between them stay in cache.
// A lane is a share of the slices, which one thread carries and adds up. A thread that is ahead takes another's lanes.
struct SlicedRun {
  size_t first = 0, count = 0;
  int64_t batch = 0, slices = 0, lanes = 0, threads = 0;
};

struct Schedule {
  std::vector<BufferInfo> buffers;
  std::vector<Step> steps;
  std::vector<Operand> outputs;  // Row-major.
  std::vector<SlicedRun> sliced_runs;

  Operand new_operand(DType dtype, Layout dense);
  // Whether `operand` visits each element of its buffer once.
  bool covers_buffer(const Operand& operand) const;
};

// What a backend asks of the passes.
struct Target {
  bool optimizes = true;
  // Whether the backend can run this product with the epilogue that it carries.
  std::function<bool(const Step&)> takes_epilogue{};
  // An input of the epilogue that the backend can overwrite with the output as it goes, or -1. A residual sum then
  // touches one block of memory instead of two.
  std::function<int(const Step&)> replaceable_input{};
  // The size of this product's packed weights, or 0 to leave them as they are.
  std::function<int64_t(const Step&)> packed_bytes{};
  // The threads that can each carry a slice of the batch, or 0 not to slice, and the cache that each has to itself.
  int64_t threads = 0;
  int64_t cache_bytes = 0;
  // A dead buffer's memory is reused only once this many more bytes have died, so that a backend which runs
  // independent steps side by side does not find them waiting for each other's memory.
  int64_t arena_slack = 0;
};

Step copy_step(const Operand& source, const Operand& destination);
// The order of the axes in memory, outermost first.
Ints order_of(Arrangement arrangement, int64_t rank);

}  // namespace gradloom
