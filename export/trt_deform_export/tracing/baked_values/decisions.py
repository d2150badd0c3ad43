"""What Python made of sizes, as a function of the inputs' dynamic axes.

The arithmetic is known exactly. How a size inside the model follows from the inputs' is inferred
from its values in the runs, and every formula that fits them counts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, product
from typing import Iterator, Mapping, Sequence, Tuple, cast

import numpy as np

from trt_deform_export.tracing.dynamic_axes import GRID, Domain, Points, Sizes

from . import formulas
from .formulas import Formula, Operation, Size

#: A size's value in each run.
History = Tuple[int, ...]

_STRIDES = (2, 3, 4, 7, 8, 14, 16, 32, 64, 128)
_MAX_COMBINATIONS = 16
_MAX_AXES = 4
#: The multiples to try when narrowing an axis.
_UNITS = (*range(2, 257), 512, 1024)
#: Enough points to rule most guesses out.
_COARSE = 1 << 10


@dataclass(frozen=True)
class _Fit:
    """A size as `(n + offset) // stride * scale + rest`, where n is the product of some axes."""

    labels: tuple[str, ...]
    offset: int = 0
    stride: int = 1
    scale: int = 1
    rest: int = 0

    def at(self, points: Mapping[str, np.ndarray] | Sizes) -> np.ndarray:
        n = np.asarray(math.prod(points[label] for label in self.labels), float)
        return (n + self.offset) // self.stride * self.scale + self.rest


@dataclass(frozen=True, eq=False)
class Decision:
    """A number or a branch that Python computed from sizes."""

    formula: Formula
    #: For each size in the formula, the ways in which it may follow from the axes.
    fits: Mapping[Size, Sequence[_Fit]]

    @property
    def labels(self) -> list[str]:
        return sorted({name for fits in self.fits.values() for fit in fits for name in fit.labels})

    @property
    def is_certain(self) -> bool:
        return all(len(fits) == 1 for fits in self.fits.values())

    def is_settled_by_a_grid(self, domain: Domain) -> bool:
        """Not so an equality in several axes, which may hold only between a grid's points."""
        function = self.formula.function if isinstance(self.formula, Operation) else None
        dense = len(self.labels) == 1 or domain.count(self.labels) <= GRID
        return dense or function not in (np.equal, np.not_equal)

    def changes(self, points: Points, base: Sizes) -> np.ndarray:
        """At which points it may come out otherwise than at `base`."""
        changed = np.zeros(len(points[self.labels[0]]), bool)
        for fits in product(*self.fits.values()):
            there, here = (
                {size: fit.at(place) for size, fit in zip(self.fits, fits)}
                for place in (points, base)
            )
            other = formulas.evaluate(self.formula, there) != formulas.evaluate(self.formula, here)
            # An input that a stride shrinks to nothing is refused by the model.
            changed |= other & np.all(np.broadcast_arrays(*(n >= 0 for n in there.values())), 0)
        return changed

    def witnesses(self, domain: Domain, base: Sizes, grid: int = GRID) -> Iterator[Sizes]:
        """Declared sizes at which it may come out otherwise than at `base`, the nearest first."""
        numbers = [term for term in formulas.terms(self.formula) if isinstance(term, float)]
        points = domain.points(self.labels, base, numbers, grid)
        changed = self.changes(points, base)
        found = {label: sizes[changed] for label, sizes in points.items()}
        distance = np.sum([abs(np.log(found[n] / max(base[n], 1))) for n in found], axis=0)
        for index in np.argsort(distance, kind="stable"):
            yield {**base, **{label: int(sizes[index]) for label, sizes in found.items()}}


def decision(formula: Formula, runs: Sequence[Sizes], domain: Domain) -> Decision | None:
    """None if it follows no axis, or not in a known way. Each size's key is its `History`."""
    sizes = dict.fromkeys(term for term in formulas.terms(formula) if isinstance(term, Size))
    fits = {size: _fits(cast(History, size.key), runs, domain) for size in sizes}
    found = Decision(formula, fits)
    combined = math.prod(map(len, fits.values()))
    usable = 0 < combined <= _MAX_COMBINATIONS and 0 < len(found.labels) <= _MAX_AXES
    return found if usable else None


def _fits(history: History, runs: Sequence[Sizes], domain: Domain) -> list[_Fit]:
    """Those of the simplest kind that gives the history."""
    if len(set(history)) == 1:
        return [_Fit((), scale=history[0])]
    labels = [label for label in runs[0] if len({run[label] for run in runs}) > 1]

    def matching(candidates: Iterator[_Fit]) -> list[_Fit]:
        """One for each set of candidates that agree on the declared sizes."""
        found: dict[object, _Fit] = {}
        for fit in candidates:
            if all(fit.at(run) == size for run, size in zip(runs, history)):
                line = domain.along(fit.labels[0], 512)
                values = fit.at(dict.fromkeys(fit.labels, line))
                found.setdefault((fit.labels, values.tobytes()), fit)
        return list(found.values())

    def products(counts: Sequence[int]) -> Iterator[_Fit]:
        for group in (group for count in counts for group in combinations(labels, count)):
            ratio = Fraction(history[0], math.prod(runs[0][label] for label in group) or 1)
            unit = math.prod(domain.rule(label).multiple_of for label in group)
            if unit % ratio.denominator == 0:
                yield _Fit(group, 0, ratio.denominator, ratio.numerator)

    def lines() -> Iterator[_Fit]:
        for label in labels:
            (n, size), *_, (m, other) = sorted(zip((run[label] for run in runs), history))
            slope = (other - size) // (m - n)
            yield _Fit((label,), scale=slope, rest=size - slope * n)

    def strided(scale: int) -> Iterator[_Fit]:
        for label, stride in product(labels, _STRIDES):
            offsets = [size // scale * stride - run[label] for run, size in zip(runs, history)]
            for offset in (max(offsets), min(offsets) + stride - 1):  # the least and the greatest
                yield _Fit((label,), offset, stride, scale)

    kinds = products([1]), products([2, 3]), lines(), *map(strided, (1, *_STRIDES))
    return next(filter(None, map(matching, kinds)), [])


def narrowed(decisions: Sequence[Decision], domain: Domain) -> Domain | None:
    """Where all stay as traced: multiples for those periodic in a size, and ranges for the rest."""
    for decision in decisions:
        if _is_periodic(decision, domain):
            options = (domain.in_multiples(decision.labels, unit) for unit in (1, *_UNITS))
            domain = next((d for d in options if d and _is_constant(decision, d)), domain)
    for decision in decisions:
        if not _is_constant(decision, domain):
            domain = _in_ranges(decision, domain)
    return domain if all(_is_constant(decision, domain) for decision in decisions) else None


def _base(domain: Domain) -> Sizes:
    """The example's sizes, or the next ones that are allowed."""
    return {label: domain.rule(label).fitted(size) for label, size in domain.example.items()}


def _is_constant(decision: Decision, domain: Domain) -> bool:
    searches = (decision.witnesses(domain, _base(domain), grid) for grid in (_COARSE, GRID))
    return not any(map(any, searches))


def _is_periodic(decision: Decision, domain: Domain) -> bool:
    base = _base(domain)
    for label in decision.labels:
        line = domain.along(label, 4 * _COARSE)
        points = {other: np.full(len(line), float(base[other])) for other in decision.labels}
        if np.diff(decision.changes({**points, label: line}, base)).sum() > 2:
            return True
    return False


def _in_ranges(decision: Decision, domain: Domain) -> Domain:
    """From the example alone, each end of each axis moves out by bisection."""
    base = _base(domain)
    widest = {label: domain.rule(label) for label in decision.labels}
    for label in widest:
        domain = domain.narrowed(label, least=base[label], most=base[label])
    for label, rule in widest.items():
        for end in ("least", "most"):
            good, tried, bad = base[label], getattr(rule, end), None
            while bad is None or abs(bad - good) > 1:
                wider = domain.narrowed(label, **{end: tried})
                if not _is_constant(decision, wider):
                    bad = tried
                else:
                    domain, good, bad = wider, tried, tried if bad is None else bad
                tried = (good + bad) // 2
    return domain
