"""A Hugging Face folder's tokenizer as GGUF metadata."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from ._folder_vocabulary import FolderVocabulary, steps_of
from ._splitting import GPT2, SPLITTINGS
from ._vocabulary import BYTE_TOKEN, TURN_ENDS, TokenType

Step = dict[str, Any]


def _unknown(what: str, step: Any) -> ValueError:
    return ValueError(f"GGUF has no form for the {what} in tokenizer.json: {json.dumps(step, ensure_ascii=False)}")


def _patterns(step: Step) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [GPT2] if step["use_regex"] else []
        case {"type": "Digits"}:
            return [r"\p{N}" if step["individual_digits"] else r"\p{N}+"]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [SPLITTINGS["falcon"].patterns[0]]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]  # The same, for patterns that leave nothing unmatched.
    raise _unknown("pre-tokenizer", step)


def _on_one_line(patterns: Any) -> list[str]:
    return [pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns]


def _byte_level(model: Step, normalizer: list[Step], pre_tokenizer: list[Step]) -> dict[str, Any]:
    if any(step["type"] != "NFC" for step in normalizer):  # Nearly all text is in that form already.
        raise _unknown("normalizer", normalizer)
    patterns = _on_one_line(pattern for step in pre_tokenizer for pattern in _patterns(step))
    for name, splitting in SPLITTINGS.items():
        if _on_one_line(splitting.patterns) == patterns and splitting.keeps_whole_words == model["ignore_merges"]:
            return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}
    raise _unknown("pre-tokenizer", {"steps": pre_tokenizer, "ignore_merges": model["ignore_merges"]})


def _sentencepiece(model: Step, steps: list[Step], tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    marks_spaces = False
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁"} if not (
                step["split"] and any(right.startswith("▁") for _, right in model["merges"])
            ):
                marks_spaces = True
            case {"type": "Prepend", "prepend": "▁"}:
                pass
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:  # No spaces are left to split at.
                pass
            case _:
                raise _unknown("step", step)
    if not marks_spaces or not model["byte_fallback"]:
        raise _unknown("BPE that is neither byte-level nor SentencePiece's with byte fallback", steps)
    # SentencePiece joins the pair whose result scores highest, so a token scores by the first merge that makes it.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    for i, token in enumerate(tokens):
        if BYTE_TOKEN.fullmatch(token):
            types[i] = TokenType.BYTE
        elif token == model["unk_token"]:
            types[i] = TokenType.UNKNOWN
        elif types[i] == TokenType.USER_DEFINED and "▁" in token and token in ranks:
            types[i] = TokenType.NORMAL  # Gemma's runs of spaces, which text reaches by merging.
    scores = np.array([-ranks.get(token, len(model["merges"])) for token in tokens], np.float32)
    return {"model": "llama", "pre": "default", "scores": scores}


def _tokens(vocabulary: FolderVocabulary, ids: dict[str, int], size: int) -> tuple[list[str], list[TokenType]]:
    if (needed := max(ids.values(), default=-1) + 1) > size:
        raise ValueError(f"the tokenizer has {needed:,} tokens, and the model has only {size:,}")
    tokens, types = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    for token, i in ids.items():
        tokens[i], types[i] = token, TokenType.NORMAL
    for i, added in vocabulary.added.items():
        if i < size:  # Gemma's text models have no row for its image token.
            tokens[i], types[i] = added.content, TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return tokens, types


def gguf_metadata_of_folder(path: str | os.PathLike[str], vocabulary_size: int) -> dict[str, Any]:
    """The `tokenizer.*` keys, with one token for each of the model's `vocabulary_size` rows."""
    vocabulary = FolderVocabulary(Path(path))
    model = json.loads(vocabulary.tokenizer.model.__getstate__())
    if model["type"] != "BPE":
        raise _unknown("model", model["type"])
    if affixes := {key: model[key] for key in ("continuing_subword_prefix", "end_of_word_suffix") if model[key]}:
        raise _unknown("BPE", affixes)
    tokens, types = _tokens(vocabulary, model["vocab"], vocabulary_size)
    normalizer, pre_tokenizer = steps_of(vocabulary.tokenizer.normalizer), steps_of(vocabulary.tokenizer.pre_tokenizer)
    if vocabulary.is_byte_level:
        keys = _byte_level(model, normalizer, pre_tokenizer)
    else:
        keys = _sentencepiece(model, normalizer + pre_tokenizer, tokens, types)
    keys |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    keys |= {"add_bos_token": vocabulary.adds_bos, "add_space_prefix": vocabulary.adds_space}

    named = {name: vocabulary.tokenizer.token_to_id(token) for name, token in vocabulary.named_tokens.items()}
    ids = {"bos": vocabulary.bos_id, "eos": vocabulary.eos_id}
    ids |= {"unknown": named.get("unk_token"), "padding": named.get("pad_token")}
    # There are two more keys for ends. The usual ones need none, since readers know them by their spelling.
    ends = [i for i in vocabulary.declared_ends[1:] if i < vocabulary_size and tokens[i] not in TURN_ENDS]
    ids |= dict(zip(("eot", "eom"), ends, strict=False))
    keys |= {f"{role}_token_id": i for role, i in ids.items() if i is not None and i < vocabulary_size}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | ({"tokenizer.chat_template": vocabulary.chat_template} if vocabulary.chat_template else {})
