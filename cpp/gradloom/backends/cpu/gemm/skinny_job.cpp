// Matrix products with a few rows or columns. The large operand is read once, as it lies.
#include "gradloom/backends/cpu/gemm/product_form.h"
#include "gradloom/backends/cpu/maps/map_program.h"
#include "gradloom/ops/matmul.h"

namespace gradloom::cpu {
namespace {

constexpr int64_t kFewRows = 16, kLeastLength = 32;

struct Strides {
  int64_t row, column;
  Strides swapped() const { return {column, row}; }
};

// If the columns are the few, this is the transposed product.
struct Skinny {
  decltype(Kernels::skinny_by_rows) kernel;
  bool is_transposed;
  int64_t rows, columns, depth;
  Strides a, b, c;
};

std::optional<Skinny> skinny_form(const ProductForm& form, const Kernels& kernels) {
  const ProductForm::Part& part = form.parts[0];
  const Strides a{part.a_rows.inner_stride(), part.a_depth.inner_stride()},
      b{part.b_depth.inner_stride(), form.b_column_stride}, c{form.columns, 1};
  Skinny skinny = form.columns < form.rows() ? Skinny{nullptr,      true,        form.columns, form.rows(),
                                                      form.depth(), b.swapped(), a.swapped(),  c.swapped()}
                                             : Skinny{nullptr, false, form.rows(), form.columns, form.depth(), a, b, c};
  if (skinny.rows > kFewRows) return std::nullopt;
  if (skinny.a.column == 1 && skinny.b.row == 1 && skinny.depth >= kLeastLength * skinny.rows)
    skinny.kernel = kernels.skinny_by_dots;
  else if (skinny.rows <= kFewRows / 2 && skinny.b.column == 1 && skinny.c.column == 1 &&
           skinny.columns >= kLeastLength * skinny.rows)
    skinny.kernel = kernels.skinny_by_rows;
  // Neither kernel sums in blocks, so rounding would build up over a very long product.
  return skinny.kernel && skinny.depth <= 1 << 16 ? std::optional(skinny) : std::nullopt;
}

class SkinnyJob final : public Job {
 public:
  SkinnyJob(const KernelStep& step, ProductForm form, const Skinny& skinny, const Setting& setting)
      : form_(std::move(form)), skinny_(skinny) {
    const double cycles = static_cast<double>(form_.c_items.count() * skinny.columns * skinny.depth) *
                          (0.1 + static_cast<double>(skinny.rows) / 16);
    tasks_ = task_count(setting, cycles);
    // Long rows are read fastest, so a matrix is cut no finer than the threads require.
    const int64_t pieces = std::max(ceil_div(std::min(tasks_, setting.threads), form_.c_items.count()),
                                    ceil_div(skinny.columns, kMostSkinnySums / skinny.rows / 16 * 16));
    piece_columns_ =
        round_up(ceil_div(skinny.columns, round_up(pieces, pieces > setting.threads ? setting.threads : 1)), 16);
    pieces_ = ceil_div(skinny.columns, piece_columns_);
    if (!step.epilogue) return;
    epilogue_.emplace(step, setting.kernels, form_.columns,
                      skinny.is_transposed ? form_.columns : std::min(piece_columns_, form_.columns));
    workspace_bytes = byte_size(DType::Float32, element_count(step.shape()));
    scratch_bytes = epilogue_->scratch_bytes();
  }

  void run(const Frame& frame) const override {
    frame.for_each_range(form_.c_items.count() * pieces_, tasks_, [&](int64_t first, int64_t end, std::byte* scratch) {
      for (int64_t piece = first; piece < end; ++piece)
        run_piece(frame, piece / pieces_, piece % pieces_ * piece_columns_, scratch);
    });
  }

 private:
  void run_piece(const Frame& frame, int64_t item, int64_t start, std::byte* scratch) const {
    const auto& [kernel, is_transposed, rows, columns, depth, a, b, c] = skinny_;
    const int64_t count = std::min(piece_columns_, columns - start);
    float *left = frame.operand(0) + form_.a_items.at(item), *right = frame.operand(1) + form_.b_items.at(item);
    if (is_transposed) std::swap(left, right);
    float* const sums = (epilogue_ ? reinterpret_cast<float*>(frame.workspace) : frame.operand(2)) +
                        form_.c_items.at(item) + start * c.column;
    kernel({left, a.row, a.column}, {right + start * b.column, b.row, b.column}, {sums, c.row, c.column}, rows, count,
           depth);
    if (!epilogue_) return;
    if (is_transposed)
      epilogue_->run(frame.operands + FinishOperands::kFirst, sums, item * columns + start, count, 0, rows, scratch);
    else
      epilogue_->run(frame.operands + FinishOperands::kFirst, sums, item * rows, rows, start, count, scratch);
  }

  ProductForm form_;
  Skinny skinny_;
  int64_t tasks_, pieces_, piece_columns_;
  std::optional<BlockEpilogue> epilogue_;
};

}  // namespace

JobPtr skinny_product_job(const KernelStep& step, const Setting& setting) {
  if (step.op != &kMatmul || step.has_packed_weights || step.sums_over_batch) return nullptr;
  ProductForm form(step);
  const auto skinny = skinny_form(form, setting.kernels);
  return skinny ? std::make_unique<SkinnyJob>(step, std::move(form), *skinny, setting) : nullptr;
}

}  // namespace gradloom::cpu
