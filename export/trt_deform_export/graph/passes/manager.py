"""Running a list of passes, each of which says what it needs of the graph and what it leaves."""

from __future__ import annotations

import gc
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Flag, auto
from typing import Callable, Generic, Iterable, Iterator, Sequence, TypeVar

_Job = TypeVar("_Job")


class State(Flag):
    """What holds of a graph between two passes."""

    NOTHING = 0
    #: It has no float64.
    NARROWED = auto()
    #: Nothing in it is constant, repeated or without effect.
    FOLDED = auto()
    #: There are input shapes at which a change can be confirmed.
    PROBED = auto()
    #: What the target lacks or misreads has been written in another way, where there is one.
    RESTATED = auto()
    #: The target's parser reads it.
    FITTED = auto()
    #: The nodes whose values on the examples need FP32 have their marks.
    MEASURED = auto()
    #: The nodes whose place in the graph needs FP32 have their marks.
    MARKED = auto()
    #: Its floats have their final types.
    TYPED = auto()


@dataclass(frozen=True)
class Pass(Generic[_Job]):
    """
    Attributes:
        needs: what must hold before it.
        leaves: what holds after it.
        spoils: what may no longer hold, unless it leaves that. By default, what any edit spoils.
        when: whether a job has use for it. This is asked before the first pass runs.
    """

    run: Callable[[_Job], None]
    needs: State = State.NOTHING
    leaves: State = State.NOTHING
    spoils: State = State.FOLDED | State.MARKED
    when: Callable[[_Job], bool] = lambda _: True

    @property
    def name(self) -> str:
        return self.run.__name__.strip("_")


def plan(passes: Iterable[Pass[_Job]], upkeep: Sequence[Pass[_Job]]) -> list[Pass[_Job]]:
    """The passes, each after those of `upkeep` that leave what it needs and does not find.

    Raises ValueError for an order that cannot work.
    """
    steps: list[Pass[_Job]] = []
    state = State.NOTHING

    def add(step: Pass[_Job], helpers: Sequence[Pass[_Job]]) -> None:
        nonlocal state
        for index, helper in enumerate(helpers):
            if helper.leaves & step.needs & ~state:
                add(helper, helpers[:index])
        if missing := [each.name for each in State if each & step.needs & ~state]:
            raise ValueError(
                f"The pass {step.name} needs a graph that is {', '.join(map(str, missing))}."
            )
        steps.append(step)
        state = state & ~step.spoils | step.leaves

    for step in passes:
        add(step, upkeep)
    return steps


def run(job: _Job, passes: Iterable[Pass[_Job]], upkeep: Sequence[Pass[_Job]]) -> None:
    """Plan the passes that the job has use for, and then run them."""
    steps = plan([step for step in passes if step.when(job)], upkeep)
    with uncollected():
        for step in steps:
            step.run(job)


@contextmanager
def uncollected() -> Iterator[None]:
    """Pause the cycle collector, which would go through a growing graph again and again.

    No weight waits for it: see `wiring.Variable.to_constant`.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
