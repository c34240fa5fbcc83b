"""Token ids against llama.cpp's recorded ones and the tokenizers package, and the way back to text."""

import json
import random
import subprocess
import sys

import gradloom as gl
import pytest
from gradloom.llm import _splitting, _string_index
from gradloom.llm._tokenizer import Tokenizer, gguf_metadata_of_folder
from support.vocabularies import STYLES, TEXTS, reference, texts_for_gguf, write_folder


def metadata_of(folder, style):
    return gguf_metadata_of_folder(write_folder(folder, style), reference(style).get_vocab_size() + 3)


@pytest.fixture(params=["folder", "gguf"])
def load(request, tmp_path):
    if request.param == "folder":
        return lambda style: Tokenizer.from_folder(write_folder(tmp_path, style))
    return lambda style: Tokenizer.from_gguf(metadata_of(tmp_path, style))


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_real_vocabularies_give_the_recorded_ids(data_dir, name):
    path = data_dir / "vocab" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_gguf(gl.load(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text, bos=False) == list(map(int, line.split()))
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("") == ([1] if name == "llama-spm" else [])


@pytest.mark.parametrize("style", STYLES)
def test_ids_equal_those_of_the_tokenizers_package(load, style):
    tokenizer, rng, letters = load(style), random.Random(0), "".join(TEXTS)
    shuffled = ["x" + "".join(letters[i : i + 4] for i in rng.choices(range(len(letters)), k=9)) for _ in range(50)]
    for text in texts_for_gguf(style) + shuffled:
        assert tokenizer.encode(text) == reference(style).encode(text).ids
    for text in TEXTS[:1] + shuffled:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("style", STYLES[:4])
def test_the_splitting_is_recognized(tmp_path, style):
    assert metadata_of(tmp_path, style)["tokenizer.ggml.pre"] == style


@pytest.mark.parametrize("splitting", dict.fromkeys(_splitting.SPLITTINGS.values()), ids=lambda _: "")
def test_a_long_text_is_split_as_if_whole(splitting, monkeypatch):
    rng, words = random.Random(0), _splitting.splitter(splitting)
    text = "".join(rng.choices([*"ab Z\n\n  \r.'s19_é你ب/", " a"], k=3000))
    whole = list(words(text))
    monkeypatch.setattr(_splitting, "_PART_LENGTH", 1)
    assert list(words(text)) == whole


@pytest.mark.parametrize("style", ["qwen2", "gemma"])
def test_user_defined_tokens_are_never_split_and_control_tokens_may_be(load, style):
    tokenizer, id_of = load(style), reference(style).token_to_id
    text = "<think>my word<|im_end|>"
    assert tokenizer.encode(text, bos=False) == [id_of("<think>"), id_of("my word"), id_of("<|im_end|>")]
    plain = tokenizer.encode(text, bos=False, special=False)
    assert plain[:2] == [id_of("<think>"), id_of("my word")] and id_of("<|im_end|>") not in plain
    assert tokenizer.decode(plain) == tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode(text), special=False) == "<think>my word"
    assert tokenizer.stop_ids == {id_of("</s>"), id_of("<|im_end|>")}


@pytest.mark.parametrize("style", ["smollm", "llama2"])
def test_streaming_gives_whole_characters_at_once(load, style):
    tokenizer = load(style)
    ids = tokenizer.encode("a 🦊 ß")
    assert len(tokenizer.encode("🦊", bos=False)) > 1
    rest = iter(ids)
    pieces = tokenizer.stream(rest)
    assert next(pieces) == "a" and next(pieces) == " " and next(pieces) == "🦊"
    assert tokenizer.decode(rest, continues=True) == " ß"
    assert "".join(tokenizer.stream(ids[:-1])) == "a 🦊 \ufffd"


def test_invalid_bytes_decode_as_in_the_tokenizers_package(load):
    tokenizer, rng = load("gpt-2"), random.Random(0)
    for _ in range(100):
        ids = rng.choices(range(400), k=12)
        assert "".join(tokenizer.stream(ids)) == reference("gpt-2").decode(ids, skip_special_tokens=False)


def test_a_continuation_keeps_its_first_space(load):
    tokenizer = load("llama2")
    assert tokenizer.decode(tokenizer.encode("world", bos=False), continues=True) == " world"


def test_rows_beyond_the_tokens_have_no_text(load):
    assert load("qwen2").decode([reference("qwen2").get_vocab_size() + 1]) == ""


def test_bad_text_and_ids_are_named(tmp_path):
    tokenizer = Tokenizer.from_gguf(metadata_of(tmp_path, "gpt-2"))
    with pytest.raises(ValueError, match="lone surrogate"):
        tokenizer.encode("a\udcff")
    with pytest.raises(TypeError, match="not bytes"):
        tokenizer.encode(b"a")
    for token_id in (-1, len(tokenizer)):
        with pytest.raises(ValueError, match=f"token id {token_id} "):
            tokenizer.decode([token_id])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "novel", "pre is 'novel'"),
        ("model", "bert", "model is 'bert'"),
        ("model", None, "model is missing"),
        ("merges", None, "merges is missing"),
        ("tokens", [1, 2], "tokens is not a list of strings"),
        ("token_type", [1], "token_type must have a number for each"),
        ("eos_token_id", "2", "eos_token_id is '2'"),
    ],
)
def test_bad_metadata_is_named(tmp_path, key, value, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_gguf(metadata_of(tmp_path, "gpt-2") | {f"tokenizer.ggml.{key}": value})


@pytest.mark.parametrize(
    ("style", "change", "message"),
    [
        ("gpt-2", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("gemma", {"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ("gpt-2", {"pre_tokenizer": {"type": "Digits", "individual_digits": False}}, "Digits"),
        ("gpt-2", {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "WordLevel"),
        ("gpt-2", {"model": 3}, "not a valid tokenizer"),
    ],
)
def test_what_gguf_cannot_hold_is_named(tmp_path, style, change, message):
    path = write_folder(tmp_path, style) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        gguf_metadata_of_folder(tmp_path, 1000)


def test_a_folder_s_other_files_count(tmp_path):
    write_folder(tmp_path, "qwen2")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    (tmp_path / "chat_template.jinja").write_text("{{ eos_token }}")
    for tokenizer in Tokenizer.from_folder(tmp_path), Tokenizer.from_gguf(gguf_metadata_of_folder(tmp_path, 500)):
        assert tokenizer.stop_ids == {2, 3, 4}
        assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [2]


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r"gradloom\[llm\]"):
        Tokenizer.from_folder(tmp_path)


def test_slow_packages_are_not_imported_early():
    code = "import sys, gradloom.llm._tokenizer; print({'gguf', 'jinja2', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_strings_with_one_hash_are_told_apart(monkeypatch):
    monkeypatch.setattr(_string_index, "hash", lambda string: -1000 * len(string), raising=False)
    index = _string_index.StringIndex(["ab", "c", "de", "ab", ""])
    assert [index.find(string) for string in ("ab", "c", "de", "", "x", "xyz")] == [0, 1, 2, 4, None, None]
