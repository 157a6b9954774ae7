"""Pictures reach the model as they do in production, and their masks follow."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mpsearch import InputError
from mpsearch.data import fitting
from mpsearch.evaluate.metrics.miou import AGAINST_MASKS
from tests.scenes import SIZE, colour_model, records_of, save, scene, scenes, task_of

sizes = st.tuples(st.integers(4, 90), st.integers(4, 90))


def noise(size, bands=3):
    return np.random.default_rng(size).integers(0, 256, (size[1], size[0], bands), np.uint8)


def fp32_score(task):
    return task.metric.score(records_of(task))


@given(sizes, sizes, st.sampled_from([1, 3, 4]))
def test_opencv_interpolation_agrees_with_cv2(size, to, bands):
    cv2 = pytest.importorskip("cv2")
    for picture, tolerance in ((noise(size, bands), 0), (noise(size, bands).astype("f"), 0.01)):
        ours = fitting.fit(picture, to, "stretch", fitting.SCALERS["opencv"])
        assert np.abs(ours - np.atleast_3d(cv2.resize(picture, to)).astype("f")).max() <= tolerance


@given(sizes, st.tuples(st.integers(32, 64), st.integers(32, 64)))
def test_bars_lie_where_pillow_puts_them(size, to):
    for resize, centre in (("letterbox", 0.5), ("pad", 0)):
        theirs = ImageOps.pad(Image.fromarray(noise(size)), to, Image.BILINEAR, (9, 9, 9), (centre, centre))
        assert np.array_equal(fitting.fit(noise(size), to, resize, fill=9), theirs)


@given(sizes, sizes)
def test_tiles_cover_a_picture_and_stay_inside_it(size, to):
    covered = np.zeros(size[::-1], bool)
    for left, top, width, height in fitting.windows(size, to, "tile"):
        covered[top : top + height, left : left + width] = True
        assert left + width <= max(size[0], to[0]) and top + height <= max(size[1], to[1])
    assert covered.all()


@pytest.mark.parametrize("resize", ["crop", "pad", "letterbox", "tile"])
def test_masks_follow_their_pictures(resize):
    images, masks = ([one[:, :120] for one in side] for side in scenes(6, 192).values())
    task = task_of(colour_model(), {"images": images, "masks": masks}, input={"resize": resize})
    assert fp32_score(task) > 0.85
    assert len(task.samples) == (6 * 4 * 3 if resize == "tile" else 6)


def test_a_crop_is_the_middle_and_says_so():
    picture = noise((3 * SIZE, SIZE))
    task = task_of(colour_model(), {"images": [picture]}, input={"resize": "crop", "divide_by": 1})
    assert np.array_equal(task.feed["x"][0].transpose(1, 2, 0), picture[:, SIZE:-SIZE])
    assert task.samples.origins[0].frame.window == (SIZE, 0, SIZE, SIZE)


@pytest.mark.parametrize("seed", range(3))
def test_the_tiles_of_a_picture_stay_on_one_side(seed):
    data = scenes(9, 144)
    data["images"][1][:SIZE, :SIZE], data["masks"][1][:SIZE, :SIZE] = (side[0][:SIZE, :SIZE] for side in data.values())
    task = task_of(colour_model(), data, input={"resize": "tile"}, search={"seed": seed})
    split = task.split()
    searched, held = ({task.samples.origins[i].picture for i in side} for side in (split.search, split.held_out))
    assert len(held) == 3 and len(searched) == 6 and held.isdisjoint(searched)


PREPARE = """
import numpy as np

def load(path):
    return np.frombuffer(path.read_bytes(), np.uint8).reshape(48, 48, 3).transpose(2, 0, 1) / 255
"""


def test_a_function_reads_files_of_any_type_and_an_edit_to_it_counts():
    for seed in range(6):
        save(f"masks/{seed}.png", scene(seed)[1])
        Path("raw").mkdir(exist_ok=True)
        Path(f"raw/{seed}.bin").write_bytes(scene(seed)[0].tobytes())
    Path("raw/README.txt").touch()

    def read(code):
        Path("prep.py").write_text(code)
        return task_of(colour_model(), {"images": "raw", "masks": "masks"}, input={"preprocess": "prep.py:load"})

    task = read(PREPARE)
    assert fp32_score(task) > 0.99
    assert read(PREPARE).data_digest == task.data_digest != read(PREPARE + "# edited").data_digest
    with pytest.raises(InputError, match=r"on .*0\.bin: .*prep\.py:5: ValueError: cannot reshape"):
        read(PREPARE.replace("48, 48", "47, 48"))
    with pytest.raises(InputError, match=r"prep\.py:4: SyntaxError"):
        read(PREPARE.replace("(path):", "(path)"))
    with pytest.raises(InputError, match="returned NoneType"):
        read(PREPARE.replace("return ", ""))
    with pytest.raises(InputError, match="mean would be ignored"):
        task_of(colour_model(), {"images": "raw"}, input={"preprocess": "prep.py:load", "mean": 0.5})


class Tensor:
    """As much of PyTorch's as matters."""

    def __init__(self, values):
        self.values = np.asarray(values)

    def detach(self):
        return self

    def cpu(self):
        return self.values


class Dataset:
    """It has no __iter__ and raises no IndexError, and each reading of it differs."""

    def __init__(self, convert):
        self.convert, self.readings = convert, 0

    def __len__(self):
        return 7

    def __getitem__(self, _):
        self.readings += 1
        image, mask = scene(self.readings)
        return self.convert(image), Tensor(mask[None].astype(int))


def loader(convert):
    for seeds in ((0, 1, 2), (3, 4, 5), (6,)):
        images, masks = zip(*map(scene, seeds), strict=True)
        yield [Tensor([convert(image).values for image in images]), Tensor(masks)]


def floats(image):
    return Tensor(image.transpose(2, 0, 1).astype("f") / 255)


def raw_bytes(image):
    return Tensor(image.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("source", "convert"),
    [(Dataset, floats), (Dataset, raw_bytes), (Dataset, Image.fromarray), (loader, floats), (loader, raw_bytes)],
)
def test_a_dataset_or_a_loader_of_pairs_is_taken_as_it_is(source, convert):
    task = task_of(colour_model(), {"images": source(convert)})
    assert len(task.samples) == 7 and task.metric.class_tables and fp32_score(task) > 0.99


def test_zero_labels_are_ignored_and_the_others_reduced():
    picture, mask = scene(0)
    stored = mask + 1
    stored[0], stored[1] = 0, 255
    task = task_of(colour_model(), {"images": [picture], "masks": [stored], "reduce_zero_label": True})
    truth = task.metric.expected(0, 0, AGAINST_MASKS)
    assert (truth[:2] == 4).all() and np.array_equal(truth[2:], mask[2:])


def test_jpeg_masks_take_a_threshold():
    picture, mask = (np.roll(side, 3, 1) for side in scene(0))
    save("i/a.png", picture)
    save("m/a.jpg", np.dstack([255 * (mask == 1)] * 3).astype(np.uint8), quality=60)
    model = colour_model("y = Conv(s, pick)", pick=np.float32([[1, 0, 0, 0], [0, 1, 0, 0]])[..., None, None])
    with pytest.raises(InputError, match="mask_threshold"):
        task_of(model, {"images": "i", "masks": "m"})
    task = task_of(model, {"images": "i", "masks": "m", "mask_threshold": 128})
    assert np.array_equal(task.metric.expected(0, 0, AGAINST_MASKS), mask == 1)
    with pytest.raises(InputError, match="for two classes"):
        task_of(colour_model(), {"images": "i", "masks": "m", "mask_threshold": 128})


def test_class_names_come_from_a_file_and_have_to_fit():
    Path("names.txt").write_bytes("sky\r\nroad \r\n\r\nZaun\r\nmüll\r\n".encode("utf-8-sig"))
    assert task_of(colour_model(), scenes(1) | {"class_names": "names.txt"}).metric.class_names[1::2] == (
        "road",
        "müll",
    )
    with pytest.raises(InputError, match="has 2 names, and 'y' has 4 classes"):
        task_of(colour_model(), scenes(1) | {"class_names": ["a", "b"]})
