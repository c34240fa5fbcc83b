// Losses, with PyTorch's arguments. `reduction` is "mean", "sum" or "none", and any weight may be undefined.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

// float32 logits (rows, classes) and int64 labels (rows): minus each row's log-softmax at its label, or 0 where the
// label is "ignore".
extern const OpDef kLabelLoss;

// The classes lie along axis 1 of the logits. An integer target holds class indices, and a float one probabilities.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& class_weight = {},
                     int64_t ignore_index = -100, const std::string& reduction = "mean", double label_smoothing = 0);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const Tensor& weight = {},
                                        const std::string& reduction = "mean", const Tensor& positive_weight = {});
Tensor mse_loss(const Tensor& x, const Tensor& target, const std::string& reduction = "mean");
Tensor l1_loss(const Tensor& x, const Tensor& target, const std::string& reduction = "mean");

// The error of a kernel that meets a bad label.
[[noreturn]] void fail_label(int64_t label, int64_t classes);

}  // namespace gradloom
