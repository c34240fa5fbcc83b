// How a scan runs. Its body is a plan of its own, which is run once per step, so a backend needs no code for loops.
#pragma once

#include "gradloom/plan/plan.h"

namespace gradloom {

// A plan whose memory lies within that of another.
struct InnerPlan {
  struct Home {
    int place;  // What it lies in: a buffer of the outer plan or, for a loop, an operand of its step.
    int64_t offset = 0;
  };

  Plan plan;
  std::vector<Home> homes;  // One for each buffer.
};

// The setup of its plan starts the loop. Each run then reads one slice of the inputs, and writes one of the outputs.
struct Loop : InnerPlan {
  int64_t length;
  std::vector<TensorType> outputs;  // Those of the scan, the step's number, and the memory that the plan needs.
};

// The loop that a step stands for, or null.
const Loop* loop_of(const Step& step);
// Replaces each scan by a loop that is planned for the target.
Graph with_planned_loops(Graph graph, const Target& target);
// Has the backend prepare each loop of the plan, and each stretch of steps between them.
std::unique_ptr<Executable> prepare_with_loops(Backend& backend, const Plan& plan);

}  // namespace gradloom
