"""LSTM and GRU, unrolled over time.

The ops are arranged for the compiler. Rows are time-major, so one product projects the inputs of all steps and each
step reads a contiguous block of it. Gates are split before they are added, so that they fuse into one kernel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from .._frontend.objects import Context, Tensor, TensorLike, operands
from .._frontend.transforms import rolls_loops, scan
from .._ops.elementwise import sigmoid, tanh
from .._ops.neural import dropout, linear
from .._ops.shapes import concat, expand_dims, split, stack, swapaxes
from ._module import OwningModule
from ._parameters import uniform

# (h, c) for an LSTM and (h,) for a GRU. It is empty while the state is zero, which saves the first step's product.
State = tuple[Tensor, ...]


class _Weights(NamedTuple):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None


class _Recurrent(OwningModule):
    _gates: int
    _state_parts: int
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool

    def __init__(
        self,
        ctx: Context,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError(f"{type(self).__name__}: input_size, hidden_size and num_layers must be at least 1")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{type(self).__name__}: dropout must be from 0 to 1, not {dropout}")
        self._configure(input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional)
        for name, shape in self._shapes():
            setattr(self, name, uniform(ctx, shape, hidden_size))

    @classmethod
    def _over(cls, weights: Sequence[Tensor], *settings: Any) -> Self:
        """A layer that uses these tensors, which are in PyTorch's order. The settings start at `num_layers`."""
        layer = cls.__new__(cls)
        layer._configure(weights[0].shape[1], weights[1].shape[1], *settings)
        vars(layer).update(zip(dict(layer._shapes()), weights, strict=True))
        return layer

    def _configure(
        self, inputs: int, hidden: int, layers: int, bias: bool, batch_first: bool, dropout: float, bidirectional: bool
    ) -> None:
        self.input_size, self.hidden_size, self.num_layers = inputs, hidden, layers
        self.bias, self.batch_first, self.dropout, self.bidirectional = bias, batch_first, dropout, bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)

    def _shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        rows = self._gates * self.hidden_size
        for layer in range(self.num_layers):
            width = self.hidden_size * len(self._directions) if layer else self.input_size
            shapes = [(rows, width), (rows, self.hidden_size), (rows,), (rows,)][: 4 if self.bias else 2]
            for direction in self._directions:
                for name, shape in zip(_Weights._fields, shapes, strict=False):
                    yield f"{name}_l{layer}{direction}", shape

    def _project(self, rows: Tensor, weights: _Weights) -> Tensor:
        raise NotImplementedError

    def _step(self, gates: list[Tensor], state: State, weights: _Weights) -> State:
        raise NotImplementedError

    def _weights(self, layer: int, direction: str) -> _Weights:
        return _Weights._make(getattr(self, f"{name}_l{layer}{direction}", None) for name in _Weights._fields)

    def _unroll(self, input: TensorLike, initial: Sequence[TensorLike]) -> tuple[Tensor, State]:
        name = type(self).__name__
        _, given, *starts = operands(self._weights(0, "").weight_ih, input, *initial)
        is_batched = given.ndim == 3
        if given.ndim not in (2, 3) or given.shape[-1] != self.input_size:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(f"{name}: expected the shape ({axes}, {self.input_size}), not {given._handle}")
        x = (swapaxes(given, 0, 1) if self.batch_first else given) if is_batched else expand_dims(given, 1)
        steps, batch, _ = x.shape
        if not steps:
            raise ValueError(f"{name}: {given._handle} has no steps")
        count = self.num_layers * len(self._directions)
        state_shape = (count, batch, self.hidden_size) if is_batched else (count, self.hidden_size)
        for part in starts:
            if part.shape != state_shape:
                raise ValueError(f"{name}: the initial state must have the shape {state_shape}, not {part._handle}")
        starts = [part.reshape(count, batch, self.hidden_size) for part in starts]

        rows = x.reshape(steps * batch, self.input_size)
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.training:
                rows = dropout(rows, self.dropout)
            sweeps = []
            for direction in self._directions:
                start = tuple(part[len(finals)] for part in starts)
                hidden, final = self._sweep(rows, steps, start, self._weights(layer, direction), bool(direction))
                sweeps.append(hidden)
                finals.append(final)
            rows = concat(sweeps, axis=1) if self.bidirectional else sweeps[0]

        outputs = rows.reshape(steps, batch, rows.shape[1]) if is_batched else rows
        final = tuple(stack(parts).reshape(state_shape) for parts in zip(*finals, strict=True))
        return swapaxes(outputs, 0, 1) if is_batched and self.batch_first else outputs, final

    def _sweep(self, rows: Tensor, steps: int, state: State, weights: _Weights, reverse: bool) -> tuple[Tensor, State]:
        if rolls_loops.get():
            return self._scan(rows, steps, state, weights, reverse)
        order = -1 if reverse else 1
        hidden = []
        for projected in split(self._project(rows, weights), steps)[::order]:
            state = self._step(split(projected, self._gates, axis=1), state, weights)
            hidden.append(state[0])
        return concat(hidden[::order]), state

    def _scan(self, rows: Tensor, steps: int, state: State, weights: _Weights, reverse: bool) -> tuple[Tensor, State]:
        def step(before: State, projected: Tensor) -> tuple[State, Tensor]:
            after = self._step(split(projected, self._gates, axis=1), before, weights)
            return after, after[0]

        batch, size = len(rows) // steps, self.hidden_size
        projected = self._project(rows, weights).reshape(steps, batch, self._gates * size)
        start = state or (rows.context.zeros((batch, size), projected.dtype),) * self._state_parts
        final, hidden = scan(step, start, projected, reverse=reverse)
        return hidden.reshape(len(rows), size), final


class LSTM(_Recurrent):
    """Takes (batch, steps, features) unless `batch_first` is false, and returns `outputs, (h, c)`."""

    _gates, _state_parts = 4, 2

    def forward(
        self, input: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError("LSTM: the initial state must be a pair (h, c)")
        outputs, (h, c) = self._unroll(input, hx or ())
        return outputs, (h, c)

    def _project(self, rows: Tensor, weights: _Weights) -> Tensor:
        weight, _, bias_ih, bias_hh = weights
        return linear(rows, weight, None if bias_ih is None or bias_hh is None else bias_ih + bias_hh)

    def _step(self, gates: list[Tensor], state: State, weights: _Weights) -> State:
        if state:
            recurrent = split(linear(state[0], weights.weight_hh), 4, axis=1)
            gates = [x + h for x, h in zip(gates, recurrent, strict=True)]
        write, keep, candidate, show = gates
        c = sigmoid(write) * tanh(candidate)
        if state:
            c = sigmoid(keep) * state[1] + c
        return sigmoid(show) * tanh(c), c


class GRU(_Recurrent):
    """Takes (batch, steps, features) unless `batch_first` is false, and returns `outputs, h`."""

    _gates, _state_parts = 3, 1

    def forward(self, input: TensorLike, hx: TensorLike | None = None) -> tuple[Tensor, Tensor]:
        outputs, (h,) = self._unroll(input, () if hx is None else (hx,))
        return outputs, h

    def _project(self, rows: Tensor, weights: _Weights) -> Tensor:
        return linear(rows, weights.weight_ih, weights.bias_ih)

    def _step(self, gates: list[Tensor], state: State, weights: _Weights) -> State:
        if state:
            recurrent = linear(state[0], weights.weight_hh, weights.bias_hh)
        else:
            recurrent = gates[0].context.zeros(3 * self.hidden_size) if weights.bias_hh is None else weights.bias_hh
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = gates, split(recurrent, 3, axis=-1)
        keep = sigmoid(x_keep + h_keep)
        new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        return (new + keep * (state[0] - new) if state else new - keep * new,)
