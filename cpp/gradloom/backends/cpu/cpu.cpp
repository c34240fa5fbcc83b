#include "gradloom/backends/cpu/cpu.h"

#include "gradloom/backends/reference/reference.h"
#include "gradloom/plan/plan.h"

namespace gradloom {
namespace {

class CpuBackend final : public Backend {
 public:
  std::string name() const override { return "cpu"; }
  const Target& target() const override { return target_; }
  std::shared_ptr<Buffer> allocate(int64_t bytes) override { return plain_->allocate(bytes); }
  std::unique_ptr<Executable> prepare(const Plan& plan) override { return plain_->prepare(plan); }

 private:
  Target target_;
  std::shared_ptr<Backend> plain_ = make_reference_backend();
};

}  // namespace

std::shared_ptr<Backend> make_cpu_backend(const CpuOptions&) { return std::make_shared<CpuBackend>(); }
std::vector<std::string> available_isas() { return {"baseline"}; }
std::string default_isa() { return "baseline"; }
int default_thread_count() { return 1; }

}  // namespace gradloom
