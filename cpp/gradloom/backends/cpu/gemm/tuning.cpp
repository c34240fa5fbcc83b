#include "gradloom/backends/cpu/gemm/tuning.h"

#include <chrono>
#include <cstring>

#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/window.h"

namespace gradloom::cpu {
namespace {

// More than a level-3 cache usually holds.
constexpr int64_t kFarBytes = 64 << 20;

bool shapes_packed_weights(const Knob& knob) {
  return knob.first == "nr" || knob.first == "quads" || knob.first == "winograd";
}

template <class List>
std::string joined_by_x(const List& numbers) {
  std::string joined;
  for (int64_t number : numbers) joined.append(joined.empty() ? "" : "x").append(std::to_string(number));
  return joined;
}

// A convolution's operands lie in only one way.
std::string operand_text(const KernelStep& product, int input) {
  const auto& [buffer, dtype, layout, batch_axis] = product.inputs[input];
  return text(joined_by_x(layout.shape), dtype == DType::Float32 ? "" : text(" ", dtype),
              product.op != &kMatmul || layout.is_row_major() ? "" : " strides " + joined_by_x(layout.strides));
}

std::string window_text(const KernelStep& product, const Shape& result) {
  if (product.op == &kMatmul) return "";
  const Window window = Window::of(product.attrs);
  const auto unless_ones = [](const char* name, Window::Pair pair) {
    return pair == Window::Pair{1, 1} ? "" : name + joined_by_x(pair);
  };
  const int64_t groups = product.attrs.one("groups");
  return text(" to ", joined_by_x(result), ", padding ", joined_by_x(window.before),
              unless_ones(", stride ", window.stride), unless_ones(", dilation ", window.dilation),
              groups > 1 ? text(", groups ", groups) : "");
}

const char* training_text(const KernelStep& product, const Setting& setting) {
  return setting.fast_math && product.is_for_training ? ", in training" : "";
}

// The same for a product, its slices and the step that packs its weights.
std::string packing_key(const KernelStep& product, const Setting& setting) {
  const Operand& other = product.inputs[0];
  const bool is_matmul = product.op == &kMatmul;
  return text("packing for ", product.op->name, ": ", operand_text(product, 1),
              window_text(product, is_matmul ? Shape() : product.attrs.list("shape")),
              is_matmul && other.layout.strides.back() != 1 ? ", after a transposed matrix" : "",
              other.dtype == DType::Float32 ? "" : text(", after ", other.dtype), training_text(product, setting));
}

std::string job_key(KernelStep product, const Setting& setting) {
  product.name.clear();
  std::string key = text(Step(product).label(), ": ", operand_text(product, 0), " by ", operand_text(product, 1),
                         window_text(product, product.shape()), product.inputs[0].batch_axis >= 0 ? ", in a slice" : "",
                         training_text(product, setting));
  if (!product.has_packed_weights) return key;
  const ProductConfig config = choose_config(GemmProblem(product), setting);
  const auto* winograd = std::get_if<WinogradConfig>(&config.algorithm);
  return text(key, ", packed by ", config.tile.nr, config.tile.is_plain() ? "" : " interleaved",
              winograd ? text(" for winograd ", winograd->side) : "");
}

// In every dtype this byte makes a number that is neither zero nor subnormal, either of which would change the time.
std::unique_ptr<HostBuffer> filled_buffer(int64_t bytes) {
  auto buffer = std::make_unique<HostBuffer>(bytes);
  std::memset(buffer->data(), 0x3c, bytes);
  return buffer;
}

void grow(std::unique_ptr<HostBuffer>& buffer, int64_t& size, int64_t wanted) {
  if (buffer && wanted <= size) return;
  buffer.reset();
  buffer = filled_buffer(size = wanted);
}

// From the operand's buffer, on a cache line.
Range bytes_touched(const Operand& operand) {
  const auto [low, high] = operand.layout.bounds();
  return {byte_size(operand.dtype, low) / 64 * 64, round_up(byte_size(operand.dtype, high), 64)};
}

int64_t bytes_before(const Operand& operand, Range range) {
  return byte_size(operand.dtype, operand.layout.offset) - range.first;
}

}  // namespace

Trial::Trial(std::string key, Subject subject, const KernelStep& step, const Setting& setting, int64_t reuse_bytes,
             std::shared_ptr<ThreadPool> pool)
    : key_(std::move(key)),
      subject_(subject),
      step_(step),
      problem_(step),
      setting_(setting),
      reuse_bytes_(std::min(reuse_bytes, kFarBytes)),
      pool_(setting.threads > 1 ? std::move(pool) : nullptr) {}

double Trial::multiply_adds() const {
  return static_cast<double>(problem_.count() * problem_.m()) * static_cast<double>(problem_.n * problem_.k());
}

Setting Trial::setting_with(const Choice::Values& choice) const {
  Setting setting = setting_;
  setting.choice.values.insert(choice.begin(), choice.end());
  return setting;
}

std::vector<Knob> Trial::knobs(const Choice::Values& choice) const {
  std::vector<Knob> knobs;
  Setting setting = setting_with(choice);
  setting.choice.offered = &knobs;
  choose_config(problem_, setting);
  std::erase_if(knobs, [&](const Knob& knob) {
    return problem_.b_is_packed && shapes_packed_weights(knob) != (subject_ == Subject::Packing);
  });
  return knobs;
}

std::string Trial::describe(const Choice::Values& choice) const {
  return choose_config(problem_, setting_with(choice)).describe();
}

const Trial::Candidate& Trial::candidate(const Choice::Values& choice) {
  if (const auto found = candidates_.find(choice); found != candidates_.end()) return found->second;
  const Setting setting = setting_with(choice);
  const ProductConfig config = choose_config(problem_, setting);
  const int64_t weight_bytes = problem_.b_is_packed ? round_up(packed_bytes(problem_, config, setting), 64)
                                                    : bytes_touched(step_.inputs[1]).size();
  return candidates_[choice] = {product_job(step_, problem_, config, setting), weight_bytes};
}

// Operands of one buffer overlap as they do in the graph, as a weight does that is updated in place.
void Trial::make_operands() {
  std::vector<Operand> all{step_.inputs[0], step_.inputs[1], step_.outputs[0]};
  if (step_.epilogue) {
    all.insert(all.end(), step_.epilogue->inputs.begin(), step_.epilogue->inputs.end());
    all.insert(all.end(), step_.epilogue->outputs.begin(), step_.epilogue->outputs.end());
  }
  const auto has_memory = [&](size_t i) {
    return i != 1 && !(step_.epilogue && all[i].buffer == step_.outputs[0].buffer);
  };
  std::map<int, Range> ranges;
  for (size_t i = 0; i < all.size(); ++i) {
    if (!has_memory(i)) continue;
    const Range touched = bytes_touched(all[i]);
    Range& range = ranges.try_emplace(all[i].buffer, touched).first->second;
    range = {std::min(range.first, touched.first), std::max(range.end, touched.end)};
  }
  std::vector<std::byte*> operands(all.size());
  for (const auto& [buffer, range] : ranges) {
    std::byte* const start = buffers_.emplace_back(filled_buffer(range.size()))->data();
    for (size_t i = 0; i < all.size(); ++i) {
      if (has_memory(i) && all[i].buffer == buffer) operands[i] = start + bytes_before(all[i], range);
    }
  }
  operands_ = std::move(operands);
}

std::vector<double> Trial::seconds(const std::vector<Choice::Values>& choices, int64_t repeats) {
  if (operands_.empty()) make_operands();
  const auto workspace_of = [](const Job& job) { return round_up(job.workspace_bytes, 64); };
  const auto scratch_of = [](const Job& job) { return round_up(job.scratch_bytes, 64); };
  for (const Choice::Values& choice : choices) {
    const auto& [job, weight_bytes] = candidate(choice);
    grow(weights_, weights_size_, std::max(weight_bytes, reuse_bytes_));
    grow(temporary_, temporary_size_, workspace_of(*job) + scratch_of(*job) * setting_.threads + 64);
  }
  const int64_t into_copy = problem_.b_is_packed ? 0 : bytes_before(step_.inputs[1], bytes_touched(step_.inputs[1]));
  std::vector<double> seconds;
  for (const Choice::Values& choice : choices) {
    const auto& [job, weight_bytes] = candidate(choice);
    std::byte* const memory = temporary_->data();
    const Frame frame{operands_.data(), memory, memory + workspace_of(*job), scratch_of(*job), pool_.get(), false};
    const auto start = std::chrono::steady_clock::now();
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      if (next_copy_ + weight_bytes > reuse_bytes_) next_copy_ = 0;
      operands_[1] = weights_->data() + std::exchange(next_copy_, next_copy_ + weight_bytes) + into_copy;
      job->run(frame);
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    seconds.push_back(elapsed.count() / static_cast<double>(repeats));
  }
  return seconds;
}

Setting Tuner::for_packing(const KernelStep& product) {
  KernelStep packed = product;
  packed.has_packed_weights = true;
  Setting setting = setting_;
  const int64_t reuse_bytes = product.inputs[0].batch_axis >= 0 ? 0 : kFarBytes;
  setting.choice.values = winner(packing_key(product, setting), Trial::Subject::Packing, packed, setting_, reuse_bytes);
  return setting;
}

Setting Tuner::for_job(const KernelStep& product, Setting setting, int64_t reuse_bytes) {
  if (product.has_packed_weights) setting.choice = for_packing(product).choice;
  const Choice::Values& more = winner(job_key(product, setting), Trial::Subject::Job, product, setting, reuse_bytes);
  setting.choice.values.insert(more.begin(), more.end());
  return setting;
}

const Choice::Values& Tuner::winner(const std::string& key, Trial::Subject subject, const KernelStep& product,
                                    const Setting& setting, int64_t reuse_bytes) {
  if (const auto found = winners_.find(key); found != winners_.end()) return found->second;
  Choice::Values values = search_(std::make_shared<Trial>(key, subject, product, setting, reuse_bytes, pool_));
  return winners_[key] = std::move(values);
}

}  // namespace gradloom::cpu
