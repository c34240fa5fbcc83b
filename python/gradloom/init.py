"""Initializers. They are seeded by the context, and give the same values on every backend."""

from __future__ import annotations

from ._frontend import Tensor, blames_arguments, handle_of

__all__ = ["normal", "uniform"]


@blames_arguments
def uniform(tensor: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Fills a float leaf from [low, high), and returns it."""
    _writable(tensor)._handle.fill_uniform(low, high)
    return tensor


@blames_arguments
def normal(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fills a float leaf from a normal distribution, and returns it."""
    _writable(tensor)._handle.fill_normal(mean, std)
    return tensor


def _writable(tensor: Tensor) -> Tensor:
    if handle_of(tensor).op == "constant":
        raise ValueError(f"{tensor._handle} is a constant, so it cannot be initialized")
    return tensor
