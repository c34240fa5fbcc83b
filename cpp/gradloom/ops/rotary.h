// The rotary position embedding of Su et al. (2021).
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// (x, cos, sin): float32 with four axes. The last two are shaped like x, with half its last axis.
extern const OpDef kRotary;

// Turns pair i of each row by the angle whose cosine and sine are cos[..., i] and sin[..., i]. With n angles, that is
// elements i and n + i, or 2i and 2i + 1 if `interleaved`. Elements from 2n on stay as they are.
Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved = false);

}  // namespace gradloom
