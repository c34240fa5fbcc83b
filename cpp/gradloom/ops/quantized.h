// Quantized weights. To a graph they are the floats that they expand to; simplifying it keeps them quantized.
#pragma once

#include "gradloom/core/quantized.h"
#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kDequantize;
// (x, blocks...): for each matrix w of blocks, in its entry of "formats", x @ w.T, or x @ w if "transposed".
extern const OpDef kQuantizedMatmul;

// `blocks` is uint8, and each of its rows holds whole blocks.
Tensor dequantize(const Tensor& blocks, std::string_view format);

// The rules by which a matmul and a gather read blocks. Each gives an undefined tensor where it does not apply.
Tensor product_of_blocks(const Tensor& matmul);
Tensor gather_of_blocks(const Tensor& gather);

}  // namespace gradloom
