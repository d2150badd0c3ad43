"""Masks as bits and in COCO's encoding, and how they and keypoints are drawn."""

import numpy as np
import pytest

from trt_deform import Detections
from trt_deform.detection import drawing
from trt_deform.formats.masks import PackedMasks


def samples(size):
    random = np.random.default_rng(size)
    masks = random.random((8, *size)) < np.reshape([0, 1, 0.5, 0.001, 0.999, 0, 0, 0], (8, 1, 1))
    masks[5, 0, 0] = masks[6, -1, -1] = masks[7, :, size[1] // 3 : size[1] // 2] = True
    return masks


@pytest.mark.parametrize("size", [(1, 1), (7, 32), (33, 65), (1, 200), (600, 500)])
def test_bits_and_run_lengths(size):
    masks = samples(size)
    packed = PackedMasks.of(masks, size)
    assert np.array_equal(packed.unpacked(range(8)), masks)
    assert packed.rle(0)["counts"] != packed.rle(1)["counts"]
    encode = pytest.importorskip("pycocotools.mask").encode
    for index, mask in enumerate(masks):
        theirs = encode(np.asfortranarray(mask, np.uint8))
        assert packed.rle(index) == {"size": list(size), "counts": theirs["counts"].decode()}


def test_a_mask_is_tinted_and_confident_keypoints_are_joined():
    pytest.importorskip("PIL")
    frame, mask = np.zeros((120, 160, 3), np.uint8), np.zeros((120, 160), bool)
    mask[40:50, 30:70] = np.tri(10, 40, dtype=bool)
    points = np.zeros((1, 17, 3), np.float32)
    points[0, [5, 7, 9, 0, 1]] = [
        [90, 40, 1],
        [90, 80, 0.9],
        [130, 80, 0.2],
        [np.nan, 1e30, 1],
        [0, 0, 0],
    ]
    rows = np.float32([[10, 20, 150, 110]]), np.float32([0.9]), np.int32([1])
    plain = drawing.draw(frame, Detections(*rows))
    tinted = drawing.draw(frame, Detections(*rows, (), {}, PackedMasks.of([mask], mask.shape)))
    assert np.array_equal((tinted != plain).any(2), mask)
    np.testing.assert_allclose(tinted[49, 30], np.divide(drawing.colour(1), 2), atol=1)
    y, x = (
        (drawing.draw(frame, Detections(*rows, (), {"keypoints": points})) != plain)
        .any(2)
        .nonzero()
    )
    assert set(y) >= set(range(45, 76)) and abs(x - 90).max() <= 3
