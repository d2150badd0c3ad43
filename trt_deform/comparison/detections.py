"""Compares a whole detector's boxes with the reference's; docs/detection.md gives the rules."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Mapping, NamedTuple

import numpy as np

from trt_deform.formats.detector import OUTPUTS, PROTOTYPES, Description
from trt_deform.formats.frames import sizes_in
from trt_deform.formats.orders import best_rows
from trt_deform.operators.arithmetic import overlaps

from . import drift, extras, masks
from .matching import closest_first

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from trt_deform.formats.examples import Case

#: A row may be off by this many tolerances, and one of the best rows by that many.
_ROW_SLACK, _BEST_SLACK = 5.0, 2.5
#: A box is judged on its own sides, but on at least this share of the frame's.
_LEAST_SIDE = 0.1
#: Two peaks are neighbours if their centres are this close, in the network's pixels.
_NEIGHBOURS = 12
#: Quantization can halve or double a score below this share of the best, and move its box.
_FAINT = 0.1


class Rows(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def at(self, index: np.ndarray | slice) -> Rows:
        return Rows(*(part[index] for part in self))

    def spell(self, row: int) -> str:
        box = ", ".join(f"{value:.1f}" for value in self.boxes[row])
        return f"label {self.labels[row]:.0f}, {self.scores[row]:.3f}, ({box})"


def judge(
    actual: Mapping[str, ArrayLike], case: Case, detector: Description, tolerance: float
) -> list[tuple[str, float, str]]:
    """Outputs' names, each with its error and a remark. Of a batch, the worst frame's."""
    got = {name: np.asarray(actual[name], np.float64) for name in OUTPUTS if name in actual}
    further = {n: case.outputs[n] for n in detector.outputs[len(OUTPUTS) :] if n in case.outputs}
    got.update((name, np.asarray(actual[name])) for name in further if name in actual)
    if faults := _misshapen(got, case.outputs) or extras.misshapen(got, further):
        return [(name, math.inf, fault) for name, fault in faults.items()]
    sizes, judged = sizes_in(case.inputs).clip(1), []  # an empty slot has a size of 0
    noisy = case.int8 or 0 < case.fp16_tolerance <= tolerance
    for slot, size in enumerate(sizes):
        ours, theirs = ({n: each[n][slot] for n in got} for each in (got, case.outputs))
        found = _judge_frame(ours, theirs, size[::-1], detector, tolerance, noisy)
        where = f" (frame {slot} of the batch)" * (len(sizes) > 1)
        judged.append(
            [
                (name, error, (text + where * bool(text or error > tolerance)).lstrip())
                for name, error, text in found
            ]
        )
    return max(judged, key=lambda found: max(error for _, error, _ in found))


def _judge_frame(
    got: Mapping[str, np.ndarray],
    want: Mapping[str, np.ndarray],
    extent: np.ndarray,
    detector: Description,
    tolerance: float,
    noisy: bool,
) -> list[tuple[str, float, str]]:
    if faults := _malformed(got, detector):
        return [(name, math.inf, fault) for name, fault in faults.items()]
    ours, theirs = _rows(got), _rows(want)
    sides = np.maximum(theirs.boxes[:, 2:] - theirs.boxes[:, :2], _LEAST_SIDE * extent)
    further = extras.of_frame(got, want, sides, extent, detector)
    for each in further:
        for values, whose in ((each.got, ""), (each.want, " in the reference")):
            if not np.isfinite(values).all():
                return [(each.name, math.inf, f"has NaN or an infinity{whose}")]
    usual = math.sqrt((theirs.scores**2).sum() / max(len(theirs.scores), 1))
    steps = abs(theirs.boxes[:, None] - ours.boxes)
    if detector.masks and detector.masks.bounds and PROTOTYPES in want:
        leeway = masks.leeway(further[0].want, extent[::-1], detector, tolerance)
        steps = (steps - leeway[:, None]).clip(0)
    # Each is [reference's row, other row].
    moved = (steps / np.tile(sides, 2)[:, None]).max(2)
    changed = abs(theirs.scores[:, None] - ours.scores) / np.maximum(theirs.scores, usual)[:, None]
    ranks = np.arange(len(theirs.scores))
    slack = np.where(ranks < best_rows(len(ranks)), _BEST_SLACK, _ROW_SLACK)
    apart = np.maximum(moved, changed)
    fits = (theirs.labels[:, None] == ours.labels) & (apart <= tolerance * slack[:, None])
    # Rows with much the same box and score are told apart by what comes with them.
    apart = apart + sum(each.distances() for each in further if fits.any())
    partner = closest_first(np.where(fits, apart, 1 + len(further) + _ROW_SLACK * tolerance))
    paired = np.array([row for row in ranks if partner[row] >= 0 and fits[row, partner[row]]], int)
    pairs = paired, partner[paired]

    full = len(ranks) == len(want["scores"])
    edge = (theirs.scores[-1] if full else detector.threshold) * (1 + _ROW_SLACK * tolerance)
    faint = _FAINT * theirs.scores.max(initial=0) * noisy
    edge = max(edge, faint * (1 + _ROW_SLACK * tolerance))
    lone = 0
    for rows, others, taken, text in (
        (theirs, ours, pairs[0], "lacks row {}"),
        (ours, theirs, pairs[1], "has a row {} that the reference lacks"),
    ):
        left = np.setdiff1d(np.arange(len(rows.scores)), taken)
        lone = max(lone, len(left))
        left = left[rows.scores[left] > edge]
        tied = _tied(rows.at(left), others, detector, extent, tolerance)
        spare, unexplained = len(ranks) // 10, left[~tied]
        if len(unexplained) > spare or (unexplained < best_rows(len(ranks))).any():
            return [("boxes", math.inf, _name(text, rows, unexplained))]
        if tied.sum() > max(spare, 1):
            return [("boxes", math.inf, _name(text, rows, left))]
    clear, paired = (theirs.scores > faint).sum(), paired[theirs.scores[paired] > faint]
    pairs = paired, partner[paired]
    if clear >= 10 and len(paired) < clear / 2:  # the edge cannot excuse most of them
        return [("boxes", math.inf, f"has only {len(paired)} of the reference's {clear} rows")]
    boxes, scores = (
        math.sqrt((errors[pairs] ** 2).sum() / max(len(paired), 1)) / _chance(len(paired))
        for errors in (moved, changed)
    )
    remark = f"(rows without a partner: {lone})" if lone else ""
    found = [(boxes, remark), (scores, ""), (0.0, ""), (0.0, "")]
    if noisy and len(paired):
        shifts = (ours.boxes[pairs[1]] - theirs.boxes[paired]) / np.tile(sides[paired], 2)
        drifts = _drifts(shifts, theirs.scores[paired], ours.scores[pairs[1]], tolerance)
        for index, (error, text) in enumerate(drifts):
            if error > found[index][0]:
                found[index] = error, text if error > tolerance else found[index][1]
    results = [(name, *each) for name, each in zip(OUTPUTS, found)]
    chooses = detector.iou is not None or detector.head == "centernet"
    rivals = _Rivals(
        theirs.scores[paired] <= edge, chooses & (moved[pairs] > tolerance / 2), len(ranks)
    )
    return results + [
        (each.name, *_judge_extra(each, pairs, slack[paired], rivals, tolerance, noisy))
        for each in further
    ]


class _Rivals(NamedTuple):
    """The pairs that may be of two queries, anchors or cells which have much the same box."""

    near_the_cut: np.ndarray
    #: Whether NMS or a peak may have gone the other way, which moves the box.
    tied: np.ndarray
    #: The reference's number of rows.
    rows: int

    def excused(self, wrong: np.ndarray, ranks: np.ndarray) -> bool:
        """Whether as many rows could lack a partner."""
        if np.sum(wrong & self.near_the_cut) <= len(wrong) / 2:
            wrong = wrong & ~self.near_the_cut
        spare, others = self.rows // 10, ranks[wrong & ~self.tied]
        few = len(others) <= spare and np.sum(wrong & self.tied) <= max(spare, 1)
        return bool(few and (others >= best_rows(self.rows)).all())


def _judge_extra(
    extra: extras.Extra,
    pairs: extras.Pairs,
    slack: np.ndarray,
    rivals: _Rivals,
    tolerance: float,
    noisy: bool,
) -> tuple[float, str]:
    if not len(slack):
        return 0.0, ""
    errors = extra.errors(pairs)
    wrong, worst = errors > slack * tolerance, (errors / slack).argmax()
    text = f"of row {pairs[0][worst]} are off by {errors[worst]:.1%}"
    if not rivals.excused(wrong, pairs[0]):
        more = f", and those of {wrong.sum() - 1} more" * bool(wrong.sum() > 1)
        return float(errors[worst] / slack[worst]), text + more
    remark = f"(rows that may be another query's: {wrong.sum()})" * bool(wrong.any())
    if wrong.all():
        return 0.0, remark
    usual = math.sqrt(np.mean(errors[~wrong] ** 2))
    error, text = max(
        (usual / _chance(np.sum(~wrong)), f"are off by {usual:.1%}"),
        extra.together((pairs[0][~wrong], pairs[1][~wrong]), tolerance, noisy),
    )
    return error, text if error > tolerance else remark


def _chance(rows: int) -> float:
    """The mean of a few rows is as uncertain as one row."""
    return 1 + (_BEST_SLACK - 1) / math.sqrt(max(rows, 1))


def _drifts(
    shifts: np.ndarray, want: np.ndarray, got: np.ndarray, tolerance: float
) -> list[tuple[float, str]]:
    """Of the paired boxes, which moved by `shifts` of their sides, and of their scores."""
    # A tied peak moves one box far and a fault moves them all, so the median tells them apart.
    shift = float(abs(np.median(shifts, 0)).max())
    gain = drift.gain(want, got - want, (0,)).item()
    return [
        drift.of_places(shift, len(shifts), tolerance),
        (float(drift.as_error(gain, tolerance)), f"are scaled by {(2 + gain) / (2 - gain):.2f}"),
    ]


def _name(text: str, rows: Rows, lone: np.ndarray) -> str:
    more = f", and {len(lone) - 1} more" if len(lone) > 1 else ""
    return f"{text.format(lone[0])}: {rows.spell(lone[0])}{more}"


def _rows(outputs: Mapping[str, np.ndarray]) -> Rows:
    count = int(outputs["count"].item())
    return Rows(*(np.asarray(outputs[name][:count], np.float64) for name in OUTPUTS[:3]))


def _misshapen(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> dict[str, str]:
    faults = {}
    for name in OUTPUTS:
        if name not in got:
            faults[name] = "is missing"
        elif got[name].shape != want[name].shape:
            faults[name] = f"has shape {got[name].shape}, expected {want[name].shape}"
        elif not np.isfinite(got[name]).all():
            faults[name] = "has NaN or an infinity"
    return faults


def _malformed(got: Mapping[str, np.ndarray], detector: Description) -> dict[str, str]:
    scores, count = got["scores"], got["count"].item()
    if count != np.count_nonzero(scores):
        return {"count": f"is {count:g}, but {np.count_nonzero(scores)} rows have a score"}
    if (np.diff(scores) > 0).any() or (scores[: int(count)] < 0.99 * detector.threshold).any():
        return {"scores": "are not best first, or not above the threshold"}
    return {n: "is not zero after the last row" for n in OUTPUTS[:3] if got[n][int(count) :].any()}


def _tied(
    rows: Rows, others: Rows, detector: Description, extent: np.ndarray, tolerance: float
) -> np.ndarray:
    """Which of `rows` the other side may lack because it settled a close choice the other way."""
    kin = rows.labels[:, None] == others.labels
    lead = others.scores / rows.scores[:, None] - 1
    level = abs(lead) <= tolerance
    close = np.zeros(kin.shape, bool)
    if detector.head == "centernet":
        shrink = np.array(detector.size[::-1]) / extent
        shrink = shrink if detector.resize == "stretch" else shrink.min()
        steps = rows.boxes[:, None] - others.boxes
        close |= level & (abs(steps[..., :2] + steps[..., 2:]) / 2 * shrink <= _NEIGHBOURS).all(2)
    if detector.iou is not None:
        # A box on the other side won a tie with this one, or overlaps it by about the limit.
        excess = overlaps(rows.boxes, others.boxes) - detector.iou
        margin = _BEST_SLACK * tolerance
        close |= (level & (excess > -margin)) | ((lead > 0) & (abs(excess) <= margin))
    return np.asarray((kin & close).any(1))
