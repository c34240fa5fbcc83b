"""Writing a forward graph as an ONNX model."""

from .model import save

__all__ = ["save"]
