"""Checking a whole detector against the prediction of the framework that its model comes from."""

from __future__ import annotations

import numpy as np

from trt_deform.comparison.detections import Rows
from trt_deform.formats.detector import OUTPUTS, Description
from trt_deform.formats.frames import nearest
from trt_deform.operators.arithmetic import overlaps

from . import probing, reference
from .heads import Arrays, Head
from .source import CheckFrame, Prediction

#: Of a score, and of the frame's side for a box. Both sides compute in FP32 on the same input.
_TOLERANCE = 2e-3
#: The share of rows that rounding may decide the other way, in a top-k or in NMS.
_UNDECIDED = 0.05
#: Ties are looked for among this many of the best boxes, and with NMS no others are compared.
_COMPARED = 1024
#: The mean difference of two inputs, in grey levels; rounding to bytes gives up to a half.
_MEAN_ROUNDING = 0.6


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


def difference(check: CheckFrame, theirs: Prediction, head: Head) -> str:
    """How the detector differs from the framework's prediction, in words; empty if it does not."""
    if theirs.image is not None and (fault := _of_inputs(check, np.asarray(theirs.image))):
        return fault
    if theirs.rows is None:
        return ""
    rows = Rows(*(np.asarray(part, np.float64) for part in theirs.rows))
    outputs = dict(zip(head.outputs, check.outputs))
    return _of_boxes(rows.at(rows.scores > check.config.threshold), outputs, head, check)


def _of_inputs(check: CheckFrame, theirs: np.ndarray) -> str:
    config = check.config
    start, inner, _ = np.reshape(reference.placement(check.frame, config), (3, 2))
    if not np.array_equal(np.clip(theirs.shape[1:], start + inner, config.size), theirs.shape[1:]):
        return f"its input to the network is {theirs.shape[1]}x{theirs.shape[2]}"
    levels = probing.grey_levels(check.image[0], theirs, config)
    if levels.max() <= probing.ROUNDING and levels.mean() <= _MEAN_ROUNDING:
        return ""
    return f"the inputs to the network differ by up to {levels.max():.1f} grey levels"


def _of_boxes(theirs: Rows, outputs: Arrays, head: Head, check: CheckFrame) -> str:
    config, frame = check.config, check.frame
    found = reference.postprocess(outputs, head, frame, config)
    ours = Rows(*(found[name][0, : found["count"].item()] for name in OUTPUTS[:3]))
    offered = Rows(*reference.candidates(outputs, head, frame, config))
    theirs, offered = (x.at(np.argsort(-x.scores, kind="stable")) for x in (theirs, offered))
    floor = _decided_above(ours, offered, config) * (1 + _TOLERANCE)
    for rows, others, text in (
        # Where scores tie, each side may choose other boxes, but only among the candidates.
        (theirs.at(slice(20)), offered, "it has a box that the detector lacks"),
        (theirs.at(theirs.scores > floor), ours, "it has a box that the detector drops"),
        (ours.at(ours.scores > floor), theirs, "it drops a box that the detector keeps"),
    ):
        lone = [n for n in range(len(rows.scores)) if not _is_among(rows, n, others, frame)]
        if len(lone) > _UNDECIDED * len(rows.scores):
            return f"{text}: {rows.spell(lone[0])}; {len(lone)} in all"
    return ""


def _decided_above(ours: Rows, offered: Rows, config: Description) -> float:
    """The score above which neither a limit on rows nor a tie decides whether a box is kept."""
    limits = [config.threshold, *ours.scores[config.max_detections - 1 :]]
    if config.iou is not None:
        best = offered.at(slice(_COMPARED))
        rivals = (overlaps(best.boxes, best.boxes) > 0) & (best.labels[:, None] == best.labels)
        tied = np.triu(rivals & np.isclose(best.scores[:, None], best.scores, 1e-6, 0), 1)
        limits += [*best.scores[tied.any(1)][:1], *offered.scores[_COMPARED:][:1]]
    return float(max(limits))


def _is_among(rows: Rows, row: int, others: Rows, frame: np.ndarray) -> bool:
    box, score, label = (part[row] for part in rows)
    alike = (others.labels == label) & (abs(others.scores - score) <= _TOLERANCE * score)
    moved = abs(others.boxes[alike] - box) / np.tile(frame.shape[1::-1], 2)
    return bool((moved <= _TOLERANCE).all(1).any())
