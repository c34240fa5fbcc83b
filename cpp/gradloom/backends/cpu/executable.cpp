#include "gradloom/backends/cpu/executable.h"

#include <chrono>

namespace gradloom::cpu {
namespace {

using Clock = std::chrono::steady_clock;

JobPtr job_for(const Step& step, const Setting& setting) {
  if (step.is_map()) return map_job(step, setting);
  if (step.kernel->is_product) return product_job(step, setting);
  return step.kernel->output_arrangement == Arrangement::ChannelsLast ? pooling_job(step, setting)
                                                                      : row_job(step, setting);
}

// In the order of Frame::operands.
template <class StepType, class Visit>
void for_each_operand(StepType& step, const Visit& visit) {
  for (auto& operand : step.inputs) visit(operand);
  for (auto& operand : step.outputs) visit(operand);
  if (step.epilogue) for_each_operand(static_cast<StepType&>(*step.epilogue), visit);
}

Step cut_to(const Step& whole, int64_t samples, int64_t batch) {
  Step step = whole;
  if (step.epilogue) step.epilogue = std::make_shared<Step>(*step.epilogue);
  for_each_operand(step, [&](Operand& operand) {
    if (operand.batch_axis >= 0)
      operand.layout.shape[operand.batch_axis] = operand.layout.shape[operand.batch_axis] / batch * samples;
  });
  return step;
}

// How an operand's address moves from one sample, lane or thread to the next.
struct Motion {
  int64_t per_sample = 0, per_lane = 0, per_thread = 0;
};

struct Stage {
  // In a sliced run the slices have up to two sizes, and the second job is for the larger.
  JobPtr jobs[2];
  std::vector<std::byte*> operands;
  std::vector<Motion> motions;
};

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Plan& plan, const Setting& setting, std::shared_ptr<ThreadPool> pool,
                std::shared_ptr<WorkingMemory> memory)
      : plan_(plan), pool_(std::move(pool)) {
    for (const Step& step : plan.setup) setup_.push_back(whole_stage(step, setting));
    auto run = plan.sliced_runs.begin();
    for (size_t position = 0; position < plan.steps.size(); ++position) {
      if (run != plan.sliced_runs.end() && position == run->first + run->count) ++run;
      const bool is_sliced = run != plan.sliced_runs.end() && position >= run->first;
      stages_.push_back(is_sliced ? sliced_stage(plan.steps[position], *run, {setting.kernels, 1, setting.fast_math})
                                  : whole_stage(plan.steps[position], setting));
    }
    workspace_bytes_ = round_up(workspace_bytes_, kBufferAlignment);
    scratch_bytes_ = round_up(scratch_bytes_, kBufferAlignment);
    claim_.emplace(std::move(memory), workspace_bytes_ + scratch_bytes_ * pool_->threads());
  }

  void run_setup() override {
    const auto memory = claim_->buffer();
    for (const Stage& stage : setup_) run_whole(stage, memory->data());
  }

  void run() override { run_stages(nullptr); }

  std::vector<double> profile() override {
    std::vector<double> seconds(stages_.size());
    run_stages(seconds.data());
    return seconds;
  }

 private:
  Stage whole_stage(const Step& step, const Setting& setting) {
    Stage stage{{job_for(step, setting)}};
    for_each_operand(step, [&](const Operand& operand) { stage.operands.push_back(plan_.address_of(operand)); });
    if (step.has_packed_weights) stage.operands[1] = plan_.addresses[step.inputs[1].buffer];
    workspace_bytes_ = std::max(workspace_bytes_, stage.jobs[0]->workspace_bytes);
    scratch_bytes_ = std::max(scratch_bytes_, stage.jobs[0]->scratch_bytes);
    return stage;
  }

  // A thread's scratch then holds the operands' addresses, the job's workspace and the job's own scratch.
  Stage sliced_stage(const Step& step, const SlicedRun& run, const Setting& setting) {
    Stage stage;
    for_each_operand(step, [&](const Operand& operand) {
      const BufferInfo& buffer = plan_.buffers[operand.buffer];
      Motion motion;
      if (buffer.place == Place::Slice) {
        motion.per_thread = plan_.slice_bytes;
      } else if (buffer.holds_partial_sums) {
        motion.per_lane = buffer.bytes / run.lanes;
      } else if (operand.batch_axis >= 0 && buffer.place != Place::Tile) {
        motion.per_sample = byte_size(operand.dtype, operand.layout.shape[operand.batch_axis] / run.batch *
                                                         operand.layout.strides[operand.batch_axis]);
      }
      stage.operands.push_back(plan_.address_of(operand));
      stage.motions.push_back(motion);
    });
    if (step.has_packed_weights) stage.operands[1] = plan_.addresses[step.inputs[1].buffer];
    for (int larger = 0; larger <= (run.batch % run.slices != 0); ++larger) {
      const Job& job =
          *(stage.jobs[larger] = job_for(cut_to(step, run.batch / run.slices + larger, run.batch), setting));
      scratch_bytes_ = std::max(
          scratch_bytes_, address_bytes(stage) + round_up(job.workspace_bytes, kBufferAlignment) + job.scratch_bytes);
    }
    return stage;
  }

  static int64_t address_bytes(const Stage& stage) {
    return round_up(stage.operands.size() * sizeof(std::byte*), kBufferAlignment);
  }
  std::byte* scratch_of(std::byte* memory, int thread) const {
    return memory + workspace_bytes_ + thread * scratch_bytes_;
  }

  void run_whole(const Stage& stage, std::byte* memory) const {
    stage.jobs[0]->run({stage.operands.data(), memory, scratch_of(memory, 0), scratch_bytes_, pool_.get(), false});
  }

  // A lane always gets the same slices, whichever thread carries it, so its partial sums never vary.
  void run_lane(const SlicedRun& run, int64_t lane, int thread, std::byte* scratch, double* seconds) const {
    auto* const operands = reinterpret_cast<std::byte**>(scratch);
    const int64_t slices = run.slices / run.lanes, lane_start = Frame::share_start(run.batch, run.lanes, lane);
    const int64_t lane_samples = Frame::share_start(run.batch, run.lanes, lane + 1) - lane_start;
    for (int64_t slice = 0; slice < slices; ++slice) {
      const int64_t start = Frame::share_start(lane_samples, slices, slice),
                    samples = Frame::share_start(lane_samples, slices, slice + 1) - start;
      for (size_t position = run.first; position < run.first + run.count; ++position) {
        const auto began = seconds ? Clock::now() : Clock::time_point();
        const Stage& stage = stages_[position];
        for (size_t i = 0; i < stage.operands.size(); ++i) {
          const auto& [per_sample, per_lane, per_thread] = stage.motions[i];
          operands[i] = stage.operands[i] + (lane_start + start) * per_sample + lane * per_lane + thread * per_thread;
        }
        const Job& job = *stage.jobs[samples > run.batch / run.slices];
        std::byte* const workspace = scratch + address_bytes(stage);
        job.run(
            {operands, workspace, workspace + round_up(job.workspace_bytes, kBufferAlignment), 0, nullptr, slice > 0});
        if (seconds) seconds[position] += std::chrono::duration<double>(Clock::now() - began).count();
      }
    }
  }

  // A sliced step's time is what the first thread spends on it, as the threads run side by side.
  void run_stages(double* seconds) const {
    const auto memory = claim_->buffer();
    auto run = plan_.sliced_runs.begin();
    for (size_t position = 0; position < stages_.size();) {
      if (run != plan_.sliced_runs.end() && run->first == position) {
        pool_->run(run->lanes, [&](int64_t lane, int thread) {
          run_lane(*run, lane, thread, scratch_of(memory->data(), thread), thread == 0 ? seconds : nullptr);
        });
        position += (run++)->count;
        continue;
      }
      const auto began = seconds ? Clock::now() : Clock::time_point();
      run_whole(stages_[position], memory->data());
      if (seconds) seconds[position] = std::chrono::duration<double>(Clock::now() - began).count();
      ++position;
    }
  }

  const Plan& plan_;
  std::shared_ptr<ThreadPool> pool_;
  std::vector<Stage> setup_, stages_;
  int64_t workspace_bytes_ = 0, scratch_bytes_ = 0;
  std::optional<WorkingMemory::Claim> claim_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Plan& plan, const Setting& setting, std::shared_ptr<ThreadPool> pool,
                                            std::shared_ptr<WorkingMemory> memory) {
  return std::make_unique<CpuExecutable>(plan, setting, std::move(pool), std::move(memory));
}

}  // namespace gradloom::cpu
