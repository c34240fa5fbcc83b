#include "gradloom/backends/cpu/maps/map_job.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "gradloom/backends/cpu/maps/map_program.h"
#include "gradloom/passes/map_shapes.h"

namespace gradloom::cpu {
namespace {

// A row this long is a tile by itself, which spares copying operands whose rows are not adjacent.
constexpr int64_t kLongRow = 192;
// One accumulator takes at most this many tiles, which bounds the rounding error of a long sum.
constexpr int64_t kMostTilesPerSum = 1024;
constexpr int64_t kTransposedTileSide = 32, kPlainTileElements = 8192;
// Operands with fewer in all are probably in cache.
constexpr int64_t kPrefetchedElements = 96 << 10;

using Addresses = std::array<std::byte*, kMaxMapOperands>;

struct Tiling {
  MapStep map;
  int64_t rows, columns;
};

// The axis other than the last along which some operand is contiguous and the last is not, or -1.
int64_t transposed_axis(const MapStep& map) {
  for (const auto* operands : {&map.inputs, &map.outputs}) {
    for (const Operand& operand : *operands) {
      const Ints& strides = operand.layout.strides;
      const auto unit = std::ranges::find(strides, 1);
      if (std::abs(strides.back()) > 1 && unit != strides.end()) return unit - strides.begin();
    }
  }
  return -1;
}

// Whether the map does nothing but fold rows that lie one after another in memory. Its tiles are then never copied.
bool folds_plain_rows(const MapStep& map) {
  if (map.code.size() != 1 || map.inputs.size() != 1 || map.outputs.size() != 1 || !map.reduces()) return false;
  const auto strides = map.inputs[0].layout.strides.rbegin();
  return map.inputs[0].dtype == DType::Float32 && map.inputs[0].buffer != map.outputs[0].buffer && strides[0] == 1 &&
         strides[1] == map.shape().back() && map.outputs[0].layout.strides.back() == 0;
}

Tiling tiling_of(MapStep map) {
  normalize_map(map);
  if (map.shape().size() == 1) reshape_map(map, {1, map.shape()[0]});
  const int64_t rank = std::ssize(map.shape()), length = map.shape().back();
  const int64_t transposed = map.reduces() || element_count(map.shape()) == length ? -1 : transposed_axis(map);
  if (transposed >= 0) {
    Ints axes = first_axes(rank);
    std::rotate(axes.begin() + transposed, axes.begin() + transposed + 1, axes.end() - 1);
    permute_map(map, axes);
  }
  const int64_t height = map.shape()[rank - 2];
  if (length >= kLongRow && folds_plain_rows(map)) {
    const int64_t columns = std::min(length, kPlainTileElements);
    return {std::move(map), std::min(height, kPlainTileElements / columns), columns};
  }
  if (transposed < 0 && length >= kLongRow)
    return {std::move(map), 1,
            std::min(length, round_up(ceil_div(length, ceil_div(length, kTileElements)), kMaxWidth))};
  const int64_t columns =
      transposed < 0 ? length : std::min(length, kTileElements / std::min(height, kTransposedTileSide));
  return {std::move(map), std::min(height, kTileElements / columns), columns};
}

Layout without_repeats(Layout layout) {
  for (int64_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.strides[axis] == 0) layout.shape[axis] = 1;
  }
  return layout;
}

// The input that holds the factors of a `sum_if`, if the map is one and they lie densely like its results; or -1.
int factors_of_sum(const MapStep& map) {
  if (map.outputs.size() != 1 || !map.reduces() || map.sums_over_batch) return -1;
  const Instruction& term = map.code[map.results[0].value];
  if (map.results[0].combine->name != "add" || !term.op || term.op->name != "chain") return -1;
  const Instruction& factor = map.code[term.args[0]];
  if (factor.kind != Instruction::Kind::Load || factor.dtype != DType::Float32) return -1;
  const Layout results = without_repeats(map.outputs[0].layout);
  const bool is_alike = map.inputs[factor.args[0]].layout.strides == results.strides;
  return is_alike && results.is_dense_in(results.order()) ? factor.args[0] : -1;
}

class MapJob final : public Job {
 public:
  MapJob(const Tiling& tiling, const Setting& setting)
      : program_(tiling.map, setting.kernels, tiling.rows),
        tile_rows_(tiling.rows),
        tile_columns_(tiling.columns),
        input_count_(tiling.map.inputs.size()),
        sums_over_batch_(tiling.map.sums_over_batch),
        factors_(factors_of_sum(tiling.map)),
        result_count_(without_repeats(tiling.map.outputs[0].layout).count()) {
    const MapStep& map = tiling.map;
    const int64_t rank = std::ssize(map.shape());
    height_ = map.shape()[rank - 2];
    length_ = map.shape()[rank - 1];
    std::vector<bool> is_folded(rank);
    for (size_t i = 0; i < map.outputs.size(); ++i) {
      if (!map.results[i].combine) continue;
      add_reduction(map, i, setting.kernels);
      for (int64_t axis = 0; axis < rank; ++axis) is_folded[axis] = map.outputs[i].layout.strides[axis] == 0;
    }
    folds_rows_ = is_folded[rank - 2];
    folds_columns_ = is_folded[rank - 1];
    // The kept axes go outside, so that the tiles of one result follow each other.
    for (const bool folded : {false, true}) {
      for (int64_t axis = 0; axis < rank; ++axis) {
        if (is_folded[axis] == folded) (folded ? tiles_per_unit_ : units_) *= add_loop(map, axis);
      }
    }
    // One loop reads and writes memory at once. Several take turns, and leave it idle unless the next tile is
    // prefetched.
    const bool tiles_follow = tile_rows_ == 1 || height_ > tile_rows_;
    const int64_t operands = std::ssize(map.inputs) + std::ssize(map.outputs);
    if (program_.loop_count() > 1 && tiles_follow && element_count(map.shape()) * operands >= kPrefetchedElements)
      find_streams(map);
    tasks_ = task_count(setting, program_.cycles_per_element() * static_cast<double>(element_count(map.shape())));
    // Few results, or long sums, are split into parts that are combined at the end.
    const int64_t parts_for_threads = units_ < 2 * tasks_ && units_ % tasks_ != 0 ? tasks_ : 1;
    parts_ = std::min(std::max(parts_for_threads, ceil_div(tiles_per_unit_, kMostTilesPerSum)), tiles_per_unit_);
    part_bytes_ = (folds_rows_ ? 1 : tile_rows_) * (folds_columns_ ? 1 : tile_columns_) * 8;
    workspace_bytes = parts_ > 1 ? units_ * parts_ * std::ssize(reductions_) * part_bytes_ : 0;
    scratch_bytes = program_.scratch_bytes() + (std::ssize(reductions_) + 1) * kSlotBytes;
  }

  void run(const Frame& frame) const override {
    if (factors_ >= 0 &&
        std::all_of(frame.operand(factors_), frame.operand(factors_) + result_count_, std::logical_not())) {
      std::fill_n(frame.operand(input_count_), result_count_, 0.0f);
      return;
    }
    frame.for_each_range(units_ * parts_, tasks_, [&](int64_t first, int64_t end, std::byte* scratch) {
      run_parts(frame, first, end, scratch);
    });
    if (parts_ == 1) return;
    frame.for_each_range(units_, units_ >= 16 ? tasks_ : 1, [&](int64_t first, int64_t end, std::byte* scratch) {
      for (int64_t unit = first; unit < end; ++unit) combine_parts(frame, unit, scratch);
    });
  }

 private:
  struct Loop {
    int64_t count;
    std::vector<int64_t> bytes;  // How far each operand moves.
  };

  struct Reduction {
    size_t output;
    MapFunction combine;
    FoldFunction fold;
    CopyFunction load, store;
    int64_t item_bytes, row_stride, column_stride;
  };

  // A place in the loops.
  struct Cursor {
    Addresses operands;
    std::array<int64_t, kMaxRank * 2> index;
  };

  int64_t add_loop(const MapStep& map, int64_t axis) {
    const int64_t from_end = std::ssize(map.shape()) - axis, step = from_end == 1   ? tile_columns_
                                                                    : from_end == 2 ? tile_rows_
                                                                                    : 1;
    if (from_end <= 2) (from_end == 1 ? column_loop_ : row_loop_) = loops_.size();
    Loop& loop = loops_.emplace_back(Loop{ceil_div(map.shape()[axis], step)});
    for (const auto* operands : {&map.inputs, &map.outputs}) {
      for (const Operand& operand : *operands)
        loop.bytes.push_back(byte_size(operand.dtype, operand.layout.strides[axis] * step));
    }
    return loop.count;
  }

  void find_streams(const MapStep& map) {
    size_t index = 0;
    for (const auto* operands : {&map.inputs, &map.outputs}) {
      for (const Operand& operand : *operands) {
        const auto strides = operand.layout.strides.rbegin();
        const bool tile_is_one_stretch =
            strides[0] == 1 && (tile_rows_ == 1 ? strides[1] != 0 || height_ == 1 : strides[1] == length_);
        if (operand.dtype == DType::Float32 && tile_is_one_stretch) streams_.push_back(index);
        ++index;
      }
    }
  }

  void add_reduction(const MapStep& map, size_t output, const Kernels& kernels) {
    const Operand& operand = map.outputs[output];
    const std::string_view name = map.results[output].combine->name;
    const bool on_integers = is_integer(operand.dtype);
    const auto strides = operand.layout.strides.rbegin();
    reductions_.push_back({output, find_named(on_integers ? kernels.integer_maps : kernels.float_maps, name),
                           find_named(on_integers ? kernels.integer_folds : kernels.float_folds, name),
                           kernels.load[static_cast<int>(operand.dtype)],
                           kernels.store[static_cast<int>(operand.dtype)], held_size(operand.dtype), strides[1],
                           strides[0]});
  }

  void seek(Cursor& cursor, const Frame& frame, int64_t tile) const {
    std::copy_n(frame.operands, loops_[0].bytes.size(), cursor.operands.begin());
    for (size_t level = loops_.size(); level-- > 0;) {
      cursor.index[level] = 0;
      if (tile == 0) continue;
      move(cursor, level, tile % loops_[level].count);
      tile /= loops_[level].count;
    }
  }

  void move(Cursor& cursor, size_t level, int64_t steps) const {
    cursor.index[level] += steps;
    const std::vector<int64_t>& bytes = loops_[level].bytes;
    for (size_t i = 0; i < bytes.size(); ++i) cursor.operands[i] += bytes[i] * steps;
  }

  void step_on(Cursor& cursor) const {
    for (size_t level = loops_.size(); level-- > 0;) {
      if (cursor.index[level] + 1 < loops_[level].count) return move(cursor, level, 1);
      if (cursor.index[level] > 0) move(cursor, level, -cursor.index[level]);
    }
  }

  int64_t rows_at(const Cursor& cursor) const {
    return std::min(tile_rows_, height_ - cursor.index[row_loop_] * tile_rows_);
  }
  int64_t columns_at(const Cursor& cursor) const {
    return std::min(tile_columns_, length_ - cursor.index[column_loop_] * tile_columns_);
  }
  int64_t first_tile_of(int64_t part) const {
    return parts_ == 1 ? part * tiles_per_unit_
                       : part / parts_ * tiles_per_unit_ + Frame::shard_start(tiles_per_unit_, parts_, part % parts_);
  }
  std::byte* accumulator(std::byte* scratch, size_t reduction) const {
    return scratch + program_.scratch_bytes() + reduction * kSlotBytes;
  }
  std::byte* saved_part(const Frame& frame, int64_t part, size_t reduction) const {
    return frame.workspace + (part * reductions_.size() + reduction) * part_bytes_;
  }

  static void combine(const Reduction& reduction, void* out, const void* a, const void* b, int64_t count) {
    reduction.combine(out, {a, -1}, {b, -1}, {b, -1}, count);
  }

  void run_parts(const Frame& frame, int64_t first, int64_t end, std::byte* scratch) const {
    MapProgram::State state;
    program_.start(state, scratch);
    Cursor cursor, next;
    seek(cursor, frame, first_tile_of(first));
    if (!streams_.empty()) seek(next, frame, first_tile_of(first));
    for (int64_t part = first; part < end; ++part) {
      const int64_t tiles = first_tile_of(part + 1) - first_tile_of(part);
      int64_t most_rows = 0, most_columns = 0;
      for (int64_t tile = 0; tile < tiles; ++tile) {
        int64_t rows = rows_at(cursor), columns = columns_at(cursor);
        state.upcoming_count = std::ssize(streams_);
        state.upcoming_bytes = rows * columns * sizeof(float);
        if (!streams_.empty()) step_on(next);
        for (size_t i = 0; i < streams_.size(); ++i) state.upcoming[i] = next.operands[streams_[i]];
        program_.run_tile(state, cursor.operands.data(), rows, columns);
        // Long rows fold at once, which spares the accumulator's traffic.
        const bool folds_now = folds_columns_ && (folds_rows_ || tile_rows_ == 1 || length_ >= kLongRow);
        const int64_t folded = folds_now ? std::exchange(columns, 1) * (folds_rows_ ? std::exchange(rows, 1) : 1) : 0;
        // Tiles differ in their rows or, if they have one row, in their columns: a smaller is a prefix of a larger.
        const int64_t filled = std::min(most_rows * most_columns, rows * columns);
        most_rows = std::max(most_rows, rows);
        most_columns = std::max(most_columns, columns);
        for (size_t i = 0; i < reductions_.size(); ++i) {
          const Reduction& reduction = reductions_[i];
          const auto* values = static_cast<const std::byte*>(program_.result(state, reduction.output).data);
          std::byte* const total = accumulator(scratch, i);
          alignas(8) std::byte numbers[kPlainTileElements / kLongRow * 8];
          if (folds_now) reduction.fold(numbers, std::exchange(values, numbers), rows, folded);
          if (tiles > 1) {
            combine(reduction, total, total, values, filled);
            if (const int64_t rest = rows * columns - filled)
              std::memcpy(total + filled * reduction.item_bytes, values + filled * reduction.item_bytes,
                          rest * reduction.item_bytes);
          }
          if (tile + 1 == tiles)
            finish_part(frame, cursor, part, i, tiles > 1 ? total : values, most_rows, most_columns, scratch);
        }
        step_on(cursor);
      }
    }
  }

  void finish_part(const Frame& frame, const Cursor& cursor, int64_t part, size_t index, const std::byte* values,
                   int64_t rows, int64_t columns, std::byte* scratch) const {
    const Reduction& reduction = reductions_[index];
    std::byte* const total = accumulator(scratch, index);
    const int64_t row_bytes = columns * reduction.item_bytes;
    if (folds_columns_ && (folds_rows_ ? rows : 1) * columns > 1) {
      reduction.fold(total, values, folds_rows_ ? 1 : rows, folds_rows_ ? rows * columns : columns);
      values = total;
      columns = 1;
    } else {
      for (; folds_rows_ && rows > 1; rows -= rows / 2, values = total) {  // The lower half takes in the upper.
        if (values != total && rows % 2)
          std::memcpy(total + rows / 2 * row_bytes, values + rows / 2 * row_bytes, row_bytes);
        combine(reduction, total, values, values + (rows - rows / 2) * row_bytes, rows / 2 * columns);
      }
    }
    if (parts_ > 1)
      std::memcpy(saved_part(frame, part, index), values, (folds_rows_ ? 1 : rows) * columns * reduction.item_bytes);
    else
      store(frame, cursor, reduction, values, scratch);
  }

  void combine_parts(const Frame& frame, int64_t unit, std::byte* scratch) const {
    Cursor cursor;
    seek(cursor, frame, unit * tiles_per_unit_);
    const int64_t count = (folds_rows_ ? 1 : rows_at(cursor)) * (folds_columns_ ? 1 : columns_at(cursor));
    for (size_t i = 0; i < reductions_.size(); ++i) {
      const auto part = [&](int64_t number) { return saved_part(frame, unit * parts_ + number, i); };
      for (int64_t gap = 1; gap < parts_; gap *= 2) {
        for (int64_t left = 0; left + gap < parts_; left += 2 * gap)
          combine(reductions_[i], part(left), part(left), part(left + gap), count);
      }
      store(frame, cursor, reductions_[i], part(0), scratch);
    }
  }

  void store(const Frame& frame, const Cursor& cursor, const Reduction& reduction, const std::byte* values,
             std::byte* scratch) const {
    int64_t rows = folds_rows_ ? 1 : rows_at(cursor), columns = folds_columns_ ? 1 : columns_at(cursor);
    Grid output{cursor.operands[input_count_ + reduction.output], reduction.row_stride, reduction.column_stride};
    if (columns == 1) {
      std::swap(rows, columns);
      std::swap(output.row_stride, output.column_stride);
    }
    if (sums_over_batch_ && frame.accumulates) {
      std::byte* const sum = accumulator(scratch, reductions_.size());
      reduction.load(output, {sum, columns, 1}, rows, columns);
      combine(reduction, sum, sum, values, rows * columns);
      values = sum;
    }
    reduction.store({const_cast<std::byte*>(values), columns, 1}, output, rows, columns);
  }

  MapProgram program_;
  int64_t tile_rows_, tile_columns_, height_, length_;
  size_t input_count_, row_loop_ = 0, column_loop_ = 0;
  bool sums_over_batch_;
  int factors_;
  int64_t result_count_;
  std::vector<Loop> loops_;
  std::vector<size_t> streams_;  // The operands to prefetch.
  std::vector<Reduction> reductions_;
  bool folds_rows_, folds_columns_;
  // A unit is the tiles that fold into one tile of results.
  int64_t units_ = 1, tiles_per_unit_ = 1, parts_, part_bytes_, tasks_;
};

}  // namespace

JobPtr map_job(const MapStep& step, const Setting& setting) {
  return std::make_unique<MapJob>(tiling_of(step), setting);
}

}  // namespace gradloom::cpu
