"""JAX's transforms of functions. The core works on flat lists of tensors; here they are nested again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from .. import _core
from .objects import Context, Tensor, _is_numeric, open_contexts
from .trees import leaves_of, matched, with_leaves

Function = Callable[..., Any]
Handles = Sequence[_core.Tensor]
Result = TypeVar("Result")

# Set while a model is exported for any length. Layers that unroll over time, which runs faster, then use `scan`.
rolls_loops: ContextVar[bool] = ContextVar("rolls_loops", default=False)


@contextlib.contextmanager
def rolled_loops(rolls: bool) -> Iterator[None]:
    token = rolls_loops.set(rolls)
    try:
        yield
    finally:
        rolls_loops.reset(token)


class _Call:
    """One use of a transform: its name, for errors, and its context."""

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context = name, context

    def handle(self, what: str, value: Any, like: _core.Tensor | None = None) -> _core.Tensor:
        """An array becomes a constant. A Python number takes the dtype of `like` if it fits."""
        if isinstance(value, Tensor):
            if value.context is not self.context:
                raise _core.ContextMismatchError(f"{self.name}: {value._handle} belongs to a different context")
            return value._handle
        if isinstance(value, int | float) and not isinstance(value, np.generic):
            return _core.operand(like, value) if like else self.context.full((), value)._handle
        if not hasattr(value, "__array__") or not _is_numeric(value):
            raise TypeError(f"{self.name}: {what} must hold tensors, arrays or numbers, not {type(value).__name__}")
        return self.context.constant(value)._handle

    def handles(self, what: str, tree: Any) -> list[_core.Tensor]:
        return [self.handle(what, leaf) for leaf in leaves_of(tree)]

    def tree(self, form: Any, handles: Handles) -> Any:
        return with_leaves(form, map(self.context._wrap, handles))

    def pair(self, result: Any, parts: str) -> Sequence[Any]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            given = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise TypeError(f"{self.name}: the function must return a pair ({parts}), not {given}")
        return result


def _calling(name: str, arguments: Any, build: Callable[[_Call], Result]) -> Result:
    """Without a tensor among the arguments, only trying shows which context the function's own tensors are in."""
    known = [leaf.context for leaf in leaves_of(arguments) if isinstance(leaf, Tensor)]
    *others, last = known[:1] or open_contexts() or [Context()]
    for context in others:
        with contextlib.suppress(_core.ContextMismatchError):
            return build(_Call(name, context))
    return build(_Call(name, last))


def _check_callable(name: str, function: object) -> None:
    if not callable(function):
        raise TypeError(f"{name}: expected a function, not {type(function).__name__}")


def _like(original: Function, name: str) -> Callable[[Function], Function]:
    """Gives a transformed function the name and the docstring of its original, and none of a module's attributes."""
    _check_callable(name, original)
    return functools.wraps(original, updated=())


def _integer(label: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{label} must be an integer, not {value!r}")
    if abs(int(value)) >= 2**62:
        raise ValueError(f"{label} cannot be {value}")
    return int(value)


def _axis_moved(label: str, x: _core.Tensor, axis: Any, to_front: bool) -> _core.Tensor:
    if not -len(x.shape) <= _integer(f"vmap: each of {label}", axis) < len(x.shape):
        raise ValueError(f"vmap: {label} names axis {axis}, which {x} does not have")
    return _core.moveaxis(x, axis, 0) if to_front else _core.moveaxis(x, 0, axis)


def _common_size(call: _Call, stacks: Handles, keyword: str, given: int | None) -> int:
    if given is None and not stacks:
        raise ValueError(f"{call.name}: it has no tensor to go through, so it needs {keyword}")
    if scalars := [x for x in stacks if not x.shape]:
        raise ValueError(f"{call.name}: {scalars[0]} has no axis to go through")
    sizes = [x.shape[0] for x in stacks] + ([] if given is None else [_integer(f"{call.name}: {keyword}", given)])
    if len(set(sizes)) > 1:
        also = "" if given is None else f", the last of them {keyword}"
        raise ValueError(f"{call.name}: the axes to go through must have one size, and they have {sizes}{also}")
    return sizes[0]


def vmap(fun: Function, in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None) -> Function:
    """Turns a function of one example into one of a batch, as if it were called on each and the results stacked.

    `in_axes` says which axis of each argument has the examples, or None to pass it as it is, and `out_axes` where they
    go in the results. Either is one value for all, or nested like what it describes. Keywords are mapped along axis 0.
    """

    def build(arguments: tuple[Any, ...], keywords: dict[str, Any], call: _Call) -> Any:
        axes = matched("vmap: in_axes", arguments, in_axes, spreads=True) + [0] * len(leaves_of(keywords))
        leaves = leaves_of((arguments, keywords))
        places = [place for place, axis in enumerate(axes) if axis is not None]
        batches = [_axis_moved("in_axes", call.handle("a mapped argument", leaves[i]), axes[i], True) for i in places]
        size = _common_size(call, batches, "axis_size", axis_size)
        returned: list[Any] = []

        def of_one(examples: Handles) -> Handles:
            given = dict(zip(places, map(call.context._wrap, examples), strict=True))
            for place, leaf in enumerate(leaves):
                if place not in given:
                    given[place] = call.context.constant(leaf) if isinstance(leaf, np.ndarray) else leaf
            positional, named = with_leaves((arguments, keywords), (given[place] for place in range(len(leaves))))
            returned.append(fun(*positional, **named))
            return call.handles("the result", returned[0])

        results = _core.vmap(call.context._handle, of_one, batches, size)
        outputs = []
        targets = matched("vmap: out_axes", returned[0], out_axes, spreads=True)
        for (value, has_batch), axis in zip(results, targets, strict=True):
            if axis is None and has_batch:
                raise ValueError(f"vmap: out_axes is None for {value}, which differs from one example to the next")
            if axis is not None and not has_batch:
                value = _core.broadcast_to(value, (size, *value.shape))
            outputs.append(value if axis is None else _axis_moved("out_axes", value, axis, False))
        return call.tree(returned[0], outputs)

    @_like(fun, "vmap")
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        return _calling("vmap", (arguments, keywords), functools.partial(build, arguments, keywords))

    return mapped


class _Differentiated:
    """A function of nested arguments as one of a flat list, which keeps what it returned."""

    def __init__(self, call: _Call, function: Function, form: Any, has_aux: bool) -> None:
        self._call, self._function, self._form, self._has_aux = call, function, form, has_aux

    def __call__(self, variables: Handles) -> Handles:
        self.result = self._function(self._call.tree(self._form, variables))
        if self._has_aux:
            self.result, self.aux = self._call.pair(self.result, "output, aux")
        return self._call.handles("the result", self.result)


def jvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and its derivative in the direction of `tangents`, which are nested and typed like `primals`.

    With `has_aux`, `fun` returns (output, aux), and aux comes third, as it is.
    """
    _check_callable("jvp", fun)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        kinds = f"{type(primals).__name__} and {type(tangents).__name__}"
        raise TypeError(f"jvp: primals and tangents must be tuples or lists with an item per argument, not {kinds}")

    def build(call: _Call) -> tuple[Any, ...]:
        points = call.handles("primals", primals)
        pairs = zip(matched("jvp: tangents", primals, tangents), points, strict=True)
        directions = [call.handle("tangents", tangent, point) for tangent, point in pairs]
        flat = _Differentiated(call, lambda arguments: fun(*arguments), primals, has_aux)
        results = _core.jvp(call.context._handle, flat, points, directions)
        value, derivative = call.tree((flat.result, flat.result), results)
        return (value, derivative, flat.aux) if has_aux else (value, derivative)

    return _calling("jvp", (primals, tangents), build)


def _jacobian(name: str, fun: Function, argnums: int | Sequence[int], has_aux: bool) -> Function:
    is_several = isinstance(argnums, tuple | list)
    numbers = [_integer(f"{name}: each of argnums", each) for each in leaves_of(argnums) or [argnums]]

    def build(arguments: tuple[Any, ...], keywords: dict[str, Any], call: _Call) -> Any:
        if not all(-len(arguments) <= number < len(arguments) for number in numbers):
            raise TypeError(f"{name}: argnums is {argnums}, but the call has {len(arguments)} positional arguments")
        places = [number % len(arguments) for number in numbers]
        if len(set(places)) < len(places):
            raise ValueError(f"{name}: argnums {argnums} names an argument twice")
        chosen = tuple(arguments[place] for place in places)

        def of_chosen(values: tuple[Any, ...]) -> Any:
            given = dict(enumerate(arguments)) | dict(zip(places, values, strict=True))
            return fun(*given.values(), **keywords)

        flat = _Differentiated(call, of_chosen, chosen, has_aux)
        blocks = _core.jacobian(call.context._handle, flat, call.handles("an argument in argnums", chosen))
        result = with_leaves(flat.result, (call.tree(chosen if is_several else chosen[0], row) for row in blocks))
        return (result, flat.aux) if has_aux else result

    @_like(fun, name)
    def derivative(*arguments: Any, **keywords: Any) -> Any:
        return _calling(name, (arguments, keywords), functools.partial(build, arguments, keywords))

    return derivative


def jacobian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the derivative of each result of `fun` with respect to the arguments `argnums`.

    Each block has the axes of the result and then those of the argument, and the blocks are nested in that order too.
    With `has_aux`, `fun` returns (output, aux), and the new function (jacobian, aux).
    """
    return _jacobian("jacobian", fun, argnums, has_aux)


def hessian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The `jacobian` of the `jacobian`."""
    return _jacobian("hessian", _jacobian("hessian", fun, argnums, has_aux), argnums, has_aux)


class _CarryWidens(Exception):
    """A Python number in `init` has become another dtype, so the step has to be built again."""


def scan(f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """A loop of `carry, y = f(carry, x)` over axis 0 of `xs`. Returns the last carry, and the ys stacked.

    `f` is called once, and its graph is planned once. The carry keeps its form, shapes and dtypes. Without `xs`,
    `f` gets None `length` times. With `reverse` the steps run backwards, and each y stays in the place of its x.
    """
    _check_callable("scan", f)

    def build(call: _Call) -> tuple[Any, Any]:
        starts, stacks = call.handles("init", init), call.handles("xs", xs)
        steps = _common_size(call, stacks, "length", length)
        returned: list[Any] = []
        numbers = {place: leaf for place, leaf in enumerate(leaves_of(init)) if type(leaf) in (int, float)}

        def step(arguments: Handles) -> Handles:
            carry, y = call.pair(f(*call.tree((init, xs), arguments)), "carry, y")
            returned[:] = [y]
            pairs = zip(matched("scan: the carry", init, carry), starts, strict=True)
            carries = [call.handle("the carry", value, start) for value, start in pairs]
            changed = [place for place in numbers if carries[place].dtype != starts[place].dtype]
            for place in changed:
                starts[place] = _core.operand(carries[place], numbers.pop(place))
            if changed:
                raise _CarryWidens
            return carries + call.handles("y", y)

        while True:
            with contextlib.suppress(_CarryWidens):
                results = _core.scan(call.context._handle, step, starts, stacks, steps, bool(reverse))
                last, ys = call.tree((init, returned[0]), results)
                return last, ys

    return _calling("scan", (init, xs), build)


def custom_gradient(fun: Function) -> Function:
    """A decorator for a function that returns (result, rule). The new function returns only the result.

    `rule` takes the result's gradient and returns a tuple with one gradient, or None, for each positional argument. It
    may close over what `fun` has computed. Keywords are passed as they are.
    """
    name = str(getattr(fun, "__name__", type(fun).__name__))

    def build(arguments: tuple[Any, ...], keywords: dict[str, Any], call: _Call) -> Any:
        inputs = call.handles("an argument", arguments)
        returned: list[Any] = []
        form = with_leaves(arguments, range(len(inputs)))

        def forward(variables: Handles) -> tuple[Handles, Function]:
            result, rule = call.pair(fun(*call.tree(form, variables), **keywords), "result, rule")
            _check_callable(f"{name}: for its rule", rule)
            returned[:] = [with_leaves(result, range(len(leaves_of(result))))]

            def backward(incoming: Handles) -> Handles:
                gradients = rule(call.tree(result, incoming))
                # One argument needs no tuple around its gradient.
                if len(form) == 1 and not (isinstance(gradients, tuple) and len(gradients) == 1):
                    gradients = (gradients,)
                pairs = zip(matched(f"{name}: the gradients", form, gradients), variables, strict=True)
                return [_core.NO_TENSOR if g is None else call.handle("the gradients", g, x) for g, x in pairs]

            return call.handles("the result", result), backward

        results = _core.apply_with_rule(call.context._handle, name, forward, inputs)
        return call.tree(returned[0], results)

    @_like(fun, "custom_gradient")
    def with_rule(*arguments: Any, **keywords: Any) -> Any:
        return _calling(name, arguments, functools.partial(build, arguments, keywords))

    return with_rule
