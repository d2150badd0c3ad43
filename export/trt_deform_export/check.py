"""Holds a finished graph against PyTorch: stock exporters write wrong files without complaint."""

from __future__ import annotations

import math
from typing import Callable

import onnx

from trt_deform import nodes
from trt_deform.errors import ExportError, InputError
from trt_deform.examples import Case

from .graph import checking
from .graph.checking import Verdict


def plugin_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.domain == nodes.DOMAIN]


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
        raise ExportError(
            f"The graph has nodes that no plugin computes: {', '.join(sorted(foreign))}.",
            "Restate the code that writes them with trt_deform_export.register.",
        )
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) < 2**31 - 2**26:  # protobuf's
        try:
            onnx.checker.check_model(model)
        except onnx.checker.ValidationError as error:
            raise ExportError(f"The graph is not valid ONNX: {error}") from error


def judge(
    model: onnx.ModelProto, case: Case, exact: Callable[[], onnx.ModelProto] | None
) -> Verdict:
    """How the graph does on a case; one that it cannot run is a failure too."""
    try:
        return checking.check_case(model, case, exact)
    except (ExportError, InputError) as error:
        return Verdict(case, math.inf, f"the graph does not run: {error.cause}")


def describe(case: Case) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in case.inputs.items())


FROZEN = (
    "The model turns a size on a dynamic axis into a Python number (int(), .item(), a loop or a "
    "cache), which froze it. Leave that axis out of dynamic_axes."
)
FP16 = "If it passes without fp16=True, its values do not fit FP16: export it in FP32."
UNTRACEABLE = (
    "Look for randomness, state kept between calls, or tied top-k scores (as with untrained "
    "weights or a blank example)."
)
