// Moves the bytes of leaves from and to files.
#pragma once

#include <filesystem>

#include "gradloom/core/tensor.h"
#include "gradloom/files/gguf.h"

namespace gradloom::gguf {

// `data` has the bytes of `type`. A large constant on the CPU shares them if there is an `owner` to keep them alive.
Tensor leaf_from(const ContextPtr& context, const OpDef& role, const TensorType& type, Bytes data,
                 const std::shared_ptr<const std::byte>& owner);
// In row-major order. A tensor that is not a leaf is computed.
void write_value(const Tensor& tensor, const Sink& sink);
// Replaces the file whole or not at all.
void write_file(const std::filesystem::path& path, const std::function<void(const Sink&)>& write);

}  // namespace gradloom::gguf
