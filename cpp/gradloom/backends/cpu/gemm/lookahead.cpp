#include "gradloom/backends/cpu/gemm/lookahead.h"

namespace gradloom::cpu {

void Lookahead::add(const std::byte* start, int64_t bytes) {
  if (count_ < spans_.size() && bytes > 0) spans_[count_++] = {reinterpret_cast<const char*>(start), bytes};
}

int64_t Lookahead::bytes() const {
  int64_t total = 0;
  for (size_t i = 0; i < count_; ++i) total += spans_[i].bytes;
  return total;
}

void Lookahead::run_tiles(void (*tile)(const Block&), Block block, int64_t height, int64_t tiles, int64_t step) {
  const int64_t per_tile = block.depth / kRun * step;
  while (tiles > 0) {
    int64_t now = tiles;
    block.prefetch = reinterpret_cast<const char*>(block.b);
    block.prefetch_step = 0;
    if (count_ > 0) {
      Span& span = spans_[count_ - 1];
      now = std::min(tiles, ceil_div(span.bytes, per_tile));
      block.prefetch = span.start;
      block.prefetch_step = step;
      span.start += now * per_tile;
      if ((span.bytes -= now * per_tile) <= 0) --count_;
    }
    block.rows = now * height;
    tile(block);
    block.a_rows += block.rows;
    block.c_rows += block.rows;
    tiles -= now;
  }
}

RowStreams::RowStreams(const KernelStep& product, const ProductForm& form, bool epilogue_is_map)
    : rows_(form.rows()), columns_(form.columns), depth_(form.depth()) {
  constexpr int64_t kLeastFloats = 128 << 10;  // Less is probably in cache.
  if (form.parts.size() > 1 || form.c_items.count() > 1 || depth_ == 0) return;
  const ProductForm::Part& part = form.parts[0];
  if (!form.padding && part.a_depth.stride() == 1 && part.a_rows.stride() == depth_ && rows_ * depth_ >= kLeastFloats)
    streams_.push_back({0, byte_size(DType::Float32, depth_)});
  if (!epilogue_is_map || rows_ * columns_ < kLeastFloats) return;
  int operand = FinishOperands::kFirst;
  for (const Operand& input : product.epilogue->inputs) {
    if (input.buffer != product.outputs[0].buffer && input.layout.is_row_major())
      streams_.push_back({operand, byte_size(input.dtype, columns_)});
    ++operand;
  }
}

Lookahead RowStreams::past(const Frame& frame, Range m, Range n, Range k) const {
  Lookahead lookahead;
  const int64_t rows = std::min(m.size(), rows_ - m.end);
  if (streams_.empty() || rows <= 0) return lookahead;
  const auto all = static_cast<double>(columns_ * depth_);
  const double before = static_cast<double>(n.first * depth_ + k.first * n.size()) / all,
               share = static_cast<double>(k.size() * n.size()) / all;
  for (const auto& [operand, row_bytes] : streams_) {
    const auto bytes = static_cast<double>(rows * row_bytes);
    lookahead.add(frame.operands[operand] + m.end * row_bytes + static_cast<int64_t>(before * bytes),
                  static_cast<int64_t>(share * bytes));
  }
  return lookahead;
}

}  // namespace gradloom::cpu
