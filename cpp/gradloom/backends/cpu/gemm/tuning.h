// The backend's side of the tuner: products as problems that can be timed. The search and the file are in Python.
#pragma once

#include "gradloom/backends/cpu/cpu.h"
#include "gradloom/backends/cpu/gemm/config.h"
#include "gradloom/core/host_buffer.h"

namespace gradloom::cpu {

// One product, on operands of its own, so that timing it touches no tensor.
class Trial {
 public:
  // The form of packed weights is settled while a graph is planned, and all else when its jobs are made.
  enum class Subject { Packing, Job };

  // In its graph, `reuse_bytes` of other weights are read between two uses of the product's own.
  Trial(std::string key, Subject subject, const KernelStep& step, const Setting& setting, int64_t reuse_bytes,
        std::shared_ptr<ThreadPool> pool);

  const std::string& key() const { return key_; }
  double multiply_adds() const;
  std::vector<Knob> knobs(const Choice::Values& choice) const;
  // Choices with the same description do the same work.
  std::string describe(const Choice::Values& choice) const;
  // The time of one run with each choice in turn, as the mean of `repeats`.
  std::vector<double> seconds(const std::vector<Choice::Values>& choices, int64_t repeats);

 private:
  struct Candidate {
    JobPtr job;
    int64_t weight_bytes;
  };

  Setting setting_with(const Choice::Values& choice) const;
  const Candidate& candidate(const Choice::Values& choice);
  void make_operands();

  std::string key_;
  Subject subject_;
  KernelStep step_;
  GemmProblem problem_;
  Setting setting_;
  int64_t reuse_bytes_;
  std::shared_ptr<ThreadPool> pool_;
  std::map<Choice::Values, Candidate> candidates_;
  std::vector<std::unique_ptr<HostBuffer>> buffers_;
  std::vector<std::byte*> operands_;
  // Runs go round many copies of the weights, which are then as far from the core as they are in the graph.
  std::unique_ptr<HostBuffer> weights_, temporary_;
  int64_t weights_size_ = 0, temporary_size_ = 0, next_copy_ = 0;
};

// Gives a trial's winner, from a file or by timing it.
using Search = std::function<Choice::Values(std::shared_ptr<Trial>)>;

// Asks about each problem once, so that a product and its packed weights agree. Used under the context's lock.
class Tuner {
 public:
  Tuner(Search search, const Setting& setting, std::shared_ptr<ThreadPool> pool)
      : search_(std::move(search)), setting_(setting), pool_(std::move(pool)) {}

  Setting for_packing(const KernelStep& product);
  Setting for_job(const KernelStep& product, Setting setting, int64_t reuse_bytes);

 private:
  const Choice::Values& winner(const std::string& key, Trial::Subject subject, const KernelStep& product,
                               const Setting& setting, int64_t reuse_bytes);

  Search search_;
  Setting setting_;
  std::shared_ptr<ThreadPool> pool_;
  std::map<std::string, Choice::Values> winners_;
};

std::shared_ptr<Backend> make_tuned_backend(const CpuOptions& options, Search search);

}  // namespace gradloom::cpu
