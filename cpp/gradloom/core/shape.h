// Shapes, and layouts: where each element of a shape lies in a buffer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradloom/core/short_vector.h"

namespace gradloom {

using Shape = Ints;

inline constexpr int64_t kMaxRank = 16;
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

std::string show(const Ints& values);
int64_t element_count(const Shape& shape);
// Refuses negative sizes and shapes past the limits above.
void check_shape(std::string_view op, const Shape& shape);
std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b);
// 0, 1, ..., count - 1.
Ints first_axes(int64_t count);
Ints permuted(const Ints& values, const Ints& axes);
Ints inverse_permutation(const Ints& axes);

struct Layout {
  Shape shape;
  Ints strides;  // In elements. Zero repeats an element; negative runs backwards.
  int64_t offset = 0;

  static Layout row_major(const Shape& shape);
  // Gapless, with `order` listing the axes from outermost to innermost.
  static Layout dense(const Shape& shape, const Ints& order);

  int64_t rank() const { return std::ssize(shape); }
  int64_t count() const { return element_count(shape); }
  // The axes from outermost to innermost in memory. Axes of one element and repeated ones keep their place.
  Ints order() const;
  bool is_dense_in(const Ints& order) const;
  bool is_dense() const { return is_dense_in(order()); }
  bool is_row_major() const { return is_dense_in(first_axes(rank())); }
  bool repeats_elements() const;
  // The offsets that it visits lie from the first up to the second. An empty layout has two equal bounds.
  std::pair<int64_t, int64_t> bounds() const;
  // Whether both visit the same elements at the same indices.
  bool same_elements(const Layout& other) const;

  Layout permute(const Ints& axes) const;
  Layout broadcast(const Shape& to) const;
  Layout slice(int64_t axis, int64_t start, int64_t count, int64_t step = 1) const;
  // Empty where the new shape needs a copy.
  std::optional<Layout> reshape(const Shape& to) const;
};

// Steps `index` through `shape` in row-major order; false after the last index.
bool advance(Ints& index, const Shape& shape);
int64_t offset_of(const Layout& layout, const Ints& index);

}  // namespace gradloom
