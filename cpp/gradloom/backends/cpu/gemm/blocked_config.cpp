// How the blocked algorithm is cut into tasks and blocks.
#include <cmath>
#include <numeric>

#include "gradloom/backends/cpu/gemm/cost_model.h"

namespace gradloom::cpu {
namespace {

// What a panel of b, or a block of sums, may take of level 2.
constexpr int64_t kPanelFloats = 24 << 10;
// At this stride, each element has a cache line of its own.
constexpr int64_t kLineFloats = 16;
// With a K this short, writing c costs as much as computing it.
constexpr int64_t kShallowK = 64;

class BlockedChooser {
 public:
  BlockedChooser(const GemmProblem& problem, const Tile& tile, const Setting& setting)
      : problem_(problem), tile_(tile), setting_(setting), panels_(tile.panels(problem.n)) {
    config_.b_source = source_of_b();
    is_large_ = !is_deep() && is_large();
    if (is_large_ && config_.b_source == BSource::PackedPerBlock) {
      is_large_ = panels_ * tile.nr * tile.depth(problem.k()) <= most_shared_floats();
    }
    if (config_.b_source == BSource::PackedPerBlock && problem.count() == 1) {
      const bool fits = panels_ * tile.nr * tile.depth(problem.k()) <= 4 * most_shared_floats();
      // An update of weights from a small batch is bound by its map, which is fastest on whole rows, one after another.
      const bool streams_rows = !problem.register_epilogue && problem.k() <= 2 * kShallowK && problem.m() > kFewRows;
      const bool shares = fits && setting.choice.pick("share_b", is_large_ || streams_rows, {0, 1});
      if (shares) config_.b_source = BSource::PackedTogether;
      is_large_ = is_large_ && shares;
    }
    if (is_large_) shard_finely();
    is_large_ = is_large_ && has_tasks_for_all();
    if (is_deep())
      shard_along_k();
    else if (!is_large_)
      shard_by_model();
    reshard();
    config_.cuts_tiles = whole_tiles_are_uneven();
    size_blocks();
    size_window();
  }

  const BlockedConfig& config() const { return config_; }

 private:
  static constexpr int64_t kKcUnit = 2 * kKR;  // Every block but the last has whole groups, and an even number.
  static constexpr int64_t kDeepShardK = 512;  // Adding up such a shard's sums takes a few hundredths of its time.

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

  // A small result of a long K, as the weights' gradient over many samples or pixels is. Each shard of M or N would
  // stream a whole operand from far memory, and shards of K read both once.
  bool is_deep() const {
    constexpr int64_t kMostResultsPerStep = 16, kMostResults = 128 << 10;
    const bool sums_over_samples = problem_.is_filter_gradient || a_lies_across_lines();
    return sums_over_samples && !problem_.has_epilogue && problem_.count() == 1 &&
           problem_.k() >= kDeepShardK * setting_.threads &&
           problem_.m() * problem_.n <= std::min(kMostResultsPerStep * problem_.k(), kMostResults);
  }

  void shard_along_k() {
    constexpr int64_t kMostPartialSums = 1 << 20;
    const int64_t threads = setting_.threads, wanted = task_count(setting_, task_cycles(1, 1, 1)),
                  most = std::min(problem_.k() / kDeepShardK,
                                  kMostPartialSums / std::max<int64_t>(problem_.m() * problem_.n, 1));
    config_.k_shards = wanted <= threads ? wanted : std::clamp(most / threads * threads, threads, 2 * wanted);
    config_.is_serial = wanted == 1;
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
    const bool packs_from_afar = packs_b() && problem_.k() * problem_.n > 2 * cache_floats_;
    const double m = real(ceil_div(problem_.m(), m_shards)), n = real(ceil_div(panels_, n_shards) * tile_.nr),
                 k = real(ceil_div(problem_.k(), k_shards));
    return m * n * (k + kStepsPerStore) * per_product + k * (n * per_b * (packs_from_afar ? 2 : 1) + m * per_a) +
           kPerTask;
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

  // Padded images that would leave the caches are made a few lines at a time, if no other task repeats those lines.
  void size_window() {
    constexpr int64_t kLeastPixels = 48;  // Of a block.
    constexpr int64_t kEighthsOfCache = 3;
    if (!problem_.padding || problem_.count() > 1 || !problem_.parts[0].bands.empty() ||
        problem_.m() * problem_.k() == 0)
      return;
    const bool slides_along_k = problem_.is_filter_gradient;
    const int64_t rows = ceil_div(ceil_div(problem_.m(), tile_.mr), config_.m_shards) * tile_.mr;
    if (slides_along_k ? config_.m_shards > 1 || config_.nc < problem_.n : config_.n_shards > 1 && rows > config_.mc)
      return;
    const int64_t line = problem_.padding->row_size(), most = cache_floats_ * kEighthsOfCache / 8 / line;
    const auto lines_for = [&](int64_t pixels) {
      return ceil_div(problem_.pixels().most_rise(pixels - 1) + problem_.taps().bounds().size(), line) + 1;
    };
    int64_t &block = slides_along_k ? config_.kc : config_.mc, pixels = block;
    while (lines_for(pixels) > most && pixels >= 2 * kLeastPixels && !config_.keeps_a)
      pixels = round_up(pixels / 2, slides_along_k ? kKcUnit : tile_.mr);
    const bool pays = problem_.padding->lines() > 2 * most * setting_.threads;
    if (lines_for(pixels) > most || !setting_.choice.pick("window", pays, {0, 1})) return;
    config_.window_lines = most;
    block = pixels;
    const bool has_one_block_of_b = config_.kc >= problem_.k() && config_.nc >= problem_.n;
    config_.m_span = slides_along_k ? rows : packs_b() && has_one_block_of_b ? config_.m_span : config_.mc;
  }

  bool packs_b() const { return config_.b_source == BSource::PackedPerBlock; }

  const GemmProblem& problem_;
  const Tile& tile_;
  const Setting& setting_;
  const int64_t panels_, cache_floats_ = core_cache_bytes() / sizeof(float);
  bool is_large_;
  BlockedConfig config_;
};

}  // namespace

int64_t BlockedConfig::k_per_shard(const GemmProblem& problem) const {
  int64_t most = 0;
  for (const GemmProblem::Part& part : problem.parts)
    most = std::max(most, ceil_div(ceil_div(part.a_columns.count(), kKR), k_shards) * kKR);
  return most;
}

BlockedConfig choose_blocked(const GemmProblem& problem, const Tile& tile, const Setting& setting) {
  return BlockedChooser(problem, tile, setting).config();
}

}  // namespace gradloom::cpu
