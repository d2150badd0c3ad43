"""A model from elsewhere, with plugin nodes for its foreign nodes and GridSample attention."""

from __future__ import annotations

from typing import Sequence

import onnx

from .core.editor import Editor
from .core.probes import Example
from .importers.converting import RewriteReport as RewriteReport
from .passes.opsets import raised
from .pipeline import Job, Task, run_passes

# Slice, Clip and Resize take inputs rather than attributes from here on.
_OLDEST_OPSET = 11


def rewrite_model(
    model: onnx.ModelProto, examples: Sequence[Example], target: str | None, fp16: bool
) -> tuple[onnx.ModelProto, RewriteReport, list[Example]]:
    """The new model, the report, and the inputs at whose shapes the changes were confirmed."""
    job = Job(Task.REWRITE, Editor(raised(model, _OLDEST_OPSET)), target, fp16, examples)
    return run_passes(job), job.report, job.tried
