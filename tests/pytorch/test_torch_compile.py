"""The backend of torch.compile, inside PyTorch's own training loop."""

import copy
import gc
import os
import subprocess
import sys
import warnings
import weakref

import gradloom as gl
import pytest
import torch
from gradloom.torch import _backend
from support.pytorch import (
    Reversed,
    assert_close,
    assert_same_gradients,
    check_compiled,
    compiled,
    gradients_of,
    gradloom_nodes,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error::gradloom.torch.FallbackWarning")


def network():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(128, 96), nn.GELU(), nn.Linear(96, 5))


def images(count=6, size=12):
    return torch.randn(count, 3, size, size)


def assert_alike(scenario, module=None):
    """`scenario(call, module)` gives the same result, gradients and weights whether or not `call` is compiled."""
    module = network() if module is None else module
    twin, results = copy.deepcopy(module), []
    for call, owner in ((compiled(module), module), (twin, twin)):
        torch.manual_seed(1)
        results.append(scenario(call, owner))
    for actual, expected in zip(results[0] or (), results[1] or (), strict=True):
        assert_close(actual, expected)
    assert_same_gradients(gradients_of(module), gradients_of(twin))
    for name, value in twin.state_dict().items():
        assert_close(module.state_dict()[name], value, name)


def test_the_name_is_registered_and_the_threads_are_pytorchs():
    program = """if True:
        import os, sys, torch
        torch.set_num_threads(3)
        module, x = torch.nn.Sequential(torch.nn.Conv2d(8, 32, 3), torch.nn.ReLU()), torch.randn(6, 8, 40, 40)
        expected = module(x)
        assert "gradloom" not in sys.modules
        fast = torch.compile(module, backend="gradloom")
        with torch.no_grad():
            torch.compile(torch.sin, backend="eager")(x)
        threads = set(os.listdir("/proc/self/task"))
        y = fast(x)
        assert y.grad_fn.name() == "GradloomBackward"
        assert set(os.listdir("/proc/self/task")) <= threads
        torch.testing.assert_close(y, expected)
        gradients = [torch.autograd.grad(z.square().mean(), module.parameters()) for z in (y, expected)]
        torch.testing.assert_close(*gradients)
    """
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_training_loop(memory_format, set_to_none):
    def train(call, module):
        optimizer, losses = torch.optim.SGD(module.parameters(), 0.05, 0.9), []
        addresses = [parameter.data_ptr() for parameter in module.parameters()]
        for _ in range(5):
            optimizer.zero_grad(set_to_none)
            x = images().contiguous(memory_format=memory_format)
            losses.append(nn.functional.cross_entropy(call(x), torch.randint(5, (6,))))
            losses[-1].backward()
            optimizer.step()
        assert [parameter.data_ptr() for parameter in module.parameters()] == addresses
        assert all(parameter.grad.stride() == parameter.stride() for parameter in module.parameters())
        return losses

    assert_alike(train, network().to(memory_format=memory_format))


def test_weights_that_change_behind_pytorchs_back_are_read():
    def infer(call, module):
        x, results = images(64), []
        module.eval()
        for _ in range(3):
            with torch.no_grad():
                results.append(call(x))
            for parameter in module.parameters():
                parameter.detach().numpy()[...] *= 1.25
            module[1].running_mean.numpy()[...] += 1
        return results

    assert_alike(infer)


def test_parameters_that_get_new_memory():
    def train(call, module):
        for _ in range(4):
            module.zero_grad()
            call(images()).square().mean().backward()
            for parameter in module.parameters():
                parameter.data = parameter.data - 0.1 * parameter.grad
        module[-1].weight = nn.Parameter(torch.randn(5, 96))
        return [call(images())]

    assert_alike(train)


def test_several_calls_before_their_backward_passes():
    def scenario(call, module):
        first, second, third = (call(images()) for _ in range(3))
        call(images())
        (first * second).sum().backward(retain_graph=True)
        with torch.no_grad():
            call(images())
        third.square().sum().backward()
        first.sum().backward()
        return first, second, third

    assert_alike(scenario)


def test_a_module_that_takes_its_own_result():
    def unrolled(call, module):
        x = start = torch.randn(4, 64, requires_grad=True)
        for _ in range(4):
            x = call(x)
        x.square().sum().backward()
        return x, start.grad

    assert_alike(unrolled, nn.Sequential(nn.Linear(64, 64), nn.Tanh()))


def test_gradients_that_are_kept_or_accumulated_are_not_overwritten():
    def scenario(call, module):
        kept = []
        for _ in range(3):
            module.zero_grad()
            call(images()).square().sum().backward()
            kept.append(module[-1].weight.grad[1:])
        call(images()).sum().backward()
        return kept

    assert_alike(scenario)


def test_a_weight_that_changes_between_forward_and_backward_is_an_error():
    module = network()
    loss = compiled(module)(images()).sum()
    with torch.no_grad():
        module[-1].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes(dynamic):
    fast = compiled(module := network(), dynamic=dynamic)
    for count, size in [(6, 12), (3, 12), (1, 10), (4, 16), (6, 12), (3, 12)]:
        assert gradloom_nodes(check_compiled(fast, module, images(count, size))[0]) == (1, set())


def test_past_the_limit_of_shapes_pytorch_runs_the_new_ones(monkeypatch):
    monkeypatch.setattr(_backend, "MOST_VARIANTS", 2)
    fast = compiled(module := nn.Linear(3, 2), dynamic=True)
    with pytest.warns(gl.torch.FallbackWarning, match="each new shape") as caught:
        outputs = [check_compiled(fast, module, torch.randn(count, 3))[0] for count in (4, 5, 6, 7, 4)]
    assert [gradloom_nodes(output)[0] for output in outputs] == [1, 1, 0, 0, 1] and len(caught) == 1


def test_modes_and_frozen_parameters():
    def scenario(call, module):
        module[0].requires_grad_(False)
        call(images()).sum().backward()
        with torch.no_grad():
            results = [call(images())]
        module.eval()
        with torch.inference_mode():
            results.append(call(images()))
        assert not any(result.requires_grad for result in results)
        call(images()).sum().backward()
        return results

    assert_alike(scenario)


def test_an_unused_output_gives_its_parameters_no_gradient():
    class Heads(nn.ModuleList):
        def forward(self, x):
            x = self[0](x)
            return self[1](x), self[2](x), x.argmax(1), x.detach()

    def scenario(call, module):
        results = call(torch.randn(3, 4))
        assert [result.requires_grad for result in results] == [True, True, False, False]
        results[0].sum().backward()
        return results

    assert_alike(scenario, Heads(nn.Linear(4, 4) for _ in range(3)))


def test_dropout_follows_pytorchs_seed_and_its_gradient_has_the_same_mask():
    fast, x = compiled(nn.Sequential(nn.Dropout(0.25))), torch.ones(100, 100, requires_grad=True)
    torch.manual_seed(3)
    first, second = fast(x), fast(x)
    torch.manual_seed(3)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.02 and first.max().item() == pytest.approx(4 / 3)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    again = checkpoint(fast, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], again)


def test_results_alias_and_inputs_change_as_in_pytorch():
    class InPlace(nn.Linear):
        def forward(self, x, counts):
            counts[1:] += 1
            y = super().forward(x.relu_())
            return y, y[0], counts.view(2, 2)

    def scenario(call, module):
        start, counts = torch.randn(3, 4, requires_grad=True), torch.zeros(4)
        y, row, square = call(x := start * 2, counts)
        row *= 3
        square += 1
        (y.square().sum() + x.sum()).backward()
        return x, y, counts, start.grad

    assert_alike(scenario, InPlace(4, 4))


def test_what_gradloom_lacks_stays_in_pytorch_with_one_warning():
    class Mixed(nn.ModuleList):
        def forward(self, x):
            x = torch.lgamma(self[0](x).square() + 1)
            x = Reversed.apply(self[1](x).tanh())
            return self[2](x.double().cos().float())

    fast = compiled(module := Mixed(nn.Linear(4, 4) for _ in range(3)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in (3, 3, 5):
            (output,) = check_compiled(fast, module, torch.randn(count, 4))
    (message,) = [str(warning.message) for warning in caught if warning.category is gl.torch.FallbackWarning]
    assert f"aten.lgamma, at {__file__}:{Mixed.forward.__code__.co_firstlineno + 1}" in message
    assert "autograd_function_apply" in message and "float64" in message
    assert gradloom_nodes(output)[0] == 3


def test_shapes_that_depend_on_data():
    class Selecting(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y[y[:, 0] > 0].exp()

    fast = compiled(module := Selecting(4, 4), fullgraph=True)
    with pytest.warns(gl.torch.FallbackWarning, match="depends on a tensor's values"):
        outputs = [check_compiled(fast, module, torch.randn(20, 4))[0] for _ in range(3)]
    assert len({len(output) for output in outputs}) > 1 and gradloom_nodes(outputs[0])[0] == 2


def test_a_float_setting_that_changes():
    class Scaled(nn.Linear):
        def forward(self, x, scale):
            return super().forward(x).tanh() * scale

    fast = compiled(module := Scaled(4, 4))
    for scale in (0.5, 2.0, 3.0):
        assert gradloom_nodes(check_compiled(fast, module, torch.randn(3, 4), scale)[0]) == (1, set())


def test_autocast():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(5, 8)
    with torch.autocast("cpu"):
        results = compiled(module)(x), module(x)
    gradients = [torch.autograd.grad(result.float().sum(), module.parameters()) for result in results]
    torch.testing.assert_close(*results, rtol=0, atol=2**-7)
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=2**-6)


def test_modes_that_change_inside_forward(monkeypatch):
    class Switching(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                scale = super().forward(x).exp()
            with torch.autocast("cpu", enabled=False):
                y = super().forward(x)
            return y * scale

    monkeypatch.setattr(_backend, "MOST_VARIANTS", 1)
    fast = compiled(module := Switching(4, 4))
    for _ in range(3):
        assert gradloom_nodes(check_compiled(fast, module, torch.randn(3, 4))[0]) == (2, set())


def test_two_models_of_one_class_have_their_own_weights_and_free_them():
    modules = [network(), network()]
    for module in modules * 2:
        check_compiled(compiled(module), module, images())
    memory = weakref.ref(module[0].weight.untyped_storage())
    del module, modules
    for _ in range(2):
        gc.collect()
    assert memory() is None


def test_errors():
    fast = compiled(module := nn.Sequential(nn.Embedding(5, 3), nn.Tanh()))
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 5]))
    check_compiled(fast, module, torch.tensor([1, 4]))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(fast(torch.tensor([1, 4])).sum(), module.parameters(), create_graph=True)
