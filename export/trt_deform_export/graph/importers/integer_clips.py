"""At opset 11 torch may write `clamp` on indices as a Clip of integers, which came with opset 12.

TensorRT takes such a file, and neither onnx's inference nor onnxruntime does.
"""

from __future__ import annotations

import onnx
from onnx import TensorProto

from trt_deform_export.graph.passes.opsets import raised

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_OPSET = 12


def made_valid(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model`, or a copy at opset 12 if it is older and clamps integers."""
    integers = {tensor.name for tensor in model.graph.initializer if tensor.data_type in _INTEGERS}
    for node in model.graph.node:
        types = [a.i if a.name == "to" else a.t.data_type for a in node.attribute]
        if node.op_type in ("Cast", "Constant") and any(code in _INTEGERS for code in types):
            integers.update(node.output)
        elif node.op_type in ("Clip", "Max", "Min") and not integers.isdisjoint(node.input):
            return raised(model, _OPSET)
    return model
