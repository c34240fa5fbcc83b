import pytest


@pytest.fixture(autouse=True)
def fresh_pytorch():
    import torch

    torch.manual_seed(0)
    yield
    torch.compiler.reset()
