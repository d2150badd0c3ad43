"""What comes with a box, compared for one frame's paired rows; docs/checks.md has the rules."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Mapping, Tuple

import numpy as np

from trt_deform.formats.detector import COEFFICIENTS, KEYPOINTS, PROTOTYPES, Description

from . import drift, masks
from .judging import Expected

#: The reference's rows, and the other side's row for each.
Pairs = Tuple[np.ndarray, np.ndarray]
#: Rows are told apart by up to this many of their values.
_SAMPLED = 1024


class Extra(ABC):
    """One thing that each detection has, on both sides: arrays [rows, ...]."""

    def __init__(self, name: str, want: np.ndarray, got: np.ndarray) -> None:
        self.name, self.want, self.got = name, want, got

    def distances(self) -> np.ndarray:
        """[reference's row, other row], from 0 for equal rows to at most 1."""
        step = -(-self.want[0].size // _SAMPLED) | 1
        want, got = (x.reshape(len(x), -1)[:, ::step].astype(float) for x in (self.want, self.got))
        squares = (want**2).sum(1)[:, None] + (got**2).sum(1)
        return np.asarray(np.sqrt((0.5 - want @ got.T / np.maximum(squares, 1e-30)).clip(0)))

    @abstractmethod
    def errors(self, pairs: Pairs) -> np.ndarray:
        """Each pair's relative error."""

    @abstractmethod
    def together(self, pairs: Pairs, tolerance: float, noisy: bool) -> tuple[float, str]:
        """An error that only shows in many pairs, and what it is."""


class _Masks(Extra):
    def __init__(self, want: np.ndarray, got: np.ndarray, seen: np.ndarray) -> None:
        super().__init__("masks", want, got)
        self._seen = seen

    def errors(self, pairs: Pairs) -> np.ndarray:
        return masks.errors(self.want[pairs[0]], self.got[pairs[1]], self._seen[pairs[0]])

    def together(self, pairs: Pairs, tolerance: float, noisy: bool) -> tuple[float, str]:
        if not noisy:
            return 0.0, ""
        each = masks.growth(self.want[pairs[0]], self.got[pairs[1]], self._seen[pairs[0]])
        growth = float(np.median(each))
        error = float(drift.as_error(growth, tolerance)) / (1 + len(each) ** -0.5)
        return error, f"have {growth:+.1%} of area"


class _Keypoints(Extra):
    """A point is judged as its box's corners are, on the box's sides."""

    def __init__(self, want: np.ndarray, got: np.ndarray, sides: np.ndarray, snaps: bool) -> None:
        super().__init__(KEYPOINTS, want, got)
        self._sides = np.maximum(sides, np.ptp(want[..., :2], axis=1))[:, None]
        # A tenth of the points may jump where a head moves them to the nearest peak of a map.
        self._jumps = min(math.ceil(want.shape[1] / 10), want.shape[1] - 1) * snaps

    def _changes(self, pairs: Pairs) -> np.ndarray:
        changes = self.got[pairs[1]] - self.want[pairs[0]]
        changes[..., :2] /= self._sides[pairs[0]]
        changes[..., 2] /= np.maximum(abs(self.want[pairs[0], :, 2]), 1)
        return np.asarray(changes)

    def errors(self, pairs: Pairs) -> np.ndarray:
        return np.asarray(np.sort(abs(self._changes(pairs)).max(2))[:, -1 - self._jumps])

    def together(self, pairs: Pairs, tolerance: float, noisy: bool) -> tuple[float, str]:
        if not noisy:
            return 0.0, ""
        changes = self._changes(pairs)
        shift = float(abs(np.median(changes[..., :2], (0, 1))).max())
        return drift.of_places(shift, len(changes), tolerance)


class _Values(Extra):
    def errors(self, pairs: Pairs) -> np.ndarray:
        want, got = self.want[pairs[0]], self.got[pairs[1]]
        own, change = ((x.reshape(len(x), -1) ** 2).mean(1) for x in (want, got - want))
        return np.asarray(np.sqrt(change / np.maximum(own, max(own.mean(), 1e-6))))

    def together(self, pairs: Pairs, tolerance: float, noisy: bool) -> tuple[float, str]:
        """As any other output's, whose columns may each have their own scale."""
        expected = Expected(self.want[pairs[0]][None], 0, [1], noisy)
        error, where, _ = expected.judge(self.got[pairs[1]][None], tolerance)
        return error, f"at {where.replace('image 0, ', '').replace('row', 'pair')}"


def misshapen(got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Of a batch's outputs in `want`. The masks' factors may have another number of channels."""
    faults = {}
    for name in want:
        shape = list(want[name].shape)
        if name in (COEFFICIENTS, PROTOTYPES) and COEFFICIENTS in got and len(shape) > 2:
            shape[2 if name == COEFFICIENTS else 1] = (0, *got[COEFFICIENTS].shape)[-1]
        if name not in got:
            faults[name] = "is missing"
        elif got[name].shape != tuple(shape):
            faults[name] = f"has shape {got[name].shape}, expected {tuple(shape)}"
    return faults


def of_frame(
    got: Mapping[str, np.ndarray],
    want: Mapping[str, np.ndarray],
    sides: np.ndarray,
    extent: np.ndarray,
    detector: Description,
) -> list[Extra]:
    """`sides` are those on which the reference's boxes are judged; `extent` is (width, height)."""
    counts = [int(outputs["count"].item()) for outputs in (want, got)]
    found: list[Extra] = []
    if detector.masks and PROTOTYPES in want:
        with np.errstate(invalid="ignore", over="ignore"):
            theirs, ours = (masks.logits_of(x, n, detector) for x, n in zip((want, got), counts))
        boxes = want["boxes"][: counts[0]]
        seen = masks.seen_cells(boxes, theirs.shape[1:], extent[::-1], detector)
        found.append(_Masks(theirs, ours, seen))
    for name in filter(want.__contains__, detector.extras):
        theirs, ours = (np.asarray(x[name][:n], float) for x, n in zip((want, got), counts))
        if name == KEYPOINTS:
            found.append(_Keypoints(theirs, ours, sides, detector.head == "centernet"))
        else:
            found.append(_Values(name, theirs, ours))
    return found
