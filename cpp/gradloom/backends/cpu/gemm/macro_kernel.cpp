#include "gradloom/backends/cpu/gemm/macro_kernel.h"

namespace gradloom::cpu {
namespace {

// Multiplies by `panels` panels of `n` columns each, and leaves `args` at the panel after these.
void multiply_panels(const Tile& tile, GemmArgs& args, int64_t panels, int64_t n, int64_t panel_stride,
                     Prefetcher* prefetcher, int64_t bytes_per_panel) {
  const Kernels& kernels = *tile.kernels;
  const int64_t kind = (n - 1) / kernels.width, m = args.m, nr = tile.nr;
  const int64_t mr = kernels.mr[kind], tiles = ceil_div(m, mr);
  // A last tile of very few rows would leave the multipliers idle, so the last two share their rows evenly.
  const int64_t tail = m == tiles * mr ? 0 : m - std::max<int64_t>(tiles - 2, 0) * mr,
                lower = tail > mr ? tail / 2 : tail, upper = tail - lower;
  const int64_t full_tiles = tiles - (lower > 0) - (upper > 0);
  const AAccess access = args.k == 0 || args.k % kKR != 0 ? AAccess::Indexed : args.a_access;
  const bool reads_packed = access == AAccess::Packed && (kind + 1) * kernels.width == nr;
  const MicroKernel full_tile = reads_packed                 ? kernels.packed_micro_kernel[kind]
                                : access == AAccess::Indexed ? kernels.micro_kernel[kind][mr - 1]
                                                             : kernels.grouped_micro_kernel[kind];

  // The next panel is fetched evenly over this one's tiles, or over as few as can do it if others are to look ahead.
  // A micro-kernel fetches two cache lines per group, or one if it is a narrow packed one.
  const int64_t group_bytes = kKR * nr * sizeof(float), most_step = reads_packed && nr <= 32 ? 64 : 128;
  const int64_t looking = bytes_per_panel > 0 && args.k >= 4 * kKR
                              ? std::max<int64_t>(full_tiles - ceil_div(group_bytes, most_step), 0)
                              : 0;
  const int64_t looking_step =
      looking > 0 ? std::min(ceil_div(bytes_per_panel, looking * (args.k / kKR)), most_step) : 0;
  args.prefetch_step = std::min(ceil_div(group_bytes, tiles - looking), most_step);
  args.n = n;
  const auto pass = [&](int64_t count) {
    args.a_rows += count;
    args.c_rows += count;
  };
  const auto compute = [&](int64_t height, int64_t count) {
    if ((args.m = height * count) == 0) return;
    (height == mr ? full_tile : kernels.micro_kernel[kind][height - 1])(args);
    pass(args.m);
    args.prefetch += count * (args.k / kKR) * args.prefetch_step;
  };
  for (int64_t panel = 0; panel < panels; ++panel) {
    args.prefetch = reinterpret_cast<const char*>(args.b + panel_stride);
    if (looking > 0) prefetcher->run_tiles(full_tile, args, mr, looking, looking_step);
    pass(looking * mr);
    compute(mr, full_tiles - looking);
    compute(upper, 1);
    compute(lower, 1);
    pass(-m);
    args.b += panel_stride;
    args.c += nr;
    args.epilogue = shifted(args.epilogue, nr);
  }
  args.m = m;
}

}  // namespace

void macro_kernel(const Tile& tile, GemmArgs args, int64_t n, int64_t panel_stride, Prefetcher* prefetcher) {
  const int64_t whole = n / tile.nr, rest = n % tile.nr,
                share = prefetcher ? ceil_div(prefetcher->bytes(), tile.panels(n)) : 0;
  if (whole > 0) multiply_panels(tile, args, whole, tile.nr, panel_stride, prefetcher, share);
  if (rest > 0) multiply_panels(tile, args, 1, rest, panel_stride, prefetcher, share);
}

void Prefetcher::add(const std::byte* start, int64_t bytes) {
  if (count_ < spans_.size() && bytes > 0) spans_[count_++] = {reinterpret_cast<const char*>(start), bytes};
}

int64_t Prefetcher::bytes() const {
  int64_t total = 0;
  for (size_t i = 0; i < count_; ++i) total += spans_[i].bytes;
  return total;
}

void Prefetcher::run_tiles(MicroKernel kernel, GemmArgs args, int64_t mr, int64_t tiles, int64_t step) {
  const int64_t per_tile = args.k / kKR * step;
  while (tiles > 0) {
    int64_t now = tiles;
    args.prefetch = reinterpret_cast<const char*>(args.b);
    args.prefetch_step = 0;
    if (count_ > 0) {
      Span& span = spans_[count_ - 1];
      now = std::min(tiles, ceil_div(span.bytes, per_tile));
      args.prefetch = span.start;
      args.prefetch_step = step;
      span.start += now * per_tile;
      if ((span.bytes -= now * per_tile) <= 0) --count_;
    }
    args.m = now * mr;
    kernel(args);
    args.a_rows += args.m;
    args.c_rows += args.m;
    tiles -= now;
  }
}

RowStreams::RowStreams(const KernelStep& product, const GemmProblem& problem)
    : m_(problem.m()), n_(problem.n), k_(problem.k()) {
  constexpr int64_t kLeastElements = 128 << 10;  // Less is probably in cache.
  if (problem.count() > 1 || k_ == 0) return;
  const GemmProblem::Part& part = problem.parts[0];
  if (!problem.padding && part.a_columns.stride() == 1 && part.a_rows.stride() == k_ && m_ * k_ >= kLeastElements)
    streams_.push_back({0, k_ * problem.a_type.bytes});
  if (problem.register_epilogue || m_ * n_ < kLeastElements) return;
  int operand = EpilogueOperands::kFirst;
  for (const Operand& input : product.epilogue->inputs) {
    if (input.buffer != product.outputs[0].buffer && input.layout.is_row_major())
      streams_.push_back({operand, byte_size(input.dtype, n_)});
    ++operand;
  }
}

Prefetcher RowStreams::past(const Frame& frame, Range m, Range n, Range k) const {
  Prefetcher prefetcher;
  const int64_t rows = std::min(m.size(), m_ - m.end);
  if (streams_.empty() || rows <= 0) return prefetcher;
  const auto all = static_cast<double>(n_ * k_);
  const double before = static_cast<double>(n.first * k_ + k.first * n.size()) / all,
               share = static_cast<double>(k.size() * n.size()) / all;
  for (const auto& [operand, row_bytes] : streams_) {
    const auto bytes = static_cast<double>(rows * row_bytes);
    prefetcher.add(frame.operands[operand] + m.end * row_bytes + static_cast<int64_t>(before * bytes),
                   static_cast<int64_t>(share * bytes));
  }
  return prefetcher;
}

}  // namespace gradloom::cpu
