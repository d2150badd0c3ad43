"""Removing the transposes around attention that cancel, even with a linear layer between them.

nn.MultiheadAttention puts the batch second for its projections, and then joins it with the heads.
"""

from __future__ import annotations

from typing import Iterator, List, Optional, Tuple

import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import REORDERS
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, product, quotient
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, unpinned
from trt_deform_export.graph.ir.plugin_nodes import add_plugin

#: The order in which a tensor holds another's elements: a size and a stride for each nested loop.
_Order = Optional[List[Tuple[Dim, Dim]]]
#: No exporter writes a longer run of reshapes and transposes.
_LONGEST_RUN = 10


def cancel_transposes(e: Editor) -> None:
    for node in e.find(nodes.DENSE_ATTN):
        with e.naming(node.name.rpartition("/")[0]):
            _put_batch_first(e, node)
    e.tidy()
    for node in e.find("Transpose"):
        if node.inputs and not is_pinned(node) and e.inferred[node.outputs[0]].is_float:
            with e.naming(unpinned(node.name)):
                if result := _untransposed(e, node.outputs[0]):
                    e.replace(node.outputs[0], result)
                    e.settle()
    e.tidy()


def _put_batch_first(e: Editor, attention: gs.Node) -> None:
    """Part the images from the heads, if the queries come from a tensor that has them first."""
    ones, queries, joined, size = e.inferred[attention.inputs[0]].dims
    *_, (source, order) = _orders(e, attention.inputs[0])
    channels = e.inferred[source].dims[-1]
    if ones != 1 or not isinstance(channels, int) or not isinstance(size, int) or channels % size:
        return
    heads = channels // size
    batch = quotient(joined, heads)
    if order == _in_order(e, source) and (layer := made_by(source, "Gemm")):
        *_, (source, order) = _orders(e, layer.inputs[0])
    if batch == 1 or order != _swapped(batch, queries, e.inferred[source].dims[-1]):
        return
    parted = (e.reshape(x, e.size(x, 1), -1, heads, size) for x in attention.inputs)
    inputs = dict(zip(("query", "key", "value"), (e.transpose(x, 1, 0, 2, 3) for x in parted)))
    result = add_plugin(e, nodes.DENSE_ATTN, inputs, scale=attention.attrs["scale"]).output
    result = e.reshape(e.transpose(result, 1, 0, 2, 3), 1, e.size(result, 1), -1, size)
    e.replace(attention.outputs[0], result)
    e.settle()


def _untransposed(e: Editor, tensor: gs.Tensor) -> gs.Tensor | None:
    dims, found = e.inferred[tensor].dims, list(_orders(e, tensor))
    for source, order in found[:0:-1]:
        if order == _in_order(e, source):
            return e.reshape_to(source, dims, [source])
    source, order = found[-1]
    layer = made_by(source, "Gemm") if e.only_reader(source) else None
    if not (layer and order) or is_pinned(layer) or layer.attrs.get("transA") or len(order) != 3:
        return None
    rows, *weights = layer.inputs
    *_, (x, before) = _orders(e, rows)
    (outer, _), (inner, _), _ = order
    inputs, outputs = e.inferred[rows].dims[-1], e.inferred[source].dims[-1]
    if (before, order) != (_swapped(outer, inner, inputs), _swapped(inner, outer, outputs)):
        return None
    if not isinstance(inputs, int) or any(len(e.inferred[t].dims) > 1 for t in weights[1:]):
        return None
    with e.naming(layer.name):
        result = e.op("Gemm", e.reshape(x, -1, inputs), *weights, **layer.attrs)
    return e.reshape_to(result, dims, [x])


def _in_order(e: Editor, tensor: gs.Tensor) -> _Order:
    return [(product(e.inferred[tensor].dims), 1)]


def _swapped(outer: Dim, inner: Dim, width: Dim) -> _Order:
    """That of [inner, outer, width], made from [outer, inner, width]."""
    return [(inner, width), (outer, inner * width), (width, 1)]


def _orders(e: Editor, tensor: gs.Tensor) -> Iterator[tuple[gs.Tensor, _Order]]:
    """Itself and each tensor that it reorders, nearest first, with its order of their elements."""
    run: list[gs.Node] = []
    while len(run) <= _LONGEST_RUN:
        order = _in_order(e, tensor)
        for node in run:
            order = _transposed(e, node, order) if node.op == "Transpose" else order
        yield tensor, order
        if not (last := made_by(tensor, *REORDERS)) or not e.inferred[last.inputs[0]].shape:
            return
        run, tensor = [last, *run], last.inputs[0]


def _transposed(e: Editor, node: gs.Node, order: _Order) -> _Order:
    """None if an axis ends within a loop's step."""
    loops, axes = list(order or ()), []
    for rest in e.inferred[node.inputs[0]].dims:
        own = []
        while rest != 1:
            if not loops or rest == 0 or loops[0][0] == 0:
                return None
            size, stride = loops.pop(0)
            if (inner := quotient(size, rest)) * rest == size and inner != 1:
                loops.insert(0, (inner, stride))
                size, stride = rest, stride * inner
            elif quotient(rest, size) * size != rest:
                return None
            own.append((size, stride))
            rest = quotient(rest, size)
        axes.append(own)
    merged: list[tuple[Dim, Dim]] = []
    for axis in node.attrs.get("perm") or range(len(axes))[::-1]:
        for size, stride in axes[axis]:
            joins = merged and merged[-1][1] == size * stride
            merged.append((merged.pop()[0] * size if joins else size, stride))
    return merged
