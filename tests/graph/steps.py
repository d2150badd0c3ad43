"""Parts of the pipeline, each from one model to another, for the tests of single passes."""

from trt_deform_export.graph.compat import targets
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.passes.manager import Pass
from trt_deform_export.graph.pipeline import (
    _FIT,
    _FOLD,
    _FUSE,
    _NARROW,
    _PROBE,
    _RESTATE,
    Job,
    Task,
    _mark,
    run_passes,
)


def legalized(model, target):
    """Rewrite what the target's TensorRT lacks, or raise ExportError naming it."""
    targets.named(target)
    return run_passes(Job(Task.PREPARE, Editor(model), target), [_NARROW, _RESTATE, _FIT])


def fuse(model, inputs=None):
    """Fold into each plugin node what surrounds it. `inputs` give the shapes to confirm at."""
    job = Job(Task.PREPARE, Editor(model), examples=inputs or ())
    return run_passes(job, [_PROBE, _FUSE, _FOLD])


def with_pins(model):
    """Prefix the names of the nodes that must stay FP32 in an FP16 engine."""
    return run_passes(Job(Task.PREPARE, Editor(model)), [Pass(_mark)])
