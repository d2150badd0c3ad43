"""Pascal VOC's XML files, one for each image, as the challenge and labelling tools write them."""

from __future__ import annotations

import codecs
import math
import re
from pathlib import Path
from typing import NamedTuple, Sequence
from xml.etree import ElementTree

import numpy as np

from trt_deform.errors import InputError

from .coco import Box, Picture
from .label_files import read_bytes

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FORMAT = "Export the labels as Pascal VOC, YOLO or COCO."


class Origin(NamedTuple):
    """What a tool adds to a box's edges, and how to say so."""

    added: tuple[int, ...]
    title: str


#: The challenge numbers the first and the last pixel inside the box.
_PIXELS = Origin((1, 1, 0, 0), "pixels counted from 1, as in the challenge")
_EDGES = Origin((0, 0, 0, 0), "edges counted from 0")
_ROBOFLOW = Origin((1, 1, 1, 1), "edges counted from 1, as by Roboflow")
#: It signs as Roboflow. Its earlier releases count alike too, which only a box at the border shows.
_SUPERVISION = Origin(
    _PIXELS.added, "pixels counted from 1, as by supervision's later releases: none is outside"
)
#: The tools that sign their files, and count otherwise: Roboflow, CVAT and Label Studio.
_SIGNED = {
    ("source/database", "roboflow"): _ROBOFLOW,
    ("source/annotation", "unknown"): _EDGES,
    ("owner/name", "label studio"): _EDGES,
}


class _File(NamedTuple):
    picture: Picture
    #: Each object's name, corners as they are written, and whether it is difficult.
    objects: list[tuple[str, list[float], bool]]
    origin: Origin | None


def read(paths: Sequence[Path]) -> tuple[list[Picture], list[str]]:
    """Each file's picture, and how the corners were read. A difficult object is a crowd."""
    files = list(map(_file, paths))
    unsigned = np.array([xy for file in files if not file.origin for _, xy, _ in file.objects])
    # No pixel has the number 0, or a fraction. A few of the challenge's own have fractions.
    has_edges = unsigned.size and (unsigned.min() < 1 or (unsigned % 1 > 0).mean() > 0.25)
    origins = [file.origin or (_EDGES if has_edges else _PIXELS) for file in files]
    if any(map(_reaches_outside, (file for file in files if file.origin == _SUPERVISION))):
        origins = [_ROBOFLOW if origin == _SUPERVISION else origin for origin in origins]
    for file, origin in zip(files, origins):
        for name, corners, difficult in file.objects:
            x1, y1, x2, y2 = (value - added for value, added in zip(corners, origin.added))
            bbox = x1, y1, x2 - x1, y2 - y1
            file.picture.boxes.append(Box(name, bbox, bbox[2] * bbox[3], difficult))
    used = {origin.title for file, origin in zip(files, origins) if file.objects}
    return [file.picture for file in files], sorted(used)


def _reaches_outside(file: _File) -> bool:
    """By the one pixel that an edge counted from 1 does at the border."""
    height, width = file.picture.size or (math.inf, math.inf)
    return any(x2 == width + 1 or y2 == height + 1 for _, (_, _, x2, y2), _ in file.objects)


def _file(path: Path) -> _File:
    # An editor may leave a BOM or empty lines before the declaration, where XML allows neither.
    data = re.sub(rb"^(%s)?\s*(?=<)" % codecs.BOM_UTF8, b"", read_bytes(path))
    where = "it"
    try:
        root = ElementTree.fromstring(data)
        if root.tag != "annotation":
            raise ValueError(f"the first element is <{root.tag}>, and not <annotation>")
        height, width = (int(float(_text(root, f"size/{s}") or 0)) for s in ("height", "width"))
        size = (height, width) if height > 0 and width > 0 else None
        objects = []
        for number, entry in enumerate(root.findall("object"), 1):  # without their `part`s
            where = f"object {number}"
            objects.append(_object(entry))
    except (ElementTree.ParseError, LookupError) as error:
        raise InputError(
            f"{path} is not XML: {error}.", "Mend it, and save it as UTF-8."
        ) from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"Cannot use {path} as VOC's: in {where}, {error}.", _FORMAT) from error
    signed = (origin for (tag, by), origin in _SIGNED.items() if by in _text(root, tag).lower())
    origin = next(signed, None)
    if origin == _ROBOFLOW and _text(root, "folder") == "VOC":
        origin = _SUPERVISION
    return _File(Picture(_text(root, "filename"), size), objects, origin)


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _object(entry: ElementTree.Element) -> tuple[str, list[float], bool]:
    texts = {tag: _text(entry, tag) for tag in ("name", *(f"bndbox/{c}" for c in _CORNERS))}
    if missing := [tag for tag, text in texts.items() if not text]:
        raise ValueError(f"there is no {missing[0]}")
    name, *numbers = texts.values()
    x1, y1, x2, y2 = (float(re.sub(r",(?!\d{3}$)", ".", number)) for number in numbers)
    if not math.isfinite((abs(x2 - x1) + 1) * (abs(y2 - y1) + 1)):
        raise ValueError(f"the corners {numbers} are not a box")
    # A box that was drawn upwards or to the left is saved by some tools as it was drawn.
    corners = [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]
    return name, corners, _text(entry, "difficult").lower() in ("1", "1.0", "true")
