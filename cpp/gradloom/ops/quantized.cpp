#include "gradloom/ops/quantized.h"

#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/reference_loop.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

Tensor expanded(const Tensor& blocks, int64_t format) { return apply_op(kDequantize, {blocks}, {{"format", format}}); }

struct Blocks {
  Tensor bytes;
  int64_t format = 0;
};

// What `values` is the expansion of, through views that leave its rows whole.
Blocks blocks_behind(const Tensor& values) {
  Tensors views;
  Tensor source = values;
  for (; source.made_by(kReshape) || source.made_by(kSlice); source = source.input(0)) {
    const bool cuts_rows = source.made_by(kSlice) && source.attrs().one("axis") == source.rank() - 1;
    if (cuts_rows || source.input(0).rank() == 0 || source.input(0).size(-1) != values.size(-1)) return {};
    views.push_back(source);
  }
  if (!source.made_by(kDequantize) || values.count() == 0) return {};
  Tensor bytes = source.input(0);
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    bytes = view->made_by(kSlice) ? apply_op(kSlice, {bytes}, view->attrs())
                                  : reshape(bytes, with_last(view->shape(), bytes.size(-1)));
  }
  return {bytes, source.attrs().one("format")};
}

Tensor product_with_blocks_on_right(const Tensor& x, const Tensor& matrix) {
  const bool is_flipped = matrix.made_by(kPermute);
  const auto [bytes, format] = blocks_behind(is_flipped ? matrix.input(0) : matrix);
  if (!bytes) return {};
  return apply_op(kQuantizedMatmul, {x, bytes}, {{"formats", Ints{format}}, {"transposed", !is_flipped}});
}

std::vector<float> expanded_row(const HostOperand& blocks, int64_t row, const QuantizedFormat& format) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(blocks.buffer) + blocks.layout.offset + row * blocks.size(-1);
  std::vector<float> values(format.values_in(blocks.size(-1)));
  for (size_t i = 0; i < values.size(); i += format.block_length) format.expand(bytes + format.bytes_of(i), &values[i]);
  return values;
}

void dequantize_loop(const ReferenceCall& call) {
  const HostOperand& out = call.out[0];
  for (int64_t row = 0; row < out.layout.count() / out.size(-1); ++row) {
    std::ranges::copy(expanded_row(call.in[0], row, quantized_formats()[call.attrs.one("format")]),
                      reinterpret_cast<float*>(out.buffer) + out.layout.offset + row * out.size(-1));
  }
}

void quantized_matmul_loop(const ReferenceCall& call) {
  const bool is_transposed = call.attrs.flag("transposed");
  for (size_t i = 0; i < call.out.size(); ++i) {
    Totals totals(call.out[i]);
    for (int64_t n = 0; n < call.in[i + 1].size(0); ++n) {
      const auto weights = expanded_row(call.in[i + 1], n, quantized_formats()[call.attrs.list("formats")[i]]);
      for_each_index({call.in[0].size(0), std::ssize(weights)}, [&](const Ints& at) {
        const Ints by_row{at[0], n};
        totals[offset_of(call.out[i].layout, is_transposed ? at : by_row)].real +=
            call.in[0].get(is_transposed ? by_row : at).real * weights[at[1]];
      });
    }
    totals.store();
  }
}

std::vector<TensorType> product_types(const Tensors& inputs, const Attrs& attrs) {
  std::vector<TensorType> types;
  for (const int64_t format : attrs.list("formats")) {
    const Tensor& blocks = inputs[types.size() + 1];
    const int64_t columns =
        attrs.flag("transposed") ? quantized_formats()[format].values_in(blocks.size(1)) : blocks.size(0);
    types.push_back({DType::Float32, {inputs[0].size(0), columns}});
  }
  return types;
}

Tensor right_factor(const Tensors& inputs, const Attrs& attrs, size_t index) {
  const Tensor weights = expanded(inputs[index + 1], attrs.list("formats")[index]);
  return attrs.flag("transposed") ? weights : transposed(weights);
}

Tensors quantized_matmul_gradient(const Tensors& outputs, const Tensors& incoming) {
  Tensor total;
  for (size_t i = 0; i < incoming.size(); ++i) {
    if (!incoming[i]) continue;
    const Tensor part = matmul(incoming[i], transposed(right_factor(outputs[0].inputs(), outputs[0].attrs(), i)));
    total = total ? total + part : part;
  }
  return {total};
}

Tensors decomposed_quantized_matmul(const Tensors& inputs, const Attrs& attrs) {
  Tensors products;
  for (size_t i = 0; i + 1 < inputs.size(); ++i) products.push_back(matmul(inputs[0], right_factor(inputs, attrs, i)));
  return products;
}

bool accepts_blocks(const OpDef&, const Tensors& inputs, const Attrs& attrs) {
  return inputs.size() == 1 && attrs.one("format") >= 0 && attrs.one("format") < std::ssize(quantized_formats());
}

}  // namespace

const OpDef kDequantize{
    .name = "dequantize",
    .attributes = {{"format", AttrType::Integer}},
    .infer =
        [](const OpDef&, const Tensors& inputs, const Attrs& attrs) {
          const Tensor& blocks = inputs[0];
          const QuantizedFormat& format = quantized_formats()[attrs.one("format")];
          if (blocks.dtype() != DType::UInt8) fail<TypeError>("dequantize: blocks are uint8, not ", blocks);
          if (blocks.rank() == 0 || blocks.size(-1) % format.block_bytes != 0) {
            fail("dequantize: the rows of ", blocks, " are not whole ", format.name, " blocks of ", format.block_bytes,
                 " bytes");
          }
          return TensorType{DType::Float32, with_last(blocks.shape(), format.values_in(blocks.size(-1)))};
        },
    .accepts = accepts_blocks,
    .divisions = [](const Shapes& inputs, const Shape& output,
                    const Attrs&) { return along_all_but({std::ssize(output) - 1}, inputs, output); },
    .reference = dequantize_loop};

const OpDef kQuantizedMatmul{
    .name = "quantized_matmul",
    .attributes = {{"formats", AttrType::List}, {"transposed", AttrType::Flag}},
    .infer = [](const OpDef&, const Tensors& inputs, const Attrs& attrs) { return product_types(inputs, attrs)[0]; },
    .infer_more =
        [](const Tensors& inputs, const Attrs& attrs) {
          const auto types = product_types(inputs, attrs);
          return std::vector(types.begin() + 1, types.end());
        },
    .joint_gradient = quantized_matmul_gradient,
    .reference = quantized_matmul_loop,
    .decompose = decomposed_quantized_matmul};

Tensor dequantize(const Tensor& blocks, std::string_view format) {
  return expanded(blocks, quantized_format_named(format));
}

Tensor product_of_blocks(const Tensor& matmul) {
  if (matmul.rank() != 2) return {};
  const Tensor &a = matmul.input(0), &b = matmul.input(1);
  if (const Tensor product = product_with_blocks_on_right(a, b)) return product;
  if (!blocks_behind(a.made_by(kPermute) ? a.input(0) : a).bytes) return {};
  return transposed(product_with_blocks_on_right(transposed(b), transposed(a)));
}

Tensor gather_of_blocks(const Tensor& gather) {
  const auto [bytes, format] = blocks_behind(gather.input(0));
  const Tensor& indices = gather.input(1);
  if (!bytes || !indices.made_by(kBroadcast) || indices.input(0).rank() == 0 || indices.input(0).size(-1) != 1)
    return {};
  const Tensor spread = broadcast_to(indices.input(0), with_last(indices.shape(), bytes.size(-1)));
  return expanded(apply_op(kGather, {bytes, spread}, gather.attrs()), format);
}

OpList quantized_ops() { return {&kDequantize, &kQuantizedMatmul}; }

}  // namespace gradloom
