"""From a file to its pixels, with the depth and the bands that it was saved with."""

import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import OpenImageIO as oiio
from PIL import ExifTags, Image, UnidentifiedImageError

from mpsearch.errors import InputError
from mpsearch.graph.inputs import MAX_ELEMENTS

MAX_PIXELS = 80_000_000
INDEXED = ("P", "PA", "1")  # Pillow's modes
# NumPy reads a file's header with `ast`, which in Python 3.11 can raise a SystemError when two threads are in it.
NUMPY_HEADERS = threading.Lock()


@dataclass(frozen=True)
class Picture:
    values: np.ndarray  # height x width x bands, as stored
    orientation: int = 1  # EXIF's

    @property
    def upright(self) -> np.ndarray:
        values = self.values.swapaxes(0, 1) if self.orientation > 4 else self.values
        rows = -1 if self.orientation in (3, 4, 7, 8) else 1
        columns = -1 if self.orientation in (2, 3, 6, 7) else 1
        return values[::rows, ::columns]

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, upright."""
        return self.upright.shape[1], self.upright.shape[0]


def _corrupt(name: object, cause: object) -> InputError:
    return InputError(f"{name} is corrupt or not an image ({' '.join(str(cause).split())}). Replace or remove it.")


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} has more than {MAX_PIXELS:,} pixels or {MAX_ELEMENTS:,} values, which is the limit. Resize or tile it."
    )


def read_picture(path: Path, *, indexed: bool = False) -> Picture:
    """With `indexed`, a palette image gives its indices and not its colours."""
    try:
        # OpenImageIO gives no palette indices, not all of its wheels read GIF, and it fills in a cut JPEG.
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _too_large(path)
            if image.mode in INDEXED or image.format == "GIF":
                return from_pillow(image, str(path), indexed=indexed)
            if image.draft(None, (1, 1)):  # a JPEG, which is read to its end at an eighth of its size
                image.load()
            else:
                image.verify()
    except UnidentifiedImageError:
        pass  # as are TIFFs of floats in several bands
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except (OSError, SyntaxError, ValueError) as error:
        raise _corrupt(path, error) from None

    request = oiio.ImageSpec()
    request.attribute("oiio:UnassociatedAlpha", 1)  # or colours are multiplied by their alpha
    with _utf8_name(path) as name:
        file = oiio.ImageInput.open(name, request)
        if file is None:
            raise _corrupt(path, oiio.geterror())
        try:
            spec = file.spec()
            if spec.image_pixels() > MAX_PIXELS or spec.image_pixels() * spec.nchannels > MAX_ELEMENTS:
                raise _too_large(path)
            values, complaint = file.read_image(oiio.UNKNOWN), file.geterror()
            # Cameras leave stray bytes in JPEGs that are whole.
            if values is None or values.ndim != 3 or (complaint and file.format_name() != "jpeg"):
                raise _corrupt(path, complaint)
            picture = Picture(values, spec.get_int_attribute("Orientation", 1))
            if file.format_name() == "tiff" and file.seek_subimage(1, 0) and file.spec().width == values.shape[1]:
                raise InputError(
                    f"{path} is a stack of pages, and not one picture. Save one page with all the bands, or give a "
                    "volume as a NumPy file."
                )
            return picture
        finally:
            file.close()


@contextmanager
def _utf8_name(path: Path) -> Iterator[str]:
    """OpenImageIO takes no other names, so a file with one is read from a copy."""
    if str(path).encode(errors="replace").decode() == str(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield shutil.copyfile(path, f"{folder}/picture{path.suffix}")


def from_pillow(image: Image.Image, name: str, *, indexed: bool = False) -> Picture:
    try:
        image.load()  # first, since Pillow turns a TIFF as it loads it
        as_it_is = image.mode.startswith(("I", "F", "L", "RGB")) and image.mode != "LAB"
        values = np.array(image if as_it_is or (indexed and image.mode in INDEXED) else image.convert("RGB"))
    except (OSError, SyntaxError, ValueError) as error:
        raise _corrupt(name, error) from None
    native = values.astype(values.dtype.newbyteorder("="), copy=False)
    return Picture(np.atleast_3d(native), image.getexif().get(ExifTags.Base.Orientation, 1))


def read_arrays(path: Path) -> Any:
    try:
        if path.suffix.lower() == ".npy":
            with NUMPY_HEADERS:
                return np.load(path, mmap_mode="r")
        with NUMPY_HEADERS, np.load(path) as archive:
            if sum(entry.file_size for entry in archive.zip.infolist()) > 4 * MAX_ELEMENTS:
                raise InputError(f"{path} unpacks to more than {MAX_ELEMENTS >> 28} GiB, the limit. Split it.")
            return dict(archive)
    except (
        *(OSError, ValueError, EOFError, TypeError, SyntaxError, TokenError, OverflowError, MemoryError),
        *(zipfile.BadZipFile, zlib.error, RuntimeError),  # the last for a flag that claims a password or another method
    ) as error:
        raise InputError(f"{path} is corrupt or not a file of NumPy arrays ({error}). Replace or remove it.") from None
