"""Which label file is which image's, where each image has one, as with YOLO and Pascal VOC."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping, Sequence

from trt_deform.errors import InputError
from trt_deform.formats import images, yolo

from .locating import search, split_of, walk
from .pairing import some

#: From this many images on, a majority with no label file is not taken for backgrounds.
_MANY = 20


@dataclass
class Pairs:
    """Each image's label file or None, and the label files whose image is not there."""

    labels: dict[Path, Path | None]
    spare: list[Path] = field(default_factory=list)

    def notes(self) -> list[str]:
        empty = [path.name for path, file in self.labels.items() if not file]
        spare = [file.name for file in self.spare]
        return [
            *[f"Counted as empty, as they have no label file: {some(empty)}."] * bool(empty),
            *[f"Left out, as they have no image: {some(spare)}."] * bool(spare),
        ]


def files_in(folder: Path, ending: str = "") -> list[Path]:
    """In and below the folder, without hidden ones, which editors and macOS leave."""
    return [
        parent / name
        for parent, names in walk(folder)
        if not any(part.startswith(".") for part in parent.relative_to(folder).parts)
        for name in names
        if not name.startswith(".") and name.lower().endswith(ending)
    ]


def swapped(folder: Path, old: str, new: str) -> Path:
    """With its last part of that name replaced, as YOLO finds an image's labels."""
    parts = list(folder.parts)
    if places := [at for at, part in enumerate(parts) if part.lower() == old]:
        parts[places[-1]] = new
    return Path(*parts)


def paired(
    names: Mapping[Path, Sequence[str]], source: Path, folder: Path, is_whole: bool = False
) -> Pairs:
    """Give the label files under `source` their images, which may have any of these `names`.

    With `is_whole`, every image under `folder` is known to be of the set.
    """
    places = {home: _place(home, source, folder) for home in {file.parent for file in names}}
    choices = [[str(places[file.parent] / name) for name in names[file]] for file in names]
    found = dict(zip(names, search(choices, folder)))
    labels: dict[Path, Path | None] = {}
    for file, path in found.items():
        if path and labels.setdefault(path, file) != file:
            raise InputError(f"Both {labels[path]} and {file} label {path}.", "Take one out.")
    if len(splits := {split_of(path.parent) for path in labels} - {None}) > 1:
        raise InputError(
            f"{source} has the labels of several splits: {some(sorted(map(str, splits)))}.",
            "Name the folders of one of them.",
        )
    homes = {folder} if is_whole else {path.parent for path in labels}
    others = {path for home in homes for path in files_in(home) if images.format_of(path)}
    empty = sorted(others - labels.keys())
    spare = [file for file, path in found.items() if not path and _is_label_file(file)]
    if not labels or 10 * min(len(spare), len(empty)) > len(labels):
        raise InputError(
            f"The files in {source} do not fit the images in {folder}. "
            f"Label files with no image: {some(file.name for file in spare) or 'none'}. "
            f"Images with no label file: {some(path.name for path in empty) or 'all'}.",
            "Name the images and the labels of one set; a label file has its image's name.",
        )
    if not is_whole and len(empty) > max(len(labels), _MANY):
        raise InputError(
            f"{len(empty)} of the images in {folder} have no label file, and may be empty or not "
            f"labelled: {some(path.name for path in empty)}.",
            "Name a folder with only this set's images, or give each empty image an empty file.",
        )
    return Pairs({path: labels.get(path) for path in sorted({*labels, *empty})}, spare)


def _place(home: Path, source: Path, folder: Path) -> Path:
    """The folder in which a COCO file would list the images whose labels are in `home`.

    Frames are numbered alike in each split, so the split is part of it.
    """
    place, whole = home.relative_to(source), Path(os.path.abspath(home))
    if not (split := split_of(whole)):
        return swapped(place, "labels", "images")
    named = whole if split_of(Path("/", whole.name)) else whole.parent
    others = {split_of(path) for path in named.parent.iterdir() if path.is_dir()} - {split, None}
    if split == "train" and not others:  # CVAT calls any set so, unless it is told otherwise
        return Path()
    if split_of(folder) not in (None, split) and split_of(source):
        raise InputError(
            f"The labels in {source} and the images in {folder} are of different splits.",
            "Name the images and the labels of one split.",
        )
    return swapped(Path(*whole.parts[-max(2, len(place.parts)) :]), "labels", "images")


def _is_label_file(file: Path) -> bool:
    return file.suffix.lower() == ".xml" or yolo.looks_like_labels(file)
