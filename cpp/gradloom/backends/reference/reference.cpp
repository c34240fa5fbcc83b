#include "gradloom/backends/reference/reference.h"

#include <chrono>

#include "gradloom/backends/reference/kernels.h"
#include "gradloom/core/host_buffer.h"

namespace gradloom {
namespace {

class ReferenceExecutable final : public Executable {
 public:
  explicit ReferenceExecutable(const Plan& plan) : plan_(plan) {}

  void rebind() override {}

  void run_setup(std::span<const int> steps) override {
    for (int step : steps) reference::run_step(plan_, plan_.setup[step]);
  }

  void run() override {
    for (const Step& step : plan_.steps) reference::run_step(plan_, step);
  }

  std::vector<double> profile() override {
    std::vector<double> seconds;
    for (const Step& step : plan_.steps) {
      const auto start = std::chrono::steady_clock::now();
      reference::run_step(plan_, step);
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
  Target target_{.optimizes = false};
};

}  // namespace

std::shared_ptr<Backend> make_reference_backend() { return std::make_shared<ReferenceBackend>(); }

}  // namespace gradloom
