"""The record of how a network's images are prepared."""

import json

import numpy as np
import pytest
from PIL import Image

from trt_deform import InputError
from trt_deform.formats import feeds, preprocessing
from trt_deform.formats.images import IMAGENET, Preprocessing

RECORDED = Preprocessing((0.1, 0.2, 0.3), (0.5,), True)


def read(settings, tmp_path, dtype=np.float32):
    Image.new("RGB", (4, 4), (255, 51, 0)).save(path := tmp_path / "orange.png")
    reader = feeds.Reader({"x": feeds.Slot((1, 3, 4, 4), np.dtype(dtype))}, settings)
    return reader.examples([str(path)])[0]["x"][0, :, 0, 0]


def test_a_record_comes_back_from_its_json():
    assert preprocessing.parse(json.dumps(preprocessing.to_dict(RECORDED)), "m") == RECORDED
    assert preprocessing.parse(preprocessing.to_dict(None), "m") is None


@pytest.mark.parametrize("spoilt", [{"mean": 3}, {"std": [float("nan")]}, {"bgr": "no"}])
def test_a_damaged_record_is_refused(spoilt):
    with pytest.raises(InputError, match="settings in m is damaged"):
        preprocessing.parse({**preprocessing.to_dict(RECORDED), **spoilt}, "m")


def test_a_later_version_is_refused():
    with pytest.raises(InputError, match="in version 2"):
        preprocessing.parse({"version": 2}, "m")


@pytest.mark.parametrize(
    ("recorded", "given", "values"),
    [
        (RECORDED, {}, [-0.2, 0, 1.4]),
        (RECORDED, {"mean": 0}, [0, 0.4, 2]),
        (RECORDED, {"bgr": False}, [1.8, 0, -0.6]),
        (None, {"mean": 0}, [1, 0.2, 0]),
    ],
)
def test_each_setting_is_the_users_or_else_the_recorded_one(recorded, given, values, tmp_path):
    settings = preprocessing.settle("m", recorded, **given)
    np.testing.assert_allclose(read(settings, tmp_path), values, atol=1e-6)


def test_with_no_word_on_normalisation_an_image_fills_only_integers(tmp_path):
    settings = preprocessing.settle("m", None, bgr=True)
    assert read(settings, tmp_path, np.uint8).tolist() == [0, 51, 255]
    with pytest.raises(InputError, match="m does not say how") as refusal:
        read(settings, tmp_path)
    assert "--imagenet" in refusal.value.remedy and "--mean 0 --std 1" in refusal.value.remedy


def test_only_pictures_from_0_to_1_show_the_plain_reading():
    random = np.random.default_rng(0)
    noise = random.random((1, 3, 32, 32))
    smooth = 0.5 + 0.4 * np.sin(np.arange(32)[:, None] / 5 + np.arange(32) / 7) + noise / 50
    normalised = ((smooth.T - np.reshape(IMAGENET[0], (3, 1))) / 0.225).T
    for plain in (smooth, smooth.transpose(0, 2, 3, 1), np.rint(255 * noise) / 255):
        assert preprocessing.shown_by([plain, noise]) == Preprocessing()
    for other in (noise, 0 * noise, 0 * noise + 1, normalised, 255 * smooth, 2 * smooth - 1):
        assert preprocessing.shown_by([other]) is None
    assert preprocessing.shown_by([smooth, normalised]) is None
