// Arrays to and from quantized blocks, outside any graph.
#include "gradloom/core/quantizing.h"

#include "gradloom/bindings/bindings.h"

namespace gradloom::bindings {

void bind_quantizing(py::module_& module) {
  using Values = py::array_t<float, py::array::c_style>;
  using Blocks = py::array_t<uint8_t, py::array::c_style>;
  module.def("encoded_formats", encoded_formats);
  module.def(
      "quantize_blocks",
      [](const std::string& format, const Values& values, Blocks& blocks) {
        const std::span source(values.data(), values.size());
        const std::span destination(blocks.mutable_data(), blocks.size());
        const ReleasedGil released;
        quantize_blocks(format, source, destination);
      },
      py::arg("format"), py::arg("values").noconvert(), py::arg("blocks").noconvert());
  module.def(
      "expand_blocks",
      [](const std::string& format, const Blocks& blocks, Values& values) {
        const std::span source(blocks.data(), blocks.size());
        const std::span destination(values.mutable_data(), values.size());
        const ReleasedGil released;
        expand_blocks(format, source, destination);
      },
      py::arg("format"), py::arg("blocks").noconvert(), py::arg("values").noconvert());
}

}  // namespace gradloom::bindings
