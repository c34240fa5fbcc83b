// The cpu backend against the reference: every kernel family, on every instruction set that this machine runs and on
// several thread counts, with sizes that leave vectors, tiles and slices partly filled.
#include <algorithm>
#include <cmath>

#include "gradloom/backends/cpu/gemm/jobs.h"
#include "gradloom/backends/cpu/runtime/machine.h"
#include "gradloom/core/host_buffer.h"
#include "helpers.h"

namespace gradloom::testing {
namespace {

TEST_CASE("the instruction sets include this architecture's") {
  const std::vector<std::string> isas = available_isas();
#if defined(__aarch64__)
  CHECK(std::ranges::count(isas, "neon") == 1);
#elif defined(__x86_64__)
  CHECK(std::ranges::count(isas, "baseline") == 1);
  CHECK(std::ranges::count(isas, "avx2") == (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")));
#endif
  CHECK_THROWS_AS(make_cpu_backend({.isa = "mmx"}), ValueError);
}

TEST_CASE("matrix products") {
  const Ints sizes[] = {{1, 1, 1},   {1, 67, 35}, {35, 67, 1}, {7, 1, 17},   {13, 19, 33},
                        {3, 600, 5}, {131, 9, 7}, {5, 6, 211}, {43, 37, 53}, {4, 0, 3}};
  for (const Ints& size : sizes) {
    const int64_t m = size[0], k = size[1], n = size[2];
    compare("matmul", {{m, k}, {k, n}}, [](const Tensors& p) { return matmul(fed(p[0]), fed(p[1])); });
    compare("linear", {{m, k}, {n, k}, {n}}, [](const Tensors& p) { return relu(linear(fed(p[0]), p[1], p[2])); });
  }
  compare("batched", {{2, 3, 5, 9}, {3, 9, 18}}, [](const Tensors& p) { return matmul(fed(p[0]), p[1]); });
  compare("with gaps", {{20, 23}, {21, 30}, {11, 17}}, [](const Tensors& p) {
    return unary("tanh", matmul(transposed(slice(p[0], 1, 2, 11)), slice(slice(p[1], 0, 1, 20), 1, 3, 17)) + p[2]);
  });
}

TEST_CASE("products of a few rows") {
  for (const int64_t rows : {1, 2, 3, 5, 8}) {
    compare("matmul", {{rows, 21}, {21, 301}}, [](const Tensors& p) { return matmul(fed(p[0]), fed(p[1])); });
  }
}

// Too large for the reference, so the result is checked through its product with one vector.
TEST_CASE("large products skip the zeros of a sparse operand, and only those") {
  constexpr int64_t kRows = 203, kDepth = 412, kColumns = 779;
  const auto value = [](int64_t index) { return static_cast<double>(index * 7919 % 101 - 50); };
  enum Zeros { kNone, kRowsOfA, kMostOfA, kMostOfB };
  for (const Zeros zeros : {kNone, kRowsOfA, kMostOfA, kMostOfB}) {
    Values a(kRows * kDepth), b(kDepth * kColumns), b_sums(kDepth), expected(kRows);
    for (int64_t i = 0; i < std::ssize(b); ++i) {
      b[i] = zeros == kMostOfB && i % 23 != 0 ? 0 : value(i);
      b_sums[i / kColumns] += b[i] * value(i % kColumns);
    }
    for (int64_t i = 0; i < std::ssize(a); ++i) {
      a[i] = (zeros == kRowsOfA && i / kDepth % 3 == 1) || (zeros == kMostOfA && i % 23 != 0) ? 0 : value(i + 1);
      expected[i / kDepth] += a[i] * b_sums[i % kDepth];
    }
    Values a_transposed(a.size());
    for (int64_t i = 0; i < std::ssize(a); ++i) a_transposed[i % kDepth * kRows + i / kDepth] = a[i];
    for (const std::string& isa : float_isas()) {
      for (const bool transposes : {false, true}) {
        const ContextPtr context = cpu_context(2, isa);
        const Tensor left = transposes ? transposed(leaf_of(context, kInput, {kDepth, kRows}, a_transposed))
                                       : leaf_of(context, kInput, {kRows, kDepth}, a);
        const Tensor product = matmul(left, leaf_of(context, kInput, {kDepth, kColumns}, b));
        const int64_t sparse_before = cpu::sparse_product_count();
        const Values c = values_of(transposes ? -product : product);
        Values actual(kRows);
        for (int64_t i = 0; i < std::ssize(c); ++i)
          actual[i / kColumns] += (transposes ? -c[i] : c[i]) * value(i % kColumns);
        INFO("zeros ", static_cast<int>(zeros), " on ", isa, " transposed ", transposes);
        CHECK(actual == expected);  // The sums are whole numbers that float32 holds exactly.
        CHECK(cpu::sparse_product_count() - sparse_before == (zeros == kMostOfA || zeros == kMostOfB));
      }
    }
  }
}

TEST_CASE("a layer takes the sparse way on each run that has one-hot inputs") {
  constexpr int64_t kBatch = 400, kClasses = 150;
  Values one_hot(kBatch * kClasses);
  for (int64_t row = 0; row < kBatch; ++row) one_hot[row * kClasses + row * 7 % kClasses] = 1;
  for (const std::string& isa : float_isas()) {
    const ContextPtr context = cpu_context(2, isa);
    const Tensor x = leaf_of(context, kInput, {kBatch, kClasses}, one_hot);
    const auto sparse_products_in = [](const Graph& graph) {
      const int64_t before = cpu::sparse_product_count();
      const auto runner = Runner::create(graph);
      for (int repeat = 0; repeat < 2; ++repeat) run(*runner);
      return cpu::sparse_product_count() - before;
    };
    INFO(isa);
    const Tensor weights = random_leaf(context, kParam, {500, kClasses});
    CHECK(sparse_products_in(Graph(context, {linear(x, weights)})) == 2);
    CHECK(sparse_products_in(Graph(context, {linear(x + 1.0, weights)})) == 0);
    CHECK(sparse_products_in(
              Graph(context, {linear(x, random_leaf(context, kInput, {500, kClasses}, DType::Float16))})) == 2);
    // The weights' gradient, whose sparse operand is the second.
    CHECK(sparse_products_in(Graph(context, {matmul(random_leaf(context, kInput, {500, kBatch}), x)})) == 2);
  }
}

TEST_CASE("a convolution and its gradients take the sparse ways, and only with zeros") {
  for (const std::string& isa : float_isas()) {
    for (const auto& [threads, threshold] : {std::pair(1, 0.9), std::pair(3, 0.9), std::pair(1, -1.0)}) {
      const ContextPtr context = cpu_context(threads, isa);
      const Tensor x = relu(random_leaf(context, kInput, {1, 70, 11, 13}) - threshold),
                   filters = random_leaf(context, kParam, {67, 70, 3, 3}),
                   y = conv(2, x, filters, {}, {.padding = {1}}),
                   incoming = relu(random_leaf(context, kInput, y.shape()) - threshold);
      const Tensors gradients = grad(sum(y * incoming), {x, filters});
      // The convolution is linear in each operand, so all three are the same number.
      const auto runner =
          Runner::create(Graph(context, {sum(y * incoming), sum(gradients[0] * x), sum(gradients[1] * filters),
                                         sum(unary("abs", y * incoming))}));
      const int64_t before = cpu::sparse_product_count();
      const std::vector<Values> sums = run(*runner);
      INFO(isa, " with ", threads, " threads, from ", threshold);
      CHECK(cpu::sparse_product_count() - before == (threshold > 0 ? 3 : 0));
      for (const int i : {1, 2}) CHECK(std::abs(sums[i][0] - sums[0][0]) < 1e-6 * sums[3][0]);
    }
  }
}

TEST_CASE("products of float16 and bfloat16 operands") {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    compare_graph(text("weights of ", dtype), [&](const ContextPtr& context) {
      const Tensor w = random_leaf(context, kInput, {253, 261}, dtype);
      Tensors results;
      for (const int64_t rows : {1, 3, 17}) {
        results.push_back(rows == 17 ? matmul(w, random_leaf(context, kInput, {261, rows}))
                                     : linear(random_leaf(context, kInput, {rows, 261}), w));
        results.push_back(matmul(random_leaf(context, kInput, {rows, 253}), w));
      }
      return Graph(context, results);
    });
  }
}

TEST_CASE("a product's job carries out any config") {
  constexpr int64_t kM = 7, kN = 150, kK = 70;
  std::vector<float> a(kM * kK), b(kK * kN), expected(kM * kN);
  for (size_t i = 0; i < a.size(); ++i) a[i] = static_cast<float>(i % 5);
  for (size_t i = 0; i < b.size(); ++i) b[i] = static_cast<float>(i % 11);
  for (int64_t i = 0; i < kM * kN * kK; ++i)
    expected[i / kK] += a[i / kK / kN * kK + i % kK] * b[i % kK * kN + i / kK % kN];
  const auto matrix = [](int buffer, Shape shape) { return Operand{buffer, DType::Float32, Layout::row_major(shape)}; };
  const KernelStep step{{{matrix(0, {kM, kK}), matrix(1, {kK, kN})}, {matrix(2, {kM, kN})}}, &kMatmul};
  const cpu::GemmProblem problem(step);
  for (const std::string& isa : float_isas()) {
    const cpu::Setting setting{cpu::kernels_named(isa), 1, false, std::make_shared<cpu::OffsetTables>()};
    const cpu::Tile tile{&setting.kernels, setting.kernels.mr[1], 2 * setting.kernels.width};
    const cpu::BlockedConfig small{.mc = tile.mr, .nc = tile.nr, .kc = 8, .m_span = kM};
    cpu::BlockedConfig sharded = small;
    sharded.m_shards = sharded.n_shards = sharded.k_shards = 2;
    sharded.b_source = cpu::BSource::PackedTogether;
    sharded.packs_a = true;
    const cpu::ProductConfig configs[] = {cpu::choose_config(problem, setting),
                                          {tile, small},
                                          {tile, sharded},
                                          {tile, cpu::SkinnyConfig{cpu::SkinnyConfig::Kernel::ByRows, false, 48, 3}},
                                          {tile, small, {{true, 2, 1, 1, 8 * setting.kernels.width, 16, 0, 0}}}};
    for (const cpu::ProductConfig& config : configs) {
      const cpu::JobPtr job = cpu::product_job(step, problem, config, setting);
      std::vector<float> c(expected.size(), NAN);
      std::byte* const operands[] = {reinterpret_cast<std::byte*>(a.data()), reinterpret_cast<std::byte*>(b.data()),
                                     reinterpret_cast<std::byte*>(c.data())};
      HostBuffer workspace(job->workspace_bytes), scratch(job->scratch_bytes);
      job->run({operands, workspace.data(), scratch.data(), 0, nullptr, false});
      INFO("config ", &config - configs, " on ", isa);
      CHECK(c == expected);
    }
  }
}

TEST_CASE("jobs share their tables of offsets, whose memory is bounded") {
  cpu::OffsetTables tables;
  const auto pixels = [](int64_t batch, int64_t width) {
    return cpu::Offsets({{batch, 32 * (width + 2)}, {30, width + 2}, {width, 1}});
  };
  const auto table = tables.table_if_affordable(pixels(5, 20));
  CHECK(table == tables.table_if_affordable(pixels(8, 20)));
  CHECK(table[8 * 30 * 20 - 1] == 7 * 32 * 22 + 29 * 22 + 19);
  std::vector<cpu::OffsetTables::Table> held;
  int64_t bytes = 0;
  for (int64_t width = 21; width < 250; ++width) {
    if (held.emplace_back(tables.table_if_affordable(pixels(2, width)))) bytes += 2 * 30 * width * sizeof(int64_t);
  }
  CHECK(bytes <= 4 << 20);
  CHECK(!held.back());
  held.clear();
  CHECK(tables.table_if_affordable(pixels(2, 249)));
}

TEST_CASE("convolutions") {
  struct Case {
    Shape images, filter;
    WindowOptions options{};
    int64_t groups = 1;
  };
  const Case cases[] = {
      {{3, 1, 9, 11}, {8, 1, 3, 3}, {.padding = {1}}},
      {{2, 3, 8, 7}, {20, 3, 5, 5}, {.padding = {2}}},
      {{1, 17, 5, 6}, {35, 17, 3, 3}, {.padding = {1}}},
      {{2, 19, 5, 3}, {13, 19, 1, 1}},
      {{2, 16, 7, 5}, {16, 16, 1, 1}, {.stride = {2}}},
      {{1, 3, 15, 14}, {9, 3, 7, 7}, {.stride = {2}, .padding = {3}}},
      {{2, 5, 10, 11}, {1, 5, 2, 3}, {.stride = {3, 2}, .padding = {0, 2, 1, 3}, .dilation = {2, 3}}},
      {{2, 6, 6, 7}, {9, 2, 3, 2}, {.padding = {1}}, 3},
      {{2, 19, 7, 6}, {19, 1, 3, 3}, {.padding = {1}}, 19},
      {{1, 33, 7, 8}, {33, 1, 5, 5}, {.stride = {2}, .padding = {2}}, 33},
      {{2, 3, 5, 5}, {6, 1, 3, 3}, {}, 3},
      {{5, 4, 1, 1}, {3, 4, 3, 3}, {.padding = {1}}},
      {{0, 2, 4, 4}, {3, 2, 3, 3}},
  };
  for (const Case& c : cases) {
    compare("conv", {c.images, c.filter, {c.filter[0]}},
            [&](const Tensors& p) { return relu(conv(2, fed(p[0]), p[1], p[2], c.options, c.groups)); });
  }
  compare("conv1d", {{2, 3, 37}, {5, 3, 4}}, [](const Tensors& p) { return conv(1, fed(p[0]), fed(p[1])); });
  compare("transposed", {{2, 5, 4, 3}, {5, 7, 3, 4}}, [](const Tensors& p) {
    return conv_transpose(2, fed(p[0]), p[1], {}, {.stride = {2}, .padding = {1}}, 1, {1});
  });
}

TEST_CASE("a window of padded lines slides over large images") {
  const ContextPtr context = cpu_context(2);
  const Tensor x = random_leaf(context, kInput, {3, 2, 450, 301}), filters = random_leaf(context, kParam, {3, 2, 3, 3}),
               y = conv(2, x, filters, {}, {.padding = {1}}), terms = y * random_leaf(context, kInput, y.shape());
  const Tensors gradients = grad(sum(terms), {x, filters});
  const std::vector<Values> sums = outcome_of(
      Graph(context, {sum(terms), sum(gradients[0] * x), sum(gradients[1] * filters), sum(unary("abs", terms))}));
  for (const int i : {1, 2}) CHECK(std::abs(sums[i][0] - sums[0][0]) < 1e-6 * sums[3][0]);
}

TEST_CASE("training with fast math") {
  // Winograd's method for all three products; then bfloat16, where the machine has it, with odd and banded sums.
  for (const auto& [images, side] : {std::pair{Shape{3, 33, 16, 19}, 3}, {{2, 33, 5, 4}, 1}, {{2, 50, 3, 3}, 5}}) {
    const auto build = [&, images = images, side = side](const ContextPtr& context) {
      const Tensor x = random_leaf(context, kParam, images),
                   filter = random_leaf(context, kParam, {49, images[1], side, side}),
                   y = conv(2, x, filter, random_leaf(context, kParam, {49}), {.padding = {side / 2}});
      const Graph graph = backward({context, {y}}, sum(y * random_leaf(context, kInput, y.shape())));
      return graph.extended({graph.gradients[0].value, graph.gradients[1].value, graph.gradients[2].value});
    };
    const std::vector<Values> expected = outcome_of(build(reference_context()));
    for (const std::string& isa : {available_isas().front(), available_isas().back()}) {
      const std::vector<Values> fast = outcome_of(build(Context::create(make_cpu_backend({3, true, isa}))));
      for (size_t i = 0; i < expected.size(); ++i) {
        INFO(show(images), " on ", isa, ", result ", i);
        CHECK(relative_error(fast[i], expected[i]) <= 0x1p-7);
      }
    }
  }
}

TEST_CASE("convolutions with fast math") {
  for (const Shape& images : {Shape{1, 64, 9, 7}, Shape{2, 35, 12, 13}}) {
    const auto build = [&](const ContextPtr& context) {
      const Tensor x = random_leaf(context, kInput, images),
                   filter = random_leaf(context, kParam, {37, images[1], 3, 3});
      return Graph(context, {relu(conv(2, x, filter, random_leaf(context, kParam, {37}), {.padding = {1}}))});
    };
    const Values expected = outcome_of(build(reference_context()))[0];
    for (const std::string& isa : float_isas()) {
      INFO(show(images), " on ", isa);
      const Values exact = outcome_of(build(cpu_context(3, isa)))[0];
      const Values fast = outcome_of(build(Context::create(make_cpu_backend({3, true, isa}))))[0];
      CHECK(relative_error(exact, expected) <= kTolerance);
      CHECK(relative_error(fast, expected) <= 1e-3);
      CHECK(fast != exact);  // Or Winograd's algorithm was not used, and nothing was tested.
    }
  }
}

TEST_CASE("pooling") {
  for (const int64_t channels : {1, 8, 21}) {
    const std::vector<Shape> images{{2, channels, 7, 9}};
    compare("max", images, [](const Tensors& p) { return max_pool(2, p[0], {2}, {.stride = {2}}); });
    compare("padded max with ties", images,
            [](const Tensors& p) { return max_pool(2, relu(p[0]) - 1.0, {3}, {.stride = {2}, .padding = {1}}, true); });
    compare("average", images, [](const Tensors& p) {
      return avg_pool(2, p[0], {3, 2}, {.stride = {2, 1}, .padding = {1}}, false, false);
    });
    compare("adaptive", images, [](const Tensors& p) { return adaptive_avg_pool(2, p[0], {3, 1}); });
  }
}

TEST_CASE("every elementwise op") {
  const Values special{0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-20, 20, -20, 200, -200, INFINITY, -INFINITY, NAN, 7, -7};
  for (const std::string_view name : elementwise_names()) {
    int built = 0;
    for (const DType dtype : {DType::Float32, DType::Int32}) {
      for (size_t arity = 1; arity <= 3; ++arity) {
        const auto apply = [&](const Tensor& x) {
          Tensors operands{x, flip(x, {}), -x};
          if (arity == 3) operands[0] = less(x, 0.0);
          operands.resize(arity);
          return elementwise(name, operands);
        };
        try {
          apply(make_leaf(reference_context(), kInput, {1}, dtype));
        } catch (const std::runtime_error&) {
          continue;  // The op takes other operands.
        }
        ++built;
        compare_graph(text(name, " of ", dtype), [&](const ContextPtr& context) {
          Graph graph(context, {apply(astype(random_leaf(context, kInput, {67}) * 8.0, dtype))});
          if (dtype != DType::Float32) return graph;
          // In two parts, so that the largest results do not set the scale for the others.
          const Tensor results = apply(leaf_of(context, kInput, {std::ssize(special)}, special));
          return graph.extended({results, clip(results, real_like(results, -2), real_like(results, 2))});
        });
      }
    }
    INFO(std::string(name));
    CHECK(built > 0);
  }
}

TEST_CASE("fused maps over views") {
  for (const int64_t n : {1, 15, 33, 1031}) {
    compare("chain", {{3, n}, {n}, {3, 1}}, [](const Tensors& p) { return gelu(p[0] * p[1] + p[2]) + silu(p[0]); });
  }
  compare("views", {{19, 35}, {35, 38}},
          [](const Tensors& p) { return transposed(p[0]) * slice(p[1], 1, 37, 19, -2); });
  compare("assembly", {{5, 3, 7}, {5, 2, 7}},
          [](const Tensors& p) { return pad(concat({p[0], relu(p[1])}, 1), {0, 1, 2}, {1, 0, 3}, "reflect", {}); });
  compare("large", {{211, 173}}, [](const Tensors& p) { return relu(p[0]) * p[0]; });
}

TEST_CASE("casts") {
  constexpr DType kAll[] = {DType::Bool,    DType::UInt8,    DType::Int32,  DType::Int64,
                            DType::Float16, DType::BFloat16, DType::Float32};
  const auto build = [&](const ContextPtr& context) {
    Values values;
    for (int i = 0; i < 37; ++i) values.push_back(i * 6.7);
    Tensors casts;
    for (const DType from : kAll) {
      const Tensor source = leaf_of(context, kInput, {37}, values, from);
      for (const DType to : kAll) casts.push_back(astype(source, to));
    }
    return Graph(context, casts);
  };
  compare_graph("casts", build, 0);
}

TEST_CASE("reductions") {
  for (const Ints& axes : {Ints{0}, Ints{1}, Ints{2}, Ints{0, 2}, Ints{0, 1, 2}}) {
    const std::vector<Shape> shape{{5, 19, 37}};
    const std::string over = " over " + show(axes);
    compare("mean" + over, shape, [&](const Tensors& p) { return mean(p[0] * p[0], axes); });
    compare("range" + over, shape, [&](const Tensors& p) { return max(p[0], axes) - min(p[0], axes); });
    compare("argmax" + over, shape, [&](const Tensors& p) { return argmax(p[0], axes); });
    compare("count" + over, shape, [&](const Tensors& p) { return sum(less(p[0], 0.0), axes); });
  }
  compare("long sum", {{70'001}}, [](const Tensors& p) { return sum(p[0] + 1.0); });
  compare("product", {{3, 21}}, [](const Tensors& p) { return prod(p[0] + 2.0, Ints{1}); });
  compare("empty sum", {{3, 0}}, [](const Tensors& p) { return sum(p[0], Ints{1}); });
}

TEST_CASE("rows, norms and losses") {
  for (const int64_t n : {3, 10, 16, 77}) {
    compare("softmax", {{7, n}}, [](const Tensors& p) { return softmax(p[0] * 3.0); });
    compare("log softmax", {{n, 7}}, [](const Tensors& p) { return log_softmax(p[0] * 30.0, 0); });
    compare("layer norm", {{7, n}, {n}, {n}}, [&](const Tensors& p) { return layer_norm(p[0], {n}, p[1], p[2]); });
    compare("cumulative sum", {{7, n}}, [](const Tensors& p) { return cumulative_sum(p[0], 1); });
    compare("argsort", {{7, n}}, [](const Tensors& p) { return argsort(p[0], 1, true); });
    compare("cross entropy", {{7, n}},
            [&](const Tensors& p) { return cross_entropy(p[0] * 9.0, indices_below(p[0].context(), {7}, n), {}, 1); });
  }
  compare("batch norm", {{3, 11, 5, 3}, {11}, {11}},
          [](const Tensors& p) { return batch_norm(p[0], {}, {}, p[1], p[2], true); });
  compare("attention", {{2, 3, 9, 5}, {2, 3, 9, 5}, {2, 3, 9, 7}},
          [](const Tensors& p) { return scaled_dot_product_attention(p[0], p[1], p[2], {}, 0, true); });
}

TEST_CASE("indexing") {
  const auto below = [](const Tensors& p, const Shape& shape, int limit) {
    return indices_below(p[0].context(), shape, limit);
  };
  compare("embedding", {{11, 19}}, [&](const Tensors& p) { return embedding(below(p, {5, 7}, 11), p[0]); });
  compare("take", {{3, 11, 5}}, [&](const Tensors& p) { return take(p[0], below(p, {13}, 11), 1); });
  compare("along", {{5, 9}}, [&](const Tensors& p) { return take_along_axis(p[0], below(p, {5, 12}, 9), 1); });
  compare("resize", {{2, 3, 4, 5}}, [](const Tensors& p) { return interpolate(p[0], {7, 9}, {}, "bilinear"); });
}

TEST_CASE("NaN survives relu and pooling in every lane") {
  compare_graph("NaN", [](const ContextPtr& context) {
    Values values(37 * 4, 1);
    for (int channel = 0; channel < 37; ++channel) values[4 * channel + channel % 4] = NAN;
    const Tensor x = leaf_of(context, kInput, {1, 37, 2, 2}, values);
    return Graph(context, {relu(x), max_pool(2, x, {2}, {}), max(x, Ints{2, 3}), max(x, Ints{1})});
  });
}

TEST_CASE("training steps") {
  for (const int64_t batch : {3, 101}) {
    compare_graph(text("a network with a batch of ", batch), [&](const ContextPtr& context) {
      Optimizer sgd(Optimizer::Rule::SGD, {.learning_rate = 0.05, .weight_decay = 0.01, .momentum = 0.9});
      return convolutional_step(context, batch, sgd);
    });
  }
  // Independent across the batch, and too large for one core's cache.
  compare_graph("a sliced network", [](const ContextPtr& context) {
    const Tensor images = random_leaf(context, kInput, {203, 1, 12, 12});
    const Tensor filter = random_leaf(context, kParam, {9, 1, 1, 2}), dense = random_leaf(context, kParam, {3, 108});
    const Tensor features = flatten(max_pool(2, relu(conv(2, images, filter)), {3}, {.stride = {3}}), 1, 3);
    const Tensor loss = cross_entropy(linear(features * 0.1, dense), indices_below(context, {203}, 3));
    Optimizer adamw(Optimizer::Rule::AdamW, {.learning_rate = 0.01, .weight_decay = 0.1, .epsilon = 1e-3});
    return optimize(backward({context, {loss}}, loss), adamw);
  });
}

TEST_CASE("the same seed, threads and instruction set give the same bits") {
  for (const std::string& isa : float_isas()) {
    const auto trained = [&] {
      Optimizer adamw(Optimizer::Rule::AdamW, {});
      return outcome_of(convolutional_step(cpu_context(4, isa), 301, adamw));
    };
    CHECK(trained() == trained());
  }
}

}  // namespace
}  // namespace gradloom::testing
