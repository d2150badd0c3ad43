"""A labelled set on disk, in COCO's, YOLO's or Pascal VOC's form: its images and their boxes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Sequence

from trt_deform.errors import InputError
from trt_deform.formats import coco, images, label_files, voc, yolo
from trt_deform.formats.coco import Dataset, Picture
from trt_deform.formats.yolo import Config

from . import locating, yolo_sets
from .label_pairs import Pairs, files_in, paired
from .pairing import some


@dataclass
class Labelled:
    """`paths` has the file of each of the dataset's pictures."""

    paths: list[Path]
    dataset: Dataset
    form: str = "coco"
    #: What was taken for granted in reading it, as sentences.
    notes: list[str] = field(default_factory=list)
    #: Whether its classes are only numbers, and taken to be the model's labels.
    numbered: bool = False
    sigmas: Sequence[float] = ()


def read(source: Path, folder: Path | None, classes: Sequence[str]) -> Labelled:
    """Read annotations, saved detections or a folder of label files.

    Args:
        source: a COCO file, a data.yaml, a folder of YOLO's or VOC's files, or one of VOC's sets.
        folder: that of the images. A data.yaml names its own.
        classes: the model's, for labels that have only numbers.
    """
    if yolo_sets.is_config(source):
        return _of_config(yolo.read_config(source), folder, classes)
    assert folder
    if source.is_dir():
        return _of_folder(source, folder, classes)
    if source.suffix.lower() == ".txt" and source.absolute().parent.parent.name == "ImageSets":
        return _of_image_set(source, folder)
    if source.suffix.lower() in (".txt", ".xml", ".zip") and source.is_file():
        raise InputError(
            f"{source} is not a set of labels by itself.",
            "Name a COCO file, a data.yaml, or the unpacked folder of YOLO's or VOC's files.",
        )
    dataset = coco.read(source)
    return Labelled(locating.locate(dataset.pictures, folder), dataset)


def _of_folder(source: Path, folder: Path, classes: Sequence[str]) -> Labelled:
    if (source / "Annotations").is_dir() and files_in(source / "Annotations", ".xml"):
        source /= "Annotations"
    if xml := files_in(source, ".xml"):
        if yolo_sets.has_rows(source):
            raise InputError(
                f"{source} has both YOLO's and VOC's files.", "Name a folder with one kind."
            )
        return _of_voc(xml, source, folder)
    if not files_in(source, ".txt"):
        raise InputError(
            f"{source} has no .txt file of YOLO's, and no .xml file of VOC's.",
            "Name the folder of the label files, a data.yaml or a COCO file.",
        )
    config = yolo_sets.config_near(source)
    if config.split and config.path and config.path.parent.samefile(source):
        return _of_config(config, folder, classes)
    return _of_yolo(config, yolo_sets.of_folder(source, folder), classes)


def _of_voc(files: Sequence[Path], source: Path, folder: Path, is_list: bool = False) -> Labelled:
    read, origins = voc.read(files)
    pictures = dict(zip(files, read))
    # The name within a file stays behind when the pair is renamed, so it comes last.
    inner = {file: PureWindowsPath(picture.file_name) for file, picture in pictures.items()}
    names = {f: [f.stem + path.suffix, f.stem, path.name or f.stem] for f, path in inner.items()}
    if is_list:
        listed = [Picture(str(f.relative_to(source).with_name(f.stem))) for f in files]
        pairs = Pairs(dict(zip(locating.locate(listed, folder), files)))
    else:
        pairs = paired(names, source, folder)
    chosen = [pictures[file] if file else Picture("") for file in pairs.labels.values()]
    for picture, path in zip(chosen, pairs.labels):
        picture.file_name = str(path)
    classes = sorted({box.name for picture in chosen for box in picture.boxes})
    notes = [f"VOC's corners were read as {origin}." for origin in origins]
    return Labelled(list(pairs.labels), Dataset(chosen, classes), "voc", notes + pairs.notes())


def _of_image_set(listing: Path, folder: Path) -> Labelled:
    """A list such as ImageSets/Main/val.txt. In a class's own, a flag follows each name."""
    source = listing.absolute().parents[2] / "Annotations"
    names = [re.sub(r"\s+(-?1|0)$", "", line) for line in label_files.read_lines(listing).values()]
    return _of_voc([source / f"{name}.xml" for name in names], source, folder, is_list=True)


def _of_config(config: Config, folder: Path | None, classes: Sequence[str]) -> Labelled:
    pairs, split = yolo_sets.of_config(config, folder)
    labelled = _of_yolo(config, pairs, classes)
    labelled.notes[:0] = [f"The images are those of {some(split)}."] * bool(split)
    return labelled


def _of_yolo(config: Config, pairs: Pairs, classes: Sequence[str]) -> Labelled:
    rows = {path: yolo.read_rows(file) if file else [] for path, file in pairs.labels.items()}
    every = [row for each in rows.values() for row in each]
    names = config.names or classes
    if beyond := [row for row in every if names and row.label >= len(names)]:
        owner = config.path if config.names else "the model"
        raise InputError(
            f"The class in {beyond[0].where} is {beyond[0].label}, and {owner} has {len(names)} "
            "classes, from 0.",
            "Name the labels' own data.yaml, or put their names in a classes.txt beside them.",
        )
    shape = yolo.keypoint_shape(every) if config.keypoints is None else config.keypoints
    named = dict(enumerate(names)) or {row.label: str(row.label) for row in every}
    pictures = []
    for path, each in rows.items():
        size = images.upright_size(path)
        boxes = [yolo.box_of(row, named[row.label], size, shape) for row in each]
        pictures.append(Picture(str(path), size, boxes))
    notes = [
        f"The labels' classes are those of {config.path}."
        if config.names
        else "The labels' numbers were taken for the model's, as no file names their classes.",
        *pairs.notes(),
    ]
    dataset = Dataset(pictures, list(dict.fromkeys(named[label] for label in sorted(named))))
    return Labelled(list(rows), dataset, "yolo", notes, not config.names, config.sigmas)
