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


def lacks_vnni(name: str) -> bool:
    """On such an x86 processor, products of full 8-bit weights saturate."""
    return "(avx2)" in name or "(avx512f)" in name
