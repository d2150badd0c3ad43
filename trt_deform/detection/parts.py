"""The masks and keypoints of labelled or saved boxes, checked and in pycocotools' form."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.coco import Box, Picture
from trt_deform.formats.shapes import Shape, spell

from . import metric

#: A polygon may reach this many times the image's side. It is drawn point by point.
_FARTHEST = 4


def with_masks(pictures: Sequence[Picture], sizes: Sequence[Shape]) -> list[list[Box]]:
    """Each mask as run lengths. A box with none becomes a crowd, where nothing counts."""

    def convert(box: Box, size: Shape) -> Box:
        if mask := box.mask and _run_lengths(box.mask, size):
            area = float(metric.library("pycocotools.mask").area(mask))
            return box._replace(mask=mask, area=box.area if box.score is None else area)
        x, y, width, height = box.bbox
        outline = np.array([x, y, x + width, y, x + width, y + height, x, y + height])
        return box._replace(mask=_run_lengths([outline.clip(0, max(size))], size), crowd=True)

    return _each(pictures, sizes, convert, "segmentation")


def with_keypoints(pictures: Sequence[Picture], sizes: Sequence[Shape]) -> list[list[Box]]:
    """Each box's keypoints as [P, 3], where P may be 0."""

    def convert(box: Box, _: Shape) -> Box:
        points = np.array(box.keypoints or (), float)
        if points.size % 3 or points.shape[1:] not in ((), (3,)) or not np.isfinite(points).all():
            raise ValueError("they are not an x, a y and a visibility for each point")
        return box._replace(keypoints=points.reshape(-1, 3))

    return _each(pictures, sizes, convert, "keypoints")


def _each(
    pictures: Sequence[Picture],
    sizes: Sequence[Shape],
    convert: Callable[[Box, Shape], Box],
    part: str,
) -> list[list[Box]]:
    converted = []
    for picture, size in zip(pictures, sizes):
        try:
            converted.append([convert(box, size) for box in picture.boxes])
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            why = f"there is no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"Cannot use the {part} of a box in {picture.file_name}: {why}.",
                f"Export the labels again, or take `{part}` out to measure boxes alone.",
            ) from error
    return converted


def _run_lengths(mask: Any, size: Shape) -> dict[str, Any] | None:
    """pycocotools trusts its input, and would hang or crash on what is refused here."""
    library = metric.library("pycocotools.mask")
    if isinstance(mask, dict):
        counts = mask["counts"]
        if tuple(mask["size"]) != tuple(size):
            raise ValueError(f"it is for {spell(mask['size'])} pixels, and not {spell(size)}")
        runs = _unpacked(counts) if isinstance(counts, str) else np.array(counts, np.int64)
        if runs.ndim != 1 or runs.min() < 0 or sum(runs.tolist()) != size[0] * size[1]:
            raise ValueError("its `counts` do not add up to the image")
        return dict(library.frPyObjects({"size": size, "counts": runs.tolist()}, *size))
    if not isinstance(mask, list):
        raise ValueError("it is neither polygons nor run lengths")
    polygons = [np.array(each, float).ravel() for each in (mask if np.ndim(mask[0]) else [mask])]
    for polygon in polygons:
        if len(polygon) % 2 or not (np.abs(polygon) <= _FARTHEST * max(size)).all():
            raise ValueError("a polygon is not an x and a y for each point, within the image")
    if not (polygons := [polygon for polygon in polygons if len(polygon) >= 6]):
        return None
    if max(map(np.max, polygons)) < 1.1:
        raise ValueError("its polygons are in units of the image, not in pixels")
    return dict(library.merge(library.frPyObjects([each.tolist() for each in polygons], *size)))


def _unpacked(text: str) -> np.ndarray:
    """COCO's text has five bits of a signed number in a character, and a bit for "more follow"."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    if not len(ends) or ends[-1] != len(codes) - 1 or codes.min() < 0 or codes.max() > 63:
        raise ValueError("its `counts` are not COCO's run lengths")
    lengths = np.diff(ends, prepend=-1)
    starts = ends + 1 - lengths
    places = np.arange(len(codes)) - np.repeat(starts, lengths)
    runs = np.add.reduceat((codes & 31) << 5 * places, starts) - (codes[ends] >> 4 << 5 * lengths)
    # From the fourth on, each is stored as its difference from the last of its colour.
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return np.asarray(runs)
