#include "gradloom/backends/cpu/gemm/problem.h"

#include <numeric>

#include "gradloom/ops/convolution.h"
#include "gradloom/ops/matmul.h"

namespace gradloom::cpu {
namespace {

using Loop = Offsets::Loop;

void describe_matmul(GemmProblem& problem, const KernelStep& step) {
  const Layout &a = step.inputs[0].layout, &b = step.inputs[1].layout, c = Layout::row_major(step.shape());
  const int64_t row = a.rank() - 2, column = row + 1;
  const auto along = [](const Layout& layout, int64_t first, int64_t end) {
    std::vector<Loop> loops;
    for (int64_t axis = first; axis < end; ++axis) loops.push_back({layout.shape[axis], layout.strides[axis]});
    return Offsets(loops);
  };
  problem.parts = {{along(a, row, column), along(a, column, column + 1), along(b, row, column), along(c, row, column)}};
  problem.n = b.shape[column];
  problem.b_column_stride = problem.n > 1 ? b.strides[column] : 1;
  problem.kind = row > 0 ? GemmProblem::Kind::BatchedMatmul : GemmProblem::Kind::Matmul;
  problem.a_items = along(a, 0, row);
  problem.b_items = along(b, 0, row);
  problem.c_items = along(c, 0, row);
}

// The rows are `lines` equal groups and K is `steps` equal groups; `meets(line, step)` is false where two such
// groups meet in the padding. Empty if skipping those would save too little.
template <class Meets>
std::vector<Band> bands_of(int64_t lines, int64_t line_rows, int64_t steps, int64_t step_k, const Meets& meets) {
  constexpr int64_t kMostGroups = 1024;      // Beyond that the images are large, and their edges a small part.
  constexpr int64_t kLeastSavingOneIn = 40;  // Less would not pay for the bands' extra calls and their order of pixels.
  if (lines > kMostGroups / steps) return {};
  std::vector<Band> bands;
  int64_t skipped = 0;
  for (int64_t line = 0; line < lines; ++line) {
    Range met{0, steps};
    while (met.size() > 0 && !meets(line, met.first)) ++met.first;
    while (met.size() > 0 && !meets(line, met.end - 1)) --met.end;
    skipped += steps - met.size();
    const Range k{met.first * step_k, met.end * step_k};
    if (bands.empty() || bands.back().k != k) bands.push_back({{line * line_rows, line * line_rows}, k});
    bands.back().m.end += line_rows;
  }
  return skipped * kLeastSavingOneIn >= lines * steps ? bands : std::vector<Band>();
}

// Pixels by image, row and column; or, so that each band is contiguous, by row first.
Offsets pixels(Loop images, Loop rows, Loop columns, bool by_row, int64_t base = 0) {
  return {by_row ? std::vector{rows, images, columns} : std::vector{images, rows, columns}, base};
}

// The sizes of a forward convolution, whichever of its three products is wanted.
struct Convolution {
  Convolution(const KernelStep& step, const Shape& images, const Shape& results)
      : window(Window::of(step.attrs)),
        groups(step.attrs.one("groups")),
        batch(images[0]),
        inputs(images[1]),
        outputs(results[1]),
        size{images[2], images[3]},
        result_size{results[2], results[3]},
        is_depthwise(groups > 1 && groups == inputs && groups == outputs) {}

  int64_t group_inputs() const { return inputs / groups; }
  int64_t group_outputs() const { return outputs / groups; }

  PaddedImages padded_input() const {
    const auto padded = [&](int axis) {
      return std::max(window.before[axis] + size[axis],
                      (result_size[axis] - 1) * window.stride[axis] + window.span(axis));
    };
    return {batch, size[0], size[1], inputs, window.before[0], window.before[1], padded(0), padded(1)};
  }

  // With few channels, the work that a band saves is less than the cost of its extra calls.
  static constexpr int64_t kLeastChannelsForBands = 48;
  bool may_have_bands() const { return std::min(group_inputs(), group_outputs()) >= kLeastChannelsForBands; }
  bool is_inside(int64_t result_row, int64_t tap_row) const {
    const int64_t row = window.source(0, result_row, tap_row);
    return row >= 0 && row < size[0];
  }

  Offsets window_corners(const PaddedImages& x, bool by_row) const {
    return pixels({batch, x.image_size()}, {result_size[0], window.stride[0] * x.row_size()},
                  {result_size[1], window.stride[1] * inputs}, by_row);
  }

  Offsets within_window(const PaddedImages& x) const {
    return {{{window.kernel[0], window.dilation[0] * x.row_size()},
             {window.kernel[1], window.dilation[1] * inputs},
             {group_inputs(), 1}}};
  }

  Offsets result_rows(bool by_row) const {
    const int64_t row = result_size[1] * outputs;
    return pixels({batch, result_size[0] * row}, {result_size[0], row}, {result_size[1], outputs}, by_row);
  }
  Offsets filter_rows() const { return {{{window.kernel[0] * window.kernel[1] * group_inputs(), outputs}}}; }

  void set_groups(GemmProblem& problem, int64_t a_channels, int64_t c_channels) const {
    problem.is_channelwise = is_depthwise;
    problem.is_grouped = groups > 1 && !is_depthwise;
    problem.n = is_depthwise ? groups : c_channels;
    if (!problem.is_grouped) return;
    problem.a_items = {{{groups, a_channels}}};
    problem.b_items = {{{groups, group_outputs()}}};
    problem.c_items = {{{groups, c_channels}}};
  }

  void set_plain(GemmProblem& problem, bool is_turned, const PaddedImages& first, Window::Pair other_size,
                 int64_t whole_batch) const {
    constexpr Window::Pair kOnes{1, 1};
    if (groups == 1 && window.stride == kOnes && window.dilation == kOnes)
      problem.plain = {is_turned, window.kernel[0], window.kernel[1], first, other_size[0], other_size[1], whole_batch};
  }

  Window window;
  int64_t groups, batch, inputs, outputs;
  Window::Pair size, result_size;
  bool is_depthwise;
};

void describe_conv(GemmProblem& problem, const KernelStep& step) {
  const Convolution conv(step, step.inputs[0].layout.shape, step.shape());
  const PaddedImages& x = problem.padding.emplace(conv.padded_input());
  const auto bands = !conv.may_have_bands()
                         ? std::vector<Band>()
                         : bands_of(conv.result_size[0], conv.batch * conv.result_size[1], conv.window.kernel[0],
                                    conv.window.kernel[1] * conv.group_inputs(),
                                    [&](int64_t row, int64_t tap) { return conv.is_inside(row, tap); });
  problem.parts = {{conv.window_corners(x, !bands.empty()), conv.within_window(x), conv.filter_rows(),
                    conv.result_rows(!bands.empty()), bands}};
  conv.set_groups(problem, conv.group_inputs(), conv.group_outputs());
  conv.set_plain(problem, false, x, conv.result_size, step.attrs.list("shape")[0]);
}

void describe_filter_grad(GemmProblem& problem, const KernelStep& step) {
  problem.is_filter_gradient = true;
  const Convolution conv(step, step.inputs[0].layout.shape, step.inputs[1].layout.shape);
  const PaddedImages& x = problem.padding.emplace(conv.padded_input());
  const auto bands = !conv.may_have_bands()
                         ? std::vector<Band>()
                         : bands_of(conv.window.kernel[0], conv.window.kernel[1] * conv.group_inputs(),
                                    conv.result_size[0], conv.batch * conv.result_size[1],
                                    [&](int64_t tap, int64_t row) { return conv.is_inside(row, tap); });
  problem.parts = {{conv.within_window(x), conv.window_corners(x, !bands.empty()), conv.result_rows(!bands.empty()),
                    conv.filter_rows(), bands}};
  conv.set_groups(problem, conv.group_inputs(), conv.group_outputs());
  conv.set_plain(problem, false, x, conv.result_size, conv.batch);
}

// Along one axis, the input positions phase, phase + stride, ... all meet the same taps, which are evenly spaced. The
// i-th such position and t-th such tap meet result first_result + i - t * result_step.
struct Phase {
  int64_t phase, positions, first_tap = 0, taps = 0, tap_step, first_result = 0, result_step;
};

std::vector<Phase> phases_of(const Convolution& conv, int axis) {
  const int64_t stride = conv.window.stride[axis], dilation = conv.window.dilation[axis],
                common = std::gcd(stride, dilation);
  std::vector<Phase> phases;
  for (int64_t start = 0; start < std::min(stride, conv.size[axis]); ++start) {
    Phase& phase = phases.emplace_back(Phase{.phase = start,
                                             .positions = ceil_div(conv.size[axis] - start, stride),
                                             .tap_step = stride / common,
                                             .result_step = dilation / common});
    for (int64_t tap = conv.window.kernel[axis] - 1; tap >= 0; --tap) {
      const int64_t reach = start + conv.window.before[axis] - tap * dilation;
      if (reach % stride != 0) continue;
      phase.first_tap = tap;
      phase.first_result = reach / stride;
      ++phase.taps;
    }
  }
  return phases;
}

void describe_input_grad(GemmProblem& problem, const KernelStep& step) {
  const Convolution conv(step, step.shape(), step.inputs[0].layout.shape);
  const std::vector<Phase> phases[] = {phases_of(conv, 0), phases_of(conv, 1)};
  Window::Pair before{}, end = conv.result_size;
  for (int axis = 0; axis < 2; ++axis) {
    for (const Phase& phase : phases[axis]) {
      if (phase.taps == 0) continue;
      before[axis] = std::max(before[axis], (phase.taps - 1) * phase.result_step - phase.first_result);
      end[axis] = std::max(end[axis], phase.first_result + phase.positions);
    }
  }
  const PaddedImages& g =
      problem.padding.emplace(PaddedImages{conv.batch, conv.result_size[0], conv.result_size[1], conv.outputs,
                                           before[0], before[1], before[0] + end[0], before[1] + end[1]});
  const int64_t tap_size = conv.group_inputs() * conv.outputs, tap_row = conv.window.kernel[1] * tap_size,
                image_row = conv.size[1] * conv.inputs;
  for (const Phase& y : phases[0]) {
    for (const Phase& x : phases[1]) {
      const auto meets = [&](int64_t position, int64_t tap) {
        const int64_t row = y.first_result + position - tap * y.result_step;
        return row >= 0 && row < conv.result_size[0];
      };
      const auto bands = conv.may_have_bands() && y.taps > 0 ? bands_of(y.positions, conv.batch * x.positions, y.taps,
                                                                        x.taps * conv.group_outputs(), meets)
                                                             : std::vector<Band>();
      problem.parts.push_back(
          {pixels({conv.batch, g.image_size()}, {y.positions, g.row_size()}, {x.positions, conv.outputs},
                  !bands.empty(), (y.first_result + g.top) * g.row_size() + (x.first_result + g.left) * conv.outputs),
           {{{y.taps, -y.result_step * g.row_size()},
             {x.taps, -x.result_step * conv.outputs},
             {conv.group_outputs(), 1}}},
           {{{y.taps, y.tap_step * tap_row}, {x.taps, x.tap_step * tap_size}, {conv.group_outputs(), 1}},
            y.first_tap * tap_row + x.first_tap * tap_size},
           pixels({conv.batch, conv.size[0] * image_row}, {y.positions, conv.window.stride[0] * image_row},
                  {x.positions, conv.window.stride[1] * conv.inputs}, !bands.empty(),
                  y.phase * image_row + x.phase * conv.inputs),
           bands});
    }
  }
  problem.b_column_stride = conv.outputs;
  conv.set_groups(problem, conv.group_outputs(), conv.group_inputs());
  const PaddedImages turned{conv.batch,
                            g.height,
                            g.width,
                            g.channels,
                            conv.window.kernel[0] - 1 - conv.window.before[0],
                            conv.window.kernel[1] - 1 - conv.window.before[1]};
  conv.set_plain(problem, true, turned, conv.size, step.attrs.list("shape")[0]);
}

}  // namespace

const OperandKernels& ElementType::kernels_in(const Kernels& kernels) const {
  return dtype == DType::Float16 ? kernels.float16 : dtype == DType::BFloat16 ? kernels.bfloat16 : kernels.float32;
}

GemmProblem::GemmProblem(const KernelStep& step)
    : a_type(step.inputs[0].dtype),
      b_type(step.inputs[1].dtype),
      b_is_packed(step.has_packed_weights),
      sums_over_batch(step.sums_over_batch),
      has_epilogue(step.epilogue),
      is_for_training(step.is_for_training),
      register_epilogue(EpilogueOperands::of(step)) {
  if (step.op == &kMatmul)
    describe_matmul(*this, step);
  else if (step.op == &kConv)
    describe_conv(*this, step);
  else if (step.op == &kConvInputGrad)
    describe_input_grad(*this, step);
  else if (step.op == &kConvFilterGrad)
    describe_filter_grad(*this, step);
  else
    fail("the cpu backend has no kernel for ", step.op->name);
  if (padding && !padding->is_needed()) padding.reset();
}

MatrixPair::MatrixPair(const GemmProblem& problem, bool is_transposed)
    : m(problem.m()),
      n(problem.n),
      k(problem.k()),
      a{0, problem.a_type, problem.parts[0].a_rows.inner_stride(), problem.parts[0].a_columns.inner_stride()},
      b{1, problem.b_type, problem.parts[0].b_rows.inner_stride(), problem.b_column_stride} {
  if (!is_transposed) return;
  std::swap(m, n);
  std::swap(a, b);
  for (Matrix* matrix : {&a, &b}) std::swap(matrix->row_stride, matrix->column_stride);
}

std::optional<EpilogueOperands> EpilogueOperands::of(const KernelStep& product) {
  EpilogueOperands operands;
  if (!product.epilogue) return operands;
  const MapStep& map = *product.epilogue;

  const auto is_matrix = [](const Operand& operand) {
    return operand.dtype == DType::Float32 && operand.layout.is_row_major();
  };
  if (map.outputs.size() != 1 || !is_matrix(map.outputs[0])) return std::nullopt;
  operands.output = kFirst + static_cast<int>(map.inputs.size());
  const auto applies = [&](int value, std::string_view op) {
    return map.code[value].op && map.code[value].op->name == op;
  };
  const auto loaded = [&](int value) {
    return map.code[value].kind == Instruction::Kind::Load ? map.code[value].args[0] : -1;
  };
  const auto is_sums = [&](int input) { return map.inputs[input].buffer == product.outputs[0].buffer; };

  int value = map.results[0].value;
  if (applies(value, "relu_grad")) {
    const int gate = loaded(map.code[value].args[1]);
    if (gate < 0 || is_sums(gate) || !is_matrix(map.inputs[gate]) || map.inputs[gate].buffer == map.outputs[0].buffer)
      return std::nullopt;
    operands.gate = kFirst + gate;
    value = map.code[value].args[0];
  }
  operands.relu = applies(value, "relu");
  int sums = -1;
  for (std::vector<int> terms{operands.relu ? map.code[value].args[0] : value}; !terms.empty();) {
    const int term = terms.back(), input = loaded(term);
    terms.pop_back();
    if (applies(term, "add")) {
      terms.insert(terms.end(), map.code[term].args.begin(), map.code[term].args.end());
      continue;
    }
    if (input < 0 || map.inputs[input].dtype != DType::Float32) return std::nullopt;
    const Layout& layout = map.inputs[input].layout;
    const bool is_bias = (layout.shape[0] == 1 || layout.strides[0] == 0) &&
                         (layout.shape[1] == 1 || layout.strides[1] == 1) &&
                         map.inputs[input].buffer != map.outputs[0].buffer && operands.bias < 0;
    int& role = is_sums(input) ? sums : is_bias ? operands.bias : operands.addend;
    if (role >= 0 || (&role == &operands.addend && !layout.is_row_major())) return std::nullopt;
    role = kFirst + input;
  }
  return sums >= 0 ? std::optional(operands) : std::nullopt;
}

}  // namespace gradloom::cpu
