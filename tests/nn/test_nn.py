"""Each layer against PyTorch's in float64, and what modules do with their tensors."""

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom import nn

IMAGES, SERIES, STEPS = (3, 4, 7, 6), (3, 4, 9), (3, 5, 6)


def case(name, *arguments, shapes, call=None, **options):
    label = "-".join([name, *map(str, arguments), *options, *(call or ()), f"{len(shapes[0])}d{len(shapes)}"])
    return pytest.param(name, arguments, options, shapes, call or {}, id=label)


def forbidden(*shape):
    mask = np.random.default_rng(1).random(shape) < 0.4
    mask[..., 0] = False
    return mask


CASES = [
    case("Linear", 6, 4, shapes=[STEPS]),
    case("Linear", 6, 4, False, shapes=[(6,)]),
    case("Conv1d", 4, 6, 3, 2, 1, 2, 2, shapes=[SERIES]),
    case("Conv2d", 4, 5, 3, padding="same", shapes=[IMAGES]),
    case("Conv2d", 4, 8, (3, 2), (2, 1), (1, 0), groups=4, bias=False, shapes=[IMAGES]),
    case("ConvTranspose1d", 4, 6, 3, 2, 1, 1, shapes=[SERIES]),
    case("ConvTranspose2d", 4, 6, (3, 2), 2, 1, 1, 2, True, 2, shapes=[IMAGES]),
    case("BatchNorm1d", 4, shapes=[(6, 4)]),
    case("BatchNorm1d", 4, affine=False, shapes=[SERIES]),
    case("BatchNorm2d", 4, 1e-2, 0.3, shapes=[IMAGES]),
    case("BatchNorm2d", 4, track_running_stats=False, shapes=[IMAGES]),
    case("LayerNorm", (5, 6), shapes=[STEPS]),
    case("LayerNorm", 6, 1e-2, bias=False, shapes=[STEPS]),
    case("RMSNorm", 6, 1e-2, shapes=[STEPS]),
    case("GroupNorm", 2, 4, shapes=[IMAGES]),
    *(case(name, shapes=[STEPS]) for name in ("Identity", "ReLU", "ReLU6", "Sigmoid", "Tanh", "SiLU", "Flatten")),
    case("LeakyReLU", 0.2, shapes=[STEPS]),
    case("ELU", 0.5, shapes=[STEPS]),
    case("GELU", "tanh", shapes=[STEPS]),
    case("Softplus", 2.0, 3.0, shapes=[STEPS]),
    case("Softmax", 1, shapes=[STEPS]),
    case("LogSoftmax", 0, shapes=[STEPS]),
    case("LocalResponseNorm", 3, 0.1, 0.5, 2.0, shapes=[IMAGES]),
    case("MaxPool1d", 3, 2, 1, shapes=[SERIES]),
    case("MaxPool2d", 2, ceil_mode=True, shapes=[IMAGES]),
    case("AvgPool1d", 2, shapes=[SERIES]),
    case("AvgPool2d", 3, 2, 1, count_include_pad=False, shapes=[IMAGES]),
    case("AdaptiveAvgPool1d", 4, shapes=[SERIES]),
    case("AdaptiveAvgPool2d", (3, 4), shapes=[IMAGES]),
    case("Upsample", scale_factor=2, mode="bilinear", shapes=[IMAGES]),
    *(
        row
        for name, parts in (("LSTM", 2), ("GRU", 1))
        for row in (
            case(name, 6, 7, shapes=[STEPS]),
            case(name, 6, 7, shapes=[(2, 1, 6)] + [(1, 2, 7)] * parts),
            case(name, 6, 4, 2, bidirectional=True, shapes=[STEPS] + [(4, 3, 4)] * parts),
            case(name, 6, 4, 3, False, batch_first=False, shapes=[STEPS]),
            case(name, 6, 4, 2, shapes=[(5, 6)] + [(2, 4)] * parts),
        )
    ),
    case("MultiheadAttention", 6, 2, shapes=[STEPS]),
    case("MultiheadAttention", 6, 3, shapes=[(5, 6)], call={"key_padding_mask": forbidden(5)}),
    case("MultiheadAttention", 6, 2, batch_first=False, shapes=[STEPS], call={"attn_mask": forbidden(10, 3, 3)}),
    case("MultiheadAttention", 6, 2, bias=False, shapes=[STEPS], call={"attn_mask": np.tri(5)}),
    case("MultiheadAttention", 6, 2, kdim=3, vdim=4, shapes=[STEPS, (3, 2, 3), (3, 2, 4)]),
    case(
        "MultiheadAttention",
        6,
        2,
        shapes=[STEPS, (3, 4, 6), (3, 4, 6)],
        call={"key_padding_mask": forbidden(3, 4), "attn_mask": forbidden(5, 4), "average_attn_weights": False},
    ),
]


def outputs_of(layer, inputs, options):
    name = type(layer).__name__
    if name == "MultiheadAttention":
        return list(layer(*(inputs * 3)[:3], **options))
    if name == "LSTM":
        outputs, state = layer(inputs[0], tuple(inputs[1:]) or None)
        return [outputs, *state]
    return list(layer(*inputs)) if name == "GRU" else [layer(*inputs)]


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("name", "arguments", "options", "shapes", "call"), CASES)
def test_layer_follows_pytorch(name, arguments, options, shapes, call, training):
    rng, ctx = np.random.default_rng(0), gl.Context()
    defaults = {"batch_first": True} if name in ("LSTM", "GRU", "MultiheadAttention") else {}
    theirs = getattr(torch.nn, name)(*arguments, **defaults | options).double().train(training)
    ours = getattr(nn, name)(ctx, *arguments, **options).train(training)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for key, value in theirs.state_dict().items():
        if value.is_floating_point():
            value.copy_(torch.tensor(rng.uniform(0.5 if key == "running_var" else -0.7, 0.7, value.shape)))
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    arrays = [3 * rng.standard_normal(shape, np.float32) for shape in shapes]
    their_inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    their_call = {key: torch.tensor(value) if isinstance(value, np.ndarray) else value for key, value in call.items()}
    expected = outputs_of(theirs, their_inputs, their_call)
    incoming = [rng.standard_normal(output.shape) for output in expected]
    their_loss = sum((output * torch.tensor(weight)).sum() for output, weight in zip(expected, incoming, strict=True))
    expected += torch.autograd.grad(their_loss, [*their_inputs, *theirs.parameters()])

    feeds = {ctx.input(array.shape): array for array in arrays}
    outputs = outputs_of(ours, list(feeds), call)
    loss = sum((output * weight).sum() for output, weight in zip(outputs, incoming, strict=True))
    actual = ctx.graph(*outputs, *gl.grad(loss, [*feeds, *ours.parameters()])).run(feeds)
    for our_value, their_value in zip(actual, expected, strict=True):
        assert_close(our_value, their_value)
    for key, value in ours.state_dict().items():
        assert_close(value, theirs.state_dict()[key])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (300, 200)),
        ("Conv2d", (40, 200, 3, 1, 0, 1, 2)),
        ("ConvTranspose2d", (40, 200, 3)),
        ("LSTM", (30, 100)),
        ("GRU", (30, 100)),
        ("Embedding", (100, 50)),
        ("MultiheadAttention", (64, 4)),
        ("BatchNorm2d", (5,)),
        ("LayerNorm", (5,)),
    ],
)
def test_initial_weights_have_pytorchs_distribution(name, arguments):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*arguments).state_dict()
    for key, value in getattr(nn, name)(gl.Context(), *arguments).state_dict().items():
        expected = theirs[key].numpy()
        assert value.dtype == expected.dtype
        assert value.std() == pytest.approx(expected.std(), rel=0.15)
        assert value.mean() == pytest.approx(expected.mean(), abs=0.3 * expected.std().item())


def test_causal_attention_equals_a_triangular_mask():
    ctx = gl.Context()
    layer, x = nn.MultiheadAttention(ctx, 6, 2), ctx.constant(np.random.default_rng(0).standard_normal(STEPS))
    causal, weights = layer(x, x, x, need_weights=False, is_causal=True)
    assert weights is None
    masked = layer(x, x, x, attn_mask=~np.tri(5, dtype=bool))
    np.testing.assert_allclose(causal, masked[0], atol=1e-6)
    np.testing.assert_allclose(layer(x, x, x, is_causal=True)[1], masked[1], atol=1e-6)


def test_causal_attention_holds_no_matrix_of_scores():
    ctx, length = gl.Context(), 2048
    layer, x = nn.MultiheadAttention(ctx, 6, 2), ctx.input((1, length, 6))
    loss = layer(x, x, x, need_weights=False, is_causal=True)[0].sum()
    assert ctx.graph(loss).backward(loss).arena_bytes < length * length


def test_a_sample_that_is_all_padding_gets_no_attention_and_no_gradient():
    ctx = gl.Context()
    layer, x = nn.MultiheadAttention(ctx, 6, 2), ctx.constant(np.random.default_rng(0).standard_normal((2, 5, 6)))
    outputs, weights = layer(x, x, x, key_padding_mask=np.array([[False] * 5, [True] * 5]))
    np.testing.assert_allclose(weights.numpy().sum(-1), [[1] * 5, [0] * 5], rtol=1e-6)
    gradient = gl.grad(outputs.sum() + (weights * weights).sum(), [x])[0].numpy()
    assert np.isfinite(gradient).all()
    assert gradient[0].any()
    assert not gradient[1].any()


def test_embedding_keeps_its_padding_row_at_zero():
    ctx = gl.Context()
    layer = nn.Embedding(ctx, 4, 2, padding_idx=-1)
    rows = layer(ctx.constant([[0, 3], [0, 1]]))
    np.testing.assert_array_equal(rows.numpy()[0], [layer.weight.numpy()[0], [0, 0]])
    np.testing.assert_array_equal(gl.grad(rows.sum(), layer.weight)[0], [[2, 2], [1, 1], [0, 0], [0, 0]])


def test_dropout_acts_only_in_training():
    ctx = gl.Context()
    model = nn.Sequential(nn.Dropout(0.75))
    dropped = model(ctx.ones(4000)).numpy()
    assert set(dropped) == {0, 4}
    assert dropped.mean() == pytest.approx(1, abs=0.1)
    assert (model.eval()(ctx.ones(9)).numpy() == 1).all()

    lstm, x = nn.LSTM(ctx, 6, 8, 2, dropout=0.5), ctx.ones(STEPS)
    for training in (True, False):
        graph = ctx.graph(lstm.train(training)(x)[0])
        assert np.array_equal(graph.run(), graph.run()) != training


class Tied(nn.Module):
    def __init__(self, ctx):
        super().__init__()
        self.scale = ctx.param([2.0])
        self.embed = nn.Embedding(ctx, 5, 3)
        self.blocks = [nn.Sequential({"norm": nn.BatchNorm1d(ctx, 3), "act": gl.relu})]
        self.head = nn.Linear(ctx, 3, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.scale * self.head(self.blocks[0](self.embed(tokens)))


def test_tensors_are_found_and_named_by_their_place():
    ctx = gl.Context()
    model = Tied(ctx)
    names = ["scale", "embed.weight", "blocks.0.norm.weight", "blocks.0.norm.bias"]
    assert [name for name, _ in model.named_parameters()] == names
    assert [parameter.name for parameter in model.parameters()] == names
    assert ctx["blocks.0.norm.running_var"] is model.blocks[0].norm.running_var
    assert "head.weight" in model.state_dict()
    assert "(norm): BatchNorm1d(num_features=3" in repr(model)


def test_state_dict_moves_a_model_between_backends(tmp_path):
    source, target = Tied(gl.Context("cpu", seed=1)), Tied(gl.Context("reference", seed=2))
    source([0, 1, 4]).numpy()
    gl.save(tmp_path / "model.safetensors", {k: v for k, v in source.state_dict().items() if k != "head.weight"})
    target.load_state_dict(gl.load(tmp_path / "model.safetensors"))
    np.testing.assert_allclose(target.eval()([2, 3]), source.eval()([2, 3]), atol=1e-5)


def test_load_state_dict_changes_nothing_when_a_value_does_not_fit():
    layer = nn.Linear(gl.Context(), 2, 1)
    before, weight = layer.state_dict(), np.full((1, 2), 7)
    for state, message in [
        ({"weight": weight}, "lack 'bias'"),
        ({"weight": weight, "bias": [0], "gain": [0]}, "no place for 'gain'"),
        ({"weight": weight, "bias": np.zeros(2)}, r"'bias' has shape \(2,\), but the model needs \(1,\)"),
        ({"weight": weight, "bias": ["a"]}, "bias"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            layer.load_state_dict(state)
        np.testing.assert_array_equal(layer.weight, before["weight"])
    assert layer.load_state_dict({"weight": weight, "gain": [0]}, strict=False) == (["bias"], ["gain"])
    np.testing.assert_array_equal(layer.weight, weight)


def test_frozen_layers_are_not_trained():
    ctx = gl.Context()
    model = nn.Sequential(nn.Linear(ctx, 2, 2), nn.Tanh(), nn.Linear(ctx, 2, 1))
    for changed in (["2.weight", "2.bias"], ["0.weight", "0.bias", "2.weight", "2.bias"]):
        model[:1].requires_grad_("0.bias" in changed)
        before, loss = model.state_dict(), model(ctx.ones((1, 2))).sum()
        ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.1)).run()
        assert [name for name, value in model.state_dict().items() if (value != before[name]).any()] == changed


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda ctx: nn.Linear(3, 4, 5), TypeError, "Context first"),
        (lambda ctx: nn.Conv2d(ctx, 3, 4, 3, groups=2), ValueError, "2 groups"),
        (lambda ctx: nn.Conv2d(ctx, 3, 4, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda ctx: nn.MultiheadAttention(ctx, 6, 4), ValueError, "4 heads"),
        (lambda ctx: nn.Sequential(nn.ReLU), TypeError, "modules and functions"),
        (lambda ctx: nn.BatchNorm2d(ctx, 3)(ctx.ones((2, 3))), ValueError, "4 axes"),
        (lambda ctx: nn.LSTM(ctx, 3, 4)(ctx.ones((2, 5, 4))), ValueError, r"\(batch, steps, 3\)"),
        (lambda ctx: nn.LSTM(ctx, 3, 4)(ctx.ones((2, 0, 3))), ValueError, "no steps"),
        (lambda ctx: nn.LSTM(ctx, 3, 4)(ctx.ones((2, 5, 3)), ctx.ones((1, 2, 4))), TypeError, "pair"),
        (lambda ctx: nn.GRU(ctx, 3, 4)(ctx.ones((2, 5, 3)), ctx.ones((2, 4))), ValueError, r"\(1, 2, 4\)"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(gl.Context())


@pytest.mark.parametrize("name", ["Linear", "Embedding", "Conv2d", "BatchNorm2d", "LayerNorm", "LSTM", "GroupNorm"])
def test_a_layer_without_its_context_says_so(name):
    with pytest.raises(TypeError, match=f"{name} takes a Context first"):
        getattr(gl.nn, name)(4)


def test_a_subclass_may_order_its_own_arguments():
    class Square(gl.nn.Linear):
        def __init__(self, size, ctx):
            super().__init__(ctx, size, size)

    assert Square(3, gl.Context()).weight.shape == (3, 3)


def test_a_subclass_of_a_layer_without_settings_keeps_its_own_ways():
    class Scaled:
        def __init__(self, scale):
            self.scale, self._adapted = scale, False

    class ScaledTanh(nn.Tanh, Scaled): ...

    layer = ScaledTanh(2)
    assert repr(layer) == "ScaledTanh(scale=2)"
    assert layer.load_state_dict({}) == ([], [])


def test_habits_from_pytorch_get_their_own_messages():
    layer = gl.nn.Linear(gl.Context(), 2, 3)
    for optimizer in (gl.optim.SGD, gl.optim.AdamW):
        with pytest.raises(TypeError, match="takes no parameters"):
            optimizer(layer.parameters(), lr=0.1)
    with pytest.raises(TypeError, match=r"gl\.load"):
        layer.load_state_dict("weights.gguf")
