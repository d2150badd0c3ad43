"""Drift: systematic error, as a wrong scale or shift causes.

Quantization makes each value of a right engine noisy, so its tolerance is wide. That noise cancels
over many values, and a wrong scale or shift does not. So those get a narrower limit of their own.
"""

from __future__ import annotations

import numpy as np

#: Many places may drift by this many times less than scores.
_PLACE_DRIFT = 4


def as_error(drift: np.ndarray | float, tolerance: float) -> np.ndarray:
    """Weighted so that the tolerance is its limit. That of a drift is half as much, plus 0.01."""
    return np.asarray(np.abs(drift) * tolerance / (tolerance / 2 + 0.01))


def of_places(shift: float, rows: int, tolerance: float) -> tuple[float, str]:
    """The error of so many rows' boxes or points that moved by a share of their boxes' sides."""
    weight = _PLACE_DRIFT / (1 + (_PLACE_DRIFT - 1) / rows**0.5)
    return float(as_error(weight * shift, tolerance)), f"are off by {shift:.1%} of a side"


def gain(
    want: np.ndarray, difference: np.ndarray, axes: tuple[int, ...], floor: np.ndarray | float = 0
) -> np.ndarray:
    """By how much the values are scaled, less one, by least squares over `axes`.

    It shrinks for values whose squares sum to little more than `floor`.
    """
    # The reference is as noisy as the other side: a fit to it alone would always lean downwards.
    middle = want + difference / 2
    squares = np.square(middle).sum(axes, keepdims=True) + floor
    return np.asarray((middle * difference).sum(axes, keepdims=True) / np.maximum(squares, 1e-30))
