"""Holding a finished graph against reference outputs, for `export` and `rewrite` alike."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Callable, Sequence

import onnx

from trt_deform.comparison.compare import (
    FP16_TOLERANCE,
    FP32_MOST,
    FP32_TOLERANCE,
    INT8_TOLERANCES,
    compare,
    compare_case,
)
from trt_deform.formats import detector, examples
from trt_deform.formats.examples import Case, Examples
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.traits import is_fp16, unordered_outputs
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs
from trt_deform_export.graph.passes.normalize_qdq import is_quantized
from trt_deform_export.graph.pipeline import run_model, runner

from . import choices
from .noise import Noise
from .ordering import Orders
from .suppression import Suppressions

#: An engine sums in another order than the CPU does, so its error may be a few times the graph's.
_HEADROOM = 4
_UNSTEADY = (
    "With INT8, rounding alone changes the results by more than any tolerance, so verify may fail "
    "on a right engine. Use trained weights and real inputs, or judge the engine with eval."
)


@dataclass(frozen=True)
class Verdict:
    """How a graph did on one case."""

    #: The case as the device will see it.
    case: Case
    error: float
    #: Which output differs, where and by how much; empty if the graph is right.
    failure: str = ""
    #: Set if a right engine may differ: by how it breaks tied scores, or rounds to INT8.
    warning: str = ""
    #: The limit that a right engine will keep to.
    tolerance: float = FP32_TOLERANCE


class Checker:
    """Runs one graph on case after case.

    Args:
        exact: makes a graph in FP32 that breaks ties as the reference did. It is called only on
            a mismatch.
        fp16: whether the graph was asked to be FP16; by default, whether `exact` is given.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        exact: Callable[[], onnx.ModelProto] | None = None,
        fp16: bool | None = None,
    ) -> None:
        self._model = model
        self._exact = exact and functools.lru_cache(maxsize=None)(exact)
        self._fp16 = (exact is not None if fp16 is None else fp16) or is_fp16(model)
        self._noise = Noise(model) if is_quantized(model) else None
        in_floats = set(nodes.DEFORMABLE) - set(nodes.INT8)
        self._layers = [node.output[0] for node in model.graph.node if node.op_type in in_floats]
        stored = {entry.key: entry.value for entry in model.metadata_props}.get(detector.KEY)
        self._detector = detector.parse(stored, "the model") if stored else None
        self._orders = None if stored else Orders(model)
        self._suppressions = Suppressions(model)
        needs = self._suppressions.needs + (self._orders.needs if self._orders else [])
        self._run = runner(model, self._layers + needs)

    def __call__(self, case: Case) -> Verdict:
        """Raises ExportError or InputError if the graph cannot run on the case's inputs."""
        seen = Case(typed_inputs(self._model, case.inputs), case.outputs, detector=self._detector)
        seen.int8 = self._noise is not None
        actual = self._run(seen.inputs)
        self._suppressions.check(actual)
        seen.layers = {name: examples.sample(actual[name]) for name in self._layers}
        seen.orders = self._orders.of(seen, actual) if self._orders else []
        limit, unsteady = FP16_TOLERANCE if self._fp16 else FP32_MOST, ""
        if self._noise:
            own = {name: actual[name] for name in seen.outputs if name in actual}
            measured = self._noise.limit(replace(seen, outputs=own))
            limit, unsteady = measured or INT8_TOLERANCES[-1], _UNSTEADY * (not measured)
        results = compare_case(actual, seen, limit)
        worst = max(results, key=lambda result: result.error)
        needed = min(max(FP32_TOLERANCE, _HEADROOM * worst.error), FP32_MOST)
        tolerance = limit if self._fp16 or self._noise else needed
        if worst.passed:
            return Verdict(seen, worst.error, warning=unsteady, tolerance=tolerance)
        failure = f"the output {worst}"
        if (error := self._error_without_ties(seen, limit)) is None:
            return Verdict(seen, worst.error, failure)
        warning = (
            f"Rounding breaks tied scores differently, so {failure}. Given the same choices the "
            "graph is right, but verify may fail here: use trained weights and real inputs."
        )
        return Verdict(seen, error, warning=warning, tolerance=tolerance)

    def _error_without_ties(self, case: Case, limit: float) -> float | None:
        """The error when the graph is given the exact one's choices; None if it still differs."""
        ours = choices.find(self._model, choices.CHOOSING)
        if not (self._exact and ours):
            return None
        exact = self._exact()
        theirs = choices.find(exact, choices.CHOOSING)
        shared = [name for name in ours if name in theirs]
        constants = {t.name for model in (exact, self._model) for t in model.graph.initializer}
        # What each choice is made from must agree too, or it was no tie.
        scores = {
            mine: other
            for name in shared
            for mine, other in zip(ours[name].input, theirs[name].input)
            if mine and constants.isdisjoint((mine, other))
        }
        truth = run_model(exact, case.inputs, [*shared, *scores.values()])
        steered = choices.forced(self._model, {name: truth[name] for name in shared}, scores)
        actual = run_model(steered, case.inputs)
        results = compare_case(actual, case, limit)
        inner = compare(actual, {mine: truth[other] for mine, other in scores.items()}, limit)
        passed = all(result.passed for result in results + inner)
        return max(result.error for result in results) if passed else None


def examples_for(
    model: onnx.ModelProto, verdicts: Sequence[Verdict], target: str | None
) -> Examples:
    """What to save beside the model, from the cases that it passed."""
    cases = [verdict.case for verdict in verdicts]
    return Examples(cases, unordered_outputs(model), target, max(v.tolerance for v in verdicts))
