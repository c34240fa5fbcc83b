"""Matrix products and convolutions, as calls to cuBLAS or as implicit GEMMs with an epilogue."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._core import KernelStep, MapStep, Operand
from . import tiling
from .jobs import FOLD_BYTES, THREADS, Job, Lowering, blocks_for, ceil_div, power_of_two_from
from .maps import add_map_code
from .tiling import Problem, Tiling

# A smaller or thinner product takes less time than the separate kernel that cuBLAS would need for its epilogue.
CUBLAS_LEAST_PRODUCTS = 1 << 27
CUBLAS_LEAST_SIDE = 32
# A direct product is split along k until a thread has this many terms, or there are this many threads.
DIRECT_DEPTH, DIRECT_THREADS = 64, 1 << 19

Method = Tiling | str  # Or "cublas", or "direct" for a thread to each result.


class ImplicitGemm(NamedTuple):
    """The strings are C expressions over `batch`, `k`, and a row or column `i` of that batch: for the operands'
    elements, and for the row and column in the whole output."""

    problem: Problem
    a: str
    b: str
    row: str
    column: str
    columns: int  # Of the whole output; the groups of a convolution lie side by side.


def _batch_stride(operand: Operand) -> int | None:
    """The one stride that steps through all batch axes, if there is one."""
    axes = [(size, stride) for size, stride in zip(operand.shape[:-2], operand.strides, strict=False) if size > 1]
    is_even = all(axes[i][1] == axes[i + 1][0] * axes[i + 1][1] for i in range(len(axes) - 1))
    stride = axes[-1][1] if axes else 0
    return stride if is_even and stride >= 0 else None


def _cublas_can_run(step: KernelStep) -> bool:
    a, b = step.inputs
    fits = max(*a.shape[-2:], b.shape[-1], *a.strides[-2:], *b.strides[-2:], math.prod(a.shape[:-2])) < 2**31
    return step.op == "matmul" and fits and _batch_stride(a) is not None and _batch_stride(b) is not None


def suits_cublas(step: KernelStep) -> bool:
    a, b = step.inputs
    is_large = a.count * b.shape[-1] >= CUBLAS_LEAST_PRODUCTS and min(*a.shape[-2:], b.shape[-1]) >= CUBLAS_LEAST_SIDE
    return is_large and _cublas_can_run(step)


def _column_major(operand: Operand) -> tuple[bool, int]:
    """How cuBLAS finds the operand's transpose: whether it must transpose, and the leading dimension."""
    (rows, columns), (down, across) = operand.shape[-2:], operand.strides[-2:]
    if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
        return False, down if rows > 1 else columns
    return True, across if columns > 1 else rows


def cublas_job(step: KernelStep, tf32: bool) -> Job:
    """In cuBLAS's column-major terms, where our a @ b is b.T @ a.T."""
    (a, b), (out,) = step.inputs, step.outputs
    sizes = {"m": b.shape[-1], "n": a.shape[-2], "k": a.shape[-1], "batches": math.prod(a.shape[:-2]), "tf32": tf32}
    job = Job("cublas", "", 0, runs_alone=True, constants=sizes)
    for name, operand in zip("abc", (b, a, out), strict=True):
        job.pointers[name] = operand, operand is out
        sizes[f"trans{name}"], sizes[f"ld{name}"] = _column_major(operand)
        sizes[f"stride{name}"] = _batch_stride(operand) or 0
    return job


def _matrix(name: str, operand: Operand, k_axis: int) -> tuple[str, bool, int]:
    """The expression for an element, whether the operand runs along k, and the width of its copies."""
    i_axis = -3 - k_axis
    terms = [f"i * {operand.strides[i_axis]}", f"k * {operand.strides[k_axis]}"]
    for axis, size in enumerate(operand.shape[:-2]):
        terms.append(f"batch / {math.prod(operand.shape[axis + 1 : -2])} % {size} * {operand.strides[axis]}")
    along_k = operand.shape[i_axis] == 1 or (operand.strides[k_axis] == 1 and operand.shape[k_axis] > 1)
    width = 4 if operand.has_packs(4, k_axis if along_k else i_axis) else 1
    return f"{{{name} + ({' + '.join(terms)}), true}}", along_k, width


def _matmul(step: KernelStep) -> ImplicitGemm:
    a, b = step.inputs
    (a_element, a_along_k, a_width), (b_element, b_along_k, b_width) = _matrix("lhs", a, -1), _matrix("rhs", b, -2)
    (m, k), n = a.shape[-2:], b.shape[-1]
    problem = Problem(math.prod(a.shape[:-2]), m, n, k, a_along_k, a_width, b_along_k, b_width)
    return ImplicitGemm(problem, a_element, b_element, "batch * m + i", "i", n)


def _convolution(step: KernelStep, job: Job) -> ImplicitGemm:
    (a, b), (out,) = step.inputs, step.outputs
    images, results = {"conv": (a, out), "conv_input_grad": (out, a), "conv_filter_grad": (a, b)}[step.op]
    groups, taps = step.attrs["groups"], math.prod(step.attrs["kernel"])
    channels, filters = images.shape[1] // groups, results.shape[1] // groups
    pixels = results.count // results.shape[1]

    def width(operand: Operand, contiguous: int) -> int:
        return 4 if contiguous % 4 == 0 and operand.is_aligned(4) else 1

    job.add_window(step, images, results)
    constants = job.constants
    constants |= {"filters": groups * filters, "group_filters": filters, "group_channels": channels}
    by_filter = "{rhs + (k * filters + batch * group_filters + i), true}", "i", "batch * n + i"
    if step.op == "conv":
        problem = Problem(groups, pixels, filters, taps * channels, True, width(a, channels), False, width(b, filters))
        code = "patch_element<J>(lhs, batch, i, k)", *by_filter
    elif step.op == "conv_filter_grad":
        problem = Problem(groups, taps * channels, filters, pixels, False, width(a, channels), False, width(b, filters))
        code = "patch_element<J>(lhs, batch, k, i)", *by_filter
    else:
        constants |= _phases(constants, "h") | _phases(constants, "w")
        phases, taps = constants["phases_h"] * constants["phases_w"], constants["taps_h"] * constants["taps_w"]
        sizes = groups * phases, images.count // images.shape[1] // phases, channels, taps * filters
        problem = Problem(*sizes, True, width(a, filters), True, width(b, filters))
        at = "Phase<J>(batch)"
        code = f"{at}.reader(lhs, i, k)", f"{at}.weight(rhs, i, k)", f"{at}.pixel(i)", f"{at}.group * n + i"
    return ImplicitGemm(problem, *code, groups * problem.n)


def _phases(window: dict[str, int], axis: str) -> dict[str, int]:
    """See Phase in products.cuh. With one phase, the taps that do not read a pixel count as zeros."""
    size, kernel, stride, dilation = (window[f"{name}_{axis}"] for name in ("in", "kernel", "stride", "dilation"))
    phases = stride if dilation == 1 and kernel > 1 and size % stride == 0 else 1
    return {f"phases_{axis}": phases, f"taps_{axis}": ceil_div(kernel, phases)}


def _add_epilogue(job: Job, epilogue: MapStep, width: int) -> None:
    job.constants["width"] = width
    add_map_code(job, epilogue, width, f", const Pack<float, {width}>& product")


def _storing(destination: Operand) -> MapStep:
    return MapStep.copying([destination.as_tile()], [destination], [])


def implicit_gemm(step: KernelStep) -> tuple[Job, Problem, int]:
    """A job that can find the product's elements, its sizes, and the columns of its whole output."""
    job = Job("", "products", 0, pointers={"lhs": (step.inputs[0], False), "rhs": (step.inputs[1], False)})
    problem, a, b, row, column, columns = _matmul(step) if step.op == "matmul" else _convolution(step, job)
    for head, value in ("Element a", a), ("Element b", b), ("Index row", row), ("Index column", column):
        parameters = "const J&, Index batch, Index i" + ", Index k" * head.startswith("Element")
        job.members.append(f"template <class J> DEVICE {head}({parameters}) const {{ return {value}; }}")
    operands = (*step.epilogue.inputs, *step.epilogue.outputs) if step.epilogue else step.outputs
    whole = sum(not operand.is_tile and 0 not in operand.strides for operand in operands)
    problem = problem._replace(epilogue_operands=whole)
    job.constants |= problem._asdict()
    return job, problem, columns


def kernels_for(step: KernelStep, problem: Problem) -> list[str]:
    """Those that are worth trying, and first the one that is likely to be fastest."""
    kernels = ["tiles"]
    if step.epilogue is None and _cublas_can_run(step):
        kernels.insert(not suits_cublas(step), "cublas")
    if problem.n < 16:
        is_narrow = problem.batches > 1 and problem.n < 4 and (step.op != "matmul" or problem.k <= DIRECT_DEPTH)
        kernels.insert(0 if is_narrow and kernels[0] != "cublas" else len(kernels), "direct")
    return kernels


def product_jobs(step: KernelStep, lowering: Lowering, method: Method | None = None) -> list[Job]:
    """`method` overrides the cost model."""
    job, problem, columns = implicit_gemm(step)
    method = method or kernels_for(step, problem)[0]
    if method == "cublas":
        return [cublas_job(step, lowering.tf32)]
    rows = step.outputs[0].count // columns
    epilogue = step.epilogue or _storing(step.outputs[0].viewed((rows, columns)))
    sides = epilogue.inputs, epilogue.outputs  # Each operand gets a first axis, for the split of k.
    epilogue = epilogue.over(*([it.viewed((1, *it.shape), (0, *it.strides)) for it in side] for side in sides))
    if method == "direct":
        splits, width = min(ceil_div(problem.k, DIRECT_DEPTH), ceil_div(DIRECT_THREADS, rows * columns)), 1
        job.function, job.blocks = "direct_product", blocks_for(splits * rows * columns)
        job.constants |= {"splits": splits, "depth": ceil_div(problem.k, splits)}
    else:
        tiles = method if isinstance(method, Tiling) else tiling.choose(problem, lowering.hardware, lowering.tf32)
        job.function = "tiled_product<WarpSums>" if tiles.uses_tensor_cores else "tiled_product<ThreadSums>"
        job.blocks, job.shared_bytes, job.runs_alone = tiles.blocks(problem), tiles.shared_bytes(problem), True
        job.constants |= tiles._asdict()
        splits, width = tiles.splits, 4 if problem.n % 4 == 0 and tiles.tile_m * tiles.tile_n >= 4 * THREADS else 1
    if splits == 1:
        _add_epilogue(job, epilogue, width)
        return [job]

    parts = lowering.scratch("float32", (splits, rows, columns))
    _add_epilogue(job, _storing(parts), width)
    width = 4 if columns % 4 == 0 else 1
    split_threads = min(THREADS // 2, power_of_two_from(ceil_div(splits, 8)))
    constants = {"rows": rows, "columns": columns, "splits": splits, "split_threads": split_threads}
    blocks = blocks_for(rows * columns // width * split_threads)
    summing = Job("sum_splits", "products", blocks, FOLD_BYTES, constants=constants)
    summing.read("parts", parts)
    _add_epilogue(summing, epilogue, width)
    return [job, summing]
