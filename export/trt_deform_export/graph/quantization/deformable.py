"""The INT8 plugin nodes for convolution and attention, which stand between a Q and a DQ."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform.operators.int8 import MAX_POINTS, VECTOR, packed
from trt_deform_export.graph.ir.editor import Editor, made_by
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin
from trt_deform_export.graph.passes.normalize_qdq import quantizer, scale_for

#: The convolution writes this many channels at a time.
_OUTPUTS = 8


def _inputs(node: gs.Node) -> dict[str, gs.Tensor]:
    return nodes.spec_of(node.op).of(node.attrs).by_role(node.inputs)


def filters_of(node: gs.Node) -> gs.Tensor:
    return _inputs(node)["weight"]


def has_int8_kernel(e: Editor, node: gs.Node) -> bool:
    """Whether the plugin's integer kernel takes it. Any other way would be slower than FP16."""
    attrs = Plugin(e, node).attrs
    if node.op == nodes.ATTN:
        size = e.inferred[node.inputs[0]].dims[-1:]
        whole = any(isinstance(n, int) and not n % VECTOR for n in size)
        return whole and bool(attrs["softmax"]) and sum(attrs["points"]) <= MAX_POINTS
    outputs, _, _, inputs = filters_of(node).shape
    widths = inputs, inputs * attrs["groups"] // attrs["offset_groups"]
    whole = not any(n % VECTOR for n in widths) and not outputs // attrs["groups"] % _OUTPUTS
    return whole and (attrs["mask_sigmoid"] or not attrs["mask_mode"])


def offset_layers(node: gs.Node) -> list[gs.Node]:
    """The convolutions that make its offsets and mask straight from its own input."""
    places = [tensor for role, tensor in _inputs(node).items() if role in ("offset", "mask")]
    found = [made_by(tensor, "Conv") for tensor in places]
    return [layer for layer in found if layer and layer.inputs[0] is node.inputs[0]]


def in_int8(e: Editor, node: gs.Node, rounded: gs.Tensor, output_scale: np.ndarray) -> gs.Tensor:
    """The node's result as a DQ gives it. `rounded` is its first input after a Q/DQ pair."""
    plugin, (x, input_scale, _) = Plugin(e, node), rounded.inputs[0].inputs
    op, inputs = nodes.ATTN_INT8, {**plugin.inputs, "value": x}
    if node.op == nodes.CONV:
        filters = plugin.inputs["weight"]
        scale = scale_for(np.abs(filters.values).max((1, 2, 3)))
        integers = packed(np.rint(filters.values / scale[:, None, None, None]))
        weight = e.constant(integers, filters.name)
        own = {"x": x, "weight": weight, "weight_scale": e.constant(scale)}
        op, inputs = nodes.CONV_INT8, {**plugin.inputs, **own}
    scales = {"input_scale": float(input_scale.values), "output_scale": float(output_scale)}
    result = add_plugin(e, op, inputs, "", **vars(plugin.operator), **scales).output
    return quantizer(e, "DequantizeLinear", result, float(output_scale))
