// The one blocked driver behind matrix products, convolutions and their gradients.
#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/gemm/macro_kernel.h"
#include "gradloom/backends/cpu/gemm/packing.h"
#include "gradloom/backends/cpu/gemm/padding.h"
#include "gradloom/backends/cpu/gemm/partial_sums.h"
#include "gradloom/backends/cpu/maps/map_program.h"

namespace gradloom::cpu {
namespace {

class BlockedJob final : public Job {
 public:
  BlockedJob(const KernelStep& step, const GemmProblem& problem, const Tile& tile, const BlockedConfig& config,
             const Setting& setting)
      : problem_(problem),
        tile_(tile),
        config_(config),
        b_packer_(problem, tile, setting),
        streams_(step, problem),
        partial_sums_(element_count(step.shape()), config.k_shards, setting) {
    for (GemmProblem::Part& part : problem_.parts) {
      for (Offsets* offsets : {&part.a_rows, &part.a_columns, &part.c_rows}) offsets->tabulate(*setting.tables);
      if (config.b_source != BSource::PackedBefore) part.b_rows.tabulate(*setting.tables);
    }
    if (problem.padding) {
      reserve(workspace_bytes, padder_.emplace(*problem.padding, config.window_lines, setting).workspace_bytes());
      reserve(scratch_bytes, padder_->scratch_bytes());
    }
    partial_sums_at_ = reserve(workspace_bytes, partial_sums_.bytes());
    if (config.b_source == BSource::PackedTogether)
      packed_b_at_ = reserve(workspace_bytes, byte_size(DType::Float32, b_packer_.floats()));
    lay_out_scratch(step, setting);
  }

  void run(const Frame& frame) const override {
    std::byte* b = frame.operands[1];
    if (padder_) padder_->begin(frame);
    if (config_.b_source == BSource::PackedTogether) {
      b = frame.workspace + packed_b_at_;
      b_packer_.run(frame, problem_, reinterpret_cast<float*>(b));
    }
    if (config_.keeps_a) frame.for_each_scratch([&](std::byte* scratch) { owner_of_a(scratch) = -1; });
    const int64_t tasks = problem_.count() * config_.m_shards * config_.n_shards * config_.k_shards;
    frame.for_each_range(tasks, config_.is_serial ? 1 : kMostTasks,
                         [&](int64_t first, int64_t end, std::byte* scratch) {
                           for (int64_t task = first; task < end; ++task) run_task(frame, b, task, scratch);
                         });
    partial_sums_.add_up(frame, frame.workspace + partial_sums_at_);
  }

 private:
  static constexpr int64_t kMostTasks = 4096;  // More, as in a batch of tiny matrices, are handed out in ranges.

  // One task's matrices, once they are padded and packed, and its scratch memory.
  struct Task {
    const Frame& frame;
    const GemmProblem::Part& part;
    std::byte* scratch;
    int64_t item;
    std::byte *a, *b;
    Range k;
    float* c = nullptr;
    Epilogue epilogue{};
    bool has_packed_a = false;

    template <class Element>
    Element* room(int64_t offset) const {
      return reinterpret_cast<Element*>(scratch + offset);
    }
  };

  void lay_out_scratch(const KernelStep& step, const Setting& setting) {
    const int64_t mc = config_.mc, nc = config_.nc, kc = config_.kc;
    OffsetTables& tables = *setting.tables;
    const auto take = [&](int64_t bytes) { return reserve(scratch_bytes, bytes); };
    const auto take_offsets = [&](int64_t count) { return take(count * sizeof(int64_t)); };
    room_ = {take_offsets(mc), take_offsets(mc), take_offsets(kc), take_offsets(kc), take_offsets(1)};
    if (config_.b_source == BSource::PackedPerBlock) room_.b = take(tile_.depth(kc) * nc * sizeof(float));
    if (config_.packs_a) room_.a = take(a_packer_.emplace(problem_, tile_, config_, tables).bytes());
    if (problem_.a_type.is_narrow()) room_.wide_a = take(a_widener_.emplace(problem_, tile_, config_, tables).bytes());
    if (problem_.register_epilogue) return;
    sums_stride_ = std::min(nc, problem_.n);
    sums_row_count_ = problem_.k() > kc ? config_.m_span : mc;
    sums_rows_ = tables.table_of({{{mc, sums_stride_}}});
    room_.sums = take(sums_row_count_ * sums_stride_ * sizeof(float));
    room_.epilogue = take(map_epilogue_.emplace(step, setting.kernels, sums_stride_, sums_stride_).scratch_bytes());
  }

  // Names the tasks whose packed a this thread holds, or is -1.
  int64_t& owner_of_a(std::byte* scratch) const { return *reinterpret_cast<int64_t*>(scratch + room_.owner); }

  bool b_is_packed() const {
    return config_.b_source == BSource::PackedBefore || config_.b_source == BSource::PackedTogether;
  }

  void run_task(const Frame& frame, std::byte* b, int64_t task_number, std::byte* scratch) const {
    int64_t number = task_number;
    const auto digit = [&](int64_t base) { return base == 1 ? 0 : std::exchange(number, number / base) % base; };
    // Neighbouring tasks, which one thread takes, share their rows; and a thread's parts differ in cost, not its rows.
    const int64_t part_index = digit(std::ssize(problem_.parts)), n_shard = digit(config_.n_shards),
                  m_shard = digit(config_.m_shards), k_shard = digit(config_.k_shards), item = number;
    const GemmProblem::Part& part = problem_.parts[part_index];
    const Range rows = shard_of(part.a_rows.count(), config_.cuts_tiles ? 1 : tile_.mr, config_.m_shards, m_shard),
                columns = shard_of(problem_.n, tile_.nr, config_.n_shards, n_shard);
    if (rows.size() == 0) return;

    std::byte* const a =
        problem_.a_type.at(padder_ ? padder_->start(frame, scratch) : frame.operands[0], problem_.a_items.at(item));
    if (b_is_packed())
      b += (b_packer_.start_of(part_index) + item * round_up(problem_.n, tile_.nr) * tile_.depth(part.b_rows.count())) *
           sizeof(float);
    else
      b = problem_.b_type.at(b, problem_.b_items.at(item));
    Task task{frame, part, scratch, item, a, b, shard_of(part.a_columns.count(), kKR, config_.k_shards, k_shard)};
    if (config_.keeps_a) {
      const int64_t first_with_rows = task_number - n_shard * std::ssize(problem_.parts);
      task.has_packed_a = std::exchange(owner_of_a(scratch), first_with_rows) == first_with_rows;
    }
    if (const auto& epilogue = problem_.register_epilogue) {
      const int64_t start = problem_.c_items.at(item);
      const auto operand = [&](int index, int64_t offset) {
        return index < 0 ? nullptr : frame.operand(index) + offset;
      };
      task.c = k_shard > 0 ? partial_sums_.of_shard(frame, frame.workspace + partial_sums_at_, k_shard)
                           : operand(epilogue->output, start);
      task.epilogue = {problem_.sums_over_batch && frame.accumulates ? task.c : operand(epilogue->addend, start),
                       operand(epilogue->bias, problem_.is_grouped ? start : 0), epilogue->relu,
                       operand(epilogue->gate, start)};
    }
    for_each_block(rows, config_.m_span, [&](Range span) {
      for_each_block(columns, config_.nc, [&](Range n) {
        for_each_block(task.k, config_.kc, [&](Range k) { run_span(task, span, n, k); });
        task.has_packed_a = config_.keeps_a;
      });
    });
  }

  // Multiplies a span of rows by one block of b.
  void run_span(const Task& task, Range span, Range n, Range k) const {
    const GemmProblem::Part& part = task.part;
    const bool is_first = k.first == task.k.first, is_last = k.end == task.k.end;
    const int64_t* const a_columns = offsets_in_a(task, part.a_columns, k, room_.a_columns);
    GemmArgs args{.b_stride = tile_.nr};
    const int64_t panel_stride = place_b(task, n, k, args);
    for_each_block(span, config_.mc, [&](Range m) {
      args.m = m.size();
      args.k = k.size();
      if (map_epilogue_) {
        args.c = task.room<float>(room_.sums) + (m.first - span.first) % sums_row_count_ * sums_stride_;
        args.c_rows = sums_rows_.get();
      } else {
        args.c = task.c + n.first;
        args.c_rows = part.c_rows.range(m.first, m.size(), task.room<int64_t>(room_.c_rows));
      }
      place_a(task, m, k, a_columns, args);
      args.epilogue = shifted(is_last ? task.epilogue : Epilogue{task.epilogue.addend}, n.first);
      if (!is_first) args.epilogue.addend = args.c;
      if (problem_.is_channelwise) {
        args.a += n.first;
        args.n = n.size();
        return tile_.kernels->channelwise(args);
      }
      if (part.bands.empty()) {
        Prefetcher prefetcher = streams_.past(task.frame, m, n, k);
        macro_kernel(tile_, args, n.size(), panel_stride, &prefetcher);
      } else {
        multiply_bands(part.bands, args, {m, k}, n.size(), panel_stride, is_first || is_last);
      }
      if (map_epilogue_ && is_last) {
        map_epilogue_->run(task.frame.operands + EpilogueOperands::kFirst, args.c, task.item * problem_.m() + m.first,
                           m.size(), n.first, n.size(), task.room<std::byte>(room_.epilogue));
      }
    });
  }

  // Panel by panel, so that each is fetched once for all the bands. With `must_store`, even a band with no work does.
  void multiply_bands(const std::vector<Band>& bands, const GemmArgs& whole, Band block, int64_t n,
                      int64_t panel_stride, bool must_store) const {
    for (int64_t column = 0, panel = 0; column < n; column += tile_.nr, ++panel) {
      for (const Band& band : bands) {
        const Range m = block.m.within(band.m), k = block.k.within(band.k);
        if (m.size() == 0 || (k.size() == 0 && !must_store)) continue;
        GemmArgs args = whole;
        args.a_rows += m.first - block.m.first;
        args.c_rows += m.first - block.m.first;
        const int64_t skipped = tile_.depth(k.first - block.k.first);
        args.a_columns += skipped;
        args.b += panel * panel_stride + skipped * args.b_stride;
        args.c += column;
        args.epilogue = shifted(args.epilogue, column);
        args.m = m.size();
        args.k = tile_.depth(k.size());
        if ((m.first - block.m.first) % tile_.mr != 0) args.a_access = std::min(args.a_access, AAccess::Grouped);
        if (skipped % kKR != 0 || k.first % kKR != 0) args.a_access = AAccess::Indexed;
        macro_kernel(tile_, args, std::min(tile_.nr, n - column), panel_stride);
      }
    }
  }

  // Points `args` at the block's first panel, and returns the distance to the next.
  int64_t place_b(const Task& task, Range n, Range k, GemmArgs& args) const {
    const Offsets& rows = task.part.b_rows;
    if (b_is_packed()) {
      args.b = reinterpret_cast<float*>(task.b) + n.first * tile_.depth(rows.count()) + tile_.depth(k.first) * tile_.nr;
      return tile_.nr * tile_.depth(rows.count());
    }
    args.b_rows = rows.range(k.first, k.size(), task.room<int64_t>(room_.b_rows));
    if (config_.b_source == BSource::InPlace) {
      args.b = reinterpret_cast<float*>(task.b) + (problem_.is_channelwise ? n.first : rows.at(k.first));
      return 0;
    }
    float* const packed = task.room<float>(room_.b);
    const ElementType& type = problem_.b_type;
    type.kernels_in(*tile_.kernels)
        .pack_b(packed, tile_.nr * tile_.depth(k.size()), tile_.nr, type.at(task.b, n.first * problem_.b_column_stride),
                args.b_rows, problem_.b_column_stride, k.size(), n.size());
    args.b = packed;
    return tile_.nr * tile_.depth(k.size());
  }

  // Where the padding is a window, asking for pixels moves it over them.
  const int64_t* offsets_in_a(const Task& task, const Offsets& all, Range some, int64_t room) const {
    int64_t* const own = task.room<int64_t>(room);
    const int64_t* const offsets = all.range(some.first, some.size(), own);
    if (!config_.window_lines || &all != &problem_.pixels() || some.size() == 0) return offsets;
    const Range taps = problem_.taps().bounds();
    const int64_t start =
        padder_->cover(task.frame, task.scratch, {offsets[0] + taps.first, offsets[some.size() - 1] + taps.end});
    for (int64_t i = 0; i < some.size(); ++i) own[i] = offsets[i] - start;
    return own;
  }

  void place_a(const Task& task, Range m, Range k, const int64_t* columns, GemmArgs& args) const {
    args.a_rows = offsets_in_a(task, task.part.a_rows, m, room_.a_rows);
    args.a_columns = columns;
    args.a_access = task.part.a_columns.is_grouped() ? AAccess::Grouped : AAccess::Indexed;
    if (!a_widener_)
      args.a = reinterpret_cast<float*>(task.a);
    else if (!task.has_packed_a)
      a_widener_->place(args, problem_.a_type.at(task.a, args.a_rows[0] + columns[0]), task.room<float>(room_.wide_a));
    if (a_packer_)
      a_packer_->place(args, (k.first - task.k.first) / config_.kc, !task.has_packed_a, task.room<float>(room_.a));
  }

  GemmProblem problem_;
  Tile tile_;
  BlockedConfig config_;
  BPacker b_packer_;
  RowStreams streams_;
  PartialSums partial_sums_;
  std::optional<Padder> padder_;
  std::optional<APacker> a_packer_;
  std::optional<AWidener> a_widener_;
  std::optional<MapEpilogue> map_epilogue_;
  OffsetTables::Table sums_rows_;
  struct {
    int64_t a_rows, c_rows, a_columns, b_rows, owner, a = 0, wide_a = 0, b = 0, sums = 0, epilogue = 0;
  } room_{};  // Offsets into a thread's scratch memory.
  int64_t sums_stride_ = 0, sums_row_count_ = 1;
  int64_t partial_sums_at_, packed_b_at_ = 0;
};

}  // namespace

JobPtr blocked_job(const KernelStep& step, const GemmProblem& problem, const Tile& tile, const BlockedConfig& config,
                   const Setting& setting) {
  return std::make_unique<BlockedJob>(step, problem, tile, config, setting);
}

}  // namespace gradloom::cpu
