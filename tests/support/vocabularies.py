"""Small tokenizers in the styles of the main model families, trained by the tokenizers package."""

import json
from functools import cache

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

TEXTS = [
    "Hello world",
    " Hello, World! It's 12345 o'clock; THEY'LL pay $3.50.",
    "  two  spaces   and\ttabs\t\n\nnew lines \r\n ",
    "naïve café, Здравствуй, 你好世界, 🦙 and a\u2028separator",
    "def f(x):\n    return x**2  # camelCase/snake_case\n",
    "aaaaaaa ======= 3333333",
    "",
]
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "</think>", "my word"]
STYLES = ["gpt-2", "smollm", "llama-bpe", "qwen2", "llama2", "metaspace", "gemma"]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" + _OPENING
# As Qwen3's does, it keeps the reasoning of the last reply only.
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
# As Gemma's does, it renames a role, trims, and folds the system's message into the user's first.
FOLDING = """{{ bos_token }}
{%- set system = messages[0].content + ' ' if messages[0].role == 'system' else '' %}
{% for m in messages if m.role != 'system' %}
<|im_start|>{{ 'model' if m.role == 'assistant' else m.role }}
{{ system if loop.first }}{{ m.content | trim }}<|im_end|>
{% endfor %}""" + _OPENING.replace("assistant", "model")


def _trained(tokenizer, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=420, special_tokens=CONTROL, show_progress=False, **options)
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def _byte_level(style):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=style == "llama-bpe"))
    steps = {
        "gpt-2": [],
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [pre_tokenizers.Split(Regex(_WORDS % "{1,3}"), "isolated")],
        "qwen2": [pre_tokenizers.Split(Regex(_WORDS % ""), "isolated")],
    }[style]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style in ("gpt-2", "smollm"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    return _trained(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def _sentencepiece(style):
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.normalizer = normalizers.Replace(" ", "▁")
    model = json.loads(_trained(learner, max_token_length=5).to_str())["model"]
    pieces = [token for token in model["vocab"] if "🦙" not in token] + [f"<0x{byte:02X}>" for byte in range(256)]
    ids = {token: i for i, token in enumerate(pieces)}
    # SentencePiece joins any two neighbours that make a token.
    merges = [(t[:i], t[i:]) for t in pieces for i in range(1, len(t)) if t[:i] in ids and t[i:] in ids]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(CONTROL)
    if style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prefix = [normalizers.Prepend("▁")] if style == "llama2" else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    if style == "gemma":
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + ([] if style == "gemma" else [decoders.Strip(" ", 1)]))
    return tokenizer


@cache
def reference(style):
    tokenizer = _byte_level(style) if style in STYLES[:4] else _sentencepiece(style)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in USER_DEFINED])
    if style not in ("gpt-2", "smollm", "qwen2"):
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write_folder(folder, style, template=CHATML):
    reference(style).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def texts_for_gguf(style):
    """GGUF cannot say that a space goes first only where there is none, and not after a special token."""
    if style == "metaspace":
        return [text for text in TEXTS if not text.startswith(" ")]
    return [*TEXTS, "a<think>b my word </think><|im_end|> c<s>"]
