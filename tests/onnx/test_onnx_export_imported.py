"""Models that were imported and exported again run in ONNX Runtime at other sizes, against PyTorch."""

import gradloom as gl
import numpy as np
import pytest
import torch
from support.onnx_models import runtime_session
from support.op_cases import assert_close
from transformers import DistilBertConfig, DistilBertModel

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)

BOTH = {0: "batch", 1: "sequence"}


def padded_text(batch, length):
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    return {"input_ids": rng.integers(100, size=(batch, length)), "attention_mask": mask.astype(np.int64)}


def as_torch(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def test_distilbert_keeps_the_dynamic_axes_of_its_file(tmp_path):
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=100, dim=16, n_layers=1, n_heads=2, hidden_dim=32, initializer_range=0.3)
    module, example = DistilBertModel(config).eval(), padded_text(2, 9)
    options = {"kwargs": as_torch(example), "dynamic_shapes": dict.fromkeys(example, BOTH), "verbose": False}
    torch.onnx.export(module, (), tmp_path / "torch.onnx", **options)
    model = gl.onnx.load(gl.Context(threads=1), tmp_path / "torch.onnx")
    gl.onnx.export(model, example, tmp_path / "again.onnx")
    session = runtime_session(tmp_path / "again.onnx")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [(name, ["batch", "sequence"]) for name in example]
    assert [(x.name, x.shape) for x in session.get_outputs()] == [(model.outputs[0].name, ["batch", "sequence", 16])]
    for size in [(1, 1), (3, 1), (1, 20), (5, 33), (2, 512)]:
        feeds = padded_text(*size)
        assert_close(session.run(None, feeds)[0], module(**as_torch(feeds))[0].detach().numpy())


def test_an_lstm_takes_any_length(tmp_path):
    torch.manual_seed(0)
    module, example = torch.nn.LSTM(3, 4, batch_first=True, bidirectional=True), torch.randn(1, 5, 3)
    options = {"input_names": ["x"], "dynamic_axes": {"x": BOTH}, "dynamo": False}
    torch.onnx.export(module, (example,), tmp_path / "torch.onnx", **options)
    model = gl.onnx.load(gl.Context(threads=1), tmp_path / "torch.onnx")
    gl.onnx.export(model, example.numpy(), tmp_path / "again.onnx")
    session = runtime_session(tmp_path / "again.onnx")
    for x in (torch.randn(1, 1, 3), torch.randn(4, 30, 3)):
        outputs, (h, c) = module(x)
        for got, wanted in zip(session.run(None, {"x": x.numpy()}), (outputs, h, c), strict=True):
            assert_close(got, wanted.detach().numpy())
