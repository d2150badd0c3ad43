"""Holding a finished graph against reference outputs, for `export` and `rewrite` alike."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

import onnx

from trt_deform import examples, nodes
from trt_deform.compare import compare
from trt_deform.examples import Case, Examples

from .pipeline import run_model, unordered_outputs
from .runtime import typed_inputs


@dataclass(frozen=True)
class Verdict:
    """How a graph did on one case."""

    #: The case as the device will see it.
    case: Case
    error: float
    #: Which output differs, where and by how much; empty if the graph is right.
    failure: str = ""
    #: Set if an FP16 graph differs only by how it breaks tied scores.
    warning: str = ""


def check_case(
    model: onnx.ModelProto, case: Case, exact: Callable[[], onnx.ModelProto] | None = None
) -> Verdict:
    """Raises ExportError or InputError if the graph cannot run on the case's inputs.

    Args:
        exact: for an FP16 graph, makes the same graph in FP32. It is called only on a mismatch.
    """
    layers = [node.output[0] for node in model.graph.node if node.domain == nodes.DOMAIN]
    inputs = typed_inputs(model, case.inputs)
    actual = run_model(model, inputs, layers)
    results = compare(actual, case.outputs, 2e-2 if exact else 1e-3, unordered_outputs(model))
    worst = max(results, key=lambda result: result.error)
    seen = Case(inputs, case.outputs, {name: examples.sample(actual[name]) for name in layers})
    failure = f"the output {worst.name} has a relative error of {worst.error:.2g} {worst.detail}"
    return Verdict(seen, worst.error, "" if worst.passed else failure)


def examples_for(
    model: onnx.ModelProto, verdicts: Sequence[Verdict], target: str | None
) -> Examples:
    """What to save beside the model, from the cases that it passed."""
    return Examples([verdict.case for verdict in verdicts], unordered_outputs(model), target)
