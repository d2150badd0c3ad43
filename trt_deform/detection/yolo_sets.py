"""A YOLO set's images, label files and classes, from its data.yaml or its folders."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from trt_deform.errors import InputError
from trt_deform.formats import class_names, images, label_files, yolo
from trt_deform.formats.yolo import Config

from .label_pairs import Pairs, files_in, paired, swapped
from .locating import split_of
from .pairing import some

#: The lists of classes that labelImg and Label Studio, CVAT, and Roboflow write.
_CLASS_LISTS = ("classes.txt", "[!.]*.names", "_darknet.labels")


def is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def has_rows(folder: Path) -> bool:
    return any(map(yolo.looks_like_labels, files_in(folder, ".txt")))


def of_folder(source: Path, folder: Path, is_whole: bool = False) -> Pairs:
    if (source / "labels").is_dir():
        source /= "labels"
    names = {file: [file.stem] for file in files_in(source, ".txt")}
    return paired(names, source, folder, is_whole)


def config_near(source: Path) -> Config:
    """The nearest description of the classes, within the set that this folder is part of."""
    source = Path(os.path.abspath(source))
    depth = 2 if split_of(source) else 1
    for folder in [source, *source.parents][: depth + 1]:
        found = []
        for path in sorted(filter(is_config, folder.iterdir())):
            with suppress(*[InputError] * (path.stem not in ("data", "dataset"))):  # any other's
                found.append(yolo.read_config(path))
        lists = [path for name in _CLASS_LISTS for path in sorted(folder.glob(name))]
        found += [Config(path, class_names.read(path)) for path in lists]
        if len({tuple(config.names) for config in found if config.names}) > 1:
            raise InputError(
                f"The labels' classes may be those of any of {some(c.path for c in found)}.",
                "Name the right data.yaml in place of the labels' folder, or take the others out.",
            )
        if found:
            return replace(found[0], names=next((c.names for c in found if c.names), ()))
    return Config()


def of_config(config: Config, folder: Path | None) -> tuple[Pairs, list[Path]]:
    """The images with their labels; and the file's own split, if that is what they are.

    A `folder` that holds the split's images, as the set's own does, stands for the split.
    """
    assert config.path
    split = _split_paths(config, "images")
    parts = [_listed(path) if path.is_file() else [path] * _holds_images(path) for path in split]
    held = [path.resolve() for part in parts for path in part]
    is_inside = not folder or all(folder.resolve() in (path, *path.parents) for path in held)
    if parts and all(parts) and is_inside:
        return _joined([_of_split(*pair) for pair in zip(split, parts)]), split
    if not folder:
        raise InputError(
            f"The images that {config.path} names are not all there: "
            f"{some(config.split) or 'it has no `val`'}.",
            f"Name their folder too: `trt-deform eval MODEL IMAGES {config.path}`.",
        )
    places = [_beside(folder), *_split_paths(config, "labels")]
    return of_folder(next(filter(has_rows, places), config.path.parent), folder), []


def _of_split(entry: Path, listed: Sequence[Path]) -> Pairs:
    if entry.is_dir():
        return of_folder(_beside(entry), entry, is_whole=True)
    files = {image: _beside(image.parent) / f"{image.stem}.txt" for image in listed}
    return Pairs({image: file if file.is_file() else None for image, file in files.items()})


def _joined(parts: Sequence[Pairs]) -> Pairs:
    labels = {path: file for part in parts for path, file in part.labels.items()}
    return Pairs(labels, [file for part in parts for file in part.spare])


def _split_paths(config: Config, kind: str) -> list[Path]:
    """The "images" or the "labels" of each entry of the split; none unless all are found."""
    assert config.path
    written = (swapped(_path(config.root) / _path(entry), "images", kind) for entry in config.split)
    return _all_found(list(written), config.path)


def _listed(listing: Path) -> list[Path]:
    return _all_found(list(map(_path, label_files.read_lines(listing).values())), listing)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text.replace("\\", "/")))


def _all_found(written: Sequence[Path], file: Path) -> list[Path]:
    found = [path for each in written if (path := _existing(each, file.absolute().parent))]
    return found if len(found) == len(written) else []


def _existing(written: Path, here: Path) -> Path | None:
    """What a path in a file in the folder `here` stands for.

    Sets are moved, Roboflow's paths begin with a needless `../`, and CVAT's with a folder that it
    does not write. So any end of the path will do, unless it lacks the split's name.
    """
    parts = [part for part in written.parts if part not in ("/", "..")]
    last = -1 if images.format_of(written) else None
    split = split_of(Path("/", *parts[:last]))
    ends = (Path(*parts[at:]) for at in range(len(parts)))
    near = [here / end for end in ends if split_of(Path("/", *end.parts[:last])) == split]
    places = [*near[:1], here / written, *near[1:], written]
    return next((Path(os.path.abspath(place)) for place in places if os.path.exists(place)), None)


def _holds_images(folder: Path) -> bool:
    return any(map(images.format_of, files_in(folder)))


def _beside(folder: Path) -> Path:
    """The folder of these images' labels."""
    folder = Path(os.path.abspath(folder))
    return labels if (labels := swapped(folder, "images", "labels")).is_dir() else folder
