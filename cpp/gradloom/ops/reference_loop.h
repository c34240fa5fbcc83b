// What an op's reference loop works with. The loops are the oracle for every backend: plain, slow, and in double
// precision.
#pragma once

#include <algorithm>
#include <cmath>

#include "gradloom/core/op.h"

namespace gradloom {

// An operand, addressed by logical index whatever its strides.
struct HostOperand {
  std::byte* buffer;
  DType dtype;
  Layout layout;

  int64_t size(int64_t axis) const { return layout.shape[axis < 0 ? axis + layout.rank() : axis]; }
  Scalar get(const Ints& index) const { return load_scalar(buffer, offset_of(layout, index), dtype); }
  void set(const Ints& index, Scalar value) const { store_scalar(buffer, offset_of(layout, index), dtype, value); }
  int64_t at(int64_t n, int64_t c, int64_t h, int64_t w) const {
    return layout.offset + n * layout.strides[0] + c * layout.strides[1] + h * layout.strides[2] +
           w * layout.strides[3];
  }
  double real(int64_t offset) const { return reinterpret_cast<const float*>(buffer)[offset]; }
};

struct ReferenceCall {
  const Attrs& attrs;
  std::vector<HostOperand> in, out;
};

template <class Body>
void for_each_index(const Shape& shape, Body body) {
  if (element_count(shape) == 0) return;
  Ints index(shape.size());
  do body(index);
  while (advance(index, shape));
}

// Running totals for a dense output, rounded once when they are stored.
struct Totals {
  explicit Totals(const HostOperand& output, Scalar start = {}) : array(output) {
    int64_t count = 1;
    for (int64_t axis = 0; axis < array.layout.rank(); ++axis)
      count *= array.layout.strides[axis] ? array.size(axis) : 1;
    values.assign(count, start);
  }
  Scalar& operator[](int64_t offset) { return values[offset - array.layout.offset]; }
  void store() const {
    for (size_t i = 0; i < values.size(); ++i)
      store_scalar(array.buffer, array.layout.offset + i, array.dtype, values[i]);
  }

  const HostOperand& array;
  std::vector<Scalar> values;
};

inline Scalar plus(DType dtype, Scalar a, Scalar b) {
  return is_float(dtype) ? Scalar::of_real(a.real + b.real) : Scalar::of_integer(a.integer + b.integer);
}

using Row = std::vector<Scalar>;

inline Row row_at(const HostOperand& array, Ints index) {
  Row row(array.size(-1));
  for (index.back() = 0; index.back() < std::ssize(row); ++index.back()) row[index.back()] = array.get(index);
  return row;
}

inline void log_softmax_row(Row& row, const ReferenceCall&) {
  double peak = -INFINITY, total = 0;
  for (const Scalar& x : row) peak = std::max(peak, x.real);
  for (const Scalar& x : row) total += std::exp(x.real - peak);
  for (Scalar& x : row) x.real = x.real - peak - std::log(total);
}

}  // namespace gradloom
