"""The user's own metric, as a class with `measure` and `score`."""

import logging
import os
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from mpsearch.config.experiment import INSIST
from mpsearch.config.user_code import UserCode
from mpsearch.data.discover import find_masks
from mpsearch.data.items import snapshots, unpack
from mpsearch.errors import InputError
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics.interface import CURE, Metric, Outputs, Records, Resamples, Sample, Scores
from mpsearch.evaluate.metrics.spoiling import SPOILING
from mpsearch.files import checksum
from mpsearch.graph.inputs import batch_size, one_image
from mpsearch.graph.prepare import fp32_runner

logger = logging.getLogger(__name__)
SPOILED_IMAGES = 8


@dataclass(frozen=True)
class OwnClass(Metric):
    """Its records are kept pickled, so that none holds on to the outputs that it was cut from."""

    code: UserCode
    labels: tuple[str | None, ...]  # for each picture
    folder: str  # which the images' names are relative to
    name: str = ""
    score_name: str = ""
    higher_is_better: bool = True
    resamples = 40  # each is a call of the user's `score`

    def sample(self, index: int) -> Sample:
        picture, file, frame = self.samples.origins[index]
        path, label = (Path(text) if text else None for text in (file, self.labels[picture]))
        name = self.samples.names[index].removeprefix(self.folder)
        return Sample(index, name, path, label, frame.window if frame else None)

    def remember(self, outputs: Outputs, sample: Sample) -> None:
        pass

    def measure(self, outputs: Outputs, sample: Sample) -> bytes:
        with self.code.running(f"in measure, on {sample.name}") as own:
            return cloudpickle.dumps(own.measure({name: outputs[name] for name in self.scored}, sample))

    def score(self, records: Records) -> float:
        with self.code.running("in score") as own:
            return float(own.score(list(map(pickle.loads, records))))

    def scores(self, records: Records, resamples: Resamples) -> Scores:
        """A few images, or a resample, may lack what the score needs, and then have none."""
        values = np.full(len(resamples.draws), np.nan)
        with self.code.running("in score") as own, np.errstate(all="ignore"):
            for number, chosen in enumerate(resamples.sets(list(map(pickle.loads, records)))):
                try:
                    values[number] = float(own.score(chosen))
                except Exception:
                    logger.debug("The metric has no score for %d images", len(chosen), exc_info=not number)
        return Scores({"all": values}, labelled=["all"])

    def check(self, dataset: Dataset, indices: Sequence[int], fp32: Records) -> None:
        if not np.isfinite(own := self.score(fp32)):
            raise InputError(f"The metric scores FP32 as {own}. Its `score` has to return a number.")
        if dataset.experiment.data.insist:
            return
        # Those with the largest records are the likeliest to have something in them.
        chosen = [indices[n] for n in np.argsort([-len(record) for record in fp32], kind="stable")[:SPOILED_IMAGES]]
        run, size = fp32_runner(dataset.network), batch_size(self.samples.inputs)
        records: dict[str, list[bytes]] = {name: [] for name in ("clean", "shuffled", "set to zero")}
        for batch in self.samples.batches(chosen):
            outputs = run(self.samples.feed(batch))
            for row, index in enumerate(batch):
                for name, made in records.items():
                    spoil = SPOILING.get(name, np.copy)
                    spoiled = {key: spoil(values) for key, values in one_image(outputs, row, size).items()}
                    with suppress(InputError), np.errstate(all="ignore"):  # it may refuse what no model gives
                        made.append(self.measure(spoiled, self.sample(index)))
        scores = dict.fromkeys(records, np.nan)
        for name, made in records.items():
            with suppress(InputError), np.errstate(all="ignore"):
                scores[name] = self.score(made) if len(made) == len(chosen) else np.nan
        clean, *wrong = scores.values()
        gains = [score - clean if self.higher_is_better else clean - score for score in wrong]
        if (known := [gain for gain in gains if not np.isnan(gain)]) and min(known) >= 0:
            raise InputError(
                f"The metric scores FP32 {clean:.4g}, and no worse with its outputs shuffled or set to zero "
                f"({wrong[0]:.4g}, {wrong[1]:.4g}), so a broken plan would pass. If a lower score is better, set "
                f"higher_is_better = False in the class. {CURE}, and check the labels. To go on, set {INSIST}."
            )


def _labels(dataset: Dataset) -> list[Path | None]:
    given, listing, samples = dataset.experiment.data.masks, dataset.listing, dataset.samples
    count = samples.origins[-1].picture + 1
    if isinstance(given, Mapping):
        raise InputError("A metric class gets one label file for each image. Set data.masks to one folder.")
    if isinstance(given, Path):
        if len(listing.files) != count:
            raise InputError("A folder of labels needs one image in each file of data.images, to match them by name.")
        if not any(labels := find_masks(given, listing.files, labels=True)):
            raise InputError(
                f"No file in {given} has an image's name, such as {listing.files[0].stem}. Check the path."
            )
        return labels
    given, labels = listing.masks if given is None else given, []
    for number, label in enumerate(() if given is None else snapshots(given, indexed=True)):
        if not isinstance(label, Path):
            values = unpack(label, indexed=True)
            np.save(label := samples.path(number, "label"), np.squeeze(getattr(values, "upright", values)))
        labels.append(label)
    if labels and len(labels) != count:
        raise InputError(f"There are {count} images and {len(labels)} labels. Give one for each image.")
    return labels or [None] * count


def make(dataset: Dataset, code: UserCode) -> tuple[Metric, list[str | None]]:
    """The metric, and the checksums of its labels."""
    with code.running("to start") as own:
        title, higher = type(own).__name__, getattr(own, "higher_is_better", True)
        missing: list[Any] = [name for name in ("measure", "score") if not callable(getattr(own, name, None))]
    if missing or higher not in (True, False):
        raise InputError(
            f"The metric {title} needs measure(outputs, sample) and score(records), and higher_is_better, if it has "
            f"one, as True or False. Check its {missing[0] if missing else 'higher_is_better'}."
        )
    labels, images = _labels(dataset), dataset.experiment.data.images
    folder = os.path.join(images if images.is_dir() else images.parent, "") if isinstance(images, Path) else ""
    paths = tuple(str(label) if label else None for label in labels)
    metric = OwnClass(dataset.samples, dataset.scored, code, paths, folder, f"{title} loss", title, bool(higher))
    return metric, [checksum(label) if label else None for label in labels]
