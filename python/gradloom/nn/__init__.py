"""PyTorch's layers, with its parameter names and shapes. Those that own tensors take a context first."""

from typing import TYPE_CHECKING

from ._attention import MultiheadAttention as MultiheadAttention
from ._linear import (
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    Conv3d as Conv3d,
    ConvTranspose1d as ConvTranspose1d,
    ConvTranspose2d as ConvTranspose2d,
    ConvTranspose3d as ConvTranspose3d,
    Embedding as Embedding,
    Linear as Linear,
)
from ._lora import lora as lora, lora_state_dict as lora_state_dict, merge_lora as merge_lora
from ._module import Module as Module, ModuleList as ModuleList, Sequential as Sequential
from ._norms import (
    BatchNorm1d as BatchNorm1d,
    BatchNorm2d as BatchNorm2d,
    BatchNorm3d as BatchNorm3d,
    GroupNorm as GroupNorm,
    LayerNorm as LayerNorm,
    RMSNorm as RMSNorm,
)
from ._recurrent import GRU as GRU, LSTM as LSTM
from ._stateless import (
    ELU as ELU,
    GELU as GELU,
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AdaptiveAvgPool3d as AdaptiveAvgPool3d,
    AvgPool1d as AvgPool1d,
    AvgPool2d as AvgPool2d,
    AvgPool3d as AvgPool3d,
    Dropout as Dropout,
    Flatten as Flatten,
    Identity as Identity,
    LeakyReLU as LeakyReLU,
    LocalResponseNorm as LocalResponseNorm,
    LogSoftmax as LogSoftmax,
    MaxPool1d as MaxPool1d,
    MaxPool2d as MaxPool2d,
    MaxPool3d as MaxPool3d,
    ReLU as ReLU,
    ReLU6 as ReLU6,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Softmax as Softmax,
    Softplus as Softplus,
    Tanh as Tanh,
    Upsample as Upsample,
)

if not TYPE_CHECKING:  # To type checkers, `as` says that a name is public.
    __all__ = sorted(name for name, value in globals().items() if callable(value))
