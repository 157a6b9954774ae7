"""Data-set mIoU, against FP32's masks and against true ones where there are any."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpsearch.config.experiment import Experiment
from mpsearch.data import iou
from mpsearch.data.decoder import NUMPY_HEADERS
from mpsearch.data.likeness import places
from mpsearch.data.masks import class_table
from mpsearch.data.meaning import mask_outputs
from mpsearch.data.outputs import UNKNOWN_CLASSES, MaskOutput, decoding
from mpsearch.errors import InputError
from mpsearch.evaluate.budget import MAX_LOSS, Budget
from mpsearch.evaluate.dataset import Dataset
from mpsearch.evaluate.metrics import similarity
from mpsearch.evaluate.metrics.interface import Change, ClassScores, Metric, Outputs, Records, Resamples, Sample, Scores
from mpsearch.evaluate.metrics.noise import Meter, margin_meter
from mpsearch.files import digest
from mpsearch.graph.network import Network

AGAINST_FP32, AGAINST_MASKS = range(2)
CLASS_SHARE = 0.3  # of its FP32 IoU: among many classes, the mean would hide the loss of a whole one
WORST_IMAGES = 4


class Record(NamedTuple):
    counts: np.ndarray  # as (outputs, the two comparisons, the three counts, classes)
    values: np.ndarray = np.zeros((0, 2))


@dataclass(frozen=True)
class MeanIoU(Metric):
    outputs: tuple[MaskOutput, ...]
    class_tables: Mapping[str, np.ndarray]  # for the outputs that have true masks
    values: similarity.Similarity  # for outputs that are numbers, beside the masks
    class_names: tuple[str, ...]
    score_name = "mIoU"

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.score_name} loss against masks" if self.class_tables else f"label-free {self.score_name} loss"

    def per_class(self, overlap: np.ndarray) -> np.ndarray:
        """What the mean is taken of, from each class's IoU."""
        return overlap

    def asked(self, experiment: Experiment) -> float | None:
        return experiment.max_miou_loss

    def class_name(self, output: MaskOutput, label: int) -> str | None:
        named = output.classes in (len(self.class_names), UNKNOWN_CLASSES) and label < len(self.class_names)
        return self.class_names[label] if named else None

    @property
    def masks(self) -> tuple[MaskOutput, ...]:
        return self.outputs

    @property
    def labelled(self) -> list[int]:
        return [number for number, output in enumerate(self.outputs) if output.name in self.class_tables]

    @property
    def comparisons(self) -> list[tuple[int, int]]:
        """Each output's number, with each thing that it is compared with."""
        return [(n, AGAINST_FP32) for n in range(len(self.outputs))] + [(n, AGAINST_MASKS) for n in self.labelled]

    def expected(self, index: int, number: int, against: int) -> np.ndarray:
        if against == AGAINST_FP32:
            return self.samples.load(index, f"reference{number}")
        return self.class_tables[self.outputs[number].name].take(self.samples.load(index, f"mask{number}"))

    def no_counts(self) -> np.ndarray:
        return np.zeros((len(self.outputs), 2, 3, max(output.classes for output in self.outputs)), np.int64)

    def remember(self, outputs: Outputs, sample: Sample) -> None:
        self.values.remember(outputs, sample)
        for number, output in enumerate(self.outputs):
            np.save(self.samples.path(sample.index, f"reference{number}"), output.labels(outputs[output.name]))

    def measure(self, outputs: Outputs, sample: Sample) -> Record:
        counts, predicted = self.no_counts(), [output.labels(outputs[output.name]) for output in self.outputs]
        for number, against in self.comparisons:
            output, expected = self.outputs[number], self.expected(sample.index, number, against)
            counts[number, against, :, : output.classes] = output.count(expected, predicted[number])
        return Record(counts, self.values.measure(outputs, sample))

    @property
    def packing(self) -> str | None:
        return None if self.values.scored else repr(self.outputs)  # whole outputs are too large to keep

    def pack(self, index: int, record: Record, is_reference: bool) -> bytes:
        names, buffer = [f"reference{n}" for n in range(len(self.outputs)) if is_reference], io.BytesIO()
        masks = {name: self.samples.load(index, name) for name in names}
        np.savez_compressed(buffer, allow_pickle=False, counts=record.counts, **masks)
        return buffer.getvalue()

    def unpack(self, index: int, packed: bytes) -> Record:
        with NUMPY_HEADERS, np.load(io.BytesIO(packed)) as arrays:
            for name in arrays.keys() - {"counts"}:
                np.save(self.samples.path(index, name), arrays[name])
            return Record(arrays["counts"])

    def score(self, records: Records) -> float:
        whole = Resamples(np.zeros(len(records), int), np.ones((1, 1), int))
        return min(float(score[0]) for score in self.scores(records, whole).outputs.values())

    def scores(self, records: Records, resamples: Resamples) -> Scores:
        sums, means, free, classes = resamples.sums([record.counts for record in records]), {}, {}, {}
        for number, against in self.comparisons:  # true masks come last, and so decide
            name, counts = self.outputs[number].name, sums[:, number, against]
            overlap, scored = iou.iou(counts), iou.class_set(counts[0])
            means[name] = iou.mean(self.per_class(overlap[:, scored]))
            if against == AGAINST_FP32:
                free[name] = means[name]
            classes[name] = overlap, scored, (counts[:, 0] >= iou.MIN_CLASS_PIXELS) & (overlap >= iou.MIN_CLASS_IOU)
        joined = ClassScores(*map(np.hstack, zip(*classes.values(), strict=True)))
        values = self.values.scores([record.values for record in records], resamples).outputs
        return Scores(means, list(self.class_tables), free, joined, values)

    def budget(self, experiment: Experiment) -> Budget:
        budget = Budget.of(self.asked(experiment), 0.01 if self.class_tables else MAX_LOSS, experiment.max_latency_ms)
        class_loss, values = experiment.max_class_iou_loss, self.values.budget(experiment).loss
        share = max(CLASS_SHARE, budget.loss or 0, class_loss or 0)
        return replace(budget, class_loss=class_loss, class_share=share, values=values if self.values.scored else None)

    def check(self, dataset: Dataset, indices: Sequence[int], fp32: Records) -> None:
        from mpsearch.evaluate.metrics.mismatch import check_fit, check_meaning  # SciPy, which the worker never needs

        counts = np.array([record.counts for record in fp32])
        if not dataset.experiment.data.insist:
            check_fit(dataset, self, indices, counts)
        check_meaning(self, counts.sum(0))
        self.values.check(dataset, indices, [record.values for record in fp32])

    def resized(self, dataset: Dataset) -> "MeanIoU":
        outputs = tuple(output.sized_as(dataset.fp32[output.name]) for output in self.outputs)
        for number in self.labelled:
            dataset.spool_masks(number, outputs[number])
        values = replace(self.values, samples=dataset.samples)
        return replace(self, samples=dataset.samples, outputs=outputs, values=values)

    def noise_meters(self, network: Network) -> dict[str, Meter]:
        """Noise is read from the class scores, before any ArgMax or Softmax hides it."""
        meters, tensors = self.values.noise_meters(network), {tensor.name: tensor for tensor in network.graph.outputs}
        for output in self.outputs:
            steps = decoding(tensors[output.name])
            meters[steps[-1].inputs[0].name if steps else output.name] = partial(margin_meter, output)
        return meters

    def in_graph(self) -> Any:
        from mpsearch.evaluate.metrics.miou_graph import CountsInGraph

        return None if self.values.scored or any(output.multilabel for output in self.outputs) else CountsInGraph(self)

    def true_places(self) -> dict[str, np.ndarray]:
        images = range(len(self.samples))
        return {
            self.outputs[n].name: np.array(
                [places(self.expected(i, n, AGAINST_MASKS), self.outputs[n].levels) for i in images]
            )
            for n in self.labelled
        }

    def class_rows(self, fp32: Records, records: Records, resamples: Resamples) -> list[dict[str, Any]]:
        sums, rows = [resamples.sums([record.counts for record in side]) for side in (fp32, records)], []
        for number, against in dict(self.comparisons).items():
            output, counts = self.outputs[number], sums[0][0, number, against]
            (before, after), scored = (iou.iou(side[:, number, against]) for side in sums), iou.class_set(counts)
            shown = counts[1:].any(0) if counts.shape[1] == UNKNOWN_CLASSES else np.ones(output.classes)
            for label in np.flatnonzero(shown).tolist():
                pixels, losses = int(counts[1, label]), before[:, label] - after[:, label]
                rows.append({"output": output.name, "class": label, "pixels": pixels, "scored": bool(scored[label])})
                rows[-1]["name"] = self.class_name(output, label)
                if pixels:
                    rows[-1] |= {"fp32_iou": before[0, label], "iou": after[0, label], "loss": losses[0]}
                    rows[-1]["loss_interval"] = np.nanquantile(losses[1:], [0.025, 0.975]).tolist()
        return rows

    def most_changed(self, records: Records, run: Callable[[int], Outputs]) -> list[Change]:
        both, truth, _ = np.array([record.counts[:, AGAINST_FP32].sum(-1) for record in records]).transpose(2, 0, 1)
        changed, changes = (truth - both) / np.maximum(truth, 1), []
        for place in np.argsort(-changed, axis=None)[:WORST_IMAGES].tolist():
            image, number = divmod(place, len(self.outputs))
            output, reference = self.outputs[number], self.expected(image, number, AGAINST_FP32)
            changes.append(Change(image, output, reference, output.labels(run(image)[output.name])))
        return changes


def make(dataset: Dataset, kind: type[MeanIoU] = MeanIoU) -> tuple[Metric, str]:
    experiment, masks = dataset.experiment, dataset.masks()
    outputs = mask_outputs(dataset.network, dataset.fp32, experiment.outputs, masks.keys())
    if not outputs:
        if (experiment.max_miou_loss, experiment.max_class_iou_loss) != (None, None):
            raise InputError("No output is a mask, so there is no IoU to lose. Set max_loss, the budget for values.")
        return similarity.make(dataset)
    names, counts = experiment.data.class_names, [output.classes for output in outputs]
    if names and len(names) not in counts and UNKNOWN_CLASSES not in counts:
        raise InputError(
            f"data.class_names has {len(names)} names, and '{outputs[0].name}' has {counts[0]} classes. Name each of "
            "the model's classes in its order, the background too, and nothing else."
        )
    tables, identity = {}, [dataset.identity]
    for number, output in enumerate(outputs):
        if output.name in masks:
            seen, content = dataset.spool_masks(number, output)
            tables[output.name] = class_table(seen, experiment.data, output.levels)
            identity.append(digest(number, content, tables[output.name].tobytes()))
    multilabel = [output.name for output in outputs if output.multilabel]
    numbers = tuple(name for name in dataset.fp32 if experiment.outputs.get(name) == "values")
    if multilabel or numbers or dataset.unscored:
        identity.append(digest(multilabel, numbers, dataset.unscored))
    values = similarity.Similarity(dataset.samples, numbers)
    return kind(dataset.samples, dataset.scored, outputs, tables, values, names), digest(identity)
