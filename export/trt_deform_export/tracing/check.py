"""Holds a finished graph against PyTorch: stock exporters write wrong files without complaint."""

from __future__ import annotations

import math
from typing import Callable

import onnx

from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats.examples import Case
from trt_deform.operators import nodes
from trt_deform_export.graph.ir import storage, weights
from trt_deform_export.graph.validation.checking import Checker, Verdict


class ForeignNodes(ExportError):
    """The graph has another project's nodes."""


def deformable_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type in nodes.DEFORMABLE]


def used_tensors(body: onnx.GraphProto) -> set[str]:
    used = {name for node in body.node for name in node.input}
    for attribute in (attribute for node in body.node for attribute in node.attribute):
        if attribute.HasField("g"):
            used |= used_tensors(attribute.g)
    return used | {value.name for value in body.output}


def check_structure(model: onnx.ModelProto) -> None:
    foreign = {
        f"{node.domain}::{node.op_type}"
        for node in model.graph.node
        if node.domain not in ("", "ai.onnx", nodes.DOMAIN)
    }
    if foreign:
        raise ForeignNodes(
            f"The graph has nodes that no plugin computes: {', '.join(sorted(foreign))}.",
            "Restate the code that writes them with trt_deform_export.register.",
        )
    model = weights.of(model)
    if not storage.too_large(model):
        try:
            onnx.checker.check_model(model)
        except onnx.checker.ValidationError as error:
            raise ExportError(f"The graph is not valid ONNX: {error}") from error


class Judge:
    """Says how a graph does on each case; one that it cannot run is a failure too.

    Args:
        exact: for an FP16 graph, makes the same graph in FP32.
    """

    def __init__(self, model: onnx.ModelProto, exact: Callable[[], onnx.ModelProto] | None) -> None:
        self._checker = Checker(model, exact)
        self._exact = exact

    def __call__(self, case: Case) -> Verdict:
        try:
            return self._checker(case)
        except (ExportError, InputError) as error:
            raise_if_exhausted(error)
            return Verdict(case, math.inf, f"{DOES_NOT_RUN}: {error.cause}")

    def passes_in_fp32(self, case: Case) -> bool:
        """False for a graph that is FP32 already."""
        return self._exact is not None and not Judge(self._exact(), None)(case).failure


def describe(case: Case) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in case.inputs.items())


DOES_NOT_RUN = "it does not run"
FROZEN = (
    "The model turns a size on a dynamic axis into a Python number (a branch, a loop or a cache), "
    "which froze it. Compute with tensors there, or leave that axis out of dynamic_axes."
)
UNLOCATED = "The exporter froze or mistranslated something that such inputs change."
FP16 = "It passes in FP32, so its values do not fit FP16: export it without fp16=True."
UNTRACEABLE = (
    "Look for randomness, state kept between calls, or tied top-k scores (as with untrained "
    "weights or a blank example)."
)
