"""summary.json, which holds all that the report and the closing table show. Its field names are its stored keys, and
those that an earlier version lacks have defaults."""

import json
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from mpsearch import __version__
from mpsearch.config.plan import Precision
from mpsearch.config.released import had_narrow_weights
from mpsearch.errors import InputError
from mpsearch.evaluate.budget import Budget
from mpsearch.files import ENGINE, FORMAT_VERSION, MODEL, SUMMARY, check_format
from mpsearch.search.states import Purpose, Stop

Interval = tuple[float, float]


class Weights(str, Enum):
    BOUNDED = "bounded"  # right on every x86 processor
    FULL_RANGE = "full range"


class Accuracy(BaseModel):
    miou_loss: float | None = None  # whatever the metric
    score: float | None = None  # the metric's own value, where there are labels
    loss_interval: Interval | None = None
    label_free_loss: float | None = None
    loss_with_masks: float | None = None
    worst_class_loss: float | None = None
    any_class_loss: float | None = None
    class_share_lost: float | None = None
    values_loss: float | None = None
    loss_by_output: dict[str, float] | None = None
    images: int | None = None


class Measured(Accuracy):
    latency_ms: float | None = None
    latency_interval_ms: Interval | None = None
    layers: dict[str, int] = {}
    error: str | None = None


class Checked(Measured):
    name: str = ""
    held_out: Accuracy | None = None
    at_ends: dict[str, Accuracy] = {}


class Baseline(Checked):
    miou: float | None = None


class Speedup(BaseModel):
    over: str
    ratio: float
    interval: Interval


class Best(Checked):
    trial: int | None
    layers_asked: dict[str, int]
    speedup: Speedup | None
    error_across_shapes: dict[str, float]
    conversions_ms: float | None
    host_to_host_ms: float | None = None  # on a GPU, with the copies
    export_savings_ms: dict[str, float] = {}


class TrialRow(Measured):
    number: int
    purpose: str
    within_budget: bool
    on_front: bool
    stopped_early: bool
    fell_back: int
    seconds: float | None = None
    planning_seconds: float | None = None
    measuring_seconds: float | None = None

    @property
    def why(self) -> Purpose:
        return Purpose.parse(self.purpose)


class LayerRow(BaseModel):
    name: str
    op: str
    asked: Precision
    built: Precision | None
    ms: float | None
    sensitivity: float | None
    reason: str | None


class ClassRow(BaseModel):
    output: str
    label: int = Field(alias="class")
    name: str | None = None
    pixels: int
    scored: bool
    fp32_iou: float | None = None
    iou: float | None = None
    loss: float | None = None
    loss_interval: Interval | None = None

    @property
    def title(self) -> str:
        return self.name or str(self.label)


class Advice(BaseModel):
    text: str
    trial: int | None = None  # the one to build, if any


class Conversion(BaseModel):
    name: str
    op: str
    source: list[str] = Field(alias="from")
    to: list[str]
    share: float


class Runtime(BaseModel):
    target: str
    library: str
    version: str
    device: str
    can_run: bool
    chosen: str


class InputRange(BaseModel):
    min: list[int]
    opt: list[int]
    max: list[int]
    dtype: str


class Summary(BaseModel):
    format_version: int = FORMAT_VERSION
    mpsearch_version: str = __version__
    model: str
    model_sha256: str
    target: str
    runtime: Runtime
    seconds: float
    inputs: dict[str, InputRange]
    takes_pixels: bool = False
    shapes_checked: dict[str, dict[str, list[int]]] = {}  # at opt, and at the ends that were held to the budget
    loss: str | None = None  # the metric's name for it
    score_name: str | None = None
    data_digest: str | None = None
    budget: Budget | None
    checked: bool
    unchecked: str | None
    within_budget: bool | None
    baseline: Baseline
    fp16: Checked | None
    best: Best
    rejected: list[Checked]
    findings: list[str]
    advice: list[Advice] = []
    stopped: Stop | None
    request: str | None
    options: list[str]
    trial_options: list[str] | None = None  # a plain build that wins has none of its own
    weights: Weights
    layers: list[LayerRow]
    classes: list[ClassRow] = []
    conversions: list[Conversion]
    trials: list[TrialRow]
    held_out_images: list[str] = []
    worst_images: list[dict[str, Any]] = []
    experiment: str = ""
    plugins: list[str] = []
    files: list[str] = []
    checksums: dict[str, str] = {}

    @property
    def deployed(self) -> str:
        return ENGINE if ENGINE in self.files else MODEL

    @classmethod
    def parse(cls, stored: dict[str, Any], folder: Path) -> "Summary":
        bounded = stored.get("bounded_weights") or had_narrow_weights(str(stored.get("runtime")))
        try:
            return cls.model_validate({"weights": Weights.BOUNDED if bounded else Weights.FULL_RANGE} | stored)
        except ValidationError:
            raise _damaged(folder) from None


def _damaged(folder: Path) -> InputError:
    return InputError(f"{folder / SUMMARY} is damaged. Delete it, and run the experiment again to write it anew.")


def read_stored(folder: Path) -> dict[str, Any]:
    path = folder / SUMMARY
    if not path.is_file():
        raise InputError(
            f"{folder} is not the folder of a finished run: it has no {SUMMARY}. Run `mpsearch run` first."
        )
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format_version"], path)
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder) from None
    return stored


def read_summary(folder: Path) -> Summary:
    return Summary.parse(read_stored(folder), folder)
