#include <mutex>
#include <utility>

#include "gradloom/autodiff/optimizer.h"
#include "gradloom/bindings/bindings.h"
#include "gradloom/plan/runner.h"

namespace gradloom::bindings {
namespace {

// Python may keep this for longer than its step lives.
struct LentStep {
  Optimizer::Step* step;

  Optimizer::Step& get() const {
    if (!step) fail("optimizer: a step can be used only during the call of update that got it");
    return *step;
  }
};

template <class Result, class... Arguments>
auto of_lent(Result (Optimizer::Step::*method)(Arguments...)) {
  return [method](const LentStep& self, Arguments... arguments) { return (self.get().*method)(arguments...); };
}

template <auto kUpdate>
Tensor with_lent_step(const Tensor& weight, const Tensor& gradient, const LentStep& lent) {
  return kUpdate(weight, gradient, lent.get());
}

// The core's optimizers are not thread-safe. The rule is passed with each call, as it refers to the Python object that
// owns this one.
class SharedOptimizer : public Optimizer {
 public:
  explicit SharedOptimizer(const Values& values)
      : Optimizer([this](const Tensor& w, const Tensor& g, Step& step) { return call_rule(w, g, step); }, values) {}

  template <class Build>
  std::shared_ptr<Runner> build(py::handle rule, Build graph) {
    const ReleasedGil released;
    const std::lock_guard held(mutex);
    if (rule_) fail("optimizer: update cannot build a graph with its own optimizer");
    rule_ = rule;
    const std::unique_ptr<py::handle, void (*)(py::handle*)> clears(&rule_, [](py::handle* h) { *h = {}; });
    return Runner::create(graph());
  }

  std::recursive_mutex mutex;

 private:
  Tensor call_rule(const Tensor& weight, const Tensor& gradient, Step& step) const {
    const py::gil_scoped_acquire gil;
    const py::object lent = py::cast(LentStep{&step});
    const std::unique_ptr<LentStep, void (*)(LentStep*)> recalls(lent.cast<LentStep*>(),
                                                                 [](LentStep* held) { held->step = nullptr; });
    return call_python(rule_, py::make_tuple(Tensor(step.param()), Tensor(weight), Tensor(gradient), lent))
        .cast<Tensor>();
  }

  py::handle rule_;
};

template <class Result, class... Arguments>
auto locked(Result (Optimizer::*method)(Arguments...)) {
  return [method](SharedOptimizer& self, Arguments... arguments) {
    const std::lock_guard held(self.mutex);
    return (self.*method)(arguments...);
  };
}

template <class Result, class... Arguments>
auto locked(Result (Optimizer::*method)(Arguments...) const) {
  return [method](SharedOptimizer& self, Arguments... arguments) {
    const std::lock_guard held(self.mutex);
    return (self.*method)(arguments...);
  };
}

}  // namespace

void bind_optimizers(py::module_& module) {
  py::class_<LentStep>(module, "OptimizerStep")
      .def("setting", of_lent(&Optimizer::Step::setting), WithoutGil())
      .def("complement", of_lent(&Optimizer::Step::complement), WithoutGil())
      .def("bias_correction", of_lent(&Optimizer::Step::bias_correction), WithoutGil())
      .def("uses", of_lent(&Optimizer::Step::uses))
      .def("fixed", of_lent(&Optimizer::Step::fixed))
      .def("count", of_lent(&Optimizer::Step::count))
      .def("state", of_lent(&Optimizer::Step::state), WithoutGil())
      .def("store", of_lent(&Optimizer::Step::store), WithoutGil());
  module.def("sgd_update", with_lent_step<sgd_update>, WithoutGil());
  module.def("adamw_update", with_lent_step<adamw_update>, WithoutGil());
  py::class_<SharedOptimizer>(module, "Optimizer")
      .def(py::init<const Optimizer::Values&>())
      .def("set_values", locked(&Optimizer::set_values), WithoutGil())
      .def("add_group", locked(&Optimizer::add_group), WithoutGil())
      .def("set_weight_decay", locked(&Optimizer::set_weight_decay), WithoutGil())
      .def("state_of", locked(&Optimizer::state_of), WithoutGil())
      .def("updates", locked(&Optimizer::updates), WithoutGil())
      .def("steps_of", locked(&Optimizer::steps_of), WithoutGil())
      .def("set_steps_of", locked(&Optimizer::set_steps_of), WithoutGil())
      .def("reset", locked(&Optimizer::reset), WithoutGil())
      .def("optimize",
           [](SharedOptimizer& self, const Runner& backward, const py::function& rule) {
             return self.build(rule, [&] { return optimize(backward.graph(), self); });
           })
      .def("step_from_accumulators", [](SharedOptimizer& self, const Tensors& params, const py::function& rule) {
        return self.build(rule, [&] { return step_from_accumulators(params, self); });
      });
}

}  // namespace gradloom::bindings
