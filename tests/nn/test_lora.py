"""Adapters, against peft and against weights that NumPy has merged."""

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom import nn
from onnx import TensorProto, helper, numpy_helper, save

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(12, 32)).astype("f4"), RNG.integers(5, size=12)


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5)


def network(ctx):
    return nn.Sequential(
        {
            "first": nn.Linear(ctx, 32, 16),
            "norm": nn.LayerNorm(ctx, 16),
            "act": nn.Tanh(),
            "head": nn.Linear(ctx, 16, 5),
        }
    )


def randomize(model):
    """Returns each adapter's change to its weight, at the default alpha / rank of 2."""
    rng = np.random.default_rng(1)
    values = {name: rng.normal(0, 0.1, old.shape).astype("f4") for name, old in nn.lora_state_dict(model).items()}
    model.load_state_dict(values, strict=False)
    values = nn.lora_state_dict(model)
    layers = [name.removesuffix("lora_A.weight") for name in values if "lora_A" in name]
    return {name[:-1]: 2 * values[f"{name}lora_B.weight"] @ values[f"{name}lora_A.weight"] for name in layers}


def trained(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def test_gradients_and_steps_equal_pefts():
    peft = pytest.importorskip("peft")
    ctx = gl.Context()
    ours, theirs = network(ctx), torch.nn.Sequential()
    parts = [torch.nn.Linear(32, 16), torch.nn.LayerNorm(16), torch.nn.Tanh(), torch.nn.Linear(16, 5)]
    for (name, _), part in zip(ours.named_children(), parts, strict=True):
        theirs.add_module(name, part)
    theirs.load_state_dict({name: torch.tensor(value) for name, value in ours.state_dict().items()})
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=6, target_modules=["first", "head"]), theirs)
    assert nn.lora(ours, rank=4, alpha=6) is ours
    start = nn.lora_state_dict(ours)
    assert not start["first.lora_B.weight"].any()
    assert 0.9 < np.abs(start["first.lora_A.weight"]).max() * 32**0.5 <= 1
    assert list(start) == list(peft.get_peft_model_state_dict(theirs)) == trained(ours)
    randomize(ours)
    peft.set_peft_model_state_dict(theirs, {k: torch.tensor(v) for k, v in nn.lora_state_dict(ours).items()})

    loss = gl.cross_entropy(ours(ctx.constant(X)), LABELS)
    backward = ctx.graph(loss).backward(loss)
    step, optimizer = (
        backward.optimize(gl.optim.AdamW(1e-2, weight_decay=0.01)),
        torch.optim.AdamW(theirs.parameters(), 1e-2),
    )
    for _ in range(20):
        optimizer.zero_grad()
        wanted = torch.nn.functional.cross_entropy(theirs(torch.tensor(X)), torch.tensor(LABELS))
        wanted.backward()
        backward.run()
        for name in start:
            gradient = theirs.get_parameter(name.replace(".weight", ".default.weight")).grad
            close(dict(ours.named_parameters())[name].grad.numpy(), gradient)
        optimizer.step()
        close(step.run(), wanted.item())


@pytest.mark.parametrize("kind", ["param", "quantized"])
def test_a_bare_layer_is_adapted_and_merged(kind):
    ctx = gl.Context()
    layer = nn.Linear(ctx, 32, 7)
    if kind == "quantized":
        layer.weight = ctx.constant(gl.quantize(layer.weight.numpy(), "q4_0"))
    weight, names = layer.weight.numpy(), list(layer.state_dict())
    weight += randomize(nn.lora(layer))[""]
    assert list(layer.state_dict()) == [*names, "lora_A.weight", "lora_B.weight"]
    assert (layer.lora_A.weight.shape, layer.lora_B.weight.shape) == ((16, 32), (7, 16))
    before = ctx.graph(layer(X))
    close(before.run(), X @ weight.T + layer.bias.numpy())
    assert nn.merge_lora(layer) is layer
    close(layer.weight.numpy(), weight)
    close(layer(X).numpy(), before.run())
    assert list(layer.state_dict()) == names and not hasattr(layer, "lora_A") and not trained(layer)


def test_layers_are_chosen_by_their_last_parts():
    def adapted(layers, unadapted=()):
        model = nn.Sequential({"a": network(ctx := gl.Context()), "b": network(ctx)})
        model.b._unadapted = unadapted
        return list(randomize(nn.lora(model, layers=layers)))

    assert adapted("head") == ["a.head", "b.head"]
    assert adapted(["b.first", "a.head"]) == ["a.head", "b.first"]
    assert adapted(None, ("head",)) == ["a.first", "a.head", "b.first"]
    assert adapted("b.head", ("head",)) == ["b.head"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": ["head", "ead"]}, "called 'ead'; they are 'first', 'head'"),
        ({"layers": "norm"}, "called 'norm'"),
        ({"layers": []}, "at least one"),
        ({"rank": 0}, "rank"),
        ({"alpha": np.nan}, "alpha"),
        ({"dropout": 1}, "dropout"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = network(gl.Context())
    with pytest.raises(ValueError, match=message):
        nn.lora(model, **arguments)
    assert trained(model) == list(model.state_dict()) and len(trained(model)) == 6


def test_calls_out_of_order_are_refused():
    model = network(gl.Context())
    with pytest.raises(ValueError, match="no adapters"):
        nn.merge_lora(model)
    with pytest.raises(ValueError, match="already has adapters"):
        nn.lora(nn.lora(model, layers="head"))
    with pytest.raises(ValueError, match="no linear layers"):
        nn.lora(model.norm)


def test_a_shared_layer_has_one_adapter_and_a_tied_table_is_left_alone():
    ctx = gl.Context()
    table, layer = nn.Embedding(ctx, 6, 6), nn.Linear(ctx, 6, 6, bias=False)
    layer.weight, weight = table.weight, table.weight.numpy()
    model = nn.lora(nn.Sequential(table, layer, layer))
    assert trained(model) == ["1.lora_A.weight", "1.lora_B.weight"]
    changed = weight + randomize(model)["1"]
    close(model([4, 1]).numpy(), weight[[4, 1]] @ changed.T @ changed.T)
    close(nn.merge_lora(model)([4, 1]).numpy(), weight[[4, 1]] @ changed.T @ changed.T)


@pytest.mark.parametrize("width", [8, 6])
def test_attention_has_four_projections(width):
    ctx = gl.Context()
    ours = nn.lora(nn.MultiheadAttention(ctx, 8, 2, kdim=width, vdim=width))
    theirs = torch.nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True)
    weights, changes = {k: v for k, v in ours.state_dict().items() if "lora" not in k}, randomize(ours)
    weights["out_proj.weight"] += changes.pop("out_proj")
    if width == 8:
        weights["in_proj_weight"] += np.concatenate([changes[f"{part}_proj"] for part in "qkv"])
    else:
        weights |= {f"{name}_weight": weights[f"{name}_weight"] + change for name, change in changes.items()}
    theirs.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    query, key = X[None, :, :8], X[None, :, :width]
    wanted = theirs(*map(torch.tensor, (query, key, key)))[0].detach()
    query = ctx.constant(query)
    key = query if width == 8 else ctx.constant(key)
    close(ours(query, key, key)[0].numpy(), wanted)
    close(nn.merge_lora(ours)(query, key, key)[0].numpy(), wanted)


def test_dropout_touches_only_the_adapters_input_and_only_in_training():
    ctx = gl.Context()
    layer = nn.lora(nn.Linear(ctx, 32, 32, bias=False), rank=32, alpha=32, dropout=0.5)
    layer.load_state_dict(dict.fromkeys(layer.state_dict(), np.eye(32, dtype="f4")))
    assert set(np.round(layer(X).numpy() / X).flat) == {1, 3}
    close(layer.eval()(X).numpy(), 2 * X)


def test_cached_graphs_follow_both_changes():
    model = network(gl.Context())
    predict, plain = gl.compile(model), model(X).numpy()
    close(predict(X), plain)
    frozen = nn.lora(model).state_dict()
    gl.fit(model.head.weight.context, model, gl.Dataset(X, LABELS), gl.optim.AdamW(1e-2), epochs=3, batch_size=4)
    assert [name for name, value in model.state_dict().items() if (value != frozen[name]).any()] == trained(model)
    tuned = model(X).numpy()
    assert np.abs(tuned - plain).max() > 0.1
    close(predict(X), tuned)
    nn.merge_lora(model).head.weight.set(np.zeros((5, 16)))
    close(predict(X)[0], model.head.bias.numpy())


def test_an_onnx_model_is_adapted_and_merged(tmp_path):
    rng = np.random.default_rng(2)
    table, first, last = (rng.normal(0, 0.5, shape).astype("f4") for shape in [(9, 4), (4, 6), (4, 6)])
    levels = rng.integers(-9, 9, (6, 6)).astype("int8")
    nodes = [
        helper.make_node("Gather", ["table.weight", "ids"], ["a"]),
        helper.make_node("MatMul", ["a", "onnx::MatMul_7"], ["b"], "/net/net.0/MatMul"),
        helper.make_node("DequantizeLinear", ["levels", "scale"], ["expanded"]),
        helper.make_node("MatMul", ["b", "expanded"], ["c"]),
        helper.make_node("Gemm", ["c", "fc.weight"], ["d"], transB=1, alpha=0.5),
        helper.make_node("Transpose", ["table.weight"], ["tied"]),
        helper.make_node("MatMul", ["d", "tied"], ["y"]),
    ]
    stored = {
        "table.weight": table,
        "onnx::MatMul_7": first,
        "fc.weight": last,
        "levels": levels,
        "scale": np.float32(0.1),
    }
    graph = helper.make_graph(
        nodes,
        "tied",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [3])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [3, 9])],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "tied.onnx")
    model, ids = gl.onnx.load(gl.Context(), tmp_path / "tied.onnx"), np.array([7, 0, 3])
    predict, names = gl.compile(model), list(model.state_dict())
    predict(ids)
    changes = randomize(nn.lora(model))
    assert list(changes) == ["net.0", "levels", "fc", "table"] and len(trained(model)) == 8
    wanted = table[ids]
    for weight, change in zip([first.T, levels.T * 0.1, last, table], changes.values(), strict=True):
        wanted = wanted @ (weight + change).T
    close(predict(ids), wanted / 2)
    nn.merge_lora(model)
    close(predict(ids), wanted / 2)
    close(model.state_dict()["fc.weight"], last + changes["fc"])
    assert list(model.state_dict()) == [*names, "table.merged_weight"]
