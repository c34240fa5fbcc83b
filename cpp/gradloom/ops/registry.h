// Every op, by name.
#pragma once

#include "gradloom/core/tensor.h"

namespace gradloom {

const OpList& all_ops();
// Throws if there is none.
const OpDef& op_named(std::string_view name);
// The outputs of an op that has `prepare`.
Tensors apply_named(std::string_view name, Tensors inputs, Attrs attrs = {});

}  // namespace gradloom
