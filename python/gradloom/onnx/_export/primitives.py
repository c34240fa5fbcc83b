"""How each primitive is written. A rule takes the writer, the node and the names of its operands."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .batch import MARKERS
from .elementwise import ELEMENTWISE, write_elementwise
from .writer import Handle, Writer

_REDUCTIONS = ("sum", "prod", "max", "min")


def _reshape(w: Writer, node: Handle, x: str) -> str:
    shape = list(node.shape)
    if node.id in w.places:
        shape[w.places[node.id].axis] = -1
    return w("Reshape", x, shape)


def _broadcast(w: Writer, node: Handle, x: str) -> str:
    carrier = "float32" if node.dtype.name == "bfloat16" else node.dtype  # ONNX Runtime cannot expand bfloat16.
    return w.cast(w("Expand", w.cast(x, node.dtype, carrier), w.shape(node)), carrier, node.dtype)


def _slice(w: Writer, node: Handle, x: str) -> str:
    axis, start, count, step = (node.attrs[key] for key in ("axis", "start", "count", "step"))
    end = start + count * step if start + count * step >= 0 else -(2**63)
    return w("Slice", x, w.extent(node, axis, start), w.extent(node, axis, end), [axis], [step])


def _assemble(w: Writer, node: Handle, *operands: str) -> str:
    axis, pieces, end = node.attrs["axis"], [], 0
    placed = zip(node.attrs["starts"], (x.shape[axis] for x in node.inputs), operands, strict=True)
    for start, size, name in [*sorted(placed), (node.shape[axis], 0, "")]:
        if start > end:
            pieces.append(w.filled(node, 0, [*node.shape[:axis], start - end, *node.shape[axis + 1 :]]))
        pieces.append(name)
        end = start + size
    return w("Concat", *pieces[:-1], axis=axis)


def _matmul(w: Writer, node: Handle, a: str, b: str) -> str:
    right = node.inputs[1]
    if len(right.shape) == 2 and right.op == "permute":
        return w("Gemm", a, w.names[right.inputs[0].id], transB=1)
    return w("MatMul", a, b)


def _gather(w: Writer, node: Handle, x: str, indices: str) -> str:
    spread = node.inputs[1]
    if spread.op == "broadcast" and (column := spread.inputs[0]).shape == (node.shape[1], 1):
        place = w.places.get(column.id)
        if place is None or place.axis == 0:
            return w("Gather", x, w("Squeeze", w.names[column.id], [1]), axis=1)
    return w("GatherElements", x, indices, axis=1)


def _window(node: Handle) -> dict[str, Any]:
    kernel, strides, dilations = (node.attrs[key] for key in ("kernel", "stride", "dilation"))
    pads = node.attrs["before"] + node.attrs["after"]
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}


def _conv_transpose(w: Writer, node: Handle, x: str, filters: str, groups: int | None = None) -> str:
    attrs = {key: np.array(values) for key, values in node.attrs.items()}
    reach = (np.array(node.inputs[0].shape[2:]) - 1) * attrs["stride"] + (attrs["kernel"] - 1) * attrs["dilation"] + 1
    extra = (node.shape[2:] - (reach - attrs["before"] - attrs["after"])).tolist()
    return w("ConvTranspose", x, filters, group=groups or node.attrs["groups"], output_padding=extra, **_window(node))


def _spread_pool(w: Writer, node: Handle, x: str) -> str:
    filters = np.full((node.shape[1], 1, *node.attrs["kernel"]), node.attrs["scale"], np.float32)
    return _conv_transpose(w, node, x, w.constant(filters), node.shape[1])


def _pool(w: Writer, node: Handle, x: str) -> str:
    window, attrs = _window(node), node.attrs
    if any(pad >= size for pad, size in zip(window["pads"], attrs["kernel"] * 2, strict=True)):  # Runtimes refuse it.
        x = w("Pad", x, [0, 0, *attrs["before"], 0, 0, *attrs["after"]], -math.inf if node.op == "max_pool" else 0.0)
        del window["pads"]
    if node.op == "max_pool":
        return w("MaxPool", x, **window)
    means, scale = w("AveragePool", x, count_include_pad=1, **window), attrs["scale"] * math.prod(attrs["kernel"])
    return means if math.isclose(scale, 1) else w("Mul", means, float(scale))


RULES: dict[str, Callable[..., str]] = {
    **dict.fromkeys(ELEMENTWISE, write_elementwise),
    **dict.fromkeys(MARKERS, lambda w, node, x: x),
    **dict.fromkeys(("constant", "state"), lambda w, node: w.constant(node.read())),
    "dequantize": lambda w, node, blocks: w.constant(node.read()),
    "literal": lambda w, node: w.number(node.attrs["value"], node.dtype),
    "iota": lambda w, node: w("Range", 0, node.shape[0], 1),
    "random": lambda w, node: w("RandomUniformLike", w.filled(node, 0)),
    "permute": lambda w, node, x: w("Transpose", x, perm=node.attrs["axes"]),
    **dict.fromkeys(_REDUCTIONS, lambda w, node, x: w(f"Reduce{node.op.title()}", x, node.attrs["axes"])),
    "softmax": lambda w, node, x: w("Softmax", x, axis=-1),
    "log_softmax": lambda w, node, x: w("LogSoftmax", x, axis=-1),
    "standardize": lambda w, node, x: w("LayerNormalization", x, [1.0] * node.shape[-1], **node.attrs),
    "cumulative_sum": lambda w, node, x: w("CumSum", x, -1),
    "arg_extreme": lambda w, node, x: w(("ArgMin", "ArgMax")[node.attrs["largest"]], x, axis=len(node.shape) - 1),
    "argsort": lambda w, node, x: w.several(2, "TopK", x, [node.shape[-1]], largest=int(node.attrs["largest"]))[1],
    "label_loss": lambda w, node, logits, labels: w(
        "SoftmaxCrossEntropyLoss", logits, labels, ignore_index=node.attrs["ignore"], reduction="none"
    ),
    "scatter_add": lambda w, node, x, at: w("ScatterElements", w.filled(node, 0), at, x, axis=1, reduction="add"),
    "conv": lambda w, node, x, filters: w("Conv", x, filters, group=node.attrs["groups"], **_window(node)),
    "reshape": _reshape,
    "broadcast": _broadcast,
    "slice": _slice,
    "assemble": _assemble,
    "matmul": _matmul,
    "gather": _gather,
    "conv_input_grad": _conv_transpose,
    "sum_pool_grad": _spread_pool,
    "max_pool": _pool,
    "sum_pool": _pool,
}
