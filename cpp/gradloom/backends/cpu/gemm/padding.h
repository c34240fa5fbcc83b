// Copies of a convolution's images with their border of zeros.
#pragma once

#include "gradloom/backends/cpu/gemm/config.h"

namespace gradloom::cpu {

// Either all threads pad the whole images before a product, or each keeps a window of the lines that it is working on.
// Large images then never make the way to far memory and back.
class Padder {
 public:
  // A window holds `window_lines` padded lines, and 0 stands for the whole images.
  Padder(const PaddedImages& images, int64_t window_lines, const Setting& setting);

  // Both lie at the start of their memory.
  int64_t workspace_bytes() const { return window_lines_ ? 0 : images_.bytes(); }
  int64_t scratch_bytes() const;

  // Before the first task of a run.
  void begin(const Frame& frame) const;
  std::byte* start(const Frame& frame, std::byte* scratch) const;
  // Moves a thread's window over these offsets into the padded images, and returns the offset of its start.
  int64_t cover(const Frame& frame, std::byte* scratch, Range offsets) const;

 private:
  void fill(const Frame& frame, Range lines, float* out) const;

  PaddedImages images_;
  int64_t window_lines_, tasks_;
  CopyFunction copy_;
};

}  // namespace gradloom::cpu
