"""Letting the frame node write INT8 itself, where only QuantizeLinear nodes read its image."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform.operators.frame import OUTPUT_TYPES, Preprocess
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import add_operator, plugins
from trt_deform_export.graph.passes.normalize_qdq import quantizer


def fuse_frame(e: Editor, target: str | None) -> None:
    if target == "jetpack4":  # whose trtexec cannot be told the output's type, as TensorRT needs
        return
    for plugin in plugins(e, nodes.FRAME):
        image, placement = plugin.node.outputs
        readers = [node for node in image.outputs if node.op not in op_families.MEASURES]
        scale, *others = {_scale(e, node) for node in readers} or {None}
        if others or not scale:
            continue
        int8 = OUTPUT_TYPES.index("int8")
        operator = replace(Preprocess.of(plugin.attrs), output_type=int8, output_scale=scale)
        with e.naming(plugin.scope):
            fused = add_operator(e, operator, plugin.node.inputs)
            for node in readers:
                e.replace(node.outputs[0], fused.output)
            e.replace(image, quantizer(e, "DequantizeLinear", fused.output, scale))
        e.replace(placement, fused.node.outputs[1])
        e.tidy()


def _scale(e: Editor, node: gs.Node) -> float | None:
    """That of a QuantizeLinear to symmetric INT8, if it has one for the whole tensor."""
    if node.op != "QuantizeLinear" or len(node.inputs) < 3:
        return None
    scale, zero = (e.inferred[tensor].value for tensor in node.inputs[1:])
    if scale is None or zero is None or scale.size != 1 or zero.dtype != np.int8 or zero.any():
        return None
    return float(scale.item())
