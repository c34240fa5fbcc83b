// Tensors that hold data. All start as zeros; `tensor.storage()` reads and writes them.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

extern const OpDef kInput;     // Fed before a run.
extern const OpDef kParam;     // Trained.
extern const OpDef kConstant;  // Written once.
extern const OpDef kState;     // Kept between runs and not trained: running statistics, gradients, moments.

Tensor leaf_over(const ContextPtr& context, const OpDef& role, std::shared_ptr<Storage> storage);
Tensor make_leaf(const ContextPtr& context, const OpDef& role, const Shape& shape, DType dtype = DType::Float32);
Tensor make_constant(const ContextPtr& context, const Shape& shape, DType dtype, const void* data);

// Zeroed float32 state with a parameter's shape and axis order.
Tensor state_like(const Tensor& param);
// Where backward graphs put this parameter's gradient. It is float32 whatever the parameter is.
Tensor accumulator_of(const Tensor& param);

// Copies a leaf into another of the same type, on any backend.
void copy_leaf(const Tensor& source, const Tensor& destination);

// Seeded by the context: the same calls in the same order give the same values on every backend.
void fill_uniform(const Tensor& leaf, double low, double high);
void fill_normal(const Tensor& leaf, double mean, double deviation);

}  // namespace gradloom
