"""How each primitive is written. A rule takes the writer, the node and the names of its operands."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from .elementwise import ELEMENTWISE, write_elementwise
from .program import MARKERS, Node
from .terms import Term
from .writer import Writer, carrier_of, declared

_REDUCTIONS = ("sum", "prod", "max", "min")
_PADDING = ("before", "after")
# The attributes that a rule can write as terms. Any other must be the same at all sizes.
MAY_VARY = {
    "literal": ("value",),
    "slice": ("start", "end"),
    "assemble": ("gaps",),
    "scan": ("length",),
    **dict.fromkeys(("conv", "max_pool", "sum_pool"), _PADDING),
}


def _reshape(w: Writer, node: Node, x: str) -> str:
    if sum(isinstance(size, Term) for size in node.shape) > 1:
        return w("Reshape", x, node.shape, allowzero=1)
    return w("Reshape", x, [-1 if isinstance(size, Term) else size for size in node.shape])


def _broadcast(w: Writer, node: Node, x: str) -> str:
    carrier = carrier_of(node)
    return w.cast(w("Expand", w.cast(x, node.dtype, carrier), node.shape), carrier, node.dtype)


def _assemble(w: Writer, node: Node, *operands: str) -> str:
    axis, pieces = node.attrs["axis"], []
    for gap, name in zip(node.attrs["gaps"], [*operands, ""], strict=True):
        if gap != 0:
            pieces.append(w.filled(node, 0, [*node.shape[:axis], gap, *node.shape[axis + 1 :]]))
        pieces.append(name)
    return w("Concat", *pieces[:-1], axis=axis)


def _matmul(w: Writer, node: Node, a: str, b: str) -> str:
    right = node.inputs[1]
    if len(right.shape) == 2 and right.op == "permute":
        return w("Gemm", a, w.names[right.inputs[0]], transB=1)
    return w("MatMul", a, b)


def _gather(w: Writer, node: Node, x: str, indices: str) -> str:
    spread = node.inputs[1]
    if spread.op == "broadcast" and (column := spread.inputs[0]).shape == (node.shape[1], 1):
        return w("Gather", x, w("Squeeze", w.names[column], [1]), axis=1)
    return w("GatherElements", x, indices, axis=1)


def _standardize(w: Writer, node: Node, x: str) -> str:
    size = node.shape[-1]
    return w(
        "LayerNormalization", x, w.filled(node, 1, [size]) if isinstance(size, Term) else [1.0] * size, **node.attrs
    )


def _window(node: Node) -> dict[str, Any]:
    kernel, strides, dilations = (node.attrs[key] for key in ("kernel", "stride", "dilation"))
    pads = node.attrs["before"] + node.attrs["after"]
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def _padded(w: Writer, node: Node, x: str) -> tuple[str, dict[str, Any]]:
    """Padding is an op of its own if it varies, or if it is as wide as a pool's window, which runtimes refuse."""
    window, attrs = _window(node), node.attrs
    pairs = zip(window["pads"], attrs["kernel"] * 2, strict=True)
    if any(isinstance(pad, Term) or (node.op != "conv" and pad >= size) for pad, size in pairs):
        x = w("Pad", x, [0, 0, *attrs["before"], 0, 0, *attrs["after"]], -math.inf if node.op == "max_pool" else 0.0)
        del window["pads"]
    return x, window


def _conv(w: Writer, node: Node, x: str, filters: str) -> str:
    x, window = _padded(w, node, x)
    return w("Conv", x, filters, group=node.attrs["groups"], **window)


def _conv_transpose(w: Writer, node: Node, x: str, filters: str, groups: int | None = None) -> str:
    groups = groups or node.attrs["groups"]
    return w("ConvTranspose", x, filters, group=groups, output_padding=node.attrs["extra"], **_window(node))


def _spread_pool(w: Writer, node: Node, x: str) -> str:
    if isinstance(channels := node.shape[1], Term):
        raise ValueError(f"the {node.op} {node.source} needs a fixed number of channels, not {channels}")
    filters = np.full((channels, 1, *node.attrs["kernel"]), node.attrs["scale"], np.float32)
    return _conv_transpose(w, node, x, w.constant(filters), channels)


def _pool(w: Writer, node: Node, x: str) -> str:
    x, window = _padded(w, node, x)
    if node.op == "max_pool":
        return w("MaxPool", x, **window)
    means = w("AveragePool", x, count_include_pad=1, **window)
    scale = node.attrs["scale"] * math.prod(node.attrs["kernel"])
    return means if math.isclose(scale, 1) else w("Mul", means, float(scale))


def _scan(w: Writer, node: Node, *operands: str) -> str:
    """The body reads what all steps share from the graph around it."""
    assert node.body
    body, carries, direction = node.body, node.attrs["carries"], int(node.attrs["reverse"])
    passed = carries + node.attrs["sliced"]
    stacks, names = list(operands[carries:passed]), [w.unique("argument") for _ in range(passed)]
    w.names.update(zip(body.inputs, [*names, *operands[passed:]], strict=True))
    arguments = list(map(declared, body.inputs, names))
    if not stacks:  # Scan takes its length from one.
        stacks.append(w("Range", 0, node.attrs["length"], 1))
        arguments.append(helper.make_tensor_value_info(w.unique("step"), TensorProto.INT64, []))
    nodes: list[NodeProto] = []
    with w.into(nodes):
        for inner in body.nodes:
            w.write(inner)
        results = [declared(result, w("Identity", w.names[result])) for result in body.outputs]
    settings = {"num_scan_inputs": len(stacks), "scan_input_directions": [direction] * len(stacks)}
    if len(results) > carries:
        settings["scan_output_directions"] = [direction] * (len(results) - carries)
    step = helper.make_graph(nodes, "step", arguments, results)
    w.results[node] = w.several(len(results), "Scan", *operands[:carries], *stacks, body=step, **settings)
    return w.results[node][0]


RULES: dict[str, Callable[..., str]] = {
    **dict.fromkeys(ELEMENTWISE, write_elementwise),
    **dict.fromkeys(MARKERS, lambda w, node, x: x),
    **dict.fromkeys(("constant", "state", "dequantize"), lambda w, node: w.constant(node.source.read())),
    "pattern": lambda w, node: node.attrs["write"](w),  # A constant that follows the dynamic axes.
    "literal": lambda w, node: w.scalar(node.attrs["value"], node.dtype),
    "iota": lambda w, node: w("Range", 0, node.shape[0], 1),
    "random": lambda w, node: w("RandomUniformLike", w.filled(node, 0)),
    "permute": lambda w, node, x: w("Transpose", x, perm=node.attrs["axes"]),
    **dict.fromkeys(_REDUCTIONS, lambda w, node, x: w(f"Reduce{node.op.title()}", x, node.attrs["axes"])),
    "softmax": lambda w, node, x: w("Softmax", x, axis=-1),
    "log_softmax": lambda w, node, x: w("LogSoftmax", x, axis=-1),
    "standardize": _standardize,
    "cumulative_sum": lambda w, node, x: w("CumSum", x, -1),
    "arg_extreme": lambda w, node, x: w(("ArgMin", "ArgMax")[node.attrs["largest"]], x, axis=len(node.shape) - 1),
    "argsort": lambda w, node, x: w.several(2, "TopK", x, [node.shape[-1]], largest=int(node.attrs["largest"]))[1],
    "label_loss": lambda w, node, logits, labels: w(
        "SoftmaxCrossEntropyLoss", logits, labels, ignore_index=node.attrs["ignore"], reduction="none"
    ),
    "scatter_add": lambda w, node, x, at: w("ScatterElements", w.filled(node, 0), at, x, axis=1, reduction="add"),
    "conv": _conv,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "slice": lambda w, node, x: w("Slice", x, *([node.attrs[key]] for key in ("start", "end", "axis", "step"))),
    "scan": _scan,
    "output": lambda w, node, first: w.results[node.inputs[0]][node.attrs["index"]],
    "assemble": _assemble,
    "matmul": _matmul,
    "gather": _gather,
    "conv_input_grad": _conv_transpose,
    "sum_pool_grad": _spread_pool,
    "max_pool": _pool,
    "sum_pool": _pool,
}
