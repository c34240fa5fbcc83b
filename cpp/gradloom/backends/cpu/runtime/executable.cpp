#include "gradloom/backends/cpu/runtime/executable.h"

#include <chrono>

#include "gradloom/backends/cpu/gemm/tuning.h"
#include "gradloom/backends/cpu/kernel_table.h"
#include "gradloom/backends/cpu/runtime/subnormals.h"
#include "gradloom/backends/cpu/runtime/task_log.h"

namespace gradloom::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// In the order of Frame::operands.
template <class StepType, class Visit>
void for_each_operand(StepType& step, const Visit& visit) {
  const auto visit_all = [&](auto& computation) {
    for (auto& operand : computation.inputs) visit(operand);
    for (auto& operand : computation.outputs) visit(operand);
  };
  if (auto* pack = step.template as<PackStep>()) {
    for (auto& operand : pack->product.inputs) visit(operand);
    return visit(pack->output);
  }
  visit_all(*step.computation());
  if (auto* product = step.product(); product && product->epilogue) visit_all(*product->epilogue);
}

Step cut_to(Step step, int64_t samples, int64_t batch) {
  for_each_operand(step, [&](Operand& operand) {
    if (operand.batch_axis >= 0)
      operand.layout.shape[operand.batch_axis] = operand.layout.shape[operand.batch_axis] / batch * samples;
  });
  return step;
}

// Makes the jobs of one plan, with the tuner's choices if there is one.
class JobFactory {
 public:
  JobFactory(const Plan& plan, Tuner* tuner) : plan_(plan), tuner_(tuner) {
    if (!tuner) return;
    for (const BufferInfo& buffer : plan.buffers) lasting_bytes_ += is_lasting(buffer) ? buffer.bytes : 0;
    for_each_step(plan.steps, [&](const Step& step) {
      if (const KernelStep* product = step.product()) ++uses_[product->inputs[1].buffer];
    });
  }

  // The setup's products run too seldom to be worth tuning.
  JobPtr setup_job(const Step& step, const Setting& setting) const {
    return step.product() ? job_for(step, setting) : job(step, setting);
  }

  JobPtr job(const Step& step, const Setting& setting) const {
    if (!tuner_) return job_for(step, setting);
    if (const auto* pack = step.as<PackStep>()) return job_for(step, tuner_->for_packing(pack->product));
    const KernelStep* product = step.product();
    return job_for(step, product ? tuner_->for_job(*product, setting, reuse_bytes(*product)) : setting);
  }

 private:
  static bool is_lasting(const BufferInfo& buffer) {
    return buffer.place == Place::Leaf || buffer.place == Place::Persistent;
  }

  int64_t reuse_bytes(const KernelStep& product) const {
    const int weights = product.inputs[1].buffer;
    const bool is_near = product.inputs[0].batch_axis >= 0 || !is_lasting(plan_.buffers[weights]);
    return is_near ? 0 : lasting_bytes_ / uses_.at(weights);
  }

  const Plan& plan_;
  Tuner* tuner_;
  int64_t lasting_bytes_ = 0;
  std::map<int, int64_t> uses_;
};

std::string label_in_log(const Step& step) {
  const auto* region = step.as<Region>();
  return region ? text("a region of ", region->steps.size(), " steps") : text(step.label(), " ", show(step.shape()));
}

// How an operand's address moves from one sample, shard or thread to the next.
struct Motion {
  int64_t per_sample = 0, per_shard = 0, per_thread = 0;
};

struct Stage {
  const Step* step;
  // In a region the slices have up to two sizes, and the second job is for the larger.
  JobPtr jobs[2]{};
  std::vector<std::byte*> operands{};
  std::vector<Motion> motions{};
  bool flushes = false;

  void run(const Frame& frame, bool is_larger = false) const {
    if (!flushes) return jobs[is_larger]->run(frame);
    const FlushScope scope(true);
    jobs[is_larger]->run(frame);
  }
};

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Plan& plan, const Setting& setting, std::shared_ptr<ThreadPool> pool,
                std::shared_ptr<SharedMemory> memory, const JobFactory& factory)
      : plan_(plan), pool_(std::move(pool)) {
    const Setting alone{setting.kernels, 1, setting.fast_math, setting.tables};
    for (const Step& step : plan.setup) setup_.push_back(whole_stage(step, factory.setup_job(step, setting)));
    for (const Step& step : plan.steps) {
      const auto* region = step.as<Region>();
      if (!region) {
        stages_.push_back(whole_stage(step, factory.job(step, setting)));
        continue;
      }
      for (const Step& inner : region->steps) stages_.push_back(sliced_stage(inner, *region, alone, factory));
    }
    mark_flushing_stages();
    workspace_bytes_ = round_up(workspace_bytes_, kBufferAlignment);
    scratch_bytes_ = round_up(scratch_bytes_, kBufferAlignment);
    claim_.emplace(std::move(memory), workspace_bytes_ + scratch_bytes_ * pool_->threads());
    rebind();
  }

  void rebind() override {
    for (auto* stages : {&setup_, &stages_}) {
      for (Stage& stage : *stages) {
        stage.operands.clear();
        for_each_operand(*stage.step, [&](const Operand& each) { stage.operands.push_back(plan_.address_of(each)); });
        if (const KernelStep* product = stage.step->product(); product && product->has_packed_weights)
          stage.operands[1] = plan_.addresses[product->inputs[1].buffer];
      }
    }
  }

  void run_setup(std::span<const int> steps) override {
    const auto memory = claim_->buffer();
    for (int step : steps) run_whole(setup_[step], memory->data());
  }

  void run() override { run_stages(nullptr); }

  std::vector<double> profile() override {
    std::vector<double> seconds(stages_.size());
    run_stages(seconds.data());
    return seconds;
  }

 private:
  // State, and the gradients that only state depends on, may decay without end. What the caller gets stays exact.
  void mark_flushing_stages() {
    std::vector<bool> is_returned(plan_.buffers.size());
    for (const Operand& output : plan_.outputs) is_returned[output.buffer] = true;
    for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) {
      const Step& step = *stage->step;
      const bool leads_to_output = std::ranges::any_of(step.writes(), [&](int buffer) { return is_returned[buffer]; });
      stage->flushes = !leads_to_output || plan_.writes_leaf(step);
      if (!leads_to_output) continue;
      for (int buffer : step.reads()) is_returned[buffer] = !plan_.buffers[buffer].is_read_before_written();
    }
  }

  Stage whole_stage(const Step& step, JobPtr job) {
    Stage stage{&step, {std::move(job)}};
    workspace_bytes_ = std::max(workspace_bytes_, stage.jobs[0]->workspace_bytes);
    scratch_bytes_ = std::max(scratch_bytes_, stage.jobs[0]->scratch_bytes);
    return stage;
  }

  // A thread's scratch then holds the operands' addresses, the job's workspace and the job's own scratch.
  Stage sliced_stage(const Step& step, const Region& region, const Setting& setting, const JobFactory& factory) {
    Stage stage{&step};
    for_each_operand(step, [&](const Operand& operand) {
      const BufferInfo& buffer = plan_.buffers[operand.buffer];
      Motion& motion = stage.motions.emplace_back();
      if (buffer.place == Place::Slice) {
        motion.per_thread = plan_.slice_bytes;
      } else if (buffer.holds_partial_sums) {
        motion.per_shard = buffer.bytes / region.shards;
      } else if (operand.batch_axis >= 0 && buffer.place != Place::Tile) {
        motion.per_sample = byte_size(operand.dtype, operand.layout.shape[operand.batch_axis] / region.batch *
                                                         operand.layout.strides[operand.batch_axis]);
      }
    });
    for (int larger = 0; larger <= (region.batch % region.slices != 0); ++larger) {
      const Step cut = cut_to(step, region.batch / region.slices + larger, region.batch);
      const Job& job = *(stage.jobs[larger] = factory.job(cut, setting));
      scratch_bytes_ = std::max(
          scratch_bytes_, address_bytes(stage) + round_up(job.workspace_bytes, kBufferAlignment) + job.scratch_bytes);
    }
    return stage;
  }

  static int64_t address_bytes(const Stage& stage) {
    return round_up(stage.motions.size() * sizeof(std::byte*), kBufferAlignment);
  }
  std::byte* scratch_of(std::byte* memory, int thread) const {
    return memory + workspace_bytes_ + thread * scratch_bytes_;
  }

  void run_whole(const Stage& stage, std::byte* memory) const {
    stage.run({stage.operands.data(), memory, scratch_of(memory, 0), scratch_bytes_, pool_.get(), false});
  }

  // A shard always gets the same slices, whichever thread carries it, so its partial sums never vary.
  void run_shard(const Region& region, size_t first, int64_t shard, int thread, std::byte* scratch,
                 double* seconds) const {
    auto* const operands = reinterpret_cast<std::byte**>(scratch);
    const int64_t slices = region.slices / region.shards,
                  first_sample = Frame::shard_start(region.batch, region.shards, shard);
    const int64_t shard_samples = Frame::shard_start(region.batch, region.shards, shard + 1) - first_sample;
    for (int64_t slice = 0; slice < slices; ++slice) {
      const int64_t start = Frame::shard_start(shard_samples, slices, slice),
                    samples = Frame::shard_start(shard_samples, slices, slice + 1) - start;
      for (size_t position = first; position < first + region.steps.size(); ++position) {
        const auto began = seconds ? Clock::now() : Clock::time_point();
        const Stage& stage = stages_[position];
        for (size_t i = 0; i < stage.operands.size(); ++i) {
          const auto& [per_sample, per_shard, per_thread] = stage.motions[i];
          operands[i] =
              stage.operands[i] + (first_sample + start) * per_sample + shard * per_shard + thread * per_thread;
        }
        const bool is_larger = samples > region.batch / region.slices;
        std::byte* const workspace = scratch + address_bytes(stage);
        std::byte* const own = workspace + round_up(stage.jobs[is_larger]->workspace_bytes, kBufferAlignment);
        stage.run({operands, workspace, own, 0, nullptr, slice > 0}, is_larger);
        if (seconds) seconds[position] += std::chrono::duration<double>(Clock::now() - began).count();
      }
    }
  }

  // In a region, a step's time is what the first thread spends on it, as the threads run side by side.
  void run_stages(double* seconds) const {
    const auto memory = claim_->buffer();
    TaskLog* const log = TaskLog::current;
    size_t position = 0;
    for (const Step& step : plan_.steps) {
      if (log) log->begin_step([&] { return label_in_log(step); });
      if (const auto* region = step.as<Region>()) {
        pool_->run(region->shards, [&](int64_t shard, int thread) {
          run_shard(*region, position, shard, thread, scratch_of(memory->data(), thread), thread ? nullptr : seconds);
        });
        position += region->steps.size();
        continue;
      }
      const auto began = seconds ? Clock::now() : Clock::time_point();
      run_whole(stages_[position], memory->data());
      if (seconds) seconds[position] = std::chrono::duration<double>(Clock::now() - began).count();
      ++position;
    }
    if (log) log->begin_step([] { return TaskLog::kBetweenRuns; });
  }

  const Plan& plan_;
  std::shared_ptr<ThreadPool> pool_;
  std::vector<Stage> setup_, stages_;  // A region's steps stand in its place.
  int64_t workspace_bytes_ = 0, scratch_bytes_ = 0;
  std::optional<SharedMemory::Claim> claim_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(const Plan& plan, const Setting& setting, std::shared_ptr<ThreadPool> pool,
                                            std::shared_ptr<SharedMemory> memory, Tuner* tuner) {
  return std::make_unique<CpuExecutable>(plan, setting, std::move(pool), std::move(memory), JobFactory(plan, tuner));
}

}  // namespace gradloom::cpu
