"""One product for the values of all the attention nodes that sample one map.

TensorRT would merge their linear layers itself, and then copy each one's result out.
"""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform.operators.limits import MAX_CHANNELS, MAX_ELEMENTS
from trt_deform_export.graph.analysis.shape_inference.symbolic import product
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins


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
    """The linear layer that makes its value, and nothing else."""
    tensor = value = plugin.inputs["value"]
    while (view := made_by(tensor, "Reshape")) and e.only_reader(tensor):
        tensor = view.inputs[0]
    if not (layer := made_by(tensor, "Gemm", "MatMul")) or not e.only_reader(tensor):
        return None
    heads, (_, weight, *bias) = e.inferred[value].dims[2:], layer.inputs
    usual = all(layer.attrs.get(name, 1) == 1 for name in ("alpha", "beta"))
    if not usual or layer.attrs.get("transA") or any(plugin.attrs["value_slice"]):
        return None
    constant = all(isinstance(each, gs.Constant) for each in (weight, *bias))
    if not constant or not all(isinstance(size, int) for size in heads) or is_pinned(layer):
        return None
    shapes = {e.inferred[tensor].dims[-1:], *(tuple(each.shape) for each in bias)}
    return layer if len(weight.shape) == 2 and shapes == {(product(heads),)} else None


def _merge(e: Editor, readers: tuple[Plugin, ...], layers: tuple[gs.Node, ...]) -> None:
    value, (x, weight, *bias) = e.inferred[readers[0].inputs["value"]], layers[0].inputs
    (*rows, heads, size), channels = value.dims, math.prod(value.numbers[-2:])
    if channels * len(layers) > MAX_CHANNELS or value.count * len(layers) > MAX_ELEMENTS:
        return
    weights = [
        n.inputs[1].values.T if n.attrs.get("transB") else n.inputs[1].values for n in layers
    ]
    biases = [np.hstack([layer.inputs[2].values for layer in layers])] if bias else []
    merged = e.op(layers[0].op, x, e.constant(np.hstack(weights), weight.name), *biases)
    flattening = made_by(x, "Reshape")
    known = [x, *(flattening.inputs[:1] if flattening else [])]
    if values := e.reshape_to(merged, [*rows, heads * len(layers), size], known):
        for place, plugin in enumerate(readers):
            plugin.inputs["value"] = values
            plugin.attrs["value_slice"] = place * channels, channels
            plugin.store()
