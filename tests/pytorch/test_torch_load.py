"""What a loaded module holds, and how it trains."""

import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys

import gradloom as gl
import numpy as np
import onnxruntime
import pytest
import torch
from support.architectures import build
from support.pytorch import Reversed, assert_close, check_loaded
from torch import nn

from benchmarks import from_pytorch, gradloom_side, measure
from benchmarks.workloads import WORKLOADS


@pytest.fixture
def ctx():
    return gl.Context()


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.words.weight
        self.mixers = nn.ModuleList([nn.Linear(4, 4)] * 2)
        self.register_buffer("offset", torch.randn(4))
        self.register_buffer("unsaved", torch.randn(4), persistent=False)
        self.plain = torch.randn(4)

    def forward(self, tokens):
        x = self.words(tokens) + self.offset + self.unsaved * self.plain
        for mixer in self.mixers:
            x = mixer(x).tanh()
        return self.head(x)


def test_importing_gradloom_does_not_load_pytorch():
    program = "import sys; from gradloom import *; import gradloom; dir(gradloom); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_without_pytorch_the_error_names_the_extra():
    program = "import sys; sys.modules['torch'] = None; import gradloom as gl; gl.torch"
    assert "gradloom[torch]" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_the_tree_and_its_ties(ctx):
    module, tokens = Tied(), torch.randint(9, (3, 5))
    model = gl.torch.load(ctx, module, (tokens,))
    assert isinstance(model, gl.nn.Module) and list(model.state_dict()) == list(module.state_dict())
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in module.named_parameters()]
    assert [name for name, _ in model.named_buffers()] == ["offset"]
    assert model.head.weight is model.words.weight and model.mixers[0] is model.mixers[-1] and len(model.mixers) == 2
    assert "(head): Linear(weight=(9, 4), bias=(9,))" in repr(model)
    check_loaded(model, module, tokens)
    check_loaded(model.head, module.head, torch.randn(2, 4))


def test_load_leaves_the_module_and_the_generator_as_they_were(ctx):
    module, x = convolutional().append(nn.Dropout()), torch.randn(4, 2, 6, 6)
    module[1].eval()
    before, parameters, generator = copy.deepcopy(module), list(module.parameters()), torch.get_rng_state()
    model = gl.torch.load(ctx, module, x).train()
    loss = model(x).sum()
    ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(1.0)).run()
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(now is then and now.grad is None for now, then in zip(module.parameters(), parameters, strict=True))
    assert [part.training for part in module.modules()] == [part.training for part in before.modules()]
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("example", [1, 3])
def test_any_batch_and_image_size_in_any_mode(ctx, example):
    module = convolutional()
    model = gl.torch.load(ctx, module, (torch.randn(example, 2, 6, 6),))
    for shape, trains, norm_trains in [((1, 6), True, True), ((5, 9), True, False), ((1, 6), False, False)]:
        for tree in (module, model):
            tree.train(trains)[1].train(norm_trains)
        check_loaded(model, module, torch.randn(shape[0], 2, shape[1], shape[1]))
        module.load_state_dict(model.state_dict())
    assert module[1].num_batches_tracked == 1


def test_two_calls_in_a_graph_update_the_statistics_in_turn(ctx):
    module, first, second = convolutional(), torch.randn(3, 2, 6, 6), torch.randn(3, 2, 6, 6) + 1
    model = gl.torch.load(ctx, module, first)
    step = ctx.graph(model(first) + model(second))
    for _ in range(2):
        assert_close(step.run(), module(first) + module(second))
    for name, value in module.state_dict().items():
        assert_close(model.state_dict()[name], value, name)


def test_a_buffer_that_forward_writes_is_state(ctx):
    class Averaging(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.register_buffer("average", torch.ones(3))
            self.register_buffer("calls", torch.tensor(0))
            self.register_buffer("last", torch.zeros(3))

        def forward(self, x):
            y = super().forward(x)
            self.average.mul_(0.5).add_(y.detach().mean(0))
            self.calls += 1
            self.last = self.last - y[-1].detach()
            return y - self.average, y * self.calls + self.last

    module, x = Averaging(), torch.randn(4, 3)
    model = gl.torch.load(ctx, module, x)
    for _ in range(2):
        check_loaded(model, module, x)
        module.load_state_dict(model.state_dict())
    assert module.calls == 2


def test_dropout_draws_on_each_run_and_only_in_training(ctx):
    x = np.ones((100, 100), np.float32)
    model = gl.torch.load(ctx, nn.Dropout(0.25).eval(), x)
    assert (model(x).numpy() == 1).all()
    graph = ctx.graph(model.train()(x))
    first, second = graph.run(), graph.run()
    assert np.unique(first).tolist() == pytest.approx([0, 4 / 3]) and abs((first == 0).mean() - 0.25) < 0.02
    assert (first != second).any()


def test_what_forward_draws_from_numpy_is_drawn_on_every_call(ctx):
    class Jitter(nn.Module):
        def forward(self, x):
            return x + np.random.rand()

    predict = gl.compile(gl.torch.load(ctx, Jitter(), torch.zeros(1)), ctx=ctx)
    assert len({float(predict(np.zeros(1))[0]) for _ in range(3)}) == 3


def test_frozen_parameters_stay_frozen_until_they_are_thawed(ctx):
    module, x = convolutional(), torch.randn(3, 2, 6, 6)
    module[0].requires_grad_(False)
    model = gl.torch.load(ctx, module, x)
    check_loaded(model, module, x)
    module.load_state_dict(model.state_dict())
    check_loaded(model.unfreeze(), module.requires_grad_(), x)


def test_keywords_settings_and_results_of_any_form(ctx):
    @dataclasses.dataclass
    class Found:
        scores: object
        notes: dict

    class Options(nn.Linear):
        def forward(self, x, extras=None, *, scale=1.0):
            y = super().forward(x if extras is None else x + extras["shift"]) * scale
            return Found(y, {"best": y.argmax(1), "rows": len(x), "nothing": None})

    module, x, shift = Options(3, 4), torch.randn(2, 3), torch.randn(3)
    model = gl.torch.load(ctx, module, (x,), {"scale": 2.0})
    for options in ({"scale": 2.0}, {"extras": {"shift": shift}, "scale": -1.0}):
        found, expected = model(x=ctx.constant(x), **options), module(x, **options)
        assert_close(found.scores, expected.scores)
        assert found.notes.pop("best").numpy().tolist() == expected.notes["best"].tolist()
        assert found.notes == {"rows": 2, "nothing": None}
    assert inspect.signature(model.forward) == inspect.signature(module.forward)


def test_a_transformers_result_keeps_its_class_and_its_cache_can_be_passed_back(ctx):
    module, batch = build("transformers-gpt2")
    tokens = batch(2)["input_ids"]
    model = gl.torch.load(ctx, module.eval(), {"input_ids": tokens[:, :-1]})
    start, expected = model(input_ids=tokens[:, :-1]), module(tokens)
    assert type(start) is type(expected) and start["logits"] is start.logits
    assert_close(model(tokens[:, -1:], past_key_values=start.past_key_values).logits, expected.logits[:, -1:])


def test_fit_trains_as_pytorch_does_and_the_weights_load_back(ctx):
    module, x, y = convolutional(), torch.randn(22, 2, 6, 6), torch.randint(3, (22,))
    model, twin = gl.torch.load(ctx, module, (x[:1],)), copy.deepcopy(module)
    data = gl.Dataset(x.numpy(), y.numpy())
    gl.fit(ctx, model, data, gl.optim.SGD(0.1, 0.9), epochs=2, batch_size=8, shuffle=False, progress=False)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    for images, labels in [*zip(x.split(8), y.split(8), strict=True)] * 2:
        optimizer.zero_grad()
        nn.functional.cross_entropy(twin(images), labels).backward()
        optimizer.step()
    module.load_state_dict(model.state_dict())
    for name, value in twin.state_dict().items():
        assert_close(module.state_dict()[name], value, name)
    assert_close(gl.evaluate(ctx, model, data).loss, nn.functional.cross_entropy(twin.eval()(x), y))


def test_fit_gives_a_dicts_keys_to_the_arguments_of_those_names(ctx):
    module, batch = build("transformers-bert")
    samples = batch(6)
    model = gl.torch.load(ctx, module, samples)
    data = gl.Dataset({name: value.numpy() for name, value in (samples | {"labels": samples["input_ids"]}).items()})

    def loss(output, labels):
        return gl.cross_entropy(output.logits.mT, labels)

    options = {"epochs": 60, "batch_size": 6, "physical_batch_size": 4, "progress": False}
    gl.fit(ctx, model, data, gl.optim.AdamW(0.03), loss=loss, **options)
    module.load_state_dict(model.state_dict())
    assert (module(**samples).logits.argmax(-1) == samples["input_ids"]).float().mean() > 0.9


@pytest.mark.parametrize(
    ("name", "layers", "count"), [("transformers-gpt2", None, 9), ("torchvision-vit", ["in_proj", "out_proj"], 4)]
)
def test_adapters_train_and_merge_into_weights_that_pytorch_takes(ctx, name, layers, count):
    module, batch = build(name)
    if name == "transformers-gpt2":  # PyTorch could not hold the merged head beside the embedding that it was tied to.
        module.lm_head.weight = nn.Parameter(module.lm_head.weight.detach().clone())
    inputs = batch(3)
    model = gl.nn.lora(gl.torch.load(ctx, module, inputs), rank=2, alpha=4, layers=layers)

    def scores(tree):
        return getattr(result := tree(**inputs), "logits", result)

    before, loss = scores(module), (scores(model) ** 2).mean()
    step = ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW(0.02))
    assert len(step.parameters) == 2 * count and all("lora_" in parameter.name for parameter in step.parameters)
    losses = [step.run() for _ in range(5)]
    assert_close(losses[0], (before**2).mean())
    assert losses[-1] < 0.9 * losses[0]
    adapted = scores(model).numpy()
    module.load_state_dict(gl.nn.merge_lora(model).state_dict())
    assert_close(adapted, scores(module))
    assert_close(scores(model), scores(module))


def test_an_adapter_leaves_the_embedding_that_its_layer_is_tied_to(ctx):
    module, tokens = Tied(), torch.randint(9, (3, 5))
    model = gl.nn.lora(gl.torch.load(ctx, module, tokens), rank=2, alpha=2, layers="head")
    gl.init.normal(dict(model.named_parameters())["head.lora_B.weight"])
    down, up = map(torch.tensor, gl.nn.lora_state_dict(model).values())
    module.head.weight = nn.Parameter(module.head.weight + up @ down)
    assert_close(model(tokens), module(tokens))
    assert_close(gl.nn.merge_lora(model)(tokens), module(tokens))


def test_copies_pickles_and_files(ctx, tmp_path):
    module, tokens = Tied(), torch.randint(9, (3, 5))
    model = gl.torch.load(ctx, module, tokens)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    gl.save(tmp_path / "weights.safetensors", model.state_dict())
    model.head.weight.set(np.zeros((9, 4)))
    for other in copies:
        assert other.head.weight is other.words.weight
        assert_close(other(tokens), module(tokens))
    model.load_state_dict(gl.load(tmp_path / "weights.safetensors"))
    ctx.graph(model(ctx.input((3, 5), "int64", "tokens"))).save(tmp_path / "graph.gguf")
    assert_close(gl.load_graph(gl.Context(), tmp_path / "graph.gguf").run({"tokens": tokens}), module(tokens))


def test_bfloat16_weights_go_there_and_back(ctx):
    module, x = nn.Linear(4, 3).bfloat16(), torch.randn(2, 4).bfloat16()
    model, other = gl.torch.load(ctx, module, x), nn.Linear(4, 3).bfloat16()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other.weight, module.weight) and model(x).dtype.name == "bfloat16"
    np.testing.assert_allclose(model(x).numpy().astype("float32"), module(x).float().detach(), atol=2**-7)


def test_one_error_lists_every_unsupported_op_with_its_line(ctx):
    class Exotic(nn.Linear):
        def forward(self, x):
            x = torch.linalg.inv(super().forward(x))
            x = Reversed.apply(x.relu())
            x = x[x.sum(1) > 0]
            return torch.lgamma(x).sum() + x.mean()

    with pytest.raises(gl.torch.UnsupportedError) as caught:
        gl.torch.load(ctx, nn.Sequential(Exotic(3, 3)), torch.randn(3, 3))
    lines, first = str(caught.value).splitlines()[1:], Exotic.forward.__code__.co_firstlineno
    expected = {"autograd.Function": 2, "aten.linalg_inv": 1, "aten.index": 3, "aten.lgamma": 4}
    assert len(lines) == len(expected), lines
    for line, (op, offset) in zip(lines, expected.items(), strict=True):
        assert op in line and f"{__file__}:{first + offset}: " in line
    assert lines[-1].endswith("return torch.lgamma(x).sum() + x.mean()")


def test_a_branch_on_values_is_refused_with_its_line(ctx):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(gl.torch.UnsupportedError, match=r"depends on a tensor's values.*return x if x.sum"):
        gl.torch.load(ctx, Branching(), torch.randn(3))


def test_mistakes(ctx):
    module, x = convolutional(), torch.randn(2, 2, 6, 6)
    with pytest.raises(TypeError, match="expected a Context"):
        gl.torch.load(module, x)
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        gl.torch.load(ctx, torch.relu, x)
    with pytest.raises(ValueError, match="lazy parameters"):
        gl.torch.load(ctx, nn.LazyLinear(2), x)
    with pytest.raises(gl.torch.UnsupportedError, match="freeze has a name"):
        gl.torch.load(ctx, nn.ModuleDict({"freeze": nn.ReLU()}), x)
    model = gl.torch.load(ctx, module, x)
    with pytest.raises(ValueError, match=r"Sequential cannot be exported for the shapes \(2, 3, 6, 6\)"):
        model(ctx.input((2, 3, 6, 6)))
    with pytest.raises(TypeError, match="argument"):
        model(x, x)
    with pytest.raises(ValueError, match="another context"):
        model(gl.Context().input(x.shape))
    setattr(model, "5", gl.nn.Linear(ctx, 16, 2))
    with pytest.raises(ValueError, match="5 has been replaced"):
        model(x)


@pytest.mark.parametrize("name", ["mnist-fc", "mnist-cnn", "cifar-simple", "char-lstm"])
def test_a_loaded_workload_has_the_plan_of_the_one_written_in_gradloom(name):
    sides = from_pytorch.loaded(WORKLOADS[name]), gradloom_side.build(WORKLOADS[name], threads=measure.cores())
    loaded, native = ([(step.name, step.shape) for step in side.graphs[-1].profile(side.feeds, 1)] for side in sides)
    assert loaded == native


def test_a_loaded_model_exports_to_onnx_with_any_batch(ctx, tmp_path):
    module, example, images = convolutional().eval(), torch.randn(3, 2, 6, 6), torch.randn(7, 2, 6, 6)
    model, path = gl.torch.load(ctx, module, example), tmp_path / "model.onnx"
    gl.onnx.export(model, example.numpy(), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    [scores] = onnxruntime.InferenceSession(path).run(None, {"x": images.numpy()})
    np.testing.assert_allclose(scores, module(images).detach(), atol=1e-6)
