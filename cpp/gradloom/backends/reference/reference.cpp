#include "gradloom/backends/reference/reference.h"

#include <chrono>

#include "gradloom/backends/reference/maps.h"
#include "gradloom/core/host_buffer.h"
#include "gradloom/plan/plan.h"

namespace gradloom {
namespace {

void run_reference_step(const Plan& plan, const Step& step) {
  const auto on_host = [&](const std::vector<Operand>& operands) {
    std::vector<HostOperand> result;
    for (const Operand& operand : operands)
      result.push_back({plan.addresses[operand.buffer], operand.dtype, operand.layout});
    return result;
  };
  if (const auto* kernel = step.as<KernelStep>())
    return kernel->op->reference({kernel->attrs, on_host(kernel->inputs), on_host(kernel->outputs)});
  const MapStep& map = *step.as<MapStep>();
  reference::run_map(map, {{}, on_host(map.inputs), on_host(map.outputs)});
}

class ReferenceExecutable final : public Executable {
 public:
  explicit ReferenceExecutable(const Plan& plan) : plan_(plan) {}

  void rebind() override {}

  void run_setup(std::span<const int> steps) override {
    for (int step : steps) run_reference_step(plan_, plan_.setup[step]);
  }

  void run() override {
    for (const Step& step : plan_.steps) run_reference_step(plan_, step);
  }

  std::vector<double> profile() override {
    std::vector<double> seconds;
    for (const Step& step : plan_.steps) {
      const auto start = std::chrono::steady_clock::now();
      run_reference_step(plan_, step);
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return seconds;
  }

 private:
  const Plan& plan_;
};

class ReferenceBackend final : public Backend {
 public:
  std::string name() const override { return "reference"; }
  const Target& target() const override { return target_; }
  std::shared_ptr<Buffer> allocate(int64_t bytes) override { return std::make_shared<HostBuffer>(bytes); }
  std::unique_ptr<Executable> prepare(const Plan& plan) override { return std::make_unique<ReferenceExecutable>(plan); }

 private:
  Target target_{.optimizes = false, .has_kernel = [](const OpDef& op) { return op.reference != nullptr; }};
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace gradloom
