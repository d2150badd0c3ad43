"""How right a detector is on labelled images, and how well it agrees with another."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping, Sequence

from trt_deform.errors import InputError
from trt_deform.formats import coco
from trt_deform.formats.coco import Box, Dataset, Picture

from . import box_forms, metric, pairing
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
    #: The score below which the model gives no box. mAP would count those too.
    least_score: float = 0

    def to_dict(self) -> dict[str, object]:
        return {
            "version": VERSION,
            **self.figures,
            "images": self.images,
            "classes": self.classes,
            "unmatched_classes": self.unmatched,
            **(
                {"agreement": self.agreement} if self.agreement else {"threshold": self.least_score}
            ),
        }


def detect(detector: Detector, paths: Sequence[Path], listed: Sequence[Picture]) -> Dataset:
    """The detections in each file, with a progress bar. `listed` has its page and its size."""
    metric.library("pycocotools.cocoeval")  # before the wait, not after it
    interval = 0.1 if sys.stderr.isatty() else 15
    bar = metric.library("tqdm").tqdm(
        desc=detector.path.name, total=len(paths), unit="image", mininterval=interval
    )
    pictures, entries = [], list(zip(paths, listed))
    with bar:
        for start in range(0, len(entries), detector.batch):
            batch, frames = entries[start : start + detector.batch], []
            for path, picture in batch:
                frame = pairing.frame_of(path, picture)
                frames.append(detector.prepare(detector.ordered(frame), str(path)))
                pictures.append(Picture(str(path), frame.shape[:2], [], picture.frame))
            for picture, found in zip(pictures[start:], detector(frames)):
                picture.boxes = coco.boxes_of(
                    found.boxes.tolist(), found.scores.tolist(), found.names
                )
            bar.update(len(batch))
    seen = (box.name for picture in pictures for box in picture.boxes)
    classes = list(dict.fromkeys([*detector.classes, *seen]))
    return Dataset(pictures, classes, detections=True, threshold=detector.least_score)


def accuracy(detector: Detector, paths: Sequence[Path], labelled: Dataset) -> Report:
    """`paths` has the file of each of `labelled`'s pictures."""
    if not any(picture.boxes for picture in labelled.pictures):
        raise InputError("The annotations have no box.", "Name a file with labelled images.")
    box_forms.check_units(labelled.pictures)
    labelled, names, unmatched = _matched(detector, labelled)
    paths, labelled = pairing.once(paths, labelled)
    found = _renamed(detect(detector, paths, labelled.pictures), names)
    box_forms.check_form(labelled.pictures, found.pictures)
    report, _ = _report(_boxes(labelled), _boxes(found), names, unmatched, metric.COCO_LIMIT)
    report.least_score = detector.least_score
    return report


def agreement(
    detector: Detector, paths: Sequence[Path], reference: Dataset, threshold: float
) -> Report:
    """As `accuracy`, with the reference's detections that score `threshold` as the truth."""

    def counts(box: Box) -> bool:  # a box of no area overlaps nothing, not even its copy
        return (box.score or 0) >= threshold and box.area > 0

    pictures = [replace(p, boxes=list(filter(counts, p.boxes))) for p in reference.pictures]
    if not any(picture.boxes for picture in pictures):
        raise InputError(
            f"The reference finds nothing that scores {threshold:g} or more.",
            "Use images that show its classes, or a lower --threshold.",
        )
    reference, names, unmatched = _matched(detector, replace(reference, pictures=pictures))
    paths, reference = pairing.once(paths, reference)
    true = _boxes(reference)
    found = _boxes(_renamed(detect(detector, paths, reference.pictures), names))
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


def _matched(detector: Detector, listed: Dataset) -> tuple[Dataset, dict[str, str], list[str]]:
    """Join the spellings of each class.

    Returns:
        `listed` with one name for each class; that name for each of the model's classes; and the
        names with boxes that the model lacks.
    """
    own = detector.classes or [name for name in listed.classes if name.isdecimal()]
    spelled = {box.name for boxes in _boxes(listed) for box in boxes}
    # A spelling that has boxes comes first: Roboflow adds an empty category above the real ones.
    joined = pairing.spellings(own, sorted(listed.classes, key=lambda name: name not in spelled))
    names = {name: joined[name] for name in own if name in joined}
    used = dict.fromkeys(joined[name] for name in listed.classes if name in spelled)
    unmatched = [name for name in used if name not in names.values()]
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
    return _renamed(listed, joined), names, unmatched


def _renamed(dataset: Dataset, names: Mapping[str, str]) -> Dataset:
    """Without the boxes of other names."""
    pictures = [
        replace(
            p, boxes=[box._replace(name=names[box.name]) for box in p.boxes if box.name in names]
        )
        for p in dataset.pictures
    ]
    return replace(dataset, pictures=pictures)


def _boxes(dataset: Dataset) -> list[list[Box]]:
    return [picture.boxes for picture in dataset.pictures]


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
