"""One product for the values of all the attention nodes that sample one map.

TensorRT would merge their linear layers itself, and then copy each one's result out.
"""

from __future__ import annotations

import math
from collections import defaultdict

import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform.operators.limits import MAX_CHANNELS, MAX_ELEMENTS
from trt_deform_export.graph.analysis.shape_inference.symbolic import product
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins

from .linear_layers import linear_layer, matrix, side_by_side, with_its_rows


def merge_values(e: Editor) -> None:
    """For the layers that no chain took."""
    found = defaultdict(list)
    for plugin in plugins(e, nodes.ATTN):
        if layer := _projection(e, plugin):
            shape = e.inferred[plugin.inputs["value"]].shape
            found[id(layer.inputs[0]), layer.op, len(layer.inputs), shape].append((plugin, layer))
    for group in found.values():
        if len(group) > 1:
            with e.naming(group[0][1].name):
                _merge(e, *zip(*group))
    e.tidy()


def _projection(e: Editor, plugin: Plugin) -> gs.Node | None:
    """The linear layer that makes its whole value, a row for each pixel."""
    value = plugin.inputs["value"]
    layer, heads = linear_layer(e, value), e.inferred[value].dims[2:]
    if not layer or any(plugin.attrs["value_slice"]) or not all(isinstance(n, int) for n in heads):
        return None
    return layer if matrix(layer).shape[1] == product(heads) else None


def _merge(e: Editor, readers: tuple[Plugin, ...], layers: tuple[gs.Node, ...]) -> None:
    value = e.inferred[readers[0].inputs["value"]]
    (*rows, heads, size), channels = value.dims, math.prod(value.numbers[-2:])
    if channels * len(layers) > MAX_CHANNELS or value.count * len(layers) > MAX_ELEMENTS:
        return
    merged = side_by_side(e, layers)
    if values := e.reshape_to(merged, [*rows, heads * len(layers), size], with_its_rows(layers[0])):
        for place, plugin in enumerate(readers):
            plugin.inputs["value"] = values
            plugin.attrs["value_slice"] = place * channels, channels
            plugin.store()
