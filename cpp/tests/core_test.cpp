// Shapes, layouts, dtypes, storage and lifetimes.
#include <cmath>
#include <numeric>

#include "helpers.h"

namespace gradloom::testing {
namespace {

// The element that a layout shows at each index, in row-major order.
Ints offsets_of(const Layout& layout) {
  Ints offsets, index(layout.rank());
  do offsets.push_back(offset_of(layout, index));
  while (advance(index, layout.shape));
  return offsets;
}

TEST_CASE("a short vector acts like std::vector on both sides of its room in place") {
  Ints ours;
  std::vector<int64_t> theirs;
  for (int64_t step = 0; step < 200; ++step) {
    const int64_t size = std::ssize(theirs), place = step * 7 % (size + 1);
    if (step % 20 < 9) {
      ours.insert(ours.begin() + place, step);
      theirs.insert(theirs.begin() + place, step);
    } else if (step % 20 == 9) {
      ours.insert(ours.begin() + place, ours);
      const std::vector<int64_t> twin = theirs;
      theirs.insert(theirs.begin() + place, twin.begin(), twin.end());
    } else if (step % 20 == 10) {
      ours.resize(step % 11, -1);
      theirs.resize(step % 11, -1);
    } else if (place < size) {
      ours.erase(ours.begin() + place);
      theirs.erase(theirs.begin() + place);
    }
    Ints copy = ours;
    ours = std::move(copy);
    CHECK(std::vector<int64_t>(ours.begin(), ours.end()) == theirs);
  }
  CHECK(Ints{1, 2} < Ints{1, 2, 0, 0, 0});
}

TEST_CASE("shapes broadcast as in NumPy") {
  CHECK(broadcast_shapes({8, 1, 6, 1}, {7, 1, 5}) == Shape{8, 7, 6, 5});
  CHECK(broadcast_shapes({}, {3}) == Shape{3});
  CHECK(broadcast_shapes({0, 1}, {1, 4}) == Shape{0, 4});
  CHECK_FALSE(broadcast_shapes({2, 1}, {8, 4, 3}));
  CHECK_FALSE(broadcast_shapes({0}, {2}));
}

TEST_CASE("impossible shapes are refused") {
  CHECK_THROWS_AS(check_shape("test", {2, -1}), ValueError);
  CHECK_THROWS_AS(check_shape("test", Shape(kMaxRank + 1, 1)), ValueError);
  CHECK_THROWS_AS(check_shape("test", {int64_t{1} << 32, int64_t{1} << 32}), ValueError);
  CHECK_NOTHROW(check_shape("test", {int64_t{1} << 32, 2}));
  CHECK_THROWS_AS(make_leaf(cpu_context(), kInput, {int64_t{1} << 47}), MemoryError);
}

TEST_CASE("views of a layout visit the right elements") {
  const Layout matrix = Layout::row_major({2, 3});
  CHECK(offsets_of(matrix.permute({1, 0})) == Ints{0, 3, 1, 4, 2, 5});
  CHECK(offsets_of(matrix.slice(1, 2, 2, -2)) == Ints{2, 0, 5, 3});
  CHECK(offsets_of(matrix.slice(1, 1, 1).broadcast({2, 2})) == Ints{1, 1, 4, 4});
  CHECK(Layout::dense({2, 3, 4, 5}, {0, 2, 3, 1}).strides == Ints{60, 1, 15, 3});
  CHECK(matrix.permute({1, 0}).is_dense());
  CHECK_FALSE(matrix.permute({1, 0}).is_row_major());
  CHECK_FALSE(matrix.slice(1, 0, 2).is_dense());
  CHECK(matrix.broadcast({4, 2, 3}).repeats_elements());
}

TEST_CASE("a reshape keeps the order of the elements or asks for a copy") {
  const Layout whole = Layout::row_major({2, 3, 4});
  const std::vector<Shape> shapes{{24}, {6, 4}, {2, 12}, {4, 6}, {2, 1, 3, 2, 2}, {3, 2, 4}, {4, 3, 2}};
  for (const Shape& shape : shapes) CHECK(whole.reshape(shape).has_value());
  Ints axes{0, 1, 2};
  do {
    for (const Layout& source : {whole.permute(axes), whole.slice(1, 2, 3, -1).permute(axes)}) {
      for (const Shape& shape : shapes) {
        if (const auto view = source.reshape(shape)) CHECK(offsets_of(*view) == offsets_of(source));
      }
    }
  } while (std::next_permutation(axes.begin(), axes.end()));
  CHECK(whole.permute({1, 2, 0}).reshape({12, 2}).has_value());
  CHECK_FALSE(whole.permute({1, 0, 2}).reshape({24}));
}

TEST_CASE("16-bit floats round to nearest even and keep every value") {
  CHECK(to_float16(1) == 0x3c00);
  CHECK(to_float16(-65504) == 0xfbff);
  CHECK(to_float16(65520) == 0x7c00);
  CHECK(to_float16(0x1p-24f) == 1);
  CHECK(to_float16(0x1p-25f) == 0);
  CHECK(from_float16(to_float16(2049)) == 2048);
  CHECK(from_float16(to_float16(2051)) == 2052);
  CHECK(to_bfloat16(1) == 0x3f80);
  CHECK(from_bfloat16(to_bfloat16(257)) == 256);
  CHECK(from_bfloat16(to_bfloat16(259)) == 260);
  int changed = 0;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const float half = from_float16(bits), brain = from_bfloat16(bits);
    changed += std::isnan(half) ? !std::isnan(from_float16(to_float16(half))) : to_float16(half) != bits;
    changed += std::isnan(brain) ? !std::isnan(from_bfloat16(to_bfloat16(brain))) : to_bfloat16(brain) != bits;
  }
  CHECK(changed == 0);
}

TEST_CASE("dtypes promote as in PyTorch") {
  CHECK(promote(DType::Bool, DType::UInt8) == DType::UInt8);
  CHECK(promote(DType::Int64, DType::Float16) == DType::Float16);
  CHECK(promote(DType::Float16, DType::BFloat16) == DType::Float32);
  CHECK(dtype_named("bfloat16") == DType::BFloat16);
  CHECK_THROWS_AS(dtype_named("complex64"), TypeError);
}

TEST_CASE("conversions to integers are defined for every value") {
  CHECK(to_integer(-2.9) == -2);
  CHECK(to_integer(NAN) == 0);
  CHECK(to_integer(1e30) == INT64_MAX);
  CHECK(to_integer(-INFINITY) == INT64_MIN);
  CHECK(Scalar::of_integer(257).as(DType::UInt8).integer == 1);
}

TEST_CASE("storage is read and written in row-major order however it lies") {
  const Tensor leaf = leaf_of(cpu_context(), kParam, {2, 3}, {1, 2, 3, 4, 5, 6});
  leaf.storage().prefer_order({1, 0});
  REQUIRE(leaf.storage().layout().strides == Ints{1, 2});
  float part[2] = {30, 40};
  leaf.storage().write(part, 2, 2);
  CHECK(values_of(leaf) == Values{1, 2, 30, 40, 5, 6});
  leaf.storage().read(part, 4, 2);
  CHECK(part[0] == 5);
  CHECK_THROWS_AS(leaf.storage().read(part, 5, 2), IndexError);
  CHECK_THROWS_AS(leaf.storage().write(part, -1, 2), IndexError);

  const Tensor elsewhere = make_leaf(reference_context(), kState, {2, 3});
  copy_leaf(leaf, elsewhere);
  CHECK(values_of(elsewhere) == Values{1, 2, 30, 40, 5, 6});
}

TEST_CASE("a tensor keeps alive what it needs and nothing more") {
  ContextPtr context = cpu_context();
  const std::weak_ptr<Context> watched = context;
  Tensor doubled = leaf_of(context, kConstant, {1}, {21}).set_name("kept") * 2.0;
  make_leaf(context, kInput, {1}).set_name("dropped");
  CHECK(context->find("kept"));
  CHECK_FALSE(context->find("dropped"));
  context.reset();
  CHECK(values_of(doubled) == Values{42});
  doubled = {};
  CHECK(watched.expired());
}

TEST_CASE("a long chain is walked and dropped without recursion") {
  Tensor x = make_leaf(reference_context(), kInput, {1});
  for (int i = 0; i < 100'000; ++i) x = -x;
  CHECK(topological_order({x}).size() == 100'001);
}

TEST_CASE("misuse throws") {
  const ContextPtr context = cpu_context();
  const Tensor x = random_leaf(context, kInput, {2, 3});
  CHECK_THROWS_AS(matmul(x, x), ValueError);
  CHECK_THROWS_AS(x + make_leaf(cpu_context(), kInput, {2, 3}), ValueError);
  CHECK_THROWS_AS(take(x, x, 0), TypeError);
  CHECK_THROWS_AS(values_of(take(x, leaf_of(context, kInput, {1}, {2}, DType::Int64), 0)), IndexError);
  const auto runner = Runner::create({context, {x + x}});
  runner->compute();
  context->close();
  CHECK_THROWS_AS(runner->compute(), ValueError);
  CHECK_THROWS_AS(values_of(x), ValueError);
}

}  // namespace
}  // namespace gradloom::testing
