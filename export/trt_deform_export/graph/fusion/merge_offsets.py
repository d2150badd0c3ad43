"""One product for an attention node's offsets and weights.

TensorRT would merge the two linear layers itself, and then copy each one's result out.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins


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


def linear_layer(e: Editor, tensor: gs.Tensor) -> gs.Node | None:
    """The plain linear layer that makes it, but for its shape, and makes nothing else."""
    while (view := made_by(tensor, "Reshape")) and e.only_reader(tensor):
        tensor = view.inputs[0]
    layer = made_by(tensor, "Gemm", "MatMul")
    if not layer or not e.only_reader(tensor) or is_pinned(layer) or layer.attrs.get("transA"):
        return None
    _, weight, *bias = layer.inputs
    usual = all(layer.attrs.get(name, 1) == 1 for name in ("alpha", "beta"))
    if not usual or not all(isinstance(each, gs.Constant) for each in (weight, *bias)):
        return None
    columns = e.inferred[tensor].dims[-1:]
    return (
        layer if len(weight.shape) == 2 and all(tuple(b.shape) == columns for b in bias) else None
    )


def matrix(layer: gs.Node) -> np.ndarray:
    """A linear layer's weights, with a column for each output."""
    return layer.inputs[1].values.T if layer.attrs.get("transB") else layer.inputs[1].values


def _merge(e: Editor, plugin: Plugin, *layers: gs.Node) -> None:
    *rows, heads, points = e.inferred[plugin.inputs["weights"]].dims
    if not (isinstance(heads, int) and isinstance(points, int)):
        return
    found = [(matrix(layer).shape[1], len(layer.inputs)) for layer in layers]
    if found != [(2 * heads * points, 3), (heads * points, 3)]:
        return
    order, (x, weight, _) = packed_order(heads, points), layers[0].inputs
    weights = e.constant(np.hstack(list(map(matrix, layers)))[:, order], weight.name)
    merged = e.op("Gemm", x, weights, np.hstack([n.inputs[2].values for n in layers])[order])
    flattening = made_by(x, "Reshape")
    known = flattening.inputs[:1] if flattening else []
    if packed := e.reshape_to(merged, [*rows, heads, 3 * points], known):
        del plugin.inputs["weights"]
        plugin.inputs["locations"], plugin.attrs["packed"] = packed, 1
        plugin.store()
