// A graph that has run once allocates nothing on later runs.
#include <atomic>
#include <cstdlib>
#include <new>

#include "gradloom/core/system.h"
#include "helpers.h"

namespace {

std::atomic<int64_t> allocations = 0;

void* counted(void* memory) {
  if (!memory) throw std::bad_alloc();
  ++allocations;
  return memory;
}

}  // namespace

void* operator new(size_t size) { return counted(std::malloc(size + !size)); }
void* operator new[](size_t size) { return operator new(size); }
void* operator new(size_t size, const std::nothrow_t&) noexcept { return counted(std::malloc(size + !size)); }
void* operator new(size_t size, std::align_val_t alignment) {
  return counted(gradloom::os::allocate_aligned(size, static_cast<size_t>(alignment)));
}
void* operator new[](size_t size, std::align_val_t alignment) { return operator new(size, alignment); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { gradloom::os::free_aligned(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { gradloom::os::free_aligned(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t) noexcept { std::free(memory); }
void operator delete[](void* memory, std::align_val_t) noexcept { gradloom::os::free_aligned(memory); }
void operator delete[](void* memory, size_t, std::align_val_t) noexcept { gradloom::os::free_aligned(memory); }

namespace gradloom::testing {
namespace {

// Over three later runs, each of which feeds the inputs and reads the outputs.
int64_t later_allocations(const Graph& graph) {
  Tensors inputs;
  for (const Tensor& tensor : topological_order(graph.roots())) {
    if (tensor.made_by(kInput)) inputs.push_back(tensor);
  }
  std::vector<int64_t> memory(1 << 18);
  const int64_t at_start = allocations;
  const auto runner = Runner::create(graph);
  runner->compute();
  REQUIRE(allocations > at_start);

  const int64_t before = allocations;
  for (int i = 0; i < 3; ++i) {
    for (const Tensor& input : inputs) {
      input.storage().read(memory.data());
      input.storage().write(memory.data());
    }
    runner->compute();
    for (size_t output = 0; output < graph.outputs.size(); ++output) runner->read_output(output, memory.data());
  }
  return allocations - before;
}

TEST_CASE("a training step allocates nothing after its first run") {
  for (const int threads : {1, 3}) {
    for (const int64_t batch : {2, 300}) {
      CAPTURE(threads);
      CAPTURE(batch);
      Optimizer adamw(Optimizer::Rule::AdamW, {.weight_decay = 0.01, .max_grad_norm = 1});
      CHECK(later_allocations(convolutional_step(cpu_context(threads), batch, adamw)) == 0);
    }
  }
}

TEST_CASE("nor do the other kernels") {
  const ContextPtr context = cpu_context(2);
  const Tensor x = embedding(indices_below(context, {3, 9}, 11), random_leaf(context, kParam, {11, 8}));
  const Tensor images = random_leaf(context, kParam, {2, 4, 7, 7}), tall = random_leaf(context, kParam, {2, 70, 8});
  const std::pair<std::string, Tensor> results[] = {
      {"attention", scaled_dot_product_attention(x, x, x, {}, 0, true)},
      {"fused attention", scaled_dot_product_attention(x, x, x, {}, 0, true, {}, true)},
      {"fused attention in tiles", scaled_dot_product_attention(tall, tall, tall, {}, 0, true, {}, true)},
      {"rotary", rotary_embedding(images, random_leaf(context, kInput, {7, 3}), random_leaf(context, kInput, {7, 3}))},
      {"rms norm", rms_norm(x, {8}, random_leaf(context, kParam, {8}))},
      {"update", update_slice(x, slice(x, 1, 0, 2), indices_below(context, {}, 7), 1)},
      {"layer norm", layer_norm(x, {8}, {}, {})},
      {"log softmax", log_softmax(x)},
      {"cumulative sum", cumulative_sum(x, 1)},
      {"argmax", argmax(x, Ints{1})},
      {"argsort", argsort(x, 2, true)},
      {"half precision", astype(x, DType::Float16) * 3.0},
      {"average pool", avg_pool(2, images, {3}, {})},
      {"depthwise", conv(2, images, random_leaf(context, kParam, {4, 1, 3, 3}), {}, {.stride = {2}}, 4)},
  };
  for (const auto& result : results) {
    CAPTURE(result.first);
    CHECK(later_allocations(with_gradients(result.second)) == 0);
  }
}

TEST_CASE("nor does a step with quantized weights and a cache") {
  for (const bool fast_math : {false, true}) {
    for (const int64_t tokens : {1, 13}) {
      CAPTURE(fast_math);
      CAPTURE(tokens);
      const ContextPtr context = Context::create(make_cpu_backend({.threads = 2, .fast_math = fast_math}));
      const std::vector<uint8_t> blocks(256 * 144, 1);
      const Tensor weights = dequantize(make_constant(context, {256, 144}, DType::UInt8, blocks.data()), "q4_k");
      const Tensor x = linear(embedding(indices_below(context, {tokens}, 256), weights), weights);
      const Tensor cache = make_leaf(context, kState, {99, 256}, DType::Float16),
                   start = indices_below(context, {}, 80);
      const Tensor keys = update_slice(cache, x, start);
      const Tensor seen = scaled_dot_product_attention(x, keys, keys, {}, 0, false, {}, false, {.end = start + 80});
      CHECK(later_allocations(Graph(context, {matmul(seen, weights)}).assigning(cache, keys)) == 0);
    }
  }
}

}  // namespace
}  // namespace gradloom::testing
