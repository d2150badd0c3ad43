"""Finds the narrower sizes over which baked-in decisions stay as they were traced."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from trt_deform_export.tracing.dynamic_axes import Sizes

from .decisions import Decision
from .domain import GRID, Domain

_UNITS = (*range(2, 257), 512, 1024)
#: Enough points to rule most guesses out.
_COARSE = 1 << 10


def narrowed(decisions: Sequence[Decision], domain: Domain) -> Domain | None:
    """Multiples for the decisions that are periodic in a size, and ranges for the rest."""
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
    domain = domain.narrowed(
        {n: replace(r, least=base[n], most=base[n]) for n, r in widest.items()}
    )
    for label, rule in widest.items():
        for end in ("least", "most"):
            good, tried, bad = base[label], getattr(rule, end), None
            while bad is None or abs(bad - good) > 1:
                wider = domain.narrowed({label: replace(domain.rule(label), **{end: tried})})
                if not _is_constant(decision, wider):
                    bad = tried
                else:
                    domain, good, bad = wider, tried, tried if bad is None else bad
                tried = (good + bad) // 2
    return domain
