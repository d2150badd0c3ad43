"""The nodes at which rounding can change a graph's result outright, by breaking a tie."""

from __future__ import annotations

from typing import Iterable, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from trt_deform.formats.float_types import names

#: These choose rows, and so their order.
RANKING = names("NonMaxSuppression NonZero TopK")
CHOOSING = RANKING | names("ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual")


def find(model: onnx.ModelProto, ops: frozenset[str]) -> dict[str, onnx.NodeProto]:
    """The main graph's nodes of these ops, by the tensor that holds their choice."""
    return {n.output[-1]: n for n in model.graph.node if n.op_type in ops and not n.domain}


def attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(entry.i) for entry in node.attribute if entry.name == name), default)


def forced(
    model: onnx.ModelProto, choices: Mapping[str, np.ndarray], kept: Iterable[str] = ()
) -> onnx.ModelProto:
    """A copy of the model that makes these choices, and has the tensors `kept` as outputs too."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.graph.ClearField("node")
    outputs = {output.name for output in model.graph.output}
    result.graph.output.extend(onnx.ValueInfoProto(name=n) for n in kept if n not in outputs)
    for node in model.graph.node:
        name = node.output[-1]
        if name not in choices:
            result.graph.node.append(node)
            continue
        value = numpy_helper.from_array(choices[name])
        result.graph.node.append(helper.make_node("Constant", [], [name], value=value))
        if node.op_type == "TopK":
            inputs, axis = [node.input[0], name], attribute(node, "axis", -1)
            values = helper.make_node("GatherElements", inputs, node.output[:1], axis=axis)
            result.graph.node.append(values)
    return result
