"""An experiment's data, read and checked before any long work."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from mpsearch.data import metrics, score
from mpsearch.data.discover import find_masks
from mpsearch.data.masks import class_table, read_mask
from mpsearch.data.metrics import MeanIoU, Metric, OwnFunction, Similarity
from mpsearch.data.outputs import MaskOutput, mask_output
from mpsearch.data.samples import Listing, Samples, list_items
from mpsearch.errors import InputError, suggest
from mpsearch.experiment import Data, Experiment
from mpsearch.files import digest
from mpsearch.model.network import Feed, Network
from mpsearch.model.session import in_parallel

MIN_KAPPA = 0.1  # agreement with the masks beyond chance, on Cohen's scale from 0 to 1


def list_images(data: Data) -> Listing:
    given = data.masks.values() if isinstance(data.masks, Mapping) else [data.masks]
    return list_items(data.images, "data.images", [masks for masks in given if isinstance(masks, Path)])


def make_metric(
    experiment: Experiment, listing: Listing, samples: Samples, network: Network, fp32: Feed
) -> tuple[Metric, str]:
    """The metric, and a digest of all that it rests on. `fp32` is the model's output for one batch."""
    metric, images = experiment.metric, samples.identity(range(len(samples)))
    if metric == "similarity":
        return Similarity(samples, tuple(fp32)), digest(images, metric)
    if metric != "miou":
        if isinstance(metric, str):
            metrics.load_function(metric)
        code = Path(metric.rpartition(":")[0]).read_bytes() if isinstance(metric, str) else cloudpickle.dumps(metric)
        name = metric.rpartition(":")[2] if isinstance(metric, str) else ""
        return OwnFunction(samples, tuple(fp32), metric), digest(images, code, name)

    outputs = tuple(mask_output(network, tensor, fp32[tensor.name]) for tensor in network.graph.outputs)
    given = experiment.data.masks if experiment.data.masks is not None else listing.masks or {}
    if not isinstance(given, Mapping):
        if len(outputs) > 1:
            raise InputError(
                f"The model has several outputs. Say whose masks these are: data.masks: {{{outputs[0].name}: FOLDER}}."
            )
        given = {outputs[0].name: given}
    if unknown := given.keys() - fp32.keys():
        name = min(unknown)
        raise InputError(f"data.masks names '{name}', which is not an output of the model. {suggest(name, fp32)}")
    tables, identity = {}, [images]
    for number, output in enumerate(outputs):
        if output.name in given:
            values, content = _spool_masks(given[output.name], listing, samples, experiment.data, number, output)
            tables[output.name] = class_table(values, experiment.data, output.classes)
            identity.append(digest(number, content, tables[output.name].tobytes()))
    return MeanIoU(samples, outputs, tables), digest(identity)


def _spool_masks(
    given: Any, listing: Listing, samples: Samples, data: Data, number: int, output: MaskOutput
) -> tuple[dict[str, frozenset[int]], list[str]]:
    if isinstance(given, Path) and len(listing.files) != len(samples):
        raise InputError("A folder of masks needs one image in each file of data.images, to match them by name.")
    masks = find_masks(given, listing.files) if isinstance(given, Path) else given
    letterbox = samples.are_pixels and samples.inputs[0].settings.resize == "letterbox"

    def store(numbered: tuple[int, Any]) -> tuple[str, frozenset[int], str]:
        index, mask = numbered
        name = str(mask) if isinstance(mask, Path) else f"Mask {index}"
        image = listing.files[index] if index < len(listing.files) else None
        values = read_mask(mask, image, name, data, (output.width, output.height), letterbox)
        np.save(samples.path(index, f"mask{number}"), values)
        return name, frozenset(np.flatnonzero(np.bincount(values.ravel())).tolist()), digest(values.tobytes())

    stored = list(in_parallel(store, enumerate(masks)))
    if len(stored) != len(samples):
        raise InputError(f"There are {len(samples)} images and {len(stored)} masks. Give one mask for each image.")
    return {name: values for name, values, _ in stored}, [content for *_, content in stored]


def check_reference(metric: Metric, tallies: np.ndarray) -> None:
    """Stops if FP32's own answers are so empty that every plan would pass."""
    cure = "Check input.color, input.divide_by, input.mean and input.std against how the model was trained"
    if isinstance(metric, OwnFunction) and not abs(own := tallies[:, 0].mean()) < 1e-6:
        raise InputError(
            f"The metric gives {own:g} for FP32 against itself. It must return a loss: 0 for equal outputs."
        )
    outputs: Sequence[MaskOutput] = metric.outputs if isinstance(metric, MeanIoU) else ()
    for output, counts in zip(outputs, tallies.sum(0), strict=False):
        predicted = counts[metrics.AGAINST_FP32]
        if score.class_set(predicted).sum() < 2:
            raise InputError(
                f"FP32 predicts class {predicted[1].argmax()} everywhere in '{output.name}', so every plan would pass. "
                f"{cure}, and that the images show what it looks for."
            )
        if isinstance(metric, MeanIoU) and output.name in metric.class_tables:
            both, truth, found = counts[metrics.FP32_AGAINST_MASKS] / max(
                counts[metrics.FP32_AGAINST_MASKS][1].sum(), 1
            )
            chance = truth @ found
            if both.sum() - chance <= MIN_KAPPA * (1 - chance):
                raise InputError(
                    f"FP32 scores near chance against the masks of '{output.name}' (mIoU "
                    f"{score.miou(counts[metrics.FP32_AGAINST_MASKS]):.3f}), so every plan would pass. {cure}, "
                    "and that the masks number the classes as the model does (data.label_map)."
                )
