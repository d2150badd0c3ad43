"""Annotations whose four numbers are not COCO's x, y, width and height in pixels."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.coco import Box, Picture

from . import metric

_Reading = Callable[[np.ndarray, np.ndarray], np.ndarray]
#: What other formats' numbers are, and how they become COCO's in images of (height, width).
_READINGS: dict[str, _Reading] = {
    "corners (x1, y1, x2, y2)": lambda b, _: np.hstack([b[:, :2], b[:, 2:] - b[:, :2]]),
    "centres and sizes": lambda b, _: np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, 2:]]),
    "corners, rows first (y1, x1, y2, x2)": lambda b, _: np.hstack(
        [b[:, 1::-1], b[:, :1:-1] - b[:, 1::-1]]
    ),
    "in percent of the image": lambda b, size: b * np.tile(size[..., ::-1], 2) / 100,
}
_CONVERT = "Convert each bbox to COCO's: left, top, width and height, in pixels."
#: Labelling tools let a box cross the border by a pixel or two.
_MARGIN = 2
#: With this many boxes, a weak model's preference for another reading is no chance either.
_MANY = 50


def check_units(pictures: Sequence[Picture]) -> None:
    """Refuse boxes in units of the image, also where only some images have them."""
    for picture in pictures:
        numbers = np.array([box.bbox for box in picture.boxes]).reshape(-1, 4)
        sides = numbers[:, 2:]
        if ((sides > 0) & (sides < 1)).any() and np.abs(numbers).max() < 1.1:
            raise InputError(
                f"The boxes of {picture.file_name}, such as {list(picture.boxes[0].bbox)}, are "
                "normalised: they are in units of the image, not in pixels.",
                _CONVERT,
            )


def check_form(labelled: Sequence[Picture], found: Sequence[Picture]) -> None:
    """Refuse boxes that fit the images, or the model's detections, only when read another way.

    `found` has each image's size, and its detections under the labels' names.
    """
    boxes = [box for picture in labelled for box in picture.boxes]
    numbers = np.array([box.bbox for box in boxes])
    sizes = np.repeat([p.size or (0, 0) for p in found], [len(p.boxes) for p in labelled], 0)
    outside = _outside(numbers, sizes)
    overlap = _overlap(labelled, found, lambda b, _: b)
    fitting = []
    for name, reading in _READINGS.items():
        other = reading(numbers, sizes)
        if (other[:, 2:] < 0).any(1).mean() > 0.02:
            continue
        better = _overlap(labelled, found, reading)
        is_sure = better > max(0.5, overlap + 0.2) or (
            len(boxes) >= _MANY and better > 1.5 * overlap + 0.1
        )
        is_inside = outside.mean() >= 0.2 and _outside(other, sizes).mean() <= 0.02
        if is_sure or (is_inside and overlap <= min(better, 0.5)):
            fitting.append((is_sure, better, name))
    if fitting:
        is_sure, better, name = max(fitting)
        why = (
            f"read so, they overlap the model's by {better:.2f} on average, and not {overlap:.2f}"
            if is_sure
            else f"{outside.sum()} of {len(boxes)} reach out of their images unless they are"
        )
        if not is_sure:
            name = " or ".join(name for *_, name in fitting)
        example = boxes[int(outside.argmax())].bbox
        raise InputError(f"The boxes, such as {list(example)}, seem to be {name}: {why}.", _CONVERT)


def _outside(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    before, beyond = boxes[:, :2] < -_MARGIN, boxes[:, :2] + boxes[:, 2:] > sizes[:, ::-1] + _MARGIN
    return np.asarray((before | beyond).any(1))


def _overlap(labelled: Sequence[Picture], found: Sequence[Picture], reading: _Reading) -> float:
    """The mean IoU of the true boxes with the nearest of as many best detections of their class."""

    def of_class(boxes: Sequence[Box], name: str) -> np.ndarray:
        return np.array([box.bbox for box in boxes if box.name == name], float).reshape(-1, 4)

    overlaps: list[float] = []
    for theirs, ours in zip(labelled, found):
        for name in {box.name for box in theirs.boxes}:
            true = reading(of_class(theirs.boxes, name), np.array(ours.size))
            true[:, 2:] = true[:, 2:].clip(0)
            if len(best := of_class(ours.boxes, name)[: len(true)]):
                overlaps += metric.overlaps(true, best).max(1).tolist()
    return float(np.mean(overlaps)) if overlaps else 0
