"""What each release promised: its public names, arguments and flags still work, and its files still open whole."""

import ast
import json

import gradloom as gl
import numpy as np
import pytest
from gradloom._cli import main
from gradloom_examples.char_rnn.train import main as char_rnn
from support import FIXTURES, promises


@pytest.fixture(params=sorted(FIXTURES.glob("[0-9]*")), ids=lambda path: path.name)
def release(request):
    return request.param


def parameters(signature):
    """The names that take a position, those that take a keyword, the defaults, and whether any others are taken."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    positional, keyword_only = [a.arg for a in found.posonlyargs + found.args], [a.arg for a in found.kwonlyargs]
    pairs = [*zip(positional[::-1], found.defaults[::-1], strict=False)]
    pairs += zip(keyword_only, found.kw_defaults, strict=True)
    defaults = {name: ast.unparse(value) for name, value in pairs if value}
    keywords = {a.arg for a in found.args} | set(keyword_only)
    return positional, keywords, defaults, {star for star in ("vararg", "kwarg") if getattr(found, star)}


def keeps(old, new):
    """Whether all that could be done with `old` does the same with `new`."""
    if new is None or not old.startswith("("):
        return new is not None and (old == "read" or new == old)
    if not new.startswith("("):
        return False
    positional, keywords, defaults, stars = parameters(old)
    now_positional, now_keywords, now_defaults, now_stars = parameters(new)
    return (
        (now_positional if "vararg" in stars else now_positional[: len(positional)]) == positional
        and keywords <= now_keywords
        and stars <= now_stars
        and defaults.items() <= now_defaults.items()
        and {*now_positional, *now_keywords} <= {*positional, *keywords, *now_defaults}
    )


@pytest.mark.parametrize(
    ("old", "kept", "broken"),
    [
        ("(a, b=1)", ["(a, b=1, c=2)", "(a=0, b=1, *, c=2)"], ["(a)", "(a, b=2)", "(a, b)", "(x, b=1)", "read", None]),
        ("(a, b)", ["(a, b, *c, **d)"], ["(b, a)", "(a, *, b)", "(a, /, b)", "(a, b, c)", "(a, b, *, c)"]),
        ("(a, /, *, b=1)", ["(a, b=1)"], ["(a, b=1, /)"]),
        ("(*a, **b)", ["(*x, c=1, **y)"], ["(*a)", "(c=1, *a, **b)"]),
        ("read write", ["read write"], ["read", "()", None]),
    ],
)
def test_the_check_tells_an_addition_from_a_change(old, kept, broken):
    assert [new for new in kept + broken if keeps(old, new)] == kept


def test_names_and_signatures(release):
    promised, now = json.loads((release / "api.json").read_text()), promises.python_api()
    assert {name: (old, now.get(name)) for name, old in promised.items() if not keeps(old, now.get(name))} == {}


def test_commands_and_flags(release):
    promised, now = json.loads((release / "commands.json").read_text()), promises.commands()
    assert promised.keys() - now.keys() == set()
    for name, old in promised.items():
        new = now[name]
        assert (new["values"], new["default"]) == (old["values"], old["default"]), name
        assert new["required"] <= old["required"], name
        assert "choices" not in new or set(old["choices"]) <= set(new["choices"]), name
    old_commands = {name.rpartition(" ")[0] for name in promised}
    added = now.keys() - promised.keys()
    assert [name for name in added if now[name]["required"] and name.rpartition(" ")[0] in old_commands] == []


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors", ".npz", ""])
def test_weights(release, suffix):
    weights = gl.load(release / f"tensors{suffix}")
    assert_same(weights, promises.tensors())
    expected = {
        key: np.asarray(v).item() if np.isscalar(v) else v for key, v in promises.metadata(suffix, release.name).items()
    }
    assert weights.metadata == expected
    assert all(isinstance(weights.metadata[key], type(value)) for key, value in expected.items())


@pytest.mark.parametrize(("kind", "dtype"), [("f16", "float16"), ("bf16", "bfloat16"), ("q8_0", "f"), ("q4_0", "f")])
def test_stored_types(release, kind, dtype):
    weights, expected = gl.load(release / f"{kind}.gguf"), promises.blocks()[kind]
    assert weights["matrix"].dtype == dtype
    assert_same({name: array.astype("float32") for name, array in weights.items()}, expected)


def test_the_checkpoint_holds_the_weights_and_resumes(release, tmp_path):
    assert_same(gl.training.load_weights(release / "run.ckpt"), np.load(release / "state.npz"))
    (tmp_path / "run.ckpt").write_bytes((release / "run.ckpt").read_bytes())
    ctx = gl.Context("reference", seed=0)
    model, data, options = promises.network(ctx), gl.Dataset(*promises.samples()), {"epochs": 1, "batch_size": 4}
    gl.fit(ctx, model, data, gl.optim.AdamW(lr=1e-3), **options, checkpoint=tmp_path / "run.ckpt", resume=True)
    assert_same(model.state_dict(), np.load(release / "state.npz"))


def test_the_onnx_file_and_its_outputs(release, tmp_path, capsys):
    assert main(["inspect", str(release / "outputs.npy")]) == 0
    assert "float32  (8, 2)" in capsys.readouterr().out
    assert main(["run", str(release / "network.onnx"), str(release / "inputs.npy"), "-o", f"{tmp_path}/y.npy"]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), np.load(release / "outputs.npy"), rtol=1e-5, atol=1e-6)


def test_the_character_model_continues_its_text(release, capsys):
    char_rnn(["--load", str(release / "char-rnn.gguf"), "--prompt=ab", "--chars=8", "--temperature=0"])
    assert capsys.readouterr().out == "abc abc ab\n"
