#include "gradloom/bindings/bindings.h"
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

// `function` gets copies of the inputs, which it may keep, and returns an exact array.
Tensor python_call(const Tensors& inputs, const Shape& shape, DType dtype, const py::function& function) {
  std::vector<TensorType> types;
  for (const Tensor& input : inputs) types.push_back(input.type());
  const TensorType result_type{dtype, shape};
  return host_call(inputs, result_type, [=, held = hold(function)](const std::vector<const void*>& data, void* output) {
    const py::gil_scoped_acquire gil;
    py::tuple arrays(data.size());
    for (size_t i = 0; i < data.size(); ++i) {
      py::array array = new_array(types[i]);
      if (array.nbytes() > 0) std::memcpy(array.mutable_data(), data[i], array.nbytes());
      arrays[i] = std::move(array);
    }
    const py::array result(call_python(*held, arrays));
    if (!is_array_of(result, result_type)) fail("a NumPy op must return ", result_type.dtype, show(result_type.shape));
    std::memcpy(output, result.data(), result.nbytes());
  });
}

}  // namespace

#define BIND(function) module.def(#function, gradloom::function)

void bind_ops(py::module_& module) {
  py::class_<WindowOptions>(module, "WindowOptions").def(py::init<Ints, Ints, Ints, bool>());
  module.def("custom_gradient", python_gradient);
  module.def("host_call", python_call);
  BIND(elementwise);
  BIND(elementwise_names);
  BIND(astype);
  BIND(clip);
  BIND(stop_gradient);
  BIND(real_like);
  BIND(integer_like);
  BIND(full);
  BIND(arange);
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
  BIND(scaled_dot_product_attention);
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
