"""Hugging Face's folders: finding one by name, and reading its config.json as transformers does."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .._files import PathLike, _json
from .._files._errors import inside
from ._config import ARCHITECTURES, ATTENTION, MLP, Config, Settings, sliding_by_period
from ._extra import required
from ._rotary import Rotary, Yarn, llama3_divisors, plain_frequencies, yarn_magnitude

# What a config.json means by leaving a key out. Multimodal Gemma's leaves out most.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma3": {
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": True, "rope_theta": 1e6},
    },
}
_FILES = ["*config.json", "model*.safetensors*", "tokenizer.*", "*_tokens*.json", "chat_template.*"]
_TEXT_PART = re.compile(r"^(language_model\.model|model\.language_model|language_model)\.(?=embed_tokens|layers|norm)")
_NOT_TEXT = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.|\.rotary_emb\.inv_freq$")


def is_hub_name(name: PathLike) -> bool:
    """Whether it is like "owner/model", and is no path here."""
    is_like = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    is_file = Path(name).suffix.lower() in (".gguf", ".safetensors", ".npz", ".npy", ".onnx", ".json")
    return bool(is_like) and not is_file and not Path(name).parent.exists()


def _fetched(function: Callable[..., str], name: str, **options: object) -> Path:
    try:
        return Path(function(name, **options))
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(errno.ENOENT, f"{os.strerror(errno.ENOENT)}, and the hub gave: {cause}") from error


def download(name: str) -> Path:
    hub = required("huggingface_hub")
    # The architecture is checked first, as the weights may take an hour.
    _architecture(read_settings(_fetched(hub.hf_hub_download, name, filename="config.json").parent))
    return _fetched(hub.snapshot_download, name, allow_patterns=_FILES)


def read_settings(folder: Path) -> dict[str, Any]:
    with inside(file := folder / "config.json"):
        return _json.decode(file.read_text("utf-8-sig"))


def holds_language_model(folder: Path) -> bool:
    """Of any architecture."""
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        return False
    settings = read_settings(folder)
    is_causal = re.search(r"ForCausalLM|LMHeadModel", str(settings.get("architectures")))
    return bool(is_causal) or settings.get("model_type") in (*ARCHITECTURES, "gemma3_text")


def text_names(stored: Collection[str]) -> dict[str, str]:
    """The stored name of each tensor of the text model, by the name that it has in a model of text alone."""
    names = (name for name in stored if not _NOT_TEXT.search(name))
    return {_TEXT_PART.sub("model.", name).removeprefix("language_model."): name for name in names}


def _architecture(values: dict[str, Any]) -> str:
    if (name := str(values.get("model_type")).replace("gemma3_text", "gemma3")) not in ARCHITECTURES:
        raise ValueError(f"the architecture {name!r} is not one of {', '.join(ARCHITECTURES)}")
    return name


def _section(settings: Settings, key: str) -> dict[str, Any]:
    if not isinstance(section := settings.get(key, {}), dict):
        raise ValueError(f"{key} must be a JSON object, not {section!r}")
    return section


def _rotary(values: dict[str, Any], base: float, head_dim: int, context_length: int) -> Rotary:
    rope = Settings(values)
    rope.expect("partial_rotary_factor", 1)
    kind, base = rope.get("rope_type", rope.get("type", "default")), rope.number("rope_theta", base)
    original = rope.count("original_max_position_embeddings", context_length)
    if kind == "default":
        return Rotary(base)
    if kind == "linear":
        return Rotary(base, rope.number("factor"))
    if kind == "llama3":
        factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
        divisors = llama3_divisors(plain_frequencies(base, head_dim), factor, low, high, original)
        return Rotary(base, divisors=tuple(divisors.tolist()))
    if kind == "yarn":
        factor = rope.number("factor", context_length / original)
        magnitude = yarn_magnitude(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            above, below = (yarn_magnitude(factor, rope.number(key)) for key in ("mscale", "mscale_all_dim"))
            magnitude = above / below
        yarn = Yarn(original, rope.number("beta_fast", 32), rope.number("beta_slow", 1), rope.get("truncate", True))
        return Rotary(base, factor, yarn, magnitude=rope.number("attention_factor", magnitude))
    raise ValueError(f"the rotary scaling {kind!r} is not one of linear, llama3 and yarn")


def _sliding_layers(architecture: str, settings: Settings, layers: int) -> frozenset[int]:
    if architecture == "llama" or not (architecture == "gemma3" or settings.get("use_sliding_window")):
        return frozenset()
    if (kinds := settings.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise ValueError(f"layer_types must list {layers} layers, not {kinds!r}")
        if unknown := [kind for kind in kinds if kind not in ("full_attention", "sliding_attention")]:
            raise ValueError(f"layer_types has {unknown[0]!r}, which is not supported")
        return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
    if architecture == "gemma3":
        return sliding_by_period(settings.count("sliding_window_pattern", 6), layers)
    return frozenset(range(settings.get("max_window_layers", 0), layers) if settings.get("sliding_window") else ())


def config_of(values: dict[str, Any], has_output: bool) -> Config:
    """`has_output` tells whether the weights hold an output layer, which then counts even in a tied model."""
    architecture = _architecture(values)
    settings = Settings(_DEFAULTS[architecture] | values | _section(Settings(values), "text_config"))
    is_gemma = architecture == "gemma3"
    settings.expect(*(("hidden_activation", "gelu_pytorch_tanh") if is_gemma else ("hidden_act", "silu", "swish")))
    settings.expect("partial_rotary_factor", 1)
    settings.expect("use_bidirectional_attention", False)
    for key in ("quantization_config", "attn_logit_softcapping"):
        settings.expect(key)

    width, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    layers, head_dim = settings.count("num_hidden_layers", most=2**16), settings.count("head_dim", width // heads)
    context_length = settings.count("max_position_embeddings")
    sliding_layers = _sliding_layers(architecture, settings, layers)

    rope, older = _section(settings, "rope_parameters"), _section(settings, "rope_scaling")
    rope, local = (_section(Settings(rope), "full_attention") or rope), _section(Settings(rope), "sliding_attention")
    local_rotary = _rotary(local, settings.number("rope_local_base_freq", 1e4), head_dim, context_length)
    if "type" in older:  # The older name must not lose to a "default" under the newer one.
        older = {"rope_type": older["type"]} | older

    biases = ATTENTION[:3] if architecture == "qwen2" else ATTENTION * bool(settings.get("attention_bias"))
    # transformers does not cap a multimodal model's logits.
    is_capped = is_gemma and settings.get("final_logit_softcapping") and "text_config" not in values
    return Config(
        architecture=architecture,
        vocab_size=settings.count("vocab_size"),
        hidden_size=width,
        intermediate_size=settings.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=settings.count("num_key_value_heads", heads),
        head_dim=head_dim,
        context_length=context_length,
        eps=settings.number("rms_norm_eps", 1e-6),
        attention_scale=(settings.number("query_pre_attn_scalar") if is_gemma else head_dim) ** -0.5,
        rotary=_rotary(rope | older, settings.number("rope_theta", 1e4), head_dim, context_length),
        local_rotary=local_rotary if is_gemma and sliding_layers else None,
        window=settings.count("sliding_window") if sliding_layers else None,
        sliding_layers=sliding_layers,
        biases=frozenset(biases + MLP * bool(architecture == "llama" and settings.get("mlp_bias"))),
        is_tied=bool(settings.get("tie_word_embeddings")) and not has_output,
        is_interleaved=False,
        logit_cap=settings.number("final_logit_softcapping") if is_capped else None,
    )
