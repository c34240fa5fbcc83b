"""Finding pretrained weights, and reading them under the names that Transformers, torchvision or Arm gave them."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np

from . import photos
from .model import ResNet50

_WEIGHTS_FILE, _CONFIG, _PREPROCESSOR_CONFIG = "model.safetensors", "config.json", "preprocessor_config.json"
_ARM_FOLDERS = ("cnn_data/resnet50_model", "resnet50_model")
_ARM_ENDINGS = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}


def _parse(name: str) -> tuple[int, int, int, bool, str]:
    """The block (0 for the stem), unit and convolution (0 for a shortcut), whether it is the norm, and the field."""
    *unit, layer, field = name.replace("downsample.0", "conv0").replace("downsample.1", "bn0").split(".")
    block, number = (int(unit[0][-1]), int(unit[1])) if unit else (0, 0)
    return block, number, int(layer[-1]), layer.startswith("bn"), field


def _transformers_name(name: str) -> str:
    if name.startswith("fc."):
        return name.replace("fc", "classifier.1")
    block, unit, conv, is_norm, field = _parse(name)
    layer = f"layer.{conv - 1}" if conv else "shortcut"
    place = f"encoder.stages.{block - 1}.layers.{unit}.{layer}" if block else "embedder.embedder"
    return f"resnet.{place}.{'normalization' if is_norm else 'convolution'}.{field}"


def _arm_name(name: str) -> str:
    if name.startswith("fc."):
        return "logits_weights" if name == "fc.weight" else "logits_biases"
    block, unit, conv, is_norm, field = _parse(name)
    place = f"block{block}_unit_{unit + 1}_bottleneck_v1_" if block else ""
    layer = f"conv{conv}" if conv else "shortcut"
    return f"{place}{layer}_{f'BatchNorm_{_ARM_ENDINGS[field]}' if is_norm else 'weights'}"


@dataclass(frozen=True)
class Pretrained:
    """`stored_name` gives the name in `tensors` of one of the model's."""

    path: Path
    tensors: Mapping[str, Any]
    stored_name: Callable[[str], str]
    variant: str
    preprocessing: photos.Preprocessing
    labels: list[str] | None

    @property
    def classes(self) -> int:
        return int(self._tensor("fc.bias").size)

    def build(self, ctx: gl.Context) -> ResNet50:
        model = ResNet50(ctx, self.variant, self.classes)
        unused = {name for name in self.tensors if not name.endswith("num_batches_tracked")}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith("num_batches_tracked"):
                continue
            value, stored = self._tensor(name), self.stored_name(name)
            shape = (*tensor.shape, 1, 1) if stored == "logits_weights" else tensor.shape  # A 1x1 convolution.
            if value.shape != shape:
                raise ValueError(f"{self._place(stored)} has the shape {value.shape}, and ResNet-50 needs {shape}")
            if not np.can_cast(value.dtype, np.float32, "same_kind") or not np.isfinite(value).all():
                raise ValueError(f"{self._place(stored)} holds values that are not finite numbers")
            tensor.set(value.reshape(tensor.shape))
            unused.remove(stored)
        # A deeper ResNet has all of these tensors too, and would give nonsense without its other units.
        if extra := sorted(name for name in unused if re.search(r"layer|block", name)):
            raise ValueError(f"{self._place(extra[0])} is not a tensor of ResNet-50")
        return model.eval()

    def _tensor(self, name: str) -> Any:
        if (stored := self.stored_name(name)) not in self.tensors:
            raise ValueError(f"{self._place(stored)} is missing")
        return self.tensors[stored]

    def _place(self, stored: str) -> str:
        return f"{self.path / stored}.npy: the weight" if self.path.is_dir() else f"{self.path}: the weight {stored}"


def open_weights(source: str) -> Pretrained:
    """`source` is a file, a folder, or the id of a model on the Hugging Face hub."""
    path = _locate(source)
    tensors = gl.load(path)
    if any(name.startswith(("conv1_", "logits_")) for name in tensors):
        return Pretrained(path, tensors, _arm_name, "v1", photos.ARM, None)
    stored_name = _transformers_name if any(name.startswith("resnet.") for name in tensors) else str
    folder = path if path.is_dir() else path.parent
    try:
        preprocessing, labels = _configuration(folder)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"{folder}: cannot use {_CONFIG} or {_PREPROCESSOR_CONFIG}: {error}") from None
    return Pretrained(path, tensors, stored_name, "v1.5", preprocessing, labels)


def _locate(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        return next((path / name for name in (_WEIGHTS_FILE, *_ARM_FOLDERS) if (path / name).exists()), path)
    if path.exists():
        return path
    is_file_name = path.suffix.lower() in (".safetensors", ".gguf", ".npz", ".npy", ".bin", ".pt", ".pth", ".onnx")
    if is_file_name or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), source)
    return _download(source)


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        # The files of one revision share a folder in the cache.
        if "pretrained_cfg" not in _json(Path(hf_hub_download(repository, _CONFIG))):
            hf_hub_download(repository, _PREPROCESSOR_CONFIG)
        return Path(hf_hub_download(repository, _WEIGHTS_FILE))
    except Exception as error:  # Its HTTP client's errors, which differ between versions, come through as they are.
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"{repository}: no such file or folder, and the download from the hub failed: {cause}") from None


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _configuration(folder: Path) -> tuple[photos.Preprocessing, list[str] | None]:
    """From timm's or Transformers' files. Without them, it is torchvision's preprocessing."""
    from PIL.Image import Resampling

    config, processor = _json(folder / _CONFIG), _json(folder / _PREPROCESSOR_CONFIG)
    if config.get("downsample_in_bottleneck") or config.get("downsample_in_first_stage"):
        raise ValueError("the model has its strides in other places than version 1.5")
    names = config.get("id2label")
    labels = [str(names[str(index)]) for index in range(len(names))] if names else config.get("label_names")
    if timm := config.get("pretrained_cfg"):
        side, share, mean, deviation = timm["input_size"][-1], timm["crop_pct"], timm["mean"], timm["std"]
        resampling = Resampling[timm["interpolation"].upper()]
    elif processor:
        size, share = processor["size"], processor.get("crop_pct") or 0.875
        side = size["shortest_edge"] if isinstance(size, dict) else size
        mean, deviation, resampling = processor["image_mean"], processor["image_std"], Resampling(processor["resample"])
    else:
        return photos.Preprocessing(), labels
    if not (side >= 1 and 0 < share <= 1 and len(mean) == len(deviation) == 3 and min(deviation) > 0):
        raise ValueError("the size, crop_pct, mean or deviation is out of range")
    mean, deviation = (tuple(255 * float(value) for value in values) for values in (mean, deviation))
    return photos.Preprocessing(int(side), share, resampling.name, mean, deviation), labels
