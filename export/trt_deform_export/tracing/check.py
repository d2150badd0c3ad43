"""What the export report says of a graph and its cases."""

from __future__ import annotations

import onnx

from trt_deform.operators import nodes
from trt_deform_export.graph.validation.checking import describe

__all__ = ["deformable_nodes", "describe"]


def deformable_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type in nodes.DEFORMABLE]
