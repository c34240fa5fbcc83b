// The times in this file are rough models, in cycles. Blocking and sharding set the order of a product's sums, so a
// change to any constant can change the last bits of results. Each `pick` is a decision that the tuner may overrule.
#include "gradloom/backends/cpu/gemm/config.h"

#include <cmath>
#include <numeric>

#include "gradloom/backends/cpu/runtime/machine.h"

namespace gradloom::cpu {
namespace {

// What a panel of b, or a block of sums, may take of level 2.
constexpr int64_t kPanelFloats = 24 << 10;
// At this stride, each element has a cache line of its own.
constexpr int64_t kLineFloats = 16;
// With a K this short, writing c costs as much as computing it.
constexpr int64_t kShallowK = 64;
// With so few rows, packing b takes about as long as using it.
constexpr int64_t kFewRows = 64;

// The most of b that is packed whole for one run. With more, tasks pack their own blocks.
int64_t most_shared_floats() { return shared_cache_bytes() * 3 / 10 / sizeof(float); }

double real(int64_t count) { return static_cast<double>(count); }

// The size of the blocks when `total` is cut evenly into multiples of `unit` of about `limit` at most.
int64_t even_block(int64_t total, int64_t limit, int64_t unit) {
  total = std::max<int64_t>(total, 1);
  return round_up(ceil_div(total, ceil_div(total, std::max(limit, unit))), unit);
}

// For the tuner, from one task in all to many for each thread.
int64_t pick_tasks(const Setting& setting, int64_t modelled) {
  const int64_t each = setting.threads;
  if (each == 1) return modelled;
  return setting.choice.pick("tasks", modelled, {1, each / 2, each, 2 * each, 4 * each, 8 * each, 16 * each});
}

int64_t pick_shards(const Setting& setting, std::string_view name, int64_t modelled, int64_t most) {
  if (setting.threads == 1) return modelled;
  Ints options;
  for (int64_t shards = 1; shards <= most; shards *= 2) options.push_back(shards);
  if (setting.threads <= most) options.push_back(setting.threads);
  return setting.choice.pick(name, modelled, options);
}

// As few panels as can cover N, and those as narrow as can be.
Tile modelled_tile(const GemmProblem& problem, const Kernels& preferred) {
  constexpr int64_t kChannelwiseMR = 7;  // The most rows that the channelwise kernel takes at once.
  const Kernels& kernels =
      preferred.packing == Packing::Plain && problem.n <= preferred.width / 2 ? narrower(preferred) : preferred;
  const int64_t needed = ceil_div(problem.n, kernels.width),
                vectors = ceil_div(needed, ceil_div(needed, kernels.tile_vectors));
  return {&kernels, problem.is_channelwise ? kChannelwiseMR : kernels.mr[vectors - 1], vectors * kernels.width};
}

// Threads that divided a few rows would each pack the same panels of b, so they get narrower panels of their own.
Tile with_panels_for_all_threads(Tile tile, const GemmProblem& problem, const Setting& setting) {
  constexpr int64_t kLeastNr = 16;  // Narrower tiles wait for their loads.
  const int64_t width = tile.kernels->width,
                nr = round_up(std::max(ceil_div(problem.n, setting.threads), kLeastNr), width);
  const bool would_repeat = !problem.b_is_packed && problem.kind == GemmProblem::Kind::Matmul && problem.count() == 1 &&
                            problem.m() <= kFewRows && tile.panels(problem.n) > 1;
  return would_repeat && nr < tile.nr ? Tile{tile.kernels, tile.kernels->mr[nr / width - 1], nr} : tile;
}

Tile choose_plain_tile(const GemmProblem& problem, const Setting& setting) {
  const Tile modelled = with_panels_for_all_threads(modelled_tile(problem, setting.kernels), problem, setting);
  if (problem.is_channelwise) return modelled;
  const Kernels &wide = setting.kernels, &narrow = narrower(wide);
  Ints widths;
  for (int64_t vectors = 1; vectors <= std::min<int64_t>(wide.tile_vectors, ceil_div(problem.n, wide.width)); ++vectors)
    widths.push_back(vectors * wide.width);
  // Where an odd number of half vectors covers N.
  const int64_t halves = ceil_div(problem.n, narrow.width);
  if (halves <= narrow.tile_vectors) widths.push_back(halves * narrow.width);
  const int64_t nr = setting.choice.pick("nr", modelled.nr, widths);
  const Kernels& kernels = nr % wide.width == 0 ? wide : narrow;
  return nr == modelled.nr ? modelled : Tile{&kernels, kernels.mr[nr / kernels.width - 1], nr};
}

// bfloat16 doubles the speed of the multipliers, and leaves an error of some 2^-8 in each product. Training takes that
// in its stride. It would move a deep network's logits by tenths, so inference needs weights that have it already.
bool takes_pairs(const GemmProblem& problem, const Setting& setting) {
  constexpr int64_t kLeastN = 32, kLeastK = 32;  // With less, rounding a costs more than it saves.
  const bool may_round = setting.fast_math && (problem.is_for_training || problem.b_type.dtype == DType::BFloat16);
  if (!may_round || !setting.kernels.pairs || problem.is_channelwise || problem.a_type.is_narrow()) return false;
  const auto splits_a_pair = [](const Band& band) { return band.k.first % 2 || band.k.end % 2; };
  int64_t all_k = 0;
  for (const GemmProblem::Part& part : problem.parts) {
    if (std::ranges::any_of(part.bands, splits_a_pair)) return false;
    all_k += part.a_columns.count();
  }
  return problem.n >= kLeastN && all_k >= kLeastK;
}

bool takes_quads(const GemmProblem& problem, const Setting& setting) {
  constexpr int64_t kMostN = 24, kMostTriedN = 56;  // Beyond that, plain vectors are full enough.
  constexpr int64_t kLeastK = 32;                   // Adding up a group's lanes takes as long as a dozen steps.
  constexpr int64_t kLeastM = 32;                   // To repay packing a b that is no weight.
  const bool pays =
      problem.n <= kMostN && problem.k() >= kLeastK && (!problem.is_filter_gradient || problem.m() >= kLeastM);
  const auto has_whole_groups = [](const GemmProblem::Part& part) {
    return part.a_columns.is_grouped() && part.a_columns.count() % kKR == 0 && part.bands.empty();
  };
  return setting.kernels.quads && problem.n <= kMostTriedN && !problem.is_channelwise && !problem.a_type.is_narrow() &&
         !problem.b_type.is_narrow() && std::ranges::all_of(problem.parts, has_whole_groups) &&
         setting.choice.pick("quads", pays, {0, 1});
}

Tile choose_blocked_tile(const GemmProblem& problem, const Setting& setting) {
  if (takes_pairs(problem, setting)) return modelled_tile(problem, *setting.kernels.pairs);
  if (takes_quads(problem, setting)) return modelled_tile(problem, *setting.kernels.quads);
  return choose_plain_tile(problem, setting);
}

class BlockedChooser {
 public:
  BlockedChooser(const GemmProblem& problem, const Tile& tile, const Setting& setting)
      : problem_(problem), tile_(tile), setting_(setting), panels_(tile.panels(problem.n)) {
    config_.b_source = source_of_b();
    is_large_ = is_large();
    if (is_large_ && config_.b_source == BSource::PackedPerBlock) {
      is_large_ = panels_ * tile.nr * tile.depth(problem.k()) <= most_shared_floats();
    }
    if (config_.b_source == BSource::PackedPerBlock && problem.count() == 1) {
      const bool fits = panels_ * tile.nr * tile.depth(problem.k()) <= 4 * most_shared_floats();
      const bool shares = fits && setting.choice.pick("share_b", is_large_, {0, 1});
      if (shares) config_.b_source = BSource::PackedTogether;
      is_large_ = is_large_ && shares;
    }
    if (is_large_) shard_finely();
    is_large_ = is_large_ && has_tasks_for_all();
    if (!is_large_) shard_by_model();
    reshard();
    config_.cuts_tiles = whole_tiles_are_uneven();
    size_blocks();
  }

  const BlockedConfig& config() const { return config_; }

 private:
  static constexpr int64_t kKcUnit = 2 * kKR;  // Every block but the last has whole groups, and an even number.

  BSource source_of_b() const {
    if (problem_.b_is_packed) return BSource::PackedBefore;
    const bool is_a_panel = problem_.parts.size() == 1 && problem_.b_column_stride == 1 && problem_.n == tile_.nr &&
                            problem_.parts[0].b_rows.stride() == tile_.nr && !problem_.b_type.is_narrow() &&
                            tile_.is_plain();
    return is_a_panel || problem_.is_channelwise ? BSource::InPlace : BSource::PackedPerBlock;
  }

  // A panel's share of level 2, but deep enough to hide the traffic of c and no deeper than helps.
  int64_t deepest_kc() const {
    constexpr int64_t kLeast = 384, kMost = 1024;
    return std::clamp(kPanelFloats / tile_.nr, kLeast, kMost) * (tile_.is_paired() ? 2 : 1);
  }

  double products_per_vector() const {
    return tile_.kernels->width * (tile_.is_plain() ? 1 : tile_.is_paired() ? 2 : kKR);
  }

  bool is_large() const {
    constexpr double kVectorProductsPerThread = 2e6;  // Most of a millisecond.
    // Beyond this many threads, each would spend ever more of its time on packing what the others pack too.
    constexpr int64_t kMostThreads = 4;
    constexpr int64_t kLeastM = 160;  // Enough to cut into several shards of many tiles.
    const double vector_products = real(problem_.m()) * real(problem_.n * problem_.k()) / products_per_vector();
    return problem_.count() == 1 && !problem_.is_channelwise && problem_.m() >= kLeastM && problem_.k() > kShallowK &&
           panels_ >= 2 && vector_products >= kVectorProductsPerThread * real(std::min(setting_.threads, kMostThreads));
  }

  // Cores that share their hardware with other work drift far apart, and small tasks let the faster ones make up for
  // it. They cost next to nothing: b is packed once for all, and a thread keeps its packed a from task to task.
  void shard_finely() {
    constexpr int64_t kTasksPerThread = 12;
    constexpr int64_t kMostMc = 96;            // A multiple of most MRs, and enough to repay fetching a panel of b.
    constexpr int64_t kTenthsOfCacheForA = 3;  // The rest holds two panels of b and the lines of c.
    const int64_t block_bytes = core_cache_bytes() * kTenthsOfCacheForA / 10,
                  row_bytes = byte_size(DType::Float32, tile_.depth(even_block(problem_.k(), deepest_kc(), kKcUnit)));
    config_.is_serial = setting_.threads == 1;
    config_.m_shards = ceil_div(problem_.m(), std::min(block_bytes / row_bytes, kMostMc));
    if (config_.is_serial) return;
    // Shards of N each bring in a, which is slowest across its cache lines.
    const int64_t wanted =
        ceil_div(setting_.threads * kTasksPerThread / (a_lies_across_lines() ? 3 : 1), config_.m_shards);
    config_.n_shards = std::min(wanted, panels_ / 2);
    const int64_t for_whole_rounds = setting_.threads / std::gcd(config_.n_shards, setting_.threads);
    if (config_.m_shards > for_whole_rounds) config_.m_shards = round_up(config_.m_shards, for_whole_rounds);
  }

  // Few threads may idle in the last round of tasks.
  bool has_tasks_for_all() const {
    const int64_t tasks = config_.m_shards * config_.n_shards, idle = round_up(tasks, setting_.threads) - tasks;
    return tasks >= 2 * setting_.threads && idle <= std::max<int64_t>(tasks / 8, 1);
  }

  bool whole_tiles_are_uneven() const {
    constexpr double kMostOverMean = 1.15;  // Up to here, what partial tiles would waste is as much.
    if (is_large_) return false;
    int64_t most = 0;
    for (int64_t shard = 0; shard < config_.m_shards; ++shard)
      most = std::max(most, shard_of(problem_.m(), tile_.mr, config_.m_shards, shard).size());
    return real(most) > kMostOverMean * real(ceil_div(problem_.m(), config_.m_shards));
  }

  double task_cycles(int64_t m_shards, int64_t n_shards, int64_t k_shards) const {
    // Two multiply-adds issue in a cycle, but the channelwise kernel loads a vector for each.
    constexpr double kPerVectorProduct = 0.5, kPerChannelwiseProduct = 1;
    constexpr double kStepsPerStore = 8;  // Storing a sum takes as long as this many steps along K.
    // To bring in an element: of b if it is packed already, copied or transposed; and of a.
    constexpr double kPerPackedB = 0.15, kPerCopiedB = 0.5, kPerTransposedB = 0.8, kPerA = 0.3;
    constexpr double kPerTask = 500;
    // Once b is shared, what tasks repeat is to bring in a, and that is slowest across its cache lines.
    const double per_a = config_.b_source == BSource::PackedTogether && a_lies_across_lines() ? 3 * kPerA : kPerA;
    const double per_product =
        (problem_.is_channelwise ? kPerChannelwiseProduct : kPerVectorProduct) / products_per_vector();
    const double per_b = config_.b_source != BSource::PackedPerBlock ? kPerPackedB
                         : problem_.b_column_stride == 1             ? kPerCopiedB
                                                                     : kPerTransposedB;
    const double m = real(ceil_div(problem_.m(), m_shards)), n = real(ceil_div(panels_, n_shards) * tile_.nr),
                 k = real(ceil_div(problem_.k(), k_shards));
    return m * n * (k + kStepsPerStore) * per_product + k * (n * per_b + m * per_a) + kPerTask;
  }

  // Sharding K costs a pass over the result and any epilogue, so it is for results too small to shard.
  int64_t most_k_shards(int64_t threads) const {
    constexpr int64_t kMostResultsPerThread = 4096, kLeastKPerShard = 128;
    if (problem_.has_epilogue || problem_.count() > 1 || problem_.m() * problem_.n > kMostResultsPerThread * threads)
      return 1;
    return std::clamp<int64_t>(problem_.k() / kLeastKPerShard, 1, threads);
  }

  // Picks the shards with which the last thread finishes first.
  void shard_by_model() {
    // Threads never run equally fast: the slowest ends this share of a task late. Over a long product, cores that share
    // their hardware with other work drift much further.
    constexpr double kLongCyclesPerThread = 4e6, kDrift = 0.06, kLongDrift = 0.5;
    constexpr double kCyclesToJoin = 3000;  // The threads meet once more before they add up the shards of K.
    // Parts differ in cost, so a thread takes the same shard of all of them.
    const int64_t gemms = problem_.c_items.count(), tiles = ceil_div(problem_.m(), tile_.mr);
    const double all_cycles = task_cycles(1, 1, 1) * real(problem_.count());
    const bool is_long = setting_.threads > 1 && all_cycles > kLongCyclesPerThread * real(setting_.threads);
    const int64_t wanted = task_count(setting_, all_cycles) * (is_long ? 2 : 1);
    config_.is_serial = wanted == 1;
    const int64_t threads = std::min(wanted, setting_.threads),
                  most = ceil_div(wanted, gemms) * (gemms % threads ? 2 : 1);
    double best = INFINITY;
    for (int64_t k_shards = 1; k_shards <= most_k_shards(threads); ++k_shards) {
      for (int64_t m_shards = 1; m_shards <= std::min(tiles, most / k_shards); ++m_shards) {
        for (int64_t n_shards = 1; n_shards <= std::min(panels_, most / k_shards / m_shards); ++n_shards) {
          const int64_t rounds = ceil_div(gemms * m_shards * n_shards * k_shards, threads);
          double cycles = real(rounds) * task_cycles(m_shards, n_shards, k_shards);
          if (threads > 1) cycles *= 1 + (is_long ? kLongDrift : kDrift) / real(rounds);
          if (k_shards > 1) cycles += kCyclesToJoin + real(problem_.m() * problem_.n * (k_shards + 1) / threads);
          if (cycles >= best) continue;
          best = cycles;
          config_.m_shards = m_shards;
          config_.n_shards = n_shards;
          config_.k_shards = k_shards;
        }
      }
    }
  }

  // The tuner sets the number of tasks and the shards of N and K. M takes what is left.
  void reshard() {
    constexpr int64_t kLeastKPerShard = 32;
    const int64_t tiles = ceil_div(problem_.m(), tile_.mr), gemms = problem_.count(),
                  modelled = config_.m_shards * config_.n_shards * config_.k_shards;
    const bool may_shard_k = !problem_.has_epilogue && gemms == 1;
    const int64_t tasks = pick_tasks(setting_, modelled),
                  most_k = may_shard_k ? std::min(problem_.k() / kLeastKPerShard, setting_.threads) : 1;
    const int64_t k_shards = pick_shards(setting_, "k_shards", std::min(config_.k_shards, tasks), most_k),
                  rest = ceil_div(tasks, k_shards);
    const bool grows_n = config_.m_shards == 1 && config_.n_shards > 1;
    const int64_t n_shards = pick_shards(
        setting_, "n_shards", std::min({grows_n ? rest : config_.n_shards, rest, panels_}), std::min(panels_, rest));
    if (tasks == modelled && n_shards == config_.n_shards && k_shards == config_.k_shards) return;
    config_.m_shards = std::min(ceil_div(rest, n_shards), tiles);
    config_.n_shards = n_shards;
    config_.k_shards = k_shards;
    config_.is_serial = gemms * config_.m_shards * n_shards * k_shards == 1;
  }

  bool a_lies_across_lines() const { return std::abs(problem_.parts[0].a_columns.inner_stride()) >= kLineFloats; }

  // Copying a pays where many panels reuse the copy, and sooner if it would be read across its cache lines.
  bool is_worth_packing_a(int64_t panels) const {
    constexpr int64_t kLeastPanels = 12, kLeastK = 128, kLeastPanelsAcrossLines = 4;
    const GemmProblem::Part& part = problem_.parts[0];
    if (problem_.is_channelwise || !tile_.is_plain()) return tile_.is_paired();
    const bool is_grouped = part.a_columns.is_grouped();
    if (!is_grouped && part.a_rows.inner_stride() != 1) return false;
    const bool pays = is_grouped ? panels >= kLeastPanels && problem_.k() >= kLeastK
                                 : a_lies_across_lines() && panels >= kLeastPanelsAcrossLines;
    return setting_.choice.pick("pack_a", pays, {0, 1});
  }

  // Deep blocks revisit c least; but shallow ones are better for an a that lies across its cache lines, and for a b
  // that is packed only to be used on a few rows.
  int64_t kc_limit(int64_t m) const {
    constexpr int64_t kShallowKc = 256;
    constexpr int64_t kChannelwiseKc = 64;  // Each step brings in a whole row of a, not one element.
    if (problem_.is_channelwise) return kChannelwiseKc;
    const bool goes_deep = is_large_ || (!a_lies_across_lines() && !(packs_b() && m <= kFewRows));
    if (goes_deep) return deepest_kc();
    if (tile_.is_paired()) return 2 * kShallowKc;
    // Where b's columns are contiguous, a block reads as many bytes of each whatever their type.
    return problem_.b_type.is_narrow() && problem_.b_column_stride != 1 && !a_lies_across_lines() ? 2 * kShallowKc
                                                                                                  : kShallowKc;
  }

  // `m`, `n` and `k` are a task's.
  int64_t mc_limit(int64_t m, int64_t n, int64_t k) const {
    constexpr int64_t kUnreusedMc = 960;  // With one panel a is read once, and only its offsets need room.
    constexpr int64_t kShortMc = 96;      // Where all of b is near, short blocks write c in long stretches.
    constexpr int64_t kMostMc = 240, kEighthsOfCacheForA = 3;  // The block shares level 2 with a panel of b.
    if (is_large_) return m;
    if (panels_ == 1 && tile_.is_paired()) return kShortMc;
    if (panels_ == 1 || problem_.is_channelwise) return kUnreusedMc;
    const bool b_is_near = k <= config_.kc && k * n <= cache_floats_ / 4;
    return b_is_near ? kShortMc : std::min(cache_floats_ * kEighthsOfCacheForA / 8 / tile_.depth(config_.kc), kMostMc);
  }

  int64_t nc_limit(int64_t n, int64_t k, bool has_one_block_of_rows) const {
    // An epilogue that is a map streams its operands from far memory, which is fastest in whole rows.
    constexpr int64_t kLeastMapNc = 1024, kMostMapNc = 8192;
    // With one block of rows, b is packed in small pieces, which are used while they are in cache. Where its rows are
    // contiguous, a piece is wide enough to read a kilobyte of each.
    constexpr int64_t kPieceRowBytes = 1024, kTransposedPieceNc = 96;
    constexpr int64_t kLeastPackedNc = 512;  // All of a is read again for each block of b.
    if (!problem_.register_epilogue) return std::clamp(cache_floats_ / 2 / config_.kc, kLeastMapNc, kMostMapNc);
    if (!packs_b()) return n;
    if (has_one_block_of_rows && k > kShallowK)
      return problem_.b_column_stride == 1 ? kPieceRowBytes / problem_.b_type.bytes : kTransposedPieceNc;
    return std::max(cache_floats_ / tile_.depth(config_.kc), kLeastPackedNc);
  }

  void size_blocks() {
    constexpr int64_t kMostUnfinishedRows = 600;  // Their sums wait in scratch memory for the last block of K.
    constexpr int64_t kMostCachesOfKeptA = 4;     // Beyond that, reading it back costs as much as packing it again.
    // What one task covers.
    const int64_t m = ceil_div(ceil_div(problem_.m(), tile_.mr), config_.m_shards) * tile_.mr,
                  n = ceil_div(panels_, config_.n_shards) * tile_.nr, k = config_.k_per_shard(problem_);
    const bool buffers_sums = !problem_.register_epilogue;
    const Choice& choice = setting_.choice;
    config_.kc = even_block(k, choice.pick("kc", kc_limit(m), {32, 64, 128, 192, 256, 384, 512, 1024, 2048}), kKcUnit);
    int64_t most_rows = choice.pick("mc", mc_limit(m, n, k), {24, 48, 96, 144, 240, 480, 960});
    const int64_t most_columns = choice.pick("nc", nc_limit(n, k, m <= most_rows), {64, 128, 256, 512, 1024, 4096});
    if (buffers_sums && k <= kShallowK) most_rows = std::min(most_rows, kPanelFloats / std::min(most_columns, n));
    config_.nc = even_block(n, most_columns, tile_.nr);
    config_.mc = even_block(m, most_rows, tile_.mr);
    // As many rows as can be share a packed block of b.
    config_.m_span = !packs_b()                       ? config_.mc
                     : buffers_sums && k > config_.kc ? even_block(m, kMostUnfinishedRows, config_.mc)
                                                      : m;
    config_.packs_a = is_worth_packing_a(is_large_ ? panels_ : n / tile_.nr);
    config_.keeps_a = config_.packs_a && m <= config_.mc && m * k <= kMostCachesOfKeptA * cache_floats_;
  }

  bool packs_b() const { return config_.b_source == BSource::PackedPerBlock; }

  const GemmProblem& problem_;
  const Tile& tile_;
  const Setting& setting_;
  const int64_t panels_, cache_floats_ = core_cache_bytes() / sizeof(float);
  bool is_large_;
  BlockedConfig config_;
};

// The most rows that skinny_by_rows takes in one pass over b. Up to here, packed weights would be no faster than the
// weights as they lie.
constexpr int64_t kMostStreamingRows = 8;

std::optional<SkinnyConfig> choose_skinny(const GemmProblem& problem, const Setting& setting) {
  constexpr int64_t kMostRows = 16;  // With more, packing b is repaid.
  // The kernels' loops need this many elements per row to repay starting and finishing their sums.
  constexpr int64_t kLeastLengthPerRow = 32;
  // Neither kernel sums in blocks, so rounding would build up over a longer product.
  constexpr int64_t kMostK = 1 << 16;
  constexpr double kCyclesToReadB = 0.1, kProductsPerCycle = 16;
  if (problem.kind == GemmProblem::Kind::Convolution || problem.b_is_packed || problem.sums_over_batch)
    return std::nullopt;
  const bool is_transposed = problem.n < problem.m();
  const auto [m, n, k, a, b] = MatrixPair(problem, is_transposed);
  if (m > kMostRows || k > kMostK || a.type.is_narrow()) return std::nullopt;
  const bool allows_dots = a.column_stride == 1 && b.row_stride == 1,
             allows_rows = b.column_stride == 1 && (!is_transposed || m == 1);
  if (!allows_dots && !allows_rows) return std::nullopt;
  const bool dots_pay = allows_dots && k >= kLeastLengthPerRow * m;
  // Two passes over a narrow b read no more than one over float32.
  const bool rows_pay = allows_rows && (m <= kMostStreamingRows || b.type.is_narrow()) && n >= kLeastLengthPerRow * m;
  if (!setting.choice.pick("skinny", dots_pay || rows_pay, {0, 1})) return std::nullopt;
  const bool takes_dots = dots_pay || !allows_rows;

  const int64_t gemms = problem.count(),
                modelled = task_count(setting, real(gemms * n * k) * (kCyclesToReadB + real(m) / kProductsPerCycle)),
                tasks = pick_tasks(setting, modelled);
  // Long rows are read fastest, so a matrix is cut no finer than the threads require.
  const int64_t blocks = std::max(ceil_div(tasks == modelled ? std::min(tasks, setting.threads) : tasks, gemms),
                                  ceil_div(n, kMostSkinnySums / m / kMaxWidth * kMaxWidth));
  const int64_t nc = round_up(ceil_div(n, round_up(blocks, blocks > setting.threads ? setting.threads : 1)), kMaxWidth);
  return SkinnyConfig{takes_dots ? SkinnyConfig::Kernel::ByDots : SkinnyConfig::Kernel::ByRows, is_transposed, nc,
                      tasks};
}

// Blocks of about 64 by 64 channels repay their transforms, and leave room in the cache for a few dozen tiles.
WinogradConfig divide_winograd_gradient(const GemmProblem& problem, const Setting& setting, int64_t side) {
  constexpr int64_t kChannels = 64, kLeastTiles = 16, kMostTiles = 128, kTenthsOfCache = 7;
  const GemmProblem::Plain& conv = *problem.plain;
  const Tile tile = choose_plain_tile(problem, setting);
  WinogradConfig config{side, ceil_div(conv.images.channels, kChannels),
                        ceil_div(tile.panels(problem.n), ceil_div(kChannels, tile.nr))};
  const int64_t tiles = config.tiles(conv.images.batch, conv), blocks = config.m_shards * config.n_shards,
                channels =
                    staggered(ceil_div(conv.images.channels, config.m_shards)) + ceil_div(problem.n, config.n_shards),
                fitting =
                    core_cache_bytes() * kTenthsOfCache / 10 / byte_size(DType::Float32, config.points() * channels);
  if (blocks < 4 * setting.threads)
    config.k_shards = std::clamp<int64_t>(tiles / kLeastTiles, 1, setting.threads / std::gcd(blocks, setting.threads));
  const int64_t most =
      setting.choice.pick("kc", std::clamp(fitting, kLeastTiles, kMostTiles), {16, 24, 32, 48, 64, 128});
  config.kc = even_block(ceil_div(tiles, config.k_shards), most, 1);
  return config;
}

// Whether or not b is packed yet.
std::optional<WinogradConfig> choose_winograd(const GemmProblem& problem, const Setting& setting) {
  constexpr int64_t kLeastChannels = 16;  // With fewer, the transforms cost more than the products that they save.
  constexpr int64_t kTilesPerFetch = 12;  // Fetching a weight from memory takes as long as using it on so many tiles.
  // In training, every run transforms the weights or their gradient, and the direct method may have bfloat16.
  constexpr int64_t kTilesPerTransform = 18, kPairedPercent = 55;
  constexpr int64_t kMostFifthsOfDirect = 4;  // The transforms take the last fifth.
  // Every shard reads all the weights, so one may outgrow the cache rather than be very small.
  constexpr int64_t kLeastTilesPerShard = 25, kMostTilesPerShard = 96;
  if (!setting.fast_math || !problem.plain) return std::nullopt;
  const GemmProblem::Plain& conv = *problem.plain;
  if (conv.filter_height != 3 || conv.filter_width != 3 || std::min(problem.n, conv.images.channels) < kLeastChannels)
    return std::nullopt;
  // By the whole batch, so that all slices agree. A side of 1 is the direct method.
  const auto cost = [&](int64_t side) {
    const WinogradConfig config{side};
    const int64_t tiles = config.tiles(conv.whole_batch, conv);
    if (!problem.is_for_training) return config.points() * std::max(tiles, kTilesPerFetch);
    if (side > 1) return config.points() * (tiles * 4 / 3 + kTilesPerTransform);
    return config.points() * tiles * (takes_pairs(problem, setting) ? kPairedPercent : 100) / 100;
  };
  WinogradConfig config{cost(4) < cost(2) ? 4 : 2};
  if (cost(config.side) * 5 >= cost(1) * kMostFifthsOfDirect) return std::nullopt;
  if ((config.side = setting.choice.pick("winograd", config.side, {0, 2, 4})) == 0) return std::nullopt;
  if (problem.is_filter_gradient) return divide_winograd_gradient(problem, setting, config.side);

  const int64_t tiles = config.tiles(conv.images.batch, conv), threads = setting.threads,
                tile_bytes = byte_size(DType::Float32, config.points() * staggered(conv.images.channels));
  const int64_t fitting = std::clamp(core_cache_bytes() / 2 / tile_bytes, kLeastTilesPerShard, kMostTilesPerShard);
  config.m_shards = ceil_div(tiles, setting.choice.pick("mc", fitting, {12, 18, 25, 36, 50, 72, 100, 200}));
  if (config.m_shards > threads) config.m_shards = std::min(round_up(config.m_shards, threads), tiles);
  const int64_t panels = choose_plain_tile(problem, setting).panels(problem.n);
  config.n_shards =
      pick_shards(setting, "n_shards", std::min(panels, threads / std::gcd(config.m_shards, threads)), panels);
  if (!problem.b_is_packed) config.b_source = config.m_shards == 1 ? BSource::PackedPerBlock : BSource::PackedTogether;
  return config;
}

}  // namespace

int64_t BlockedConfig::k_per_shard(const GemmProblem& problem) const {
  int64_t most = 0;
  for (const GemmProblem::Part& part : problem.parts)
    most = std::max(most, ceil_div(ceil_div(part.a_columns.count(), kKR), k_shards) * kKR);
  return most;
}

std::string ProductConfig::describe() const {
  if (const auto* skinny = std::get_if<SkinnyConfig>(&algorithm)) {
    return text("skinny by ", skinny->kernel == SkinnyConfig::Kernel::ByDots ? "dots" : "rows", ", nc ", skinny->nc,
                ", tasks ", skinny->tasks);
  }
  if (const auto* winograd = std::get_if<WinogradConfig>(&algorithm)) {
    return text("winograd ", winograd->side, ", tile ", tile.mr, "x", tile.nr, ", shards ", winograd->m_shards, "x",
                winograd->n_shards, winograd->kc ? text("x", winograd->k_shards, ", kc ", winograd->kc) : "");
  }
  const auto& it = std::get<BlockedConfig>(algorithm);
  return text("tile ", tile.mr, "x", tile.nr,
              tile.is_plain()    ? ""
              : tile.is_paired() ? " in bfloat16"
                                 : " in quads",
              ", block ", it.mc, "x", it.nc, "x", it.kc, ", shards ", it.m_shards, "x", it.n_shards, "x", it.k_shards,
              it.packs_a ? ", packs a" : "", it.b_source == BSource::PackedTogether ? ", shares b" : "");
}

ProductConfig choose_config(const GemmProblem& problem, const Setting& setting) {
  const bool may_transform = problem.b_is_packed || problem.is_for_training;
  if (const auto winograd = may_transform ? choose_winograd(problem, setting) : std::nullopt)
    return {choose_plain_tile(problem, setting), *winograd};
  if (const auto skinny = choose_skinny(problem, setting)) return {modelled_tile(problem, setting.kernels), *skinny};
  const Tile tile = choose_blocked_tile(problem, setting);
  return {tile, BlockedChooser(problem, tile, setting).config(), choose_sparse(problem, tile, setting)};
}

bool should_read_narrow(const GemmProblem& problem, const Setting& setting) {
  // Up to here a float32 copy takes no memory to speak of, and the setup makes it once for weights that do not change.
  constexpr int64_t kMostWidenedElements = 64 << 10;
  const auto is_large = [&](const Offsets& items, int64_t rows, int64_t columns) {
    return items.count() * rows * columns > kMostWidenedElements;
  };
  int64_t all_k = 0;
  for (const GemmProblem::Part& part : problem.parts) all_k += part.b_rows.count();
  if (problem.is_channelwise) return false;
  if (problem.b_type.is_narrow() && !is_large(problem.b_items, all_k, problem.n)) return false;
  if (problem.a_type.is_narrow() &&
      (problem.kind == GemmProblem::Kind::Convolution || !is_large(problem.a_items, problem.m(), all_k)))
    return false;
  // The skinny kernels want their few rows as float32.
  GemmProblem wide = problem;
  wide.a_type = wide.b_type = ElementType(DType::Float32);
  return choose_skinny(problem, setting) || !choose_skinny(wide, setting);
}

bool should_take_epilogue(const GemmProblem& problem, const Setting& setting, bool is_sliced) {
  constexpr int64_t kDeepRatio = 8;  // With a K this many times M and N, sharding it gains more than an epilogue.
  if (choose_winograd(problem, setting)) return problem.register_epilogue && !problem.is_filter_gradient;
  if (!is_sliced && problem.k() > kDeepRatio * std::max(problem.m(), problem.n)) {
    GemmProblem bare = problem;
    bare.has_epilogue = false;
    // If the threads shard K, none of them holds a finished sum.
    if (BlockedChooser(bare, choose_blocked_tile(bare, setting), setting).config().k_shards > 1) return false;
  }
  return problem.register_epilogue || (problem.parts.size() == 1 && problem.parts[0].c_rows.stride() &&
                                       !problem.is_grouped && !problem.is_channelwise);
}

bool should_pack_b_before(const GemmProblem& problem, const Setting& setting) {
  if (choose_winograd(problem, setting)) return true;
  const int64_t items = problem.b_items.count(), elements = items * problem.k() * problem.n;
  if (problem.is_channelwise || (items > 1 && !problem.is_grouped)) return false;
  if (problem.b_type.is_narrow() && elements > most_shared_floats()) return false;
  return std::min(problem.m(), problem.n) > kMostStreamingRows || !choose_skinny(problem, setting);
}

}  // namespace gradloom::cpu
