"""The names of a run's files. Writing files whole, recognising them later, and locking with them."""

import hashlib
import json
import os
import tempfile
import uuid
from pathlib import Path

from filelock import FileLock

from mpsearch.errors import InputError

FORMAT_VERSION = 1
CACHE = Path("calib")  # under the working directory
OWN = ".mpsearch"  # in a run's folder: its lock and scratch files
MODEL, ENGINE, PLAN, PREPARED, TABLE = "best.onnx", "best.engine", "plan.yaml", "prepared.onnx", "calibration.npz"
EXPERIMENT, SUMMARY, REPORT, TRIALS = "experiment.yaml", "summary.json", "report.html", "trials.csv"
STUDY, LOG, SCRIPT, RANGES, TIMINGS = "study.db", "run.log", "trtexec.sh", "calibration.cache", "timing.cache"


def as_bytes(content: bytes | str) -> bytes:
    """The bytes of a file name that is not UTF-8 become escapes, which JSON reads back as the same name."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_whole(path: Path, content: bytes | str) -> None:
    """Readers see the old file or the new one, never a part, whatever stops this process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(as_bytes(content))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(*parts: object) -> str:
    """SHA-256 of bytes as they are, and of anything else as JSON."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode())
    return total.hexdigest()


def checksum(path: Path) -> str | None:
    """The file's SHA-256, or None if there is no file."""
    return digest(path.read_bytes()) if path.is_file() else None


def check_format(version: object, where: object) -> None:
    if str(version).isdecimal() and int(str(version)) > FORMAT_VERSION:
        raise InputError(
            f"{where} has format version {version}, and this mpsearch reads up to version {FORMAT_VERSION}. "
            "Upgrade mpsearch to open it."
        )


def device_lock(device: str) -> FileLock:
    """Held around all work on a device, by every run of this user, so that nothing of ours disturbs a timing."""
    user = os.getuid() if hasattr(os, "getuid") else ""  # Windows has a temporary folder for each user
    return FileLock(Path(tempfile.gettempdir(), f"mpsearch-{user}-{device}.lock"), poll_interval=0.01)
