"""One product for an attention node's offsets and weights.

TensorRT would merge the two linear layers itself, and then copy each one's result out.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor, is_pinned
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins

from .linear_layers import linear_layer, matrix, side_by_side, with_its_rows


def merge_offsets(e: Editor) -> None:
    """For the layers that no chain took."""
    for plugin in plugins(e, nodes.ATTN):
        if may_pack(plugin):
            offsets, weights = (linear_layer(e, plugin.inputs[r]) for r in ("locations", "weights"))
            if offsets and weights and offsets.inputs[0] is weights.inputs[0]:
                with e.naming(offsets.name):
                    _merge(e, plugin, offsets, weights)
    e.tidy()


def may_pack(plugin: Plugin) -> bool:
    """Ready locations need FP32, which the weights beside them do not."""
    attrs = plugin.attrs
    return attrs["reference_mode"] and not attrs["packed"] and not is_pinned(plugin.node)


def packed_order(heads: int, points: int) -> np.ndarray:
    """The packed input's columns, among all the offsets and then all the weights."""
    places = np.split(np.arange(3 * heads * points), [2 * heads * points])
    return np.hstack([each.reshape(heads, -1) for each in places]).ravel()


def _merge(e: Editor, plugin: Plugin, *layers: gs.Node) -> None:
    *rows, heads, points = e.inferred[plugin.inputs["weights"]].dims
    if not (isinstance(heads, int) and isinstance(points, int)):
        return
    kinds = {(layer.op, len(layer.inputs)) for layer in layers}
    widths = [matrix(layer).shape[1] for layer in layers]
    if len(kinds) > 1 or widths != [2 * heads * points, heads * points]:
        return
    merged = side_by_side(e, layers, packed_order(heads, points))
    if packed := e.reshape_to(merged, [*rows, heads, 3 * points], with_its_rows(layers[0])):
        del plugin.inputs["weights"]
        plugin.inputs["locations"], plugin.attrs["packed"] = packed, 1
        plugin.store()
