"""Tells a wrong graph from one that ranks nearly equal scores otherwise than PyTorch does.

DINO gives each of its 900 ranks a query of its own, so one such swap changes its outputs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np
import onnx
from torch.overrides import TorchFunctionMode

from trt_deform.comparison.compare import compare
from trt_deform_export.graph.pipeline import run_model
from trt_deform_export.graph.validation import choices
from trt_deform_export.graph.validation.checking import Verdict
from trt_deform_export.patching import swap

from . import check
from .references import References


def excused(verdict: Verdict, model: onnx.ModelProto, references: References) -> Verdict:
    """The verdict, with a warning for its failure if the graph is right given PyTorch's top-k."""
    nodes, case = choices.find(model, frozenset(["TopK"])), verdict.case
    if not nodes or not verdict.failure or verdict.failure.startswith(check.DOES_NOT_RUN):
        return verdict
    with _Rankings() as rankings:
        references.run(list(references.tensors(case).values()))
    values = [node.output[0] for node in nodes.values()]
    own = run_model(model, case.inputs, [*nodes, *values])
    if [own[name].shape for name in nodes] != [each.shape for each in rankings.indices]:
        return verdict
    chosen = dict(zip(nodes, rankings.indices))
    second = check.Judge(choices.forced(model, chosen), None)(case)
    if second.failure:
        return verdict
    # It was a tie only if, rank by rank, the graph scores PyTorch's choice as it does its own.
    theirs = run_model(choices.forced(model, chosen, values), case.inputs)
    scores = compare(theirs, {name: own[name] for name in values}, second.tolerance)
    if not all(result.passed for result in scores):
        return verdict
    warning = (
        f"Rounding ranks nearly equal scores differently, so {verdict.failure}. Given PyTorch's "
        "ranks the graph is right, but verify may fail here: try another input."
    )
    return replace(second, case=case, warning=warning)


class _Rankings(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.indices: list[np.ndarray] = []

    def __torch_function__(
        self,
        func: swap.Call,
        types: Sequence[type],
        args: swap.Args = (),
        kwargs: swap.Kwargs | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == "topk":
            self.indices.append(result[1].numpy().copy())
        return result
