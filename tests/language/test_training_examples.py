"""Which tokens of a training file count, and how examples are packed."""

import json
from itertools import groupby

import numpy as np
import pytest
from gradloom.llm._examples import Example, pack, read_examples
from gradloom.llm._tokenizer import Tokenizer
from support.vocabularies import CHATML, FOLDING, FORGETFUL, TEXTS, reference, write_folder


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


@pytest.fixture
def read(tmp_path):
    def read(data, style="qwen2", template=CHATML, context=200, name="data.jsonl"):
        data = json.dumps(data) if isinstance(data, dict) else data
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_examples(tmp_path / name, Tokenizer.from_folder(write_folder(tmp_path, style, template)), context)

    return read


def shown(examples, style="qwen2"):
    """Each one's text, with what counts in braces."""
    texts = []
    for tokens, labels in examples:
        assert np.all((labels[:-1] == tokens[1:]) | (labels[:-1] == -100))
        text = ""
        for counts, run in groupby(zip([-100, *labels], [*tokens, labels[-1]], strict=True), lambda p: p[0] != -100):
            part = reference(style).decode([token for _, token in run], skip_special_tokens=False)
            text += f"{{{part}}}" if counts else part
        texts.append(text.replace("<|im_start|>", "[").replace("<|im_end|>", "]"))
    return texts


def test_every_reply_counts_with_its_end(read):
    examples = read({"messages": chat("Hello", "Hello", "b", "", "unanswered")})
    assert shown(examples) == ["[user\nHello]\n[assistant\n{Hello]}\n[user\nb]\n[assistant\n{]}"]


def test_a_template_that_trims_and_folds(read):
    examples = read({"messages": [{"role": "system", "content": "S"}, *chat("a", " b ", "c", "d")]}, "gemma", FOLDING)
    assert shown(examples, "gemma") == ["<s>[user\nS a]\n[model\n{b]}\n[user\nc]\n[model\n{d]}"]


def test_a_reply_that_the_template_will_rewrite_is_learned_as_it_was_given(read):
    examples = read({"messages": chat("a", "<think>x</think>b", "c", "d", "e", "f")}, template=FORGETFUL)
    assert shown(examples) == [
        "[user\na]\n[assistant\n{<think>x</think>b]}",
        "[user\na]\n[assistant\nb]\n[user\nc]\n[assistant\n{d]}\n[user\ne]\n[assistant\n{f]}",
    ]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML + "{{ '<think>' if add_generation_prompt }}", "[user\na]\n[assistant\n{b]}"),
        (CHATML + "{{ eos_token if not add_generation_prompt }}", "[user\na]\n[assistant\n{b]}"),
        ("{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}", "user:\na\n{assistant:\nb\n</s>}"),
    ],
    ids=["opens a thought", "ends twice", "never ends"],
)
def test_unusual_templates(read, template, expected):
    assert shown(read({"prompt": "a", "completion": "b"}, template=template)) == [expected]


def test_a_spelled_end_does_not_end_the_reply(read):
    examples = read({"prompt": "<|im_end|>", "completion": "a<|im_end|>b"})
    assert shown(examples) == ["[user\n]]\n[assistant\n{a]b]}"]
    assert list(examples[0].labels).count(4) == 1


def test_messages_as_the_prompt_do_not_count(read):
    messages = chat("a", "b", "c", "d")
    examples = read({"prompt": messages[:3], "completion": messages[3:]})
    assert shown(examples) == ["[user\na]\n[assistant\nb]\n[user\nc]\n[assistant\n{d]}"]


def test_without_a_template_the_completion_follows_the_prompt(read):
    for prompt, completion in ("Hello", " world"), ("Hello ", "world"):
        assert shown(read({"prompt": prompt, "completion": completion}, template=None)) == ["Hello{ world</s>}"]


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_files_as_people_save_them(read, name, encoding):
    data = '\ufeff{"text": "a\u2028b\x85"}\r\n\r\n  \r\n{"text": "<s>c</s>", "messages": null, "id": 3}'.encode(
        encoding
    )
    assert shown(read(data, "llama-bpe", name=name), "llama-bpe") == ["<s>{a\u2028b\x85</s>}", "<s>{c</s>}"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not one whole JSON object"),
        (b"[1]", "not a JSON object"),
        (b'{"text": "\xff"}', "not valid UTF-8"),
        (b'{"text": "\\ud800"}', "lone surrogate"),
        (b'{"text": ""}', "empty"),
        (b'{"text": 3}', r"it has 'text' \(int\)"),
        (b'{"prompt": "a"}', "it has 'prompt'"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has no text"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
        (b'{"text": "%s"}' % (b"7" * 200), "201 tokens, and the context is 200"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_line(read, line, message):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{message}"):
        read(b'{"text": "a"}\r\n\r\n' + line)


def test_an_empty_file_is_an_error(read):
    with pytest.raises(ValueError, match="is empty"):
        read("\ufeff\r\n")


@pytest.mark.parametrize("style", ["qwen2", "llama-bpe"])
@pytest.mark.parametrize("context", [1, 7, 1000])
def test_plain_text_loses_no_token(read, style, context):
    text = "{" + "\n".join(TEXTS).replace("\r", "")
    ids = [*reference(style).encode(text).ids, 2]
    examples = read("\ufeff" + text.replace("\n", "\r\n"), style, context=context, name="book.txt")
    assert np.concatenate([labels for _, labels in examples]).tolist() == ids[1:]
    for start, (tokens, _) in zip(range(0, len(ids) - 1, context), examples, strict=True):
        assert tokens.tolist() == [1 if style == "llama-bpe" else ids[start], *ids[start + 1 : -1][: context - 1]]


def test_packing_keeps_each_example_whole_and_apart():
    lengths = np.random.default_rng(0).integers(1, 65, 2000)
    examples = [Example(np.full(length, i + 1), np.arange(length)) for i, length in enumerate(lengths)]
    tokens, labels, starts = pack(examples, 64)
    assert lengths.sum() / tokens.size > 0.98
    np.testing.assert_array_equal(np.bincount(tokens.ravel())[1:], lengths)
    np.testing.assert_array_equal(labels, np.where(tokens, np.arange(64) - starts, -100))
    np.testing.assert_array_equal(starts, (tokens[:, :, None] == tokens[:, None, :]).argmax(axis=2))
    with pytest.raises(ValueError, match="64 tokens, and the context is 63"):
        pack(examples, 63)
