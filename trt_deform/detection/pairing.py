"""Which file and which label an annotation file's images and categories stand for."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import Iterable, Sequence
from urllib.parse import unquote

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats import images
from trt_deform.formats.coco import Picture
from trt_deform.formats.shapes import spell

#: Checkpoints trained on COCO often carry Pascal VOC's names for these.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_MOST_NAMED = 10


def some(names: Iterable[object]) -> str:
    texts = list(map(str, names))
    rest = len(texts) - _MOST_NAMED
    return ", ".join(texts[:_MOST_NAMED]) + f" and {rest} more" * (rest > 0)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _plain(name: str) -> str:
    text = re.sub(r"[\s_-]+", "", _composed(name))
    return _SYNONYMS.get(text, text)


def class_names(own: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """For each of `own` that has one, the name in `theirs`: the same, or spelled otherwise."""
    spellings = {_plain(name): name for name in theirs if name not in own}
    found = {name: name if name in theirs else spellings.get(_plain(name)) for name in own}
    return {name: other for name, other in found.items() if other is not None}


def locate(pictures: Sequence[Picture], folder: Path) -> list[Path]:
    """Each image's file under `folder`. Tools save paths as they were on the labeller's machine."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.", "Name the folder of the images.")
    by_name = defaultdict(list)
    for parent, _, names in os.walk(folder, followlinks=True):
        for name in names:
            by_name[_composed(name)].append(Path(parent, name))
    found, missing = [], []
    for picture in pictures:
        spelled = picture.file_name.replace("\\", "/")
        options = (_best(text, by_name, folder) for text in (spelled, unquote(spelled).strip()))
        if path := next(filter(None, options), None):
            found.append(path)
        else:
            missing.append(repr(picture.file_name))
    if missing:
        raise InputError(
            f"{folder} lacks {len(missing)} of the {len(pictures)} images that are listed: "
            f"{some(missing)}.",
            "Copy them there, name the right folder, or take them out of the annotations.",
        )
    named: dict[Path, str] = {}
    for path, picture in zip(found, pictures):
        if named.setdefault(path, picture.file_name) != picture.file_name:
            raise InputError(
                f"Both {named[path]} and {picture.file_name} would be the image {path}.",
                "Name the folder that these paths start from.",
            )
    return found


def _best(spelled: str, by_name: dict[str, list[Path]], folder: Path) -> Path | None:
    """The file whose path ends most like `spelled`."""
    parts = Path(spelled).parts[::-1]
    files = by_name.get(_composed(parts[0]), []) if parts else []

    def likeness(path: Path) -> tuple[bool, int, int]:
        same = [ours == theirs for ours, theirs in zip(path.absolute().parts[::-1], parts)]
        return path == folder / spelled, [*same, False].index(False), -len(path.parts)

    best = max(files, key=likeness, default=None)
    if best and len(tied := [file for file in files if likeness(file) == likeness(best)]) > 1:
        raise InputError(
            f"The image {spelled} could be any of {some(sorted(tied))}.",
            "Name the folder that holds only this set's images.",
        )
    return best


def frame_of(path: Path, size: tuple[int, int] | None) -> np.ndarray:
    """The image as it was labelled: upright, unless only the stored pixels have that size."""
    frame = images.frame(path)
    if size and frame.shape[:2] == size[::-1] != size:
        frame = images.frame(path, upright=False)
    if size and frame.shape[:2] != size:
        raise InputError(
            f"{path} has {spell(frame.shape[:2])} pixels, and was labelled at {spell(size)}.",
            "Use the images that were labelled, or correct their height and width.",
        )
    return frame
