"""Context, Tensor and Graph. Each hands out the others, so they are one module; their work is done in the core."""

from __future__ import annotations

import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, Protocol, Self, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _core
from .._arrays import Array, IntOrInts, converted, dtype_name, exact, ints, natural_dtype
from .._mappings import is_shared_with_constants
from .._quantized import FORMATS, QuantizedArray
from . import backends
from .blame import blames_arguments
from .indexing import index
from .profile import Profile, StepTime
from .to_dlpack import place_of, to_dlpack

TensorLike = Union["Tensor", ArrayLike]
Axes = IntOrInts | None
Feeds = Mapping[Any, Any]

_A_TENSOR = "a Tensor, which ctx.constant, ctx.param and ctx.input make"


def handle_of(tensor: Tensor) -> _core.Tensor:
    if not isinstance(tensor, Tensor):
        _core.refuse(tensor, _A_TENSOR)
    return tensor._handle


def _is_numeric(value: object) -> bool:
    return bool(np.can_cast(np.asarray(value).dtype, np.float64, "same_kind"))


def _handle_or_number(like: Tensor, value: Any) -> Any:
    """NumPy's scalars count as Python's numbers, and arrays become constants."""
    if isinstance(value, Tensor):
        return value._handle
    if isinstance(value, int | float):
        return value
    if isinstance(value, QuantizedArray):
        return like.context.constant(value)._handle
    if not _is_numeric(array := np.asarray(value)):
        _core.refuse(value, "a Tensor, an array or a number")
    return value.item() if isinstance(value, np.generic) else like.context.constant(array)._handle


def _last_tensor(values: tuple[TensorLike, ...]) -> Tensor:
    for value in reversed(values):
        if isinstance(value, Tensor):
            return value
    _core.refuse(values[-1], _A_TENSOR)  # An op takes its context from one.


def operands(*values: TensorLike) -> list[Tensor]:
    """Arrays become constants in the tensors' context, and numbers take the dtype of the last tensor."""
    like = _last_tensor(values)
    return [value if isinstance(value, Tensor) else like.context._wrap(beside(like, value)) for value in values]


def with_indices(x: TensorLike, indices: TensorLike) -> list[Tensor]:
    """Like `operands`, but a number stays of its own kind."""
    return operands(x, np.asarray(indices) if isinstance(indices, int | float | np.generic) else indices)


def beside(like: Tensor, value: TensorLike) -> _core.Tensor:
    return _core.operand(handle_of(like), _handle_or_number(like, value))


def optional(like: Tensor, value: TensorLike | None) -> _core.Tensor:
    return _core.NO_TENSOR if value is None else beside(like, value)


def call(function: Callable[..., _core.Tensor], x: Tensor, *arguments: object) -> Tensor:
    """Applies one of the core's ops to `x`. The bindings convert the other arguments."""
    result = function(handle_of(x), *arguments)
    return x.context._wrap(result)


def elementwise(name: str, *values: TensorLike) -> Tensor:
    like = _last_tensor(values)
    return like.context._wrap(_core.elementwise(name, like._handle, [_handle_or_number(like, x) for x in values]))


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, TensorLike], Tensor]:
    def method(self: Tensor, other: TensorLike) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        return elementwise(name, other, self) if reflected else elementwise(name, self, other)

    return method


class Tensor:
    """A value in a graph. Ops only describe a computation; a graph, or `numpy()`, carries it out."""

    __slots__ = ("__weakref__", "_handle", "context")
    __array_ufunc__ = None  # Makes `array + tensor` a tensor.

    def __init__(self, context: Context, handle: _core.Tensor) -> None:
        self.context = context
        self._handle = handle

    @property
    def shape(self) -> tuple[int, ...]:
        return self._handle.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._handle.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str | None:
        return self._handle.name or None

    @name.setter
    def name(self, name: str | None) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"a tensor's name must be a string, not {type(name).__name__}")
        self._handle.name = (name or "").encode()  # type: ignore[assignment]

    @property
    def requires_grad(self) -> bool:
        """Whether backward graphs that are built from now on train this parameter."""
        return self._handle.trainable

    @requires_grad.setter
    def requires_grad(self, trainable: bool) -> None:
        self._handle.trainable = bool(trainable)

    @property
    def grad(self) -> Tensor:
        """Where backward graphs put this parameter's gradient. It starts as zeros."""
        return self.context._wrap(self._handle.accumulator())

    def numpy(self) -> Array:
        """A copy of the value, computed now if this is not a leaf."""
        return self._handle.read()

    @blames_arguments
    def get(self, offset: int, count: int) -> Array:
        """`count` elements of a leaf from `offset` on, in row-major order."""
        return self._handle.read_part(_core.integer(offset), _core.integer(count))

    @blames_arguments
    def set(self, data: TensorLike, offset: int | None = None) -> None:
        """Overwrites a leaf with an array or with a tensor of any context.

        With `offset`, the data may have any shape, and replaces the elements from there on in row-major order.
        """
        if self._handle.op == "constant":
            raise ValueError(f"{self._handle} is a constant; use ctx.input, param or state for a value that changes")
        if offset is None:
            self._write(data)
        else:
            self._handle.write(converted(data, self._handle), _core.integer(offset))

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError(f"only a tensor of one element is a Python number, not {self._handle}")
        return self.numpy().item()

    def astype(self, dtype: DTypeLike) -> Tensor:
        return call(_core.astype, self, dtype_name(dtype))

    @blames_arguments
    def reshape(self, *shape: IntOrInts) -> Tensor:
        return call(_core.reshape, self, [size for part in shape for size in ints(part)])

    @blames_arguments
    def transpose(self, *axes: IntOrInts) -> Tensor:
        """As NumPy's: the axes in their new order, or reversed if none are given."""
        order = [axis for part in axes for axis in ints(part)] if axes else list(range(self.ndim))[::-1]
        return call(_core.permute_dims, self, order)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return call(_core.swapaxes, self, -2, -1)

    @blames_arguments
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.sum, self, axis, keepdims)

    @blames_arguments
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.mean, self, axis, keepdims)

    @blames_arguments
    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.max, self, axis, keepdims)

    @blames_arguments
    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call(_core.min, self, axis, keepdims)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return self ^ {"bool": True, "uint8": 255}.get(self.dtype.name, -1)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return call(_core.matmul, *operands(self, other))

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return call(_core.matmul, *operands(other, self))

    def __getitem__(self, key: object) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        return call(index, self, [part._handle if isinstance(part, Tensor) else part for part in parts])

    def __setitem__(self, key: object, value: object) -> None:
        raise TypeError("a tensor cannot be changed in part: use gl.where or gl.scatter, or set() on a leaf")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._handle} has no axes, so it has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError(f"{self._handle} has no truth value: use gl.where, or item() for its value now")

    def __index__(self) -> NoReturn:
        raise TypeError(
            f"the tensor {self._handle} cannot be a slice bound, a size or a count, as shapes are fixed when a graph "
            "is built: use int(tensor) for the value that it has now, or gl.take to pick by values that change"
        )

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor's value is copied out; use np.from_dlpack to share a leaf's memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return to_dlpack(self._handle, self.context._device, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return place_of(self.context._device)

    def __repr__(self) -> str:
        return f"Tensor({self._handle}, op={self._handle.op!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        """Parameters and state get memory of their own, in the same context. What cannot change is shared."""
        if self._handle.op in ("param", "state"):
            return _restored(*self._description())
        self._refuse_if_it_reads("param", "state")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._handle.op not in ("param", "state"):
            self._refuse_if_it_reads("param", "state", "input")
        return _restored, self._description()

    def _description(self) -> tuple[Context, str, Array | QuantizedArray, str | None, bool]:
        handle, role = self._handle, self._handle.op if self._handle.op in ("param", "state") else "constant"
        if handle.op != "dequantize":
            return self.context, role, self.numpy(), self.name, self.requires_grad
        blocks = QuantizedArray(handle.inputs[0].read(), list(FORMATS)[handle.attrs["format"]])
        return self.context, role, blocks, self.name, False

    def _refuse_if_it_reads(self, *roles: str) -> None:
        for node in _core.topological_order([self._handle]):
            if node.op in roles:
                raise TypeError(
                    f"cannot copy or pickle {self._handle}, as it follows the {node.op} {node}: compute it in "
                    "`forward` without keeping it, or copy only the weights with `state_dict` and `load_state_dict`"
                )

    def _write(self, data: TensorLike) -> None:
        self._handle.write(exact(data, self._handle), 0)


# Pickles name this function and `_context_for`, so both keep their names and arguments.
def _restored(context: Context, role: str, data: Array | QuantizedArray, name: str | None, trainable: bool) -> Tensor:
    tensor = context.constant(data, name=name) if role == "constant" else context._filled(role, data, None, name)
    if role == "param":
        tensor.requires_grad = trainable
    return tensor


def _as_dict(feeds: Feeds | None) -> dict[Any, Any]:
    if not isinstance(feeds, Mapping | None):
        raise TypeError(f"feeds must map tensors or their names to arrays, and cannot be a {type(feeds).__name__}")
    return dict(feeds or ())


def _value_for(target: Tensor, value: TensorLike) -> _core.Tensor:
    if isinstance(value, Tensor):
        return value._handle
    constant = target.context.constant(converted(value, target._handle))
    return _core.broadcast_to(constant._handle, target.shape)


class Optimizer(Protocol):
    """What a graph needs of those in `gradloom.optim`."""

    _handle: _core.Optimizer

    def _rule(
        self, context: Context, param: _core.Tensor, weight: _core.Tensor, grad: _core.Tensor, step: _core.OptimizerStep
    ) -> _core.Tensor: ...


class Graph:
    """Tensors to compute and leaves to update, planned on the first run. Methods that derive a graph leave this one
    as it is."""

    def __init__(self, context: Context, handle: _core.Graph) -> None:
        self.context = context
        self._handle = handle

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs that it uses, in the order in which they were made."""
        return tuple(self.context._wrap(node) for node in self._handle.saved_nodes() if node.op == "input")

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
    def backward(self, loss: Tensor, accumulate: bool = False, memory_budget: float | None = None) -> Graph:
        """A copy that also overwrites, or adds to, `p.grad` for each trainable parameter that `loss` depends on.

        With `memory_budget`, it and the graphs derived from it recompute values to keep `arena_bytes` within that
        many bytes. If that is too few, the first use raises MemoryError with the least that would do.
        """
        if isinstance(memory_budget, float | np.floating) and not math.isnan(memory_budget):
            memory_budget = int(max(min(float(memory_budget), 2**62), -1))
        budget = None if memory_budget is None else _core.integer(memory_budget)
        return Graph(self.context, self._handle.backward(handle_of(loss), bool(accumulate), budget))

    def optimize(self, optimizer: Optimizer) -> Graph:
        """A copy of a backward graph that also takes one step. If it accumulates, it then clears `p.grad`; if not,
        it leaves `p.grad` alone."""
        if not isinstance(getattr(optimizer, "_handle", None), _core.Optimizer):
            raise TypeError(f"optimize: expected an optimizer from gradloom.optim, not {optimizer!r}")
        return Graph(self.context, optimizer._handle.optimize(self._handle, partial(optimizer._rule, self.context)))

    def zero_grad(self) -> None:
        self._handle.zero_grad()

    def reset_optimizer(self) -> None:
        """Clears the moments and step counts of this graph's parameters."""
        self._handle.reset_optimizer()

    @blames_arguments
    def profile(self, feeds: Feeds | None = None, repeats: int = 5) -> Profile:
        """The median time of each step. Parameters and state are left as they were."""
        self._feed(feeds)
        steps = self._handle.profile(_core.integer(repeats))
        return Profile(StepTime(name, tuple(shape), seconds) for name, shape, seconds in steps)

    @blames_arguments
    def find_nan(self, feeds: Feeds | None = None) -> Tensor | None:
        """The first tensor that a run would find a NaN in. Parameters and state are left as they were."""
        self._feed(feeds)
        handle = self._handle.first_nan()
        return self.context._wrap(handle) if handle else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph and the values of its leaves as one GGUF file, for `load_graph`. Its inputs need names."""
        from .._files import naming

        with naming(path):
            self._handle.save(path)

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
    wanted = [tensors] if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable) else tensors
    gradients = _core.grad(handle_of(scalar), [handle_of(tensor) for tensor in wanted])
    return list(map(scalar.context._wrap, gradients))


def load_graph(ctx: Context, path: str | os.PathLike[str]) -> Graph:
    """The graph that `Graph.save` wrote, over new leaves that `ctx[name]` finds. A training graph goes on training."""
    from .._files import check_is_model, naming

    if not isinstance(ctx, Context):
        raise TypeError(f"load_graph takes a Context and then a path, not a {type(ctx).__name__}")
    check_is_model(path)
    with naming(path):
        return Graph(ctx, _core.load_graph(ctx._handle, path))


_serials = itertools.count()
_contexts: weakref.WeakValueDictionary[int, Context] = weakref.WeakValueDictionary()


def open_contexts() -> list[Context]:
    """The newest first."""
    alive = [reference() for reference in reversed(_contexts.valuerefs())]
    return [context for context in alive if context and not context._handle.closed]


def _context_for(token: bytes, backend: str, seed: int, fast_math: bool) -> Context:
    """For a pickle: the context that it came from, or else the newest that is open, or else a new one."""
    contexts = sorted(open_contexts(), key=lambda context: context._token != token)
    return contexts[0] if contexts else Context(backend, seed=seed, fast_math=fast_math)


class Context:
    """Owns a backend, its memory, the named tensors and the random state. It grows as needed.

    `threads` defaults to the cores that this process may use. `fast_math` allows Winograd convolution and TF32.
    `tune`, which is "rapid", "normal" or "exhaustive", times the ways to run each product when a graph first runs.
    `tuner_file` keeps the winners, and applies them with or without `tune`.
    """

    @blames_arguments
    def __init__(
        self,
        backend: str = "cpu",
        threads: int | None = None,
        seed: int = 0,
        fast_math: bool = False,
        tune: str | None = None,
        tuner_file: backends.TunerFile = None,
    ) -> None:
        self._backend = backends.canonical_name(backend)
        self._threads = backends.thread_count(threads)
        self._seed = int(seed) if isinstance(seed, int | np.integer) else _core.integer(seed)
        self._fast_math = bool(fast_math)
        core, self._device = backends.open_backend(self._backend, self._threads, self._fast_math, tune, tuner_file)
        self._handle = _core.Context(core, self._seed % 2**64)
        # One Python object per node, so that tensors work as keys and with `is`.
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._token = os.urandom(16)
        _contexts[next(_serials)] = self

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def fast_math(self) -> bool:
        return self._fast_math

    @blames_arguments
    def input(self, shape: IntOrInts, dtype: DTypeLike = "float32", name: str | None = None) -> Tensor:
        """A tensor that is fed to a graph."""
        return self._leaf("input", shape, dtype, name)

    @blames_arguments
    def param(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A trainable copy of `data`. It is float32 unless the data is float16 or bfloat16."""
        array = np.asarray(data)
        return self._filled("param", array, "float32" if dtype is None and array.dtype.kind in "biu" else dtype, name)

    @blames_arguments
    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A copy of `data` that never changes. A QuantizedArray stays quantized, and acts as float32.

        What `gl.load(path, quantized=True)` has mapped is shared, not copied, unless the backend is a GPU.
        """
        if isinstance(data, QuantizedArray) and (dtype is None or dtype_name(dtype) == "float32"):
            tensor = call(_core.dequantize, self.constant(data.blocks), data.dtype)
        elif (view := self._view_to_share(data, dtype)) is not None:
            strides = [stride // view.dtype.itemsize for stride in view.byte_strides]
            handle = self._handle.adopt("constant", view.dtype.name, view.shape, strides, view, view.address, True)
            tensor = self._wrap(handle)
        else:
            return self._filled("constant", data, dtype, name)
        tensor.name = name
        return tensor

    @blames_arguments
    def state(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
        """A copy of `data` that is not trained but may be written, such as a running mean."""
        return self._filled("state", data, dtype, name)

    @blames_arguments
    def full(self, shape: IntOrInts, fill_value: float, dtype: DTypeLike | None = None) -> Tensor:
        """One value, repeated. It takes no memory."""
        if dtype is None and not _is_numeric(fill_value):
            _core.refuse(fill_value, "a number")
        name = natural_dtype(np.asarray(fill_value)) if dtype is None else dtype_name(dtype)
        return self._wrap(_core.full(self._handle, ints(shape), fill_value, name))

    @blames_arguments
    def zeros(self, shape: IntOrInts, dtype: DTypeLike = "float32") -> Tensor:
        return self.full(shape, 0, dtype)

    @blames_arguments
    def ones(self, shape: IntOrInts, dtype: DTypeLike = "float32") -> Tensor:
        return self.full(shape, 1, dtype)

    @blames_arguments
    def arange(
        self, start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
    ) -> Tensor:
        start, stop = (0, start) if stop is None else (start, stop)
        is_whole = all(isinstance(bound, int | np.integer) for bound in (start, stop, step))
        name = ("int64" if is_whole else "float32") if dtype is None else dtype_name(dtype)
        return self._wrap(_core.arange(self._handle, start, stop, step, is_whole, name))

    @blames_arguments
    def random(self, shape: IntOrInts) -> Tensor:
        """Uniform float32 numbers in [0, 1), drawn anew on every run of a graph."""
        return self._wrap(_core.random_uniform(self._handle, ints(shape)))

    @blames_arguments
    def normal(self, shape: IntOrInts) -> Tensor:
        """Standard normal float32 numbers, drawn anew on every run of a graph."""
        radius = elementwise("sqrt", elementwise("log1p", -self.random(shape)) * -2)
        return radius * elementwise("cos", self.random(shape) * math.tau)

    @blames_arguments
    def eye(self, n_rows: int, n_cols: int | None = None, k: int = 0, dtype: DTypeLike = "float32") -> Tensor:
        """Ones on the `k`-th diagonal, and zeros elsewhere."""
        rows, columns = _core.integer(n_rows), _core.integer(n_rows if n_cols is None else n_cols)
        if min(rows, columns) < 0:
            raise ValueError(f"eye: a matrix cannot have {rows} rows and {columns} columns")
        return (self.arange(columns) - self.arange(rows)[:, None] == _core.integer(k)).astype(dtype)

    @blames_arguments
    def graph(self, *outputs: Tensor) -> Graph:
        """A forward graph that computes `outputs`."""
        return Graph(self, _core.Graph(self._handle, [handle_of(output) for output in outputs]))

    def __getitem__(self, name: str) -> Tensor:
        """The live tensor that was last given this name."""
        if isinstance(name, str) and (handle := self._handle.find(name)):
            return self._wrap(handle)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._handle.find(name))

    def close(self) -> None:
        """Frees the memory of all tensors and graphs. Using one afterwards raises ValueError."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Context(backend={self.backend!r}, threads={self.threads}, seed={self.seed}, fast_math={self.fast_math})"
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _context_for, (self._token, self._backend, self._seed, self._fast_math)

    def _wrap(self, handle: _core.Tensor) -> Tensor:
        return self._tensors.setdefault(handle.id, Tensor(self, handle))

    def _leaf(self, role: str, shape: IntOrInts, dtype: DTypeLike, name: str | None) -> Tensor:
        """Zeros, which take no memory until they are written."""
        tensor = self._wrap(self._handle.leaf(role, ints(shape), dtype_name(dtype)))
        tensor.name = name
        return tensor

    def _view_to_share(self, data: ArrayLike, dtype: DTypeLike | None) -> _core.ArrayView | None:
        if self._device is not None or not isinstance(data, np.ndarray) or not is_shared_with_constants(data):
            return None
        wanted = natural_dtype(data) if dtype is None else dtype_name(dtype)
        view = _core.ArrayView.of_array(data)
        return view if data.size and data.dtype.isnative and data.dtype.name == wanted and view.is_dense() else None

    def _filled(self, role: str, data: ArrayLike, dtype: DTypeLike | None, name: str | None) -> Tensor:
        array = np.asarray(data)
        natural = natural_dtype(array)
        tensor = self._leaf(role, array.shape, natural if dtype is None else dtype, name)
        tensor._write(array if dtype is None else array.astype(tensor.dtype, copy=False))
        return tensor
