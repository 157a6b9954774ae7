"""Scenes of coloured patches, a model that knows their colours, and a task made of the two without a search."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from mpsearch.config import yamlfile
from mpsearch.config.experiment import Experiment
from mpsearch.evaluate import bootstrap
from mpsearch.evaluate.task import load_task
from mpsearch.graph.inputs import batch_size, one_image
from mpsearch.graph.prepare import fp32_runner
from mpsearch.graph.source import load_source
from tests.support import parse

SIZE = 48
COLOURS = np.array([[90, 110, 90], [200, 70, 40], [40, 180, 150], [70, 40, 210]])


def scene(seed, size=SIZE):
    """A picture and its mask."""
    random = np.random.default_rng(seed)
    mask = random.integers(0, len(COLOURS), (6, 6), np.uint8).repeat(size // 6, 0).repeat(size // 6, 1)
    return (COLOURS[mask] + random.normal(0, 6, (size, size, 3))).clip(0, 255).astype(np.uint8), mask


def scenes(count=18, size=SIZE):
    images, masks = zip(*(scene(seed, size) for seed in range(count)), strict=True)
    return {"images": list(images), "masks": list(masks)}


def colour_model(ending="y = Identity(s)", outputs="float y", *, shape=(1, 3, SIZE, SIZE), mean=0, std=1, **weights):
    """Its scores `s` are highest for the nearest colour, if it is fed (pixel / 255 - mean) / std."""
    centres = (COLOURS / 255 - mean) / std
    return parse(
        f"(float[{','.join(map(str, shape))}] x) => ({outputs})",
        f"s = Conv(x, centres, offsets) {ending}",
        centres=(20 * centres).astype("f")[..., None, None],
        offsets=(-10 * np.square(centres).sum(1)).astype("f"),
        **weights,
    )


def save(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def task_of(model, data, **more):
    experiment = yamlfile.validate({"model": model, "data": data, **more}, Experiment, base=Path(), where="test")
    return load_task(experiment, load_source(model), Path(tempfile.mkdtemp(dir=".", prefix=".")))


def records_of(task, change=lambda outputs: outputs):
    """Of FP32's answers on every image, after `change` has been made to them."""
    run, records = fp32_runner(task.prepared), []
    for index in range(len(task.samples)):
        outputs = one_image(run(task.samples.feed([index])), 0, batch_size(task.samples.inputs))
        task.metric.remember(outputs, task.metric.sample(index))
        records.append(task.metric.measure(change(outputs), task.metric.sample(index)))
    return records


def loss_of(task, change):
    images = range(len(task.samples))
    scores = [bootstrap.scores_of(task.metric, images, made) for made in (records_of(task), records_of(task, change))]
    return bootstrap.loss_of(task.metric, images, *scores)


def check_reference(task):
    task.metric.check(task.dataset, range(len(task.samples)), records_of(task))
