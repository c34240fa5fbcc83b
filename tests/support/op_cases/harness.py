"""Running a case on any backend or on PyTorch, and comparing the results."""

import zlib

import gradloom as gl
import numpy as np

from .case import FLOATS, torch

LAYOUTS = ("contiguous", "transposed", "sliced", "flipped", "broadcast_first", "broadcast_last")
HALF_DTYPES = ("float16", "bfloat16")
# Four roundings: an op that is made of several may store values in between.
_HALF_TOLERANCE = {"float16": 4 * 2.0**-10, "bfloat16": 4 * 2.0**-7}


def _rng(case, purpose):
    return np.random.default_rng(zlib.crc32(f"{case.id} {purpose}".encode()))


def _first_slice(array, layout):
    return array[:1] if layout == "broadcast_first" else array[..., :1]


def operand_arrays(case, layout="contiguous", dtype="float32"):
    """The case's operands, with `dtype` in place of float32."""
    rng, arrays = _rng(case, "operands"), []
    for operand in case.operands:
        array = np.asarray(operand.draw(rng)).astype(dtype if operand.dtype == "float32" else operand.dtype)
        if layout.startswith("broadcast") and array.ndim:
            array = np.broadcast_to(_first_slice(array, layout), array.shape).copy()
        arrays.append(array)
    return arrays


def _view(leaf, array, layout):
    """A tensor with the array's values, that is a view of a leaf which holds them in another way."""
    if layout == "contiguous" or not array.ndim:
        return leaf(array)
    if layout == "transposed":
        return leaf(array.T).T
    if layout == "flipped":
        return gl.flip(leaf(np.flip(array)))
    if layout == "sliced":
        stored = np.full([size + 2 for size in array.shape[:-1]] + [2 * array.shape[-1] + 1], 77).astype(array.dtype)
        key = (*[slice(1, -1)] * (array.ndim - 1), slice(1, None, 2))
        stored[key] = array
        return leaf(stored)[key]
    return gl.broadcast_to(leaf(_first_slice(array, layout)), array.shape)


def _incoming(rng, shape):
    """A random gradient, in eighths so that every float dtype holds it exactly."""
    return np.asarray(np.round(rng.normal(size=shape) * 8) / 8, np.float32)


def _evaluate(case, function, tensors, project, gradients_of, second_derivatives):
    """The named results of a case, in either library."""
    outputs = function(*tensors)
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    results = {f"output {place}": output for place, output in enumerate(outputs)}
    places = [place for place, operand in enumerate(case.operands) if operand.dtype in FLOATS and operand.has_gradient]
    rng = _rng(case, "gradients")
    for name in ["gradient", "second derivative"][: case.gradients * (1 + second_derivatives)]:
        floats = [output for output in outputs if "float" in str(output.dtype)]
        if not floats or not places:
            break
        loss = sum(project(output, _incoming(rng, tuple(output.shape))) for output in floats)
        outputs = gradients_of(loss, [tensors[place] for place in places])
        results |= {f"{name} {place}": output for place, output in zip(places, outputs, strict=True)}
    return results


def case_graph(case, ctx, layout="contiguous", dtype="float32", second_derivatives=False, constants=False):
    """The names and the graph of the outputs, and of the gradients under a random incoming gradient.

    As in a model, the first operand is an input and other float operands are parameters, unless all are `constants`.
    """
    leaves = []

    def leaf(array):
        if constants:
            leaves.append(ctx.constant(array))
        elif leaves and array.dtype.name in FLOATS:
            leaves.append(ctx.param(array))
        else:
            leaves.append(ctx.input(array.shape, array.dtype))
            leaves[-1].set(array)
        return leaves[-1]

    tensors = [_view(leaf, array, layout) for array in operand_arrays(case, layout, dtype)]
    results = _evaluate(
        case, case.ours, tensors, lambda x, weights: gl.sum(x * ctx.state(weights)), gl.grad, second_derivatives
    )
    return list(results), ctx.graph(*results.values())


def run_case(*arguments, **options):
    """The results of `case_graph`, as a dict."""
    names, graph = case_graph(*arguments, **options)
    arrays = graph.run()
    return dict(zip(names, arrays if len(names) > 1 else [arrays], strict=True))


def to_torch(array):
    """Floats become float64, and take part in gradients."""
    if array.dtype.name in FLOATS:
        return torch.tensor(array.astype(np.float64), requires_grad=True)
    return torch.tensor(array)


def torch_gradients(loss, tensors):
    if not loss.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True)


def run_torch(case, layout="contiguous", dtype="float32", second_derivatives=False):
    """What `run_case` should give."""
    tensors = [to_torch(array) for array in operand_arrays(case, layout, dtype)]
    for tensor, operand in zip(tensors, case.operands, strict=True):
        tensor.requires_grad_(tensor.requires_grad and operand.has_gradient)
    results = _evaluate(
        case,
        case.theirs,
        tensors,
        lambda x, weights: (x * torch.tensor(weights).double()).sum(),
        torch_gradients,
        second_derivatives,
    )
    return {
        name: (result.double() if result.is_floating_point() else result).numpy(force=True).copy()
        for name, result in results.items()
    }


def assert_close(got, wanted, tolerance=1e-5, floor=None, label=""):
    """Whole numbers must be equal, and NaN and infinities must be in the same places."""
    assert got.shape == wanted.shape, f"{label}: shape {got.shape}, wanted {wanted.shape}"
    is_float = "float" in wanted.dtype.name
    fits = got.dtype.name in FLOATS if wanted.dtype == np.float64 else got.dtype == wanted.dtype
    assert fits, f"{label}: dtype {got.dtype}, wanted {wanted.dtype}"
    if is_float:
        with np.errstate(all="ignore"):
            overflows = np.isinf(wanted.astype(got.dtype).astype(np.float64))
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            wanted = np.where(overflows, wanted * np.inf, wanted)
        if floor is None:
            finite = wanted[np.isfinite(wanted)]
            floor = max(1.0, np.sqrt(np.mean(finite**2))) if finite.size else 1.0
        right = np.isclose(got, wanted, tolerance, tolerance * floor, equal_nan=True)
    else:
        right = got == wanted
    if not right.all():
        places = [tuple(place) for place in np.argwhere(~right)[:4].tolist()]
        examples = "; ".join(f"at {place} {got[place]}, wanted {wanted[place]}" for place in places)
        raise AssertionError(f"{label}: {np.sum(~right)} of {right.size} differ: {examples}")


def assert_same(case, got, wanted, label=""):
    assert got.keys() == wanted.keys(), f"{case.id}: results {list(got)}, wanted {list(wanted)}"
    halves = [_HALF_TOLERANCE.get(array.dtype.name, 0) for array in got.values()]
    tolerance = case.tolerance and max(case.tolerance, *halves)
    for name in wanted:
        assert_close(got[name], wanted[name], tolerance, case.floor, f"{case.id} {label}, {name}")
