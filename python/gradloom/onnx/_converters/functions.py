"""Ops that the onnx package defines in terms of others. Their bodies depend on dtypes, so each call expands one."""

from typing import Any

from onnx import FunctionProto, TypeProto, defs, helper

from .._program import Parser
from .._values import Typed, Value
from .registry import Call, Fixed, Wide, converts, widened

_LAYERS = ("CausalConvWithState", "GeGLU", "GroupedMatMul", "LinearAttention", "SwiGLU")
_WINDOWS = ("BlackmanWindow", "HammingWindow", "HannWindow")


@converts(*_LAYERS, *_WINDOWS, "CenterCropPad", "DynamicQuantizeLinear", "LogCumSumExp", "Pack", "Unpack")
def expand(call: Call, *inputs: Typed | None, **attributes: Any) -> tuple[Any, ...]:
    """The body implements every attribute of the op's schema, and others were refused at load."""
    node = call.node
    schema: Any = defs.get_schema(node.op, node.opset)  # onnx's type stubs lack half of it.
    names = ["" if value is None else f"input {place}" for place, value in enumerate(inputs)]
    proto = helper.make_node(node.op, names, [name and f"output {place}" for place, name in enumerate(node.outputs)])
    for name, formal in schema.attributes.items():
        if name in attributes:
            proto.attribute.append(helper.make_attribute(name, attributes[name], attr_type=int(formal.type)))
        elif formal.default_value.type:
            proto.attribute.append(formal.default_value)
    if schema.has_context_dependent_function:
        types = [b"" if x is None else _type_of(x).SerializeToString() for x in inputs]
        function = FunctionProto.FromString(schema.get_context_dependent_function(proto.SerializeToString(), types))
    else:
        function = schema.function_body
    if not function.node:
        raise ValueError("its inputs or attributes do not fit its definition")
    parser = Parser()
    results = iter(call.build_apart(parser.function(function, proto, node.opset), parser.constants, inputs))
    return tuple(next(results) if name else None for name in node.outputs)


@converts("Attention")
def attention(call: Call, *inputs: Value | None, **attributes: Any) -> tuple[Any, ...]:
    """The scores may not fit a 16-bit float. Only the third output has the values' dtype, not the queries'."""
    results = expand(call, *(x if x is None else widened(x) for x in inputs), **attributes)
    dtypes = [x.dtype for x in inputs[:3] if x is not None]
    return tuple(y if y is None else y.astype(dtypes[place % 3]) for place, y in enumerate(results))


@converts("RotaryEmbedding")
def rotary_embedding(
    call: Call, x: Wide, cosines: Fixed, sines: Fixed, positions: Value | None = None, **attributes: Any
) -> tuple[Any, ...]:
    return expand(call, x, widened(cosines), widened(sines), *([] if positions is None else [positions]), **attributes)


def _type_of(value: Typed) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
