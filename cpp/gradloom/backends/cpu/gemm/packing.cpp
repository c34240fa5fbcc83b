#include "gradloom/backends/cpu/gemm/packing.h"

namespace gradloom::cpu {

BPacker::BPacker(const GemmProblem& problem, const Tile& tile, const Setting& setting) : tile_(tile) {
  constexpr double kCyclesPerFloat = 0.5;
  for (const GemmProblem::Part& part : problem.parts)
    starts_.push_back(floats() +
                      problem.b_items.count() * round_up(problem.n, tile.nr) * tile.depth(part.b_rows.count()));
  tasks_ = task_count(setting, kCyclesPerFloat * static_cast<double>(floats()));
}

void BPacker::run(const Frame& frame, const GemmProblem& problem, float* packed) const {
  constexpr int64_t kRowsAtOnce = 1024;  // Their offsets fit on the stack.
  constexpr int64_t kRowsTogether = 8;   // As many as the kernel reads side by side.
  const int64_t items = problem.b_items.count(), matrices = std::ssize(problem.parts) * items, nr = tile_.nr;
  if (matrices == 0) return;
  const int64_t wanted = ceil_div(tasks_, matrices);
  // Each shard reads one stretch of memory, as far as there are panels enough.
  const bool lies_along_n = problem.b_column_stride == 1 && problem.k() >= kRowsTogether * wanted;
  const int64_t n_shards = lies_along_n ? 1 : std::clamp<int64_t>(tile_.panels(problem.n), 1, wanted),
                k_shards = wanted / n_shards, shards = n_shards * k_shards;
  const auto pack = problem.b_type.kernels_in(*tile_.kernels).pack_b;
  frame.for_each_range(matrices * shards, tasks_, [&](int64_t first, int64_t end, std::byte*) {
    int64_t room[kRowsAtOnce];
    for (int64_t piece = first; piece < end; ++piece) {
      const int64_t shard = piece % shards, item = piece / shards % items, part = piece / shards / items;
      const Offsets& rows = problem.parts[part].b_rows;
      const Range steps = shard_of(rows.count(), lies_along_n ? kRowsTogether : kMaxWidth, k_shards, shard % k_shards),
                  n = shard_of(problem.n, nr, n_shards, shard / k_shards);
      if (steps.size() == 0) continue;
      const int64_t depth = tile_.depth(rows.count());
      float* const out = packed + starts_[part] + (item * round_up(problem.n, nr) + n.first) * depth;
      const std::byte* const b =
          problem.b_type.at(frame.operands[1], problem.b_items.at(item) + n.first * problem.b_column_stride);
      for_each_block(steps, kRowsAtOnce, [&](Range k) {
        pack(out + tile_.depth(k.first) * nr, nr * depth, nr, b, rows.range(k.first, k.size(), room),
             problem.b_column_stride, k.size(), n.size());
      });
    }
  });
}

APacker::APacker(const GemmProblem& problem, const Tile& tile, const BlockedConfig& config, OffsetTables& tables)
    : tile_(tile), blocks_(config.keeps_a ? ceil_div(config.k_per_shard(problem), config.kc) : 1) {
  const int64_t depth = tile.depth(config.kc);
  if (!tile.is_paired()) {
    const int64_t panels = config.mc / tile.mr, stride = staggered(tile.mr * depth);
    block_floats_ = panels * stride;
    step_ = tile.mr * kKR;
    access_ = AAccess::Packed;
    rows_ = tables.table_of({{{panels, stride}, {tile.mr, kKR}}});
    columns_ = tables.table_of({{{depth / kKR, step_}, {kKR, 1}}});
    return;
  }
  // Pairs keep the order that a has, so that rounding needs no transposition.
  const bool is_by_rows = problem.parts[0].a_columns.inner_stride() == 1;
  const int64_t row_stride = is_by_rows ? staggered(depth) : 1;
  step_ = is_by_rows ? 1 : staggered(config.mc);
  block_floats_ = is_by_rows ? config.mc * row_stride : depth * step_;
  access_ = is_by_rows ? AAccess::Grouped : AAccess::Indexed;
  rows_ = tables.table_of({{{config.mc, row_stride}}});
  columns_ = tables.table_of({{{depth, step_}}});
}

void APacker::place(GemmArgs& args, int64_t index, bool packs, float* memory) const {
  float* const packed = memory + (blocks_ > 1 ? index * block_floats_ : 0);
  if (packs) tile_.kernels->pack_a(args, packed, rows_.get(), step_);
  args.a = packed;
  args.a_rows = rows_.get();
  args.a_columns = columns_.get();
  args.a_access = access_;
  args.k = tile_.depth(args.k);
}

AWidener::AWidener(const GemmProblem& problem, const Tile& tile, const BlockedConfig& config, OffsetTables& tables)
    : load_(problem.a_type.loader_in(*tile.kernels)),
      a_(MatrixPair(problem, false).a),
      stride_(staggered(config.kc)),
      bytes_(byte_size(DType::Float32, config.mc * stride_)),
      rows_(tables.table_of({{{config.mc, stride_}}})),
      columns_(tables.table_of({{{config.kc, 1}}})) {}

void AWidener::place(GemmArgs& args, std::byte* corner, float* memory) const {
  load_({corner, a_.row_stride, a_.column_stride}, {memory, stride_, 1}, args.m, args.k);
  args.a = memory;
  args.a_rows = rows_.get();
  args.a_columns = columns_.get();
  args.a_access = AAccess::Grouped;
}

}  // namespace gradloom::cpu
