"""Parts of the pipeline, each from one model to another, for the tests of single passes."""

from trt_deform_export.graph.compat import targets
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import LEGALIZATION, Job, Task, run_passes


def legalized(model, target):
    """Rewrite what the target's TensorRT lacks, or raise ExportError naming it."""
    targets.named(target)
    return run_passes(Job(Task.EXPORT, Editor(model), target), LEGALIZATION)


def fuse(model, inputs=None):
    """Fold into each plugin node what surrounds it. `inputs` give the shapes to confirm at."""
    job = Job(Task.EXPORT, Editor(model), examples=inputs or ())
    return run_passes(job, {"downcast_float64", "find_probes", "fuse_plugins"})


def with_pins(model):
    """Prefix the names of the nodes that must stay FP32 in an FP16 engine."""
    return run_passes(Job(Task.EXPORT, Editor(model)), {"pin_fp32"})


def fold_constants(model):
    return run_passes(Job(Task.EXPORT, Editor(model)), {"fold"})
