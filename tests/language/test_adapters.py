"""Adapters for language models, and their files, against peft. tests/llm has llama.cpp load them."""

import copy
import json

import gguf
import gradloom as gl
import numpy as np
import peft
import pytest
import torch
from gradloom._cli import main
from support.adapters import loss_of, with_peft
from support.decoders import logits_of, random_ids, reference, write_folder, write_gguf

IDS = random_ids(2, 24)
LABELS = np.where(np.arange(24) < [[5], [11]], -100, np.roll(IDS, -1, axis=1))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load(source, adapter=None):
    return gl.llm.load(gl.Context(threads=1), source, adapter)


def assert_logits(model, expected):
    np.testing.assert_allclose(model(IDS).numpy(), logits_of(expected, IDS), atol=3e-4)


@pytest.mark.parametrize("name", ["llama", "qwen2-yarn", "qwen3", "gemma3"])
def test_each_gradient_and_twenty_losses_are_pefts(folder, name):
    theirs = with_peft(name, "start")
    ours = load(write_folder(folder / "base", reference(name), with_tokenizer=False), "start")
    wanted = {key: param for key, param in theirs.named_parameters() if param.requires_grad}
    loss = ours.loss(IDS, LABELS)
    backward = ours.context.graph(loss).backward(loss)
    backward.run()
    loss_of(theirs, IDS, LABELS).backward()
    assert len(ours.parameters()) == len(wanted)
    for key, param in ours.named_parameters():
        expected = wanted[f"base_model.model.{key.replace('.weight', '.default.weight')}"].grad.numpy()
        assert np.abs(expected).max() > 1e-4, key
        np.testing.assert_allclose(param.grad.numpy(), expected, atol=1e-4 * np.abs(expected).max(), err_msg=key)

    step = backward.optimize(gl.optim.AdamW(2e-3, weight_decay=0.01))
    optimizer, expected = torch.optim.AdamW(wanted.values(), 2e-3, weight_decay=0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        (value := loss_of(theirs, IDS, LABELS)).backward()
        optimizer.step()
        expected.append(value.item())
    assert expected[-1] < 0.7 * expected[0]
    np.testing.assert_allclose([step.run() for _ in expected], expected, rtol=2e-4)


@pytest.mark.parametrize("name", ["llama", "qwen2-yarn"])
def test_query_and_key_rows_are_permuted_on_the_way_in_and_out(folder, name):
    theirs = with_peft(name, "theirs")
    bases = write_gguf("base.gguf", reference(name)), write_folder(folder / "base", reference(name), False)
    for writer, reader in (bases, bases[::-1]):
        assert_logits(model := load(writer, "theirs"), theirs)
        model.save_adapter("ours.gguf")
        assert_logits(load(reader, "ours.gguf"), theirs)
        model.save_adapter("ours")
        again = peft.PeftModel.from_pretrained(copy.deepcopy(reference(name)), "ours")
        np.testing.assert_array_equal(logits_of(again, IDS), logits_of(theirs, IDS))

    file = gguf.GGUFReader("ours.gguf")
    settings = {key: file.fields[key].contents() for key in ("general.type", "adapter.type", "adapter.lora.alpha")}
    assert list(settings.values()) == ["adapter", "lora", 8]
    assert file.fields["adapter.lora.alpha"].types == [gguf.GGUFValueType.FLOAT32]
    shapes = {tensor.name: tensor.data.shape for tensor in file.tensors}
    assert (shapes["blk.1.attn_k.weight.lora_a"], shapes["blk.1.attn_k.weight.lora_b"]) == ((4, 64), (32, 4))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"target_modules": ["layers.1.self_attn.q_proj", "down_proj", "lm_head"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.0.mlp.up_proj": 3}},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_pefts_settings_survive_both_formats(settings):
    theirs = with_peft("llama", "theirs", **settings)
    model = load(write_gguf("base.gguf", reference("llama")), "theirs")
    model.save_adapter("ours.gguf")
    assert_logits(load("base.gguf", "ours.gguf"), theirs)
    model.save_adapter("ours")
    assert_logits(model, peft.PeftModel.from_pretrained(copy.deepcopy(reference("llama")), "ours"))


def test_lora_leaves_the_output_layer_out_and_generation_follows_it():
    model = load(write_gguf("base.gguf", reference("llama")))
    before = model.session().feed(IDS[0])
    with pytest.raises(ValueError, match="no adapters to save"):
        model.save_adapter("none.gguf")
    names = [name for name, _ in gl.nn.lora(model).named_parameters()]
    assert len(names) == 2 * 7 * 2 and not any("lm_head" in name for name in names)
    np.testing.assert_allclose(model.session().feed(IDS[0]), before, atol=1e-5)
    for param in model.parameters():
        gl.init.normal(param, std=0.05)
    after = model.session().feed(IDS[0])
    assert np.abs(after - before).max() > 0.1
    np.testing.assert_allclose(after, model(IDS).numpy()[0, -1], atol=1e-4)


def test_the_commands_apply_and_merge_an_adapter(folder, capsys):
    theirs = with_peft("llama", "theirs")
    for base in (write_folder(folder / "base", reference("llama")), write_gguf("base.gguf", reference("llama"))):
        assert main(["convert", str(base), "merged.gguf", "--adapter", "theirs"]) == 0
        assert_logits(load("merged.gguf"), theirs)

    gl.llm.convert("base.gguf", "q8.gguf", "q8_0")
    assert main(["convert", "q8.gguf", "merged-q8.gguf", "--adapter", "theirs"]) == 0
    np.testing.assert_allclose(load("merged-q8.gguf")(IDS).numpy(), load("q8.gguf", "theirs")(IDS).numpy(), atol=0.03)

    def reply(*arguments):
        capsys.readouterr()
        assert main(["generate", *arguments, "Hi", "--temperature=0", "--max-tokens=8", "--exact"]) == 0
        return capsys.readouterr().out

    assert reply("--adapter=theirs", "base.gguf") == reply("merged.gguf") != reply("base.gguf")


def test_a_bad_adapter_is_refused_by_cause(folder):
    with_peft("llama", "theirs")
    model = load(write_gguf("base.gguf", reference("llama")), "theirs")
    model.save_adapter("good.gguf")
    good = gl.load("good.gguf")
    tensors, first = dict(good), "blk.0.attn_q.weight.lora_a"
    for changes, metadata, message in [
        ({first: None}, {}, "lora_a' is missing"),
        ({first: tensors[first][:, 1:]}, {}, r"has shape \(4, 63\)"),
        ({first: tensors[first] * np.nan}, {}, "finite"),
        ({"blk.9.attn_q.weight.lora_a": tensors[first]}, {}, "blk.9.* is not a factor"),
        ({}, {"general.architecture": "qwen2"}, "for qwen2, and the model is llama"),
    ]:
        kept = {name: values for name, values in (tensors | changes).items() if values is not None}
        gl.save("bad.gguf", kept, good.metadata | metadata)
        with pytest.raises(ValueError, match=f"bad.gguf.*{message}"):
            load("base.gguf", "bad.gguf")
    settings = json.loads((file := folder / "theirs/adapter_config.json").read_text())
    for changes, message in [({"use_dora": True}, "DoRA"), ({"r": 5}, "rank 4"), ({"peft_type": "IA3"}, "IA3")]:
        file.write_text(json.dumps(settings | changes))
        with pytest.raises(ValueError, match=message):
            load("base.gguf", "theirs")
    with pytest.raises(ValueError, match="not an adapter"):
        load("base.gguf", "base.gguf")
    with pytest.raises(FileNotFoundError):
        load("base.gguf", "absent")
    with pytest.raises(ValueError, match="the model itself"):
        model.save_adapter("base.gguf")
