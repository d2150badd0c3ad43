"""Comparison of a model's outputs with a reference's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Iterable, Mapping

import numpy as np

#: Rounding swaps rows in and out at the edge of a top-k, so not all of them can have a partner.
MATCHED_SHARE = 0.95
# Models mask with infinity or FP32's largest value, which an FP16 graph turns into its own.
_MASKED = 1e30
_MASKED_FP16 = 65504


@dataclass(frozen=True)
class Result:
    """One output's relative error ‖out − ref‖ / ‖ref‖, infinite if they cannot be compared."""

    name: str
    error: float
    passed: bool
    detail: str = ""


def compare(
    actual: Mapping[str, Any],
    expected: Mapping[str, Any],
    tolerance: float,
    unordered: Iterable[str] = (),
) -> list[Result]:
    """A result for each of `expected`, in its order.

    The rows along axis 1 of the `unordered` outputs are first matched one to one, jointly for
    outputs with the same number of rows. Their error is the one that 95% of the rows are within.
    """
    unordered = set(unordered)
    results = {}
    groups: dict[tuple[int, ...], dict[str, tuple[np.ndarray, np.ndarray]]] = {}
    for name in expected:
        want = np.asarray(expected[name], np.float64)
        got = np.asarray(actual[name], np.float64) if name in actual else None
        fault = "is missing" if got is None else _fault(got, want)
        if got is None or fault:
            results[name] = Result(name, math.inf, False, fault)
        elif name in unordered and want.ndim > 1 and want.size:
            groups.setdefault(want.shape[:2], {})[name] = (got, want)
        else:
            error = float(_errors(got.reshape(-1), want.reshape(-1)))
            results[name] = Result(name, error, error <= tolerance)
    for group in groups.values():
        results.update(_compare_rows(group, tolerance))
    return [results[name] for name in expected]


def _fault(got: np.ndarray, want: np.ndarray) -> str:
    if got.shape != want.shape:
        return f"has shape {got.shape}, expected {want.shape}"
    if np.isnan(got).any():
        return f"has NaN in {np.isnan(got).sum()} of {got.size} values"
    return "has NaN in the reference" if np.isnan(want).any() else ""


def _errors(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Relative errors along the last axis, leaving out the values that both have masked."""
    masked = abs(want) >= _MASKED
    agreed = masked & (abs(got) >= _MASKED_FP16) & (np.sign(got) == np.sign(want))
    with np.errstate(over="ignore", invalid="ignore"):
        difference = np.linalg.norm(np.where(agreed, 0, got - want), axis=-1)
        size = np.linalg.norm(np.where(masked, 0, want), axis=-1)
        return np.asarray(difference / np.where(size > 0, size, 1))


def _compare_rows(
    group: Mapping[str, tuple[np.ndarray, np.ndarray]], tolerance: float
) -> dict[str, Result]:
    rows = {name: [a.reshape(*a.shape[:2], -1) for a in pair] for name, pair in group.items()}
    batch = len(next(iter(rows.values()))[0])
    partners = [
        _match(sum(_distances(got[n], want[n]) for got, want in rows.values()))
        for n in range(batch)
    ]
    results = {}
    for name, (got, want) in rows.items():
        matched = np.stack([got[n, order] for n, order in enumerate(partners)])
        errors = np.sort(_errors(matched, want), axis=None)
        error = float(errors[math.ceil(MATCHED_SHARE * errors.size - 1e-9) - 1])
        detail = f"{(errors <= tolerance).sum()} of {errors.size} matched rows within tolerance"
        results[name] = Result(name, error, error <= tolerance, detail)
    return results


def _distances(got: np.ndarray, want: np.ndarray) -> Any:
    """Squared distances [want row, got row], scaled so that every output has an equal say."""
    got, want = (np.where(abs(a) < _MASKED_FP16, a, 0) for a in (got, want))
    squares = (want**2).sum(1)
    return (squares[:, None] + (got**2).sum(1) - 2 * want @ got.T) / (squares.mean() or 1)


def _match(distances: Any) -> np.ndarray:
    """A column for each row, taking the closest free pair first."""
    partners = np.empty(len(distances), int)
    rows = columns = np.arange(len(distances))
    while rows.size:
        free = distances[np.ix_(rows, columns)]
        nearest = free.argmin(1)
        mutual = free.argmin(0)[nearest] == np.arange(rows.size)
        partners[rows[mutual]] = columns[nearest[mutual]]
        rows, columns = rows[~mutual], np.delete(columns, nearest[mutual])
    return partners
