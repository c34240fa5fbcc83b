"""RNN, GRU and LSTM, unrolled. One product projects the inputs of all steps."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from ... import _ops as gl
from ..._frontend import Tensor
from .._program import Node
from .activations import elu, hard_sigmoid, leaky_relu, softsign, thresholded_relu
from .registry import Call, Fixed, Wide, converts

Activation = Callable[[Tensor], Tensor]
State = tuple[Tensor, ...]
Step = Callable[[Tensor, State], State]


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return gl.tanh(x * beta) * alpha


_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "affine": _affine,
    "elu": elu,
    "hardsigmoid": hard_sigmoid,
    "leakyrelu": leaky_relu,
    "relu": gl.relu,
    "scaledtanh": _scaled_tanh,
    "sigmoid": gl.sigmoid,
    "softplus": gl.softplus,
    "softsign": softsign,
    "tanh": gl.tanh,
    "thresholdedrelu": thresholded_relu,
}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _problems(node: Node) -> Iterator[str]:
    for name in node.attributes.get("activations", ()):
        if name.lower() not in _ACTIVATIONS:
            yield f"{node.op} attribute activations={name!r}"


@converts(*_DEFAULTS, check=_problems)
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
    results = []
    for side, is_backward in enumerate(backwards):
        own = functions[side * count : (side + 1) * count]
        gates = [partial(_clipped, function, clip) for function in own[:2]]
        input_bias, state_bias = (None, None) if bias is None else gl.split(bias[side], 2)
        if op == "GRU" and linear_before_reset:
            step: Step = partial(_gru_step_reset_last, r[side], state_bias, gates[0], gates[1])
        else:
            input_bias = None if input_bias is None or state_bias is None else input_bias + state_bias
            if op == "LSTM":
                peeks = None if peepholes is None else gl.split(peepholes[side], 3)
                step = partial(_lstm_step, r[side], peeks, bool(input_forget), gates[0], gates[1], own[2])
            elif op == "GRU":
                step = partial(_gru_step, r[side], gates[0], gates[1])
            else:
                step = partial(_rnn_step, r[side], gates[0])
        start = tuple(state[side] for state in initial)
        results.append(_unrolled(step, gl.linear(x, w[side], input_bias), start, lengths, is_backward))
    y, *finals = zip(*results, strict=True)
    outputs = gl.stack(y, 1)
    return (gl.moveaxis(outputs, 2, 0) if layout else outputs, *(gl.stack(final, layout) for final in finals))


def _bound(names: list[str], alphas: list[float], betas: list[float]) -> list[Activation]:
    """The activations that have an alpha or a beta take them in turn."""
    supplies, functions = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for function in (_ACTIVATIONS[name.lower()] for name in names):
        takes = inspect.signature(function).parameters
        functions.append(
            partial(function, **{key: left.pop(0) for key, left in supplies.items() if left and key in takes})
        )
    return functions


def _clipped(function: Activation, limit: float | None, x: Tensor) -> Tensor:
    return function(x if limit is None else gl.clip(x, -limit, limit))


def _unrolled(step: Step, projected: Tensor, state: State, lengths: Tensor | None, is_backward: bool) -> State:
    """The outputs of all steps, then the last state. Past a sample's length the state stands and the output is 0."""
    outputs = {}
    for time in range(len(projected))[:: -1 if is_backward else 1]:
        after = step(projected[time], state)
        outputs[time] = after[0]
        if lengths is not None:
            is_live = (lengths > time)[:, None]
            outputs[time] = gl.where(is_live, after[0], 0)
            after = tuple(gl.where(is_live, new, old) for new, old in zip(after, state, strict=True))
        state = after
    if lengths is not None:  # As in ONNX Runtime, an empty sample ends with zeros.
        state = tuple(gl.where((lengths > 0)[:, None], part, 0) for part in state)
    return (gl.stack([outputs[time] for time in sorted(outputs)]), *state)


def _rnn_step(r: Tensor, f: Activation, x: Tensor, state: State) -> State:
    return (f(x + gl.linear(state[0], r)),)


def _gru_step(r: Tensor, f: Activation, g: Activation, x: Tensor, state: State) -> State:
    h, cut = state[0], 2 * r.shape[1]
    update, reset = gl.split(f(x[:, :cut] + gl.linear(h, r[:cut])), 2, 1)
    new = g(x[:, cut:] + gl.linear(reset * h, r[cut:]))
    return (new + update * (h - new),)


def _gru_step_reset_last(
    r: Tensor, bias: Tensor | None, f: Activation, g: Activation, x: Tensor, state: State
) -> State:
    (x_update, x_reset, x_new), h = gl.split(x, 3, 1), state[0]
    h_update, h_reset, h_new = gl.split(gl.linear(h, r, bias), 3, 1)
    new = g(x_new + f(x_reset + h_reset) * h_new)
    return (new + f(x_update + h_update) * (h - new),)


def _lstm_step(
    r: Tensor,
    peepholes: list[Tensor] | None,
    is_coupled: bool,
    f: Activation,
    g: Activation,
    squash: Activation,
    x: Tensor,
    state: State,
) -> State:
    h, c = state
    admit, emit, keep, new = gl.split(x + gl.linear(h, r), 4, 1)
    if peepholes:
        admit, keep = admit + peepholes[0] * c, keep + peepholes[2] * c
    admit = f(admit)
    c = (1 - admit if is_coupled else f(keep)) * c + admit * g(new)
    return f(emit + peepholes[1] * c if peepholes else emit) * squash(c), c
