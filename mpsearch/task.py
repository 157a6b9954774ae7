"""An experiment's model and data, loaded and checked against each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsearch.data.dataset import check_reference, list_images, make_metric
from mpsearch.data.metrics import Metric
from mpsearch.data.samples import Samples, list_items, spool
from mpsearch.data.split import Split, split_images, spread
from mpsearch.errors import InputError
from mpsearch.experiment import Experiment
from mpsearch.model import paddle
from mpsearch.model.inputs import declared, image_pixels, resolve_inputs
from mpsearch.model.network import Feed, Network
from mpsearch.model.prepare import prepare, run_fp32
from mpsearch.model.prequantized import KnownScales
from mpsearch.model.source import Source
from mpsearch.targets.tensorrt import calibration_cache

CALIBRATION_PIXELS = 2**25  # larger images need fewer of them


@dataclass(frozen=True)
class Task:
    experiment: Experiment
    name: str  # the model's
    sha256: str
    plain: Network  # the model prepared, and otherwise as it came
    known: KnownScales
    metric: Metric
    data_digest: str
    calibration: Samples | None  # if given apart from the images
    feed: Feed  # one real batch
    fp32: Feed  # the model's output for it

    @property
    def samples(self) -> Samples:
        return self.metric.samples

    def split(self) -> Split:
        calibrated_on = self.calibration.digests if self.calibration else ()
        return split_images(self.samples.digests, calibrated_on, self.experiment.search.seed)

    def check_reference(self, indices: Sequence[int], tallies: np.ndarray) -> None:
        """Stops unless FP32's answers on these images mean something."""
        check_reference(self.metric, tallies)

    def calibration_set(self, split: Split) -> tuple[Samples, list[int]]:
        samples = self.calibration or self.samples
        pool = list(range(len(samples))) if self.calibration else sorted(split.search)
        settings = self.experiment.calibration
        limit = (
            settings.images
            if "images" in settings.model_fields_set
            else max(8, CALIBRATION_PIXELS // image_pixels(samples.inputs))
        )
        return samples, spread(pool, min(settings.images, limit))


def load_task(experiment: Experiment, source: Source, scratch: Path) -> Task:
    """The model is checked on the first image before the others are read, so that a wrong shape fails at once."""
    listing = list_images(experiment.data)
    seen = listing.shapes(list(declared(source.model)))
    inputs = resolve_inputs(source.model, experiment.input, paddle.preprocessing(experiment.model), seen)
    feed = spool([listing.first], inputs, scratch / "first").feed([0])
    plain, known = prepare(source.model, inputs, feed)
    if not plain.layers:
        raise InputError(
            f"{source.name} has no Conv, ConvTranspose, Gemm or MatMul layer, so there is nothing to search."
        )
    if cache := experiment.calibration.tensorrt_cache:
        ranges = {name: span for name, span in calibration_cache.read(cache).items() if name in plain.shapes}
        if not ranges.keys() - {entry.name for entry in inputs}:
            raise InputError(f"{cache} names none of this model's inner tensors. It was made for another model.")
        known = KnownScales(known.ranges | ranges, known.weights)

    samples = spool(listing.items, inputs, scratch / "images")
    feed = samples.feed(samples.batches(range(len(samples)))[0])
    fp32 = run_fp32(plain, feed)
    metric, data_digest = make_metric(experiment, listing, samples, plain, fp32)
    calibration = None
    if experiment.data.calibration is not None:
        found = list_items(experiment.data.calibration, "data.calibration")
        wanted = experiment.calibration.images
        items = (
            spread(found.files, wanted)
            if found.files
            else (item for _, item in zip(range(wanted), found.items, strict=False))
        )
        calibration = spool(items, inputs, scratch / "calibration")
        if set(calibration.digests) <= set(samples.digests):
            calibration = None  # they are the same images, and then the held-out ones must be left out of it
    return Task(experiment, source.name, source.sha256, plain, known, metric, data_digest, calibration, feed, fp32)
