// Turns a function of one example into one of a batch of them.
#pragma once

#include "gradloom/ops/function.h"

namespace gradloom {

// A tensor with a value for each example along its first axis, or with one value for all.
struct Batched {
  Tensor value;
  bool has_batch = false;

  // With that axis in either case.
  Tensor spread(int64_t size) const;
};
using BatchedTensors = std::vector<Batched>;
BatchedTensors all_with(bool has_batch, const Tensors& values);

// `function` is called once, with one example of each input. Its random ops draw anew for each example.
BatchedTensors vmap(const ContextPtr& context, const TensorFunction& function, const BatchedTensors& inputs,
                    int64_t size);

}  // namespace gradloom
