"""Upcasting UINT8 to FP32. TensorRT has UINT8 only for inputs and outputs, beside a Cast."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.onnx_runtime import type_code
from trt_deform_export.graph.ir.wiring import Variable

_BLENDS = ("linear", "cubic")
#: These give the same numbers in FP32: they only move or compare values, so nothing wraps around.
_EXACT = op_families.LAYOUT | names(
    """ArgMax ArgMin Clip DepthToSpace Equal GatherElements GatherND Greater GreaterOrEqual Less
    LessOrEqual Max MaxPool Min NonZero Pad ReduceMax ReduceMin Resize Shape Size SpaceToDepth TopK
    Trilu Where"""
)


class Uint8Upcaster:
    """Keeps an FP32 copy of each UINT8 tensor of one graph, whose nodes come in order."""

    def __init__(self) -> None:
        self._copies: dict[str, gs.Tensor] = {}
        self._own: set[str] = set()

    def upcast(self, e: Editor, node: gs.Node) -> bool:
        """Whether the node now reads FP32 copies. A UINT8 result stays, for what still needs it."""
        narrow = [tensor for tensor in node.inputs + node.outputs if is_uint8(e, tensor)]
        if not narrow or node.outputs[0].name in self._own:
            return False
        if node.op == "Cast":
            self._cast(e, node)
            return True
        if node.op not in _EXACT or (node.op == "Resize" and node.attrs.get("mode") in _BLENDS):
            return False
        inputs = [self._in_fp32(e, t) if is_uint8(e, t) else t for t in node.inputs]
        copy = e.op(node.op, *inputs, **node.attrs).inputs[0]
        copy.outputs += [Variable(e.name(tensor.name)) for tensor in node.outputs[1:]]
        olds = list(node.outputs)
        node.outputs = olds[:1]
        for old, new in zip(olds, copy.outputs):
            last = node if old is olds[0] else e.op("Identity", new).inputs[0]
            last.op, last.attrs, last.inputs, last.outputs = "Identity", {}, [new], [old]
            if is_uint8(e, old):
                last.op, last.attrs = "Cast", {"to": type_code(np.uint8)}
                self._copies[old.name] = new
                self._own.add(old.name)
        return True

    def _in_fp32(self, e: Editor, tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name not in self._copies:
            copy = self._copies[tensor.name] = e.cast(tensor, np.float32)
            self._own.add(copy.name)
        return self._copies[tensor.name]

    def _cast(self, e: Editor, node: gs.Node) -> None:
        x, result = node.inputs[0], node.outputs[0]
        if is_uint8(e, x):
            node.inputs = [self._in_fp32(e, x)]
        else:
            whole = e.cast(x, np.int32)
            if e.inferred.dtype(x).kind in "iu":
                whole = e.op("Mod", whole, np.int32(256))
            node.inputs = [e.cast(whole, np.float32)]
        if is_uint8(e, result):
            self._copies[result.name] = node.inputs[0]


def is_uint8(e: Editor, tensor: gs.Tensor) -> bool:
    return bool(e.inferred[tensor].dtype == np.uint8)
