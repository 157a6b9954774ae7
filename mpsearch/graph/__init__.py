"""The ONNX model: loading, preparing and rewriting it."""
