"""The backend's side of the tuner: the ways to run a product, and their times."""

from __future__ import annotations

from typing import Any, TypeVar

from .._core import KernelStep
from .._tuner import Choice, Knob
from . import products, tiling
from .driver import Driver
from .jobs import FAULT, SCRATCH, Lowering
from .products import Method
from .schedule import Launch

Value = TypeVar("Value")


class Trial:
    """One product, on operands of its own, so that timing it touches no tensor."""

    def __init__(self, step: KernelStep, driver: Driver, tf32: bool) -> None:
        self._step, self._driver, self._tf32 = step, driver, tf32
        self._problem = problem = products.implicit_gemm(step)[1]
        self.multiply_adds = problem.batches * problem.m * problem.n * problem.k
        shapes = " by ".join("x".join(map(str, operand.shape)) for operand in step.inputs)
        window = (f"{name} {step.attrs[name]}" for name in ("stride", "dilation", "before") if name in step.attrs)
        details = (f"{name} {int(value)}" for name, value in problem._asdict().items())
        kernels = "kernels " + " or ".join(products.kernels_for(step, problem))
        self.key = ", ".join(
            [f"{step.op}{' with an epilogue' * bool(step.epilogue)}: {shapes}", *window, *details, kernels]
        )
        self._memory: list[object] = []
        self._launches: dict[Method, list[Launch]] = {}
        self._addresses: dict[Method, list[int]] = {}
        self._graphs: dict[tuple[Method, int], object] = {}
        self._buffers: list[int] = []

    def knobs(self, choice: Choice) -> list[Knob]:
        return self._resolve(choice)[1]

    def method(self, choice: Choice) -> Method:
        return self._resolve(choice)[0]

    def describe(self, choice: Choice) -> str:
        return str(self.method(choice))

    def _resolve(self, choice: Choice) -> tuple[Method, list[Knob]]:
        knobs: list[Knob] = []

        def pick(name: str, options: list[Value]) -> Value:
            """The first option is the cost model's."""
            value: Value = choice[name] if choice.get(name) in options else options[0]
            knobs.append((name, list(dict.fromkeys([value, *options]))))
            return value

        if (kernel := pick("kernel", products.kernels_for(self._step, self._problem))) != "tiles":
            return kernel, knobs
        ranked = tiling.ranked(self._problem, self._driver.hardware, self._tf32)
        tile = pick("tile", [it.shape_name for it in ranked])
        splits = pick("splits", [it.splits for it in ranked if it.shape_name == tile])
        tiles = next(it for it in ranked if (it.shape_name, it.splits) == (tile, splits))
        return tiles._replace(stages=pick("stages", [tiles.stages, min(tiles.stages, 2)])), knobs

    def seconds(self, choices: list[Choice], repeats: int) -> list[float]:
        """Replays CUDA graphs, as launching a short kernel from Python takes longer than running it."""
        methods, driver = list(map(self.method, choices)), self._driver
        new = [method for method in dict.fromkeys(methods) if method not in self._launches]
        for method in new:
            self._prepare(method)
        driver.load([launch for method in new for launch in self._launches[method]])
        for method in new:
            driver.launch(self._launches[method], self._addresses[method])
        for method in methods:
            if (method, repeats) not in self._graphs:
                self._graphs[method, repeats] = driver.capture(
                    self._launches[method] * repeats, self._addresses[method]
                )
        return [taken / repeats for taken in driver.time_graphs([self._graphs[it, repeats] for it in methods])]

    def _allocate(self, size: int) -> int:
        memory: Any = self._driver.allocate(size)
        self._memory.append(memory)
        return int(memory.ptr)

    def _prepare(self, method: Method) -> None:
        lowering = Lowering(self._driver.hardware, self._tf32)
        self._launches[method] = [Launch([job]) for job in products.product_jobs(self._step, lowering, method)]
        self._buffers = self._buffers or self._make_operands()
        self._addresses[method] = addresses = list(self._buffers)
        addresses[SCRATCH] = self._allocate(lowering.scratch_bytes)

    def _make_operands(self) -> list[int]:
        """The address of each buffer, as far as the product touches it."""
        step, spans = self._step, dict[int, tuple[int, int]]()
        outputs = (*step.epilogue.inputs, *step.epilogue.outputs) if step.epilogue else step.outputs
        for operand in (*step.inputs, *outputs, FAULT):
            if not operand.is_tile:
                low, high = spans.get(operand.buffer, operand.span)
                spans[operand.buffer] = min(low, operand.span[0]) // 256 * 256, max(high, operand.span[1])
        addresses = [0] * (max(spans) + 3)  # SCRATCH and FAULT count from the end.
        for buffer, (low, high) in spans.items():
            addresses[buffer] = self._allocate(high - low) - low
        return addresses
