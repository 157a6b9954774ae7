"""Preprocessing or labels that do not suit the model stop the run, with the settings that do."""

import re

import numpy as np
import pytest
import yaml

from mpsearch import InputError
from mpsearch.evaluate.metrics.miou import AGAINST_FP32, AGAINST_MASKS
from tests.scenes import check_reference, colour_model, scenes, task_of

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def complaint(task):
    with pytest.raises(InputError, match="fits the masks far better") as caught:
        check_reference(task)
    return str(caught.value)


def named(key, message):
    return yaml.safe_load(re.search(rf"{key}: (\{{.*?\}})", message)[1])


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (IMAGENET, {}),
        (IMAGENET, IMAGENET | {"color": "bgr"}),
        ({"mean": 0.5, "std": 0.5}, {}),
        ({}, {"divide_by": 1}),
        ({}, {"color": "bgr"}),
    ],
)
def test_wrong_preprocessing_is_named_with_one_that_works(trained, given):
    model, data = colour_model(**trained), scenes()
    cured = task_of(model, data, input=named("input", complaint(task_of(model, data, input=given))))
    check_reference(cured)
    assert np.mean(cured.metric.expected(0, 0, AGAINST_FP32) == data["masks"][0]) > 0.99


@pytest.mark.parametrize("numbers", [[0, 2, 1, 3], [1, 2, 3, 0]])
def test_permuted_classes_are_named_with_the_map_that_undoes_it(numbers):
    data = scenes()
    data["masks"] = [np.uint8(numbers)[mask] for mask in data["masks"]]
    label_map = named("label_map", complaint(task_of(colour_model(), data)))
    assert label_map == {saved: label for label, saved in enumerate(numbers) if saved != label}
    check_reference(task_of(colour_model(), data | {"label_map": label_map}))


def test_the_user_can_insist():
    data = scenes()
    data["masks"] = [np.uint8([0, 2, 1, 3])[mask] for mask in data["masks"]]
    assert "data.insist: true" in complaint(task_of(colour_model(), data))
    check_reference(task_of(colour_model(), data | {"insist": True}))


def test_a_weak_model_that_is_fed_right_passes():
    data, random = scenes(), np.random.default_rng(0)
    data["masks"] = [np.where(random.random(m.shape) < 0.4, random.integers(0, 4, m.shape), m) for m in data["masks"]]
    task = task_of(colour_model(**IMAGENET), data, input=IMAGENET)
    check_reference(task)
    assert np.mean(task.metric.expected(0, 0, AGAINST_FP32) == data["masks"][0]) < 0.8


def test_masks_of_another_aspect_ratio_are_refused():
    data = scenes(6)
    stretched = data | {"masks": [mask.repeat(2, 1) for mask in data["masks"]]}
    with pytest.raises(InputError, match="Mask 0 is 96x48 and its image is 48x48"):
        task_of(colour_model(), stretched)
    assert np.array_equal(
        task_of(colour_model(), stretched | {"insist": True}).metric.expected(0, 0, AGAINST_MASKS), data["masks"][0]
    )
