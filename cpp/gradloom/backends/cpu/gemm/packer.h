// Packs all of a product's b, on all threads.
#pragma once

#include "gradloom/backends/cpu/gemm/blocking.h"

namespace gradloom::cpu {

// The result has, for each part and each item in it, all panels at their full depth.
class Packer {
 public:
  Packer(const ProductForm& form, const Panels& panels, const Setting& setting);

  int64_t start_of(int64_t part) const { return starts_[part]; }
  int64_t floats() const { return starts_.back(); }
  // Reads the frame's second operand. With `checks`, returns true only if all of it is finite.
  bool run(const Frame& frame, const ProductForm& form, const Panels& panels, float* packed, bool checks) const;

 private:
  Ints starts_;
  int64_t tasks_;
};

}  // namespace gradloom::cpu
