"""How right a detector is on labelled images, and how well it agrees with another."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping, Sequence

from trt_deform.errors import InputError
from trt_deform.formats import coco
from trt_deform.formats.coco import Box, Dataset, Picture

from . import metric, pairing
from .detector import Detector

VERSION = 1
_log = logging.getLogger("trt_deform")


@dataclass
class Report:
    """Figures are from 0 to 1, and None where there is no box to find."""

    images: int
    figures: dict[str, float | None]
    #: For each class, its number of true `boxes` and its figures.
    classes: dict[str, dict[str, float | None]]
    #: The classes that have true boxes and that the model lacks. They are in no figure.
    unmatched: list[str]
    agreement: dict[str, float | None] = field(default_factory=dict)

    def to_dict(self) -> dict[str, object]:
        return {
            "version": VERSION,
            **self.figures,
            "images": self.images,
            "classes": self.classes,
            "unmatched_classes": self.unmatched,
            **({"agreement": self.agreement} if self.agreement else {}),
        }


def detect(detector: Detector, paths: Sequence[Path], listed: Sequence[Picture] = ()) -> Dataset:
    """The detections in each file, with a progress bar. `listed` has the sizes to expect."""
    metric.library("pycocotools.cocoeval")  # before the wait, not after it
    interval = 0.1 if sys.stderr.isatty() else 15
    bar = metric.library("tqdm").tqdm(paths, detector.path.name, unit="image", mininterval=interval)
    pictures = []
    with bar:
        for index, path in enumerate(bar):
            frame = pairing.frame_of(path, listed[index].size if listed else None)
            found = detector(detector.ordered(frame))
            boxes = coco.boxes_of(found.boxes.tolist(), found.scores.tolist(), found.names)
            pictures.append(Picture(str(path), (frame.shape[0], frame.shape[1]), boxes))
    seen = (box.name for picture in pictures for box in picture.boxes)
    return Dataset(pictures, list(dict.fromkeys([*detector.classes, *seen])), detections=True)


def accuracy(detector: Detector, paths: Sequence[Path], labelled: Dataset) -> Report:
    """`paths` has the file of each of `labelled`'s pictures."""
    true = [picture.boxes for picture in labelled.pictures]
    if not any(true):
        raise InputError("The annotations have no box.", "Name a file with labelled images.")
    if detector.description and detector.description.threshold > 0.05:
        _log.warning(
            "%s leaves out scores up to %g, which lowers its mAP.",
            detector.path,
            detector.description.threshold,
        )
    names, unmatched = _classes(detector, labelled.classes, true)
    found = _renamed(detect(detector, paths, labelled.pictures), names)
    return _report(true, found, names, unmatched, metric.COCO_LIMIT)[0]


def agreement(
    detector: Detector, paths: Sequence[Path], reference: Dataset, threshold: float
) -> Report:
    """As `accuracy`, with the reference's detections that score `threshold` as the truth."""

    def counts(box: Box) -> bool:  # a box of no area overlaps nothing, not even its copy
        return (box.score or 0) >= threshold and box.area > 0

    true = [list(filter(counts, picture.boxes)) for picture in reference.pictures]
    if not any(true):
        raise InputError(
            f"The reference finds nothing that scores {threshold:g} or more.",
            "Use images that show its classes, or a lower --threshold.",
        )
    names, unmatched = _classes(detector, reference.classes, true)
    found = _renamed(detect(detector, paths, reference.pictures), names)
    found = [[box for box in boxes if box.area > 0] for boxes in found]
    report, scores = _report(true, found, names, unmatched, max(map(len, [*found, *true])))
    pairs = list(scores.pairs())
    changes = [abs((theirs.score or 0) - (ours.score or 0)) for theirs, ours in pairs]
    sure = sum(counts(box) for boxes in found for box in boxes)
    report.agreement = {
        "threshold": threshold,
        "boxes": sum(map(len, true)),
        "matched": len(pairs),
        "extra": sure - sum(counts(ours) for _, ours in pairs),
        "mean_iou": metric.mean([metric.overlap(*pair) for pair in pairs]),
        "mean_score_change": metric.mean(changes),
        "max_score_change": round(max(changes), 6) if changes else None,
    }
    return report


def _classes(
    detector: Detector, listed: Sequence[str], true: Sequence[Sequence[Box]]
) -> tuple[dict[str, str], list[str]]:
    """The listed name of each of the model's classes, and the names with boxes that it lacks."""
    used = {box.name for boxes in true for box in boxes}
    own = detector.classes or [name for name in listed if name.isdecimal()]
    # A spelling that has boxes comes first: Roboflow adds an empty category above the real ones.
    names = {
        **pairing.class_names(own, [name for name in listed if name not in used]),
        **pairing.class_names(own, [name for name in listed if name in used]),
    }
    unmatched = [name for name in listed if name in used - set(names.values())]
    if len(unmatched) == len(used):
        raise InputError(
            f"No class matches by name. The boxes are of {pairing.some(unmatched)}; "
            f"{detector.path} has {pairing.some(own) or 'no names'}.",
            "Give the model's classes these names, in the order of its labels: `--classes a,b,c`.",
        )
    if unmatched:
        spare = [name for name in own if name not in names]
        _log.warning(
            "%s has no class named %s. Those boxes are left out of every figure.%s",
            detector.path,
            ", ".join(unmatched),
            f" If it calls them {pairing.some(spare)}, give --classes." * bool(spare),
        )
    order = {name: index for index, name in enumerate(own)}
    return dict(sorted(names.items(), key=lambda item: order[item[0]])), unmatched


def _renamed(found: Dataset, names: Mapping[str, str]) -> list[list[Box]]:
    return [
        [box._replace(name=names[box.name]) for box in picture.boxes if box.name in names]
        for picture in found.pictures
    ]


def _report(
    true: Sequence[Sequence[Box]],
    found: Sequence[Sequence[Box]],
    names: Mapping[str, str],
    unmatched: list[str],
    limit: int,
) -> tuple[Report, metric.Scores]:
    classes = list(dict.fromkeys(names.values()))
    scores = metric.Scores(true, found, classes, limit)
    boxes = Counter(box.name for boxes in true for box in boxes if not box.crowd)
    rows = {name: {"boxes": boxes[name], **scores.figures(name)} for name in classes}
    return Report(len(true), scores.figures(), rows, unmatched), scores
