"""Decides which of Python's reads in a trace would have come out otherwise at other inputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Collection, Mapping

from trt_deform_export.adapt import huggingface

from .following import Line
from .watch import Comparison, Key, Log, Origin, Read

#: Two sizes whose ratio moves by less than this between shapes differ only by a stride's rounding.
_SAME_PROPORTION = 1.3
_SYMBOLS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclass
class Frozen:
    """A line whose result at the example is part of the graph."""

    line: Line
    read: Read
    #: The comparison of sizes that it branched on, if any.
    test: Comparison | None
    #: The inputs at which it was seen to come out otherwise.
    differs_at: set[str] = field(default_factory=set)

    @property
    def is_branch(self) -> bool:
        return isinstance(self.read.result, bool)

    def warning(self, wrong_at: Collection[str]) -> str:
        code = self.line.code
        inputs = "values" if self.read.origin.values else "sizes"
        if self.is_branch:
            kept = f"a branch on the inputs' {inputs} is frozen as the example took it"
            wrong = f"{inputs} that take it the other way"
            if self.test and all(self.test.sides):
                left, right = self.test.sides
                kept += f", testing {left:g} {_SYMBOLS[self.test.operator]} {right:g}"
        else:
            result = self.read.result
            at = f"{result:g}" if isinstance(result, (int, float)) else "the example's"
            kept = f"what Python reads from the inputs' {inputs} is frozen at {at}"
            wrong = f"{inputs} that give another result"
        seen = [label for label in wrong_at if label in self.differs_at]
        return (
            f"{self.line.file}:{self.line.number}: {kept}. The graph is wrong for input {wrong}"
            + (f", such as {' and '.join(seen)}." if seen else ".")
            + (f"\n    {code[:160]}" if code else "")
        )


def find(log: Log, others: Mapping[str, Log]) -> list[Frozen]:
    """The reads in `log` that can vary, given the logs of the same model at other inputs."""
    found = []
    runs = _Runs(log, list(others.values()))
    for key, read in log.reads.items():
        if huggingface.is_harmless(read.line.namespace.get("__name__", ""), read.line.code):
            continue
        differs_at = {
            label
            for label, other in others.items()
            if key in other.reads and other.reads[key].result != read.result
        }
        if read.origin.values or differs_at or runs.may_differ(read):
            tests = [log.comparisons[k] for k in read.origin.events if k in log.comparisons]
            found.append(Frozen(read.line, read, tests[0] if len(tests) == 1 else None, differs_at))
    return found


def warnings(
    found: list[Frozen], right_at: Collection[str], wrong_at: Collection[str]
) -> list[str]:
    """One for each line. A branch is harmless if the graph is right where it went the other way."""
    harmless = {f.line for f in found if f.is_branch and not f.differs_at.isdisjoint(right_at)}
    harmless -= {f.line for f in found if f.read.origin.values or f.differs_at & set(wrong_at)}
    lines: dict[Line, Frozen] = {}
    for frozen in sorted(found, key=lambda frozen: frozen.differs_at.isdisjoint(wrong_at)):
        if frozen.line not in harmless or not frozen.is_branch:
            lines.setdefault(frozen.line, frozen)
    return [frozen.warning(wrong_at) for frozen in lines.values()]


class _Runs:
    """Reasons from the few shapes that were run to those that were not."""

    def __init__(self, log: Log, others: list[Log]) -> None:
        self.log, self.others = log, others
        self.input_axes = set(zip(*(run.input_sizes for run in (log, *others))))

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
