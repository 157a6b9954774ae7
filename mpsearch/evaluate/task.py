"""An experiment's model and data, loaded and checked against each other."""

import itertools
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mpsearch.config.experiment import MASK_METRICS, Experiment, Input, ShapeRange
from mpsearch.config.registry import METRICS, OWN_METRIC
from mpsearch.config.user_code import UserCode
from mpsearch.data.items import reusable
from mpsearch.data.meaning import mask_outputs
from mpsearch.data.samples import Listing, Samples, list_items, spool, stretched
from mpsearch.data.split import Pool, Split, split_images, spread, unseen
from mpsearch.errors import InputError
from mpsearch.evaluate.dataset import Dataset, list_masks, mask_folders
from mpsearch.evaluate.exported import Exported
from mpsearch.evaluate.metrics.interface import Metric
from mpsearch.evaluate.sizes import Inputs, checked_sizes
from mpsearch.files import digest
from mpsearch.graph import paddle
from mpsearch.graph.inputs import ModelInput, batch_size, declared, ends, image_pixels, resolve_inputs
from mpsearch.graph.network import Feed, Network
from mpsearch.graph.pixel_input import as_pixels, source_signature
from mpsearch.graph.ports import drop_outputs
from mpsearch.graph.prepare import fp32_runner, run_fp32
from mpsearch.graph.prequantized import KnownScales
from mpsearch.graph.source import Source
from mpsearch.quantize import calibration_cache

CALIBRATION_PIXELS = 2**25  # larger images need fewer of them
MAX_RANK = 8
TYPICAL_BATCHES = 24  # among which a model that finds objects gets the one that it is timed on


@dataclass(frozen=True)
class Originals:
    """The data as it was given, to be read again at the ends of a shape range."""

    images: Iterable[Any]
    calibration: Iterable[Any]
    scratch: Path


@dataclass(frozen=True)
class Task:
    name: str  # the model's
    sha256: str
    dataset: Dataset
    known: KnownScales
    metric: Metric
    data_digest: str
    calibration: Samples | None  # if given apart from the images
    feed: Feed  # one real batch
    originals: Originals | None = None  # if there is a shape range

    @property
    def experiment(self) -> Experiment:
        return self.dataset.experiment

    @property
    def prepared(self) -> Network:
        """The model before any rewrite."""
        return self.dataset.network

    @property
    def samples(self) -> Samples:
        return self.dataset.samples

    def split(self) -> Split:
        return split_images(self._pool, self.experiment.search.seed)

    def unseen(self, split: Split) -> Split:
        """A stored split, less any held-out images that would add nothing to the check."""
        return unseen(split, self._pool)

    @cached_property
    def _pool(self) -> Pool:
        calibration = self.calibration.thumbnails() if self.calibration else ()
        blocks = self.samples.blocks if self.samples.tiled else None
        return Pool(self.samples.thumbnails(), calibration, self.metric.true_places(), blocks)

    def calibration_set(self, split: Split) -> tuple[Samples, list[int]]:
        samples = self.calibration or self.samples
        pool = list(range(len(samples))) if self.calibration else sorted(split.search)
        settings = self.experiment.calibration
        limit = max(8, CALIBRATION_PIXELS // image_pixels(samples.inputs))
        count = settings.images if "images" in settings.model_fields_set else min(settings.images, limit)
        others = tuple(end.calibration or end.samples for end in self.resized_ends.values())
        return replace(samples, other_sizes=others), spread(pool, count)

    @cached_property
    def ends(self) -> dict[str, "Task"]:
        """This task at "min" and "max" of a shape range, or at the nearest sizes at which FP32 makes sense. Each has
        the same images in the same order, and a `feed` of the shapes that it covers."""
        if self.originals is None:
            return {}
        sizes = checked_sizes(self.prepared, self.metric, self.originals.scratch)
        return {end: self._at(inputs, self.originals, self.originals.scratch / end) for end, inputs in sizes.items()}

    @property
    def resized_ends(self) -> dict[str, "Task"]:
        """The ends that differ from opt in more than their batch."""
        pixels = image_pixels(self.samples.inputs)
        return {name: end for name, end in self.ends.items() if image_pixels(end.samples.inputs) != pixels}

    def _at(self, inputs: Inputs, originals: Originals, folder: Path) -> "Task":
        def again(samples: Samples, items: Iterable[Any], name: str) -> Samples:
            if samples.are_pixels:
                return spool(items, inputs, folder / name)
            return stretched(samples, range(len(samples)), inputs, folder / name)

        samples = again(self.samples, originals.images, "images")
        calibration = self.calibration and again(self.calibration, originals.calibration, "calibration")
        feed = _typical_feed(self.prepared, samples)
        dataset = replace(self.dataset, samples=samples, fp32=run_fp32(self.prepared, feed))
        metric = self.metric.resized(dataset)
        return replace(self, dataset=dataset, metric=metric, calibration=calibration, feed=feed, originals=None)


def load_task(experiment: Experiment, source: Source, scratch: Path) -> Task:
    """The model is checked on the first image before the others are read, so that a wrong shape fails at once."""
    model = drop_outputs(source.model, experiment.outputs)
    preprocess = UserCode.of("input.preprocess", experiment.preprocess) if experiment.preprocess else None
    rank = max((len(dims) if dims else 4 for _, dims in declared(model).values()), default=4)
    lister = partial(list_items, rank=rank, preprocess=preprocess)
    listing = lister(experiment.data.images, "data.images", mask_folders(experiment.data))
    signature = (source_signature(model) if experiment.export.input == "uint8" else None) or model
    inputs = _inputs(experiment, signature, listing, listing.picture_sizes())
    exported = Exported.of(model, inputs, spool([listing.first], inputs, scratch / "first").feed([0]))
    if not exported.network.layers:
        raise InputError(
            f"{source.name} has no Conv, ConvTranspose, Gemm or MatMul layer, so there is nothing to search."
        )
    known = _known_scales(experiment, exported)
    samples = spool(listing.items, inputs, scratch / "images")
    # A Paddle export's resizing may suit the first picture and not the others.
    _inputs(experiment, signature, listing, list(dict.fromkeys(o.frame.size for o in samples.origins if o.frame)))
    feed = _typical_feed(exported.network, samples)
    if exported.network.varying_shapes:
        exported = Exported.of(model, inputs, feed)
    dataset = _dataset(experiment, replace(exported, feed=feed), listing, samples)
    metric, data_digest = _make_metric(dataset)
    data_digest = digest(data_digest, preprocess.version) if preprocess else data_digest
    others = reusable(_calibration_items(experiment, listing, lister))
    calibration = spool(others, inputs, scratch / "calibration")
    # All the images again mean no more than the default, which leaves out the held-out ones.
    apart = calibration if len(calibration) and set(calibration.digests) != set(samples.digests) else None
    originals = Originals(listing.items, others, scratch) if len(ends(inputs)) > 1 else None
    return Task(source.name, source.sha256, dataset, known, metric, data_digest, apart, feed, originals)


def _known_scales(experiment: Experiment, exported: Exported) -> KnownScales:
    known, network = exported.known, exported.network
    if not (file := experiment.calibration.tensorrt_cache):
        return known
    ranges = {name: span for name, span in calibration_cache.read(file).items() if name in network.shapes}
    if not ranges.keys() - {entry.name for entry in network.inputs}:
        raise InputError(f"{file} names none of this model's inner tensors. It was made for another model.")
    return KnownScales(known.ranges | ranges, known.weights)


def _dataset(experiment: Experiment, exported: Exported, listing: Listing, samples: Samples) -> Dataset:
    feed = exported.feed
    inputs = tuple(_with_values(entry, samples, feed) for entry in exported.network.inputs)
    exported = replace(exported, network=replace(exported.network, inputs=inputs))
    fp32 = run_fp32(exported.network, feed)
    masks = cache(partial(list_masks, experiment, listing, samples, list(fp32)))
    if experiment.export.output == "labels":
        masked = masks() if experiment.metric in MASK_METRICS else ()
        exported = exported.with_labels(mask_outputs(exported.network, fp32, experiment.outputs, masked))
        fp32 = run_fp32(exported.network, feed)
    return Dataset(experiment, exported.network, samples, fp32, listing, masks, exported.unnormalized)


def _make_metric(dataset: Dataset) -> tuple[Metric, str]:
    """The metric, and a digest of all that it rests on."""
    network, given = dataset.network, dataset.experiment.metric
    if (varying := network.varying_shapes.intersection(dataset.scored)) and batch_size(network.inputs) > 1:
        raise InputError(
            f"The size of the output '{min(varying)}' depends on the pictures, so a batch's answers cannot be told "
            "apart by image. Set input.shape to a batch of 1."
        )
    return pkgutil.resolve_name(METRICS.get(str(given), OWN_METRIC))(dataset)


def _inputs(
    experiment: Experiment, model: onnx.ModelProto, listing: Listing, sizes: Sequence[tuple[int, int]]
) -> Inputs:
    real = declared(model)
    dims, fallback = next(iter(real.values()), (0, None))[1], None
    if not experiment.preprocess:
        fallback = paddle.preprocessing(experiment.model, experiment.input, sizes, dims)
    if paddle.is_export(experiment.model):
        fallback = (fallback or Input()).model_copy(update={"interpolation": "opencv"})
    inputs = resolve_inputs(model, experiment.input, fallback, listing.shapes(list(real)))
    return as_pixels(inputs) if experiment.export.input == "uint8" else inputs


def _with_values(entry: ModelInput, samples: Samples, feed: Feed) -> ModelInput:
    """A short list of positive integers may be a shape, whose range an engine has to be built for."""
    if entry.settings.values or entry.dtype.kind != "i" or len(entry.shape.opt) != 1 or entry.shape.opt[0] > MAX_RANK:
        return entry
    seen = np.array([samples.feed(batch)[entry.name] for batch in samples.batches(range(len(samples)))])
    if seen.min() < 1:
        return entry
    values = ShapeRange(min=seen.min(0).tolist(), opt=feed[entry.name].tolist(), max=seen.max(0).tolist())
    return replace(entry, settings=entry.settings.model_copy(update={"values": values}))


def _calibration_items(experiment: Experiment, images: Listing, lister: Callable[[Any, str], Listing]) -> Iterable[Any]:
    given, wanted = experiment.data.calibration, experiment.calibration.images
    if given is None or given is experiment.data.images:
        return ()
    found = lister(given, "data.calibration")
    if not isinstance(given, Path):
        return itertools.islice(found.items, wanted)
    return () if set(found.files) == set(images.files) else spread(list(found.items), wanted)


def _typical_feed(network: Network, samples: Samples) -> Feed:
    """The first batch. Where sizes depend on the picture, one with much in it: an empty one leaves layers idle."""
    batches = samples.batches(range(len(samples)))
    if not network.varying_shapes:
        return samples.feed(batches[0])
    run = fp32_runner(network)
    return samples.feed(
        max(spread(batches, TYPICAL_BATCHES), key=lambda batch: sum(v.size for v in run(samples.feed(batch)).values()))
    )
