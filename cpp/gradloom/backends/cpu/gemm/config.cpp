// Which tile and algorithm a product gets.
#include "gradloom/backends/cpu/gemm/config.h"

#include <numeric>

#include "gradloom/backends/cpu/gemm/cost_model.h"

namespace gradloom::cpu {
namespace {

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
  constexpr int64_t kLeastKc = 36;  // With fewer, fetching the sums again costs more than outgrowing the cache.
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
  const int64_t most = setting.choice.pick("kc", std::clamp(fitting, kLeastKc, kMostTiles), {16, 24, 32, 48, 64, 128});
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
              it.packs_a ? ", packs a" : "", it.b_source == BSource::PackedTogether ? ", shares b" : "",
              it.window_lines ? ", pads a window" : "");
}

ProductConfig choose_config(const GemmProblem& problem, const Setting& setting) {
  const bool may_transform = problem.b_is_packed || problem.is_for_training;
  if (const auto winograd = may_transform ? choose_winograd(problem, setting) : std::nullopt)
    return {choose_plain_tile(problem, setting), *winograd};
  if (const auto skinny = choose_skinny(problem, setting)) return {modelled_tile(problem, setting.kernels), *skinny};
  const Tile tile = choose_blocked_tile(problem, setting);
  return {tile, choose_blocked(problem, tile, setting), choose_sparse(problem, tile, setting)};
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
  // With a K this many times M and N, sharding it gains more than an epilogue.
  const int64_t deep_ratio = problem.is_filter_gradient ? 6 : 8;
  if (choose_winograd(problem, setting)) return problem.register_epilogue && !problem.is_filter_gradient;
  if (!is_sliced && problem.k() > deep_ratio * std::max(problem.m(), problem.n)) {
    GemmProblem bare = problem;
    bare.has_epilogue = false;
    // If the threads shard K, none of them holds a finished sum.
    if (choose_blocked(bare, choose_blocked_tile(bare, setting), setting).k_shards > 1) return false;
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
