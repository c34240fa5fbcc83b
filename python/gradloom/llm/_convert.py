"""Writing a language model as a GGUF file that llama.cpp runs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import _files
from .._arrays import Array
from .._files import PathLike, _gguf as gguf_file, naming
from .._files._weights import FLOATS, Entry
from . import _gguf, _hugging_face
from ._adapter_files import Factors, read_adapter
from ._adapters import merged
from ._config import ARCHITECTURES, Config
from ._mixtures import mixture_named, type_in
from ._rotary import interleave_rows
from ._source import Source
from ._tokenizer import gguf_metadata_of_folder


def converts(source: str, destination: str, type: str | None) -> bool:
    """Whether `gradloom convert` has a language model to write, and not just weights to copy into one type."""
    if Path(destination).suffix.lower() != ".gguf":
        return False
    if _hugging_face.is_hub_name(source):
        return True
    with naming(source):
        if _hugging_face.holds_language_model(Path(source)):
            return True
    if "_k" not in str(type).lower():
        return False
    weights = _files.load(source)
    return weights.metadata.get("general.architecture") in ARCHITECTURES and "blk.0.ffn_down.weight" in weights


def _as_llama_cpp_has_it(source: Source, name: str) -> Array:
    config, values = source.config, np.asarray(source.tensor(name))
    if config.architecture == "llama" and ".q_proj." in name:
        return interleave_rows(values, config.heads)
    if config.architecture == "llama" and ".k_proj." in name:
        return interleave_rows(values, config.kv_heads)
    if ".q_norm." in name:  # GGUF has no key for Gemma's attention scale, but the queries can carry it.
        assumed = _gguf.attention_scale(
            config.architecture, config.layers, config.hidden_size, config.heads, config.head_dim
        )
        values = values * (config.attention_scale / assumed)
    return values


def _entries_of_folder(source: Source) -> Iterator[tuple[str, Entry]]:
    config = source.config
    if config.rotary.divisors:
        yield _gguf.DIVISORS, Entry.of(np.array(config.rotary.divisors, np.float32))
    for name, shape in config.shapes():
        dtype = source.stored_dtype(name)
        dtype = dtype if len(shape) > 1 and dtype.name in FLOATS.names.values() else FLOATS["f32"]
        entry = Entry(shape, dtype, partial(_as_llama_cpp_has_it, source, name))
        yield _gguf.gguf_name(name, config.architecture), entry


def _metadata_of_folder(source: Source) -> dict[str, Any]:
    with naming(source.name):
        metadata = _gguf.metadata_of(source.config) | {"general.name": Path(source.name).resolve().name}
        if not any(source.path.glob("tokenizer*")):
            warnings.warn(f"{source.name} has no tokenizer, so the file gets no vocabulary", stacklevel=3)
            return metadata | {"tokenizer.ggml.model": "none"}
        return metadata | gguf_metadata_of_folder(source.path, source.config.vocab_size)


def _merged_entry(base: Entry, factors: Factors) -> Entry:
    # Rounding to the same few bits again would undo most of so small a change.
    dtype = FLOATS["f16"] if base.quantized else base.dtype
    return Entry(base.shape, dtype, lambda: merged(base.array(), factors))


def _merged_entries(entries: dict[str, Entry], adapter: PathLike, config: Config) -> Iterator[tuple[str, Entry]]:
    as_gguf = replace(config, is_interleaved=config.architecture == "llama")
    for layer, factors in read_adapter(adapter, as_gguf).items():
        name = _gguf.gguf_name(f"{layer}.weight", config.architecture)
        yield name, _merged_entry(entries.get(name, entries["token_embd.weight"]), factors)  # That unties an output.


def convert(source: PathLike, destination: PathLike, type: str | None = None, adapter: PathLike | None = None) -> None:
    """Writes what `load` takes as one GGUF file, a tensor at a time, with `adapter` merged in.

    Without `type`, matrices keep theirs, but a quantized one that the adapter changes becomes float16.
    """
    from gguf import LlamaFileType

    mixture = None if type is None else mixture_named(type)
    if Path(destination).suffix.lower() != ".gguf":
        raise ValueError(f"{destination}: the name must end in .gguf")
    # Read and not mapped, as every page of a mapping would come to count as this process's memory.
    opened = Source(source, mapped=False)
    if opened.is_gguf:
        entries, metadata = opened.weights._entries, dict(opened.weights.metadata)
    else:
        entries, metadata = dict(_entries_of_folder(opened)), _metadata_of_folder(opened) | {"general.file_type": 0}
    if adapter is not None:
        if any(entry.quantized for entry in entries.values()):
            metadata["general.file_type"] = int(LlamaFileType.MOSTLY_F16)
        entries = entries | dict(_merged_entries(entries, adapter, opened.config))
    types = {}
    if mixture:
        metadata["general.file_type"] = int(
            LlamaFileType["ALL_F32" if mixture == "f32" else f"MOSTLY_{mixture.upper()}"]
        )
        layers, is_tied = opened.config.layers, "output.weight" not in entries
        types = {name: type_in(mixture, name, entry.shape[-1], layers, is_tied) for name, entry in entries.items()}
    with naming(destination):
        gguf_file.write(Path(destination), entries, metadata, types)
