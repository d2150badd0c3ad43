"""Fusing a depthwise ConvTranspose and the residual Add after it into one plugin node."""

from __future__ import annotations

from contextlib import suppress

import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by
from trt_deform_export.graph.ir.plugin_nodes import add_plugin

from .fuse_norms import fusable


def fuse_upsampling(e: Editor) -> None:
    """It runs after pinning: a pinned layer stays as it is."""
    for node in fusable(e, "ConvTranspose"):
        # So does one that the plugin does not take, such as one whose sum broadcasts.
        with e.naming(node.name), suppress(ExportError, InputError):
            if _is_depthwise(node):
                _fuse(e, node)
    e.tidy()


def _is_depthwise(node: gs.Node) -> bool:
    """With constant weights, no bias and the same padding on both sides."""
    attrs, weight = node.attrs, node.inputs[1]
    if len(node.inputs) > 2 or not isinstance(weight, gs.Constant) or len(weight.shape) != 4:
        return False
    pads = attrs.get("pads", [0] * 4)
    return (
        tuple(weight.shape[:2]) == (attrs.get("group", 1), 1)
        and pads[:2] == pads[2:]
        and set(attrs.get("dilations", [1])) == {1}
        and not any(attrs.get("output_padding", ()))
        and "output_shape" not in attrs
        and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    )


def _fuse(e: Editor, node: gs.Node) -> None:
    (x, weight), result = node.inputs, node.outputs[0]
    add = e.only_reader(result)
    if not add or not made_by(add.outputs[0], "Add") or e.is_nested(add):
        return
    residual = add.inputs[add.inputs[0] is result]
    ours, theirs = e.inferred[result].dims, e.inferred[residual].dims
    if is_pinned(node) or is_pinned(add) or len(ours) != 4 or ours[:2] != theirs[:2]:
        return
    # Dynamic sizes of two levels cannot be shown to be equal, and no pyramid broadcasts them.
    if any(isinstance(a, int) != isinstance(b, int) for a, b in zip(ours, theirs)):
        return
    taps = e.constant(weight.values[:, 0].transpose(1, 2, 0), weight.name)
    inputs = {"x": x, "residual": residual, "weight": taps}
    strides, pads = node.attrs.get("strides", (1, 1)), node.attrs.get("pads", (0, 0))
    plugin = add_plugin(e, nodes.UPSAMPLE, inputs, stride=tuple(strides), padding=tuple(pads[:2]))
    e.replace(add.outputs[0], plugin.output)
    e.settle()
