"""Tiny random language models, written by the gguf package."""

import gguf
import numpy as np

WIDTH, WIDE, CONTEXT, STATE, EXPERTS = 64, 96, 64, 32, 4
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]


def _llama(*experts):
    shapes = {f"attn_{part}.weight": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    shapes |= {f"ffn_{part}{'_exps' * len(experts)}.weight": (*experts, WIDE, WIDTH) for part in ("gate", "up")}
    shapes |= {f"ffn_down{'_exps' * len(experts)}.weight": (*experts, WIDTH, WIDE), "ffn_norm.weight": (WIDTH,)}
    return shapes | ({"ffn_gate_inp.weight": (*experts, WIDTH)} if experts else {})


def _gpt2():
    rows = {"attn_qkv": 3 * WIDTH, "attn_output": WIDTH, "ffn_up": WIDE, "ffn_down": WIDTH}
    shapes = {f"{name}.weight": (size, WIDE if name == "ffn_down" else WIDTH) for name, size in rows.items()}
    shapes |= {f"{name}.bias": (size,) for name, size in rows.items()}
    return shapes | dict.fromkeys(["attn_norm.bias", "ffn_norm.weight", "ffn_norm.bias"], (WIDTH,))


def _mamba():
    inner = 2 * WIDTH
    shapes = {"ssm_in.weight": (2 * inner, WIDTH), "ssm_conv1d.weight": (inner, 4), "ssm_conv1d.bias": (inner,)}
    shapes |= {"ssm_x.weight": (32 + 2 * STATE, inner), "ssm_dt.weight": (inner, 32), "ssm_dt.bias": (inner,)}
    return shapes | {"ssm_a": (inner, STATE), "ssm_d": (inner,), "ssm_out.weight": (WIDTH, inner)}


LAYERS = {"llama": _llama(), "llama-experts": _llama(EXPERTS), "gpt2": _gpt2(), "mamba": _mamba()}


def write_model(path, kind="llama", **options):
    """All in float32. `options` go to gguf's writer."""
    writer = gguf.GGUFWriter(path, kind.partition("-")[0], **options)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(0 if kind == "mamba" else WIDE)
    writer.add_block_count(1)
    writer.add_head_count(0 if kind == "mamba" else 2)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(0)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([2, 3, 3, *[6] * 256, 1])
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    shapes |= {f"blk.0.{name}": shape for name, shape in (LAYERS[kind] | {"attn_norm.weight": (WIDTH,)}).items()}
    if kind == "llama-experts":
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
    elif kind == "gpt2":
        shapes |= {"position_embd.weight": (CONTEXT, WIDTH), "output_norm.bias": (WIDTH,)}
    elif kind == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(STATE)
        writer.add_ssm_time_step_rank(32)
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = 0.1 * rng.standard_normal(shape, np.float32)
        writer.add_tensor(name, values + name.endswith("norm.weight") - name.endswith("ssm_a"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
