// Every product, whether a matrix product, a convolution or one of its gradients, in one form:
//
//   c[c_rows[m] + n] = sum over k of a[a_rows[m] + a_depth[k]] * b[b_depth[k] + n * b_column_stride]
#pragma once

#include "gradloom/backends/cpu/runtime/job.h"

namespace gradloom::cpu {

// The offsets of the indices of a few nested loops, outermost first.
class Offsets {
 public:
  struct Loop {
    int64_t count, stride;
  };

  Offsets(const std::vector<Loop>& loops = {}, int64_t base = 0);

  int64_t count() const { return count_; }
  // The step between all neighbours, if there is one.
  std::optional<int64_t> stride() const;
  int64_t inner_stride() const { return loops_.back().stride; }
  // Whether, from a multiple of kRun on, every kRun offsets are neighbours.
  bool has_runs() const { return inner_stride() == 1 && (loops_.size() == 1 || loops_.back().count % kRun == 0); }
  int64_t at(int64_t index) const;
  // `count` offsets from `first` on: from the table if there is one, else written to `room`.
  const int64_t* range(int64_t first, int64_t count, int64_t* room) const;
  // Appends numbers that determine the offsets.
  void describe(Ints& numbers) const;
  // Keeps all offsets, unless there are very many.
  void tabulate();

 private:
  std::vector<Loop> loops_;
  int64_t base_, count_ = 1;
  Ints table_;
};

// Channels-last images with a border of zeros, which spares the kernels any test for the edge.
struct PaddedImages {
  int64_t batch, height, width, channels;
  int64_t top, left, padded_height, padded_width;

  bool is_needed() const { return padded_height > height || padded_width > width; }
  int64_t row_size() const { return padded_width * channels; }
  int64_t image_size() const { return padded_height * row_size(); }
  // Fills the rows from `first` to `end`, counted over all unpadded images, and the border beside them.
  void fill(const Kernels& kernels, const float* images, float* padded, int64_t first, int64_t end) const;
};

struct Range {
  int64_t first, end;

  int64_t size() const { return end - first; }
  // Empty, and still within this range, if the two do not meet.
  Range within(Range other) const {
    const int64_t start = std::clamp(other.first, first, end);
    return {start, std::clamp(other.end, start, end)};
  }
  bool operator==(const Range&) const = default;
};

// Rows that meet nothing but an image's top or bottom padding outside a range of the depth. On small images that is
// much of a convolution's work, and it is skipped.
struct Band {
  Range rows, depth;
};

struct ProductForm {
  // The gradient of a strided convolution's input has one part per position within a stride; others have one in all.
  struct Part {
    Offsets a_rows, a_depth, b_depth, c_rows;
    std::vector<Band> bands{};  // Empty, or covering all rows in order.
  };

  explicit ProductForm(const KernelStep& step);

  int64_t rows() const { return parts[0].a_rows.count(); }
  int64_t depth() const { return parts[0].a_depth.count(); }

  std::vector<Part> parts;
  int64_t columns = 0, b_column_stride = 1;
  // Where each matrix of a batch, or each group of a convolution, starts.
  Offsets a_items, b_items, c_items;
  bool is_grouped = false;
  // A depthwise convolution: a has a column per channel too.
  bool is_channelwise = false;
  std::optional<PaddedImages> padding;  // What a is read from, if not the first operand itself.
};

// An epilogue that the tile kernels can apply in registers, as indices into Frame::operands; -1 where a part is absent.
struct FinishOperands {
  static constexpr int kFirst = 3;  // The epilogue's operands follow the product's own two inputs and output.
  int output = 2, addend = -1, bias = -1, gate = -1;
  bool relu = false;

  static std::optional<FinishOperands> of(const KernelStep& product);
};

// Null unless the step is a matrix product with very few rows or columns, which is best done without packing.
JobPtr skinny_product_job(const KernelStep& step, const Setting& setting);

// The dense job of a step, wrapped so that it skips the zeros of a sparse operand, if that could pay.
JobPtr skipping_zeros(JobPtr dense, const KernelStep& step, const Setting& setting);

// The side of the output tiles, 2 or 4, with which Winograd's method would run this convolution once its weights are
// packed; 0 if it would not.
int64_t winograd_tile(const KernelStep& step, const Setting& setting);
JobPtr winograd_job(const KernelStep& step, const Setting& setting);
JobPtr winograd_pack_job(const KernelStep& step, const Setting& setting);

}  // namespace gradloom::cpu
