"""Loading a language model, and its logits and loss beside transformers'."""

import copy
import json

import gradloom as gl
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from gradloom.llm._rotary import interleave_rows
from support import decoders
from support.decoders import logits_of, random_ids, reference, write_folder, write_gguf


def load(path, **options):
    return gl.llm.load(gl.Context(), path, **options)


def check(model, expected_model):
    """Whole, then as a prompt in two parts that is followed by single tokens."""
    ids = random_ids(2, 40)
    expected = logits_of(expected_model, ids)
    np.testing.assert_allclose(model(ids).numpy(), expected, atol=1e-3)
    session = model.session()
    session.feed(ids[0, :9])
    fed = [session.feed(ids[0, 9:21]), *(session.feed([token]) for token in ids[0, 21:])]
    np.testing.assert_allclose(fed, expected[0, 20:], atol=1e-3)


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in removed} | changes))
    return folder


def edit_gguf(path, tensors=(), metadata=()):
    """None removes an item."""
    weights = gl.load(path)
    edited = (dict(weights) | dict(tensors), weights.metadata | dict(metadata))
    gl.save(path, *({key: value for key, value in items.items() if value is not None} for items in edited))
    return path


@pytest.mark.parametrize("name", decoders.MODELS)
def test_a_folder_gives_transformers_logits(tmp_path, name):
    check(load(write_folder(tmp_path, reference(name))), reference(name))


@pytest.mark.parametrize("name", decoders.PORTABLE)
def test_a_gguf_file_gives_transformers_logits(tmp_path, name):
    check(load(write_gguf(tmp_path / "model.gguf", reference(name))), reference(name))


def test_models_in_several_files(tmp_path):
    write_gguf(tmp_path / "model.gguf", reference("qwen3"), split_max_tensors=10)
    check(load(sorted(tmp_path.glob("*.gguf"))[1]), reference("qwen3"))
    check(load(write_folder(tmp_path / "folder", reference("qwen3"), max_shard_size="100KB")), reference("qwen3"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_stay_so_and_compute_in_float32(tmp_path, dtype):
    model = load(write_folder(tmp_path, copy.deepcopy(reference("gemma3")).to(dtype)))
    assert model.lm_head.weight.dtype.itemsize == 2
    check(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


@pytest.mark.parametrize("name", ["llama-tied-linear", "llama-biases-llama3", "qwen2-yarn", "qwen2-sliding", "gemma3"])
def test_configs_from_before_rope_parameters(tmp_path, name):
    rope = copy.deepcopy(reference(name).config.rope_parameters)
    older = {"sliding_window_pattern": 2, "rope_local_base_freq": 300} if name == "gemma3" else {}
    scaling = rope.get("full_attention", rope)
    older |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": {"type": scaling.pop("rope_type"), **scaling}}
    edit_config(write_folder(tmp_path, reference(name)), "rope_parameters", "layer_types", **older)
    check(load(tmp_path), reference(name))


def test_the_text_part_of_multimodal_gemma(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=decoders.config_of("gemma3"),
        vision_config=vision | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    whole = decoders.randomized(transformers.Gemma3ForConditionalGeneration(config))
    for is_original in (True, False):
        check(load(write_folder(tmp_path / str(is_original), whole, save_original_format=is_original)), whole)


@pytest.mark.parametrize("name", ["qwen2-yarn", "qwen3", "gemma3"])
def test_modules_have_transformers_names_and_no_parameters(tmp_path, name):
    model = load(write_gguf(tmp_path / "model.gguf", reference(name)))
    ours = {name for name, module in model.named_modules() if isinstance(module, gl.nn.Linear)}
    assert ours == {name for name, module in reference(name).named_modules() if isinstance(module, torch.nn.Linear)}
    assert dict(model.named_modules()).keys() <= dict(reference(name).named_modules()).keys()
    assert model.parameters() == []


@pytest.mark.parametrize("name", ["llama", "gemma3-scaled-capped"])
def test_the_loss_of_packed_examples_is_that_of_each_alone(tmp_path, name):
    model, ids = load(write_folder(tmp_path, reference(name))), random_ids(1, 30)
    labels, lengths = np.where(np.arange(30) % 4, np.roll(ids, -1), -100), [12, 1, 17]
    alone = np.concatenate([logits_of(reference(name), part) for part in np.split(ids, [12, 13], axis=1)], axis=1)
    starts = np.repeat([0, 12, 13], lengths)[None]
    np.testing.assert_allclose(model(ids, starts).numpy(), alone, atol=1e-3)
    for given, logits in ((starts, alone), (None, logits_of(reference(name), ids))):
        expected = torch.nn.functional.cross_entropy(torch.tensor(logits[0]), torch.tensor(labels[0]))
        x = model.context.input(ids.shape, "int64")
        loss = model.context.graph(model.loss(x, labels, given)).run({x: ids})
        np.testing.assert_allclose(loss, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_gradients_reach_the_queries_and_keys(tmp_path, name):
    model, ids = load(write_gguf(tmp_path / "model.gguf", reference(name))), random_ids(2, 21)
    theirs = copy.deepcopy(reference(name))
    theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    for part, heads in (("q_proj", 4), ("k_proj", 2)):
        layer = getattr(model.model.layers[0].self_attn, part)
        layer.weight = model.context.param(layer.weight.numpy())
        gradient = gl.grad(model.loss(ids[:, :-1], ids[:, 1:]), layer.weight)[0].numpy()
        gradient = interleave_rows(gradient, heads, undo=True) if name == "llama" else gradient
        np.testing.assert_allclose(gradient, getattr(theirs.model.layers[0].self_attn, part).weight.grad, atol=1e-5)


def test_the_loss_and_perplexity_never_hold_all_logits(tmp_path, monkeypatch):
    classes, tokens, arenas, run = 4000, 2048, [], gl.Graph.run
    path = write_folder(tmp_path, reference("llama", vocab_size=classes))
    model = gl.nn.lora(gl.llm.load(gl.Context(threads=1), path))
    loss = model.loss(ids := random_ids(1, tokens), ids)
    assert model.context.graph(loss).backward(loss).arena_bytes < 4 * classes * tokens / 2
    monkeypatch.setattr(gl.Graph, "run", lambda graph, feeds: arenas.append(graph.arena_bytes) or run(graph, feeds))
    next(gl.llm.perplexities(model, "x" * tokens, tokens))
    assert max(arenas) < 4 * classes * (tokens // 2) / 2


def test_a_model_without_a_vocabulary_computes_logits(tmp_path):
    for path in (
        write_folder(tmp_path / "folder", reference("llama"), with_tokenizer=False),
        write_gguf(tmp_path / "model.gguf", reference("llama"), with_vocabulary=False),
    ):
        check(model := load(path), reference("llama"))
        with pytest.raises((ValueError, OSError), match=r"tokenizer|vocabulary"):
            model.generate("Hello")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"num_key_value_heads": 3}, "4 query heads cannot share 3"),
        ({"num_hidden_layers": 3}, "'model.layers.2.self_attn.q_proj.weight' is missing"),
        ({"num_hidden_layers": 1}, "no place for the tensor 'model.layers.1"),
        ({"attention_bias": True}, "'model.layers.0.self_attn.q_proj.bias' is missing"),
        ({"intermediate_size": 90}, r"gate_proj.weight' has shape \(96, 64\), but the model needs \(90, 64\)"),
    ],
)
def test_a_bad_folder_is_refused_by_cause(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(edit_config(write_folder(tmp_path, reference("llama")), **changes))


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({}, {"general.type": "adapter"}, "'adapter'"),
        ({}, {"llama.block_count": None}, "llama.block_count is missing"),
        ({}, {"llama.expert_count": 8}, "llama.expert_count"),
        ({}, {"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({}, {"llama.rope.dimension_count": 8}, "rope.dimension_count"),
        ({"blk.1.ffn_up.weight": None}, {}, "'blk.1.ffn_up.weight' is missing"),
        ({"token_embd.weight": None}, {}, "'token_embd.weight' is missing"),
        ({"blk.0.attn_k.weight": np.ones((64, 32), "f")}, {}, r"'blk.0.attn_k.weight' has shape \(64, 32\)"),
        ({"output.weight": np.ones((260, 64), "i")}, {}, "'output.weight' has dtype int32"),
        ({"rope_freqs.weight": np.ones(3, "f")}, {}, "'rope_freqs.weight' has shape"),
        ({"blk.0.attn_sinks.weight": np.ones(4, "f")}, {}, "no place for the tensor 'blk.0.attn_sinks.weight'"),
    ],
)
def test_a_bad_gguf_file_is_refused_by_cause(tmp_path, tensors, metadata, message):
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        load(edit_gguf(write_gguf(tmp_path / "model.gguf", reference("llama")), tensors, metadata))


def test_an_unknown_tokenizer_is_named(tmp_path):
    path = edit_gguf(write_gguf(tmp_path / "model.gguf", reference("llama")), {}, {"tokenizer.ggml.pre": "novel"})
    with pytest.raises(ValueError, match="novel"):
        load(path).tokenizer.encode("Hello")


def test_a_name_is_looked_up_on_the_hub(tmp_path, monkeypatch):
    def fetch(name, filename):
        if name != "owner/model":
            raise huggingface_hub.errors.LocalEntryNotFoundError("not there\nat all")
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda name, **_: write_folder(tmp_path, reference("qwen3"))
    )
    reference("qwen3").config.save_pretrained(tmp_path)
    check(load("owner/model"), reference("qwen3"))
    with pytest.raises(FileNotFoundError, match=r"the hub gave: not there: 'owner/other'"):
        load("owner/other")
    edit_config(tmp_path, model_type="gpt2")  # Refused before the download, which would write it anew.
    with pytest.raises(ValueError, match="'gpt2'"):
        load("owner/model")


def test_bad_arguments(tmp_path):
    model = load(path := write_gguf(tmp_path / "model.gguf", reference("llama")))
    for error, message, call in [
        (FileNotFoundError, "absent.gguf", lambda: load("models/absent.gguf")),
        (FileNotFoundError, "config.json", lambda: load(tmp_path)),
        (TypeError, "Context first", lambda: gl.llm.load(path, path)),
        (ValueError, "context_length", lambda: load(path, context_length=0)),
        (ValueError, r"\(batch, tokens\)", lambda: model([1, 2])),
        (TypeError, "integers", lambda: model([[1.0]])),
        (ValueError, r"labels has shape \(1, 1\)", lambda: model.loss([[1, 2]], [[1]])),
    ]:
        with pytest.raises(error, match=message):
            call()
