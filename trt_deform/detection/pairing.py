"""Which label an annotation file's categories stand for, and which pixels its images."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats import images
from trt_deform.formats.coco import Box, Dataset, Picture
from trt_deform.formats.shapes import spell

from . import metric

#: Checkpoints trained on COCO often carry Pascal VOC's names for these.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_MOST_NAMED = 10
#: Two boxes that differ by no more pixels than this are one, saved with other rounding.
_SAME = 0.51


def some(names: Iterable[object]) -> str:
    texts = list(map(str, names))
    rest = len(texts) - _MOST_NAMED
    return ", ".join(texts[:_MOST_NAMED]) + f" and {rest} more" * (rest > 0)


def _plain(name: str) -> str:
    """A gap between digits and a last hyphen are kept: 1-1 is not 11, and A- is not A."""
    text = re.sub(r"[\s_]+|-(?=.)", " ", unicodedata.normalize("NFC", name).casefold())
    text = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(text.split()))
    return _SYNONYMS.get(text, text)


def spellings(own: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """For each name, the first of `theirs` that is the same class.

    Spellings are one class, unless the model, whose names are `own`, tells them apart and the
    annotations use its very names. A name of `own` that `theirs` lacks is left out.
    """
    joined: dict[str, str] = {}
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((theirs, own)):
        for name in dict.fromkeys(names):
            groups[_plain(name)][side].append(name)
    for listed, ours in groups.values():
        if len(ours) > 1 and set(ours) & set(listed):
            joined.update((name, name) for name in listed)
        elif listed:
            joined.update((name, listed[0]) for name in (*listed, *ours))
    return joined


def once(paths: Sequence[Path], listed: Dataset) -> tuple[list[Path], Dataset]:
    """With each image that is listed again, as after merging files, and each box, only once."""
    merged: dict[tuple[Path, int | None], Picture] = {}
    for path, picture in zip(paths, listed.pictures):
        first = merged.setdefault((path, picture.frame), replace(picture, boxes=[]))
        if first.size and picture.size and first.size != picture.size:
            raise InputError(
                f"{picture.file_name} is listed with {spell(first.size)} pixels, and again with "
                f"{spell(picture.size)}.",
                "Give each image a name of its own, or take one entry out.",
            )
        first.size = first.size or picture.size
        boxes = picture.boxes
        if not listed.detections:  # a model may well give one box twice
            keys = ((b.name, b.bbox, b.crowd, str(b.mask), str(b.keypoints)) for b in boxes)
            boxes = list(dict(zip(keys, boxes)).values())
        first.boxes += _new(boxes, first)
    return [path for path, _ in merged], replace(listed, pictures=list(merged.values()))


def _new(boxes: Sequence[Box], earlier: Picture) -> list[Box]:
    """Those that an earlier entry of the same image lacks."""

    def others(box: Box, among: Sequence[Box]) -> list[Box]:
        return [other for other in among if other.name == box.name]

    def is_in(box: Box, among: Sequence[Box]) -> bool:
        return any(np.allclose(box.bbox, b.bbox, 0, _SAME) for b in others(box, among))

    new = [box for box in boxes if not is_in(box, earlier.boxes)]
    unpaired = [box for box in earlier.boxes if not is_in(box, boxes)]
    for box in new:
        for other in others(box, unpaired):
            if metric.overlap(box, other) >= 0.5:
                raise InputError(
                    f"{earlier.file_name} is listed twice, with a {box.name} at "
                    f"{list(other.bbox)} and at {list(box.bbox)}.",
                    "Keep the entry whose boxes are right.",
                )
    return new


def frame_of(path: Path, listed: Picture) -> np.ndarray:
    """The image as it was labelled: upright, unless only the stored pixels have that size."""
    count, size = images.page_count(path), listed.size
    page = listed.frame if count > 1 else 0
    if page is None or not 0 <= page < count:
        raise InputError(
            f"{path} has {count} pages, and its entry does not say which of them it is.",
            "Give the entry a `frame`, from 0, or save each page as a file.",
        )
    frame = images.frame(path, page=page)
    if size and frame.shape[:2] == size[::-1] != size:
        frame = images.frame(path, upright=False, page=page)
    if size and frame.shape[:2] != size:
        raise InputError(
            f"{path} has {spell(frame.shape[:2])} pixels, and was labelled at {spell(size)}.",
            "Use the images that were labelled, or correct their height and width.",
        )
    return frame
