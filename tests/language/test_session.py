"""The key-value cache, and generation."""

import mmap
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom.llm._session import CHUNK, Cache
from support.decoders import CONTEXT, TOKENS, logits_of, random_ids, reference, write_gguf

IDS = random_ids(CONTEXT)
QUESTION = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("model") / "model.gguf", reference("llama"))


@pytest.fixture(scope="module")
def expected():
    return logits_of(reference("llama"), IDS[None])[0]


@pytest.fixture
def model(path):
    return gl.llm.load(gl.Context(), path)


@pytest.fixture
def computed(monkeypatch):
    """The position and the length of each chunk that goes through the model."""
    chunks, extend = [], Cache.extend

    def recording(cache, model, ids, start):
        chunks.append((start, len(ids)))
        return extend(cache, model, ids, start)

    monkeypatch.setattr(Cache, "extend", recording)
    return chunks


@pytest.mark.parametrize("lengths", [[CONTEXT], [CHUNK + 1, 2, 59, 2], [2, 189, 129], [1, 17, 1, 236, 65]])
def test_pieces_of_any_length_fill_the_context(model, expected, lengths):
    session = model.session()
    for length in lengths:
        logits = session.feed(IDS[session.position :][:length])
        np.testing.assert_allclose(logits, expected[session.position - 1], atol=1e-3)
    assert session.ids == IDS.tolist()


def test_fast_math_stays_close(path, expected):
    session = gl.llm.load(gl.Context(fast_math=True), path).session()
    session.feed(IDS[:50])
    np.testing.assert_allclose(session.feed(IDS[50:51]), expected[50], atol=0.03)


def test_the_reference_backend(path, expected):
    session = gl.llm.load(gl.Context("reference"), path, context_length=8).session()
    np.testing.assert_allclose([session.feed(IDS[:5]), session.feed(IDS[5:6])], expected[4:6], atol=1e-3)


def test_sessions_are_independent(model, expected):
    dropped = model.session()
    dropped.feed(IDS[::-1])
    del dropped
    first, second = model.session(), model.session()
    kept = first.feed(IDS[:9])
    second.feed(IDS[100:140])
    np.testing.assert_allclose([kept, first.feed(IDS[9:10])], expected[8:10], atol=1e-3)


def test_the_cache_takes_memory_only_as_it_fills(tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    long = reference("llama", max_position_embeddings=2**20, num_key_value_heads=4, num_hidden_layers=4)
    model = gl.llm.load(gl.Context(), write_gguf(tmp_path / "model.gguf", long))
    before, session = resident(), model.session()
    session.feed(IDS[:5])
    session.feed(IDS[5:6])
    assert resident() - before < 24 * 2**20  # The cache has 2 GB, and a huge page for each head would be 64 MB.


def test_a_later_session_builds_no_graphs(model, monkeypatch):
    model.session().feed(IDS[:5])
    monkeypatch.delattr(Cache, "_build")
    model.session().feed(IDS[5:10])


def test_a_replaced_layer_is_noticed(model, expected):
    session = model.session()
    session.feed(IDS[:5])
    del session
    model.lm_head = gl.nn.Sequential(model.lm_head, gl.negative)
    np.testing.assert_allclose(model.session().feed(IDS[:5]), -expected[4], atol=1e-3)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = gl.nn.Sequential(mlp.up_proj, gl.negative)
    np.testing.assert_allclose(model.session().feed(IDS[:5]), model(IDS[None, :5]).numpy()[0, -1], atol=1e-3)


def test_a_refused_feed_leaves_the_session_as_it_was(path, expected):
    session = gl.llm.load(gl.Context(), path, context_length=20).session()
    session.feed(IDS[:5])
    for error, message, ids in [
        (ValueError, r"21 tokens \(5 so far and 16 new\) .* 20", IDS[:16]),
        (ValueError, f"id {len(TOKENS)} is outside", [1, len(TOKENS)]),
        (ValueError, "id -1 is outside", [-1]),
        (ValueError, "no tokens", []),
        (TypeError, "token ids", [1.5]),
        (TypeError, "token ids", "text"),
        (TypeError, "token ids", IDS[None]),
    ]:
        with pytest.raises(error, match=message):
            session.feed(ids)
    with pytest.raises(ValueError, match="position 6 of 5"):
        session.rewind(6)
    np.testing.assert_allclose(session.feed(IDS[5:8]), expected[7], atol=1e-3)


def test_read_computes_from_the_first_difference(model, expected, computed):
    session = model.session()
    session.feed([*IDS[:10], 1, 1, 1])
    for length in (30, 30, 4):
        np.testing.assert_allclose(session.read(IDS[:length]), expected[length - 1], atol=1e-3)
    assert computed[1:] == [(10, 20), (29, 1), (3, 1)]


def test_greedy_generation_is_transformers(model):
    ids = model.tokenizer.encode("Hello")
    theirs = reference("llama").generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
    expected = model.tokenizer.decode(theirs, special=False)
    assert len(theirs) == 20 and "".join(model.generate("Hello", max_tokens=20, temperature=0)) == expected
    stop = expected[8:10]
    assert "".join(model.generate("Hello", 20, 0, stop=[stop])) == expected[: expected.index(stop)]


def test_a_seed_repeats_a_sample(model):
    first, again, other = ("".join(model.generate("Hello", 20, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


class Scripted(gl.nn.Module):
    """An output layer that always prefers one token."""

    def __init__(self, token):
        self.logits = 100 * np.eye(len(TOKENS), dtype="f")[token]

    def forward(self, hidden):
        return 0 * hidden[..., :1] + self.logits


def test_what_ends_a_reply(path, computed):
    model = gl.llm.load(gl.Context(), path, context_length=30)
    model.lm_head = Scripted(TOKENS.index("a"))
    assert "".join(model.generate("Hello", max_tokens=3)) == "aaa"
    assert computed == [(0, 6), (6, 1), (7, 1)]
    assert "".join(model.generate("Hello", max_tokens=0)) == ""
    assert "".join(model.generate("Hello")) == "a" * (30 - 6 + 1)
    model.lm_head = Scripted(TOKENS.index("<|im_end|>"))
    assert list(model.generate(QUESTION)) == []


def test_a_long_prompt_is_refused_at_the_call_with_both_lengths(model):
    with pytest.raises(ValueError, match=f"401 tokens .* {CONTEXT}"):
        model.generate("a" * 400)


def test_a_chat_computes_only_what_each_turn_adds(model, computed):
    model.lm_head, session = Scripted(TOKENS.index("a")), model.session()
    reply = "".join(model.generate(QUESTION, 5, session=session))
    held, messages = session.position, [*QUESTION, {"role": "assistant", "content": reply}, *QUESTION]
    computed.clear()
    list(model.generate(messages, 1, session=session))
    assert session.ids == model.tokenizer.encode_chat(messages) and session.ids.count(0) == 1
    assert computed == [(held, session.position - held)]
