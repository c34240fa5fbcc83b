// Attention, its gradient, and the rotary embedding.
#include <numeric>

#include "gradloom/backends/cpu/primitives/primitives.h"

namespace gradloom::cpu {
namespace {

// The operands of a step, which are (batch, position, head, width), seen one head at a time.
class Heads {
 public:
  Heads(const KernelStep& step, const Setting& setting)
      : batch(step.shape()[0]),
        length(step.shape()[1]),
        heads(step.shape()[2]),
        groups(step.inputs[1].layout.shape[2]),
        keys(step.inputs[1].layout.shape[1]),
        width(step.inputs[0].layout.shape[3]),
        value_width(step.inputs[2].layout.shape[3]),
        tile(setting.kernels.query_tile),
        scale_(static_cast<float>(step.attrs.real("scale"))) {
    if (keys > INT32_MAX - 2 * kMaxWidth) fail("scaled_dot_product_attention: ", keys, " keys are too many");
    for (const auto* operands : {&step.inputs, &step.outputs}) {
      for (const Operand& operand : *operands) {
        const Ints& strides = operand.layout.strides;
        strides_.push_back(
            {item_size(operand.dtype), strides[0], strides[1], operand.layout.rank() == 4 ? strides[2] : 0});
      }
    }
  }

  HeadRows rows(const Frame& frame, int operand, int64_t sample, int64_t head) const {
    const auto [bytes, of_sample, of_position, of_head] = strides_[operand];
    return {frame.operands[operand] + (sample * of_sample + head * of_head) * bytes, of_position, of_head};
  }

  // `count` heads of queries from `head` on.
  AttentionHead from(const Frame& frame, int64_t sample, int64_t head, int64_t count, int result, int log_sum) const {
    const auto own = [&](int operand) { return rows(frame, operand, sample, head); };
    const auto shared = [&](int operand) { return rows(frame, operand, sample, head / (heads / groups)); };
    return {own(0),       shared(1), shared(2), own(3), own(4),      own(result),
            own(log_sum), count,     keys,      width,  value_width, scale_};
  }

  // For the forward step: all the queries of one head of keys, counted through the batch.
  AttentionHead of_group(const Frame& frame, int64_t index) const {
    return from(frame, index / groups, index % groups * (heads / groups), heads / groups, 5, 6);
  }

  double cycles(int64_t keys_seen) const {
    return static_cast<double>(batch * length * heads) * static_cast<double>(keys_seen * (width + value_width)) / 16;
  }
  // For three tiles in both orders, three blocks of scores and one of keys.
  int64_t scratch_bytes() const {
    const int64_t widest = round_up(std::max(width, value_width), tile);
    return (6 * tile * widest + kKeyBlock * (3 * tile + widest)) * sizeof(float);
  }

  int64_t batch, length, heads, groups, keys, width, value_width, tile;

 private:
  float scale_;
  std::vector<std::array<int64_t, 4>> strides_;
};

// Too few heads to go round the threads evenly, so their keys are cut into parts.
JobPtr decoding_job(const Heads& heads, const AttentionKernels& kernels, const Setting& setting) {
  constexpr int64_t kLeastKeysPerPart = 32;
  const int64_t count = heads.batch * heads.groups, rows = heads.length * heads.heads / heads.groups;
  const int64_t most_parts = setting.threads / std::gcd(setting.threads, count);
  const int64_t part_floats = round_up(rows * (heads.value_width + 2), kMaxWidth);
  JobPtr job = make_job([=](const Frame& frame) {
    const auto bound = [&](int operand) {
      return std::clamp<int64_t>(*frame.operand<int64_t>(operand), 0, heads.keys);
    };
    const int64_t seen = bound(4) - bound(3), parts = std::clamp<int64_t>(seen / kLeastKeysPerPart, 1, most_parts);
    auto* const partials = reinterpret_cast<float*>(frame.workspace);
    frame.for_each_range(
        count * parts, task_count(setting, 4 * heads.cycles(seen)), [&](int64_t first, int64_t end, std::byte*) {
          for (int64_t i = first; i < end; ++i)
            kernels.part(heads.of_group(frame, i / parts), rows, i % parts, parts, partials + i * part_floats);
        });
    for (int64_t i = 0; i < count; ++i)
      setting.kernels.join_parts(heads.of_group(frame, i), rows, parts, partials + i * parts * part_floats,
                                 part_floats);
  });
  job->workspace_bytes = count * most_parts * part_floats * sizeof(float);
  return job;
}

}  // namespace

JobPtr attention_job(const KernelStep& step, const Setting& setting) {
  const Heads heads(step, setting);
  const AttentionKernels& kernels =
      step.inputs[1].dtype == DType::Float16 ? setting.kernels.attend_float16 : setting.kernels.attend_float32;
  const int64_t rows = heads.length * heads.heads / heads.groups, tiles = ceil_div(rows, heads.tile);
  if (rows <= std::max<int64_t>(2 * kFewQueries, heads.tile / 4)) return decoding_job(heads, kernels, setting);
  // Causal tiles differ in cost, so each is a task, which an idle thread can take.
  const int64_t count = heads.batch * heads.groups * tiles,
                tasks = task_count(setting, heads.cycles(heads.keys)) > 1 ? count : 1;
  return make_job(
      [=](const Frame& frame) {
        frame.for_each_range(count, tasks, [&](int64_t first, int64_t end, std::byte* scratch) {
          for (int64_t i = first; i < end; ++i) {
            const int64_t row = (tiles - 1 - i % tiles) * heads.tile;
            kernels.tile(heads.of_group(frame, i / tiles), row, std::min(heads.tile, rows - row),
                         reinterpret_cast<float*>(scratch));
          }
        });
      },
      heads.scratch_bytes());
}

// A thread owns a head's gradients, so that the order of each sum is fixed.
JobPtr attention_grad_job(const KernelStep& step, const Setting& setting) {
  const Heads heads(step, setting);
  const auto kernel = setting.kernels.attention_grad_tile;
  const int64_t count = heads.batch * heads.heads,
                tasks = task_count(setting, heads.cycles(heads.keys)) > 1 ? count : 1;
  const auto run_head = [=](const Frame& frame, int64_t sample, int64_t head, float* scratch) {
    const auto rows = [&](int operand) { return heads.rows(frame, operand, sample, head); };
    const AttentionGradients gradients{rows(7), rows(8), rows(9), rows(10)};
    for (int64_t key = 0; key < heads.keys; ++key) {
      std::fill_n(static_cast<float*>(gradients.key.data) + key * gradients.key.position_stride, heads.width, 0.0f);
      std::fill_n(static_cast<float*>(gradients.value.data) + key * gradients.value.position_stride, heads.value_width,
                  0.0f);
    }
    for (int64_t row = 0; row < heads.length; row += heads.tile)
      kernel(heads.from(frame, sample, head, 1, 6, 5), gradients, row, std::min(heads.tile, heads.length - row),
             scratch);
  };
  return make_job(
      [=](const Frame& frame) {
        frame.for_each_range(count, tasks, [&](int64_t first, int64_t end, std::byte* scratch) {
          for (int64_t i = first; i < end; ++i)
            run_head(frame, i / heads.heads, i % heads.heads, reinterpret_cast<float*>(scratch));
        });
      },
      heads.scratch_bytes());
}

JobPtr rotary_job(const KernelStep& step, const Setting& setting) {
  const Shape shape = step.shape();
  const std::array strides{step.inputs[0].layout.strides, step.inputs[1].layout.strides, step.inputs[2].layout.strides};
  const bool interleaved = step.attrs.flag("interleaved");
  const auto kernel = setting.kernels.rotate;
  return range_job(setting, shape[0] * shape[1], static_cast<double>(shape[2] * (shape[3] / 2 + 10)),
                   [=](const Frame& frame, int64_t first, int64_t end, std::byte*) {
                     for (int64_t i = first; i < end; ++i) {
                       const int64_t outer = i / shape[1], inner = i % shape[1];
                       for (int64_t head = 0; head < shape[2]; ++head) {
                         const auto row = [&](int operand) {
                           const Ints& own = strides[operand];
                           return frame.operand(operand) + outer * own[0] + inner * own[1] + head * own[2];
                         };
                         kernel(row(0), row(1), row(2), shape[3] / 2, interleaved,
                                frame.operand(3) + (i * shape[2] + head) * shape[3]);
                       }
                     }
                   });
}

}  // namespace gradloom::cpu
