"""Folders of the cache whose files are checked when read, and give way to newer ones."""

from contextlib import suppress
from pathlib import Path

from mpsearch.files import digest, write_whole

CHECKSUM = 64  # characters before each file's content
NAME = 32  # characters of a digest


def read(path: Path) -> bytes | None:
    """None unless it is there and whole."""
    with suppress(FileNotFoundError):
        stored = path.read_bytes()
        if stored[:CHECKSUM] == digest(stored[CHECKSUM:]).encode():
            path.touch()
            return stored[CHECKSUM:]
    return None


def write(path: Path, content: bytes, max_bytes: int) -> None:
    """Those in its folder that were used longest ago make room."""
    write_whole(path, digest(content).encode() + content)
    with suppress(FileNotFoundError):  # another run is tidying too
        total = 0
        for entry in sorted(path.parent.glob("[0-9a-f]" * NAME), key=lambda entry: -entry.stat().st_mtime_ns):
            total += entry.stat().st_size
            if total > max_bytes and entry != path:
                entry.unlink()
