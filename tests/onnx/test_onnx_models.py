"""Real models against ONNX Runtime, and fine-tuning against PyTorch."""

import re

import gradloom as gl
import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download
from support import ROOT
from support.onnx_models import run_model, runtime_session
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


def export(module, example, path, opset=17, varying=("batch",), **options):
    axes = {"x": dict(enumerate(varying))}
    torch.onnx.export(
        module.eval(),
        (example,),
        path,
        input_names=["x"],
        dynamic_axes=axes,
        opset_version=opset,
        dynamo=False,
        **options,
    )
    return path


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    assert np.abs(got - wanted).max() <= 1e-4 * np.abs(wanted).max()


def check_against_runtime(path, *all_feeds):
    ctx, session = gl.Context(), runtime_session(path)
    model = gl.onnx.load(ctx, path)
    for feeds in all_feeds:
        for got, wanted in zip(run_model(ctx, model, feeds), session.run(None, feeds), strict=True):
            assert_close(got, wanted)
    return ctx, model


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def conv_norm(inputs, outputs, kernel, stride=1):
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.running_var, 0.2, 0.6)
    nn.init.normal_(norm.running_mean, std=0.1)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), norm)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        narrow, middle = conv_norm(inputs, width, 1), conv_norm(width, width, 3, stride)
        self.branch = nn.Sequential(narrow, nn.ReLU(), middle, nn.ReLU(), conv_norm(width, 4 * width, 1))
        self.shortcut = nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


def resnet50():
    layers, channels = [conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def test_resnet50(tmp_path):
    torch.manual_seed(0)
    module = resnet50()
    assert sum(parameter.numel() for parameter in module.parameters()) == 25_557_032
    path = export(module, torch.zeros(1, 3, 224, 224), tmp_path / "resnet50.onnx")
    check_against_runtime(path, {"x": normal(2, 3, 224, 224)})


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 6), nn.Linear(16, 3)
        self.rnn = layer(6, 8, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        outputs, state = self.rnn(self.embed(x))
        return self.head(outputs), state


@pytest.mark.parametrize(("layer", "opset"), [(nn.LSTM, 11), (nn.LSTM, 20), (nn.GRU, 14), (nn.RNN, 13)])
def test_recurrent_layers_at_other_sizes(layer, opset, tmp_path):
    torch.manual_seed(0)
    path = export(Tagger(layer), torch.zeros(1, 4, dtype=int), tmp_path / "rnn.onnx", opset, ("batch", "steps"))
    check_against_runtime(
        path, *({"x": np.random.default_rng(0).integers(20, size=shape)} for shape in [(3, 7), (1, 1)])
    )


@pytest.mark.parametrize("opset", [14, 20])
def test_a_transformer_layer(opset, tmp_path):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True)
    path = export(nn.Sequential(layer), torch.zeros(2, 5, 16), tmp_path / "layer.onnx", opset)
    _, model = check_against_runtime(path, {"x": normal(3, 5, 16)})
    # The file stores the two norms' equal weights once.
    assert sum(p.size for p in model.parameters()) == sum(p.numel() for p in layer.parameters())


def test_minilm_at_two_lengths():
    def batch(size, length):
        ids = np.random.default_rng(length).integers(1000, 30000, (size, length))
        mask = np.arange(length) < np.linspace(length, length // 2, size)[:, None]
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ctx, model = check_against_runtime(path, batch(3, 11), batch(1, 128))
    assert sum(parameter.size for parameter in model.parameters()) == 22_565_376  # BERT's count, less the pooler.
    ops = [node._handle.op for node in ctx.graph(model(**batch(1, 8))).nodes]
    assert (ops.count("standardize"), ops.count("softmax"), ops.count("sum")) == (13, 6, 0)


def test_a_piper_voice():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    model, session, lengths = gl.onnx.load(gl.Context(), path), runtime_session(path), set()
    unoptimized = runtime_session(path, optimized=False)

    def speech(seed, counts, noise=0.0, pace=1.0):
        phonemes = np.random.default_rng(seed).integers(1, 120, (len(counts), max(counts)))
        return {"input": phonemes, "input_lengths": np.array(counts), "scales": np.float32([noise, pace, noise])}

    for feeds in (speech(0, [21]), speech(1, [21]), speech(0, [21], pace=1.4), speech(2, [12, 7])):
        (wanted,) = session.run(None, feeds)
        # Samples lie in [-1, 1]. Some phonemes amplify rounding so much that ONNX Runtime differs from itself by 3e-4.
        tolerance = 1e-4 + 3 * np.abs(unoptimized.run(None, feeds)[0] - wanted).max()
        np.testing.assert_allclose(model.run(feeds), wanted, 0, tolerance, strict=True)
        lengths.add(wanted.shape[-1])
    assert len(lengths) == 4
    np.testing.assert_allclose(model(**feeds).numpy(), wanted, 0, tolerance, strict=True)
    first, second = (model.run(speech(0, [21], noise=0.7)) for _ in range(2))
    assert 0.01 < np.abs(first).max() <= 1
    assert not np.array_equal(first, second)


def test_gradients_through_batch_norm_that_the_file_keeps(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(conv_norm(2, 4, 3), nn.ReLU(), conv_norm(4, 4, 3, 2), nn.Flatten(), nn.Linear(36, 5))
    path = export(module, torch.zeros(1, 2, 6, 6), tmp_path / "m.onnx", do_constant_folding=False)
    ctx, x, labels = gl.Context(), normal(6, 2, 6, 6), np.arange(6) % 5
    model = gl.onnx.load(ctx, path)
    loss = gl.cross_entropy(model(x), labels)
    ctx.graph(loss).backward(loss).run()
    F.cross_entropy(module(torch.tensor(x)), torch.tensor(labels)).backward()
    ours = dict(model.named_parameters())
    assert ours.keys() == dict(module.named_parameters()).keys()
    assert {name.rpartition(".")[2] for name, _ in model.named_buffers()} == {"running_mean", "running_var"}
    for name, parameter in module.named_parameters():
        assert_close(ours[name].grad.numpy(), parameter.grad.numpy())


def test_the_manuals_fine_tuning_example_has_pytorchs_gradients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, example = (ROOT / "docs" / "onnx.md").read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(block, example)
    ctx, tuned, images, labels = (example[name] for name in ("ctx", "tuned", "images", "labels"))
    original = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load("pretrained.onnx").graph.initializer}
    assert all((value != original[name]).any() for name, value in example["backbone"].state_dict().items())
    assert (tuned(images).numpy().argmax(1) == labels).mean() > 0.9

    targets = np.roll(labels, 1)  # Ones that it gets wrong, so that the gradients are not rounding noise.
    loss = gl.cross_entropy(tuned(images), targets)
    ctx.graph(loss).backward(loss).run()
    twin = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 2)).double()
    pairs = list(zip(tuned.parameters(), twin.parameters(), strict=True))
    for ours, theirs in pairs:
        theirs.data = torch.tensor(ours.numpy()).double()
    F.cross_entropy(twin(torch.tensor(images).double()), torch.tensor(targets)).backward()
    for ours, theirs in pairs:
        assert_close(ours.grad.numpy(), theirs.grad.numpy())
