#include "gradloom/bindings/arguments.h"
#include "gradloom/gradloom.h"

namespace gradloom::bindings {
namespace {

Tensor python_gradient(const std::string& name, const Tensor& value, const Tensors& arguments,
                       std::optional<py::function> rule) {
  if (!rule) return custom_gradient(name, value, arguments, {});
  return custom_gradient(
      name, value, arguments, [held = hold(*rule)](const Tensor& g, const Tensor& y, const Tensors& inputs) {
        const py::gil_scoped_acquire gil;
        return call_python(*held, py::make_tuple(Tensor(g), Tensor(y), Tensors(inputs))).cast<Tensors>();
      });
}

// `function` gets copies of the inputs, which it may keep, and returns a list of exact arrays.
Tensors python_call(const Tensors& inputs, const std::vector<std::pair<DType, Shape>>& results,
                    const py::function& function) {
  std::vector<TensorType> input_types, types;
  for (const Tensor& input : inputs) input_types.push_back(input.type());
  for (const auto& [dtype, shape] : results) types.push_back({dtype, shape});
  return host_call_of_several(inputs, types, [=, held = hold(function)](const auto& data, const auto& outputs) {
    const py::gil_scoped_acquire gil;
    py::tuple arrays(data.size());
    for (size_t i = 0; i < data.size(); ++i) {
      py::array array = new_array(input_types[i]);
      if (array.nbytes() > 0) std::memcpy(array.mutable_data(), data[i], array.nbytes());
      arrays[i] = std::move(array);
    }
    const py::list returned = call_python(*held, arrays);
    for (size_t i = 0; i < types.size(); ++i) {
      const py::array result = py::object(returned[i]);
      if (!is_array_of(result, types[i])) fail("a NumPy op must return ", types[i].dtype, show(types[i].shape));
      if (result.nbytes() > 0) std::memcpy(outputs[i], result.data(), result.nbytes());
    }
  });
}

Tensors apply_by_name(std::string_view name, const Tensors& inputs, const py::dict& attrs) {
  return apply_named(name, inputs, attrs_from_python(op_named(name), attrs));
}

// A tensor as it is, or a Python number as a literal that takes the dtype of `like` if it fits.
Tensor operand_beside(const Tensor& like, const py::object& value) {
  if (py::isinstance<Tensor>(value)) return value.cast<Tensor>();
  if (PyBool_Check(value.ptr())) return full(like.context(), {}, convert<Scalar>(value), DType::Bool);
  if (PyLong_Check(value.ptr()) && !is_float(like.dtype())) return integer_like(like, convert<int64_t>(value));
  return real_like(like, convert<double>(value));
}

// Each value is a tensor or a Python number.
Tensor elementwise_beside(std::string_view name, const Tensor& like, const std::vector<py::object>& values) {
  if (values.size() == 2 && is_float(like.dtype())) {
    const auto operand = [](py::handle value) -> TensorOrNumber {
      if (py::isinstance<Tensor>(value)) return value.cast<Tensor>();
      return convert<double>(value);
    };
    return binary(name, operand(values[0]), operand(values[1]));
  }
  Tensors operands;
  for (const py::object& value : values) operands.push_back(operand_beside(like, value));
  return elementwise(name, std::move(operands));
}

Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
              double dropout_probability, bool is_causal, std::optional<double> scale, bool enable_gqa,
              const Tensor& start, const Tensor& end, std::optional<int64_t> window) {
  return scaled_dot_product_attention(query, key, value, mask, dropout_probability, is_causal, scale, enable_gqa,
                                      {start, end, window});
}

// The block length and block bytes of each, in the order of their numbers.
py::dict formats_by_name() {
  py::dict formats;
  for (const QuantizedFormat& format : quantized_formats())
    formats[py::cast(format.name)] = py::make_tuple(format.block_length, format.block_bytes);
  return formats;
}

}  // namespace

#define BIND(function) module.def(#function, checked(gradloom::function))

void bind_ops(py::module_& module) {
  py::class_<WindowOptions>(module, "WindowOptions").def(py::init<Ints, Ints, Ints, bool>());
  module.def("custom_gradient", python_gradient);
  module.def("apply", apply_by_name);
  module.def("host_call", python_call);
  module.def("elementwise", elementwise_beside);
  module.def("operand", operand_beside);
  BIND(elementwise_names);
  BIND(astype);
  BIND(clip);
  BIND(stop_gradient);
  BIND(updating_state);
  BIND(full);
  module.def("arange", checked(arange), WithoutGil());  // It may make a constant, which waits for the context.
  BIND(random_uniform);
  BIND(reshape);
  BIND(flatten);
  BIND(expand_dims);
  BIND(squeeze);
  BIND(permute_dims);
  BIND(moveaxis);
  BIND(swapaxes);
  BIND(broadcast_to);
  BIND(slice);
  BIND(flip);
  BIND(tile);
  BIND(repeat);
  BIND(split);
  BIND(concat);
  BIND(stack);
  BIND(pad);
  BIND(sum);
  BIND(prod);
  BIND(max);
  BIND(min);
  BIND(any);
  BIND(all);
  BIND(mean);
  BIND(var);
  BIND(standard_deviation);
  BIND(logsumexp);
  BIND(softmax);
  BIND(log_softmax);
  BIND(cumulative_sum);
  BIND(argmax);
  BIND(argmin);
  BIND(argsort);
  BIND(take);
  BIND(take_along_axis);
  BIND(scatter_add);
  BIND(embedding);
  BIND(one_hot);
  BIND(tril);
  BIND(triu);
  BIND(matmul);
  BIND(linear);
  BIND(conv);
  BIND(conv_transpose);
  BIND(max_pool);
  BIND(avg_pool);
  BIND(adaptive_avg_pool);
  BIND(interpolate);
  BIND(leaky_relu);
  BIND(elu);
  BIND(gelu);
  BIND(silu);
  BIND(softplus);
  BIND(dropout);
  module.def("scaled_dot_product_attention", checked(attend));
  BIND(rotary_embedding);
  BIND(update_slice);
  module.def("dequantize", dequantize);
  module.def("quantized_formats", formats_by_name);
  BIND(batch_norm);
  BIND(layer_norm);
  BIND(rms_norm);
  BIND(group_norm);
  BIND(local_response_norm);
  BIND(cross_entropy);
  BIND(binary_cross_entropy_with_logits);
  BIND(mse_loss);
  BIND(l1_loss);
}

}  // namespace gradloom::bindings
