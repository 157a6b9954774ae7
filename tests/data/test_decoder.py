"""Pictures reach the model with the depth, the bands and the orientation that they were saved with."""

import io
import os
from pathlib import Path

import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import ExifTags, Image, ImageOps

from mpsearch import InputError
from mpsearch.data.images import decode
from mpsearch.evaluate.metrics.miou import AGAINST_MASKS
from mpsearch.graph.inputs import resolve_inputs
from tests.scenes import save, task_of
from tests.support import parse

RANDOM = np.random.default_rng(0)
DEEP = RANDOM.integers(0, 65536, (24, 32, 5), np.uint16)
BYTES = (DEEP[..., :3] >> 8).astype(np.uint8)
FRACTIONS = (DEEP / 65535).astype(np.float32)
MASK = RANDOM.integers(0, 2, (24, 32), np.uint8)


def write(path, values):
    Path(path).parent.mkdir(exist_ok=True)
    assert oiio.ImageBuf(np.ascontiguousarray(values)).write(path)


def read(channels=3, masks=None, **settings):
    model = parse(f"(float[1,{channels},24,32] x) => (float y)", "y = Conv(x, w)", w=(2, channels, 1, 1))
    return task_of(model, {"images": "i", "masks": masks}, input=settings)


def seen(channels=3, **settings):
    return read(channels, **settings).feed["x"][0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "values", "divide_by"),
    [
        ("a.png", DEEP[..., :3], 65535),
        ("a.png", DEEP[..., :3], 255),
        ("a.png", DEEP[..., :1], 255),
        ("a.tif", DEEP[..., :3], 65535),
        ("a.tif", DEEP, 65535),
        ("a.tif", FRACTIONS[..., :3], 1),
        ("a.tif", FRACTIONS[..., :3], 255),
        ("a.tif", FRACTIONS[..., :1], 255),
        ("a.tif", FRACTIONS[..., :1] * 255, 255),
        ("a.tif", DEEP[..., :1].astype(np.int32), 65535),
    ],
)
def test_deep_pictures_keep_every_level(name, values, divide_by):
    write(f"i/{name}", values)
    bands = values.shape[2]
    np.testing.assert_allclose(seen(bands, divide_by=divide_by), FRACTIONS[..., :bands], atol=1e-6)


def test_measurements_are_taken_as_they_are_whatever_their_range():
    write("i/a.tif", FRACTIONS[..., :1])
    write("i/b.tif", FRACTIONS[..., :1] * -30)
    np.testing.assert_allclose(read(1, divide_by=1).samples.feed([1])["x"][0, 0], FRACTIONS[..., 0] * -30)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([DEEP[..., :1].astype(np.int32)], "far past 255. Set input.divide_by"),
        ([FRACTIONS[..., :3], FRACTIONS[..., :3] * 255], "holds floats from 0 to 1 and .* holds larger numbers"),
        ([FRACTIONS[..., :3] * np.float32("nan")], "not finite"),
        ([DEEP], "has 5 bands, but 'x' takes 3"),
    ],
)
def test_values_that_no_setting_explains_are_refused(files, message):
    for number, values in enumerate(files):
        write(f"i/{number}.tif", values)
    with pytest.raises(InputError, match=message):
        read()


def test_a_stack_of_pages_is_not_read_as_its_first():
    first, *others = Image.fromarray(BYTES).split()
    save("i/a.tif", first, save_all=True, append_images=others)
    with pytest.raises(InputError, match=r"a\.tif is a stack of pages"):
        read()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.bmp", "a.gif", "a.ppm"])
def test_eight_bit_pictures_read_as_in_pillow_and_cut_ones_are_named(name):
    save(path := Path("i", name), BYTES)
    assert np.array_equal(seen(divide_by=1), Image.open(path).convert("RGB"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        read()


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"x" * 200}, {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f"}])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_jpegs_with_stray_bytes_or_odd_metadata_are_whole(options):
    save(path := Path("i/a.jpg"), BYTES, **options)
    expected = np.asarray(Image.open(path))
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1))
    assert np.array_equal(seen(divide_by=1), expected)


def test_a_name_that_is_not_utf8_is_read():
    save(os.fsdecode(b"i/caf\xe9.png"), BYTES)
    assert np.array_equal(seen(divide_by=1), BYTES)


def oriented(values, orientation):
    """The EXIF data, and the image that it turns into these values."""
    exif, image = Image.Exif(), Image.fromarray(values)
    exif[ExifTags.Base.Orientation] = orientation
    image.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    return exif, Image.fromarray(np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("drawn_on", ["the upright picture", "a tagged copy", "a tagged palette"])
def test_masks_line_up_with_turned_pictures(suffix, orientation, drawn_on):
    exif, image = oriented(BYTES, orientation)
    save(f"i/a.{suffix}", image, exif=exif)
    if drawn_on == "the upright picture":
        save(f"m/a.{suffix}", MASK)
    else:
        exif, mask = oriented(MASK, orientation)
        if "palette" in drawn_on:
            mask.putpalette([9, 9, 9, 200, 0, 0])
        save(f"m/a.{suffix}", mask, exif=exif)
    task = read(masks="m", divide_by=1)
    assert np.array_equal(task.feed["x"][0].transpose(1, 2, 0), BYTES)
    assert np.array_equal(task.metric.expected(0, 0, AGAINST_MASKS), MASK)


@pytest.mark.parametrize("orientation", range(5, 9))
def test_a_mask_drawn_on_a_sideways_tiff_turns_with_it(orientation):
    exif, image = oriented(BYTES, orientation)
    save("i/a.tif", image, exif=exif)
    save("m/a.png", oriented(MASK, orientation)[1])
    assert np.array_equal(read(masks="m").metric.expected(0, 0, AGAINST_MASKS), MASK)


def test_pad_keeps_the_picture_at_the_top_left():
    save("i/a.png", BYTES[:, :20])
    save("m/a.png", MASK[:, :20])
    task = read(masks="m", resize="pad", divide_by=1)
    assert np.array_equal(task.feed["x"][0, :, :, :20], BYTES[:, :20].transpose(2, 0, 1))
    assert np.array_equal(
        task.metric.expected(0, 0, AGAINST_MASKS), np.pad(MASK[:, :20], [(0, 0), (0, 12)], constant_values=2)
    )


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed, np.save])
def test_damaged_arrays_give_an_error_that_names_the_file(writer):
    path = Path("i/a.npy" if writer is np.save else "i/a.npz")
    path.parent.mkdir()
    writer(whole := io.BytesIO(), np.zeros((3, 24, 32), np.float32))
    content = whole.getvalue()
    places = [*range(0, 130, 3), *range(len(content) - 80, len(content), 3)]
    flipped = [content[:at] + bytes([content[at] ^ 0x61]) + content[at + 1 :] for at in places]
    inputs, messages = resolve_inputs(parse("(float[1,3,24,32] x) => (float y)", "y = Relu(x)"), ()), []
    for damaged in (b"", content[: len(content) // 2], *flipped):
        path.write_bytes(damaged)
        try:
            decode(path, inputs, str(path))
        except InputError as error:
            messages.append(str(error))
    assert len(messages) > 10
    assert all(path.name in message for message in messages)


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"x": array}], ids=["arrays", "dicts"])
def test_generators_may_refill_one_buffer(wrap):
    def refilled(rows, wrap=lambda array: array):
        buffer = np.empty_like(rows[0])
        for row in rows:
            buffer[...] = row
            yield wrap(buffer)

    images, masks = RANDOM.normal(size=(20, 3, 24, 32)).astype("f"), RANDOM.integers(0, 2, (20, 24, 32))
    model = parse("(float[1,3,24,32] x) => (float y)", "y = Conv(x, w)", w=(2, 3, 1, 1))
    data = {"images": refilled(images, wrap), "masks": refilled(masks), "calibration": refilled(-images, wrap)}
    task = task_of(model, data)
    for index in range(20):
        assert np.array_equal(task.samples.feed([index])["x"][0], images[index])
        assert np.array_equal(task.calibration.feed([index])["x"][0], -images[index])
        assert np.array_equal(task.metric.expected(index, 0, AGAINST_MASKS), masks[index])
