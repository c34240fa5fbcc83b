// A map's instructions, compiled to calls of vector loops over one tile of its shape at a time.
#pragma once

#include <array>

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

// The most elements in a tile: enough to hide the calls, and few enough that a program's values stay in level 1.
inline constexpr int64_t kTileElements = 1024;
// Room for a tile of int64. The odd size keeps tiles from sharing cache sets.
inline constexpr int64_t kSlotBytes = kTileElements * 8 + 320;
inline constexpr size_t kMaxMapOperands = 32, kMaxMapValues = 176;

constexpr int64_t held_size(DType dtype) { return is_integer(dtype) ? 8 : 4; }

class MapProgram {
 public:
  // What one thread remembers from tile to tile.
  struct State {
    std::byte* slots;
    std::array<MapValue, kMaxMapValues> values;
    // Where each input was last copied from, and how much: a broadcast operand is often the same again.
    std::array<std::pair<const std::byte*, int64_t>, kMaxMapOperands> copied;
    // Stretches of `upcoming_bytes` that a later tile will use. They are fetched bit by bit between this tile's loops.
    std::array<const std::byte*, kMaxMapOperands> upcoming;
    int64_t upcoming_count = 0, upcoming_bytes = 0;
  };

  // Tiles span the last two axes of the map, which has at least two, and have at most `tile_rows` rows.
  MapProgram(const MapStep& map, const Kernels& kernels, int64_t tile_rows);

  int64_t scratch_bytes() const { return slot_count_ * kSlotBytes; }
  size_t loop_count() const { return calls_.size(); }
  double cycles_per_element() const { return cycles_; }

  void start(State& state, std::byte* scratch) const;
  // `operands` point at the tile's first element in each input, then in each output. Reductions are not stored.
  void run_tile(State& state, std::byte* const* operands, int64_t rows, int64_t columns) const;
  // The last tile's values for an output that is a reduction.
  const MapValue& result(const State& state, size_t output) const { return state.values[outputs_[output].value]; }

 private:
  struct Access {
    DType dtype;
    int64_t row_stride, column_stride;
    CopyFunction copy;
    int value = -1, slot = -1;
    bool is_direct = true;  // The program may use the operand's own memory for a tile that is contiguous there.
    bool is_uniform = false, is_reduced = false;

    bool is_contiguous(int64_t rows, int64_t columns) const {
      return is_direct && column_stride == 1 && (rows == 1 || row_stride == columns);
    }
  };

  struct Call {
    MapFunction function = nullptr;
    const OpDef* formula = nullptr;  // Without a function: evaluated element by element.
    std::array<int, 3> args{};
    int value = -1, slot = -1;
    DType operand_dtype = DType::Float32;  // For the formula.
    int output = -1;                       // Written in place of the slot where that is contiguous.
  };

  struct Constant {
    int value, slot;
    Scalar scalar;
  };

  int add_value(DType dtype, bool is_uniform);
  int add_call(MapFunction function, DType dtype, const Indices& args, const OpDef* formula = nullptr);
  int rounded(int value, DType dtype);
  int converted(int value, DType dtype);
  int compile(const MapStep& map, int index, const Indices& values, const std::vector<bool>& is_absorbed);
  int compile_pair(const MapStep& map, const Instruction& outer, const Indices& values);
  int compile_choice(const MapStep& map, const Instruction& where, const Indices& values);
  void skip_conversions(Access& output) const;
  void drop_unused_calls();
  void assign_slots(const MapStep& map);
  void evaluate_slowly(const Call& call, const State& state, void* out, int64_t count) const;

  const Kernels& kernels_;
  std::vector<DType> dtypes_;
  std::vector<bool> is_uniform_;  // The same throughout a tile, so held as one vector.
  std::vector<Access> inputs_, outputs_;
  std::vector<Constant> constants_;
  std::vector<Call> calls_;
  int slot_count_ = 0;
  bool is_plain_copy_ = false;
  double cycles_ = 0;
};

// A map over a product's (rows, columns), run block by block while the product's sums are in cache.
class MapEpilogue {
 public:
  // The sums' rows will lie `sums_stride` floats apart. Blocks have `block_columns` columns or fewer.
  MapEpilogue(const KernelStep& product, const Kernels& kernels, int64_t sums_stride, int64_t block_columns);

  int64_t scratch_bytes() const { return program_.scratch_bytes(); }
  // `operands` are the epilogue's.
  void run(std::byte* const* operands, float* sums, int64_t first_row, int64_t rows, int64_t first_column,
           int64_t columns, std::byte* scratch) const;

 private:
  struct Stride {
    int64_t row_bytes, column_bytes;
    bool is_sums, is_streamed = false;
  };

  int64_t tile_columns_, tile_rows_;
  MapStep map_;
  MapProgram program_;
  std::vector<Stride> strides_;
};

}  // namespace gradloom::cpu
