// The squares into which Winograd's method cuts a convolution's result.
#pragma once

#include "gradloom/backends/cpu/gemm/config.h"

namespace gradloom::cpu {

class WinogradTiles {
 public:
  // Offsets by row and column. A negative one lies outside the image.
  struct Pixels {
    int64_t offsets[36];
  };

  WinogradTiles(const GemmProblem& problem, int64_t side)
      : inputs_(problem.plain->images),
        results_{inputs_.batch, problem.plain->height, problem.plain->width, problem.n},
        side_(side),
        down_(ceil_div(results_.height, side)),
        across_(ceil_div(results_.width, side)) {}

  int64_t count() const { return inputs_.batch * down_ * across_; }
  Pixels inputs(int64_t tile) const { return square(inputs_, tile, side_ + 2); }
  Pixels results(int64_t tile) const { return square(results_, tile, side_); }

 private:
  Pixels square(const PaddedImages& images, int64_t tile, int64_t size) const {
    const int64_t image = tile / (across_ * down_), top = tile / across_ % down_ * side_ - images.top,
                  left = tile % across_ * side_ - images.left;
    Pixels pixels;
    int64_t* next = pixels.offsets;
    for (int64_t row = top; row < top + size; ++row) {
      const int64_t start = (image * images.height + row) * images.width,
                    width = row >= 0 && row < images.height ? images.width : 0;
      for (int64_t column = left; column < left + size; ++column)
        *next++ = column >= 0 && column < width ? (start + column) * images.channels : -1;
    }
    return pixels;
  }

  PaddedImages inputs_, results_;
  int64_t side_, down_, across_;
};

}  // namespace gradloom::cpu
