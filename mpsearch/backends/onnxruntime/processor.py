"""Names the CPU, so that timings from different ones never mix."""

import platform
import re
from pathlib import Path

# The instructions that decide which 8-bit kernels run. Virtual machines give many processors the same name.
FEATURES = ("amx_int8", "avx512_vnni", "avx_vnni", "avx512f", "avx2", "i8mm", "asimddp")


def processor_name() -> str:
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.is_file() else ""
    name = re.search(r"^(?:model name|CPU part)\s*: (.+)$", text, re.MULTILINE)
    feature = next((feature for feature in FEATURES if feature in text.split()), None)
    return (name[1] if name else platform.processor() or platform.machine()) + (f" ({feature})" if feature else "")


def saturates() -> bool:
    """Whether ONNX Runtime, on this processor, clips the sum of two 8-bit products to 16 bits."""
    import numpy as np
    import onnx

    from mpsearch.graph.session import session

    text = "g (uint8[8,8] a, int8[8,8] b) => (int32[8,8] y) { y = MatMulInteger(a, b) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {text}')
    (sums,) = session(model).run(None, {"a": np.full((8, 8), 255, np.uint8), "b": np.full((8, 8), 127, np.int8)})
    return bool((sums != 8 * 255 * 127).any())
