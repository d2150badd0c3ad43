"""Checks a finished graph against reference outputs, for `export`, `rewrite` and `quantize`."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Callable, Iterator, Sequence

import numpy as np
import onnx

from trt_deform.comparison.compare import (
    FP16_TOLERANCE,
    FP32_MOST,
    FP32_TOLERANCE,
    INT8_TOLERANCES,
    compare,
    compare_case,
)
from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats import detector, examples, float_types
from trt_deform.formats.examples import Case, Examples
from trt_deform.operators import nodes
from trt_deform_export.graph.compat.boxes import FEWER_CANDIDATES, MAX_CANDIDATES
from trt_deform_export.graph.ir import storage, weights
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs
from trt_deform_export.graph.passes.normalize_qdq import is_quantized
from trt_deform_export.graph.pipeline import runner

from . import choices
from .noise import Noise
from .ordering import Orders
from .ranks import Ranks

#: An engine sums in another order than the CPU does, so its error may be a few times the graph's.
_HEADROOM = 4
TIED = "Rounding breaks tied scores differently"
_TOO_NOISY = (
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
    #: False if the failure is that the graph cannot run on the case's inputs.
    ran: bool = True
    #: False for a made-up case that the graph passes only here, so that it must not be saved.
    save: bool = True


class ForeignNodes(ExportError):
    """The graph has another project's nodes."""


def check_structure(model: onnx.ModelProto) -> None:
    """Raise ExportError unless the model is valid ONNX, of standard nodes and ours alone."""
    foreign = {
        f"{node.domain}::{node.op_type}"
        for node in model.graph.node
        if node.domain not in ("", "ai.onnx", nodes.DOMAIN)
    }
    if foreign:
        raise ForeignNodes(
            f"The graph has nodes that no plugin computes: {', '.join(sorted(foreign))}.",
            "Register a replacement for the code that writes them: trt_deform_export.register.",
        )
    model = weights.as_inputs(model)
    if not storage.too_large(model):
        try:
            onnx.checker.check_model(model)
        except onnx.checker.ValidationError as error:
            raise ExportError(f"The graph is not valid ONNX: {error}") from error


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
        self.model = model
        self._exact = exact and functools.lru_cache(maxsize=None)(exact)
        self._fp16 = (exact is not None if fp16 is None else fp16) or is_fp16(model)
        self._noise = Noise(model) if is_quantized(model) else None
        in_floats = set(nodes.DEFORMABLE) - set(nodes.INT8)
        self._layers = [node.output[0] for node in model.graph.node if node.op_type in in_floats]
        stored = {entry.key: entry.value for entry in model.metadata_props}.get(detector.KEY)
        self._detector = detector.parse(stored, "the model") if stored else None
        self._orders = None if stored else Orders(model)
        self._ranks = Ranks(model) if stored and not self._noise else None
        constants = {tensor.name for tensor in model.graph.initializer}
        suppressions = choices.find(model, frozenset(["NonMaxSuppression"])).values()
        self._nms = [node for node in suppressions if node.input[1] not in constants]
        needs = [name for node in self._nms for name in (node.input[1], node.output[0])]
        needs += self._orders.needs if self._orders else []
        needs += self._ranks.needs if self._ranks else []
        self._run = runner(model, self._layers + needs)

    def __call__(self, case: Case) -> Verdict:
        """Raises ExportError or InputError if the graph cannot run on the case's inputs."""
        seen = Case(typed_inputs(self.model, case.inputs), case.outputs, detector=self._detector)
        seen.int8 = self._noise is not None
        actual = self._run(seen.inputs)
        for node in self._nms:
            _check_candidates(node, actual)
        seen.layers = {name: examples.sample(actual[name]) for name in self._layers}
        seen.orders = self._orders.of(seen, actual) if self._orders else []
        seen.fp16_tolerance = self._ranks.limit(seen, actual) if self._ranks else 0.0
        limit, warning = FP16_TOLERANCE if self._fp16 else FP32_MOST, ""
        if self._noise:
            own = {name: actual[name] for name in seen.outputs if name in actual}
            measured = self._noise.limit(replace(seen, outputs=own))
            limit, warning = (measured, "") if measured else (INT8_TOLERANCES[-1], _TOO_NOISY)
        worst = max(compare_case(actual, seen, limit), key=lambda result: result.error)
        if worst.passed:
            return Verdict(seen, worst.error, "", warning, self._tolerance(worst.error, limit))
        verdict = Verdict(seen, worst.error, f"the output {worst}", tolerance=limit)
        if self._exact and choices.find(self.model):
            exact = choices.of_graph(self.model, self._exact(), seen.inputs)
            return self.excuse_ties(verdict, exact)
        return verdict

    def attempt(self, case: Case) -> Verdict:
        """As a call, but a case on which the graph cannot run is a failure like any other."""
        try:
            return self(case)
        except (ExportError, InputError) as error:
            raise_if_exhausted(error)
            return Verdict(case, math.inf, f"it does not run: {error.cause}", ran=False)

    def passes_in_fp32(self, case: Case) -> bool:
        """Whether the `exact` graph is right. False if there is none."""
        return self._exact is not None and not Checker(self._exact()).attempt(case).failure

    def excuse_ties(self, failed: Verdict, reference: choices.Choices) -> Verdict:
        """Turn a failure into a warning, if the graph is right given its reference's choices.

        Matching rows does not cover every tie: DINO gives each of its 900 ranks a query of its
        own, so one swap changes its outputs.
        """
        case, limit = failed.case, failed.tolerance
        if not reference.made:
            return failed
        try:
            forced = choices.Forced(self.model, reference.made, reference.scores)
            actual = forced(case.inputs, reference.made)
        except ExportError as error:  # the choices do not suit the graph
            raise_if_exhausted(error)
            return failed
        orders = [order for order in case.orders or () if order.ragged or not reference.fix_rows]
        results = compare_case(actual, replace(case, orders=orders), limit)
        worst = max(result.error for result in results)
        tolerance = self._tolerance(worst, limit)
        if not all(r.passed for r in results + compare(actual, reference.scores, tolerance)):
            return failed
        warning = (
            f"{TIED}, so {failed.failure}. Given the same choices the graph is right, but verify "
            "may fail here: use trained weights and real inputs."
        )
        warning = "" if allows_ties(case, limit) else warning
        return Verdict(case, worst, warning=warning, tolerance=tolerance)

    def _tolerance(self, error: float, limit: float) -> float:
        """What to allow an engine, where the graph has this error and is held to this limit."""
        if self._fp16 or self._noise:
            return limit
        return min(max(FP32_TOLERANCE, _HEADROOM * error), limit)


def is_fp16(model: onnx.ModelProto) -> bool:
    """Whether the graph computes mainly in FP16, so that its engine is an FP16 one."""
    types: dict[str, int] = {}

    def walk(graph: onnx.GraphProto) -> Iterator[float_types.Node]:
        types.update((info.name, info.type.tensor_type.elem_type) for info in graph.input)
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        for node in graph.node:
            codes = [a.i for a in node.attribute if a.name in float_types.TYPE_ATTRIBUTES]
            codes += [a.t.data_type for a in node.attribute if a.HasField("t")]
            ends = tuple(node.output), tuple(node.input)
            yield float_types.Node(node.name, node.op_type, *ends, *codes[:1])
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g)

    return float_types.mainly_fp16(list(walk(model.graph)), types)


def describe(case: Case) -> str:
    """Its input shapes, as `--shapes` takes them."""
    return ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in case.inputs.items())


def allows_ties(case: Case, tolerance: float) -> bool:
    """Whether every engine of a graph with this tolerance gets the case's measured limit."""
    return bool(case.fp16_tolerance) and tolerance >= FP16_TOLERANCE


def has_nan(case: Case) -> bool:
    return any(np.isnan(output).any() for output in case.outputs.values())


def examples_for(verdicts: Sequence[Verdict], target: str | None) -> Examples:
    """What to save beside the model, from the cases that it passed."""
    in_fp16 = max(verdict.case.fp16_tolerance for verdict in verdicts)
    cases = [replace(verdict.case, fp16_tolerance=in_fp16) for verdict in verdicts]
    return Examples(cases, target=target, tolerance=max(v.tolerance for v in verdicts))


def _check_candidates(nms: onnx.NodeProto, tensors: choices.Arrays) -> None:
    """For numbers of boxes that only a run shows. A fixed number is refused by the target."""
    scores, kept = tensors[nms.input[1]], tensors[nms.output[0]]
    for image, own in enumerate(scores):
        worst = scores[tuple(kept[kept[:, 0] == image].T)].min(initial=np.inf)
        if (own > worst).sum() >= MAX_CANDIDATES:
            raise ExportError(
                f"The NMS {nms.name!r} keeps boxes beyond the best {MAX_CANDIDATES}, "
                "which are all that TensorRT considers: it must be given fewer.",
                FEWER_CANDIDATES,
            )
