"""`gradloom convert` on language models. tests/llm has llama.cpp run the results."""

import copy

import gguf
import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom._cli import main
from gradloom.llm._rotary import interleave_rows
from support import decoders
from support.decoders import logits_of, random_ids, reference, write_folder, write_gguf

IDS = random_ids(1, 40)


def converted(source, *options):
    path = source.parent / "out.gguf"
    assert main(["convert", str(source), str(path), *options]) == 0
    return path


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", decoders.CONVERTIBLE)
def test_a_converted_folder_gives_transformers_logits(tmp_path, name):
    model = gl.llm.load(gl.Context(), converted(write_folder(tmp_path / "folder", reference(name))))
    np.testing.assert_allclose(model(IDS).numpy(), logits_of(reference(name), IDS), atol=1e-3)
    assert model.tokenizer.decode(model.tokenizer.encode("a test")) == "a test"


@pytest.mark.parametrize("name", decoders.PORTABLE)
def test_names_and_rows_are_those_of_the_gguf_package(tmp_path, name):
    ours = gl.load(converted(write_folder(tmp_path / "folder", reference(name))))
    theirs = gl.load(write_gguf(tmp_path / "theirs.gguf", reference(name)))
    assert ours.keys() == theirs.keys()
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-6, err_msg=key)


def test_interleaving_can_be_undone():
    rows = np.arange(24).reshape(12, 2)
    assert interleave_rows(rows, 2)[:, 0].tolist() == [0, 6, 2, 8, 4, 10, 12, 18, 14, 20, 16, 22]
    np.testing.assert_array_equal(interleave_rows(interleave_rows(rows, 2), 2, undo=True), rows)


def test_matrices_keep_their_type_unless_one_is_given(tmp_path):
    folder = write_folder(tmp_path / "folder", copy.deepcopy(reference("qwen2-yarn")).to(torch.bfloat16))
    for options, kind in [((), "BF16"), (("--type", "F16"), "F16"), (("--type", "q8_0"), "Q8_0")]:
        types = types_in(path := converted(folder, *options))
        assert types == {name: "F32" if "norm" in name or "bias" in name else kind for name in types}
        assert gl.load(path).metadata["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind}"]


@pytest.mark.parametrize("write", [write_folder, write_gguf])
def test_a_mixture_runs_as_its_expansion_does(tmp_path, write):
    source = write(tmp_path / ("in.gguf" if write is write_gguf else "in"), reference("llama", hidden_size=256))
    types = types_in(path := converted(source, "--type", "q4_k_m"))
    names = ["token_embd", "output", "blk.0.attn_v", "blk.1.attn_v", "blk.1.ffn_down"]
    assert [types[f"{name}.weight"] for name in names] == ["Q4_K", "Q6_K", "Q4_K", "Q6_K", "Q8_0"]
    reader = gguf.GGUFReader(path)
    expanded = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    gl.save(tmp_path / "expanded.gguf", expanded, gl.load(path).metadata)
    model, expected = (gl.llm.load(gl.Context(), file) for file in (path, tmp_path / "expanded.gguf"))
    np.testing.assert_allclose(model(IDS).numpy(), expected(IDS).numpy(), atol=1e-3)
    np.testing.assert_allclose(model.session().feed(IDS[0]), expected(IDS).numpy()[0, -1], atol=1e-3)


def test_a_folder_without_a_tokenizer_is_converted_with_a_warning(tmp_path, capsys):
    path = converted(write_folder(tmp_path / "folder", reference("llama"), with_tokenizer=False))
    assert "no tokenizer" in capsys.readouterr().err
    np.testing.assert_allclose(gl.llm.load(gl.Context(), path)(IDS), logits_of(reference("llama"), IDS), atol=1e-3)


def test_a_weight_file_or_another_kind_of_model_keeps_its_names(tmp_path):
    folder = write_folder(tmp_path / "folder", reference("llama"))
    assert "lm_head.weight" in gl.load(converted(folder / "model.safetensors"))
    (folder / "out.gguf").unlink()
    (folder / "config.json").write_text('{"model_type": "resnet"}')
    assert "lm_head.weight" in gl.load(converted(folder))


@pytest.mark.parametrize(
    ("name", "type", "message"),
    [
        ("qwen2-sliding", "f32", "cannot run qwen2 with sliding windows"),
        ("qwen3-biases-betas", "f32", "beta_fast"),
        ("gemma3-irregular", "f32", "irregular"),
        ("llama", "q3_k_m", "unknown type 'q3_k_m'"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, capsys, name, type, message):
    assert main(["convert", str(write_folder(tmp_path, reference(name))), f"{tmp_path}/a.gguf", "--type", type]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "a.gguf").exists()
