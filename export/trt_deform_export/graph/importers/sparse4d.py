"""The nodes that Sparse4D's ports write for its aggregation. All take its Function's arguments."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor

from .foreign_node import ForeignNode

OPS = ("MSDA", "DeformableAttentionAggrPlugin", "DeformableAggregationPlugin")
_V2_RANKS = [4, 2, 1, 4, 5]


def convert(node: ForeignNode) -> gs.Tensor:
    if node.number("num_depths", 0):
        raise ExportError("it also samples a distribution of depths, which the plugin does not")
    editor, inputs = node.editor, node.inputs("features shapes starts locations weights")
    shapes = [editor.inferred[tensor].shape for tensor in inputs.values()]
    ranks = [None if shape is None else len(shape) for shape in shapes]
    if ranks[3] == 6:
        raise ExportError("its locations have six axes, as attention's do, and not Sparse4D's five")
    if ranks[1] == 2 and all(rank in (None, old) for rank, old in zip(ranks, _V2_RANKS)):
        inputs = _from_v2(editor, inputs)
    output = node.add(nodes.MULTIVIEW, inputs, gate=1)
    sizes, starts = (editor.inferred[inputs[role]].value for role in ("shapes", "starts"))
    pixels = editor.inferred[editor.size(inputs["features"], 1)].value
    if sizes is not None and starts is not None and pixels is not None:
        ends = starts + sizes.prod(2, np.int64)
        if (sizes < 1).any() or (starts < 0).any() or (ends > pixels).any():
            raise ExportError(f"its maps do not lie within the {pixels[0]} pixels of its features")
    return output


def _from_v2(e: Editor, inputs: dict[str, gs.Tensor]) -> dict[str, gs.Tensor]:
    """Features [N, cams, S, C], one table for all cameras, and no sum over points."""
    cameras, pixels, channels = (e.size(inputs["features"], axis) for axis in (1, 2, 3))
    numbers = e.op("Range", 0, e.along("Squeeze", cameras, [0]), 1)
    firsts = e.reshape(e.op("Mul", numbers, pixels), -1, 1)
    return {
        "features": e.reshape(inputs["features"], 0, -1, channels),
        "shapes": e.op("Expand", inputs["shapes"], e.join(cameras, 1, 1)),
        "starts": e.op("Add", firsts, e.cast(inputs["starts"], np.int64)),
        "locations": e.along("Unsqueeze", inputs["locations"], [2]),
        "weights": e.along("Unsqueeze", inputs["weights"], [2]),
    }
