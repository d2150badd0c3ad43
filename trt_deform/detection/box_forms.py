"""Labels whose numbers do not mean what their format says: other boxes, or other classes."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Callable, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.coco import Box, Picture

from . import metric
from .pairing import some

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
#: The same for the numbers in YOLO's rows, which are a centre and a size.
_YOLO_READINGS: dict[str, _Reading] = {
    "left, top and size": lambda b, _: b,
    **{name: reading for name, reading in _READINGS.items() if name.startswith("corners")},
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


def check_form(labelled: Sequence[Picture], found: Sequence[Picture], yolo: bool = False) -> None:
    """Refuse boxes that fit the images, or the model's detections, only when read another way.

    `found` has each image's size, and its detections under the labels' names.
    """
    if yolo:  # back to the numbers as they are written
        labelled = [replace(p, boxes=list(map(_centred, p.boxes))) for p in labelled]
    own = _READINGS["centres and sizes"] if yolo else lambda b, _: b
    boxes = [box for picture in labelled for box in picture.boxes]
    numbers = np.array([box.bbox for box in boxes])
    sizes = np.repeat([p.size or (0, 0) for p in found], [len(p.boxes) for p in labelled], 0)
    outside = _outside(own(numbers, sizes), sizes)
    overlap = _overlap(labelled, found, own)
    fitting = []
    for name, reading in (_YOLO_READINGS if yolo else _READINGS).items():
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
        if yolo:
            raise InputError(
                f"The rows seem to have {name}: {why}.",
                "Convert each to YOLO's: the centre, then the width and the height.",
            )
        example = boxes[int(outside.argmax())].bbox
        raise InputError(f"The boxes, such as {list(example)}, seem to be {name}: {why}.", _CONVERT)


def _centred(box: Box) -> Box:
    x, y, width, height = box.bbox
    return box._replace(bbox=(x + width / 2, y + height / 2, width, height))


def check_order(labelled: Sequence[Picture], found: Sequence[Picture]) -> None:
    """Refuse labels without names whose numbers are, by what the model finds, not its own."""
    taken: dict[str, Counter[str]] = defaultdict(Counter)
    for theirs, ours in zip(labelled, found):
        if theirs.boxes and (best := ours.boxes[: 2 * len(theirs.boxes)]):
            near = metric.overlaps(*(np.array([b.bbox for b in s]) for s in (theirs.boxes, best)))
            for box, row in zip(theirs.boxes, near >= 0.5):
                if row.any():
                    taken[box.name][best[row.argmax()].name] += 1
    usual = {name: counts.most_common(1)[0][0] for name, counts in taken.items()}
    # A weak model takes a rare class for a common one, and still finds the common one.
    moved = {
        name: other
        for name, other in usual.items()
        if usual.get(other) != other and taken[name][other] >= 0.8 * sum(taken[name].values())
    }
    if sum(taken[name][other] for name, other in moved.items()) > 1:
        raise InputError(
            "The labels' classes seem to be numbered otherwise than the model's. It finds "
            f"{some(f'{other} for {name}' for name, other in moved.items())}.",
            "Name the labels' data.yaml, or put their names in a classes.txt beside them.",
        )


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
