// What the ways that skip zeros share.
#pragma once

#include "gradloom/backends/cpu/gemm/config.h"
#include "gradloom/backends/cpu/maps/map_program.h"

namespace gradloom::cpu {

// A product that multiplies only the nonzeros of one operand.
class SparseWay : public Job {
 public:
  // As a share of the dense product's. It comes from samples at fixed places, so equal operands take the same path.
  double sampled_cost(const Frame& frame) const;

 protected:
  // The sparse operand is `values`, of `rows` by `columns`.
  SparseWay(const SparseConfig& config, const Setting& setting, MatrixPair::Matrix values, int64_t rows,
            int64_t columns);

  void copy(const Grid& from, const Grid& to, int64_t rows, int64_t columns) const {
    kernels_.load[static_cast<int>(DType::Float32)](from, to, rows, columns);
  }

  template <class Element>
  int64_t take(int64_t count) {
    return reserve(scratch_bytes, count * sizeof(Element));
  }
  int64_t take_entries(int64_t count) { return take<SparseEntry>(count + kMaxWidth); }
  template <class Element = float>
  static Element* at(std::byte* scratch, int64_t offset) {
    return reinterpret_cast<Element*>(scratch + offset);
  }

  // Blocks of sums will have at most `columns` columns, and rows that lie `stride` apart.
  void prepare_results(const KernelStep& step, const GemmProblem& problem, int64_t stride, int64_t columns);
  // Stores the sums for these rows and columns of the output, or gives them to the epilogue.
  void write_results(const Frame& frame, float* sums, Range m, Range n, std::byte* scratch) const;

  const Kernels& kernels_;
  const SparseConfig config_;
  const MatrixPair::Matrix values_;
  const int64_t rows_, columns_;
  const MapFunction add_;

 private:
  std::optional<MapEpilogue> epilogue_;
  int64_t epilogue_room_ = 0, sums_stride_ = 0, output_stride_ = 0;
  bool sums_over_batch_ = false;
};

// Calls body(from, to, rows, columns) for the pieces of a block of b, whose `depth` rows were packed for `tile`.
void for_each_packed_piece(const Tile& tile, float* b, int64_t depth, Range k, Range n, const Grid& to,
                           const auto& body) {
  const int64_t nr = tile.nr, together = tile.is_plain() ? 1 : kKR;
  for (int64_t column = n.first; column < n.end;) {
    const int64_t within = column % nr, count = std::min(nr - within, n.end - column);
    for (int64_t row = k.first; row < std::min(k.first + together, k.end); ++row) {
      const int64_t phase = row % together;
      float *const corner = b + (column - within) * depth + (row - phase) * nr + within * together + phase,
                   *const out = static_cast<float*>(to.data) + (row - k.first) * to.row_stride + column - n.first;
      body(Grid{corner, nr * together, together}, Grid{out, to.row_stride * together, 1},
           ceil_div(k.end - row, together), count);
    }
    column += count;
  }
}

// 0, step, 2 * step and so on.
std::vector<int32_t> rows_at_every(int64_t step, int64_t count);

using SparseWayMaker = std::unique_ptr<SparseWay>(const KernelStep& step, const GemmProblem& problem, const Tile& tile,
                                                  const SparseConfig& config, const Setting& setting);
SparseWayMaker sparse_matmul, sparse_convolution, sparse_filter_gradient;

// The operands of a filter's gradient. Line y of the sparse one meets the dense one's lines from y - dense.top on.
struct GradientOperands {
  GradientOperands(const GemmProblem& problem, bool is_transposed);
  PaddedImages sparse, dense;
};

}  // namespace gradloom::cpu
