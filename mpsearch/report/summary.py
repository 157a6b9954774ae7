"""Reading summary.json, which holds all that the report and the closing table show."""

import json
from pathlib import Path
from typing import Any

from mpsearch.errors import InputError
from mpsearch.files import check_format

SUMMARY = "summary.json"
Summary = dict[str, Any]


def read_summary(folder: Path) -> Summary:
    path = folder / SUMMARY
    if not path.is_file():
        raise InputError(
            f"{folder} is not the folder of a finished run: it has no {SUMMARY}. Run `mpsearch run` first."
        )
    try:
        summary = json.loads(path.read_bytes())
        check_format(summary["format_version"], path)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Delete it, and run the experiment again to write it anew.") from None
    return summary
