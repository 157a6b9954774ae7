"""COCO mAP for a YOLOX detector as a metric class, through pycocotools. See coco.yaml."""

import contextlib
import io

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

SIZE, STRIDES = 416, (8, 16, 32)
MIN_CONFIDENCE, MAX_OVERLAP, MAX_CANDIDATES = 0.01, 0.65, 300
# The column, row and stride of each of the output's rows.
CELLS = np.array([(x, y, stride) for stride in STRIDES for y, x in np.ndindex(SIZE // stride, SIZE // stride)])


def detections(rows, window):
    """Each as (class, confidence, box), with the box as left, top, width and height in the picture's pixels."""
    confidences = rows[:, 4] * rows[:, 5:].max(1)
    best = np.argsort(-confidences)[:MAX_CANDIDATES]
    best = best[confidences[best] > MIN_CONFIDENCE]
    if not len(best):
        return []
    rows, cells, classes = rows[best], CELLS[best], rows[best, 5:].argmax(1)
    sizes = np.exp(rows[:, 2:4].clip(max=10)) * cells[:, 2:]
    corners, zoom = (rows[:, :2] + cells[:, :2]) * cells[:, 2:] - sizes / 2, np.divide(window[2:], SIZE)
    boxes = np.hstack([corners * zoom + window[:2], sizes * zoom])
    rivals = (mask.iou(boxes, boxes, [0] * len(boxes)) > MAX_OVERLAP) & (classes[:, None] == classes)
    kept = []
    for number in range(len(boxes)):
        if not rivals[number, kept].any():
            kept.append(number)
    return [(int(classes[n]), float(confidences[best[n]]), boxes[n].tolist()) for n in kept]


def as_coco(images, classes):
    coco, notes = COCO(), []
    for image, objects in enumerate(images):
        for kind, confidence, box in (entry for entry in objects if entry[0] in classes):
            note = {"image_id": image, "category_id": kind, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            notes.append(note | {"id": len(notes) + 1, "score": confidence})
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": kind} for kind in classes],
        "annotations": notes,
    }
    coco.createIndex()
    return coco


class CocoMAP:
    """AP at IoUs from 0.5 to 0.95, as a mean over the classes that the labels have.

    A label is a text file with a line of `class left top width height` in pixels for each object.
    """

    def measure(self, outputs, sample):
        lines = sample.label_path.read_text().splitlines() if sample.label_path else []
        true = [(int(kind), 1.0, list(map(float, box))) for kind, *box in filter(None, map(str.split, lines))]
        (rows,) = outputs.values()
        return true, detections(rows[0], sample.window)

    def score(self, records):
        true, found = zip(*records, strict=True)
        classes = {kind for objects in true for kind, *_ in objects}
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(as_coco(true, classes), as_coco(found, classes), "bbox")
            evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation.eval["precision"].mean()
