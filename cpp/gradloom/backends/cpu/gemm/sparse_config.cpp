// How the ways that skip zeros are cut up, and rough models of their times, in cycles.
#include <numeric>

#include "gradloom/backends/cpu/gemm/sparse_parts.h"
#include "gradloom/backends/cpu/runtime/machine.h"

namespace gradloom::cpu {
namespace {

// Per element: to scan the sparse operand, to list a nonzero, to copy the dense operand and to store a result.
constexpr double kScan = 0.8, kTransposedScan = 1.4, kList = 0.4, kCopy = 0.7, kStore = 0.4, kTransposedStore = 1;
// The most values whose nonzeros a task lists at once.
constexpr int64_t kMostListed = 256 << 10;

double count_of(auto... factors) { return (static_cast<double>(factors) * ...); }

// Of the dense operand, which stays in level 1.
int64_t block_floats() { return first_cache_bytes() * 3 / 4 / sizeof(float); }

// Adds up a way's time, as a line in the density.
struct SparseCost {
  // `lists` lists of `length` values in all are each multiplied by rows of `floats`.
  void multiply(double lists, double length, int64_t floats, const Kernels& kernels) {
    constexpr double kPerList = 12, kCarry = 2.5;  // To start on a list, and for each vector of its sums.
    constexpr double kLeastPerNonzero = 4;         // A sum waits for its last addition.
    const double vectors = count_of(ceil_div(floats, kernels.width));
    const double per_vector = halves_vectors_of(kernels) ? 1.2 : kernels.width == 8 ? 0.62 : 0.7;
    fixed += lists * (kPerList + kCarry * vectors);
    per_density += length * std::max(per_vector * vectors + 1, kLeastPerNonzero);
  }
  void list(double values, bool is_transposed) {
    fixed += values * (is_transposed ? kTransposedScan : kScan);
    per_density += values * kList;
  }
  SparseConfig of(SparseConfig config, const Setting& setting) const {
    const int64_t tasks = config.m_shards * config.n_shards * config.k_shards;
    const double with_idle = count_of(round_up(tasks, setting.threads)) / count_of(tasks);
    config.fixed_cost = fixed * with_idle;
    config.cost_per_density = per_density * with_idle;
    return config;
  }

  double fixed = 0, per_density = 0;
};

SparseConfig matmul_way(const GemmProblem& problem, const Setting& setting, bool is_transposed) {
  constexpr int64_t kMostRows = 256, kMostPanels = 8;  // A task's sums stay in level 2.
  constexpr int64_t kLeastRows = 32;                   // Fewer would not repay copying the dense operand.
  const auto [m, n, k, a, b] = MatrixPair(problem, is_transposed);
  // Enough sums to keep the multipliers busy, in rows short enough that many fit level 1.
  const int64_t width = setting.kernels.width, nr = (width == kMaxWidth ? 8 : kMostSparseVectors) * width,
                kc = block_floats() / nr, panels = ceil_div(n, nr),
                wanted = setting.threads > 1 ? 2 * setting.threads : 1;
  const int64_t n_shards = std::clamp(ceil_div(wanted, ceil_div(m, kMostRows)), ceil_div(panels, kMostPanels), panels);
  const int64_t m_shards = std::max(ceil_div(m, kMostRows), std::min(ceil_div(wanted, n_shards), m / kLeastRows));
  SparseCost cost{kCopy * count_of(k, n, m_shards) + (is_transposed ? kTransposedStore : kStore) * count_of(m, n)};
  cost.list(count_of(m, k, n_shards), a.column_stride != 1);
  cost.multiply(count_of(m, ceil_div(k, kc), panels), count_of(m, k, panels), ceil_div(n, panels), setting.kernels);
  return {is_transposed, m_shards, n_shards, 1, nr, kc, cost.fixed, cost.per_density};
}

// The channels of a panel: as many as the registers hold for a row of taps, in panels of even size.
int64_t panel_channels(const GemmProblem::Plain& conv, int64_t channels, int64_t width) {
  const int64_t floats = kMostSparseVectors * width / conv.filter_width;
  if (channels <= floats) return channels;
  const int64_t vectors = ceil_div(channels, width), most = floats / width;
  return most == 0 ? 0 : ceil_div(vectors, ceil_div(vectors, most)) * width;
}

std::optional<SparseConfig> convolution_way(const GemmProblem& problem, const Tile& tile, const Setting& setting) {
  constexpr int64_t kMostPixels = 512;  // A panel's sums stay in level 2.
  const GemmProblem::Plain& conv = *problem.plain;
  const PaddedImages& images = conv.images;
  const int64_t n = problem.n, channels = images.channels, nr = panel_channels(conv, n, setting.kernels.width);
  // Every result lies within reach of its line's pixels.
  if (nr == 0 || channels == 1 || images.left < 0 || images.left >= conv.filter_width ||
      conv.width > images.width + images.left || images.width * channels * conv.filter_height > kMostListed)
    return std::nullopt;
  const int64_t span = round_up(conv.filter_width * nr, setting.kernels.width), panels = ceil_div(n, nr),
                kc = ceil_div(channels, ceil_div(channels, block_floats() / span)), lines = images.batch * conv.height,
                most_lines = std::max<int64_t>(std::min(kMostPixels, kMostListed / channels) / images.width, 1);
  // Shards of the lines each copy all the weights, and shards of the panels each list all the pixels.
  int64_t m_shards = ceil_div(lines, most_lines), n_shards = 1;
  if (m_shards >= setting.threads ||
      count_of(images.batch, images.height, images.width) > count_of(conv.filter_height, conv.filter_width, n) / 3)
    m_shards = std::min(round_up(m_shards, setting.threads), lines);
  else
    n_shards = std::min(setting.threads / std::gcd(m_shards, setting.threads), panels);
  const double weights = count_of(problem.k(), n), results = count_of(problem.m(), n);
  const bool is_transposed = problem.b_is_packed ? !tile.is_plain() : problem.b_column_stride != 1;
  SparseCost cost{(is_transposed ? 2 : 1) * kCopy * weights * count_of(m_shards) + kTransposedStore * results};
  const int64_t repeated = m_shards > images.batch ? m_shards * (conv.filter_height - 1) : 0;
  cost.list(count_of(images.batch * images.height + repeated, images.width, channels, n_shards), false);
  int64_t meetings = 0;
  for (int64_t tap_row = 0; tap_row < conv.filter_height; ++tap_row)
    meetings += Range{0, conv.height}.within({images.top - tap_row, images.top - tap_row + images.height}).size();
  const double pixels = count_of(images.batch, meetings, images.width, panels);
  cost.multiply(pixels * count_of(ceil_div(channels, kc)), pixels * count_of(channels), span, setting.kernels);
  return cost.of({false, m_shards, n_shards, 1, nr, kc}, setting);
}

std::optional<SparseConfig> filter_gradient_way(const GemmProblem& problem, const Setting& setting,
                                                bool is_transposed) {
  constexpr int64_t kMostChannels = 128;
  const GemmProblem::Plain& conv = *problem.plain;
  const GradientOperands operands(problem, is_transposed);
  const PaddedImages &sparse = operands.sparse, &dense = operands.dense;
  const int64_t nr = panel_channels(conv, dense.channels, setting.kernels.width);
  if (nr == 0 || sparse.width * kMostChannels > kMostListed) return std::nullopt;
  const int64_t span = round_up(conv.filter_width * nr, setting.kernels.width), panels = ceil_div(dense.channels, nr),
                lines = sparse.batch * sparse.height, m_shards = ceil_div(sparse.channels, kMostChannels),
                panel_bytes =
                    byte_size(DType::Float32, ceil_div(sparse.channels, m_shards) * conv.filter_height * span);
  // A task's sums stay in level 2.
  int64_t n_shards = ceil_div(panels, std::max<int64_t>(core_cache_bytes() * 3 / 8 / panel_bytes, 1)), k_shards = 1;
  if (m_shards * n_shards >= setting.threads && m_shards * panels >= 2 * setting.threads)
    while (m_shards * n_shards % setting.threads != 0 && n_shards < panels) ++n_shards;
  else
    k_shards = std::min(setting.threads / std::gcd(m_shards * n_shards, setting.threads), lines);
  const int64_t own_lines = ceil_div(lines, k_shards),
                most_lines = std::clamp<int64_t>(block_floats() / (dense.padded_width * nr), 1,
                                                 kMostListed / kMostChannels / sparse.width),
                kc = ceil_div(own_lines, ceil_div(own_lines, most_lines)), blocks = ceil_div(own_lines, kc) * k_shards;
  const double padded =
      count_of(lines + std::max(blocks, sparse.batch) * (conv.filter_height - 1), dense.padded_width, dense.channels);
  SparseCost cost{kCopy * padded * count_of(m_shards) +
                  count_of(problem.m(), problem.n) * (kTransposedStore + kStore * count_of(k_shards))};
  cost.list(count_of(lines, sparse.width, sparse.channels, n_shards), true);
  const double rows = count_of(sparse.channels, conv.filter_height, panels);
  cost.multiply(rows * count_of(blocks), rows * count_of(lines, sparse.width), span, setting.kernels);
  return cost.of({is_transposed, m_shards, n_shards, k_shards, nr, kc}, setting);
}

double dense_cycles(const GemmProblem& problem, const Tile& tile) {
  constexpr double kPerVector = 0.55;
  const GemmProblem::Part& part = problem.parts[0];
  double steps = part.bands.empty() ? count_of(problem.m(), problem.k()) : 0;
  for (const Band& band : part.bands) steps += count_of(band.m.size(), band.k.size());
  return steps / (tile.is_plain() ? 1 : kKR) * count_of(ceil_div(problem.n, tile.kernels->width)) * kPerVector *
         (halves_vectors_of(*tile.kernels) ? 2 : 1);
}

}  // namespace

std::vector<SparseConfig> choose_sparse(const GemmProblem& problem, const Tile& tile, const Setting& setting) {
  // With fewer, sampling would be a noticeable part of a dense product. A convolution's slices are smaller.
  constexpr double kLeastProducts = 16e6, kLeastConvolutionProducts = 1e6;
  constexpr double kMostOfDense = 0.93;  // The models are rough, so they must promise a gain.
  const double products = count_of(problem.m(), problem.n, problem.k());
  std::vector<SparseConfig> ways;
  const auto add = [&](const std::optional<SparseConfig>& way) {
    if (way) ways.push_back(*way);
  };
  if (tile.is_paired()) return ways;
  if (problem.kind == GemmProblem::Kind::Matmul && !problem.sums_over_batch && products >= kLeastProducts &&
      tile.is_plain()) {
    if (!problem.a_type.is_narrow()) add(matmul_way(problem, setting, false));
    if (!problem.b_type.is_narrow() && !problem.b_is_packed) add(matmul_way(problem, setting, true));
  } else if (problem.plain && products >= kLeastConvolutionProducts && !problem.b_type.is_narrow()) {
    if (problem.is_filter_gradient) {
      for (const bool is_transposed : {false, true}) add(filter_gradient_way(problem, setting, is_transposed));
    } else {
      add(convolution_way(problem, tile, setting));
    }
  }
  for (SparseConfig& way : ways) {
    const double allowed = kMostOfDense * dense_cycles(problem, tile);
    way.fixed_cost /= allowed;
    way.cost_per_density /= allowed;
  }
  std::erase_if(ways, [](const SparseConfig& way) { return !(way.cost(0) < 1); });
  return ways;
}

}  // namespace gradloom::cpu
