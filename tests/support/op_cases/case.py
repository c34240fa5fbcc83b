"""What a row of the table is made of."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import gradloom as gl
import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

FLOATS = ("float32", "float16", "bfloat16")
DTYPES = (*FLOATS, "int64", "int32", "uint8", "bool")


class _Late:
    """A module that is imported when it is first used."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        return getattr(importlib.import_module(self._name), attribute)


torch, F = _Late("torch"), _Late("torch.nn.functional")


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator], np.ndarray]
    dtype: str = "float32"
    has_gradient: bool = True


def normal(*shape, mean=0.0, std=1.0, **more):
    return Operand(shape, lambda rng: rng.normal(mean, std, shape), **more)


def uniform(low, high, *shape, **more):
    return Operand(shape, lambda rng: rng.uniform(low, high, shape), **more)


def positive(*shape, **more):
    return uniform(0.5, 2, *shape, **more)


def whole(low, high, *shape, dtype="int64", **more):
    """Whole numbers in [low, high), which as floats give ties."""
    return Operand(shape, lambda rng: rng.integers(low, high, shape), dtype, **more)


def mask(*shape):
    return whole(0, 2, *shape, dtype="bool")


def sample(dtype, *shape):
    """Small values of any dtype, none of them negative unless the dtype has a sign."""
    if dtype in FLOATS:
        return normal(*shape, std=3, dtype=dtype)
    return whole(-9 if dtype.startswith("int") else 0, 2 if dtype == "bool" else 10, *shape, dtype=dtype)


def given(values, dtype="float32", **more):
    values = np.asarray(values)
    return Operand(values.shape, lambda _: values, dtype, **more)


@dataclass(frozen=True)
class Case:
    """`ours` and `theirs` take one tensor per operand, and return a tensor or several.

    An error may be `tolerance` times the wanted value plus the array's typical size, or plus `floor` if that is given.
    A case is `generic` if it still makes sense with its operands rounded to 16 bits or repeated along an axis.
    """

    op: str
    label: str
    operands: tuple[Operand, ...]
    ours: Callable
    theirs: Callable
    gradients: bool = True
    second_derivatives: bool = False
    generic: bool = True
    tolerance: float = 1e-5
    floor: float | None = None

    @property
    def id(self):
        shapes = ",".join(
            ("x".join(map(str, operand.shape)) or "scalar")
            + ("" if operand.dtype == "float32" else f":{operand.dtype}")
            for operand in self.operands
        )
        return "-".join(filter(None, [self.op, shapes, self.label])).replace(" ", "")

    @property
    def size(self):
        return sum(math.prod(operand.shape) for operand in self.operands)


def row(op, operands, theirs, arguments=None, *, ours=None, label="", **more):
    """Unless `ours` is given, it is `gl.<op>(*tensors, **arguments)`. `theirs` also gets the arguments."""
    arguments = arguments or {}
    function = ours or getattr(gl, op)
    return Case(
        op,
        ",".join(filter(None, [label, *(f"{name}={value}" for name, value in arguments.items())])),
        tuple(operands),
        lambda *tensors: function(*tensors, **arguments),
        lambda *tensors: theirs(*tensors, **arguments),
        **more,
    )


def named(module, name):
    """PyTorch's function of this name, not looked up before it is called."""
    return lambda *tensors, **arguments: getattr(module, name)(*tensors, **arguments)


def by_numpy(function):
    """Lets PyTorch follow a NumPy function that only moves elements, by applying it to their positions."""

    def theirs(x, *more, **arguments):
        positions = function(np.arange(x.numel()).reshape(x.shape), *more, **arguments)
        parts = positions if isinstance(positions, list | tuple) else [positions]
        return [x.reshape(-1)[torch.tensor(np.array(part))] for part in parts]

    return theirs
