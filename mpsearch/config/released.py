"""What version 0.1 did that its stored runs do not say."""


def had_narrow_weights(device: str) -> bool:
    """On an x86 processor without VNNI, it gave convolutions and matrix products 7-bit weights."""
    return "(avx2)" in device or "(avx512f)" in device
