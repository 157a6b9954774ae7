"""An experiment's data, read and checked before any long work."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpsearch.data.discover import find_masks
from mpsearch.data.function import code_of
from mpsearch.data.items import snapshots
from mpsearch.data.masks import class_table, read_mask
from mpsearch.data.meaning import mask_outputs
from mpsearch.data.metrics import MasksAndValues, MeanIoU, Metric, OwnFunction, Similarity
from mpsearch.data.outputs import MaskOutput
from mpsearch.data.samples import Listing, Samples, list_items
from mpsearch.errors import InputError, suggest
from mpsearch.experiment import Data, Experiment
from mpsearch.files import digest
from mpsearch.model.inputs import batch_size
from mpsearch.model.network import Feed, Network
from mpsearch.model.session import in_parallel

Masks = Mapping[str, Iterable[Any]]  # for each output that has them, one for each image


def list_images(data: Data) -> Listing:
    given = data.masks.values() if isinstance(data.masks, Mapping) else [data.masks]
    return list_items(data.images, "data.images", [masks for masks in given if isinstance(masks, Path)])


def list_masks(experiment: Experiment, listing: Listing, samples: Samples, outputs: Sequence[str]) -> Masks:
    if experiment.metric != "miou":
        return {}
    given = experiment.data.masks if experiment.data.masks is not None else listing.masks or {}
    possible = [name for name in outputs if experiment.outputs.get(name) not in ("values", "keep")]
    if not isinstance(given, Mapping):
        if len(possible) > 1:
            raise InputError(
                f"The model has several outputs. Say whose masks these are: data.masks: {{{possible[0]}: FOLDER}}."
            )
        given = {(possible or outputs)[0]: given}
    found: dict[str, Iterable[Any]] = {}
    for name, masks in given.items():
        if (kind := experiment.outputs.get(name)) in ("values", "keep", "drop"):
            raise InputError(f"There are masks for '{name}', but outputs says {kind}. Remove one of the two.")
        if name not in outputs:
            raise InputError(
                f"data.masks names '{name}', which is not an output of the model. {suggest(name, outputs)}"
            )
        if isinstance(masks, Path) and len(listing.files) != len(samples):
            raise InputError("A folder of masks needs one image in each file of data.images, to match them by name.")
        found[name] = find_masks(masks, listing.files) if isinstance(masks, Path) else snapshots(masks, indexed=True)
    return found


def make_metric(
    experiment: Experiment, masks: Masks, samples: Samples, network: Network, fp32: Feed
) -> tuple[Metric, str]:
    """The metric, and a digest of all that it rests on. `fp32` is the model's output for one batch."""
    metric, kinds, images = experiment.metric, experiment.outputs, samples.identity(range(len(samples)))
    scored = tuple(name for name in fp32 if kinds.get(name) != "keep")
    unscored = sorted(f"{name}: {kind}" for name, kind in kinds.items() if kind in ("keep", "drop"))
    if (varying := network.varying_shapes.intersection(scored)) and batch_size(network.inputs) > 1:
        raise InputError(
            f"The size of the output '{min(varying)}' depends on the pictures, so a batch's answers cannot be told "
            "apart by image. Set input.shape to a batch of 1."
        )
    if metric == "similarity":
        return Similarity(samples, scored), digest(images, metric, *unscored)
    if metric != "miou":
        code = code_of(metric)
        return OwnFunction(samples, scored, metric, digest(*code)), digest(images, *code, *unscored)

    outputs = mask_outputs(network, fp32, kinds, masks.keys())
    values = Similarity(samples, tuple(name for name in fp32 if kinds.get(name) == "values"))
    if not outputs:
        if (experiment.max_miou_loss, experiment.max_class_iou_loss) != (None, None):
            raise InputError("No output is a mask, so there is no IoU to lose. Set max_loss, the budget for values.")
        return values, digest(images, "similarity", *unscored)
    tables, identity = {}, [images]
    for number, output in enumerate(outputs):
        if output.name in masks:
            seen, content = _spool_masks(masks[output.name], samples, experiment.data, number, output)
            tables[output.name] = class_table(seen, experiment.data, output.levels)
            identity.append(digest(number, content, tables[output.name].tobytes()))
    multilabel = [output.name for output in outputs if output.multilabel]
    if multilabel or values.scored or unscored:
        identity.append(digest(multilabel, values.scored, unscored))
    iou = MeanIoU(samples, outputs, tables)
    return MasksAndValues(iou, values) if values.scored else iou, digest(identity)


def metric_on(metric: Metric, samples: Samples, masks: Masks, data: Data, fp32: Feed) -> Metric:
    """The same metric for the same images at another size, at which the model gave `fp32`."""
    if isinstance(metric, MasksAndValues):
        return MasksAndValues(
            _iou_on(metric.masks, samples, masks, data, fp32), replace(metric.values, samples=samples)
        )
    if isinstance(metric, MeanIoU):
        return _iou_on(metric, samples, masks, data, fp32)
    assert isinstance(metric, Similarity | OwnFunction)
    return replace(metric, samples=samples)


def _iou_on(metric: MeanIoU, samples: Samples, masks: Masks, data: Data, fp32: Feed) -> MeanIoU:
    outputs = tuple(output.sized_as(fp32[output.name]) for output in metric.outputs)
    for number, output in enumerate(outputs):
        if output.name in masks:
            _spool_masks(masks[output.name], samples, data, number, output)
    return replace(metric, samples=samples, outputs=outputs)


def _spool_masks(
    masks: Iterable[Any], samples: Samples, data: Data, number: int, output: MaskOutput
) -> tuple[dict[str, frozenset[int]], list[str]]:
    resize = samples.inputs[0].settings.resize if samples.are_pixels else "stretch"

    def store(numbered: tuple[int, Any]) -> tuple[str, frozenset[int], str]:
        index, mask = numbered
        name = str(mask) if isinstance(mask, Path) else f"Mask {index}"
        frame = samples.frames[index] if index < len(samples) else None
        values = read_mask(mask, frame, name, data, output, resize)
        np.save(samples.path(index, f"mask{number}"), values)
        return name, frozenset(np.flatnonzero(np.bincount(values.ravel())).tolist()), digest(values.tobytes())

    stored = list(in_parallel(store, enumerate(masks)))
    if len(stored) != len(samples):
        raise InputError(f"There are {len(samples)} images and {len(stored)} masks. Give one mask for each image.")
    return {name: values for name, values, _ in stored}, [content for *_, content in stored]
