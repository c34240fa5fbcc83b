"""How each byte-level BPE vocabulary cuts text into words, under the names that `tokenizer.ggml.pre` gives them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ._extra import required


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each cuts the pieces that the one before it left, at both ends of every match.
    keeps_whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # Unless the file says otherwise.


# The patterns are part of the vocabularies, and are spelled as their tokenizer.json files spell them.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    "[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


def _by_letters(number: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def _by_case(number: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_LLAMA3 = _by_letters(r"\p{N}{1,3}")
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_FINNISH = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
# The first name of each is the one that a conversion writes.
_FAMILIES = {
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": Splitting((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((r"\p{N}", GPT2)),
    "falcon": Splitting((r"[\p{P}\$\+<=>\^~\|`]+", GPT2, "[0-9][0-9][0-9]")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_LLAMA3,), True, True),
    "smaug-bpe dbrx chatglm-bpe": Splitting((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan": Splitting((_by_letters(r"\p{N}"),)),
    "qwen35": Splitting((_QWEN35,)),
    "minicpm5": Splitting((r"\p{N}{1,3}", _by_letters(r"\p{N}+")), True),
    "seed-coder": Splitting((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1}}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}",)),
    "tekken pixtral": Splitting((_by_case(r"\p{N}"),), True, True),
    "gpt-4o llama4 kanana2": Splitting((_by_case(r"\p{N}{1,3}", _CONTRACTION + "?"),)),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, r"\p{N}")),
    "deepseek-v3 hunyuan-dense": Splitting(_DEEPSEEK_V3),
    "poro-chat bloom gpt3-finnish": Splitting((_FINNISH,)),
    "viking": Splitting((_FINNISH, r"\p{N}")),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}

# Every splitting above cuts here, so a long text can be taken in parts. It needs a hundred times its size otherwise.
_SURE_CUT = re.compile(r"(?<=\S)(?= [a-z])|(?<=\w\n)(?=\w)")
_PART_LENGTH = 16384


def splitter(splitting: Splitting) -> Callable[[str], Iterator[str]]:
    """A function from text to its words, with each byte written as the character that stands for it in tokens."""
    tokenizers = required("tokenizers")
    kinds = tokenizers.pre_tokenizers
    steps = [kinds.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    sequence = kinds.Sequence([*steps, kinds.ByteLevel(add_prefix_space=False, use_regex=False)])

    def words(text: str) -> Iterator[str]:
        start = 0
        while start < len(text):
            end = cut.start() if (cut := _SURE_CUT.search(text, start + _PART_LENGTH)) else len(text)
            yield from (word for word, _ in sequence.pre_tokenize_str(text[start:end]))
            start = end

    return words
