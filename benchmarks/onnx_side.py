"""ONNX files of the inference workloads, and the runtimes that take them."""

from __future__ import annotations

import subprocess
import sys
import warnings
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from . import workloads
from .workloads import Array, Workload

_HERE = Path(__file__).parent


def feeds(workload: Workload) -> dict[str, Array]:
    """In the order of the file's inputs."""
    inputs = workloads.batch(workload)[0]
    if not isinstance(workload.model, workloads.HubModel):
        return {"images": inputs}
    return {"input_ids": inputs, "attention_mask": np.ones_like(inputs), "token_type_ids": np.zeros_like(inputs)}


def model_file(workload: Workload) -> Path:
    """Fetches or exports the file the first time, in a process whose imports and memory are not measured."""
    version = zlib.crc32(b"".join((_HERE / name).read_bytes() for name in ("workloads.py", "torch_side.py")))
    path = _HERE.parent / "build" / "benchmarks" / f"{type(workload.model).__name__}-{version:08x}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", __name__, workload.name, path], cwd=_HERE.parent, check=True, stdout=2)
    return path


def _write(workload: Workload, path: Path) -> None:
    partial = path.with_suffix(".partial")
    if isinstance(workload.model, workloads.HubModel):
        from huggingface_hub import hf_hub_download

        partial.write_bytes(Path(hf_hub_download(workload.model.repository, workload.model.file)).read_bytes())
    else:
        import torch

        from . import torch_side

        model = torch_side.build_model(workload)
        torch_side.load_weights(model)
        images = torch.from_numpy(workloads.batch(workload)[0])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            torch.onnx.export(
                torch_side.fold_batch_norms(model), (images,), partial, input_names=["images"], dynamo=False
            )
    partial.replace(path)


class _Runtime:
    def load_weights(self) -> None:
        """They came with the file."""


class OnnxRuntime(_Runtime):
    def __init__(self, workload: Workload, threads: int) -> None:
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model_file(workload), options, ["CPUExecutionProvider"])
        self._feeds = feeds(workload)

    def step(self) -> Any:
        return self._session.run(None, self._feeds)[0]


class OpenVino(_Runtime):
    def __init__(self, workload: Workload, threads: int) -> None:
        # Importing openvino would report usage over the network. It does without this package, so hide it.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino  # type: ignore[import-untyped]

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._request = openvino.Core().compile_model(model_file(workload), "CPU", settings).create_infer_request()
        self._feeds = feeds(workload)

    def step(self) -> Any:
        return self._request.infer(self._feeds, share_inputs=True)[0]


if __name__ == "__main__":
    _write(workloads.WORKLOADS[sys.argv[1]], Path(sys.argv[2]))
