"""What trains in an imported model: PyTorch's default exporter, the caller's choice, and inputs with defaults."""

import copy
import logging

import gradloom as gl
import numpy as np
import onnx
import pytest
import torch
from support.onnx_models import runtime_session, write_model
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")


class Affine(nn.Module):
    """The exporter folds both vectors, and cannot tell them from any other ones and zeros."""

    def __init__(self, trains):
        super().__init__()
        for name, value in (("weight", torch.ones(4)), ("bias", torch.zeros(4))):
            setattr(self, name, (nn.Parameter if trains else nn.Buffer)(value))

    def forward(self, x):
        return self.weight[:, None, None] * x.sin() + self.bias[:, None, None]


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])), torch.tensor([[[0.229]]])
        convolutions = nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 4, 1, groups=2)
        for layer in convolutions:
            nn.init.zeros_(layer.bias)
        norms = nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False), nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)
        affines = Affine(False), Affine(True), Affine(True), Affine(False)
        self.body = nn.Sequential(*convolutions, nn.Tanh(), *norms, nn.PReLU(), nn.PReLU(), *affines)
        self.gain, self.token = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.zeros(1, 1, 4))
        self.matrix, self.norm = nn.Parameter(torch.randn(4, 4)), nn.LayerNorm(4)

    def forward(self, x):
        y = self.body((x - self.mean.view(3, 1, 1)) / self.std).flatten(2).transpose(1, 2) * self.gain
        y = self.norm(torch.cat([self.token.expand(len(x), -1, -1), y], 1) + torch.tensor([1.0, 2, 3, 4]))
        return self.norm(y @ self.matrix.T) @ self.matrix * 2


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 4, 2, bidirectional=True), nn.GRU(8, 4)
        self.head, self.embed = nn.Linear(4, 10, bias=False), nn.Embedding(10, 4)
        self.head.weight = self.embed.weight
        for name, parameter in self.lstm.named_parameters():
            parameter.data *= "bias" not in name

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.embed(x))[0])[0])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x):
        return self.layers(x, x.sin()[:, :3])


class Heads(nn.Module):
    """Equal layers on one input, whose nodes the exporter merges."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(2))
        head = nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 2))
        self.heads = nn.ModuleList(copy.deepcopy(head) for _ in range(3))

    def forward(self, x):
        y = self.left(x) * self.right(x)
        return torch.cat([head(y) for head in self.heads], -1)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3, enable_nested_tensor=False)


def folded_norm():
    return nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4))


SHAPES = {Vision: (2, 3, 4, 4), Language: (3, 2), Decoder: (2, 5, 8), Heads: (2, 8), encoder: (2, 5, 8)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("exported"), {}

    def export(build):
        if build not in made:
            torch.manual_seed(0)
            shape, module, path = SHAPES.get(build, (2, 3, 2, 2)), build().eval(), folder / f"{build.__name__}.onnx"
            x = torch.randint(10, shape) if build is Language else torch.randn(shape)
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            torch.onnx.export(module, (x,), path, verbose=False)
            made[build] = module, x, path
        return copy.deepcopy(made[build][0]), *made[build][1:]

    return export


@pytest.mark.parametrize("build", SHAPES)
def test_training_follows_pytorchs(exported, build):
    (module, x, path), ctx = exported(build), gl.Context(threads=1)
    model, target = gl.onnx.load(ctx, path), torch.randn_like(module(x))
    ours, theirs = dict(model.named_parameters()), dict(module.named_parameters(remove_duplicate=False))
    assert len(ours) == len(list(module.parameters())) == len({id(theirs[name]) for name in ours})
    loss = gl.mse_loss(model(x.numpy()), target.numpy())
    step, optimizer = (
        ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.02)),
        torch.optim.SGD(module.parameters(), 0.02),
    )
    for _ in range(2):
        step.run()
        optimizer.zero_grad()
        nn.functional.mse_loss(module(x), target).backward()
        optimizer.step()
    for name, parameter in ours.items():
        np.testing.assert_allclose(parameter.numpy(), theirs[name].detach(), 1e-4, 1e-5, err_msg=name, strict=True)
    np.testing.assert_allclose(model(x.numpy()).numpy(), module(x).detach(), 1e-3, 1e-3)


def test_a_folded_batch_norm_keeps_its_bias(exported):
    model = gl.onnx.load(gl.Context(), exported(folded_norm)[2])
    assert {name: p.shape for name, p in model.named_parameters()} == {"0.weight": (4, 3, 1, 1), "1.bias": (4,)}


def test_pytorchs_state_dict_fits(exported):
    module, x, path = exported(encoder)
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 5
    model = gl.onnx.load(gl.Context(), path)
    model.load_state_dict({name: value.numpy() for name, value in module.state_dict().items()})
    np.testing.assert_allclose(model(x.numpy()).numpy(), module(x).detach(), 1e-4, 1e-4)


def moved_initializers(path, changed_path):
    """Other values for the file's initializers, as training them would give, and a file that holds those."""
    proto, rng = onnx.load(path), np.random.default_rng(0)
    weights = gl.onnx.load(gl.Context(), path, as_stored=True).state_dict()
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in weights):
        weights[tensor.name] += rng.uniform(0, 0.1, tensor.dims)
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    onnx.save(proto, changed_path)
    return weights, runtime_session(changed_path)


@pytest.mark.parametrize("build", [encoder, Decoder, Heads, folded_norm])
def test_weights_named_after_the_initializers_load(exported, build, tmp_path):
    _, x, path = exported(build)
    weights, session = moved_initializers(path, tmp_path / "m.onnx")
    model = gl.nn.Sequential(gl.onnx.load(gl.Context(), path))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    model.load_state_dict({f"0.{name}": value for name, value in weights.items()})
    (wanted,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(model(x.numpy()).numpy(), wanted, 1e-4, 1e-4)


def test_a_tied_weight_cannot_take_two_values(exported, tmp_path):
    path = exported(Language)[2]
    with pytest.raises(ValueError, match=r"one parameter.*as_stored=True"):
        gl.onnx.load(gl.Context(), path).load_state_dict(moved_initializers(path, tmp_path / "m.onnx")[0])


def test_choosing_among_pytorchs_parameters(exported):
    path = exported(Vision)[2]
    default, model = gl.onnx.load(gl.Context(), path), gl.onnx.load(gl.Context(), path, trainable=["norm.*", "std"])
    assert [name for name, _ in model.named_parameters()] == ["norm.weight", "norm.bias", "std"]
    assert model.state_dict().keys() == default.state_dict().keys()
    assert len(gl.onnx.load(gl.Context(), path, trainable="*").parameters()) == len(default.parameters())


CONSTANTS = """g (float[1, 2] x) => (y) {
    w = Constant<value = float[2, 2] {1, 2, 3, 4}>() mean = Constant<value = float[2] {0, 0}>()
    two = Constant<value = float {2}>() scales = Constant<value = float[2] {1, 1}>()
    ones = Constant<value = float[2] {1, 1}>() a = MatMul(x, w)
    b = BatchNormalization<epsilon = 0.0>(a, gamma, beta, mean, ones) c = Mul(b, two) y = Resize(c, , scales)
}"""


@pytest.mark.parametrize(
    ("trainable", "names"),
    [
        (None, ["gamma", "beta"]),
        ("*", ["gamma", "beta", "w"]),
        (["two", "g*"], ["gamma", "two"]),
        (lambda name, array: array.ndim == 2, ["w"]),
        ([], []),
    ],
)
def test_the_caller_chooses_what_trains(trainable, names, tmp_path):
    ctx = gl.Context()
    path = write_model(tmp_path / "m.onnx", CONSTANTS, gamma=np.ones(2, "f"), beta=np.zeros(2, "f"))
    model = gl.onnx.load(ctx, path, trainable=trainable)
    assert [name for name, _ in model.named_parameters()] == names
    gradients = {"gamma": [8, 12], "beta": [2, 2], "w": [[2, 2], [2, 2]], "two": 10}
    for name, parameter in model.named_parameters():
        assert gl.grad(model([[1, 1]]).sum(), [parameter])[0].numpy().tolist() == gradients[name]
    for wrong in ("gama", "scales"):
        with pytest.raises(ValueError, match=f"trainable.*'{wrong}'"):
            gl.onnx.load(ctx, path, trainable=wrong)


def test_an_input_with_a_default(tmp_path):
    text = "g (float[2] w, float[2] x, int64[2] to) => (y) { p = Sub(x, w) y = Reshape(p, to) }"
    ctx = gl.Context()
    model = gl.onnx.load(ctx, write_model(tmp_path / "m.onnx", text, w=np.float32([1, 2]), to=np.array([1, 2])))
    assert [[value.name for value in values] for values in (model.inputs, model.optional_inputs)] == [
        ["x"],
        ["w", "to"],
    ]
    assert model([5, 5]).numpy().tolist() == [[4, 3]]
    assert model([5, 5], to=[2, 1]).numpy().tolist() == [[4], [3]]
    assert model([0, 1], [5, 5]).numpy().tolist() == [[5, 4]]
    w = ctx.input(2)
    assert ctx.graph(model([5, 5], w=w)).run({w: [3, 3]}).tolist() == [[2, 2]]
    with pytest.raises(TypeError, match=r"\['x'\] and may take \['w', 'to'\]"):
        model(w=w)
