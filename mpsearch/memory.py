"""Gives freed memory back to the system."""

import ctypes
import sys


def release() -> None:
    """glibc keeps freed blocks of up to 32 MB, which every copy of a model's weights is made of."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
