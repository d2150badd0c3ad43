"""Fusing the NCHW/NHWC transposes around DCNv4 into its plugin node.

TensorRT 8 keeps a convolution's [N, C, H, W] with channels last in memory, which is what the kernel
reads. So the linear layers around the node become 1x1 convolutions, and it takes their maps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, producer
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin, plugins

from .epilogues import folded_affine

_VECTOR = 8


class _Route(NamedTuple):
    """From an NCHW map to a plugin's tensor, or back. The nodes are in the order of the graph."""

    map: gs.Tensor
    steps: list[gs.Node]


def fuse_transposes(e: Editor) -> None:
    for plugin in plugins(e, nodes.AGGREGATE):
        channels = e.inferred[plugin.output].dims[-1:]
        whole = channels and isinstance(channels[0], int) and channels[0] % _VECTOR == 0
        if whole and plugin.attrs["packed"] and not plugin.attrs["channels_first"]:
            with e.naming(plugin.scope):
                _fuse(e, plugin)
    e.tidy()


def _fuse(e: Editor, plugin: Plugin) -> None:
    found = [_route(e, t, t is plugin.output) for t in [*plugin.node.inputs, plugin.output]]
    routes = [route for route in found if route]
    if len(routes) < len(found) or is_pinned(plugin.node):
        return
    x, offset, after = routes
    inputs = {"x": _convolved(e, *x), "offset": _convolved(e, *offset)}
    attrs = {**vars(plugin.operator), "channels_first": 1}
    result = _convolved(e, add_plugin(e, nodes.AGGREGATE, inputs, **attrs).output, after.steps)
    e.replace(after.map, result)
    e.settle()
    last = made_by(result, "Conv")
    if last and (folded := folded_affine(e, result, *(t.values for t in last.inputs[1:]))):
        bias = folded.bias.astype(folded.weight.dtype)
        last.inputs = [last.inputs[0], e.constant(folded.weight), e.constant(bias)]
        e.replace(folded.result, result)
        e.settle()


def _route(e: Editor, tensor: gs.Tensor, forwards: bool) -> _Route | None:
    """From a plugin's input back, or its output on: linear layers, a Transpose, and reshapes."""
    neighbour = e.only_reader if forwards else producer

    def beyond(node: gs.Node) -> gs.Tensor:
        return node.outputs[0] if forwards else _data(node)

    pixels, steps = e.inferred[tensor].dims[:3], []
    while (node := neighbour(tensor)) and _keeps_rows(e, node):
        steps.append(node)
        tensor = beyond(node)
    if node is None or not _is_transpose(e, node, [0, 3, 1, 2] if forwards else [0, 2, 3, 1]):
        return None
    wanted, tensor = (*pixels[:1], e.inferred[tensor].dims[-1], *pixels[1:]), beyond(node)
    if e.inferred[tensor].dims[:2] != wanted[:2]:
        return None
    while e.inferred[tensor].shape != wanted:
        if not (node := neighbour(tensor)) or node.domain or node.op not in RESHAPES:
            return None
        tensor = beyond(node)
    return _Route(tensor, steps if forwards else steps[::-1])


def _is_transpose(e: Editor, node: gs.Node, order: list[int]) -> bool:
    """Whether it is the Transpose of that order, or the same for a flattened map."""
    known = node.op == "Transpose" and e.inferred[node.outputs[0]].shape and not e.is_nested(node)
    return bool(known) and list(node.attrs.get("perm", ())) in (order, [0, 2, 1])


def _data(node: gs.Node) -> gs.Tensor:
    return node.inputs[node.op == "Add" and isinstance(node.inputs[0], gs.Constant)]


def _keeps_rows(e: Editor, node: gs.Node) -> bool:
    """Whether each pixel stays a row, in order: a reshape, or a linear layer or its bias."""
    if node.domain or is_pinned(node) or e.is_nested(node) or not node.inputs:
        return False
    data = _data(node)
    before, after = (e.inferred[tensor].dims[-1:] for tensor in (data, node.outputs[0]))
    if node.op in RESHAPES:
        return bool(before) and before == after
    others = [tensor for tensor in node.inputs if tensor is not data]
    if not others or not all(isinstance(tensor, gs.Constant) for tensor in others):
        return False
    shapes = [tuple(tensor.shape) for tensor in others]
    if node.op == "Add":
        product = made_by(data, "MatMul")
        return shapes == [after] and product is not None and _keeps_rows(e, product)
    plain = all(node.attrs.get(k, v) == v for k, v in (("alpha", 1), ("beta", 1), ("transA", 0)))
    if node.op not in ("MatMul", "Gemm") or not plain:
        return False
    return len(shapes[0]) == 2 and shapes[1:] in ([], [after])


def _convolved(e: Editor, x: gs.Tensor, steps: list[gs.Node]) -> gs.Tensor:
    """The route's linear layers as 1x1 convolutions of `x`."""
    layers: list[list[np.ndarray]] = []
    for node in steps:
        values = [tensor.values for tensor in node.inputs if isinstance(tensor, gs.Constant)]
        if node.op == "Add":
            layers[-1][1] = values[0]
        elif node.op not in RESHAPES:
            weight = values[0] if node.attrs.get("transB") else values[0].T
            bias = values[1] if values[1:] else np.zeros(len(weight), weight.dtype)
            layers.append([weight[:, :, None, None], bias])
    for layer in layers:
        x = e.op("Conv", x, *layer, kernel_shape=[1, 1])
    return x
