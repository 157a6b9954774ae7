"""Data as people have it gives the clean result, or a message that names the file."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mpsearch import InputError
from mpsearch.evaluate.metrics.miou import AGAINST_MASKS
from mpsearch.evaluate.metrics.mismatch import check_meaning
from tests.scenes import save, task_of
from tests.support import execute, parse

RANDOM = np.random.default_rng(0)
PICTURE = RANDOM.integers(0, 256, (24, 32, 3), np.uint8)
MASK = RANDOM.integers(0, 2, (24, 32), np.uint8)
COLOURS = [[10, 20, 30], [200, 0, 0]]


def read(data, model=None, classes=2, **more):
    model = model or parse("(float[1,3,24,32] x) => (float y)", "y = Conv(x, w)", w=(classes, 3, 1, 1))
    return task_of(model, data, **more)


def assert_clean(task, picture=PICTURE):
    assert len(task.samples) == 1
    np.testing.assert_allclose(task.feed["x"][0].transpose(1, 2, 0), picture / 255, atol=1e-6)
    assert np.array_equal(task.metric.expected(0, 0, AGAINST_MASKS), MASK)


@pytest.mark.parametrize(
    ("image", "mask", "others"),
    [
        (
            "i/a.png",
            "m/a.png",
            ["i/.DS_Store", "i/Thumbs.db", "i/._a.png", "m/notes.txt", f"i/table-{0:024}.npz", "i/__MACOSX/a.png"],
        ),
        ("i/A.PNG", "m/a.png", []),
        ("i/街 景 1.bmp", "m/街 景 1.png", []),
        ("i/a.png", "m/a_mask.png", []),
        (
            "i/val/ulm/u_01_leftImg8bit.png",
            "m/val/ulm/u_01_gtFine_labelTrainIds.png",
            ["m/val/ulm/u_01_gtFine_color.png", "m/val/ulm/u_01_gtFine_labelIds.png"],
        ),
        ("i/x/1.png", "m/x/1.png", ["m/y/1.png"]),
        ("i/a.png", "i/a_mask.png", []),
        ("i/a.png", "i/labels/a.png", []),
    ],
)
def test_folder_layouts(image, mask, others):
    save(image, PICTURE)
    save(mask, MASK)
    for other in map(Path, others):
        other.parent.mkdir(parents=True, exist_ok=True)
        other.write_bytes(b"\0")
    assert_clean(read({"images": "i", "masks": "i/labels" if "labels" in mask else mask[0]}))


@pytest.mark.parametrize(
    "line", ["i/a b.png m/a b.png\n", "\ufeffi\\a b.png\tm\\a b.png \r\n\r\n", '"i/a b.png","m/a b.png"']
)
def test_list_files(line):
    save("i/a b.png", PICTURE)
    save("m/a b.png", MASK)
    Path("val.txt").write_bytes(line.encode())
    assert_clean(read({"images": "val.txt"}))


@pytest.mark.parametrize("kind", ["RGBA", "CMYK", "grey", "16-bit", "rotated", "rotated with its mask"])
def test_image_formats(kind):
    image, mask, expected, options = Image.fromarray(PICTURE), MASK, PICTURE, {}
    if kind in ("grey", "16-bit"):
        expected = PICTURE[..., :1].repeat(3, 2)
        image = Image.fromarray(PICTURE[..., 0] if kind == "grey" else PICTURE[..., 0].astype(np.uint16) * 257)
    elif kind.startswith("rotated"):
        image, options["exif"] = image.transpose(Image.Transpose.ROTATE_90), Image.Exif()
        options["exif"][0x0112] = 6
        mask = np.rot90(MASK) if "mask" in kind else MASK
    else:
        image = image.convert(kind)
    save("i/a.tif" if kind == "CMYK" else "i/a.png", image, **options)
    save("m/a.png", mask)
    assert_clean(read({"images": "i", "masks": "m"}), expected)


def palette_png():
    image = Image.fromarray(MASK)
    image.putpalette(np.ravel(COLOURS).tolist())
    return image


@pytest.mark.parametrize(
    ("mask", "settings"),
    [
        (palette_png(), {}),
        (MASK * 255, {}),
        (MASK.astype(bool), {}),
        (MASK.astype(np.uint16), {}),
        (np.dstack([MASK * 255] * 3), {}),
        (MASK.repeat(3, 0).repeat(3, 1), {}),
        (MASK * RANDOM.integers(1, 9, MASK.shape, np.uint8), {"label_map": {0: 0, "other": 1}}),
        (np.array(COLOURS, np.uint8)[MASK], {"palette": COLOURS}),
    ],
)
def test_mask_formats(mask, settings):
    save("i/a.png", PICTURE)
    save("m/a.png", mask)
    assert_clean(read({"images": "i", "masks": "m", **settings}))


def test_255_is_ignored_beside_real_classes():
    save("i/a.png", PICTURE)
    save("m/a.png", np.where(PICTURE[..., 0] > 200, 255, MASK).astype(np.uint8))
    assert np.array_equal(
        read({"images": "i", "masks": "m"}).metric.expected(0, 0, AGAINST_MASKS) == 2, PICTURE[..., 0] > 200
    )


@pytest.mark.parametrize(
    ("mask", "classes", "message"),
    [
        (MASK * 7, 2, r"a\.png holds the label 7"),
        (MASK * 255, 5, r"a\.png holds only 0 and 255"),
        (np.array(COLOURS, np.uint8)[MASK], 2, r"a\.png is a colour mask"),
        (None, 2, r"a\.png has no mask"),
    ],
)
def test_bad_masks_are_named(mask, classes, message):
    save("i/a.png", PICTURE)
    save("m/b.png" if mask is None else "m/a.png", MASK if mask is None else mask)
    with pytest.raises(InputError, match=message):
        read({"images": "i", "masks": "m"}, classes=classes)


def test_corrupt_and_huge_images_are_named():
    save("i/a.png", PICTURE)
    content = Path("i/a.png").read_bytes()
    Path("i/b.png").write_bytes(content[:200])
    with pytest.raises(InputError, match=r"b\.png is corrupt"):
        read({"images": "i"})
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + content[24:29]
    Path("i/b.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match=r"b\.png has more than 80,000,000 pixels"):
        read({"images": "i"})


def test_letterbox_pads_the_image_and_ignores_the_bars():
    save("i/a.png", PICTURE[:, 4:-4])
    save("m/a.png", MASK[:, 4:-4])
    task = read({"images": "i", "masks": "m"}, input={"resize": "letterbox", "color": "bgr", "divide_by": 1})
    assert np.array_equal(task.feed["x"][0, ::-1, :, 4:-4], PICTURE[:, 4:-4].transpose(2, 0, 1))
    assert (task.feed["x"][..., :4] == 114).all()
    assert np.array_equal(
        task.metric.expected(0, 0, AGAINST_MASKS), np.pad(MASK[:, 4:-4], [(0, 0), (4, 4)], constant_values=2)
    )


def test_a_grey_uint8_channels_last_model_gets_raw_pixels():
    body = "f = Cast<to=1>(x) t = Transpose<perm=[0,3,1,2]>(f) y = Conv(t, w)"
    save("i/a.png", PICTURE[..., 0])
    task = read({"images": "i"}, parse("(uint8[1,24,32,1] x) => (float y)", body, w=(2, 1, 1, 1)))
    assert task.feed["x"].dtype == np.uint8
    assert np.array_equal(task.feed["x"][0], PICTURE[..., :1])


def test_several_inputs_come_from_npz_files():
    model = parse("(float[N,3,H,W] a, float[N,3,H,W] b) => (float y)", "s = Add(a, b) y = Conv(s, w)", w=(2, 3, 1, 1))
    Path("i").mkdir()
    np.savez("i/0.npz", a=np.ones((3, 8, 8)), b=np.zeros((1, 3, 8, 8)))
    assert {name: array.sum() for name, array in read({"images": "i"}, model).feed.items()} == {"a": 192, "b": 0}
    np.savez("i/1.npz", a=np.ones((3, 8, 8)))
    with pytest.raises(InputError, match=r"1\.npz has no array 'b'"):
        read({"images": "i"}, model)


@pytest.mark.parametrize(("scores", "message"), [(np.ones((2, 24, 32)), "class 0 everywhere"), (None, "near chance")])
def test_a_reference_that_any_plan_would_match_is_refused(scores, message):
    save("i/a.png", PICTURE)
    save("m/a.png", MASK)
    task = read({"images": "i", "masks": "m"}, input={"mean": 0.5})
    outputs = {"y": execute(task.prepared.serialize(), task.feed)[0] if scores is None else scores}
    task.metric.remember(outputs, task.metric.sample(0))
    with pytest.raises(InputError, match=message):
        check_meaning(task.metric, task.metric.measure(outputs, task.metric.sample(0)).counts)
