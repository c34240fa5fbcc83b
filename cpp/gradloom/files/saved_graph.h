// A graph and its leaves as one GGUF file, in the format of docs/saved-graphs.md.
#pragma once

#include <filesystem>

#include "gradloom/core/graph.h"
#include "gradloom/files/gguf.h"

namespace gradloom {

// Every input needs a name of its own, and no op may call the user's code. A failed save leaves the old file.
void save_graph(const Graph& graph, const std::filesystem::path& path);
// Hands the file's bytes to `sink`, piece by piece.
void save_graph(const Graph& graph, const gguf::Sink& sink);

// The graph gets new leaves, which `context->find` knows by their names, and a random state of its own. On the CPU,
// large constants stay in the mapped file. Throws FormatError, MemoryError or std::filesystem::filesystem_error.
Graph load_graph(const ContextPtr& context, const std::filesystem::path& path);
// The bytes are copied.
Graph load_graph(const ContextPtr& context, std::span<const std::byte> bytes);

// The nodes that a saved graph holds, in the order in which they were made. These include leaves that it only writes.
Tensors saved_nodes(const Graph& graph);

}  // namespace gradloom
