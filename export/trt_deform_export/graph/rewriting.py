"""A model from elsewhere, with plugin nodes for its foreign nodes and written-out attention."""

from __future__ import annotations

from typing import Sequence

import onnx

from .analysis.input_search import Search
from .analysis.probes import Example
from .importers.converting import RewriteReport
from .pipeline import Job, Task, opened_foreign, run_passes


def rewrite_model(
    model: onnx.ModelProto,
    examples: Sequence[Example],
    target: str | None,
    fp16: bool,
    search: Search | None = None,
) -> tuple[onnx.ModelProto, RewriteReport, list[Example]]:
    """The new model, the report, and the inputs to check it on: `examples`, then invented ones."""
    editor = opened_foreign(model)
    job = Job(Task.REWRITE, editor, target, fp16, examples, search=search or Search())
    return run_passes(job), job.report, job.tried
