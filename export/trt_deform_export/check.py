"""Holds a finished graph against PyTorch: stock exporters write wrong files without complaint."""

from __future__ import annotations

from typing import Sequence

import onnx

from trt_deform import examples, nodes
from trt_deform.compare import compare
from trt_deform.errors import Error, ExportError
from trt_deform.examples import Case

from . import graph

#: By fp16. FP32 rounding gives about 1e-6; a wrong graph gives 1e-2 or more.
TOLERANCE = {False: 1e-3, True: 2e-2}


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


def check_outputs(
    model: onnx.ModelProto, cases: Sequence[Case], fp16: bool
) -> tuple[list[Case], list[float]]:
    """The cases as the device will see them, and the largest error of each."""
    types = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in model.graph.input
    }
    layers = [node.output[0] for node in plugin_nodes(model)]
    unordered = graph.unordered_outputs(model)
    checked, errors = [], []
    for index, case in enumerate(cases):
        # The exporters drop an input that no output depends on.
        inputs = {name: case.inputs[name].astype(dtype) for name, dtype in types.items()}
        remedy = _FROZEN if index else _FP16 if fp16 else _UNTRACEABLE
        try:
            actual = graph.run_model(model, inputs, extra_outputs=layers)
        except Exception as error:  # onnxruntime's errors share no base class
            cause = error.cause if isinstance(error, Error) else str(error)
            raise ExportError(f"The graph fails at {describe(case)}: {cause}", remedy) from error
        results = compare(actual, case.outputs, TOLERANCE[fp16])
        if unordered:
            # Rows still in order need no matching, which is harsh on rows that are almost zero.
            matched = compare(actual, case.outputs, TOLERANCE[fp16], unordered)
            results = min(results, matched, key=lambda found: max(r.error for r in found))
        for result in results:
            if not result.passed:
                raise ExportError(
                    f"At {describe(case)}, the output {result.name} differs from PyTorch's: "
                    f"relative error {result.error:.2g}, limit {TOLERANCE[fp16]:g}"
                    + (f" ({result.detail})." if result.detail else "."),
                    remedy,
                )
        samples = {name: examples.sample(actual[name]) for name in layers}
        checked.append(Case(inputs, case.outputs, samples))
        errors.append(max(result.error for result in results))
    return checked, errors


def describe(case: Case) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in case.inputs.items())


_FROZEN = (
    "The model turns a size on a dynamic axis into a Python number (int(), .item(), a loop or a "
    "cache), which froze it. Leave that axis out of dynamic_axes."
)
_FP16 = "If it passes without fp16=True, its values do not fit FP16: export it in FP32."
_UNTRACEABLE = (
    "Look for randomness, state kept between calls, or tied top-k scores (as with untrained "
    "weights or a blank example)."
)
