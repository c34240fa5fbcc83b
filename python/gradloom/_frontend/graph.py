"""Graphs, and gradients as tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _core
from .._arrays import converted, exact
from .blame import blames_arguments
from .tensor import Tensor, TensorLike, handle_of

if TYPE_CHECKING:
    from ..optim import Optimizer
    from .context import Context

Feeds = Mapping[Any, Any]


def _as_dict(feeds: Feeds | None) -> dict[Any, Any]:
    if not isinstance(feeds, Mapping | None):
        raise TypeError(f"feeds must map tensors or their names to arrays, and cannot be a {type(feeds).__name__}")
    return dict(feeds or ())


def _value_for(target: Tensor, value: TensorLike) -> _core.Tensor:
    if isinstance(value, Tensor):
        return value._handle
    constant = target.context.constant(converted(value, target._handle))
    return _core.broadcast_to(constant._handle, target.shape)


class StepTime(NamedTuple):
    """`name` lists the ops that were fused into the step."""

    name: str
    shape: tuple[int, ...]
    seconds: float


class Profile(list[StepTime]):
    """The steps of a graph in order. It prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self)

    def __str__(self) -> str:
        total = self.seconds or 1
        rows = [f"{1e3 * seconds:10.3f} {seconds / total:6.1%}  {shape!s:22} {name}" for name, shape, seconds in self]
        return "\n".join([f"{'ms':>10} {'share':>6}  {'shape':22} step", *rows, f"{1e3 * self.seconds:10.3f} in all"])


class Graph:
    """Tensors to compute and leaves to update, planned on the first run. Methods that derive a graph leave this one
    as it is."""

    def __init__(self, context: Context, handle: _core.Graph) -> None:
        self.context = context
        self._handle = handle

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(map(self.context._wrap, self._handle.outputs))

    @property
    def nodes(self) -> list[Tensor]:
        """Every tensor of the graph, each after those that it is computed from."""
        return list(map(self.context._wrap, self._handle.nodes()))

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters that a backward graph trains, or that a forward graph reads."""
        handles = self._handle.params[::-1] or [node for node in self._handle.nodes() if node.op == "param"]
        return list(map(self.context._wrap, handles))

    @property
    def arena_bytes(self) -> int:
        """The memory for all intermediate values and outputs."""
        return self._handle.arena_bytes()

    def run(self, feeds: Feeds | None = None) -> Any:
        """Writes the feeds, keyed by tensor or name, and runs. Returns a new array, or a tuple for several outputs."""
        return self._handle.run(feeds if type(feeds) is dict else _as_dict(feeds), exact, True)

    def compute(self, feeds: Feeds | None = None) -> None:
        """Runs on the values that the leaves hold, after any feeds, and copies nothing back."""
        if feeds is not None:
            self._handle.run(_as_dict(feeds), exact, False)
        else:
            self._handle.compute()

    def copy(self) -> Graph:
        """The same tensors, with an arena of its own."""
        return self.extend()

    __copy__ = copy

    @blames_arguments
    def extend(self, *outputs: Tensor) -> Graph:
        """A copy with more outputs."""
        return Graph(self.context, self._handle.extended([handle_of(output) for output in outputs]))

    def assign(self, values: Mapping[Tensor, TensorLike]) -> Graph:
        """A copy that also overwrites each leaf with its value. All values are computed before any leaf changes."""
        pairs = [(handle_of(target), _value_for(target, value)) for target, value in _as_dict(values).items()]
        return Graph(self.context, self._handle.assigning(pairs))

    def freeze(self) -> Graph:
        """A copy for inference that keeps the values which its parameters and state have now."""
        return Graph(self.context, self._handle.freezing())

    @blames_arguments
    def backward(self, loss: Tensor, accumulate: bool = False) -> Graph:
        """A copy that also overwrites, or adds to, `p.grad` for each trainable parameter that `loss` depends on."""
        return Graph(self.context, self._handle.backward(handle_of(loss), bool(accumulate)))

    def optimize(self, optimizer: Optimizer) -> Graph:
        """A copy of a backward graph that also takes one step. If it accumulates, it then clears `p.grad`; if not,
        it leaves `p.grad` alone."""
        if not isinstance(getattr(optimizer, "_handle", None), _core.Optimizer):
            raise TypeError(f"optimize: expected an optimizer from gradloom.optim, not {optimizer!r}")
        return Graph(self.context, self._handle.optimize(optimizer._handle))

    def zero_grad(self) -> None:
        self._handle.zero_grad()

    def reset_optimizer(self) -> None:
        """Clears the moments and step counts of this graph's parameters."""
        self._handle.reset_optimizer()

    @blames_arguments
    def profile(self, feeds: Feeds | None = None, repeats: int = 5) -> Profile:
        """The median time of each step. Parameters and state are left as they were."""
        self._feed(feeds)
        return Profile(StepTime(name, tuple(shape), seconds) for name, shape, seconds in self._handle.profile(repeats))

    @blames_arguments
    def find_nan(self, feeds: Feeds | None = None) -> Tensor | None:
        """The first tensor that a run would find a NaN in. Parameters and state are left as they were."""
        self._feed(feeds)
        handle = self._handle.first_nan()
        return self.context._wrap(handle) if handle else None

    def to_dot(self) -> str:
        """The graph in Graphviz's DOT language."""
        return self._handle.to_dot()

    def __str__(self) -> str:
        return self._handle.describe()

    def __repr__(self) -> str:
        return f"Graph({', '.join(map(str, self._handle.outputs))})"

    def _feed(self, feeds: Feeds | None) -> None:
        for key, data in _as_dict(feeds).items():
            leaf = self._handle.leaf_named(key) if isinstance(key, str) else handle_of(key)
            (self.context._wrap(leaf) if isinstance(key, str) else key).set(data)


@blames_arguments
def grad(scalar: Tensor, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """The gradient of `scalar` with respect to each float tensor. These can be differentiated again."""
    wanted = [tensors] if isinstance(tensors, Tensor) else tensors
    gradients = _core.grad(handle_of(scalar), [handle_of(tensor) for tensor in wanted])
    return list(map(scalar.context._wrap, gradients))
