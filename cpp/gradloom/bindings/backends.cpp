// The built-in backends, and the bridge to a backend that is written in Python.
#include "gradloom/backends/cpu/cpu.h"
#include "gradloom/backends/cpu/gemm/tuning.h"
#include "gradloom/backends/cpu/runtime/machine.h"
#include "gradloom/backends/cpu/runtime/task_log.h"
#include "gradloom/backends/reference/reference.h"
#include "gradloom/bindings/steps.h"

namespace gradloom::bindings {
namespace {

py::list steps_to_python(const std::vector<Step>& steps, const Plan& plan) {
  py::list result;
  for (const Step& step : steps) result.append(step_to_python(step, &plan));
  return result;
}

std::vector<uintptr_t> addresses_of(const Plan& plan) {
  std::vector<uintptr_t> addresses;
  for (std::byte* address : plan.addresses) addresses.push_back(reinterpret_cast<uintptr_t>(address));
  return addresses;
}

// Calls methods of a Python object from any thread.
class PythonPeer {
 public:
  explicit PythonPeer(py::object object) : object_(hold(std::move(object))) {}
  const py::object& object() const { return *object_; }

 protected:
  template <class Result = void, class... Arguments>
  Result call(const char* method, Arguments... arguments) const {
    const py::gil_scoped_acquire gil;
    return call_python(object_->attr(method), py::make_tuple(arguments...)).template cast<Result>();
  }

 private:
  std::shared_ptr<py::object> object_;
};

class PythonBuffer final : public Buffer, public PythonPeer {
 public:
  explicit PythonBuffer(py::object buffer)
      : PythonPeer(std::move(buffer)), address_(object().attr("address").cast<uintptr_t>()) {}

  std::byte* data() const override { return reinterpret_cast<std::byte*>(address_); }
  void write(int64_t offset, const void* source, int64_t bytes) override {
    call("write", offset, reinterpret_cast<uintptr_t>(source), bytes);
  }
  void read(int64_t offset, void* destination, int64_t bytes) const override {
    call("read", offset, reinterpret_cast<uintptr_t>(destination), bytes);
  }
  void clear() override { call("clear"); }

 private:
  uintptr_t address_;
};

class PythonExecutable final : public Executable, PythonPeer {
 public:
  PythonExecutable(py::object executable, const Plan& plan) : PythonPeer(std::move(executable)), plan_(plan) {}

  void rebind() override { call("rebind", addresses_of(plan_)); }
  void run_setup(std::span<const int> steps) override { call("run_setup", std::vector(steps.begin(), steps.end())); }
  void run() override { call("run"); }
  std::vector<double> profile() override { return call<std::vector<double>>("profile"); }

 private:
  const Plan& plan_;
};

class PythonBackend final : public Backend, PythonPeer {
 public:
  explicit PythonBackend(py::object backend)
      : PythonPeer(std::move(backend)), name_(object().attr("name").cast<std::string>()) {
    target_.arena_slack = object().attr("arena_slack").cast<int64_t>();
    target_.has_kernel = [this](const OpDef& op) { return call<bool>("has_kernel", op.name); };
    target_.takes_epilogue = [this](const KernelStep& step) {
      const py::gil_scoped_acquire gil;
      return call<bool>("takes_epilogue", step_to_python(step, nullptr));
    };
  }

  std::string name() const override { return name_; }
  const Target& target() const override { return target_; }

  std::shared_ptr<Buffer> allocate(int64_t bytes) override {
    const py::gil_scoped_acquire gil;
    return buffer_from_python(call<py::object>("allocate", bytes));
  }

  std::unique_ptr<Executable> prepare(const Plan& plan) override {
    const py::gil_scoped_acquire gil;
    const py::list setup = steps_to_python(plan.setup, plan), steps = steps_to_python(plan.steps, plan);
    return std::make_unique<PythonExecutable>(call<py::object>("prepare", setup, steps, addresses_of(plan)), plan);
  }

 private:
  std::string name_;
  Target target_;
};

void bind_tuning(py::module_& module) {
  using namespace py::literals;
  using cpu::Trial;
  py::class_<Trial, std::shared_ptr<Trial>>(module, "Trial", "A product of the cpu backend, as the tuner sees it.")
      .def_property_readonly("key", &Trial::key)
      .def_property_readonly("multiply_adds", &Trial::multiply_adds)
      .def("knobs", &Trial::knobs, "choice"_a)
      .def("describe", &Trial::describe, "choice"_a)
      .def("seconds", &Trial::seconds, "choices"_a, "repeats"_a, WithoutGil());
  module.def("tuned_cpu_backend", [](int threads, bool fast_math, py::function search) {
    return cpu::make_tuned_backend({threads, fast_math}, [search = hold(search)](std::shared_ptr<Trial> trial) {
      const py::gil_scoped_acquire gil;
      return call_python(*search, py::make_tuple(trial)).cast<cpu::Choice::Values>();
    });
  });
  module.def("core_cache_bytes", cpu::core_cache_bytes);
}

// For each step that `work` runs: its label, its serial seconds, and the seconds of each task of each phase.
auto log_tasks(const py::function& work) {
  TaskLog log;
  call_python(work, py::tuple());
  std::vector<std::tuple<std::string, double, std::vector<std::vector<double>>>> rows;
  for (const auto& [label, serial_seconds, phases] : log.finish()) rows.emplace_back(label, serial_seconds, phases);
  return rows;
}

}  // namespace

std::shared_ptr<Buffer> buffer_from_python(py::object buffer) {
  return std::make_shared<PythonBuffer>(std::move(buffer));
}

py::object buffer_to_python(const Buffer& buffer) {
  const auto* peer = dynamic_cast<const PythonBuffer*>(&buffer);
  return peer ? peer->object() : py::none();
}

void bind_backends(py::module_& module) {
  bind_steps(module);
  py::class_<Backend, std::shared_ptr<Backend>>(module, "Backend").def_property_readonly("name", &Backend::name);
  module.def("reference_backend", make_reference_backend);
  module.def("cpu_backend", [](int threads, bool fast_math) { return make_cpu_backend({threads, fast_math}); });
  module.def("openmp_cpu_backend", [](int threads, uintptr_t parallel) {
    const auto function = reinterpret_cast<decltype(CpuOptions::openmp_parallel)>(parallel);
    return make_cpu_backend({.threads = threads, .openmp_parallel = function});
  });
  module.def("python_backend", [](py::object backend) -> std::shared_ptr<Backend> {
    return std::make_shared<PythonBackend>(std::move(backend));
  });
  bind_tuning(module);
  module.def("log_tasks", log_tasks);
  module.def("available_isas", available_isas);
  module.def("measure_fma_peak", measure_fma_peak, WithoutGil());
  module.def("default_isa", default_isa);
  module.def("default_thread_count", default_thread_count);
}

}  // namespace gradloom::bindings
