"""How llama.cpp describes a model in GGUF: its names for tensors, and its settings."""

from __future__ import annotations

from typing import Any

from .._files import Weights
from ._config import ARCHITECTURES, ATTENTION, MLP, Config, Settings, sliding_by_period
from ._rotary import Rotary, Yarn, yarn_magnitude

DIVISORS = "rope_freqs.weight"
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_GEMMA_NAMES = _NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def gguf_name(name: str, architecture: str) -> str:
    """Such as "blk.0.attn_q.weight" for "model.layers.0.self_attn.q_proj.weight"."""
    names = _GEMMA_NAMES if architecture == "gemma3" else _NAMES
    module, _, kind = name.rpartition(".")
    if not module.startswith("model.layers."):
        return f"{names[module]}.{kind}"
    index, _, module = module.removeprefix("model.layers.").partition(".")
    return f"blk.{index}.{names[module]}.{kind}"


def attention_scale(architecture: str, layers: int, width: int, heads: int, head_dim: int) -> float:
    """GGUF does not store it. llama.cpp knows Gemma 3 27B, which has its own, by its number of layers."""
    return float((width // heads if (architecture, layers) == ("gemma3", 62) else head_dim) ** -0.5)


def _rotary(settings: Settings, weights: Weights, head_dim: int, context_length: int) -> Rotary:
    settings.expect("rope.scaling.type", "none", "linear", "yarn")
    settings.expect("rope.scaling.yarn_ext_factor", 1, -1)
    settings.expect("rope.scaling.yarn_log_multiplier", 0)
    kind = settings.get("rope.scaling.type")
    key = next((key for key in ("rope.scaling.factor", "rope.scale_linear") if settings.get(key)), None)
    factor = settings.number(key) if key and kind != "none" else 1.0
    yarn, magnitude, divisors = None, settings.number("rope.scaling.attn_factor", 1), None
    if kind == "yarn":
        yarn = Yarn(
            settings.count("rope.scaling.original_context_length", context_length),
            settings.number("rope.scaling.yarn_beta_fast", 32),
            settings.number("rope.scaling.yarn_beta_slow", 1),
            bool(settings.get("rope.scaling.yarn_truncate", True)),
        )
        magnitude *= settings.number("rope.scaling.yarn_attn_factor", yarn_magnitude(factor))
    if DIVISORS in weights:
        if (shape := weights[DIVISORS].shape) != (head_dim // 2,):
            raise ValueError(f"tensor {DIVISORS!r} has shape {shape}, but the model needs {(head_dim // 2,)}")
        divisors = tuple(weights[DIVISORS].tolist())
    return Rotary(settings.number("rope.freq_base", 1e4), factor, yarn, divisors, magnitude)


def _sliding_layers(settings: Settings, layers: int) -> frozenset[int]:
    if not settings.get("attention.sliding_window"):
        return frozenset()
    if isinstance(pattern := settings.get("attention.sliding_window_pattern"), list):
        return frozenset(index for index, slides in enumerate(pattern) if slides)
    return sliding_by_period(
        layers + 1 if pattern == 0 else settings.count("attention.sliding_window_pattern", 6), layers
    )


def config_of(weights: Weights) -> Config:
    if (architecture := weights.metadata.get("general.architecture")) not in ARCHITECTURES:
        raise ValueError(f"the architecture {architecture!r} is not one of {', '.join(ARCHITECTURES)}")
    Settings(weights.metadata).expect("general.type", "model")
    if "token_embd.weight" not in weights:
        raise ValueError("the tensor 'token_embd.weight' is missing")
    settings, is_gemma = Settings(weights.metadata, f"{architecture}."), architecture == "gemma3"
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    layers, head_dim = settings.count("block_count", most=2**16), settings.count("attention.key_length", width // heads)
    context_length = settings.count("context_length")
    settings.expect("expert_count", 0)
    settings.expect("attention.causal", True)
    settings.expect("attention.value_length", head_dim)
    settings.expect("rope.dimension_count", head_dim)

    tokens = weights.metadata.get("tokenizer.ggml.tokens")
    rows = len(tokens) if isinstance(tokens, list) else next(iter(weights._entries["token_embd.weight"].shape), 0)
    sliding_layers = _sliding_layers(settings, layers) if is_gemma else frozenset[int]()
    biases = {name for name in ATTENTION + MLP if f"blk.0.{_NAMES[name]}.bias" in weights}
    is_capped = is_gemma and settings.get("final_logit_softcapping")
    return Config(
        architecture=architecture,
        vocab_size=rows,
        hidden_size=width,
        intermediate_size=settings.count("feed_forward_length"),
        layers=layers,
        heads=heads,
        kv_heads=settings.count("attention.head_count_kv", heads),
        head_dim=head_dim,
        context_length=context_length,
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        attention_scale=attention_scale(architecture, layers, width, heads, head_dim),
        rotary=_rotary(settings, weights, head_dim, context_length),
        local_rotary=Rotary(settings.number("rope.freq_base_swa", 1e4)) if sliding_layers else None,
        window=settings.count("attention.sliding_window") if sliding_layers else None,
        sliding_layers=sliding_layers,
        biases=frozenset(biases | ({"lm_head"} if "output.bias" in weights else set())),
        is_tied="output.weight" not in weights,
        is_interleaved=architecture == "llama",
        logit_cap=settings.number("final_logit_softcapping") if is_capped else None,
    )


def _period(config: Config) -> int:
    """The layers up to the first that sees the whole text."""
    return min(set(range(config.layers + 1)) - config.sliding_layers) + 1


def _check_llama_cpp_follows(config: Config) -> None:
    """Refuses what it would not load, or would silently compute in another way."""
    name, yarn, local = config.architecture, config.rotary.yarn, config.local_rotary
    lacks = {
        "sliding windows": config.sliding_layers and not config.is_gemma,
        "irregular layer_types": config.sliding_layers != sliding_by_period(_period(config), config.layers),
        "llama3 rotary scaling": config.rotary.divisors and name != "llama",
        "rotary scaling in sliding layers": local and local != Rotary(local.base),
        "YaRN's beta_fast, beta_slow or truncate": yarn and yarn != Yarn(yarn.original_length),
        "YaRN with sliding layers": yarn and local,
        "attention biases": config.biases and name in ("qwen3", "gemma3"),
        "a head_dim of its own": name == "qwen2" and config.heads * config.head_dim != config.hidden_size,
    }
    if lacking := [feature for feature, is_used in lacks.items() if is_used]:
        raise ValueError(f"llama.cpp cannot run {name} with {lacking[0]}")


def metadata_of(config: Config) -> dict[str, Any]:
    _check_llama_cpp_follows(config)
    rotary = config.rotary
    settings: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": rotary.base,
    }
    if rotary.factor != 1 or rotary.yarn:
        settings |= {"rope.scaling.type": "yarn" if rotary.yarn else "linear", "rope.scaling.factor": rotary.factor}
    if rotary.yarn:
        settings["rope.scaling.original_context_length"] = rotary.yarn.original_length
        settings["rope.scaling.attn_factor"] = rotary.magnitude / yarn_magnitude(rotary.factor)
    if config.local_rotary:
        settings |= {"attention.sliding_window": config.window, "rope.freq_base_swa": config.local_rotary.base}
        settings["attention.sliding_window_pattern"] = _period(config)
    if config.logit_cap:
        settings["final_logit_softcapping"] = config.logit_cap
    named = {f"{config.architecture}.{key}": value for key, value in settings.items()}
    return {"general.architecture": config.architecture, "general.type": "model"} | named
