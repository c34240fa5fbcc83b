"""Writing a forward graph as an ONNX model."""
