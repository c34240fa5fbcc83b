// The passes from a graph to its steps, in the order in which they run.
#pragma once

#include "gradloom/core/graph.h"
#include "gradloom/passes/target.h"

namespace gradloom {

// Turns stored gradients, running statistics and the random state into plain writes, one per leaf.
Graph with_explicit_writes(const Graph& graph);
// Replaces each op that the backend has no kernel for by its decomposition, if it has one.
Graph decompose(Graph graph, const Target& target);
// Drops markers, dead and repeated nodes and neutral operands, and folds literals.
Graph simplify(const Graph& graph);
// Makes one step of the quantized products of one input, such as query, key and value, which then round it only once.
Graph join_quantized_products(const Graph& graph);
// Moves an unchanging per-channel scale, such as batch norm's, from a convolution's output into its weights.
Graph fold_scales(const Graph& graph);
// Applies ReLU's gradient before that of the max pool which follows it, where there are fewer elements, and likewise
// takes per-channel sums, such as a bias's gradient, from the pooled gradient.
Graph shrink_pool_gradients(const Graph& graph);
// Cuts each scan down to the outputs that are read, and to the carries and inputs that those need. Drops markers too.
Graph prune_scans(const Graph& graph);
// Computes the large logits of a cross-entropy, and all that reads them, a few rows at a time. It repeats nodes on
// purpose, so `simplify` may not follow it.
Graph chunk_logits(Graph graph);

// Chooses layouts and makes one step per node. Views become operands, and each write follows its target's readers.
Schedule lower(const Graph& graph, const Target& target = {});
// Moves to the setup the steps whose inputs are all invariant, where their results are worth their memory.
void hoist_setup(Schedule& schedule);
// Joins maps into larger ones, and drops the buffers between them.
void fuse_maps(Schedule& schedule);
// Gathers steps that are independent across the batch into regions.
void slice_batches(Schedule& schedule, const Target& target);
// Hands a product the map that follows it.
void fuse_epilogues(Schedule& schedule, const Target& target);
// Packs weights in a step of their own where that is done less often than they are used. A pack that changes from
// run to run, and so lies in the arena, has at most `most_arena_bytes`.
void pack_weights(Schedule& schedule, const Target& target, int64_t most_arena_bytes = INT64_MAX);
// Copies, during setup, the leaves that must not change under the run: those that share memory with one that it writes
// and, in a frozen graph, all parameters and state, and the constants that their owner can write.
void snapshot_leaves(Schedule& schedule, bool is_frozen);
// Runs the steps that free memory, such as a weight's gradient and its update, as soon as their inputs exist.
void release_early(Schedule& schedule);

// Both throw std::logic_error, naming the pass that left the fault.
void verify(const Graph& graph, std::string_view after);
void verify(const Schedule& schedule, std::string_view after);

}  // namespace gradloom
