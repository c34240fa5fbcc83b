#include "gradloom/core/shape.h"

#include <algorithm>
#include <numeric>

#include "gradloom/core/errors.h"

namespace gradloom {

std::string show(const Ints& values) {
  std::string result = "(";
  for (size_t i = 0; i < values.size(); ++i) result.append(i ? ", " : "").append(std::to_string(values[i]));
  return result.append(values.size() == 1 ? ",)" : ")");
}

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

void check_shape(std::string_view op, const Shape& shape) {
  if (std::ssize(shape) > kMaxRank) fail(op, ": ", shape.size(), " dimensions are more than the limit of ", kMaxRank);
  int64_t count = 1;
  for (int64_t size : shape) {
    if (size < 0) fail(op, ": shape ", show(shape), " has a negative size");
    if (size > kMaxElements / count) fail(op, ": shape ", show(shape), " is past the limit of 2**48 elements");
    count *= std::max<int64_t>(size, 1);
  }
}

std::optional<Shape> broadcast_shapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Shape result = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = result[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (size != b[i] && b[i] != 1) return std::nullopt;
  }
  return result;
}

Ints first_axes(int64_t count) {
  Ints axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Ints permuted(const Ints& values, const Ints& axes) {
  Ints result;
  result.reserve(axes.size());
  for (int64_t axis : axes) result.push_back(values[axis]);
  return result;
}

Ints inverse_permutation(const Ints& axes) {
  Ints inverse(axes.size());
  for (size_t i = 0; i < axes.size(); ++i) inverse[axes[i]] = i;
  return inverse;
}

Layout Layout::row_major(const Shape& shape) { return dense(shape, first_axes(shape.size())); }

Layout Layout::dense(const Shape& shape, const Ints& order) {
  Layout layout{shape, Ints(shape.size())};
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    layout.strides[*axis] = stride;
    stride *= std::max<int64_t>(shape[*axis], 1);
  }
  return layout;
}

Ints Layout::order() const {
  Ints places, result = first_axes(rank());
  for (int64_t axis : result) {
    if (shape[axis] > 1 && strides[axis] != 0) places.push_back(axis);
  }
  Ints sorted = places;
  std::ranges::sort(sorted, {}, [&](int64_t axis) { return std::pair(-std::abs(strides[axis]), axis); });
  for (size_t i = 0; i < places.size(); ++i) result[places[i]] = sorted[i];
  return result;
}

bool Layout::is_dense_in(const Ints& order) const {
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (shape[*axis] > 1 && strides[*axis] != stride) return count() == 0;
    stride *= shape[*axis];
  }
  return true;
}

bool Layout::repeats_elements() const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] == 0) return true;
  }
  return false;
}

std::pair<int64_t, int64_t> Layout::bounds() const {
  int64_t low = offset, high = offset;
  if (count() == 0) return {low, high};
  for (int64_t axis = 0; axis < rank(); ++axis) (strides[axis] < 0 ? low : high) += (shape[axis] - 1) * strides[axis];
  return {low, high + 1};
}

bool Layout::same_elements(const Layout& other) const {
  if (offset != other.offset || shape != other.shape) return false;
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

Layout Layout::permute(const Ints& axes) const { return {permuted(shape, axes), permuted(strides, axes), offset}; }

Layout Layout::broadcast(const Shape& to) const {
  Layout result{to, Ints(to.size()), offset};
  const size_t added = to.size() - shape.size();
  for (size_t i = 0; i < shape.size(); ++i) result.strides[added + i] = shape[i] == to[added + i] ? strides[i] : 0;
  return result;
}

Layout Layout::slice(int64_t axis, int64_t start, int64_t count, int64_t step) const {
  Layout result = *this;
  if (count > 0) result.offset += start * strides[axis];
  if (count > 1) result.strides[axis] *= step;
  result.shape[axis] = count;
  return result;
}

std::optional<Layout> Layout::reshape(const Shape& to) const {
  Layout result = row_major(to);
  result.offset = offset;
  if (count() == 0) return result;
  // From the innermost axis out, new axes are cut from runs of old axes that follow each other in memory.
  int64_t axis = rank(), run = 1, stride = 1;
  for (int64_t target = std::ssize(to) - 1; target >= 0; --target) {
    while (run % to[target] != 0) {
      if (shape[--axis] == 1) continue;
      if (run == 1) stride = strides[axis];
      if (strides[axis] != stride * run) return std::nullopt;
      run *= shape[axis];
    }
    result.strides[target] = stride;
    stride *= to[target];
    run /= to[target];
  }
  return result;
}

bool advance(Ints& index, const Shape& shape) {
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (++index[axis] < shape[axis]) return true;
    index[axis] = 0;
  }
  return false;
}

int64_t offset_of(const Layout& layout, const Ints& index) {
  return std::inner_product(index.begin(), index.end(), layout.strides.begin(), layout.offset);
}

}  // namespace gradloom
