"""What a model answered on each image, kept on disk so that it runs on no image twice."""

import io
import zipfile
from collections.abc import Callable, Sequence
from typing import Any

from mpsearch import cache
from mpsearch.evaluate.metrics.interface import Metric
from mpsearch.files import CACHE

FOLDER = CACHE / "records"
MAX_BYTES = 2**28


def kept_records(
    key: str, metric: Metric, indices: Sequence[int], measure: Callable[[Sequence[int]], list[Any]], is_reference: bool
) -> list[Any]:
    """`key` is a digest of all that the records depend on. Only images without one are measured."""
    path = FOLDER / key[: cache.NAME]
    buffer = io.BytesIO(cache.read(path) or b"")
    with zipfile.ZipFile(buffer, "a") as archive:
        names = set(archive.namelist())
        records = {index: metric.unpack(index, archive.read(str(index))) for index in indices if str(index) in names}
        new = [index for index in dict.fromkeys(indices) if index not in records]
        for index, record in zip(new, measure(new) if new else (), strict=True):
            records[index] = record
            archive.writestr(str(index), metric.pack(index, record, is_reference))
    if new:
        cache.write(path, buffer.getvalue(), MAX_BYTES)
    return [records[index] for index in indices]
