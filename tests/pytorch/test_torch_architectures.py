"""Models that others wrote give PyTorch's outputs, gradients and buffers, both loaded and compiled."""

import gradloom as gl
import pytest
from support.architectures import ARCHITECTURES, build
from support.pytorch import check_compiled, check_loaded, compiled, gradloom_nodes, steady_batch

pytestmark = pytest.mark.parametrize("name", ARCHITECTURES)


def test_loaded(name):
    module, batch = build(name)
    model = gl.torch.load(gl.Context(), module, example := steady_batch(module, lambda: batch(4)))
    assert [path for path, _ in model.named_modules()] == [path for path, _ in module.named_modules(None, "", False)]
    check_loaded(model, module, **example)
    module.load_state_dict(model.state_dict())
    check_loaded(model.eval(), module.eval(), **steady_batch(module, lambda: batch(1)))


@pytest.mark.filterwarnings("error::gradloom.torch.FallbackWarning")
def test_compiled(name):
    module, batch = build(name)
    outputs = check_compiled(compiled(module), module, **steady_batch(module, lambda: batch(4)))
    count, others = gradloom_nodes(outputs[0])
    assert count and not [other for other in others if "View" not in other]
