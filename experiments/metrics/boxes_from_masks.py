"""Writes labels for coco.py from masks in which each person has a number: `boxes_from_masks.py MASKS BOXES`."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import find_objects

masks, boxes = map(Path, sys.argv[1:])
boxes.mkdir(exist_ok=True)
for path in masks.glob("*.png"):
    people = filter(None, find_objects(np.asarray(Image.open(path))))
    lines = [f"0 {x.start} {y.start} {x.stop - x.start} {y.stop - y.start}\n" for y, x in people]
    (boxes / f"{path.stem}.txt").write_text("".join(lines))
