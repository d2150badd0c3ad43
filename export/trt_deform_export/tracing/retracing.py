"""Traces the model at other inputs, to see which baked-in values would be different there.

A witness is a set of input sizes at which a value's formula gives another result than it did.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import Callable

from trt_deform_export.graph.validation.checking import describe

from .baked_values import findings
from .baked_values.decisions import Decision
from .baked_values.findings import BakedValue
from .baked_values.log import Log
from .dynamic_axes import Sizes
from .references import Reference, References, Role

_MAX_GIVEN = 3
#: Each costs a run of the model, a trace and a run of the graph.
_MAX_WITNESSES = 6
#: Models mostly want multiples of a stride or a patch.
_UNITS = (1, 32, 56)
#: An input that is made up to take a branch may have this many elements, or 4 times the example's.
_AFFORDABLE = 1 << 18


def baked_reads(
    log: Log, traced: Reference, references: References, log_at: Callable[[Reference], Log]
) -> list[BakedValue]:
    """The reads in `log` that can vary. Witnesses that confirm one are added to the references."""
    logs: dict[str, Log] = {}
    if any(references.axes or read.origin.values for read in log.reads.values()):
        others = [each for each in references.all if each is not traced]
        shapes = {describe(each.case): each for each in others}.values()
        given = [each for each in shapes if each.role is Role.GIVEN][-_MAX_GIVEN:]
        made_up = [each for each in shapes if each.role is not Role.GIVEN]
        logs = {each.label: log_at(each) for each in (*given, *made_up)}

    domain = references.domain
    found = findings.find(log, logs, domain)
    tried: set[tuple[int, int]] = set()
    refused: set[int] = set()
    added = 0
    while added < _MAX_WITNESSES and (unconfirmed := _unconfirmed(found, tried, references)):
        first, decision, seen = unconfirmed
        alike = {id(each.read) for each in found if each.decision is decision}
        tried |= {(read, len(seen)) for read in alike}
        candidates = _candidates(decision, first.sizes, seen, references)
        budget = max(_AFFORDABLE, 4 * domain.elements({}))
        affordable = [sizes for sizes in candidates if domain.elements(sizes) <= budget]
        if reference := references.add_witness(affordable):
            logs[reference.label] = log_at(reference)
            found, added = findings.find(log, logs, domain), added + 1
        elif affordable and first.doubtful:
            refused |= alike
    return [
        replace(each, doubtful=False)
        for each in found
        if not each.doubtful or (each.witness and id(each.read) not in refused)
    ]


def _unconfirmed(
    found: list[BakedValue], tried: set[tuple[int, int]], references: References
) -> tuple[BakedValue, Decision, set[tuple[int, ...]]] | None:
    """A read that needs a witness, with its axes' sizes at which it has come out otherwise."""
    for each in found:
        if each.decision and (each.doubtful or (each.read.is_branch and each.differs_at)):
            runs = [references.sizes(r.case) for r in references.all if r.label in each.differs_at]
            seen = {tuple(sizes[label] for label in each.decision.labels) for sizes in runs}
            # At its very threshold, the two sides of a branch often agree.
            if len(seen) < 2 and (id(each.read), len(seen)) not in tried:
                return each, each.decision, seen
    return None


def _candidates(
    decision: Decision, base: Sizes, seen: set[tuple[int, ...]], references: References
) -> list[Sizes]:
    found: list[Sizes] = []
    for unit in _UNITS:
        if domain := references.domain.in_multiples(decision.labels, unit):
            new = (
                sizes
                for sizes in decision.witnesses(domain, base)
                if tuple(sizes[label] for label in decision.labels) not in seen
                and all(domain.rule(label).allows(sizes[label]) for label in decision.labels)
            )
            found += islice(new, 1)
    return found
