"""What an update rule reads and writes."""

from __future__ import annotations

from .. import _core
from .._arrays import IntOrInts, ints
from .._frontend import Tensor, blames_arguments, handle_of


class Step:
    """One parameter's part in a step, as `Optimizer.update` gets it. The settings are those of its group."""

    def __init__(self, param: Tensor, handle: _core.OptimizerStep) -> None:
        self.param, self._handle, self._wrap = param, handle, param.context._wrap

    @property
    def count(self) -> Tensor:
        """The parameter's steps, this one included, as a float32 scalar."""
        return self._wrap(self._handle.count())

    def setting(self, name: str) -> Tensor:
        """A scalar that follows the setting from run to run."""
        return self._wrap(self._handle.setting(name))

    def complement(self, name: str) -> Tensor:
        """1 - setting, without the rounding that float32 would give a setting near 1."""
        return self._wrap(self._handle.complement(name))

    def bias_correction(self, name: str) -> Tensor:
        """1 - setting ** count."""
        return self._wrap(self._handle.bias_correction(name))

    def uses(self, name: str) -> bool:
        """False if the setting is 0, which it then has to stay, so that a rule can leave its term out."""
        return self._handle.uses(name)

    def fixed(self, name: str) -> float:
        """The value of a setting that shapes the graph, such as a flag. It then has to stay as it is."""
        return self._handle.fixed(name)

    @blames_arguments
    def state(self, name: str, shape: IntOrInts | None = None) -> Tensor:
        """What the last step stored, or zeros. It is float32, and shaped like the parameter unless `shape` is given."""
        return self._wrap(self._handle.state(name, None if shape is None else ints(shape)))

    @blames_arguments
    def store(self, name: str, value: Tensor) -> Tensor:
        """Keeps `value` for the next step, and returns it."""
        self._handle.store(name, handle_of(value))
        return value

    @blames_arguments
    def average(self, name: str, value: Tensor, decay: str) -> Tensor:
        """Stores and returns the moving average of `value`. The setting `decay` is the share that the old one keeps."""
        old = self.state(name, handle_of(value).shape)
        return self.store(name, old * self.setting(decay) + value * self.complement(decay))
