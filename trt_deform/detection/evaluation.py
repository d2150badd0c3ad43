"""How right a detector is on labelled images, and how well it agrees with another."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.coco import Box, Dataset
from trt_deform.formats.detector import KEYPOINTS

from . import box_forms, metric, pairing, parts
from .detector import Detector
from .finding import Saved, detect
from .labels import Labelled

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
    #: The same figures for "masks" and "keypoints", where both sides have them.
    parts: dict[str, Report] = field(default_factory=dict)
    #: What was taken for granted, or not measured.
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, object]:
        return {
            "version": VERSION,
            **self.figures,
            "images": self.images,
            "classes": self.classes,
            "unmatched_classes": self.unmatched,
            **{name: {**p.figures, "classes": p.classes} for name, p in self.parts.items()},
            **({"notes": self.notes} if self.notes else {}),
            **(
                {"agreement": self.agreement} if self.agreement else {"threshold": self.least_score}
            ),
        }


def accuracy(detector: Detector | Saved, given: Labelled) -> Report:
    if not any(picture.boxes for picture in given.dataset.pictures):
        raise InputError("The annotations have no box.", "Name a file with labelled images.")
    box_forms.check_units(given.dataset.pictures)
    labelled, names, unmatched = _matched(detector, given.dataset)
    paths, labelled = pairing.once(given.paths, labelled)
    found = detect(detector, paths, labelled.pictures, bool(_parts_of(labelled)))
    if given.numbered:
        box_forms.check_order(labelled.pictures, found.pictures)
    found = _renamed(found, names)
    if given.form != "voc":  # which names each number
        box_forms.check_form(labelled.pictures, found.pictures, yolo=given.form == "yolo")
    report, _ = _report(_boxes(labelled), _boxes(found), names, unmatched)
    report.least_score, report.notes = detector.least_score, list(given.notes)
    _add_parts(report, detector, labelled, found, names, sigmas=given.sigmas)
    return report


def agreement(
    detector: Detector | Saved, paths: Sequence[Path], reference: Dataset, threshold: float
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
    own = _renamed(detect(detector, paths, reference.pictures, bool(_parts_of(reference))), names)
    found = [[box for box in boxes if box.area > 0] for boxes in _boxes(own)]
    limit = max(map(len, [*found, *true]))
    report, scores = _report(true, found, names, unmatched, limit)
    _add_parts(report, detector, reference, own, names, limit)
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


def _parts_of(dataset: Dataset) -> set[str]:
    boxes = [box for picture in dataset.pictures for box in picture.boxes]
    has = {"masks": any(b.mask for b in boxes), KEYPOINTS: any(b.keypoints for b in boxes)}
    return {part for part in has if has[part]}


def _add_parts(
    report: Report,
    detector: Detector | Saved,
    truth: Dataset,
    found: Dataset,
    names: Mapping[str, str],
    limit: int | None = None,
    sigmas: Sequence[float] = (),
) -> None:
    """Measure the masks and the keypoints, or note why not."""
    own, sizes = _parts_of(found), [picture.size or (0, 0) for picture in found.pictures]
    if described := detector.description:
        own |= {"masks"} if described.masks else set()
        own |= {KEYPOINTS} & set(described.extras)
    for part in sorted(own - _parts_of(truth)):
        report.notes.append(f"The model's {part} are not measured, as the truth has none.")
    own &= _parts_of(truth)
    if "masks" in own:
        true, ours = (parts.with_masks(side.pictures, sizes) for side in (truth, found))
        if truth.detections:  # an empty mask overlaps nothing, not even its copy
            true, ours = ([[b for b in each if b.area] for each in side] for side in (true, ours))
        report.parts["masks"], _ = _report(true, ours, names, [], limit, "segm")
    if KEYPOINTS in own:
        true, ours = (parts.with_keypoints(side.pictures, sizes) for side in (truth, found))
        theirs, counts = ({len(b.keypoints) for each in s for b in each} for s in (true, ours))
        count, *others = sorted({*theirs, *counts} - {0})
        if others:
            report.notes.append(
                f"Keypoints are not measured, as the model has {pairing.some(counts)} to a box, "
                f"and the truth {pairing.some(sorted(theirs - {0}))}."
            )
            return
        if not sigmas and len(set(sigmas := metric.usual_sigmas(count))) == 1:
            report.notes.append(f"Each keypoint's sigma for OKS was taken to be 1/{count}.")
        # COCO sorts a detection into small, medium or large by the span of its keypoints.
        ours = [[_spanned(box) for box in each if len(box.keypoints)] for each in ours]
        report.parts[KEYPOINTS], _ = _report(true, ours, names, [], limit, KEYPOINTS, sigmas)


def _spanned(box: Box) -> Box:
    return box._replace(area=float(np.ptp(box.keypoints[:, :2], axis=0).prod()))


def _matched(
    detector: Detector | Saved, listed: Dataset
) -> tuple[Dataset, dict[str, str], list[str]]:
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
    """Without the boxes of other names. A detection gets its box's area, and not its mask's."""

    def renamed(box: Box) -> Box:
        area = box.bbox[2] * box.bbox[3] if dataset.detections else box.area
        return box._replace(name=names[box.name], area=area)

    pictures = [
        replace(picture, boxes=[renamed(box) for box in picture.boxes if box.name in names])
        for picture in dataset.pictures
    ]
    return replace(dataset, pictures=pictures)


def _boxes(dataset: Dataset) -> list[list[Box]]:
    return [picture.boxes for picture in dataset.pictures]


def _report(
    true: Sequence[Sequence[Box]],
    found: Sequence[Sequence[Box]],
    names: Mapping[str, str],
    unmatched: list[str],
    limit: int | None = None,
    kind: str = "bbox",
    sigmas: Sequence[float] = (),
) -> tuple[Report, metric.Scores]:
    classes = list(dict.fromkeys(names.values()))
    scores = metric.Scores(true, found, classes, limit, kind, sigmas)
    counted = (box for boxes in true for box in boxes if not box.crowd)
    boxes = Counter(b.name for b in counted if kind != KEYPOINTS or (b.keypoints[:, 2] > 0).any())
    rows = {name: {"boxes": boxes[name], **scores.figures(name)} for name in classes}
    return Report(len(true), scores.figures(), rows, unmatched), scores
