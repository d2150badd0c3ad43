"""Emulating a GPU's FP16 rounding. Left alone, onnxruntime keeps FP32 between FP16 nodes."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.shape_inference.inference import has_subgraphs, is_standard
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.onnx_runtime import type_code
from trt_deform_export.graph.ir.wiring import Variable

_F16, _F32 = np.dtype(np.float16), np.dtype(np.float32)
#: The type of these nodes' results does not follow that of their data.
_OWN_TYPE = op_families.RANDOM | op_families.QUANTIZERS | names("CastLike EyeLike")


def round_fp16(editor: Editor) -> None:
    """Run each FP16 node in FP32, and cast its results to FP16 and back.

    Every tensor keeps its name and type. A plugin node is one operation, as its kernel is.
    """
    inferred = editor.inferred
    order = [node for node in editor.graph.nodes if _can_upcast(editor, node)]
    fp16 = {t.name for n in order for t in n.inputs + n.outputs if inferred[t].dtype == _F16}
    in_fp32: dict[str, gs.Tensor] = {}

    def upcast(tensor: gs.Tensor) -> gs.Tensor:
        if tensor.name not in in_fp32:
            in_fp32[tensor.name] = editor.cast(tensor, _F32)
        return in_fp32[tensor.name]

    for node in order:
        for index, tensor in enumerate(node.inputs):
            if tensor.name in fp16:
                node.inputs[index] = upcast(tensor)
        for index, tensor in enumerate(node.outputs):
            if tensor.name in fp16 and node.op != "Cast":
                exact = node.outputs[index] = Variable(editor.name(f"{tensor.name}/exact"))
                editor.op("Cast", exact, to=type_code(_F16)).inputs[0].outputs[0] = tensor
                if node.op in op_families.LAYOUT:  # its values were rounded before
                    in_fp32[tensor.name] = exact
    if order:
        editor.refresh()
        editor.tidy()


def _can_upcast(editor: Editor, node: gs.Node) -> bool:
    known = is_standard(node, editor.opset) or node.domain == nodes.DOMAIN
    if not known or has_subgraphs(node) or node.op in _OWN_TYPE:
        return False
    inputs, outputs = (
        [editor.inferred[tensor].dtype for tensor in tensors if tensor.name]
        for tensors in (node.inputs, node.outputs)
    )
    return all(dtype is not None for dtype in inputs + outputs) and _F16 in inputs
