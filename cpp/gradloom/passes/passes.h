// The passes from a graph to its steps, in the order in which they run.
#pragma once

#include "gradloom/core/graph.h"
#include "gradloom/passes/steps.h"

namespace gradloom {

// Turns stored gradients, running statistics and the random state into plain writes, one per leaf.
Graph with_explicit_writes(const Graph& graph);
// Drops markers, dead and repeated nodes and neutral operands, and folds literals.
Graph simplify(const Graph& graph);
// Moves an unchanging per-channel scale, such as batch norm's, from a convolution's output into its weights.
Graph fold_scales(const Graph& graph);
// Applies ReLU's gradient before that of the max pool which follows it, where there are fewer elements, and likewise
// takes per-channel sums, such as a bias's gradient, from the pooled gradient.
Graph shrink_pool_gradients(const Graph& graph);

// Chooses layouts and makes one step per node. Views become operands, and each write follows its target's readers.
Schedule lower(const Graph& graph);
// Marks the steps whose inputs are all invariant. They run once, and again only after such a leaf has changed.
void mark_setup(Schedule& schedule);
// Joins maps into larger ones, and drops the buffers between them.
void fuse_maps(Schedule& schedule);
// Finds the runs of steps that are independent across the batch.
void slice_batches(Schedule& schedule, const Target& target);
// Hands a product the map that follows it.
void fuse_epilogues(Schedule& schedule, const Target& target);
// Packs weights in a step of their own where that is done less often than they are used.
void pack_weights(Schedule& schedule, const Target& target);
// For a frozen graph: copies, during setup, the parameters and state that the other steps read.
void snapshot_leaves(Schedule& schedule);

// Both throw std::logic_error, naming the pass that left the fault.
void verify(const Graph& graph, std::string_view after);
void verify(const Schedule& schedule, std::string_view after);

}  // namespace gradloom
