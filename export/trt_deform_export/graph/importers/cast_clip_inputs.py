"""Repairing what torch's tracer writes at opset 11 for `clamp` on indices.

That opset's Clip takes no integers. The tracer gives it float bounds and casts the result back, but
casts the indices only where it knows their shape. onnxruntime refuses such a file.
"""

from __future__ import annotations

import onnx
from onnx import TensorProto, helper

_OPSET = 11


def cast_clip_inputs(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model`, or a copy with the missing casts. Folding removes any that was not needed."""
    if not any(e.domain in ("", "ai.onnx") and e.version == _OPSET for e in model.opset_import):
        return model
    floats = {t.name for t in model.graph.initializer if t.data_type == TensorProto.FLOAT}
    floats.update(n.output[0] for n in model.graph.node if _type(n) == TensorProto.FLOAT)
    cast_back = {
        node.input[0]
        for node in model.graph.node
        if node.op_type == "Cast" and _type(node) in (TensorProto.INT32, TensorProto.INT64)
    }
    faulty = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "Clip" and node.output[0] in cast_back
        if node.input[0] not in floats and not floats.isdisjoint(node.input[1:])
    }
    if not faulty:
        return model
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for index, node in reversed(list(enumerate(result.graph.node))):
        if node.output[0] in faulty:
            name = f"{node.output[0]}/as_float"
            cast = helper.make_node("Cast", node.input[:1], [name], name, to=TensorProto.FLOAT)
            node.input[0] = name
            result.graph.node.insert(index, cast)
    return result


def _type(node: onnx.NodeProto) -> int | None:
    """The type that a Cast or a Constant gives."""
    codes = (a.i if a.name == "to" else a.t.data_type for a in node.attribute)
    return max(codes, default=None) if node.op_type in ("Cast", "Constant") else None
