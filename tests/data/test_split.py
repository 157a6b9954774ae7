"""Held-out images are unlike all that the search and the calibration see, and have something to score."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mpsearch import InputError
from mpsearch.data.split import Pool, Split, blocks, split_images
from tests.scenes import SIZE, colour_model, save, scene, scenes, task_of


def jpeg(picture):
    Image.fromarray(picture).save(content := io.BytesIO(), "jpeg", quality=60)
    return np.asarray(Image.open(content))


def one_pixel(picture):
    changed = picture.copy()
    changed[3, 5] = 255
    return changed


def noisy(picture):
    return (picture + np.random.default_rng(0).normal(6, 4, picture.shape)).clip(0, 255).astype(np.uint8)


def rescaled(picture):
    return np.asarray(Image.fromarray(picture).resize((2 * SIZE, 2 * SIZE)))


NEAR_COPIES = [np.copy, jpeg, one_pixel, noisy, rescaled]


def split_of(**data):
    return task_of(colour_model(), data).split()


@given(st.integers(6, 400), st.integers(0, 1000))
def test_held_out_images_are_whole_blocks_apart_from_the_search(count, seed):
    split = split_images(Pool(np.random.default_rng(seed).normal(size=(count, 2, 48)), (), {}), seed)
    assert split.search and len(split.held_out) >= max(2, count // 4)
    assert set(blocks(count)[split.search]).isdisjoint(blocks(count)[split.held_out])


@pytest.mark.parametrize("copy", NEAR_COPIES)
def test_near_copies_stay_on_one_side_and_count_once(copy):
    images = scenes(18)["images"]
    split = split_of(images=images + [copy(image) for image in images])
    held_out = [index % 18 for index in split.held_out]
    assert len(held_out) == len(set(held_out)) == 6
    assert {index % 18 for index in split.search}.isdisjoint(held_out)


@pytest.mark.parametrize("copy", NEAR_COPIES)
def test_too_few_different_images_are_refused(copy):
    images = scenes(4)["images"]
    with pytest.raises(InputError, match="has 4 different images"):
        split_of(images=images + [copy(image) for image in images])


def test_near_copies_in_the_calibration_set_are_not_held_out():
    images = scenes(18)["images"]
    assert min(split_of(images=images, calibration=[jpeg(image) for image in images[:12]]).held_out) >= 12
    with pytest.raises(InputError, match=r"data\.calibration holds copies or near copies of all but 1"):
        split_of(images=images, calibration=[jpeg(image) for image in images[1:]])


@pytest.mark.parametrize(("chosen", "apart"), [(range(5), True), (range(18), False)])
def test_a_subset_of_the_images_is_what_is_calibrated_on(chosen, apart):
    for number, image in enumerate(scenes(18)["images"]):
        save(f"images/{number}.png", image)
        if number in chosen:
            save(f"calibration/{number}.png", image)
    task = task_of(colour_model(), {"images": "images", "calibration": "calibration"})
    split = task.split()
    samples, indices = task.calibration_set(split)
    used = {samples.digests[index] for index in indices}
    assert used == {task.samples.digests[index] for index in (chosen if apart else split.search)}
    assert len(split.held_out) == 6
    assert used.isdisjoint(task.samples.digests[index] for index in split.held_out)


def test_masks_that_are_all_ignored_are_not_held_out():
    images, masks = scenes(18).values()
    blank = np.full((SIZE, SIZE), 255, np.uint8)
    assert min(split_of(images=images, masks=[blank] * 9 + masks[9:]).held_out) >= 9
    with pytest.raises(InputError, match="2 different images with a mask that is not all 'ignore'"):
        split_of(images=images, masks=[blank] * 16 + masks[16:])


def test_a_stored_split_loses_its_near_copies():
    images = scenes(8)["images"]
    task = task_of(colour_model(), {"images": [*images, jpeg(images[0])]})
    assert task.unseen(Split([0, 1, 2], [6, 7, 8])) == Split([0, 1, 2], [6, 7])
    with pytest.raises(InputError, match="Only 1 of the images"):
        task.unseen(Split([0, 1, 2], [7, 8]))


def test_small_defects_under_a_fixed_camera_are_different_images():
    images, masks = [], []
    for top, left in np.ndindex(3, 3):
        image, mask = scene(0)[0], np.zeros((SIZE, SIZE), np.uint8)
        place = np.s_[14 * top : 14 * top + 6, 14 * left : 14 * left + 6]
        image[place] += 10
        mask[place] = 1
        images.append(image)
        masks.append(mask)
    assert len(split_of(images=images, masks=masks).held_out) == 3
