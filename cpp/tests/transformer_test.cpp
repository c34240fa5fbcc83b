// The cpu backend against the reference, for the kernels of language models.
#include <cmath>
#include <cstring>
#include <map>
#include <random>

#include "gradloom/core/host_buffer.h"
#include "helpers.h"

namespace gradloom::testing {
namespace {

// A constant that ends where its allocation does, as a mapped file's last tensor may, so that reading past it shows.
Tensor tight_constant(const ContextPtr& context, const Shape& shape, DType dtype, const void* data) {
  const int64_t bytes = byte_size(dtype, element_count(shape));
  const std::shared_ptr<std::byte[]> memory(new std::byte[bytes]);
  std::memcpy(memory.get(), data, bytes);
  const auto buffer = std::make_shared<HostBuffer>(memory.get(), bytes, memory);
  return leaf_over(context, kConstant, Storage::adopt(*context, dtype, Layout::row_major(shape), buffer, true));
}

Tensor random_quantized(const ContextPtr& context, const QuantizedFormat& format, int64_t rows, int64_t columns) {
  // Where a block's float16 numbers lie, unless there is just one at its start.
  const std::map<std::string_view, Ints> halves{{"q4_1", {0, 2}}, {"q5_1", {0, 2}}, {"q2_k", {80, 82}}, {"q3_k", {108}},
                                                {"q4_k", {0, 2}}, {"q5_k", {0, 2}}, {"q6_k", {208}}};
  const Ints places = halves.contains(format.name) ? halves.at(format.name) : Ints{0};
  std::minstd_rand random;
  std::vector<uint8_t> bytes(rows * format.bytes_of(columns));
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() >> 8);
  for (size_t block = 0; block < bytes.size(); block += format.block_bytes) {
    for (const int64_t place : places) {
      const uint16_t half = to_float16(static_cast<float>(random() % 2001) * 1e-5f - 0.01f);
      std::memcpy(&bytes[block + place], &half, sizeof half);
    }
  }
  return dequantize(tight_constant(context, {rows, format.bytes_of(columns)}, DType::UInt8, bytes.data()), format.name);
}

// Each run of 32 is bytes times a power of two, with 127 first, so rounding to 8 bits changes nothing.
Tensor rounded_input(const ContextPtr& context, int64_t rows, int64_t columns) {
  std::minstd_rand random;
  Values values(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t column = i % columns;
    const int code = column % 32 == 0 ? 127 : static_cast<int>(random() % 255) - 127;
    values[i] = std::ldexp(code, -static_cast<int>((i / columns + column / 32) % 5));
  }
  return leaf_of(context, kInput, {rows, columns}, values);
}

// The largest error of x @ weights, as a share of what rounding each column of the weights to 8 bits can cause.
double share_of_rounding_error(const Values& actual, const Values& expected, const Values& x, const Values& weights,
                               size_t columns) {
  const size_t depth = weights.size() / columns;
  Values peaks(columns), sizes(x.size() / depth);
  for (size_t i = 0; i < weights.size(); ++i) peaks[i % columns] = std::max(peaks[i % columns], std::abs(weights[i]));
  for (size_t i = 0; i < x.size(); ++i) sizes[i / depth] += std::abs(x[i]);
  double worst = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i]) continue;  // A column may be all zeros.
    const double share = std::abs(actual[i] - expected[i]) / (sizes[i / columns] * peaks[i % columns] / 254);
    if (std::isnan(share)) return share;
    worst = std::max(worst, share);
  }
  return worst;
}

TEST_CASE("quantized weights expand, are looked up and multiply") {
  for (const QuantizedFormat& format : quantized_formats()) {
    const bool is_short = format.block_length == 32;
    // The wide rows take two panels.
    const int64_t narrow = is_short ? 96 : 256, wide = is_short ? 864 : 1024;
    for (const Ints& size : {Ints{1, 9, wide}, {3, 33, narrow}, {7, 37, narrow}, {4, 3, wide}}) {
      const int64_t tokens = size[0], rows = size[1], columns = size[2];
      const auto outcome = [&](const ContextPtr& context) {
        const Tensor weights = random_quantized(context, format, rows, columns);
        const Tensor picks = leaf_of(context, kInput, {3}, {rows - 1.0, 0, 2}, DType::Int64);
        const auto runner = Runner::create(Graph(
            context, {weights, embedding(picks, weights), linear(rounded_input(context, tokens, columns), weights),
                      matmul(rounded_input(context, tokens, rows), weights)}));
        int products = 0;
        for_each_step(runner->plan().steps, [&](const Step& step) {
          products += step.as<KernelStep>() && step.as<KernelStep>()->op == &kQuantizedMatmul;
        });
        CHECK(products == (context->backend().name() == "reference" ? 0 : 2));
        return run(*runner);
      };
      const std::vector<Values> expected = outcome(reference_context());
      const Values x = values_of(rounded_input(reference_context(), tokens, rows));
      for (const std::string& isa : available_isas()) {
        for (const bool fast_math : {false, true}) {
          INFO(std::string(format.name), " ", show(size), " on ", isa, ", fast math ", fast_math);
          const std::vector<Values> actual = outcome(Context::create(make_cpu_backend({3, fast_math, isa})));
          CHECK(relative_error(actual[0], expected[0]) == 0);
          CHECK(relative_error(actual[1], expected[1]) == 0);
          CHECK(relative_error(actual[2], expected[2]) <= 1e-5);
          // This way round, fast math with many tokens rounds the weights too.
          if (fast_math && tokens > 3)
            CHECK(share_of_rounding_error(actual[3], expected[3], x, expected[0], columns) <= 1.001);
          else
            CHECK(relative_error(actual[3], expected[3]) <= 1e-5);
        }
      }
    }
  }
}

TEST_CASE("fused attention") {
  // Queries, keys, heads, heads of keys, and the widths of keys and values.
  for (const Ints& size : {Ints{1, 131, 6, 2, 16, 16}, {3, 37, 2, 2, 9, 21}, {70, 70, 2, 1, 20, 7}}) {
    const int64_t queries = size[0], keys = size[1];
    const std::vector<Shape> shapes{
        {2, size[2], queries, size[4]}, {2, size[3], keys, size[4]}, {2, size[3], keys, size[5]}};
    compare("causal", shapes, [&](const Tensors& p) {
      return scaled_dot_product_attention(fed(p[0]), p[1], p[2], {}, 0, queries == keys, {}, true);
    });
    // Some of these ranges are empty, and some reach past the keys.
    compare("ranges", shapes, [&](const Tensors& p) {
      const Tensor start = indices_below(p[0].context(), {2, 1, queries}, keys / 2);
      const Tensor end = flip(indices_below(p[0].context(), {2, 1, queries}, 2 * keys), std::nullopt);
      return scaled_dot_product_attention(fed(p[0]), p[1], p[2], {}, 0, false, 0.7, true, {start, end, keys - 5});
    });
    for (const DType dtype : {DType::Float16, DType::Float32}) {
      compare_graph(text("a cache of ", name_of(dtype), show(size)), [&](const ContextPtr& context) {
        const auto cache = [&](const Shape& shape) {
          std::vector<float> memory(element_count(shape));
          random_leaf(context, kInput, shape, dtype).storage().read(memory.data());
          return tight_constant(context, shape, dtype, memory.data());
        };
        const Tensor query = random_leaf(context, kInput, shapes[0]), key = cache(shapes[1]), value = cache(shapes[2]);
        const Tensor end = iota(context, queries) + leaf_of(context, kInput, {}, {keys - queries + 1.0}, DType::Int64);
        return Graph(context, {scaled_dot_product_attention(query, key, value, {}, 0, false, {}, true, {.end = end})});
      });
    }
  }
}

TEST_CASE("rotary embeddings and RMS norm") {
  for (const int64_t width : {2, 22, 64, 150}) {
    for (const bool interleaved : {false, true}) {
      for (const int64_t angles : {width / 2, width / 4 + 1}) {
        compare("rotary", {{2, 5, 3, width}, {1, 5, 1, angles}, {1, 5, 1, angles}},
                [&](const Tensors& p) { return rotary_embedding(fed(p[0]), p[1], p[2], interleaved); });
      }
    }
    compare("rms_norm", {{7, width + 1}, {width + 1}},
            [&](const Tensors& p) { return rms_norm(fed(p[0]), {width + 1}, p[1]); });
  }
}

TEST_CASE("a slice is updated in a copy and in place") {
  for (const int64_t start : {0, 4, 6}) {
    const auto at = [&](const ContextPtr& context) {
      return leaf_of(context, kInput, {}, {1.0 * start}, DType::Int64);
    };
    compare("update_slice", {{2, 9, 19}, {2, 3, 19}},
            [&](const Tensors& p) { return update_slice(p[0], p[1], at(p[0].context()), 1); });
    compare_graph("a cache's update", [&](const ContextPtr& context) {
      const Tensor cache = random_leaf(context, kState, {2, 9, 19}, DType::Float16);
      const Tensor updated = update_slice(cache, random_leaf(context, kInput, {2, 3, 19}), at(context), 1);
      return Graph(context, {as_float32(updated)}).assigning(cache, updated);
    });
  }
}

}  // namespace
}  // namespace gradloom::testing
