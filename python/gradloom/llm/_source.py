"""A model as it lies on disk, in either format, seen through Hugging Face's names."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from .. import _files
from .._files import PathLike, naming
from .._files._weights import is_float
from . import _gguf, _hugging_face
from ._tokenizer import Tokenizer


class Source:
    """Opening one checks that it has exactly the tensors that its settings call for."""

    def __init__(self, name: PathLike, mapped: bool = True) -> None:
        self.name, self._mapped = os.fspath(name), mapped
        with naming(name):
            self.path = _hugging_face.download(self.name) if _hugging_face.is_hub_name(name) else Path(name)
            self.is_gguf = not self.path.is_dir()
            if self.is_gguf:
                self._open_gguf()
            else:
                self._open_folder()
            self._check_tensors()

    def tensor(self, name: str) -> Any:
        """A matrix as it is stored. A vector in float32, with the 1 that Gemma adds to its norms."""
        if len((entry := self.weights._entries[self._stored_names[name]]).shape) > 1:
            return self.weights[self._stored_names[name]]
        vector = entry.array().astype(np.float32)
        return vector + 1 if self.config.is_gemma and not self.is_gguf and name.endswith("norm.weight") else vector

    def stored_dtype(self, name: str) -> np.dtype[Any]:
        return self.weights._entries[self._stored_names[name]].dtype

    def tokenizer(self) -> Tokenizer:
        with naming(self.name):
            return Tokenizer.from_gguf(self.weights.metadata) if self.is_gguf else Tokenizer.from_folder(self.path)

    def _open_gguf(self) -> None:
        self.path.stat()
        if self.path.suffix.lower() != ".gguf":
            raise ValueError("a language model is a .gguf file, or a folder with config.json and safetensors")
        self.weights = _files.load(self.path, quantized=self._mapped)
        self.config = config = _gguf.config_of(self.weights)
        self._stored_names = {name: _gguf.gguf_name(name, config.architecture) for name, _ in config.shapes()}
        self._present = set(self.weights) - {_gguf.DIVISORS}

    def _open_folder(self) -> None:
        settings = _hugging_face.read_settings(self.path)
        usual = [self.path / name for name in ("model.safetensors", "model.safetensors.index.json")]
        self.weights = _files.load(next(filter(Path.exists, usual), self.path), quantized=self._mapped)
        self._stored_names = _hugging_face.text_names(self.weights)
        self.config = _hugging_face.config_of(settings, has_output="lm_head.weight" in self._stored_names)
        self._present = set(self._stored_names.values())

    def _check_tensors(self) -> None:
        needed = {self._stored_names.get(name, name): shape for name, shape in self.config.shapes()}
        for name, shape in needed.items():
            if name not in self._present:
                raise ValueError(f"the tensor {name!r} is missing")
            if (entry := self.weights._entries[name]).shape != shape:
                raise ValueError(f"tensor {name!r} has shape {entry.shape}, but the model needs {shape}")
            if not is_float(entry.dtype):
                raise ValueError(f"tensor {name!r} has dtype {entry.dtype}, but the model needs floats")
        if unused := self._present - needed.keys():
            raise ValueError(f"{self.config.architecture} has no place for the tensor {min(unused)!r}")
