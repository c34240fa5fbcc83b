"""Tiny random transformers models, as folders and as GGUF files that the gguf package writes."""

import functools
import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers

CONTEXT = 320
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Every byte, and one merge, as llama.cpp needs some.
TOKENS = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġt"]
_COMMON = {"vocab_size": len(TOKENS), "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": CONTEXT}
_COMMON |= {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e3}
_YARN = {"rope_type": "yarn", "factor": 5.0, "rope_theta": 2e3}
_ORIGINAL = {"original_max_position_embeddings": 64}
_GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e2},
}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 7, "num_hidden_layers": 3}
_GEMMA |= {"sliding_window_pattern": 2, "rope_parameters": _GEMMA_ROPE}
# Those that llama.cpp's converter can write.
PORTABLE = {
    "llama": {},
    "llama-tied-linear": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "llama-biases-llama3": {"attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3 | _ORIGINAL},
    "llama-wide_heads": {"head_dim": 32, "num_key_value_heads": 1, "rms_norm_eps": 1e-2},
    "qwen2-yarn": {"rope_parameters": _YARN | _ORIGINAL},
    "qwen3": {"head_dim": 32},
    "gemma3": _GEMMA,
}
CONVERTIBLE = PORTABLE | {
    "gemma3-scaled-capped": _GEMMA | {"query_pre_attn_scalar": 90, "final_logit_softcapping": 3.0},
    "qwen3-yarn": {"head_dim": 16, "rope_parameters": _YARN | _ORIGINAL | {"attention_factor": 1.4}},
}
MODELS = CONVERTIBLE | {
    "qwen2-sliding": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3-biases-betas": {
        "head_dim": 16,
        "attention_bias": True,
        "rope_parameters": _YARN | _ORIGINAL | {"beta_fast": 4, "beta_slow": 2, "truncate": False},
    },
    "gemma3-irregular": _GEMMA | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    "llama-mscale": {"rope_parameters": _YARN | _ORIGINAL | {"mscale": 2.0, "mscale_all_dim": 0.5}},
}


def randomized(model):
    """Away from the usual start, where norms are 1, biases 0 and attention even, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            scale = 0.2 if parameter.ndim == 1 else 1.2 / parameter.shape[-1] ** 0.5
            parameter.copy_(scale * noise + (parameter if "norm" in name else 0))
    return model.eval()


def config_of(name, **changes):
    kind = name.partition("-")[0].replace("gemma3", "gemma3_text")
    return transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(_COMMON | MODELS[name] | changes)))


@functools.cache
def reference(name, **changes):
    return randomized(transformers.AutoModelForCausalLM.from_config(config_of(name, **changes)))


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(np.asarray(ids))).logits.float().numpy()


def random_ids(*shape):
    return np.random.default_rng(0).integers(len(TOKENS), size=shape)


def write_folder(path, model, with_tokenizer=True, **options):
    model.save_pretrained(path, **options)
    if with_tokenizer:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(TOKENS)}, [("Ġ", "t")]))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(SPECIAL)
        tokenizer.save(str(path / "tokenizer.json"))
        settings = {"bos_token": SPECIAL[0], "eos_token": SPECIAL[2], "chat_template": TEMPLATE}
        (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def _add_settings(writer, config):
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if hasattr(config, "head_dim"):
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if writer.arch == "gemma3":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(config.layer_types.index("full_attention") + 1)
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])


def _tensors(model, architecture):
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            head, place = np.divmod(np.arange(len(values)), config.head_dim)
            values = values[head * config.head_dim + place // 2 + place % 2 * (config.head_dim // 2)]
        shift = architecture == "gemma3" and "norm" in name
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), values + shift
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        yield "rope_freqs.weight", np.float32(plain / model.model.rotary_emb.inv_freq.numpy())


def write_gguf(path, model, with_vocabulary=True, **options):
    """All in float32. `options` go to gguf's writer."""
    writer = gguf.GGUFWriter(path, model.config.model_type.removesuffix("_text"), **options)
    _add_settings(writer, model.config)
    if with_vocabulary:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(TOKENS)
        writer.add_token_types([3 if token in SPECIAL else 1 for token in TOKENS])
        writer.add_token_merges(["Ġ t"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(2)
        writer.add_add_bos_token(True)
        writer.add_chat_template(TEMPLATE)
    for name, values in _tensors(model, writer.arch):
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
