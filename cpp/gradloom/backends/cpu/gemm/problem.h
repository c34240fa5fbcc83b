// Every product, whether a matrix product, a convolution or one of its gradients, as GEMMs of M x K by K x N:
//
//   c[c_rows[i] + j] = sum over p of a[a_rows[i] + a_columns[p]] * b[b_rows[p] + j * b_column_stride]
#pragma once

#include "gradloom/backends/cpu/gemm/offsets.h"
#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

// How an input is stored: as float32, or narrower.
struct ElementType {
  explicit ElementType(DType given) : dtype(given), bytes(byte_size(given, 1)) {}

  bool is_narrow() const { return dtype != DType::Float32; }
  std::byte* at(std::byte* start, int64_t offset) const { return start + offset * bytes; }
  const OperandKernels& kernels_in(const Kernels& kernels) const;
  // Copies such elements to floats.
  CopyFunction loader_in(const Kernels& kernels) const { return kernels.load[static_cast<int>(dtype)]; }

  DType dtype;
  int64_t bytes;
};

// Channels-last images with a border of zeros, which spares the kernels any test for the edge.
struct PaddedImages {
  int64_t batch, height, width, channels;
  int64_t top, left, padded_height, padded_width;

  bool is_needed() const { return padded_height > height || padded_width > width; }
  int64_t row_size() const { return padded_width * channels; }
  int64_t image_size() const { return padded_height * row_size(); }
  int64_t bytes() const { return byte_size(DType::Float32, batch * image_size()); }
  int64_t lines() const { return batch * padded_height; }
};

// Rows that meet nothing but an image's top or bottom padding outside a range of K. On small images that is much of a
// convolution's work, and it is skipped.
struct Band {
  Range m, k;
};

// An epilogue that micro-kernels can apply in registers, as indices into Frame::operands; -1 where a part is absent.
struct EpilogueOperands {
  static constexpr int kFirst = 3;  // The epilogue's operands follow the product's own two inputs and output.
  int output = 2, addend = -1, bias = -1, gate = -1;
  bool relu = false;

  static std::optional<EpilogueOperands> of(const KernelStep& product);
};

struct GemmProblem {
  enum class Kind { Matmul, BatchedMatmul, Convolution };

  // The gradient of a strided convolution's input has one part per position within a stride; others have one in all.
  struct Part {
    Offsets a_rows, a_columns, b_rows, c_rows;
    std::vector<Band> bands{};  // Empty, or covering all rows in order.
  };

  // A convolution with no stride, dilation or groups, or one of its gradients. That of the input is itself such a
  // convolution, with the filters turned round.
  struct Plain {
    bool is_turned;
    int64_t filter_height, filter_width;
    PaddedImages images;    // The first operand.
    int64_t height, width;  // Of the result or, for the filter's gradient, of the second operand.
    int64_t whole_batch;    // Before a region cut it into slices.
  };

  explicit GemmProblem(const KernelStep& step);

  int64_t m() const { return parts[0].a_rows.count(); }
  int64_t k() const { return parts[0].a_columns.count(); }
  // Of a convolution's first part: where its windows start in a, and the offsets within one.
  const Offsets& pixels() const { return is_filter_gradient ? parts[0].a_columns : parts[0].a_rows; }
  const Offsets& taps() const { return is_filter_gradient ? parts[0].a_rows : parts[0].a_columns; }
  // How many GEMMs there are.
  int64_t count() const { return c_items.count() * std::ssize(parts); }

  Kind kind = Kind::Convolution;
  std::vector<Part> parts;
  int64_t n = 0, b_column_stride = 1;
  // Where each matrix of a batch, or each group of a convolution, starts.
  Offsets a_items, b_items, c_items;
  bool is_grouped = false, is_filter_gradient = false;
  // A depthwise convolution: a has a column per channel too.
  bool is_channelwise = false;
  std::optional<PaddedImages> padding;  // What a is read from, if not the first operand itself.
  std::optional<Plain> plain;

  ElementType a_type, b_type;
  bool b_is_packed;  // By an earlier step, and then as float32 whatever its type.
  bool sums_over_batch, has_epilogue, is_for_training;
  // Absent if the epilogue is a general map, for which the sums go to scratch memory first.
  std::optional<EpilogueOperands> register_epilogue;
};

// A matmul's operands by their strides. Transposed, it is c' = b' a': its a is then the problem's b.
struct MatrixPair {
  struct Matrix {
    int operand;  // In Frame::operands.
    ElementType type;
    int64_t row_stride, column_stride;

    // The matrix from this row and column on, `item` elements into the operand.
    Grid from(const Frame& frame, int64_t row, int64_t column, int64_t item = 0) const {
      return {type.at(frame.operands[operand], item + row * row_stride + column * column_stride), row_stride,
              column_stride};
    }
  };

  MatrixPair(const GemmProblem& problem, bool is_transposed);

  int64_t m, n, k;
  Matrix a, b;
};

// A row length of at least `floats` that is an odd number of cache lines, which keeps rows out of each other's sets.
inline int64_t staggered(int64_t floats) { return round_up(floats, kMaxWidth) | kMaxWidth; }

}  // namespace gradloom::cpu
