"""Low-rank adapters as they lie on disk: llama.cpp's GGUF file, and peft's folder."""

from __future__ import annotations

import errno
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import _files
from .._arrays import Array
from .._files import PathLike, Weights, _json, naming, replacing
from .._files._atomic import replacing_folder
from .._files._errors import inside
from .._files._weights import is_float
from ._config import Config, Settings
from ._gguf import gguf_name
from ._hugging_face import text_names
from ._rotary import interleave_rows
from ._source import Source

_SETTINGS, _WEIGHTS, _PEFT_PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# Each makes peft compute something other than the base's weights plus a scaled product.
_PEFT_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "a bias in the adapter",
    "modules_to_save": "replacing whole layers",
    "trainable_token_indices": "replacing embeddings",
    "layer_replication": "repeating layers",
    "target_parameters": "adapting bare parameters",
}


class Factors(NamedTuple):
    """They add `alpha / rank * b @ a` to a weight."""

    a: Array
    b: Array
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.a)


# By the layer's name, with query and key rows in the order of the model that they belong to.
Adapters = dict[str, Factors]


def read_adapter(path: PathLike, config: Config) -> Adapters:
    with naming(path):
        (place := Path(path)).stat()
        if place.suffix.lower() == ".gguf" and not place.is_dir():
            return _reordered(_read_gguf(place, config), config, config.architecture == "llama", config.is_interleaved)
        if not place.is_dir() and place.name not in (_SETTINGS, _WEIGHTS):
            raise ValueError(f"an adapter is a .gguf file, or a folder with {_SETTINGS} and {_WEIGHTS}")
        return _reordered(
            _read_peft(place if place.is_dir() else place.parent, config), config, False, config.is_interleaved
        )


def write_adapter(path: PathLike, adapters: Adapters, base: Source) -> None:
    config = base.config
    check_destination(path, base, "lm_head" in adapters)
    with naming(path):
        if _is_gguf(path):
            _write_gguf(
                path, _reordered(adapters, config, config.is_interleaved, config.architecture == "llama"), config
            )
        else:
            _write_peft(Path(path), _reordered(adapters, config, config.is_interleaved, False), base)


def check_destination(path: PathLike, base: Source, adapts_output: bool) -> None:
    """Raises what writing an adapter there would."""
    import tempfile

    with naming(path):
        place = Path(path)
        if not _is_gguf(path):
            if place.suffix.lower() in (".safetensors", ".npz", ".bin", ".pt") or (
                place.exists() and not place.is_dir()
            ):
                raise ValueError("an adapter is saved as a .gguf file, or as a folder")
        elif place.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        elif place.resolve() in {base.path.resolve(), *base.weights._parts}:
            raise ValueError("this is the model itself; the adapter needs a file of its own")
        elif adapts_output and base.config.is_tied:
            raise ValueError("llama.cpp cannot adapt an lm_head that is tied to the embedding; save a folder")
        if place.exists() and not os.access(place, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        tempfile.TemporaryFile(dir=place if place.is_dir() else place.resolve().parent).close()


def _is_gguf(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gguf"


def _reordered(adapters: Adapters, config: Config, is_interleaved: bool, wants_interleaved: bool) -> Adapters:
    heads = {"q_proj": config.heads, "k_proj": config.kv_heads} if is_interleaved != wants_interleaved else {}
    return adapters | {
        layer: factors._replace(b=interleave_rows(factors.b, count, undo=is_interleaved))
        for layer, factors in adapters.items()
        if (count := heads.get(layer.rpartition(".")[2]))
    }


def _linear_layers(config: Config) -> dict[str, tuple[int, int]]:
    shapes = {name.removesuffix(".weight"): shape for name, shape in config.shapes() if len(shape) == 2}
    shapes["lm_head"] = shapes.pop("model.embed_tokens")
    return shapes


def _pairs(
    weights: Weights, present: set[str], names: Mapping[str, tuple[str, ...]], config: Config
) -> Iterator[tuple[str, Array, Array]]:
    """Each adapted layer with its two factors. `names` says what those would be called."""
    if unknown := present - {name for pair in names.values() for name in pair}:
        raise ValueError(f"the tensor {min(unknown)!r} is not a factor for a linear layer of this model")
    if not present:
        raise ValueError("it holds no adapter for a language model")
    for layer, (outputs, inputs) in _linear_layers(config).items():
        if present.isdisjoint(pair := names[layer]):
            continue
        for name in set(pair) - present:
            raise ValueError(f"the tensor {name!r} is missing")
        a, b = (weights[name] for name in pair)
        rank = max(len(a), 1) if a.ndim else 1
        for name, values, shape in zip(pair, (a, b), [(rank, inputs), (outputs, rank)], strict=True):
            if values.shape != shape:
                raise ValueError(f"tensor {name!r} has shape {values.shape}, but the model needs {shape}")
            if not is_float(values.dtype) or not np.isfinite(values).all():
                raise ValueError(f"tensor {name!r} must hold finite floats")
        yield layer, a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)


def _gguf_names(layer: str, config: Config) -> tuple[str, ...]:
    return tuple(f"{gguf_name(f'{layer}.weight', config.architecture)}.lora_{side}" for side in "ab")


def _finite(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(value)


def _read_gguf(path: Path, config: Config) -> Adapters:
    weights = _files.load(path)
    settings = Settings(weights.metadata)
    if (kind := settings.get("general.type", "model")) != "adapter":
        raise ValueError(f"this is not an adapter: its general.type is {kind!r}")
    settings.expect("adapter.type", "lora")
    settings.expect("adapter.alora.invocation_tokens")
    if (architecture := settings.get("general.architecture")) != config.architecture:
        raise ValueError(f"the adapter is for {architecture}, and the model is {config.architecture}")
    alpha = _finite("adapter.lora.alpha", settings.get("adapter.lora.alpha", 0))
    names = {layer: _gguf_names(layer, config) for layer in _linear_layers(config)}
    # For llama.cpp, an alpha of 0 means no scaling.
    return {layer: Factors(a, b, alpha or len(a)) for layer, a, b in _pairs(weights, set(weights), names, config)}


def _write_gguf(path: PathLike, adapters: Adapters, config: Config) -> None:
    alpha = next((factors.alpha for factors in adapters.values() if factors.alpha), 1)
    tensors: dict[str, Array] = {}
    for layer, (a, b, own_alpha) in adapters.items():  # The format has one alpha for all.
        tensors |= zip(
            _gguf_names(layer, config), (a, b if own_alpha == alpha else b * (own_alpha / alpha)), strict=True
        )
    metadata = {"general.architecture": config.architecture, "general.type": "adapter", "adapter.type": "lora"}
    _files.save(path, tensors, metadata | {"adapter.lora.alpha": np.float32(alpha)})


def _setting_for(module: str, settings: Settings, key: str, pattern_key: str) -> float:
    """The first of peft's patterns that matches the end of the module's name overrides the setting."""
    if not isinstance(patterns := settings.get(pattern_key, {}), dict):
        raise ValueError(f"{pattern_key} must be a JSON object, not {patterns!r}")
    try:
        values = [value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)]
    except re.error as error:
        raise ValueError(f"{pattern_key} has a bad pattern: {error}") from None
    return _finite(pattern_key, values[0]) if values else _finite(key, settings.get(key, 8))


def _read_peft(folder: Path, config: Config) -> Adapters:
    with inside(folder / _SETTINGS):
        settings = Settings(_json.decode((folder / _SETTINGS).read_text("utf-8-sig")))
    settings.expect("peft_type", "LORA")
    # The other ways to start, such as PiSSA's, change the base's weights.
    settings.expect("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
    for key, feature in _PEFT_VARIANTS.items():
        if settings.get(key):
            raise ValueError(f"{key} is set, and {feature} is not supported")
    if not (folder / _WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise ValueError(f"adapter_model.bin is a pickle, which is never read; have peft save {_WEIGHTS}")
    with inside(folder / _WEIGHTS):
        weights = _files.load(folder / _WEIGHTS)
    whole = {name.removeprefix(_PEFT_PREFIX): name for name in weights}
    stored = {name: whole[inner] for name, inner in text_names(whole).items()}
    stored.pop("lm_head.base_layer.weight", None)  # peft saves the base's own beside an adapter for it.
    names = {
        layer: tuple(stored.get(name := f"{layer}.lora_{side}.weight", _PEFT_PREFIX + name) for side in "AB")
        for layer in _linear_layers(config)
    }
    adapters = {}
    for layer, a, b in _pairs(weights, set(stored.values()), names, config):
        module = names[layer][0].removeprefix(_PEFT_PREFIX).removesuffix(".lora_A.weight")
        if (rank := _setting_for(module, settings, "r", "rank_pattern")) != len(a):
            raise ValueError(f"tensor {names[layer][0]!r} has the rank {len(a)}, but {_SETTINGS} gives {rank:g}")
        alpha = _setting_for(module, settings, "lora_alpha", "alpha_pattern")
        adapters[layer] = Factors(a, b, alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha)
    return adapters


def _write_peft(folder: Path, adapters: Adapters, base: Source) -> None:
    if any("language_model" in name for name in base.weights):
        adapters = {re.sub(r"^model\.", "model.language_model.", layer): it for layer, it in adapters.items()}
    first, kinds = next(iter(adapters.values())), {layer.rpartition(".")[2] for layer in adapters}
    is_in_every_block = adapters.keys() == {
        name for name in _linear_layers(base.config) if name.split(".")[-1] in kinds
    }
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if base.is_gguf else base.name,
        "inference_mode": True,
        "target_modules": sorted(kinds) if is_in_every_block else list(adapters),
        "r": first.rank,
        "lora_alpha": first.alpha if first.alpha % 1 else int(first.alpha),
        "rank_pattern": {layer: it.rank for layer, it in adapters.items() if it.rank != first.rank},
        "alpha_pattern": {layer: it.alpha for layer, it in adapters.items() if it.alpha != first.alpha},
    }
    tensors = {
        f"{_PEFT_PREFIX}{layer}.lora_{side}.weight": values
        for layer, (a, b, _) in adapters.items()
        for side, values in (("A", a), ("B", b))
    }

    def fill(folder: Path) -> None:
        with replacing(folder / _SETTINGS) as temporary:
            temporary.write_text(json.dumps(settings, indent=2) + "\n")
            _files.save(folder / _WEIGHTS, tensors, {"format": "pt"})

    if folder.exists():  # Whatever else it holds stays.
        fill(folder)
    else:
        with replacing_folder(folder) as temporary:
            fill(temporary)
