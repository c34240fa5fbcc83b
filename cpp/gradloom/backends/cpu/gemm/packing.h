// Copies of a product's operands, laid out for the micro-kernels.
#pragma once

#include "gradloom/backends/cpu/gemm/config.h"

namespace gradloom::cpu {

// Packs all of b, on all threads. The result has, for each part and each item in it, all panels of [K][NR].
class BPacker {
 public:
  BPacker(const GemmProblem& problem, const Tile& tile, const Setting& setting);

  int64_t start_of(int64_t part) const { return starts_[part]; }
  int64_t floats() const { return starts_.back(); }
  // Reads the frame's second operand.
  void run(const Frame& frame, const GemmProblem& problem, float* packed) const;

 private:
  Tile tile_;
  Ints starts_{0};
  int64_t tasks_;
};

// Packs blocks of a into a thread's scratch memory, in panels of MR rows or in pairs.
class APacker {
 public:
  APacker(const GemmProblem& problem, const Tile& tile, const BlockedConfig& config, OffsetTables& tables);

  int64_t bytes() const { return byte_size(DType::Float32, block_floats_ * blocks_); }
  // Points `args` at the panels of a task's `index`-th block of K. With `packs`, it first copies them from args.a.
  void place(GemmArgs& args, int64_t index, bool packs, float* memory) const;

 private:
  Tile tile_;
  int64_t block_floats_, blocks_, step_;
  AAccess access_;
  OffsetTables::Table rows_, columns_;
};

// Converts blocks of a matmul's narrow a to rows of float32, in a thread's scratch memory.
class AWidener {
 public:
  AWidener(const GemmProblem& problem, const Tile& tile, const BlockedConfig& config, OffsetTables& tables);

  int64_t bytes() const { return bytes_; }
  // Points `args` at a copy of its block, which starts at `corner`.
  void place(GemmArgs& args, std::byte* corner, float* memory) const;

 private:
  CopyFunction load_;
  MatrixPair::Matrix a_;
  int64_t stride_, bytes_;
  OffsetTables::Table rows_, columns_;
};

}  // namespace gradloom::cpu
