"""GGUF, the format of ggml."""

from ._gguf_reader import read
from ._gguf_writer import write

__all__ = ["read", "write"]
