"""The table of ATen ops, and views and writes in place, against eager PyTorch."""

import gradloom as gl
import pytest
import torch
from gradloom.torch import _aten
from gradloom.torch._tracer import Tracer
from support.pytorch import check_compiled, check_loaded, compiled
from torch import nn
from torch.nn import functional as F

INDICES = [[2, 0, 2], [1, 3, 0]]


def indices():
    return torch.tensor(INDICES)


def arithmetic(x):
    y, whole = x.flip(0).abs() + 0.5, (x * 5).long()
    floats = (
        x.add(y, alpha=2),
        1 - x,
        x.sub(y, alpha=3),
        x / y,
        y**x,
        2**x,
        x % y,
        x.fmod(y),
        x.atan2(y),
        -x,
        whole // 3,
    )
    roundings = [whole.div(-3, rounding_mode=mode) for mode in (None, "floor", "trunc")]
    return *floats, *roundings, x.maximum(y), x.minimum(y), x.clamp(-0.5, 0.5), (x > 0) + (x < 1), whole * 0.5


def functions(x):
    inside, positive = x.tanh() * 0.9, x.abs() + 0.1
    anywhere = "sign sgn floor ceil round trunc exp expm1 sin cos atan erf sigmoid sinh cosh asinh exp2"
    domains = {anywhere: x, "asin acos tan atanh": inside, "log log1p log2 log10 sqrt rsqrt reciprocal": positive}
    return [getattr(torch, name)(value) for names, value in domains.items() for name in names.split()]


def logic(x):
    a, b = x > 0, x.flip(1) <= 0.5
    tests = x == x.flip(0), x != x.relu(), x < 0, x >= 0, x.log().isnan(), (1 / x.relu()).isinf(), a.any(1), b.all()
    joined = a & b, a | b, a ^ b, ~a, a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not()
    return *tests, *joined, torch.where(a, x, 2.0), x.masked_fill(b, -1), x.tril(), x.triu(1)


def activations(x):
    x = x.round() * 3  # The values at which gradients jump.
    kinds = F.relu, F.relu6, F.hardswish, F.silu, F.gelu, F.elu, F.selu, F.leaky_relu, F.softplus, F.logsigmoid, F.mish
    return *(kind(x) for kind in kinds), F.gelu(x, approximate="tanh"), F.glu(x), x.softmax(0), x.log_softmax(1)


def reductions(x):
    plain = x.sum(), x.sum(1, True), x.mean((0, 1)), x.prod(0), x.amax(1), x.amin(), x.max(), x.logsumexp(0)
    spreads = x.var(), x.std(1, correction=0), *torch.var_mean(x, 0), x.var(1, False), x.norm(dim=1), x.cumsum(1)
    orders = x.argmax(), x.argmin(1), *x.round().max(1), *x.min(0, True), *x.sort(0, True), *x.topk(2)
    return *plain, *spreads, *orders, x[0, 0].sum(0), F.normalize(x)


def shapes(x):
    views = x.T.reshape(3, 8), x[None].permute(2, 0, 1).squeeze(), x[1:, ::2], x[-1], x[:1].expand(3, 6), x.t()
    pieces = *x.chunk(4, 1), *x.split([1, 3]), *x.unbind(), x.unfold(1, 3, 2), x.diagonal(1), x.diagonal(-2)
    pads = [F.pad(x[None], (2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")]
    joined = torch.cat([x, x[:1].long()]), torch.stack([x, x.detach()], 1), x.repeat(2, 1, 2), x.roll(2, 1)
    return *views, *pieces, *pads, *joined, x.repeat_interleave(2, 0), F.pixel_shuffle(x.view(4, 2, 3), 2)


def lookups(x):
    at, once = indices(), torch.tensor([[2, 0], [1, 3]])
    reads = x[at], x[:, at], x[at, at], x.index_select(1, at[0]), x.gather(1, at), F.embedding(at, x, 2)
    writes = x.scatter(1, once, x[2:, :2]), x.scatter(0, once, 7.0), x.scatter_add(0, at, x[:2, :3] * 2)
    return *reads, *writes, x.index_add(0, at[0], x[1:]), F.one_hot(at, 5), x.index_put((at[1],), x[0])


def sources(x):
    made = x.new_zeros(6), torch.ones(6), torch.full_like(x, 3), torch.arange(1, 4, 0.5), torch.eye(4, 6)
    return [x + value for value in (*made, torch.linspace(0, 1, 6), torch.tensor([1.0, 2, 3] * 2))]


def products(x):
    y = x.view(2, 3, 4)
    added = torch.addmm(x[0, :4], x, x.T, beta=2, alpha=3), torch.baddbmm(y[..., :3], y, y.mT, beta=0)
    return x @ x.T, x.mv(x[0]), x[0].dot(x[1]), y.bmm(y.mT), *added, torch.einsum("bij,kj->bki", y, y[0])


def windows(x):
    line, image, volume = x[None], x.view(1, 2, 3, 4), x.view(1, 1, 2, 3, 4)
    convolutions = [
        F.conv1d(line, x[:2].view(2, 2, 3), x[0, :2], padding="same", groups=2),
        F.conv2d(image, x.view(3, 2, 2, 2), None, (1, 2), 1, (2, 1)),
        F.conv3d(volume, x.view(3, 1, 2, 2, 2)),
        F.conv_transpose2d(image, x.view(2, 3, 2, 2), None, 2, 1, 1),
    ]
    pools = F.max_pool1d(line, 2), F.max_pool2d(image, 2, ceil_mode=True), F.avg_pool2d(image, 3, 1, 1, False, False)
    adaptive = F.adaptive_avg_pool2d(image, (2, 3)), F.adaptive_max_pool2d(image, (2, 3)), F.avg_pool3d(volume, 2)
    resized = [F.interpolate(image, size, mode=mode) for size in ((6, 8), (4, 7)) for mode in ("nearest", "bilinear")]
    return *convolutions, *pools, *adaptive, *resized, F.grid_sample(image, x.view(1, 3, 4, 2), align_corners=False)


def norms_and_losses(x):
    image, labels, y = x.view(2, 4, 3), torch.tensor([1, 5, -100, 0]), x.flip(0).sigmoid()
    norms = F.layer_norm(x, (6,), x[0]), F.rms_norm(x, (6,)), F.group_norm(image, 2), F.instance_norm(image)
    entropies = F.cross_entropy(x, labels, label_smoothing=0.1), F.cross_entropy(x[0], labels[0]), F.nll_loss(x, labels)
    others = F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.binary_cross_entropy_with_logits(x, y, reduction="none")
    masks = {"is_causal": True}, {"attn_mask": x[:, :4] > -1}, {"attn_mask": x[:, :4], "scale": 2.0}
    return *norms, *entropies, *others, *(F.scaled_dot_product_attention(image, image, image, **m) for m in masks)


def writes_in_place(x):
    y = x * 2
    row, column = y[1], y.T[2]
    y[1:3, 2:] = x[0, :4]
    y[:, ::2] += x[:, 1::2].sin()
    column.add_(1).neg_()
    y[y < -1] = 0
    y.view(-1)[5:9].fill_(3)
    y.diagonal().zero_()
    z = y + 1
    z.unsqueeze_(0).transpose_(1, 2)[0, 0] = 5
    return y, row + 0, column + 0, z


def writes_into_new_tensors(x):
    zeros, literal, detached = torch.zeros(4, 6), torch.tensor([1.0, 2, 3]), (x * 3).detach()
    zeros[1:, 0] = x[0, :3]
    literal *= 2
    detached += x.sin()
    shuffled = torch.empty_like(x).index_copy_(0, torch.tensor([2, 0, 3, 1]), x)
    return zeros, zeros.T * x.T, literal * x[1, 3:], detached, shuffled


def writes_that_autograd_does_not_see(x):
    y, z = x * 2, x * 3
    with torch.no_grad():
        y.clamp_(-1, 1)
        scale = x.exp()
    z.detach().round_()
    return y * scale, z * x


CASES = [
    *(arithmetic, functions, logic, activations, reductions, shapes, lookups, sources, products, windows),
    *(norms_and_losses, writes_in_place, writes_into_new_tensors, writes_that_autograd_does_not_see),
]


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(4, 6))

    def forward(self, x):
        return self.function(self.weight + x)


def check_both_ways(module, *arguments):
    check_loaded(gl.torch.load(gl.Context(), module, arguments), module, *arguments)
    check_compiled(compiled(module), module, *arguments)


pytestmark = pytest.mark.filterwarnings("error::gradloom.torch.FallbackWarning")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_ops(case):
    check_both_ways(Applied(case), torch.zeros(4, 6))


class Calling(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *arguments):
        return self.layer(*arguments)


@pytest.mark.parametrize(
    ("make", "state"),
    [
        (lambda: nn.LSTM(3, 4, 2, bias=False), lambda: (torch.randn(2, 2, 4), torch.randn(2, 2, 4))),
        (lambda: nn.LSTM(3, 4, proj_size=2), lambda: None),
        (lambda: nn.GRU(3, 4), lambda: torch.randn(1, 2, 4)),
        (lambda: nn.RNN(3, 4), lambda: None),
    ],
    ids=["lstm", "projections", "gru", "rnn"],
)
def test_recurrent_layers(make, state):
    check_both_ways(Calling(make()), torch.randn(5, 2, 3), state())


@pytest.mark.parametrize("trains", [True, False])
def test_pytorchs_transformer(trains):
    check_both_ways(
        Calling(nn.Transformer(8, 2, 1, 1, 8, 0.0, batch_first=True)).train(trains), *torch.randn(2, 2, 5, 8)
    )


def test_cond_computes_the_branch_that_the_data_picks():
    module = Applied(lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x,)))
    model = gl.torch.load(gl.Context(), module, torch.zeros(4, 6))
    for shift in (-3.0, 3.0):
        check_loaded(model, module, torch.full((4, 6), shift))


def test_draws_have_pytorchs_distributions():
    class Draws(nn.Module):
        def forward(self, x):
            in_place = x.clone().uniform_(2, 4), x.clone().normal_(1, 3), x.new_empty(x.shape).bernoulli_(0.2)
            return torch.rand_like(x), torch.randn(x.shape), *in_place, torch.bernoulli(x), F.dropout1d(x[:, None])

    x = torch.full((100_000,), 0.7)
    for ours, theirs in zip(gl.torch.load(gl.Context(), Draws(), x)(x), Draws()(x), strict=True):
        values, theirs = ours.numpy(), theirs.numpy()
        assert (values.mean(), values.std()) == pytest.approx(
            (theirs.mean(), theirs.std()), abs=0.02 * float(theirs.std())
        )


def test_every_name_in_the_tables_is_an_op():
    names = [*_aten.TABLE, *_aten.DECOMPOSITIONS]
    assert [name for name in names if not hasattr(torch.ops.aten, name) and not hasattr(torch.ops.prims, name)] == []


def test_a_new_literal_is_never_taken_for_a_tensor_that_was_freed():
    """Each literal leaves a temporary behind, whose address the next one may get."""
    tracer = Tracer(gl.Context(), {torch.int64: "int64"})
    with tracer.tracing(False):
        literals = [torch.tensor([number]).unsqueeze_(0) for number in range(300)]
    assert [tracer.place_of(literal).read().item() for literal in literals] == list(range(300))
