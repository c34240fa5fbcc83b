// Replacing a part of a tensor, at a position that is known only when the graph runs.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// (x, update, start), along "axis".
extern const OpDef kUpdateSlice;

// `x` with `update` in its place from `start` on along `axis`. A graph that assigns the result to the leaf `x`, and
// reads `x` nowhere else, writes only that part.
Tensor update_slice(const Tensor& x, const Tensor& update, const Tensor& start, int64_t axis = 0);
// Throws IndexError unless `count` elements from `start` on fit an axis of `size`.
void check_update_fits(int64_t start, int64_t count, int64_t size);

}  // namespace gradloom
