// The one blocked driver behind matrix products, convolutions and their gradients.
#include <utility>

#include "gradloom/backends/cpu/gemm/blocking.h"
#include "gradloom/backends/cpu/gemm/gemm.h"
#include "gradloom/backends/cpu/gemm/packer.h"
#include "gradloom/backends/cpu/gemm/strips.h"
#include "gradloom/backends/cpu/maps/map_program.h"

namespace gradloom::cpu {
namespace {

class ProductJob final : public Job {
 public:
  ProductJob(const KernelStep& step, const Setting& setting)
      : form_(step),
        panels_(form_, setting.kernels),
        finish_(FinishOperands::of(step)),
        blocking_(form_, panels_, setting, step.has_packed_weights, !finish_, !step.epilogue),
        packer_(form_, panels_, setting),
        streams_(step, form_, !finish_),

        sums_over_batch_(step.sums_over_batch) {
    for (ProductForm::Part& part : form_.parts) {
      for (Offsets* offsets : {&part.a_rows, &part.a_depth, &part.b_depth, &part.c_rows}) offsets->tabulate();
    }
    if (form_.padding) {
      partial_sums_at_ = round_up(byte_size(DType::Float32, form_.padding->batch * form_.padding->image_size()), 64);
      padding_tasks_ = task_count(setting, 0.1 * static_cast<double>(partial_sums_at_));
    }
    output_size_ = element_count(step.shape());
    summing_tasks_ = task_count(setting, 0.3 * static_cast<double>(output_size_ * blocking_.depth_shares));
    packed_b_at_ =
        round_up(partial_sums_at_ + byte_size(DType::Float32, (blocking_.depth_shares - 1) * output_size_), 64);
    workspace_bytes =
        packed_b_at_ + (blocking_.b_source == Source::PackedTogether ? byte_size(DType::Float32, packer_.floats()) : 0);
    lay_out_scratch(step, setting);
  }

  void run(const Frame& frame) const override {
    Matrices matrices{frame.operand(0), frame.operand(1), false};
    if (const auto& padding = form_.padding) {
      auto* const padded = reinterpret_cast<float*>(frame.workspace);
      frame.for_each_range(padding->batch * padding->height, padding_tasks_,
                           [&](int64_t first, int64_t end, std::byte*) {
                             padding->fill(panels_.kernels, frame.operand(0), padded, first, end);
                           });
      matrices.a = padded;
    }
    if (blocking_.b_source == Source::PackedTogether) {
      auto* const packed = reinterpret_cast<float*>(frame.workspace + packed_b_at_);
      const bool has_plain_rows = form_.parts[0].a_depth.stride() && form_.parts[0].bands.empty();
      matrices.skips_zero_rows = packer_.run(frame, form_, panels_, packed, blocking_.keeps_a && has_plain_rows);
      matrices.b = packed;
    }
    if (blocking_.keeps_a)
      frame.for_each_scratch([&](std::byte* scratch) { Strips::contents(scratch + room_.a).owner = -1; });
    const int64_t tasks = form_.c_items.count() * std::ssize(form_.parts) * blocking_.row_shares *
                          blocking_.column_shares * blocking_.depth_shares;
    frame.for_each_range(tasks, blocking_.is_serial ? 1 : kMostTasks,
                         [&](int64_t first, int64_t end, std::byte* scratch) {
                           for (int64_t task = first; task < end; ++task) run_task(frame, matrices, task, scratch);
                         });
    if (blocking_.depth_shares > 1) add_partial_sums(frame);
  }

 private:
  static constexpr int64_t kMostTasks = 4096;

  // What the tasks multiply, once it is padded and packed.
  struct Matrices {
    const float *a, *b;
    bool skips_zero_rows;  // Only if b is finite, as zero times infinity is NaN.
  };

  // One task's matrices and scratch memory.
  struct Task {
    const Frame& frame;
    const ProductForm::Part& part;
    std::byte* scratch;
    int64_t item;
    const float *a, *b;
    float* c;
    Finish finish;
    Range depth;
    bool skips_zero_rows, has_packed_a = false;

    template <class Element>
    Element* room(int64_t offset) const {
      return reinterpret_cast<Element*>(scratch + offset);
    }
  };

  void lay_out_scratch(const KernelStep& step, const Setting& setting) {
    const int64_t rows = blocking_.block_rows, depth = blocking_.block_depth, columns = blocking_.block_columns;
    const auto take = [&](int64_t bytes) { return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, 64)); };
    room_ = {take(rows * 8), take(rows * 8), take(depth * 8), take(depth * 8)};
    if (blocking_.b_source == Source::PackedPerBlock) room_.b = take(depth * columns * 4);
    if (blocking_.packs_a) room_.a = take(strips_.emplace(blocking_, panels_).bytes());
    if (finish_) return;
    sums_stride_ = std::min(columns, form_.columns);
    sums_rows_count_ = form_.depth() > depth ? blocking_.span_rows : rows;
    (sums_rows_ = Offsets({{rows, sums_stride_}})).tabulate();
    room_.sums = take(sums_rows_count_ * sums_stride_ * 4);
    room_.epilogue = take(epilogue_.emplace(step, setting.kernels, sums_stride_, sums_stride_).scratch_bytes());
  }

  bool b_is_packed() const {
    return blocking_.b_source == Source::PackedBefore || blocking_.b_source == Source::PackedTogether;
  }

  float* partial_sums(const Frame& frame, int64_t share) const {
    return reinterpret_cast<float*>(frame.workspace + partial_sums_at_) + (share - 1) * output_size_;
  }

  void add_partial_sums(const Frame& frame) const {
    const MapFunction add = find_named(panels_.kernels.float_maps, "add");
    frame.for_each_range(output_size_, summing_tasks_, [&](int64_t first, int64_t end, std::byte*) {
      const MapValue total{frame.operand(2) + first, -1};
      for (int64_t share = 1; share < blocking_.depth_shares; ++share)
        add(frame.operand(2) + first, total, {partial_sums(frame, share) + first, -1}, total, end - first);
    });
  }

  void run_task(const Frame& frame, const Matrices& matrices, int64_t task_number, std::byte* scratch) const {
    int64_t number = task_number;
    const auto digit = [&](int64_t base) { return base == 1 ? 0 : std::exchange(number, number / base) % base; };
    // Neighbouring tasks, which one thread takes, share their rows; and a thread's parts differ in cost, not its rows.
    const int64_t part_index = digit(std::ssize(form_.parts)), column_share = digit(blocking_.column_shares),
                  row_share = digit(blocking_.row_shares);
    const int64_t depth_share = digit(blocking_.depth_shares), item = number;
    const ProductForm::Part& part = form_.parts[part_index];
    const Range rows = share_of(part.a_rows.count(), panels_.tile_rows, blocking_.row_shares, row_share);
    const Range columns = share_of(form_.columns, panels_.width, blocking_.column_shares, column_share);
    if (rows.size() == 0) return;

    Task task{frame,
              part,
              scratch,
              item,
              matrices.a + form_.a_items.at(item),
              matrices.b,
              nullptr,
              {},
              share_of(part.a_depth.count(), kRun, blocking_.depth_shares, depth_share),
              matrices.skips_zero_rows};
    if (blocking_.keeps_a) {
      const int64_t first_with_rows = task_number - column_share * std::ssize(form_.parts);
      task.has_packed_a = std::exchange(Strips::contents(scratch + room_.a).owner, first_with_rows) == first_with_rows;
    }
    task.b += b_is_packed() ? packer_.start_of(part_index) + item * panels_.count * panels_.width * part.b_depth.count()
                            : form_.b_items.at(item);
    if (finish_) {
      const int64_t start = form_.c_items.at(item);
      const auto operand = [&](int index, int64_t offset) {
        return index < 0 ? nullptr : frame.operand(index) + offset;
      };
      task.c = depth_share > 0 ? partial_sums(frame, depth_share) : operand(finish_->output, start);
      task.finish = {sums_over_batch_ && frame.accumulates ? task.c : operand(finish_->addend, start),
                     operand(finish_->bias, form_.is_grouped ? start : 0), finish_->relu,
                     operand(finish_->gate, start)};
    }
    for_each_block(rows, blocking_.span_rows, [&](Range span) {
      for_each_block(columns, blocking_.block_columns, [&](Range n) {
        for_each_block(task.depth, blocking_.block_depth, [&](Range k) { run_span(task, span, n, k); });
        task.has_packed_a = blocking_.keeps_a;
      });
    });
  }

  void run_span(const Task& task, Range span, Range n, Range k) const {
    const ProductForm::Part& part = task.part;
    const bool is_first = k.first == task.depth.first, is_last = k.end == task.depth.end;
    const int64_t* const a_depth = part.a_depth.range(k.first, k.size(), task.room<int64_t>(room_.a_depth));
    Block block{.b_stride = panels_.width, .depth = k.size()};
    const int64_t panel_stride = place_b(task, n, k, block);
    for_each_block(span, blocking_.block_rows, [&](Range m) {
      block.rows = m.size();
      if (epilogue_) {
        block.c = task.room<float>(room_.sums) + (m.first - span.first) % sums_rows_count_ * sums_stride_;
        block.c_rows = sums_rows_.range(0, m.size(), nullptr);
      } else {
        block.c = task.c + n.first;
        block.c_rows = part.c_rows.range(m.first, m.size(), task.room<int64_t>(room_.c_rows));
      }
      const int64_t live = place_a(task, m, k, a_depth, block);
      block.finish = shifted(is_last ? task.finish : Finish{task.finish.addend}, n.first);
      if (!is_first) block.finish.addend = block.c;
      if (form_.is_channelwise) {
        block.a += n.first;
        block.columns = n.size();
        return panels_.kernels.channelwise(block);
      }
      if (part.bands.empty())
        multiply_live_rows(block, live, n.size(), panel_stride, streams_.past(task.frame, m, n, k),
                           is_first || is_last);
      else
        multiply_bands(part.bands, block, {m, k}, n.size(), panel_stride, is_first || is_last);
      if (epilogue_ && is_last) {
        epilogue_->run(task.frame.operands + FinishOperands::kFirst, block.c, task.item * form_.rows() + m.first,
                       m.size(), n.first, n.size(), task.room<std::byte>(room_.epilogue));
      }
    });
  }

  // The rows of zeros, which come last, are only finished.
  void multiply_live_rows(Block block, int64_t live, int64_t columns, int64_t panel_stride, Lookahead lookahead,
                          bool must_store) const {
    const int64_t zero_rows = block.rows - live;
    block.rows = live;
    if (live > 0) panels_.multiply(block, columns, panel_stride, &lookahead);
    if (zero_rows == 0 || !must_store) return;
    block.c_rows += live;
    block.rows = zero_rows;
    block.depth = 0;
    panels_.multiply(block, columns, panel_stride);
  }

  // Panel by panel, so that each is fetched once for all the bands. With `must_store`, even a band with no work does.
  void multiply_bands(const std::vector<Band>& bands, const Block& whole, Band extent, int64_t columns,
                      int64_t panel_stride, bool must_store) const {
    for (int64_t column = 0, panel = 0; column < columns; column += panels_.width, ++panel) {
      for (const Band& band : bands) {
        const Range m = extent.rows.within(band.rows), k = extent.depth.within(band.depth);
        if (m.size() == 0 || (k.size() == 0 && !must_store)) continue;
        Block block = whole;
        block.a_rows += m.first - extent.rows.first;
        block.c_rows += m.first - extent.rows.first;
        block.a_depth += k.first - extent.depth.first;
        block.b += panel * panel_stride + (k.first - extent.depth.first) * block.b_stride;
        block.c += column;
        block.finish = shifted(block.finish, column);
        block.rows = m.size();
        block.depth = k.size();
        if ((m.first - extent.rows.first) % panels_.tile_rows != 0)
          block.reading = std::min(block.reading, Reading::Runs);
        if (k.first % kRun != 0) block.reading = Reading::Elements;
        panels_.multiply(block, std::min(panels_.width, columns - column), panel_stride);
      }
    }
  }

  // Points the block at its first panel, and returns the distance to the next.
  int64_t place_b(const Task& task, Range n, Range k, Block& block) const {
    const Offsets& depth = task.part.b_depth;
    if (b_is_packed()) {
      block.b = task.b + n.first * depth.count() + k.first * panels_.width;
      return panels_.width * depth.count();
    }
    block.b_depth = depth.range(k.first, k.size(), task.room<int64_t>(room_.b_depth));
    if (blocking_.b_source == Source::InPlace) {
      block.b = task.b + (form_.is_channelwise ? n.first : depth.at(k.first));
      return 0;
    }
    float* const packed = task.room<float>(room_.b);
    panels_.kernels.pack_panels(packed, panels_.width * k.size(), panels_.width,
                                task.b + n.first * form_.b_column_stride, block.b_depth, form_.b_column_stride,
                                k.size(), n.size());
    block.b = packed;
    return panels_.width * k.size();
  }

  // Returns how many of the block's rows, which come first, may be other than zeros.
  int64_t place_a(const Task& task, Range m, Range k, const int64_t* depth, Block& block) const {
    block.a = task.a;
    block.a_rows = task.part.a_rows.range(m.first, m.size(), task.room<int64_t>(room_.a_rows));
    block.a_depth = depth;
    block.reading = task.part.a_depth.has_runs() ? Reading::Runs : Reading::Elements;
    if (!strips_) return m.size();
    std::byte* const memory = task.room<std::byte>(room_.a);
    if (!task.skips_zero_rows)
      strips_->keep_order(m.size(), memory);
    else if (!task.has_packed_a && k.first == 0)
      strips_->put_zero_rows_last(task.a, task.part.a_rows, m, task.part.a_depth, memory);
    strips_->place(block, (k.first - task.depth.first) / blocking_.block_depth, !task.has_packed_a, memory);
    return Strips::contents(memory).live_rows;
  }

  ProductForm form_;
  Panels panels_;
  std::optional<FinishOperands> finish_;  // Without it, the epilogue is a map.
  Blocking blocking_;
  Packer packer_;
  RowStreams streams_;
  bool sums_over_batch_;
  std::optional<BlockEpilogue> epilogue_;
  std::optional<Strips> strips_;
  Offsets sums_rows_;
  struct {
    int64_t a_rows, c_rows, a_depth, b_depth, a = 0, b = 0, sums = 0, epilogue = 0;
  } room_{};  // Offsets into a thread's scratch memory.
  int64_t sums_stride_ = 0, sums_rows_count_ = 1, output_size_;
  int64_t partial_sums_at_ = 0, packed_b_at_, padding_tasks_ = 1, summing_tasks_;
};

}  // namespace

JobPtr pack_job(const PackStep& step, const Setting& setting) {
  if (winograd_tile(step.product, setting)) return winograd_pack_job(step.product, setting);
  const ProductForm form(step.product);
  const Panels panels(form, setting.kernels);
  const Packer packer(form, panels, setting);
  return make_job([=](const Frame& frame) { packer.run(frame, form, panels, frame.operand(2), false); });
}

JobPtr product_job(const KernelStep& step, const Setting& setting) {
  if (step.has_packed_weights && winograd_tile(step, setting)) return winograd_job(step, setting);
  if (JobPtr skinny = skinny_product_job(step, setting)) return skinny;
  return skipping_zeros(std::make_unique<ProductJob>(step, setting), step, setting);
}

bool takes_epilogue(const KernelStep& product, const Setting& setting) {
  const ProductForm form(product);
  if (winograd_tile(product, setting)) return FinishOperands::of(product).has_value();
  const bool is_sliced = product.inputs[0].batch_axis >= 0;
  if (!is_sliced && Blocking(form, Panels(form, setting.kernels), setting, false, false, true).depth_shares > 1 &&
      form.depth() > 8 * form.rows() && form.depth() > 8 * form.columns) {
    return false;  // The threads have to share the depth, so no one holds a finished sum.
  }
  return FinishOperands::of(product) ||
         (form.parts.size() == 1 && form.parts[0].c_rows.stride() && !form.is_grouped && !form.is_channelwise);
}

// The addend is read by the same tile that first writes its place.
int replaceable_input(const KernelStep& product) {
  const auto finish = FinishOperands::of(product);
  return finish && finish->addend >= 0 ? finish->addend - FinishOperands::kFirst : -1;
}

std::optional<PackedForm> packed_form(const KernelStep& product, const Setting& setting) {
  const ProductForm form(product);
  const Panels panels(form, setting.kernels);
  const int64_t tile = winograd_tile(product, setting),
                bytes = byte_size(DType::Float32, packed_part_starts(form, panels).back());
  Ints format{tile, panels.width, form.columns, form.b_column_stride};
  form.b_items.describe(format);
  for (const ProductForm::Part& part : form.parts) part.b_depth.describe(format);
  if (tile) return PackedForm{bytes / 9 * (tile + 2) * (tile + 2), format};
  const bool is_batch = form.b_items.count() > 1 && !form.is_grouped;
  // Packing a second copy of the weights gains nothing for so few rows.
  const bool streams_weights = std::min(form.rows(), form.columns) <= 8 && skinny_product_job(product, setting);
  if (is_batch || form.is_channelwise || product.op->name == "conv_filter_grad" || streams_weights || bytes == 0)
    return std::nullopt;
  return PackedForm{bytes, format};
}

}  // namespace gradloom::cpu
