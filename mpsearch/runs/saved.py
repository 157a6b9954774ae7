"""A saved plan with the files beside it, and its run's experiment as it applies to a build."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import yaml

from mpsearch.config import yamlfile
from mpsearch.config.experiment import MASK_METRICS, ONE_RUNTIME_ONLY, Experiment
from mpsearch.data.discover import find_images
from mpsearch.data.items import Pair, snapshots
from mpsearch.errors import InputError
from mpsearch.files import EXPERIMENT, PREPARED, SUMMARY, TABLE, digest
from mpsearch.graph.source import Source, load_source
from mpsearch.quantize.table import CalibrationTable
from mpsearch.report.summary import Summary, read_summary
from mpsearch.runs.planfile import PlanFile


@dataclass(frozen=True)
class Saved:
    plan: PlanFile
    home: Path
    prepared: bytes
    table: bytes
    summary: Summary | None

    @classmethod
    def read(cls, path: Path) -> "Saved":
        plan = yamlfile.load(path, PlanFile)
        home = plan.home(path, PREPARED)
        for name in (PREPARED, TABLE):
            if not (home / name).is_file():
                raise InputError(f"{name} is missing beside {path}. Copy the run's whole folder, not only the plan.")
        prepared, table = (home / PREPARED).read_bytes(), (home / TABLE).read_bytes()
        if digest(prepared, table) != plan.prepared_sha256:
            CalibrationTable.parse(table, home / TABLE)  # which names a damaged or newer one
            raise InputError(
                f"{path} belongs to another run than the {PREPARED} and {TABLE} in {home}. Keep a run's files together."
            )
        return cls(plan, home, prepared, table, read_summary(home) if (home / SUMMARY).is_file() else None)

    def _settings(self) -> dict[str, Any]:
        if self.summary and EXPERIMENT not in self.summary.files:
            return yaml.safe_load(self.summary.experiment)
        if not (self.home / EXPERIMENT).is_file():
            raise InputError(f"{EXPERIMENT} is missing in {self.home}. Copy the run's whole folder, not only the plan.")
        return yamlfile.read(self.home / EXPERIMENT)[0]

    def experiment(
        self, given: Mapping[str, Any], target: str, *, same_runtime: bool, calibrates: bool
    ) -> tuple[Experiment, str | None, list[str]]:
        """With why it cannot be scored if it cannot, and what else to tell."""
        settings, summary, notes = self._settings(), self.summary, []
        data, inputs = settings.setdefault("data", {}), settings.setdefault("input", [])
        inputs = inputs if isinstance(inputs, list) else [inputs]
        if not (calibrates and (self.home / data.get("calibration", "")).exists()):
            data.pop("calibration", None)
        settings.get("calibration", {}).pop("tensorrt_cache", None)
        if given.get("images") is not None:
            data.pop("masks", None)
        for key, value in given.items():
            if value is not None:
                (data if key in ("images", "masks") else inputs[0] if key == "preprocess" else settings)[key] = value
        if calibrates and len(inputs) == 1:  # an exporter may have renamed it
            inputs[0].pop("name", None)
        for entry in (entry for entry in inputs if "color" in entry):
            entry.setdefault("interpolation", "pillow")  # as version 0.1 had it, for a Paddle export too
        builder = settings.get("target", {}) | {"name": target}
        builder = {key: value for key, value in builder.items() if same_runtime or key not in ONE_RUNTIME_ONLY}
        missing = self._missing(settings, inputs)
        had_masks = summary and summary.best.loss_with_masks is not None and settings.get("metric") in MASK_METRICS
        if had_masks and summary and summary.budget and not missing and not _has_masks(data):
            settings.setdefault("max_miou_loss" if settings["metric"] == "miou" else "max_loss", summary.budget.loss)
            notes.append(
                "The run's budget was for the loss against masks. Without masks it is held against the label-free "
                "loss, which is larger: give --masks for the run's own measure."
            )
        if "metric" not in settings:  # it was an object, and its labels mean nothing to another
            data.pop("masks", None)
        defaults = {"model": PREPARED, "metric": "similarity" if "max_loss" in settings else "miou"}
        settings = defaults | settings | {"target": builder, "data": {"images": "."} | data}
        where = str(self.home / EXPERIMENT)
        return yamlfile.validate(settings, Experiment, base=self.home, where=where), missing, notes

    def _missing(self, settings: Mapping[str, Any], inputs: list[dict[str, Any]]) -> str | None:
        data, masks = settings["data"], settings["data"].get("masks", {})
        preprocesses = any("color" in entry or "preprocess" in entry for entry in inputs)
        if "images" not in data or "metric" not in settings or not preprocesses:
            return "the run's images, metric or preprocessing were given as objects, which are not stored"
        paths = [data["images"], *(masks.values() if isinstance(masks, dict) else [masks])]
        if lost := [path for path in paths if isinstance(path, str) and not (self.home / path).exists()]:
            return f"{lost[0]} is not here; name images to check it on with --images"
        return None

    def source(self, model: Any) -> Source:
        """The user's model is the reference while it is here. Elsewhere the prepared one stands in for it."""
        if isinstance(model, Path) and (not model.is_file() or model.suffix != ".onnx" or model.name == PREPARED):
            name = self.summary.model if self.summary else "model"
            return Source(name, onnx.load_from_string(self.prepared), self.plan.model_sha256)
        source = load_source(model)
        if source.sha256 != self.plan.model_sha256:
            raise InputError(
                f"The model {source.name} has changed since this plan was made, and its scales no longer fit. "
                "Name it with --model to calibrate the plan for it, or run the search again."
            )
        return source


def _has_masks(data: Mapping[str, Any]) -> bool:
    """Images that are objects may come with their masks."""
    if "masks" in data or not isinstance(images := data["images"], str | Path):
        return "masks" in data or isinstance(next(snapshots(data["images"]), None), Pair)
    return Path(images).is_file() and bool(find_images(Path(images), "images")[1])
