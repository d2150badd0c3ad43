"""The list of passes: upkeep is put in where it is needed, and a wrong order is refused."""

import gc

import pytest

from trt_deform_export.graph import pipeline
from trt_deform_export.graph.passes import manager
from trt_deform_export.graph.passes.manager import Pass, State


def step(name, **claims):
    def run(log):
        log.append(name)

    run.__name__ = name
    return Pass(run, **claims)


UPKEEP = (
    step("fold", leaves=State.FOLDED),
    step("mark", needs=State.FOLDED, leaves=State.MARKED, spoils=State.NOTHING),
)


def test_upkeep_runs_only_after_what_spoils_it():
    log = []
    passes = [
        step("look", needs=State.MARKED, spoils=State.NOTHING),
        step("edit", needs=State.FOLDED | State.MARKED),
        step("unwanted", needs=State.TYPED, when=lambda _: False),
        step("last", needs=State.FOLDED),
    ]
    manager.run(log, passes, UPKEEP)
    assert log == ["fold", "mark", "look", "edit", "fold", "last"]


def test_a_wrong_order_is_refused_before_any_pass_runs():
    log = []
    passes = [step("a"), step("fit", needs=State.RESTATED), step("b", leaves=State.RESTATED)]
    with pytest.raises(ValueError, match="fit needs a graph that is RESTATED"):
        manager.run(log, passes, UPKEEP)
    assert log == []


def test_the_collector_is_back_after_a_failure():
    with pytest.raises(ZeroDivisionError):
        manager.run(None, [Pass(lambda _: 1 / 0)], ())
    assert gc.isenabled()


@pytest.mark.parametrize("target", ["jetpack5", "jetpack6"])
@pytest.mark.parametrize("task", pipeline.Task)
def test_every_task_has_an_order_that_works(task, target):
    job = pipeline.Job(task, None, target)
    planned = manager.plan([p for p in pipeline.PASSES if p.when(job)], pipeline.UPKEEP)
    names = [p.name for p in planned]
    last = ["fold", "mark", "mark_constants"] + ["add_fences"] * (target == "jetpack5")
    assert names[-len(last) :] == last
    assert ("speed_up" in names) == (target == "jetpack5")
