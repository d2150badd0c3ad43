"""YOLO's labels: a text file for each image, and the data.yaml that describes the set."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np

from trt_deform.errors import InputError

from . import class_names
from .coco import Box
from .label_files import read_lines, read_text

_ROW = (
    "A row is a class's number and then, from 0 to 1, a box's centre and size or a polygon's "
    "points. Keypoints follow the box."
)
_SPLITS = ("val", "valid", "validation", "test", "train", "default")
#: A box may cross the border, but its numbers are then still no pixels.
_MOST = 1.5


@dataclass
class Config:
    """A data.yaml, or what a list of classes says of the same."""

    path: Path | None = None
    #: Empty if the labels' numbers are the model's own.
    names: Sequence[str] = ()
    #: The folders or lists of the images to measure on, and what they start from.
    split: Sequence[str] = ()
    root: str = ""
    #: The number of keypoints, and of values for each; () for none, and None if it is not said.
    keypoints: tuple[int, ...] | None = None
    #: How closely each keypoint can be labelled, as COCO's OKS has it.
    sigmas: Sequence[float] = ()


class Row(NamedTuple):
    where: str
    label: int
    values: list[float]


def read_config(path: Path) -> Config:
    """The split is the one for validation, or else for testing, or else for training."""
    try:
        stored = class_names.parse_yaml(read_text(path))
        if not isinstance(stored, dict) or not stored.keys() & {"names", "nc"}:
            raise ValueError("it has no `names`")
        keys = [key for name in _SPLITS for key in stored if key.lower() == name]
        given = [stored[key] for key in keys if stored[key] not in ("", "null", "~", [])][:1]
        split = given[0] if given and isinstance(given[0], list) else given
        if not all(isinstance(entry, str) for entry in (*split, stored.get("path", ""))):
            raise ValueError("its `path` and `val` are not paths")
        shape = tuple(map(int, stored.get("kpt_shape") or ()))
        if shape and not (len(shape) == 2 and shape[0] > 0 and shape[1] in (2, 3)):
            raise ValueError(f"its kpt_shape {list(shape)} is not a count and then 2 or 3")
        sigmas = list(map(float, stored.get("kpt_oks_sigmas") or ()))
        if sigmas and ((len(sigmas),) != shape[:1] or not all(0 < x < math.inf for x in sigmas)):
            raise ValueError("its kpt_oks_sigmas are not a positive number for each keypoint")
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"Cannot use {path} as a data.yaml: {error}.",
            "Name the one that the model was trained with.",
        ) from error
    names = class_names.readings(path)[-1] if "names" in stored else ()
    return Config(path, names, split, stored.get("path", ""), shape, sigmas)


def looks_like_labels(path: Path) -> bool:
    """Whether a text file begins with a row, and is no list of classes or of images."""
    with open(path, "rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*\d[\d.]*([ \t,;]+-?[\d.]+){4}", file.read(256)))


def read_rows(path: Path) -> list[Row]:
    rows = []
    for number, line in read_lines(path).items():
        where = f"line {number} of {path}"
        # Without any point, commas within a row that has gaps too are decimal.
        is_decimal = "." not in line and re.search(r"[\s;]", line)
        pointed = re.sub(r"(?<=\d),(?=\d)", ".", line) if is_decimal else line
        try:
            label, *values = map(float, re.findall(r"[^\s,;]+", pointed))
            if not (label.is_integer() and label >= 0 and len(values) >= 4):
                raise ValueError
            if not all(map(math.isfinite, values)):
                raise ValueError
        except ValueError:
            raise InputError(f"Cannot read {line[:80]!r} in {where}.", _ROW) from None
        rows.append(Row(where, int(label), values))
    return rows


def keypoint_shape(rows: Sequence[Row]) -> tuple[int, ...]:
    """For rows with no data.yaml: as its `kpt_shape`, or () if their points are polygons."""
    long = [row for row in rows if len(row.values) > 5]
    if len({len(row.values) for row in long}) != 1:
        return ()
    values = np.array([row.values for row in long])
    boxes, rest = values[:, None, :4], values[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all() and rest[:, 2::3].any():
        return rest.shape[1] // 3, 3
    if rest.shape[1] % 2:
        return ()

    def inside(points: np.ndarray) -> np.ndarray:
        near = np.abs(points - boxes[..., :2]) <= 0.55 * boxes[..., 2:]
        return np.asarray((near.all(2) | (points <= 0).all(2)).all(1))

    # Read as a box, a small polygon's first two points hold all of its points, the second too.
    fitting = inside(rest.reshape(len(rest), -1, 2))
    if fitting.mean() < 0.75:
        return ()
    if (fitting & ~inside(boxes[..., 2:])).mean() > 0.5:
        return rest.shape[1] // 2, 2
    raise InputError(
        f"The rows, such as {long[0].where}, may be polygons, or boxes with keypoints.",
        f"Name a data.yaml: with `kpt_shape: [{rest.shape[1] // 2}, 2]`, or without for polygons.",
    )


def box_of(row: Row, name: str, size: tuple[int, int], keypoints: tuple[int, ...]) -> Box:
    """In the pixels of an upright image of `size`, which is (height, width)."""
    values, scale = np.array(row.values), np.array(size[::-1])
    # A fifth number is a score, or the number of a track.
    lengths = (4, 5, *([4 + keypoints[0] * keypoints[1]] if keypoints else ()))
    is_box = len(values) in lengths
    if not is_box and (keypoints or len(values) % 2):
        expected = f"kpt_shape needs {lengths[-1] + 1}" if keypoints else "a polygon has pairs"
        raise InputError(f"There are {len(values) + 1} numbers in {row.where}; {expected}.", _ROW)
    points = (values[:4] if is_box else values).reshape(-1, 2)
    if np.abs(points).max() > _MOST or (is_box and points[1].min() < 0):
        raise InputError(f"The numbers in {row.where} are not from 0 to 1.", _ROW)
    points = points * scale
    if not is_box:
        (x, y), sides = points.T, np.ptp(points, axis=0)
        area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 or sides.prod()
        bbox = (*points.min(0).tolist(), *sides.tolist())
        return Box(name, bbox, float(area), mask=[points.ravel().tolist()])
    centre, sides = points
    box = Box(name, (*(centre - sides / 2).tolist(), *sides.tolist()), float(sides.prod()))
    if len(values) <= 5:
        return box
    marks = values[4:].reshape(keypoints)
    # Without a visibility, a point that is not labelled is at the origin or before it.
    places = marks[:, :2]
    seen = marks[:, 2] if keypoints[1] == 3 else (places >= 0).all(1) & places.any(1)
    if (np.abs(places[seen > 0]) > _MOST).any():
        raise InputError(f"The keypoints in {row.where} are not from 0 to 1.", _ROW)
    return box._replace(keypoints=np.column_stack([places * scale, seen]).ravel().tolist())
