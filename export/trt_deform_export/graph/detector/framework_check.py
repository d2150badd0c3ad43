"""Checking a whole detector against the prediction of the framework that its model comes from."""

from __future__ import annotations

from typing import Callable

import numpy as np

from trt_deform.comparison.detections import Rows
from trt_deform.formats.detector import EMBEDDINGS, KEYPOINTS, MASK_OUTPUTS, OUTPUTS, Description
from trt_deform.formats.frames import nearest
from trt_deform.formats.shapes import spell
from trt_deform.operators.arithmetic import overlaps

from . import probing, reference
from .heads import Arrays, Head
from .source import MASKS, CheckFrame, Prediction

#: Of a score, and of the frame's side for a box. Both sides compute in FP32 on the same input.
_TOLERANCE = 2e-3
#: The share of rows that rounding may decide the other way, in a top-k or in NMS.
_UNDECIDED = 0.05
#: Ties are looked for among this many of the best boxes, and with NMS no others are compared.
_COMPARED = 1024
#: The mean difference of two inputs, in grey levels; rounding to bytes gives up to a half.
_MEAN_ROUNDING = 0.6
#: This many of the framework's best rows are looked for; and each among at most that many ties.
_BEST, _TIES = 20, 100
#: The share of two masks' union that they may differ in, and a few pixels for a small one.
_MASK_ERROR, _PIXELS = 0.02, 2

#: What comes with one of the detector's candidates, given its number.
_Extras = Callable[[int], Arrays]


def frames_like(picture: np.ndarray, config: Description) -> list[np.ndarray]:
    """A frame that is wider than the network's input, and one that is narrower.

    Each is exactly twice its resized size, so that no framework's floating point makes it a pixel
    smaller. The noise shows a wrong filter on a plain picture too.
    """
    height, width = config.fit or config.size
    narrow = max(int(0.7 * width), 1)
    sizes = (max(int(0.6 * height), 1), width), (height, max(narrow, height * (height < width)))
    frames, random = [], np.random.default_rng(0)
    for size in sizes:
        frame = nearest(picture, [2 * side for side in size])
        frame = frame + random.integers(-16, 17, frame.shape, np.int16)
        frames.append(frame.clip(0, 255).astype(np.uint8))
    return frames


def difference(check: CheckFrame, theirs: Prediction, head: Head, outputs: Arrays) -> str:
    """How the detector differs from the framework's prediction, in words; empty if it does not."""
    if theirs.image is not None and (fault := _of_inputs(check, np.asarray(theirs.image))):
        return fault
    if theirs.rows is None:
        return ""
    rows = Rows(*(np.asarray(part, np.float64) for part in theirs.rows))
    offered = reference.candidates(outputs, head, check.frame, check.config)
    size = check.frame.shape[:2]

    def extras(candidate: int) -> dict[str, np.ndarray]:
        row, box = offered.rows[candidate, None], offered.boxes[candidate, None]
        found = reference.following(outputs, head, check.frame, check.config, row)
        if check.config.masks:
            coefficients, prototypes = (found[name] for name in MASK_OUTPUTS)
            found[MASKS] = check.config.masks_of(coefficients, prototypes, box, size)
        return found

    ours, kept = Rows(*offered[:3]), rows.at(rows.scores > check.config.threshold)
    found = reference.postprocess(outputs, head, check.frame, check.config)
    faults = (
        _of_extra(name, np.asarray(getattr(theirs, name)), rows, ours, extras, check)
        for name in compared(theirs, head)
    )
    return _of_boxes(kept, found, ours, extras, check) or next(filter(None, faults), "")


def compared(theirs: Prediction, head: Head) -> list[str]:
    """What both the framework and the detector give with a box."""
    names = MASKS, KEYPOINTS, EMBEDDINGS
    return [name for name in names if name in head.extras and getattr(theirs, name) is not None]


def _of_inputs(check: CheckFrame, theirs: np.ndarray) -> str:
    config = check.config
    start, inner, _ = np.reshape(reference.placement(check.frame, config), (3, 2))
    if not np.array_equal(np.clip(theirs.shape[1:], start + inner, config.size), theirs.shape[1:]):
        return f"its input to the network is {theirs.shape[1]}x{theirs.shape[2]}"
    levels = probing.grey_levels(check.image[0], theirs, config)
    if levels.max() <= probing.ROUNDING and levels.mean() <= _MEAN_ROUNDING:
        return ""
    return f"the inputs to the network differ by up to {levels.max():.1f} grey levels"


def _of_boxes(theirs: Rows, found: Arrays, every: Rows, extras: _Extras, check: CheckFrame) -> str:
    config, frame = check.config, check.frame
    ours = Rows(*(found[name][0, : found["count"].item()] for name in OUTPUTS[:3]))
    theirs, offered = (x.at(np.argsort(-x.scores, kind="stable")) for x in (theirs, every))
    floor = _decided_above(ours, offered, config) * (1 + _TOLERANCE)
    for rows, others, text in (
        # Where scores tie, each side may choose other boxes, but only among the candidates.
        (theirs.at(slice(_BEST)), offered, "it has a box that the detector lacks"),
        (theirs.at(theirs.scores > floor), ours, "it has a box that the detector drops"),
        (ours.at(ours.scores > floor), theirs, "it drops a box that the detector keeps"),
    ):
        lone = [n for n in range(len(rows.scores)) if not len(_alike(rows, n, others, frame))]
        if others is theirs and config.masks and config.masks.drop_empty:  # as the runner does
            lone = [n for n in lone if extras(_alike(rows, n, every, frame)[0])[MASKS].any()]
        if len(lone) > _UNDECIDED * len(rows.scores):
            return f"{text}: {rows.spell(lone[0])}; {len(lone)} in all"
    return ""


def _of_extra(
    name: str, values: np.ndarray, theirs: Rows, offered: Rows, extras: _Extras, check: CheckFrame
) -> str:
    """`values` belong to the first of their rows."""
    best = np.argsort(-theirs.scores[: len(values)], kind="stable")[:_BEST]
    best, wrong = best[theirs.scores[best] > check.config.threshold], 0
    for row in best:
        faults = []
        for candidate in _alike(theirs, row, offered, check.frame)[:_TIES]:
            faults.append(_fault(name, extras(candidate)[name][0], values[row]))
            if not faults[-1]:
                break
        wrong += bool(faults and faults[-1])
        if wrong > _UNDECIDED * len(best):
            return f"its {name} {faults[0]}, at the box with {theirs.spell(row)}"
    return ""


def _fault(name: str, ours: np.ndarray, theirs: np.ndarray) -> str:
    if name == KEYPOINTS and theirs.shape[1:] == (2,):
        ours = ours[:, :2]
    if ours.shape != theirs.shape:
        return f"are {spell(theirs.shape)} and not {spell(ours.shape)}"
    if name == MASKS:
        union, apart = (ours | (theirs != 0)).sum(), (ours != (theirs != 0)).sum()
        fits = apart <= max(_MASK_ERROR * union, _PIXELS)
        return "" if fits else f"overlap the detector's by only {1 - apart / union:.2f}"
    if name == KEYPOINTS:
        if not (apart := np.linalg.norm((ours - theirs)[:, :2], axis=1).max()) <= 1:
            return f"are {apart:.1f} pixels from the detector's"
        ours, theirs = ours[:, 2:], theirs[:, 2:]
    fits = np.linalg.norm(ours - theirs) <= _TOLERANCE * np.linalg.norm(theirs)
    return "" if fits else f"have other {'confidences' if name == KEYPOINTS else 'values'}"


def _decided_above(ours: Rows, offered: Rows, config: Description) -> float:
    """The score above which neither a limit on rows nor a tie decides whether a box is kept."""
    limits = [config.threshold, *ours.scores[config.max_detections - 1 :]]
    if config.iou is not None:
        best = offered.at(slice(_COMPARED))
        rivals = (overlaps(best.boxes, best.boxes) > 0) & (best.labels[:, None] == best.labels)
        tied = np.triu(rivals & np.isclose(best.scores[:, None], best.scores, 1e-6, 0), 1)
        limits += [*best.scores[tied.any(1)][:1], *offered.scores[_COMPARED:][:1]]
    return float(max(limits))


def _alike(rows: Rows, row: int, others: Rows, frame: np.ndarray) -> np.ndarray:
    """The numbers of the `others` that may be this row, the nearest first."""
    box, score, label = (part[row] for part in rows)
    changed = abs(others.scores - score)
    alike = np.flatnonzero((others.labels == label) & (changed <= _TOLERANCE * score))
    moved = (abs(others.boxes[alike] - box) / np.tile(frame.shape[1::-1], 2)).max(1)
    order = np.argsort(moved + changed[alike] / (score or 1), kind="stable")
    return np.asarray(alike[order][moved[order] <= _TOLERANCE])
