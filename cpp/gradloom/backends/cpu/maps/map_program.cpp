#include "gradloom/backends/cpu/maps/map_program.h"

#include <utility>

#include "gradloom/ops/elementwise.h"

namespace gradloom::cpu {
namespace {

constexpr int64_t kEveryElement = -1;

bool is_named(const Instruction& instruction, std::string_view name) {
  return instruction.op && instruction.op->name == name;
}

bool multiplies(const Instruction& instruction) {
  return is_named(instruction, "multiply") || is_named(instruction, "chain");
}

// Marks the float32 products whose only use is one sum or difference, which then becomes a multiply-add.
std::vector<bool> absorbed_products(const MapStep& map) {
  Indices uses(map.code.size());
  for (const Instruction& instruction : map.code) {
    if (instruction.kind != Instruction::Kind::Apply) continue;
    for (int arg : instruction.args) ++uses[arg];
  }
  for (const Result& result : map.results) ++uses[result.value];
  std::vector<bool> is_absorbed(map.code.size());
  for (const Instruction& instruction : map.code) {
    if (instruction.dtype != DType::Float32 || !(is_named(instruction, "add") || is_named(instruction, "subtract")))
      continue;
    const auto is_free_product = [&](int arg) { return uses[arg] == 1 && multiplies(map.code[arg]); };
    // Of two products neither is taken: a * b - c * d would then not cancel where the two are equal.
    const int left = instruction.args[0], right = instruction.args[1];
    if (is_named(instruction, "subtract") && multiplies(map.code[left]) && multiplies(map.code[right])) continue;
    if (is_free_product(left))
      is_absorbed[left] = true;
    else if (is_free_product(right))
      is_absorbed[right] = true;
  }
  return is_absorbed;
}

bool is_cheap(std::string_view name) {
  constexpr std::string_view kCheap[] = {"add",       "subtract", "multiply", "chain", "relu",
                                         "relu_grad", "negative", "where",    "cast"};
  return std::ranges::count(kCheap, name) > 0;
}

Scalar held_value(const MapValue& held, DType dtype, int64_t index) {
  return load_scalar(held.data, index & held.mask, is_integer(dtype) ? DType::Int64 : DType::Float32);
}

}  // namespace

MapProgram::MapProgram(const MapStep& map, const Kernels& kernels, int64_t tile_rows) : kernels_(kernels) {
  const auto access = [&](const Operand& operand, const CopyFunction* copies) {
    const auto strides = operand.layout.strides.rbegin();
    cycles_ += 0.15;
    return Access{.dtype = operand.dtype,
                  .row_stride = strides[1],
                  .column_stride = strides[0],
                  .copy = copies[static_cast<int>(operand.dtype)],
                  .is_direct = operand.dtype == DType::Float32 || operand.dtype == DType::Int64};
  };
  inputs_.reserve(map.inputs.size());
  outputs_.reserve(map.outputs.size());
  for (const Operand& operand : map.inputs) {
    Access& input = inputs_.emplace_back(access(operand, kernels.load));
    input.is_uniform = input.column_stride == 0 && (input.row_stride == 0 || tile_rows == 1);
    input.value = add_value(input.dtype, input.is_uniform);
  }
  const std::vector<bool> is_absorbed = absorbed_products(map);
  Indices values;
  for (int index = 0; index < std::ssize(map.code); ++index)
    values.push_back(is_absorbed[index] ? -1 : compile(map, index, values, is_absorbed));
  for (size_t i = 0; i < map.outputs.size(); ++i) {
    Access& output = outputs_.emplace_back(access(map.outputs[i], kernels.store));
    output.value = values[map.results[i].value];
    output.is_reduced = map.results[i].combine != nullptr;
    skip_conversions(output);
    if (output.is_reduced && is_uniform_[output.value]) {  // A fold reads every element, so they are spelled out.
      output.value =
          add_call(find_named(is_integer(output.dtype) ? kernels.integer_maps : kernels.float_maps, "maximum"),
                   output.dtype, {output.value, output.value});
      is_uniform_.back() = false;
    }
  }
  if (dtypes_.size() > kMaxMapValues || inputs_.size() + outputs_.size() > kMaxMapOperands)
    fail<std::logic_error>("a map is too large for the CPU");
  drop_unused_calls();
  calls_.shrink_to_fit();
  assign_slots(map);
  is_plain_copy_ = calls_.empty() && inputs_.size() == 1 && outputs_.size() == 1 && !outputs_[0].is_reduced &&
                   outputs_[0].value == inputs_[0].value && inputs_[0].is_direct &&
                   inputs_[0].dtype == outputs_[0].dtype;
}

int MapProgram::add_value(DType dtype, bool is_uniform) {
  dtypes_.push_back(dtype);
  is_uniform_.push_back(is_uniform);
  return static_cast<int>(dtypes_.size()) - 1;
}

int MapProgram::add_call(MapFunction function, DType dtype, const Indices& args, const OpDef* formula) {
  const int value = add_value(dtype, std::ranges::all_of(args, [&](int arg) { return is_uniform_[arg]; }));
  calls_.push_back({function, formula, {args[0], args[std::min<size_t>(1, args.size() - 1)], args.back()}, value});
  return value;
}

// Values are held wider than most dtypes, and are rounded as if they had been stored.
int MapProgram::rounded(int value, DType dtype) {
  if (dtype == DType::Float32 || dtype == DType::Int64) return value;
  return add_call(find_named(dtype == DType::Bool ? kernels_.float_maps : kernels_.integer_maps, text("to ", dtype)),
                  dtype, {value});
}

int MapProgram::converted(int value, DType dtype) {
  const DType source = dtypes_[value];
  if (is_integer(source) != is_integer(dtype)) {
    const char* name = is_integer(dtype) ? "to int64" : source == DType::Int64 ? "from int64" : "from int32";
    value = add_call(find_named(kernels_.integer_maps, name),
                     accumulator_of(is_integer(dtype) ? dtype : DType::Float32), {value});
  }
  return source == DType::Bool ? value : rounded(value, dtype);
}

int MapProgram::compile(const MapStep& map, int index, const Indices& values, const std::vector<bool>& is_absorbed) {
  const Instruction& instruction = map.code[index];
  const DType dtype = instruction.dtype;
  if (instruction.kind == Instruction::Kind::Load) return inputs_[instruction.args[0]].value;
  if (instruction.kind == Instruction::Kind::Constant)
    return constants_.emplace_back(Constant{add_value(dtype, true), -1, instruction.constant}).value;
  const std::string_view name = instruction.op->name;
  cycles_ += is_cheap(name) ? 0.15 : 1;
  if (instruction.op == &kCast) return converted(values[instruction.args[0]], dtype);

  Indices args;
  for (size_t i = 0; i < instruction.args.size(); ++i) {
    if (!is_absorbed[instruction.args[i]]) {
      args.push_back(values[instruction.args[i]]);
      continue;
    }
    const Indices& factors = map.code[instruction.args[i]].args;
    const std::string product(map.code[instruction.args[i]].op->name);
    const std::string form = name == "add" ? product + " + c" : i == 0 ? product + " - c" : "c - " + product;
    return add_call(find_named(kernels_.float_maps, form), dtype,
                    {values[factors[0]], values[factors[1]], values[instruction.args[1 - i]]});
  }
  if (const int value = name == "where" && is_float(dtype) ? compile_choice(map, instruction, values) : -1; value >= 0)
    return rounded(value, dtype);
  if (const int value = compile_pair(map, instruction, values); value >= 0) return value;
  const bool on_integers = is_integer(map.code[instruction.args.back()].dtype);
  const MapFunction function = find_named(on_integers ? kernels_.integer_maps : kernels_.float_maps, name);
  if (!function) {
    cycles_ += 20;
    add_call(nullptr, dtype, args, instruction.op);
    calls_.back().operand_dtype = map.code[instruction.args.back()].dtype;
    return calls_.back().value;
  }
  const int value = add_call(function, dtype, args);
  return dtype == DType::Bool && name != "add" ? value : rounded(value, dtype);
}

// An op and the float32 difference that it starts from are one loop, if the kernels have that pair.
int MapProgram::compile_pair(const MapStep& map, const Instruction& outer, const Indices& values) {
  const Instruction& inner = map.code[outer.args[0]];
  if (!is_named(inner, "subtract") || inner.dtype != DType::Float32 ||
      std::ranges::count(outer.args, outer.args[0]) > 1)
    return -1;
  Indices args{values[inner.args[0]], values[inner.args[1]]};
  if (outer.args.size() > 1) args.push_back(values[outer.args[1]]);
  const MapFunction function = find_named(kernels_.float_maps, std::string(outer.op->name) + " of subtract");
  return function && std::ranges::count(args, -1) == 0 ? add_call(function, outer.dtype, args) : -1;
}

// A choice between floats that a comparison of floats decides is one loop, in the forms that clip and leaky ReLU have.
int MapProgram::compile_choice(const MapStep& map, const Instruction& where, const Indices& values) {
  const Instruction& test = map.code[where.args[0]];
  if (!is_named(test, "less") || !is_float(map.code[test.args[0]].dtype)) return -1;
  const int low = test.args[0], high = test.args[1], chosen = where.args[1], other = where.args[2];
  const auto call = [&](const char* form, const Indices& args) {
    return add_call(find_named(kernels_.float_maps, form), where.dtype, args);
  };
  if (chosen == high && other == low) return call("a < b ? b : a", {values[low], values[high]});
  if (chosen == low && other == high) {
    const auto raised = std::ranges::find(calls_, values[high], &Call::value);
    if (raised != calls_.end() && raised->function == find_named(kernels_.float_maps, "a < b ? b : a"))
      return call("a from b to c", {raised->args[0], raised->args[1], values[low]});
    return call("b < a ? b : a", {values[high], values[low]});
  }
  const auto is_constant_zero = [&](int value) {
    return map.code[value].kind == Instruction::Kind::Constant && map.code[value].constant.same_bits({});
  };
  if (is_constant_zero(other)) return call("a < b ? c : 0", {values[low], values[high], values[chosen]});
  if (!is_constant_zero(low)) return -1;
  const Instruction& scaled = map.code[other];
  if (chosen == high && is_named(scaled, "multiply") && scaled.args[0] == high)
    return call("0 < a ? a : a * b", {values[high], values[scaled.args[1]]});
  return call("0 < a ? b : c", {values[high], values[chosen], values[other]});
}

// Storing rounds by itself, so an output needs no conversion that only prepares it for that.
void MapProgram::skip_conversions(Access& output) const {
  const auto undo = [&](const std::string& conversion) {
    const auto call = std::ranges::find(calls_, output.value, &Call::value);
    if (call == calls_.end() || !call->function || call->function != find_named(kernels_.integer_maps, conversion))
      return false;
    output.value = call->args[0];
    return true;
  };
  if (output.dtype != DType::Int64 && undo(text("to ", output.dtype)) && output.dtype == DType::Int32 &&
      undo("to int64"))
    output.copy = kernels_.store_floats_as_int32;
}

void MapProgram::drop_unused_calls() {
  std::vector<bool> is_used(dtypes_.size());
  for (const Access& output : outputs_) is_used[output.value] = true;
  for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
    for (int arg : call->args) is_used[arg] = is_used[arg] || is_used[call->value];
  }
  std::erase_if(calls_, [&](const Call& call) { return !is_used[call.value]; });
}

void MapProgram::assign_slots(const MapStep& map) {
  const int end = static_cast<int>(calls_.size());
  Indices last_use(dtypes_.size(), -1);
  for (int i = 0; i < end; ++i) {
    for (int arg : calls_[i].args) last_use[arg] = i;
  }
  for (const Access& output : outputs_) last_use[output.value] = end;
  for (Access& input : inputs_) input.slot = slot_count_++;
  for (Constant& constant : constants_) constant.slot = slot_count_++;

  // An output may replace an input. It is written early only if nothing will read that input later, and an input that
  // is itself a result is copied before anything is written.
  for (size_t o = 0; o < outputs_.size(); ++o) {
    int earliest = 0;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (map.inputs[i].buffer != map.outputs[o].buffer) continue;
      earliest = std::max(earliest, last_use[inputs_[i].value]);
      if (last_use[inputs_[i].value] == end) inputs_[i].is_direct = false;
    }
    const auto call = std::ranges::find(calls_, outputs_[o].value, &Call::value);
    if (call != calls_.end() && call - calls_.begin() >= earliest && call->output < 0 && !outputs_[o].is_reduced &&
        !is_uniform_[call->value]) {
      call->output = static_cast<int>(o);
    }
  }

  Indices free_slots, slot_of(dtypes_.size(), -1);
  for (int i = 0; i < end; ++i) {
    Call& call = calls_[i];
    // A result can overwrite an operand only if their elements coincide.
    const auto release = [&](bool coinciding) {
      for (int arg : call.args) {
        const bool coincides =
            held_size(dtypes_[arg]) == held_size(dtypes_[call.value]) && is_uniform_[arg] == is_uniform_[call.value];
        if (last_use[arg] == i && slot_of[arg] >= 0 && coincides == coinciding)
          free_slots.push_back(std::exchange(slot_of[arg], -1));
      }
    };
    release(true);
    if (free_slots.empty()) free_slots.push_back(slot_count_++);
    call.slot = slot_of[call.value] = free_slots.back();
    free_slots.pop_back();
    release(false);
  }
}

void MapProgram::start(State& state, std::byte* scratch) const {
  state.slots = scratch;
  std::fill_n(state.copied.begin(), inputs_.size(), std::pair(nullptr, 0));
  for (const Constant& constant : constants_) {
    std::byte* slot = scratch + constant.slot * kSlotBytes;
    if (is_integer(dtypes_[constant.value]))
      std::fill_n(reinterpret_cast<int64_t*>(slot), kRepeated, constant.scalar.integer);
    else
      std::fill_n(reinterpret_cast<float*>(slot), kRepeated, static_cast<float>(constant.scalar.real));
    state.values[constant.value] = {slot, 0};
  }
}

void MapProgram::evaluate_slowly(const Call& call, const State& state, void* out, int64_t count) const {
  const DType dtype = dtypes_[call.value];
  // Backwards, so that a uniform operand's first copy is the last that the result may overwrite.
  for (int64_t i = count - 1; i >= 0; --i) {
    std::array<Scalar, 3> args;
    for (size_t arg = 0; arg < args.size(); ++arg)
      args[arg] = held_value(state.values[call.args[arg]], dtypes_[call.args[arg]], i);
    store_scalar(out, i, is_integer(dtype) ? DType::Int64 : DType::Float32,
                 evaluate(*call.formula, call.operand_dtype, dtype, args));
  }
}

void MapProgram::run_tile(State& state, std::byte* const* operands, int64_t rows, int64_t columns) const {
  if (is_plain_copy_) {
    const Access &from = inputs_[0], &to = outputs_[0];
    return from.copy({operands[0], from.row_stride, from.column_stride}, {operands[1], to.row_stride, to.column_stride},
                     rows, columns);
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Access& input = inputs_[i];
    if (input.is_contiguous(rows, columns)) {
      state.values[input.value] = {operands[i], kEveryElement};
      continue;
    }
    std::byte* const slot = state.slots + input.slot * kSlotBytes;
    state.values[input.value] = {slot, input.is_uniform ? 0 : kEveryElement};
    const std::pair<const std::byte*, int64_t> source{operands[i],
                                                      input.is_uniform ? 0 : rows * kTileElements + columns};
    if (std::exchange(state.copied[i], source) == source) continue;
    if (input.is_uniform)
      input.copy({operands[i], 0, 0}, {slot, 0, 1}, 1, kRepeated);
    else
      input.copy({operands[i], input.row_stride, input.column_stride}, {slot, columns, 1}, rows, columns);
  }
  operands += inputs_.size();
  int64_t fetched = 0;
  for (const Call& call : calls_) {
    if (state.upcoming_count > 0) {
      for (const int64_t until = (&call - calls_.data() + 1) * state.upcoming_bytes / std::ssize(calls_);
           fetched < until; fetched += 64) {
        for (int64_t i = 0; i < state.upcoming_count; ++i) __builtin_prefetch(state.upcoming[i] + fetched, 0, 2);
      }
    }
    const bool is_uniform = is_uniform_[call.value];
    void* const out = call.output >= 0 && outputs_[call.output].is_contiguous(rows, columns)
                          ? operands[call.output]
                          : state.slots + call.slot * kSlotBytes;
    const int64_t count = is_uniform ? kRepeated : rows * columns;
    // A uniform result may overwrite its operand, so each copy is made from the operand's matching copy.
    const auto argument = [&](int arg) {
      return MapValue{state.values[call.args[arg]].data,
                      is_uniform ? kEveryElement : state.values[call.args[arg]].mask};
    };
    if (call.function)
      call.function(out, argument(0), argument(1), argument(2), count);
    else
      evaluate_slowly(call, state, out, count);
    state.values[call.value] = {out, is_uniform ? 0 : kEveryElement};
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const Access& output = outputs_[i];
    const MapValue& held = state.values[output.value];
    if (output.is_reduced || held.data == operands[i]) continue;
    output.copy({const_cast<void*>(held.data), columns & held.mask, 1 & held.mask},
                {operands[i], output.row_stride, output.column_stride}, rows, columns);
  }
}

namespace {

MapStep with_sums_stride(const KernelStep& product, int64_t stride) {
  MapStep map = *product.epilogue;
  for (Operand& input : map.inputs) {
    if (input.buffer == product.outputs[0].buffer) input.layout.strides = {stride, 1};
  }
  return map;
}

// Half a tile, which spreads the prefetching more evenly.
int64_t even_tile(int64_t columns) {
  return std::min(columns, round_up(ceil_div(columns, ceil_div(columns, kTileElements / 2)), kMaxWidth));
}

// An operand that is wider than the tile is contiguous only row by row. A long row makes up for that, with no copy.
int64_t rows_per_tile(int64_t tile_columns, const MapStep& map) {
  const auto is_wider = [&](const Operand& operand) { return operand.layout.strides[0] > tile_columns; };
  const bool has_gaps = std::ranges::any_of(map.inputs, is_wider) || std::ranges::any_of(map.outputs, is_wider);
  return has_gaps && tile_columns >= 128 ? 1 : kTileElements / tile_columns;
}

}  // namespace

MapEpilogue::MapEpilogue(const KernelStep& product, const Kernels& kernels, int64_t sums_stride, int64_t block_columns)
    : tile_columns_(even_tile(block_columns)),
      tile_rows_(rows_per_tile(tile_columns_, *product.epilogue)),
      map_(with_sums_stride(product, sums_stride)),
      program_(map_, kernels, tile_rows_) {
  for (const auto* operands : {&map_.inputs, &map_.outputs}) {
    for (const auto& [buffer, dtype, layout, batch_axis] : *operands) {
      strides_.push_back({byte_size(dtype, layout.strides[0]), byte_size(dtype, layout.strides[1]),
                          buffer == product.outputs[0].buffer});
      const bool is_updated = operands == &map_.outputs && std::ranges::count(map_.inputs, buffer, &Operand::buffer);
      strides_.back().is_streamed = !is_updated && !strides_.back().is_sums && dtype == DType::Float32 &&
                                    layout.strides[1] == 1 && layout.strides[0] != 0 &&
                                    (tile_rows_ == 1 || layout.strides[0] == tile_columns_);
    }
  }
}

void MapEpilogue::run(std::byte* const* operands, float* sums, int64_t first_row, int64_t rows, int64_t first_column,
                      int64_t columns, std::byte* scratch) const {
  MapProgram::State state;
  program_.start(state, scratch);
  std::array<std::byte*, kMaxMapOperands> tile;
  for (int64_t row = 0; row < rows; row += tile_rows_) {
    for (int64_t column = 0; column < columns; column += tile_columns_) {
      state.upcoming_count = 0;
      for (size_t i = 0; i < strides_.size(); ++i) {
        const auto& [row_bytes, column_bytes, is_sums, is_streamed] = strides_[i];
        std::byte* const origin = is_sums ? reinterpret_cast<std::byte*>(sums)
                                          : operands[i] + first_row * row_bytes + first_column * column_bytes;
        tile[i] = origin + row * row_bytes + column * column_bytes;
        if (is_streamed)
          state.upcoming[state.upcoming_count++] =
              tile[i] + (column + tile_columns_ < columns ? tile_columns_ * column_bytes
                                                          : tile_rows_ * row_bytes - column * column_bytes);
      }
      state.upcoming_bytes = tile_rows_ * tile_columns_ * sizeof(float);
      program_.run_tile(state, tile.data(), std::min(tile_rows_, rows - row),
                        std::min(tile_columns_, columns - column));
    }
  }
}

}  // namespace gradloom::cpu
