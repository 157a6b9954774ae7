"""plan.yaml, which people read and edit."""

from pathlib import Path

import yaml

from mpsearch.config.experiment import AnyPrecision, TargetName
from mpsearch.config.yamlfile import Settings
from mpsearch.files import FORMAT_VERSION

HEADER = """\
# A precision for each layer: fp32, fp16, int8 or fp8. Edit them, then run: mpsearch build plan.yaml --output DIR
# Names may be globs; an exact name beats a glob. A layer without weights follows its neighbours, and can be added
# here as fp32 to hold it there. prepared.onnx, calibration.npz and experiment.yaml must stay beside this file.
"""


class PlanFile(Settings):
    format_version: int = FORMAT_VERSION
    model_sha256: str
    prepared_sha256: str
    run: str = ""
    """Where the files that belong to this plan were written, for a copy that has left them behind."""
    target: TargetName
    options: tuple[str, ...] = ()
    layers: dict[str, AnyPrecision]

    def text(self) -> str:
        return HEADER + yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=10**6)

    def home(self, path: Path, marker: str) -> Path:
        left_behind = not (path.parent / marker).is_file() and (Path(self.run) / marker).is_file()
        return Path(self.run) if left_behind else path.parent
