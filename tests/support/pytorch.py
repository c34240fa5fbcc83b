"""Comparing gradloom's two ways into PyTorch with eager PyTorch."""

import contextlib
import copy

import gradloom as gl
import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Of a tensor's largest magnitude.
TOLERANCE = 2e-4


def assert_close(actual, expected, label="", floor=0.0):
    actual, expected = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in (actual, expected))
    assert actual.shape == expected.shape, label
    scale = max(np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0), floor)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), 0, TOLERANCE * scale, err_msg=label)


def assert_same_gradients(actual, expected):
    """Some are zero but for rounding, as that of a bias before a batch norm is, so the largest sets a floor."""
    assert {name for name in actual if actual[name] is None} == {name for name in expected if expected[name] is None}
    floor = 1e-2 * max((float(value.abs().max()) for value in expected.values() if value is not None), default=0)
    for name, value in expected.items():
        if value is not None:
            assert_close(actual[name], value, name, floor)


def tensors_of(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor | gl.Tensor)]


def loss_of(outputs):
    """Gives every element of every float output a weight of its own."""
    total = 0
    for output in outputs:
        weights = np.random.default_rng(0).standard_normal(tuple(output.shape), np.float32)
        if "float" in str(output.dtype):
            total = total + (output * (weights if isinstance(output, gl.Tensor) else torch.tensor(weights))).sum()
    return total


def gradients_of(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def eager_step(module, arguments, options):
    """A copy of the module after one forward and backward pass, and its outputs."""
    twin = copy.deepcopy(module)
    arguments, options = tree_map_only(torch.Tensor, torch.clone, (arguments, options))
    outputs = tensors_of(twin(*arguments, **options))
    loss_of(outputs).backward()
    return twin, outputs


def steady_batch(module, make):
    """A batch of images in which no ReLU or pool is within rounding of a tie, as far as PyTorch's gradients show.

    At a tie, even PyTorch's float32 and float64 give gradients that are a percent apart.
    """
    for _ in range(20):
        if "x" not in (batch := make()):
            return batch
        noise = 1e-5 * torch.randn_like(batch["x"])
        with contextlib.suppress(AssertionError):
            assert_same_gradients(
                *(gradients_of(eager_step(module, (batch["x"] + e,), {})[0]) for e in (noise, -noise))
            )
            return batch
    raise AssertionError("every batch has a tie")


def assert_same_step(module, expected, outputs, gradients, state):
    twin, wanted = expected
    assert len(outputs) == len(wanted)
    for place, (actual, value) in enumerate(zip(outputs, wanted, strict=True)):
        assert str(actual.dtype).removeprefix("torch.") == str(value.dtype).removeprefix("torch.")
        assert_close(actual, value, f"output {place}")
    assert_same_gradients(gradients, gradients_of(twin))
    assert list(state) == list(module.state_dict())
    for name, value in twin.state_dict().items():
        assert_close(state[name], value, name)


def check_loaded(model, module, *arguments, **options):
    """One step of `model` gives the outputs, gradients and buffers of one of `module`, which stays as it is."""
    expected, ctx = eager_step(module, arguments, options), model.parameters()[0].context
    outputs = tensors_of(model(*arguments, **options))
    step = ctx.graph(loss := loss_of(outputs), *outputs).backward(loss)
    _, *values = step.run()
    trained = set(step.parameters)
    gradients = {name: p.grad.numpy() if p in trained else None for name, p in model.named_parameters()}
    assert_same_step(module, expected, values, gradients, model.state_dict())


def check_compiled(fast, module, *arguments, **options):
    """The same for `fast`, which is `module` compiled."""
    module.zero_grad()
    expected = eager_step(module, arguments, options)
    outputs = tensors_of(fast(*arguments, **options))
    loss_of(outputs).backward()
    assert_same_step(module, expected, outputs, gradients_of(module), module.state_dict())
    return outputs


def compiled(function, **options):
    return torch.compile(function, backend=gl.torch.backend, **options)


def gradloom_nodes(tensor):
    """How many of the autograd nodes behind a tensor are gradloom's, and the names of the others."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
    names = [node.name() for node in seen]
    others = {name for name in names if "AccumulateGrad" not in name} - {"GradloomBackward"}
    return names.count("GradloomBackward"), others


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(node, x):
        return x * 1

    @staticmethod
    def backward(node, gradient):
        return -gradient
