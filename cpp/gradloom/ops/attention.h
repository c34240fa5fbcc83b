// Attention, computed in float32 whatever the operands' float type.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// Which keys each query sees: those from `start` up to `end`, and of these at most the last `window`. The tensors are
// integers that broadcast to the queries' shape, without its last axis and with one head. Any part may be left out.
struct KeyRange {
  Tensor start{}, end{};
  std::optional<int64_t> window{};
};

// A bool mask is true where a query may attend; a float one is added to the scores. It may be undefined. A query
// that may attend to nothing gives zeros. With `enable_gqa`, groups of query heads (axis -3) share a key and value
// head. Without a mask and dropout, the memory is linear in the lengths, and a query costs only the keys that it sees.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Tensor& mask = {}, double dropout_probability = 0, bool is_causal = false,
                                    std::optional<double> scale = {}, bool enable_gqa = false,
                                    const KeyRange& keys = {});

}  // namespace gradloom
