#include "gradloom/backends/reference/kernels.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "gradloom/core/random.h"
#include "gradloom/ops/convolution.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/losses.h"
#include "gradloom/ops/markers.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/pooling.h"
#include "gradloom/ops/rows.h"
#include "gradloom/ops/sources.h"

namespace gradloom::reference {
namespace {

// An operand, addressed by logical index whatever its strides.
struct Array {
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

struct Call {
  const Attrs& attrs;
  std::vector<Array> in, out;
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
  explicit Totals(const Array& output, Scalar start = {}) : array(output) {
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

  const Array& array;
  std::vector<Scalar> values;
};

Scalar combined(const OpDef& op, DType dtype, Scalar a, Scalar b) {
  return is_float(dtype) ? Scalar::of_real(op.formula.real(a.real, b.real, 0))
                         : Scalar::of_integer(op.formula.integer(a.integer, b.integer, 0));
}

void map(const MapStep& step, const Call& call) {
  std::vector<std::optional<Totals>> totals(step.results.size());
  for (size_t i = 0; i < totals.size(); ++i) {
    if (step.results[i].combine) totals[i].emplace(call.out[i], step.results[i].neutral);
  }
  std::vector<Scalar> values(step.code.size());
  for_each_index(step.shape(), [&](const Ints& index) {
    for (size_t i = 0; i < values.size(); ++i) {
      const auto& [kind, dtype, args, op, constant] = step.code[i];
      if (kind != Instruction::Kind::Apply) {
        values[i] = kind == Instruction::Kind::Load ? call.in[args[0]].get(index) : constant;
        continue;
      }
      std::array<Scalar, 3> operands;
      for (size_t arg = 0; arg < args.size(); ++arg) operands[arg] = values[args[arg]];
      values[i] = evaluate(*op, step.code[args.back()].dtype, dtype, operands);
    }
    for (size_t i = 0; i < totals.size(); ++i) {
      const Result& result = step.results[i];
      if (!result.combine) {
        call.out[i].set(index, values[result.value]);
        continue;
      }
      Scalar& total = (*totals[i])[offset_of(call.out[i].layout, index)];
      total = combined(*result.combine, call.out[i].dtype, total, values[result.value]);
    }
  });
  for (const auto& total : totals) {
    if (total) total->store();
  }
}

void matrix_product(const Call& call) {
  const Array &a = call.in[0], &b = call.in[1];
  const int64_t row_axis = a.layout.rank() - 2, column_axis = row_axis + 1;
  for_each_index(call.out[0].layout.shape, [&](const Ints& index) {
    const int64_t row = offset_of(a.layout, index) - index[column_axis] * a.layout.strides[column_axis];
    const int64_t column = offset_of(b.layout, index) - index[row_axis] * b.layout.strides[row_axis];
    double total = 0;
    for (int64_t k = 0; k < a.size(-1); ++k)
      total += a.real(row + k * a.layout.strides[column_axis]) * b.real(column + k * b.layout.strides[row_axis]);
    call.out[0].set(index, {total});
  });
}

// Calls `tap(row, column, kernel row, kernel column)` for each tap of one window that lies inside `images`.
template <class Tap>
void for_each_tap(const Window& window, const Array& images, const Ints& position, Tap tap) {
  for (int64_t i = 0; i < window.kernel[0]; ++i) {
    for (int64_t j = 0; j < window.kernel[1]; ++j) {
      const int64_t h = window.source(0, position[2], i), w = window.source(1, position[3], j);
      if (h >= 0 && h < images.size(2) && w >= 0 && w < images.size(3)) tap(h, w, i, j);
    }
  }
}

// Calls `term` with the offsets of every image element, weight and result that a convolution relates.
template <class Term>
void convolve(const Call& call, const Array& images, const Array& filter, const Array& results, Term term) {
  const Window window = Window::of(call.attrs);
  const int64_t per_group = filter.size(0) / call.attrs.one("groups");
  Totals totals(call.out[0]);
  for_each_index(results.layout.shape, [&](const Ints& at) {
    const int64_t result = offset_of(results.layout, at), first_channel = at[1] / per_group * filter.size(1);
    for_each_tap(window, images, at, [&](int64_t h, int64_t w, int64_t i, int64_t j) {
      for (int64_t c = 0; c < filter.size(1); ++c)
        term(totals, images.at(at[0], first_channel + c, h, w), filter.at(at[1], c, i, j), result);
    });
  });
  totals.store();
}

void conv_forward(const Call& call) {
  convolve(call, call.in[0], call.in[1], call.out[0], [&](Totals& totals, int64_t x, int64_t w, int64_t y) {
    totals[y].real += call.in[0].real(x) * call.in[1].real(w);
  });
}

void conv_input_grad(const Call& call) {
  convolve(call, call.out[0], call.in[1], call.in[0], [&](Totals& totals, int64_t x, int64_t w, int64_t y) {
    totals[x].real += call.in[0].real(y) * call.in[1].real(w);
  });
}

void conv_filter_grad(const Call& call) {
  convolve(call, call.in[0], call.out[0], call.in[1], [&](Totals& totals, int64_t x, int64_t w, int64_t y) {
    totals[w].real += call.in[0].real(x) * call.in[1].real(y);
  });
}

// Empty if the window holds only padding.
Ints winner(const Window& window, const Array& images, const Ints& position) {
  Ints best;
  for_each_tap(window, images, position, [&](int64_t h, int64_t w, int64_t, int64_t) {
    const double value = images.real(images.at(position[0], position[1], h, w));
    if (best.empty() || value > images.get(best).real || std::isnan(value)) best = {position[0], position[1], h, w};
  });
  return best;
}

void max_pool_pick(const Call& call) {
  const Window window = Window::of(call.attrs);
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    const Ints best = winner(window, call.in.back(), at);
    call.out[0].set(at, best.empty() ? Scalar{call.in.size() == 1 ? -INFINITY : 0} : call.in[0].get(best));
  });
}

void max_pool_grad(const Call& call) {
  const Window window = Window::of(call.attrs);
  Totals totals(call.out[0]);
  for_each_index(call.in[0].layout.shape, [&](const Ints& at) {
    if (const Ints best = winner(window, call.in[1], at); !best.empty())
      totals[offset_of(call.out[0].layout, best)].real += call.in[0].get(at).real;
  });
  totals.store();
}

template <bool kTransposed>
void sum_pool(const Call& call) {
  const Window window = Window::of(call.attrs);
  const Array &images = kTransposed ? call.out[0] : call.in[0], &pooled = kTransposed ? call.in[0] : call.out[0];
  Totals totals(call.out[0]);
  for_each_index(pooled.layout.shape, [&](const Ints& at) {
    for_each_tap(window, images, at, [&](int64_t h, int64_t w, int64_t, int64_t) {
      const int64_t x = images.at(at[0], at[1], h, w), y = offset_of(pooled.layout, at);
      totals[kTransposed ? x : y].real += call.in[0].real(kTransposed ? y : x) * call.attrs.scalar.real;
    });
  });
  totals.store();
}

using Row = std::vector<Scalar>;

Row row_at(const Array& array, Ints index) {
  Row row(array.size(-1));
  for (index.back() = 0; index.back() < std::ssize(row); ++index.back()) row[index.back()] = array.get(index);
  return row;
}

// `transform` turns an input row into the output row, and may leave more elements after those.
template <void (*transform)(Row&, const Call&)>
void each_row(const Call& call) {
  Shape starts = call.out[0].layout.shape;
  starts.back() = 1;
  for_each_index(starts, [&](Ints index) {
    Row row = row_at(call.in[0], index);
    transform(row, call);
    for (; index.back() < call.out[0].size(-1); ++index.back()) call.out[0].set(index, row[index.back()]);
  });
}

void log_softmax_row(Row& row, const Call&) {
  double peak = -INFINITY, total = 0;
  for (const Scalar& x : row) peak = std::max(peak, x.real);
  for (const Scalar& x : row) total += std::exp(x.real - peak);
  for (Scalar& x : row) x.real = x.real - peak - std::log(total);
}

void softmax_row(Row& row, const Call& call) {
  log_softmax_row(row, call);
  for (Scalar& x : row) x.real = std::exp(x.real);
}

void standardize_row(Row& row, const Call& call) {
  double mean = 0, variance = 0;
  for (const Scalar& x : row) mean += x.real;
  mean /= static_cast<double>(row.size());
  for (const Scalar& x : row) variance += (x.real - mean) * (x.real - mean) / static_cast<double>(row.size());
  for (Scalar& x : row) x.real = (x.real - mean) / std::sqrt(variance + call.attrs.scalar.real);
}

void cumulative_sum_row(Row& row, const Call& call) {
  for (size_t i = 1; i < row.size(); ++i)
    row[i] = combined(elementwise_op("add"), call.in[0].dtype, row[i - 1], row[i]);
}

template <bool kNanFirst>
void sorted_indices_row(Row& row, const Call& call) {
  const bool largest = call.attrs.one("largest"), real = is_float(call.in[0].dtype);
  Ints order = first_axes(row.size());
  std::ranges::stable_sort(order, [&](int64_t i, int64_t j) {
    const Scalar &a = row[i], &b = row[j];
    if (std::isnan(a.real) || std::isnan(b.real))
      return std::isnan(a.real) != std::isnan(b.real) && std::isnan(a.real) == (kNanFirst || largest);
    return real ? (largest ? a.real > b.real : a.real < b.real)
                : (largest ? a.integer > b.integer : a.integer < b.integer);
  });
  std::ranges::transform(order, row.begin(), Scalar::of_integer);
}

void label_loss(const Call& call) {
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    const int64_t label = call.in[1].get(at).integer;
    if (label == call.attrs.one("ignore")) return call.out[0].set(at, {});
    if (label < 0 || label >= call.in[0].size(1)) fail_label(label, call.in[0].size(1));
    Row row = row_at(call.in[0], {at[0], 0});
    log_softmax_row(row, call);
    call.out[0].set(at, {-row[label].real});
  });
}

Ints indexed(std::string_view op, const Call& call, const Ints& at, int64_t size) {
  const int64_t given = call.in[1].get(at).integer, index = given < 0 && call.attrs.one("wraps") ? given + size : given;
  if (index < 0 || index >= size) fail_index(op, given, size);
  return {at[0], index, at[2]};
}

void gather(const Call& call) {
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) {
    call.out[0].set(at, call.in[0].get(indexed("gather", call, at, call.in[0].size(1))));
  });
}

void scatter(const Call& call) {
  Totals totals(call.out[0]);
  const OpDef& add = elementwise_op("add");
  for_each_index(call.in[0].layout.shape, [&](const Ints& at) {
    Scalar& total = totals[offset_of(call.out[0].layout, indexed("scatter_add", call, at, call.out[0].size(1)))];
    total = combined(add, call.out[0].dtype, total, call.in[0].get(at));
  });
  totals.store();
}

void count_up(const Call& call) {
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) { call.out[0].set(at, Scalar::of_integer(at[0])); });
}

void draw(const Call& call) {
  const uint64_t key = random_key(call.in[0].get({0}).integer, call.in[0].get({1}).integer, call.attrs.one("stream"));
  uint64_t index = 0;
  for_each_index(call.out[0].layout.shape, [&](const Ints& at) { call.out[0].set(at, {random_unit(key, index++)}); });
}

void call_host(const Call& call) {
  const auto start = [](const Array& array) { return array.buffer + byte_size(array.dtype, array.layout.offset); };
  std::vector<const void*> inputs;
  for (const Array& input : call.in) inputs.push_back(start(input));
  host_function(call.attrs)(inputs, start(call.out[0]));
}

}  // namespace

void run_step(const Plan& plan, const Step& whole) {
  static const std::unordered_map<const OpDef*, void (*)(const Call&)> kernels{
      {&kMatmul, matrix_product},
      {&kConv, conv_forward},
      {&kConvInputGrad, conv_input_grad},
      {&kConvFilterGrad, conv_filter_grad},
      {&kMaxPool, max_pool_pick},
      {&kMaxPoolPick, max_pool_pick},
      {&kMaxPoolGrad, max_pool_grad},
      {&kSumPool, sum_pool<false>},
      {&kSumPoolGrad, sum_pool<true>},
      {&kSoftmax, each_row<softmax_row>},
      {&kLogSoftmax, each_row<log_softmax_row>},
      {&kStandardize, each_row<standardize_row>},
      {&kCumulativeSum, each_row<cumulative_sum_row>},
      {&kArgExtreme, each_row<sorted_indices_row<true>>},
      {&kArgSort, each_row<sorted_indices_row<false>>},
      {&kLabelLoss, label_loss},
      {&kGather, gather},
      {&kScatterAdd, scatter},
      {&kIota, count_up},
      {&kRandom, draw},
      {&kHostCall, call_host}};
  const Computation& step = *whole.computation();
  const auto* kernel = whole.as<KernelStep>();
  const Attrs none;
  Call call{kernel ? kernel->attrs : none, {}, {}};
  for (const Operand& input : step.inputs) call.in.push_back({plan.addresses[input.buffer], input.dtype, input.layout});
  for (const Operand& output : step.outputs)
    call.out.push_back({plan.addresses[output.buffer], output.dtype, output.layout});
  if (kernel)
    kernels.at(kernel->op)(call);
  else
    map(*whole.as<MapStep>(), call);
}

}  // namespace gradloom::reference
