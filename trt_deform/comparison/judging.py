"""The error of one output against its reference, once their rows are in the same order.

docs/checks.md gives the rules.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from . import drift

#: Up to this many columns may each be a different quantity, such as a box, a score and a class.
NARROW = 16
#: Fewer values than this say little about their own scale.
_FEW = 8
#: A column is judged on at least this share of the scale of the image's other columns.
_FLOOR = 0.1
#: And on at least this scale: below it lie FP16's subnormals and what cancellation leaves.
_TINY = 1e-3
#: A single row may be off by this many tolerances, and one of the best rows by that many.
_ROW_SLACK, _BEST_SLACK = 5.0, 2.5
#: And so may one of many channels, whose errors are as large as those of the larger channels.
_WIDE_SLACK = 2.5
#: A mask's value is at least this large, and that many times as large as any ordinary value.
_MASK_LEAST, _MASK_GAP = 50.0, 16.0
_FP16_MAX = 65504.0
#: Scores that together come to less than one of this size say little about their scale.
_LOW_SCORE = 0.25


class Deviation(NamedTuple):
    """An error, weighted so that the tolerance is its limit, and where it is."""

    error: float
    where: str
    #: How exactly it is located: whether `where` names an image, and whether a column.
    located: tuple[bool, bool]


class Expected:
    """An output's expected values, and the scale of each.

    Its arrays have the images along a new first axis, followed by the output's other axes.
    """

    def __init__(
        self, want: np.ndarray, image_axis: int | None, rows: Sequence[int] = (), int8: bool = False
    ) -> None:
        self._int8 = int8
        self._image_axis, self._integers = image_axis, want.dtype.kind != "f"
        #: For each axis here, its number in the output.
        self._axes = [image_axis, *(axis for axis in range(want.ndim) if axis != image_axis)]
        self._rows = [self._axes.index(axis) for axis in rows]
        self._want = self._arranged(want)
        self.mask_level = math.inf if self._integers else _mask_level(self._want)
        self._masked = abs(self._want) >= self.mask_level
        self._values = np.where(self._masked, 0, self._want)
        self._free = [axis for axis in range(1, self._want.ndim) if axis not in self._rows]
        self._column = self._choose_column()
        self._cell = (0,) if self._column is None else (0, self._column)
        self._narrow = self._column is None or self._want.shape[self._column] <= NARROW
        self._scale = self._scales(self._cell)
        self._whole = self._is_whole(self._values)

    @property
    def scale(self) -> np.ndarray:
        """The scale of each value's column, in the output's shape."""
        return self._restored(self._scale)

    @property
    def whole(self) -> np.ndarray:
        """Whether each value's column holds whole numbers, in the output's shape."""
        return self._restored(self._whole)

    def deviations(self, got: np.ndarray) -> np.ndarray:
        """Each value's error on its column's scale; for whole numbers, the plain difference."""
        got = self._arranged(got)
        scale = np.where(self._whole & (got == np.rint(got)), 1, self._scale)
        return self._restored(abs(self._difference(got)) / scale)

    def judge(self, got: np.ndarray, tolerance: float, best: np.ndarray | None = None) -> Deviation:
        """The worst deviation. `best` is true for the values of the best rows."""
        got = self._arranged(got)
        difference = self._difference(got)
        best = np.zeros(got.shape, bool) if best is None else self._arranged(best) > 0
        if not (finite := np.isfinite(difference)).all():
            return self._worst(np.where(finite, 0, np.inf), "is infinite in only one of them")
        unmasked = np.where(self._masked, 0, got)
        counted = self._whole & self._is_whole(unmasked) & ~self._masked
        deviations = [self._worst(abs(difference) * self._masked / self._scale / _BEST_SLACK)]
        deviations += self._mismatches(difference * counted, tolerance, best)
        deviations += self._measures(difference * ~counted, best)
        deviations += self._vanished(unmasked, tolerance)
        if self._int8:
            deviations += self._drifts(difference, ~counted & ~self._masked, tolerance)
        # The largest error, at the failure that says most about where.
        failures = [each for each in deviations if each.error > tolerance] or deviations
        place = max(failures, key=lambda failure: (failure.located, failure.error))
        return place._replace(error=max(deviation.error for deviation in deviations))

    def _difference(self, got: np.ndarray) -> np.ndarray:
        """A masked value's is relative to itself, and given on the scale of its column."""
        with np.errstate(invalid="ignore"):
            difference = got - self._want
            if self._masked.any():
                got, want = got[self._masked], self._want[self._masked]
                # FP16 turns a mask into its own largest value or into infinity.
                full = (abs(got) == _FP16_MAX) | (abs(got) >= 1e30)
                agreed = full & (got * want > 0) & ((want < -_FP16_MAX) | (want >= 1e9))
                error = np.where(np.isfinite(want), got / want - 1, np.inf)
                scale = np.broadcast_to(self._scale, difference.shape)[self._masked]
                difference[self._masked] = np.where(agreed, 0, error * scale)
        return difference

    def _measures(self, difference: np.ndarray, best: np.ndarray) -> Iterator[Deviation]:
        squares = difference**2
        for keep, slack in self._slices():
            errors = np.sqrt(self._mean(squares, keep)) / self._scales(keep)
            # The worst of many slices is far above their usual, the more so if they are short.
            chance = 1 + 2 / math.sqrt(squares.size / errors.size) if errors.size > NARROW else 1
            wide = keep[-1] > 0 and errors.shape[keep[-1]] > NARROW
            slack = max(slack * chance, _WIDE_SLACK if wide else 1)
            yield self._worst(errors / slack, keep=keep)
        squares = squares / np.maximum(self._scale, abs(self._values)) ** 2
        for axis in set(range(1, squares.ndim)) - {self._column}:
            keep = (*self._cell, axis) if self._narrow else (0, axis)
            slacks = np.where(self._mean(best, keep) == 1, _BEST_SLACK, _ROW_SLACK)
            yield self._worst(np.sqrt(self._mean(squares, keep)) / slacks, keep=keep)

    def _drifts(
        self, difference: np.ndarray, measured: np.ndarray, tolerance: float
    ) -> Iterator[Deviation]:
        """Of each image, of each of a few columns, and of an image's columns of scores together."""
        inside = (self._values >= 0) & (self._values <= 1)
        scores = measured & (self._mean(inside, self._cell) == 1)
        parts: list[tuple[np.ndarray, tuple[int, ...], np.ndarray | float, str]] = [
            (measured, (0,), 0, "is scaled"),
            (scores, (0,), _LOW_SCORE**2, "has its scores scaled"),
        ]
        if self._narrow:  # a column below its floor, as one with few objects is, may be all noise
            clear = self._rms(self._cell) >= self._scale
            parts.append((measured & clear, self._cell, 0, "is scaled"))
        for chosen, keep, floor, text in parts:
            axes = self._others(keep)
            count = np.maximum(chosen.sum(axes, keepdims=True), 1)
            floor = floor + count * _TINY**2
            gains = drift.gain(self._values * chosen, difference * chosen, axes, floor)
            yield self._worst(drift.as_error(gains, tolerance) / (1 + count**-0.5), text, keep)

    def _vanished(self, got: np.ndarray, tolerance: float) -> Iterator[Deviation]:
        """A faint column or line of a map may drown in noise, but noise does not leave it empty."""
        for keep in {self._cell, *((0, axis) for axis in self._free[:1])}:
            yield from self._emptied(got, keep, 0)
        for axis in self._free[-2:] if len(self._free) > 2 and not self._integers else ():
            scale = np.sqrt(self._mean(self._scale**2 + 0 * got, (0, axis)))
            yield from self._emptied(got, (0, axis), tolerance * scale)

    def _emptied(
        self, got: np.ndarray, keep: Sequence[int], floor: np.ndarray | float
    ) -> Iterator[Deviation]:
        """Among the slices whose expected values are above `floor`."""
        own = self._rms(keep)
        dense = self._mean(abs(self._values) > _TINY / 10, keep) > 0.5
        lost = dense & (own > floor) & (self._mean(got**2, keep) < (own / 100) ** 2)
        if lost.any() and got.size >= _FEW**2 * own.size:
            yield self._worst(lost * 1.0, "has vanished", keep)

    def _slices(self) -> Iterator[tuple[tuple[int, ...], float]]:
        """The axes to keep for each set of slices that is judged on its own scales, and a slack."""
        yield (0,), 1
        for axis in dict.fromkeys(self._free[:1] + self._free[-1:]):
            # A map may have its channels first or last.
            may_be = (
                len(self._free) > 2 and self._want.shape[axis] <= self._want.shape[self._free[0]]
            )
            channels = axis == self._column or may_be
            yield (0, axis), 1 if channels else _ROW_SLACK
        if self._column is not None and len(self._want) > 1:
            yield (self._column,), 1

    def _mismatches(
        self, difference: np.ndarray, tolerance: float, best: np.ndarray
    ) -> Iterator[Deviation]:
        tolerance = max(tolerance, 1e-12)
        coarse = 0 if self._integers else min(tolerance, 2**-11) * abs(self._values)  # FP16's ulp
        wrong = abs(difference) > coarse
        if not wrong.any():
            return
        keep = self._cell if self._narrow else (0,)
        # Rounding a measurement errs by one, in both directions, the more often the larger it is.
        up, down = (self._mean(difference == step, keep) for step in (1, -1))
        rounded = (up + down <= 4 * np.minimum(up, down)) & (
            up + down <= tolerance / 4 * self._scales(keep)
        )
        wrong &= ~(rounded & (abs(difference) == 1))
        if (wrong & best).any():
            yield self._worst(np.where(wrong & best, np.inf, 0), "has another whole number")
        # A background, such as the zeros of a mask, does not make up for a lost foreground.
        share = self._mean(wrong, keep)
        count = wrong.size / share.size
        usual = np.median(self._values, self._others(keep), keepdims=True)
        basis = count * np.minimum(1, 10 * self._mean(wrong | (self._values != usual), keep))
        allowed = tolerance * basis + 2 * np.sqrt(tolerance * basis)
        errors = tolerance * share * count / np.where(allowed > 0, allowed, 1)
        text = f"has {share.flat[errors.argmax()] * count:.0f} of {count:.0f} whole numbers wrong"
        yield self._worst(errors, text, keep)

    def _scales(self, keep: tuple[int, ...]) -> np.ndarray:
        """The root mean square of each slice, or a floor under it."""
        own, everything = self._rms(keep), self._rms(())
        count = self._want.size / own.size
        around = self._rms((0,)) if 0 in keep and self._want[0].size >= _FEW else everything
        around = np.where(around > 0, around, everything)
        if keep == (0,):
            return np.maximum(np.maximum(own, around), _TINY)
        narrow = own.shape[keep[-1]] <= NARROW
        if count >= _FEW and not narrow:  # a few large channels are not the scale of the rest
            usual = np.quantile(own, 0.75, keep[-1], keepdims=True)
            around = np.clip(usual, _FLOOR * around, around)
        # Beside boxes in pixels, a score keeps the scale of a score.
        scores = (self._values >= 0 if narrow else self._values > 0) & (self._values <= 1)
        apart = (self._mean(scores, keep) == 1) & (narrow or count >= _FEW)
        around = np.where(apart | (narrow and count >= _FEW), np.minimum(around, 1), around)
        return np.maximum(np.maximum(own, around * max(_FLOOR, count**-0.5)), _TINY)

    def _choose_column(self) -> int | None:
        """The last axis, unless the first is short as a channel axis is."""
        if not self._free:
            return None
        first, last = (self._want.shape[self._free[end]] for end in (0, -1))
        if len(self._free) > 2:  # a map
            return self._free[-1 if last <= NARROW and last < first else 0]
        return self._free[0 if first < last and (first <= NARROW or 8 * first < last) else -1]

    def _is_whole(self, values: np.ndarray) -> np.ndarray:
        # FP32 has only whole numbers from 2²³ on.
        whole = self._integers | ((values == np.rint(values)) & (abs(values) < 2**20))
        return np.asarray(self._mean(whole, self._cell) == 1)

    def _others(self, keep: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis for axis in range(self._want.ndim) if axis not in keep)

    def _mean(self, values: np.ndarray, keep: Sequence[int]) -> np.ndarray:
        return np.asarray(values.mean(self._others(keep), keepdims=True))

    def _rms(self, keep: Sequence[int]) -> np.ndarray:
        unmasked = np.maximum(self._mean(~self._masked, keep), 1e-12)
        return np.asarray(np.sqrt(self._mean(self._values**2, keep) / unmasked))

    def _worst(
        self, errors: np.ndarray, what: str = "", keep: Sequence[int] | None = None
    ) -> Deviation:
        index = np.unravel_index(errors.argmax(), errors.shape)
        axes, parts = sorted(range(errors.ndim) if keep is None else keep), []
        for axis in axes:
            if axis == 0:
                parts.append(f"image {index[0]}")
            elif axis in self._rows:
                parts.append(f"row {index[axis]}")
            else:
                noun = "column" if axis == self._column else "index"
                parts.append(f"{noun} {index[axis]} of axis {self._axes[axis]}")
        where = f"{', '.join(parts)} {what}".rstrip()
        return Deviation(float(errors[index]), where, (0 in axes, self._column in axes))

    def _arranged(self, array: np.ndarray) -> np.ndarray:
        array = np.asarray(array, np.float64)
        return array[None] if self._image_axis is None else np.moveaxis(array, self._image_axis, 0)

    def _restored(self, array: np.ndarray) -> np.ndarray:
        array = np.broadcast_to(array, self._want.shape)
        return array[0] if self._image_axis is None else np.moveaxis(array, 0, self._image_axis)


def _mask_level(values: np.ndarray) -> float:
    """The magnitude from which values stand for "masked", as -1e4, -1e9 and -inf do."""
    sizes = abs(values)
    large = sizes >= _MASK_LEAST
    levels = np.unique(sizes[large])
    below = np.concatenate([[sizes.max(where=~large, initial=0)], levels[:-1]])
    # With nothing but zeros beneath them, large values are as likely to be the result itself.
    apart = ((levels >= _MASK_GAP * below) & (below > 0)) | (levels >= 1e9)
    return float(levels[apart][0]) if apart.any() else math.inf
