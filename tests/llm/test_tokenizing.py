"""Token ids against llama-tokenize, for each splitting and for converted folders."""

import json
import random
import re

import gradloom as gl
import pytest
import tokenizers
from gradloom.llm._splitting import SPLITTINGS
from gradloom.llm._tokenizer import Tokenizer, gguf_metadata_of_folder
from huggingface_hub import snapshot_download
from support.llama_cpp import llama, needs_llama_cpp
from support.vocabularies import STYLES, TEXTS, reference, texts_for_gguf, write_folder
from transformers import AutoTokenizer

pytestmark = needs_llama_cpp
NEWER = ("minicpm5", "pixtral")  # Added or corrected after the version of llama.cpp that `make test-llm` installs.
# In DeepSeek's patterns, llama.cpp takes U+2028 for an ASCII space.
LETTERS = "".join(TEXTS).replace("\u2028", "")
TEXT = "".join(LETTERS[i : i + 6] for i in random.Random(0).choices(range(len(LETTERS)), k=300))


def llama_ids(folder, metadata, text, *options):
    gl.save(folder / "vocabulary.gguf", {}, metadata={"general.architecture": "llama"} | metadata)
    (folder / "text").write_bytes(text.encode())
    output = llama(
        "tokenize", "-m", folder / "vocabulary.gguf", "-f", folder / "text", "--ids", "--no-escape", *options
    )
    return json.loads(re.search(r"^\[[\d, ]*\]$", output, re.MULTILINE)[0])


@pytest.fixture(scope="module")
def unsplit():
    """A vocabulary whose merges cross every kind of boundary, so that any wrong cut changes the ids."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = bytes_only = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<s>"], "initial_alphabet": bytes_only.alphabet(), "show_progress": False}
    learner.train_from_iterator([TEXT], tokenizers.trainers.BpeTrainer(max_token_length=8, **options))
    model = json.loads(learner.to_str())["model"]
    keys = {"model": "gpt2", "tokens": [*model["vocab"], "Hello"], "merges": [" ".join(m) for m in model["merges"]]}
    keys |= {"tokens": list(dict.fromkeys(keys["tokens"])), "bos_token_id": 0, "eos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize("name", [name for name in SPLITTINGS if name not in NEWER])
def test_each_splitting(tmp_path, unsplit, name):
    metadata = unsplit | {"tokenizer.ggml.pre": name}
    assert Tokenizer.from_gguf(metadata).encode(TEXT) == llama_ids(tmp_path, metadata, TEXT)


@pytest.mark.parametrize("style", STYLES)
def test_llama_cpp_tokenizes_a_converted_folder_as_the_tokenizers_package_does(tmp_path, style):
    metadata = gguf_metadata_of_folder(write_folder(tmp_path, style), 700)
    text = "".join(texts_for_gguf(style)) + TEXT
    assert llama_ids(tmp_path, metadata, text) == reference(style).encode(text).ids
    plain = Tokenizer.from_gguf(metadata).encode(text, special=False)
    assert plain == llama_ids(tmp_path, metadata, text, "--no-parse-special")


def test_a_real_folder(tmp_path):
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "merges.txt"])
    metadata = gguf_metadata_of_folder(folder, 49152)
    messages = [{"role": "user", "content": "What is 12 + 345, señor?"}]
    chat = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = llama_ids(tmp_path, metadata, TEXT)
    for tokenizer in Tokenizer.from_folder(folder), Tokenizer.from_gguf(metadata):
        assert tokenizer.encode(TEXT) == expected
        assert tokenizer.encode_chat(messages) == chat
        assert tokenizer.stop_ids == {0, 2}
