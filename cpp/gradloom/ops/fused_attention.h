// The primitives behind attention, which never store its scores. Operands are (batch, position, head, width).
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// (query, key, value, start, end), with "scale". Key and value are both float32 or both float16, and head h of the
// query uses their head h / (the query's heads / their heads). The bounds are int64 (batch, position, 1): a query
// sees the keys from start up to end, as far as they exist.
// Gives the result, and the log of each sum of exponentials with a width of 1. Both are 0 for a query without keys.
extern const OpDef kFusedAttention;
// (query, key, value, start, end, log-sum, the result's gradient g, sum(g * result) less the log-sum's gradient), with
// float32 keys and values. Gives the gradients of query, key and value, all with the query's number of heads.
extern const OpDef kAttentionGrad;

// Whether each of `count` keys, along the last axis, lies within the bounds.
Tensor keys_in_range(const Tensor& start, const Tensor& end, int64_t count);

}  // namespace gradloom
