"""The training loop: `fit`, `evaluate`, and what they report."""

from ._checkpoint import load_weights
from ._early_stopping import EarlyStopping
from ._fit import evaluate, fit
from ._metrics import Metric
from ._reports import Callback, Epoch, History, Metrics, Progress
from ._world import fail_job, local_rank, rank, world_size

__all__ = [
    "Callback",
    "EarlyStopping",
    "Epoch",
    "History",
    "Metric",
    "Metrics",
    "Progress",
    "evaluate",
    "fail_job",
    "fit",
    "load_weights",
    "local_rank",
    "rank",
    "world_size",
]
