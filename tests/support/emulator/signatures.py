"""Holds the emulator's stand-ins to CuPy's own names and signatures."""

import functools
import inspect
import re


@functools.cache
def real_parameters(real):
    """(name, whether it has a default) for each parameter, read from the signature that Cython puts in a docstring."""
    line = (real.__doc__ or "").partition("\n")[0]
    if not (match := re.fullmatch(r"[\w.]+\((.*)\)(?: -> .*)?", line)):
        parameters = inspect.signature(real).parameters.values()
        return [(each.name, each.default is not each.empty) for each in parameters if each.name != "self"]
    pieces = [piece.strip() for piece in match[1].split(",") if piece.strip() not in ("", "self", "*")]
    return [(piece.partition("=")[0].split()[-1], "=" in piece) for piece in pieces]


def like(real):
    """Marks a stand-in for `real`. Its parameters must be the first of the real ones, and all that are required."""

    def checked(fake):
        names = [name for name in inspect.signature(fake).parameters if name != "self"]
        wanted = real_parameters(real)
        assert names == [name for name, _ in wanted[: len(names)]], f"{fake} has {names}, and CuPy has {wanted}"
        assert all(has_default for _, has_default in wanted[len(names) :]), f"{fake} lacks some of {wanted}"
        return fake

    return checked


class Module:
    """A stand-in for a module. Constants and exception types are the real ones, and other names must be given."""

    def __init__(self, real, **fakes):
        self._real = real
        for name, fake in fakes.items():
            original = getattr(real, name)
            setattr(self, name, like(original)(fake) if inspect.isroutine(fake) else fake)

    def __getattr__(self, name):
        value = getattr(self._real, name)
        assert isinstance(value, int) or (isinstance(value, type) and issubclass(value, Exception)), name
        return value
