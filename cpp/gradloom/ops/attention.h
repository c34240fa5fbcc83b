// Attention: a composite that computes in float32 whatever the operands' float type.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// A bool mask is true where a query may attend; a float one is added to the scores. It may be undefined. A query
// that may attend to nothing gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Tensor& mask = {}, double dropout_probability = 0, bool is_causal = false,
                                    std::optional<double> scale = {});

}  // namespace gradloom
