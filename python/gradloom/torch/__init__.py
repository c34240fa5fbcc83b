"""PyTorch modules in gradloom, and gradloom as a backend of `torch.compile`. Needs the `torch` package."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gl.torch needs PyTorch: pip install 'gradloom[torch]'", name="torch") from error

from ._backend import FallbackWarning, backend
from ._model import Model, load
from ._values import UnsupportedError

__all__ = ["FallbackWarning", "Model", "UnsupportedError", "backend", "load"]
