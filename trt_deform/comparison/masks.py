"""How far two sets of masks are apart."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from trt_deform.formats.detector import MASK_OUTPUTS, Description
from trt_deform.operators.frame import Placement

#: A cell that is set on one side only counts in full if the logits differ by this share of theirs.
_DECIDED = 0.1
#: A mask is judged on at least this many cells, so that one cell at its edge is not all of it.
_LEAST_AREA = 16
#: Logits may be off by this many tolerances: a product's terms partly cancel, their errors do not.
_LOGIT_SLACK = 2.5


def logits_of(outputs: Mapping[str, np.ndarray], count: int, detector: Description) -> np.ndarray:
    """[count, h, w], of one frame. Only this product counts, however it is split into factors."""
    assert detector.masks
    coefficients, prototypes = (np.asarray(outputs[name], np.float32) for name in MASK_OUTPUTS)
    return np.tensordot(coefficients[:count], prototypes, 1) + np.float32(detector.masks.bias)


def seen_cells(
    boxes: np.ndarray, cells: tuple[int, ...], size: np.ndarray, detector: Description
) -> np.ndarray:
    """bool [n, h, w]: the cells that reach each detection's mask, in a frame of that size."""
    assert detector.masks
    start, inner, _ = np.reshape(detector.preprocess.placement(*size), (3, 2))
    corners = boxes.reshape(-1, 2, 2)[..., ::-1] / size
    corners = corners.clip(0, 1) if detector.masks.crop else 0 * corners + [[0], [1]]
    corners = (start + corners * inner) * cells / detector.size
    y, x = (
        (np.arange(side) > corners[:, :1, axis] - 1) & (np.arange(side) < corners[:, 1:, axis])
        for axis, side in enumerate(cells)
    )
    return np.asarray(y[:, :, None] & x[:, None])


def leeway(
    logits: np.ndarray, size: np.ndarray, detector: Description, tolerance: float
) -> np.ndarray:
    """[n, 4]: by how many of the frame's pixels rounding may move the bounds of each mask.

    One faint speck, far from the object, moves a side all the way to it.
    """
    assert detector.masks
    grid = detector.masks.grid or logits.shape[1:]
    down, across = detector.masks.weights(logits.shape[1:], grid, Placement(0, 0, *grid, *grid))
    cells = np.ones((len(logits), 4))
    for row, own in enumerate(logits):
        margin, fine = _LOGIT_SLACK * tolerance * np.sqrt(np.mean(own**2)), down @ own @ across.T
        for axis in (0, 1):
            best = fine.max(axis)
            for side, line in ((axis, best), (axis + 2, best[::-1])):
                sure, perhaps = (np.argmax([*(line > level), True]) for level in (margin, -margin))
                cells[row, side] += sure - perhaps
    inner = detector.preprocess.placement(*size)[2:4]
    return np.asarray(cells * np.tile((size / inner * detector.size / grid)[::-1], 2))


def errors(want: np.ndarray, got: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each pair of logits [n, h, w]: about 1 - IoU, or their own error if that is more."""
    cells, axes = np.maximum(seen.sum((1, 2)), 1), (1, 2)
    # Beside the object, as at its edge, logits have the scale of the whole map.
    scale = np.maximum(np.sqrt(np.square(want, dtype=float).mean(axes)), 1e-3)
    change = abs(got - want) * seen / scale[:, None, None]
    lost = (np.minimum(change / _DECIDED, 1) * ((want > 0) != (got > 0))).sum(axes)
    area = np.maximum((((want > 0) | (got > 0)) & seen).sum(axes), _LEAST_AREA)
    return np.asarray(
        np.maximum(lost / area, np.sqrt((change**2).sum(axes) / cells) / _LOGIT_SLACK)
    )


def growth(want: np.ndarray, got: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """By what share each mask is larger than its reference."""
    before, after = (((logits > 0) & seen).sum((1, 2)) for logits in (want, got))
    return np.asarray((after - before) / np.maximum((after + before) / 2, _LEAST_AREA))
