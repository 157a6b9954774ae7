"""What a GPU's caller waits for: from a frame in host memory to the answer in host memory."""

import math
from dataclasses import dataclass

import numpy as np

from mpsearch.evaluate import jobs
from mpsearch.evaluate.task import Task
from mpsearch.evaluate.worker import EngineHandle
from mpsearch.graph.inputs import batch_size

ROUNDS = 5
WORTH_SAYING = 0.05  # of the whole trip


@dataclass(frozen=True)
class Trip:
    ms: float
    savings_ms: dict[str, float]  # by line of `export` that is not set: how much shorter the copies would be


def measure_trip(task: Task, engine: EngineHandle) -> Trip:
    worker = engine.worker
    ms = float(np.median(worker.call(jobs.time_trips, [engine], [engine.number], [task.feed], ROUNDS)))
    outputs = engine.do(jobs.output_sizes, task.feed)
    savings = {
        line: engine.do(jobs.time_copy, now, upward) - engine.do(jobs.time_copy, then, upward)
        for line, (now, then, upward) in _smaller_copies(task, outputs).items()
    }
    return Trip(ms, {line: saved for line, saved in savings.items() if saved > WORTH_SAYING * ms})


def _smaller_copies(task: Task, outputs: dict[str, int]) -> dict[str, tuple[int, int, bool]]:
    """By line of `export`: the bytes now, the bytes with that line, and whether they go to the GPU."""
    (entry, *others), export, found = task.prepared.inputs, task.experiment.export, {}
    if not (entry.image and task.samples.are_pixels):
        return {}
    if export.input != "uint8" and not others and entry.settings.divide_by <= 256:
        found["input: uint8"] = task.feed[entry.name].nbytes, task.feed[entry.name].size, True
    masks = [mask for mask in task.metric.masks if not mask.multilabel and mask.depth == 1]
    if export.output != "labels" and masks:
        pixels = batch_size(task.prepared.inputs) * math.prod(entry.extent)
        labels = sum(pixels * (1 if mask.classes <= 256 else 4) for mask in masks)
        found["output: labels"] = sum(outputs[mask.name] for mask in masks), labels, False
    return found
