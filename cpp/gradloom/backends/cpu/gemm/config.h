// Every decision about how a product runs, made in the three files *config.cpp. The jobs only carry these out.
#pragma once

#include <variant>

#include "gradloom/backends/cpu/gemm/problem.h"

namespace gradloom::cpu {

// The MR by NR sums that a micro-kernel holds. Packed b is panels of [K][NR], so it depends on the tile alone.
struct Tile {
  const Kernels* kernels;
  int64_t mr, nr;

  int64_t panels(int64_t n) const { return ceil_div(n, nr); }
  // Whether both operands are rounded to bfloat16 as they are packed, two steps along K to a float.
  bool is_paired() const { return kernels->packing == Packing::Pairs; }
  bool is_plain() const { return kernels->packing == Packing::Plain; }
  // The floats that `k` steps take once they are packed.
  int64_t depth(int64_t k) const { return is_paired() ? (k + 1) / 2 : k; }
};

// b is packed by an earlier step, by all threads before they start on the product, or by each task for itself.
enum class BSource { InPlace, PackedBefore, PackedTogether, PackedPerBlock };

// The general algorithm: loops over blocks that fit the caches, around the micro-kernels.
struct BlockedConfig {
  // Each GEMM becomes this many tasks.
  int64_t m_shards = 1, n_shards = 1, k_shards = 1;
  bool is_serial = false;
  bool cuts_tiles = false;  // The shards of M are even in rows, not in whole tiles.
  // A task works through blocks of these sizes. It finishes `m_span` rows before it begins the next ones.
  int64_t mc = 0, nc = 0, kc = 0, m_span = 0;
  BSource b_source = BSource::PackedPerBlock;
  bool packs_a = false;
  bool keeps_a = false;      // A thread holds all of a task's packed a, which its next task may need too.
  int64_t window_lines = 0;  // The lines of padded images that a thread keeps, or 0 to pad them all beforehand.

  // The most steps along K that one task has.
  int64_t k_per_shard(const GemmProblem& problem) const;
};

// For a few rows: b is read once, as it lies.
struct SkinnyConfig {
  enum class Kernel { ByRows, ByDots };
  Kernel kernel;
  bool is_transposed;  // The columns are the few, so b and a change places.
  int64_t nc, tasks;
};

// Winograd's F(side x side, 3 x 3). Packing the weights transforms them.
struct WinogradConfig {
  int64_t side;
  int64_t m_shards, n_shards;
  BSource b_source = BSource::PackedBefore;
  // For a filter's gradient, whose K is the tiles: a task transforms `kc` of them at a time.
  int64_t k_shards = 1, kc = 0;

  const Winograd& transforms(const Tile& tile) const { return tile.kernels->winograd[side / 4]; }
  int64_t points() const { return (side + 2) * (side + 2); }
  int64_t tiles(int64_t batch, const GemmProblem::Plain& conv) const {
    return batch * ceil_div(conv.height, side) * ceil_div(conv.width, side);
  }
};

// Multiplying only the nonzeros of a. M, N and K are named after any transposition. For a convolution they count the
// lines of the results, their channels and the inputs' channels; for its filters' gradient, the channels of the sparse
// operand, those of the dense one, and the sparse one's lines.
struct SparseConfig {
  // The most blocks of K whose nonzeros are listed at once, which bounds the lists' memory.
  static constexpr int64_t kListedBlocks = 16;

  bool is_transposed;  // b is the sparse one, so b and a change places.
  int64_t m_shards, n_shards, k_shards, nr, kc;
  // The expected time grows in a line with the density. Below 1, this way is better than the dense one.
  double fixed_cost, cost_per_density;

  double cost(double density) const { return fixed_cost + cost_per_density * density; }
};

struct ProductConfig {
  Tile tile;
  std::variant<BlockedConfig, SkinnyConfig, WinogradConfig> algorithm;
  // Each run samples the operands, and takes the cheapest of these ways instead if its cost is below 1.
  std::vector<SparseConfig> sparse{};

  // The tuner takes configs with the same text for the same.
  std::string describe() const;
};

ProductConfig choose_config(const GemmProblem& problem, const Setting& setting);
BlockedConfig choose_blocked(const GemmProblem& problem, const Tile& tile, const Setting& setting);
// The ways that can be cheaper than the blocked algorithm with this tile.
std::vector<SparseConfig> choose_sparse(const GemmProblem& problem, const Tile& tile, const Setting& setting);

// The passes ask these before a problem is final.
bool should_read_narrow(const GemmProblem& problem, const Setting& setting);
bool should_take_epilogue(const GemmProblem& problem, const Setting& setting, bool is_sliced);
bool should_pack_b_before(const GemmProblem& problem, const Setting& setting);

}  // namespace gradloom::cpu
