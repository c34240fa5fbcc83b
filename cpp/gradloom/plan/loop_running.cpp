#include <deque>
#include <unordered_map>

#include "gradloom/plan/loops.h"

namespace gradloom {
namespace {

// Some steps of a plan, with only the buffers that they use.
class Stretch : public InnerPlan {
 public:
  Stretch(const Plan& whole, Steps setup, Steps steps) : whole_(whole) {
    plan.setup = std::move(setup);
    plan.steps = std::move(steps);
    plan.slice_bytes = whole.slice_bytes;
    for (Steps* list : {&plan.setup, &plan.steps}) {
      for_each_step(*list, [&](Step& step) {
        auto* pack = step.as<PackStep>();
        renumber(pack ? pack->product : *step.computation());
        if (pack) renumber(pack->output);
        if (auto* product = step.product(); product && product->epilogue) renumber(*product->epilogue);
      });
    }
  }

 private:
  void renumber(Computation& step) {
    for (auto* operands : {&step.inputs, &step.outputs}) {
      for (Operand& operand : *operands) renumber(operand);
    }
  }

  void renumber(Operand& operand) {
    const auto [entry, is_new] = numbers_.try_emplace(operand.buffer, static_cast<int>(homes.size()));
    if (is_new) {
      homes.push_back({operand.buffer});
      plan.buffers.push_back(whole_.buffers[operand.buffer]);
    }
    operand.buffer = entry->second;
  }

  const Plan& whole_;
  std::unordered_map<int, int> numbers_;
};

class ExecutableWithLoops final : public Executable {
 public:
  ExecutableWithLoops(Backend& backend, const Plan& plan) : plan_(plan) {
    parts_.push_back({Stretch(plan, plan.setup, {})});
    for (auto first = plan.steps.begin(); first != plan.steps.end();) {
      if (const Loop* loop = loop_of(*first)) {
        const std::vector<int64_t> all = first_axes(std::ssize(loop->plan.setup));
        parts_.push_back({*loop, first->as<KernelStep>(), loop->length, {all.begin(), all.end()}});
        ++first;
        continue;
      }
      const auto end = std::find_if(first, plan.steps.end(), loop_of);
      parts_.push_back({Stretch(plan, {}, {first, end})});
      first = end;
    }
    for (Part& part : parts_) {
      place(part);
      part.executable = prepare_with_loops(backend, part.inner.plan);
    }
  }

  void rebind() override {
    for (Part& part : parts_) {
      place(part);
      part.executable->rebind();
    }
  }

  void run_setup(std::span<const int> steps) override { parts_[0].executable->run_setup(steps); }

  void run() override {
    for (auto part = parts_.begin() + 1; part != parts_.end(); ++part) {
      if (part->loop) part->executable->run_setup(part->start);
      for (int64_t i = 0; i < part->runs; ++i) part->executable->run();
    }
  }

  std::vector<double> profile() override {
    std::vector<double> seconds;
    for (auto part = parts_.begin() + 1; part != parts_.end(); ++part) {
      if (!part->loop) {
        std::ranges::copy(part->executable->profile(), std::back_inserter(seconds));
        continue;
      }
      part->executable->run_setup(part->start);
      double& total = seconds.emplace_back();
      for (int64_t i = 0; i < part->runs; ++i) {
        for (double step : part->executable->profile()) total += step;
      }
    }
    return seconds;
  }

 private:
  struct Part {
    InnerPlan inner;
    const KernelStep* loop = nullptr;
    int64_t runs = 1;
    std::vector<int> start{};  // All the setup steps of a loop.
    std::unique_ptr<Executable> executable{};
  };

  void place(Part& part) const {
    const auto address_of = [&](size_t index) {
      if (!part.loop) return plan_.addresses[index];
      const auto &inputs = part.loop->inputs, &outputs = part.loop->outputs;
      return plan_.address_of(index < inputs.size() ? inputs[index] : outputs[index - inputs.size()]);
    };
    auto& addresses = part.inner.plan.addresses;
    addresses.clear();
    for (const auto& [index, offset] : part.inner.homes) addresses.push_back(address_of(index) + offset);
  }

  const Plan& plan_;
  std::deque<Part> parts_;  // The first is the setup.
};

}  // namespace

std::unique_ptr<Executable> prepare_with_loops(Backend& backend, const Plan& plan) {
  if (std::ranges::none_of(plan.steps, loop_of)) return backend.prepare(plan);
  return std::make_unique<ExecutableWithLoops>(backend, plan);
}

}  // namespace gradloom
