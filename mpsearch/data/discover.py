"""Finds the images, and the mask that belongs to each."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mpsearch.errors import InputError
from mpsearch.files import OWN

MAX_FILES = 1_000_000
MAX_LIST_BYTES = 2**28
ARRAYS = (".npz", ".npy")
PICTURES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".gif")
# Hidden files, and our own tables: a folder of calibration images is often called calib/, as our cache is.
STRAY = re.compile(r"\.|__MACOSX$|table-[0-9a-f]{24}\.npz$")
IMAGE_SUFFIX = re.compile(r"[_-](leftimg8bit|image|img|sat)$")
# In order of preference: Cityscapes ships several masks for each image.
MASK_SUFFIXES = [
    re.compile(pattern + "$")
    for pattern in (
        r"_gt(fine|coarse)_labeltrainids",
        r"_gt(fine|coarse)_labelids",
        r"[_-](mask|label|labels|seg|segmentation|gt|l)",
        r"_gt(fine|coarse)_(color|instanceids)",
    )
]


def _natural(path: Path) -> list[tuple[int, int | str]]:
    """frame2 before frame10, so that neighbours in time stay neighbours."""
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in re.split(r"(\d+)", path.as_posix())]


def _walk(folder: Path, setting: str, suffixes: Collection[str] | None) -> list[Path]:
    """With no suffixes, files of any type."""
    if not folder.is_dir():
        raise InputError(f"{setting}: {folder} does not exist. Paths are relative to the experiment file.")
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited or OWN in folders:  # a loop of links, or a run's own folder
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not STRAY.match(name))
        paths = (Path(parent, name) for name in files if not STRAY.match(name))
        found += [path for path in paths if suffixes is None or path.suffix.lower() in suffixes]
        if len(found) > MAX_FILES:
            raise InputError(f"{setting}: {folder} holds more than {MAX_FILES:,} files, the limit. Name a part of it.")
    if not found:
        raise InputError(f"{setting}: {folder} holds no {', '.join(suffixes or ['visible'])} files.")
    return sorted(found, key=_natural)


def _mask_key(path: Path) -> tuple[str, int]:
    """The name without its suffix, and how far down the preferences that suffix is."""
    stem = path.stem.lower()
    return next(
        ((suffix.sub("", stem), rank) for rank, suffix in enumerate(MASK_SUFFIXES, 1) if suffix.search(stem)), (stem, 0)
    )


def find_images(
    source: Path, setting: str, masks: Sequence[Path] = (), *, any_type: bool = False
) -> tuple[list[Path], list[Path]]:
    """The images, leaving out masks that are kept among them, and the masks that a list file names. With
    `any_type`, a folder without pictures or arrays gives its files of the commonest type."""
    if source.is_file():
        return _read_list(source, setting)
    images = _walk(source, setting, None if any_type else (*PICTURES, *ARRAYS))
    if any_type:
        ((commonest, _),) = Counter(path.suffix.lower() for path in images).most_common(1)
        usual = [path for path in images if path.suffix.lower() in (*PICTURES, *ARRAYS)]
        images = usual or [path for path in images if path.suffix.lower() == commonest]
    images = [
        path for path in images if not any(source in folder.parents and folder in path.parents for folder in masks)
    ]
    names = {(path.parent, IMAGE_SUFFIX.sub("", path.stem.lower())) for path in images}
    return [path for path in images if not (_mask_key(path)[1] and (path.parent, _mask_key(path)[0]) in names)], []


def find_masks(folder: Path, images: Sequence[Path], *, labels: bool = False) -> list[Any]:
    """With `labels`, they may be of any type, and an image may have None."""
    by_name: defaultdict[str, list[tuple[int, Path]]] = defaultdict(list)
    pictures = set(images)
    for path in _walk(folder, "data.masks", None if labels else (*PICTURES, ".npy")):
        if path not in pictures:
            for name, rank in {(path.stem.lower(), 0), _mask_key(path)}:
                by_name[name].append((rank, path))
    found: dict[Path, Path] = {}
    for image in images:
        stem = image.stem.lower()
        options = by_name.get(stem) or by_name.get(IMAGE_SUFFIX.sub("", stem)) or by_name.get(image.name.lower())
        if not options and labels:
            continue
        if not options:
            raise InputError(f"{image} has no mask in {folder}. Add {image.stem}.png there, or remove the image.")
        (fit, mask), *others = sorted(((-_shared_folders(path, image, folder), rank), path) for rank, path in options)
        if others and others[0][0] == fit:
            raise InputError(f"{image} has two masks, {mask} and {others[0][1]}. Remove one, or use a list file.")
        if mask in found:
            raise InputError(f"{found[mask]} and {image} both match the mask {mask}. Remove one, or use a list file.")
        found[mask] = image
    by_image = {image: mask for mask, image in found.items()}
    return list(map(by_image.get, images))


def _shared_folders(mask: Path, image: Path, root: Path) -> int:
    pairs = zip(reversed(mask.parent.relative_to(root).parts), reversed(image.parent.parts), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _read_list(path: Path, setting: str) -> tuple[list[Path], list[Path]]:
    """PaddleSeg's format: an image on each line, perhaps followed by its mask, relative to the list."""
    if path.stat().st_size > MAX_LIST_BYTES:
        raise InputError(f"{setting}: {path} is past the limit of {MAX_LIST_BYTES >> 20} MiB for a list file.")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{setting}: {path} is not a folder or a UTF-8 list file. Save a list as UTF-8.") from None
    rows = {}
    for number, line in enumerate(lines, 1):
        text = line.strip().replace("\\", "/")
        if not text or text.startswith("#"):
            continue
        # Names may hold spaces, so the place to split is the one that leaves two files.
        splits = [(text,)] + [(text[: gap.start()], text[gap.end() :]) for gap in re.finditer(r"[\s,;]+", text[:4096])]
        candidates = ([path.parent / part.strip('"') for part in split] for split in splits)
        row = next((files for files in candidates if all(map(os.path.isfile, files))), None)
        if row is None:
            raise InputError(f"{path}:{number}: '{text[:200]}' names a file that is not in {path.parent}.")
        rows[number] = row
    if not rows:
        raise InputError(f"{setting}: {path} lists no images.")
    bare = [number for number, row in rows.items() if len(row) == 1]
    if 0 < len(bare) < len(rows):
        raise InputError(f"{path}:{bare[0]}: {rows[bare[0]][0].name} has no mask, as other lines do. Add it.")
    ordered = sorted(rows.values(), key=lambda row: _natural(row[0]))
    return [row[0] for row in ordered], [mask for row in ordered for mask in row[1:]]
