"""The constants that describe the sliding window of a convolution or pooling step."""

from __future__ import annotations

from .steps import Operand, Step


def window_constants(step: Step, images: Operand, results: Operand) -> dict[str, int]:
    pairs = {name: step.attrs[name] for name in ("kernel", "stride", "dilation", "before")}
    pairs |= {"in": list(images.shape[2:]), "out": list(results.shape[2:])}
    constants = {
        f"{name}_{axis}": value for name, pair in pairs.items() for axis, value in zip("hw", pair, strict=True)
    }
    return constants | {"images": images.shape[0], "channels": images.shape[1]}


def window_reach(window: dict[str, int]) -> int:
    """A bound on the coordinates that windows cover, padding included."""
    return max(
        window[f"out_{axis}"] * window[f"stride_{axis}"]
        + window[f"kernel_{axis}"] * window[f"dilation_{axis}"]
        + window[f"before_{axis}"]
        for axis in "hw"
    )
