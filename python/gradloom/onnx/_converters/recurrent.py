"""RNN, GRU and LSTM, unrolled. One product projects the inputs of all steps."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from ... import _ops as gl
from ..._frontend import Tensor
from ..._frontend.transforms import rolls_loops, scan
from .._program import Node
from . import activations as _  # noqa: F401  Registers its ops.
from .registry import CONVERTERS, Call, Fixed, Wide, converts

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]

# Besides these, a layer may use the functions of the ops below.
_FORMULAS: dict[str, Any] = {
    "affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: gl.tanh(x * beta) * alpha,
    "tanh": gl.tanh,
}
_OPS = ("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Softplus", "Softsign", "ThresholdedRelu")
_ACTIVATIONS = _FORMULAS | {op.lower(): CONVERTERS[op].function for op in _OPS}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _problem(node: Node) -> str | None:
    unknown = [name for name in node.attributes.get("activations", ()) if name.lower() not in _ACTIVATIONS]
    return f"{node.op} attribute activations={unknown[0]!r}" if unknown else None


@converts(*_DEFAULTS, check=_problem)
def recurrence(
    call: Call,
    x: Wide,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Fixed | None = None,
    initial_c: Fixed | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int | None = None,
    input_forget: Literal[0, 1] = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    op, backwards = call.node.op, [False, True] if direction == "bidirectional" else [direction == "reverse"]
    hidden, count = r.shape[-1], len(_DEFAULTS[op])
    if hidden_size not in (None, hidden) or x.ndim != 3 or r.shape[:-2] != (len(backwards),):
        raise ValueError(f"shapes {x.shape} and {r.shape} do not fit a {direction} layer of size {hidden_size}")
    functions = _bound(activations or _DEFAULTS[op] * 2, activation_alpha or [], activation_beta or [])
    x = gl.swapaxes(x, 0, layout)
    given = [initial_h, initial_c] if op == "LSTM" else [initial_h]
    zeros = call.context.zeros((len(backwards), x.shape[1], hidden), x.dtype)
    initial = [zeros if state is None else gl.swapaxes(state, 0, layout) for state in given]

    def sweep(side: int, is_backward: bool) -> State:
        own, recurrent = functions[side * count : (side + 1) * count], r[side]
        f, g = (partial(_clipped, function, clip) for function in (own * 2)[:2])
        input_bias, state_bias = (None, None) if bias is None else gl.split(bias[side], 2)
        if input_bias is not None and state_bias is not None and not linear_before_reset:
            input_bias = input_bias + state_bias

        def lstm(x: Tensor, h: Tensor, c: Tensor) -> State:
            admit, emit, keep, new = gl.split(x + gl.linear(h, recurrent), 4, 1)
            if peeks := [] if peepholes is None else gl.split(peepholes[side], 3):
                admit, keep = admit + peeks[0] * c, keep + peeks[2] * c
            admit = f(admit)
            c = (1 - admit if input_forget else f(keep)) * c + admit * g(new)
            return f(emit + peeks[1] * c if peeks else emit) * own[2](c), c

        def gru(x: Tensor, h: Tensor) -> State:
            if linear_before_reset:
                x_update, x_reset, x_new = gl.split(x, 3, 1)
                h_update, h_reset, h_new = gl.split(gl.linear(h, recurrent, state_bias), 3, 1)
                update, new = f(x_update + h_update), g(x_new + f(x_reset + h_reset) * h_new)
            else:
                update, reset = gl.split(f(x[:, :-hidden] + gl.linear(h, recurrent[:-hidden])), 2, 1)
                new = g(x[:, -hidden:] + gl.linear(reset * h, recurrent[-hidden:]))
            return (new + update * (h - new),)

        step: Any = {"LSTM": lstm, "GRU": gru}.get(op, lambda x, h: (f(x + gl.linear(h, recurrent)),))
        start = tuple(state[side] for state in initial)
        return _over_time(step, gl.linear(x, w[side], input_bias), start, lengths, is_backward)

    y, *finals = zip(*map(sweep, (0, 1), backwards), strict=True)
    outputs = gl.stack(y, 1)
    return (gl.moveaxis(outputs, 2, 0) if layout else outputs, *(gl.stack(final, layout) for final in finals))


def _bound(names: list[str], alphas: list[float], betas: list[float]) -> list[Activation]:
    """The activations that have an alpha or a beta take them in turn."""
    supplies, functions = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for function in (_ACTIVATIONS[name.lower()] for name in names):
        takes = inspect.signature(function).parameters
        settings = {key: left.pop(0) for key, left in supplies.items() if left and key in takes}
        functions.append(partial(function, **settings))
    return functions


def _clipped(function: Activation, limit: float | None, x: Tensor) -> Tensor:
    return function(x if limit is None else gl.clip(x, -limit, limit))


def _over_time(step: Any, projected: Tensor, state: State, lengths: Tensor | None, is_backward: bool) -> State:
    """The outputs of all steps, then the last state. Past a sample's length the state stands and the output is 0."""

    def advance(before: State, now: tuple[Tensor, Tensor | int]) -> tuple[State, Tensor]:
        after = step(now[0], *before)
        if lengths is None:
            return after, after[0]
        is_live = (lengths > now[1])[:, None]
        kept = tuple(gl.where(is_live, new, old) for new, old in zip(after, before, strict=True))
        return kept, gl.where(is_live, after[0], 0)

    if rolls_loops.get():
        state, stacked = scan(
            advance, state, (projected, projected.context.arange(len(projected))), reverse=is_backward
        )
    else:
        outputs = {}
        for time in range(len(projected))[:: -1 if is_backward else 1]:
            state, outputs[time] = advance(state, (projected[time], time))
        stacked = gl.stack([outputs[time] for time in sorted(outputs)])
    if lengths is not None:  # As in ONNX Runtime, an empty sample ends with zeros.
        state = tuple(gl.where((lengths > 0)[:, None], part, 0) for part in state)
    return (stacked, *state)
