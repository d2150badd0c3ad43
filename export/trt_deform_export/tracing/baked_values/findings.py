"""Decides which of Python's reads in a trace would have come out otherwise at other inputs.

The model is traced there too. A witness is a set of input sizes at which a value's formula gives
another result than it did.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Callable, Collection, Mapping

import numpy as np

from trt_deform_export import models
from trt_deform_export.graph.validation.checking import describe
from trt_deform_export.tracing.dynamic_axes import Domain, Sizes
from trt_deform_export.tracing.references import Reference, References, Role

from . import decisions, formulas
from .decisions import Decision
from .formulas import Formula, Size
from .log import Comparison, Key, Log, Origin, Read
from .traced_numbers import Line

#: Two sizes whose ratio moves by less than this between shapes differ only by a stride's rounding.
_SAME_PROPORTION = 1.3
_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
#: How many of the user's other examples are traced too.
_MAX_GIVEN = 3
#: Each costs a run of the model, a trace and a run of the graph.
_MAX_WITNESSES = 6
#: Models mostly want multiples of a stride or a patch.
_UNITS = (1, 32, 56)
#: An input that is made up to take a branch may have this many elements, or 4 times the example's.
_AFFORDABLE = 1 << 18


@dataclass
class BakedValue:
    """A line whose result at the example is part of the graph."""

    read: Read
    #: The comparison of sizes that it branched on, if any.
    test: Comparison | None
    #: The sizes of the run that it is from.
    sizes: Sizes
    #: The inputs at which it was seen to come out otherwise.
    differs_at: set[str] = field(default_factory=set)
    #: How it follows from the dynamic axes, if that is known.
    decision: Decision | None = None
    #: Shapes at which it must come out otherwise, by that decision.
    witness: str = ""
    #: Whether nothing but that decision speaks against it. The model may refuse such sizes.
    doubtful: bool = False
    #: If the trace did not reach it, the inputs that did.
    only_at: set[str] = field(default_factory=set)

    @property
    def line(self) -> Line:
        return self.read.line

    def described(self, wrong_at: Collection[str]) -> str:
        code = self.line.code
        inputs = "values" if self.read.origin.values else "sizes"
        if self.read.is_branch:
            kept = f"a branch on the inputs' {inputs} is baked in as the example took it"
            wrong = f"{inputs} that take it the other way"
            if self.test and all(self.test.sides):
                left, right = self.test.sides
                kept += f", testing {left:g} {_SYMBOLS[self.test.operator]} {right:g}"
        else:
            result = self.read.result
            at = f"{result:g}" if isinstance(result, (int, float)) else "the example's"
            kept = f"what Python reads from the inputs' {inputs} is baked in at {at}"
            wrong = f"{inputs} that give another result"
        seen = [label for label in wrong_at if label in self.differs_at]
        seen = seen or [self.witness] * bool(self.witness and not self.differs_at)
        return (
            f"{self.line.file}:{self.line.number}: {kept}. The graph is wrong for input {wrong}"
            + (f", such as {' and '.join(seen)}." if seen else ".")
            + (f"\n    {code[:160]}" if code else "")
        )


def find(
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
    found = _find(log, logs, domain)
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
            found, added = _find(log, logs, domain), added + 1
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


def _find(log: Log, others: Mapping[str, Log], domain: Domain) -> list[BakedValue]:
    """The reads in `log` that can vary, given the logs of the same model at other inputs.

    Also the branches that only other inputs reach: the graph has neither of their sides.
    """
    found = _varying(log.reads, log, others, domain)
    known = {read.site for read in log.reads.values()}
    for label, other in others.items():
        new = {key: r for key, r in other.reads.items() if r.is_branch and r.site not in known}
        known |= {read.site for read in new.values()}
        rest = {name: each for name, each in others.items() if name != label}
        for baked in _varying(new, other, rest, domain, log):
            reached = {n for n, each in others.items() if not each.reads.keys().isdisjoint(new)}
            found.append(replace(baked, only_at=reached))
    return found


def _varying(
    reads: Mapping[Key, Read], log: Log, others: Mapping[str, Log], domain: Domain, *more: Log
) -> list[BakedValue]:
    found = []
    runs = _Runs(log, [*others.values(), *more], domain)
    for key, read in reads.items():
        if models.is_harmless(read.line.namespace.get("__name__", ""), read.line.code):
            continue
        differs_at = {
            label
            for label, other in others.items()
            if key in other.reads and other.reads[key].result != read.result
        }
        decision, witness = runs.decision(key)
        cleared = decision and not witness and decision.is_settled_by_a_grid(domain)
        varies = read.origin.values or differs_at or (not cleared and runs.may_differ(read))
        if varies or witness:
            tests = [log.comparisons[k] for k in read.origin.events if k in log.comparisons]
            test, sizes = tests[0] if len(tests) == 1 else None, domain.sizes_in(log.input_sizes)
            certain = witness if decision and decision.is_certain else None
            shapes = domain.describe(certain) if certain else ""
            found.append(BakedValue(read, test, sizes, differs_at, decision, shapes, not varies))
    return found


def harmful(
    found: list[BakedValue],
    right_at: Collection[str],
    wrong_at: Collection[str],
    followed: bool = False,
) -> list[BakedValue]:
    """A branch is harmless if the graph is right where it went the other way.

    So is an argument, and any other read if the exporter may have `followed` it.
    """
    harmless = {f.read.site for f in found if not f.differs_at.isdisjoint(right_at)}
    harmless -= {f.read.site for f in found if f.read.origin.values or f.differs_at & set(wrong_at)}
    return [
        f
        for f in found
        if f.read.site not in harmless or not (f.read.is_branch or f.read.is_argument or followed)
        # Where the graph is wrong anyway, the branch that leads there is named.
        if not f.only_at or f.only_at & set(right_at) or f.differs_at & set(wrong_at)
    ]


def described(found: list[BakedValue], wrong_at: Collection[str]) -> dict[Line, str]:
    """What is baked in at each line, and for which inputs."""
    lines: dict[Line, str] = {}
    for baked in sorted(found, key=lambda baked: baked.differs_at.isdisjoint(wrong_at)):
        lines.setdefault(baked.line, baked.described(wrong_at))
    return lines


class _Runs:
    """Reasons from the few shapes that were run to those that were not."""

    def __init__(self, log: Log, others: list[Log], domain: Domain) -> None:
        self.log, self.others, self.domain = log, others, domain
        self.input_axes = set(zip(*(run.input_sizes for run in (log, *others))))
        self._decided: dict[object, tuple[Decision | None, Sizes | None]] = {}

    def decision(self, key: Key) -> tuple[Decision | None, Sizes | None]:
        """How a read follows from the axes, and the nearest sizes at which it may change."""
        read = self.log.reads[key]
        if (formula := read.origin.formula) is None or not isinstance(read.result, (int, float)):
            return None, None
        # A run that took another way to this line says nothing of its sizes.
        runs = [
            run
            for run in (self.log, *self.others)
            if key in run.reads and run.reads[key].origin.formula == formula
        ]
        formula = formulas.rekeyed(formula, lambda size: tuple(r.sizes[size.key] for r in runs))
        if not all(_gives(formula, n, run.reads[key].result) for n, run in enumerate(runs)):
            return None, None
        if (known := (formula, *map(id, runs))) not in self._decided:
            sizes = [self.domain.sizes_in(run.input_sizes) for run in runs]
            found = decisions.decision(formula, sizes, self.domain)
            witness = next(found.witnesses(self.domain, sizes[0]), None) if found else None
            self._decided[known] = found, witness
        return self._decided[known]

    def may_differ(self, read: Read) -> bool:
        """For a read of sizes that came out the same in every run."""
        events = read.origin.events
        if any(self._may_flip(key) for key in events if key in self.log.comparisons):
            return True
        # `int(height / 512)` changes in the end. Several sizes that moved have cancelled out.
        moved = self._moved(read.origin)
        return len(moved) == 1 and not isinstance(read.result, bool)

    def _moved(self, origin: Origin) -> set[tuple[int, ...]]:
        """Each dynamic size behind `origin`, as its values in all runs."""
        histories = {
            tuple(run.sizes.get(key, self.log.sizes[key]) for run in (self.log, *self.others))
            for key in origin.events
            if key in self.log.sizes
        }
        return {history for history in histories if len(set(history)) > 1}

    def _may_flip(self, key: Key) -> bool:
        test = self.log.comparisons[key]
        runs = [run.comparisons.get(key, test).sides for run in (self.log, *self.others)]
        moved = [self._moved(origin) for origin in test.origins]
        moves = [
            len(moved[side]) == 1 or len({sides[side] for sides in runs}) > 1 for side in (0, 1)
        ]
        if all(moves):
            ratios = [left / right for left, right in runs if left > 0 and right > 0]
            apart = len({left - right for left, right in runs}) > 1
            return apart and bool(ratios) and max(ratios) > _SAME_PROPORTION * min(ratios)
        if not any(moves):
            return False
        side = moves.index(True)
        origin, value, bound = test.origins[side], test.sides[side], test.sides[1 - side]
        if origin.cyclic:  # one that never moved is held by a stride that the model demands
            return len({sides[side] for sides in runs}) > 1
        # No input is empty, and no feature map is taken to shrink to a single pixel.
        least = 1 if moved[side] & self.input_axes else 2
        never_below = test.operator in (("lt", "ge"), ("gt", "le"))[side] and bound == least
        return origin.signed or value == 0 or (bound >= least and not never_below)


def _gives(formula: Formula, run: int, result: object) -> bool:
    """Whether a formula of histories comes to what Python got in that run, but for FP32."""
    sizes = {t: np.array(t.key)[run] for t in formulas.terms(formula) if isinstance(t, Size)}
    wanted = np.asarray(result, float)
    return bool(np.isclose(formulas.evaluate(formula, sizes), wanted, rtol=1e-6, atol=0))
