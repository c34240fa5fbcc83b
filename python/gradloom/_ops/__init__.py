"""Typed wrappers of the core's ops, by family. Every public function that a family defines is part of `gradloom`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .contraction import *  # noqa: F403
    from .elementwise import *  # noqa: F403
    from .losses import *  # noqa: F403
    from .neural import *  # noqa: F403
    from .reductions import *  # noqa: F403
    from .resampling import *  # noqa: F403
    from .sampling import *  # noqa: F403
    from .shapes import *  # noqa: F403
    from .vectors import *  # noqa: F403
    from .volumes import *  # noqa: F403
    from .windows import *  # noqa: F403
else:
    import functools

    from .._frontend import blames_arguments
    from . import (
        contraction,
        elementwise,
        losses,
        neural,
        reductions,
        resampling,
        sampling,
        shapes,
        vectors,
        volumes,
        windows,
    )

    __all__ = []
    _blaming = functools.cache(blames_arguments)  # An op with two names stays one function.
    for _family in (
        contraction,
        elementwise,
        losses,
        neural,
        reductions,
        resampling,
        sampling,
        shapes,
        vectors,
        volumes,
        windows,
    ):
        for _name, _op in list(vars(_family).items()):
            if not _name.startswith("_") and getattr(_op, "__module__", None) == _family.__name__:
                if _op.__name__.startswith("_"):  # A variant still has its template's name.
                    _op.__name__ = _op.__qualname__ = _name
                globals()[_name] = vars(_family)[_name] = _blaming(_op)
                __all__.append(_name)
