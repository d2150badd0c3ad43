"""From each detector's outputs for one image to its best boxes, in NumPy."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from trt_deform import Detections

from .bccd import Boxes

KEPT = 100
Heads = Mapping[str, NDArray[np.float32]]


def centernet(outputs: Heads) -> Boxes:
    """The peaks of the heat map, each with the size and shift that its cell predicts."""
    heat, size, shift = (outputs[name][0] for name in ("heatmap", "size", "shift"))
    padded = np.pad(heat, ((0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    peaks = heat == sliding_window_view(padded, (3, 3), (1, 2)).max((-2, -1))
    (labels, y, x), scores = _best(peaks * _sigmoid(heat))
    boxes = np.stack([x + shift[0, y, x], y + shift[1, y, x], *size[:, y, x]], 1)
    return Boxes((boxes / (heat.shape[:0:-1] * 2)).astype(np.float32), labels, scores)


def rtdetr(outputs: Heads) -> Boxes:
    """The best pairs of a query and a class."""
    (queries, labels), scores = _best(_sigmoid(outputs["logits"][0]))
    return Boxes(outputs["pred_boxes"][0, queries], labels, scores)


def whole(found: Detections, size: Sequence[int]) -> Boxes:
    """What a whole detector found in a frame of that height and width."""
    low, high = np.split(found.boxes / np.tile(size[::-1], 2), 2, 1)
    boxes = np.hstack([(low + high) / 2, high - low])
    return Boxes(boxes, found.labels.astype(np.int64), found.scores)


DECODERS = {"centernet": centernet, "rtdetr": rtdetr}


def _sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(1 / (1 + np.exp(-logits)), np.float32)


def _best(scores: NDArray[np.float32]) -> tuple[tuple[NDArray[np.int64], ...], NDArray[np.float32]]:
    places = np.unravel_index(np.argsort(-scores, None, "stable")[:KEPT], scores.shape)
    return places, scores[places]
