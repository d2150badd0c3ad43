"""Every entry point selects from the one list of passes, and keeps its order."""

import gc
from types import SimpleNamespace

import pytest

from trt_deform_export.graph import pipeline
from trt_deform_export.graph.pipeline import Job, Pass, Task


@pytest.fixture
def logged(monkeypatch):
    """Runs a list of made-up passes, and gives the names of those that ran."""
    log = []

    def step(name, tasks, result=None, **options):
        return Pass(name, lambda _: log.append(name) or result, tasks, **options)

    passes = (
        step("idle", Task.EXPORT, False, then_fold=True),
        step("edit", Task.EXPORT | Task.LOWER, then_fold=True),
        step("unwanted", Task.EXPORT, when=lambda _: False),
        step("last", Task.LOWER),
    )
    monkeypatch.setattr(pipeline, "PASSES", passes)
    monkeypatch.setattr(pipeline, "fold", lambda _: log.append("fold"))

    def run(task, only=None):
        pipeline.run_passes(Job(task, SimpleNamespace(close=list)), only)
        return log

    return run


@pytest.mark.parametrize(
    ("task", "only", "ran"),
    [
        (Task.EXPORT, None, "idle edit fold"),
        (Task.LOWER, None, "edit fold last"),
        (Task.EXPORT, ["last", "idle"], "idle last"),
    ],
)
def test_passes_are_selected_by_task_or_by_name(logged, task, only, ran):
    assert logged(task, only) == ran.split()


def test_an_unknown_name_is_refused_and_the_collector_is_back(logged):
    with pytest.raises(ValueError, match="no pass named lost"):
        logged(Task.EXPORT, ["edit", "lost"])
    assert gc.isenabled()


def test_each_pass_has_a_name_of_its_own():
    assert len({each.name for each in pipeline.PASSES}) == len(pipeline.PASSES)
