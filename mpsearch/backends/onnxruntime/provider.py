from mpsearch.backends.onnxruntime.processor import saturates
from mpsearch.backends.provider import Provider

PROVIDER = Provider(
    "ONNX Runtime", f"{__package__}.runtime:OnnxRuntime", {"onnxruntime": "ONNX Runtime"}, saturates=saturates
)
