"""Computing with the batch first where a model has it second, as [rows, batch, ...].

nn.MultiheadAttention does so for its projections, and DINO throughout its decoder. Each node that
treats rows alike gets a transpose on both sides, and those between two such nodes then cancel.
"""

from __future__ import annotations

from itertools import product
from typing import Collection

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES, names
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.element_order import orders, swapped
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, is_unknown, quotient
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import (
    Editor,
    SizeOperand,
    is_pinned,
    made_by,
    operands,
    unpinned,
)
from trt_deform_export.graph.ir.plugin_nodes import add_plugin

_ELEMENTWISE = op_families.ELEMENTWISE | names("Erf Gelu Relu")
_LAYERS = "Gemm", "MatMul", nodes.LAYER_NORM
_ROW_WISE = *_ELEMENTWISE, *_LAYERS, "Concat", "Expand", "Gather", "Slice"


def put_batch_first(e: Editor, pinned: set[str]) -> bool:
    """Returns whether any node was replaced. `pinned` gains the scopes of those that had pins."""
    maps = (e.inferred[node.inputs[0]].dims for node in e.find(*nodes.DEFORMABLE))
    batches, changed = {dims[0] for dims in maps if dims}, False
    for node in e.find(*_ROW_WISE, "Tile", nodes.DENSE_ATTN):
        if not node.inputs or len(e.inferred[node.outputs[0]].dims) < 2:
            continue
        with e.naming(scope := unpinned(node.name)):
            if node.op == nodes.DENSE_ATTN:
                result = _attention(e, node)
            else:
                result = _repeated(e, node, batches) or _row_wise(e, node, batches)
        if result:
            pinned.update([scope] * is_pinned(node))
            e.replace(node.outputs[0], result)
            e.settle()
            changed = True
    e.tidy()
    return changed


def _attention(e: Editor, attention: gs.Node) -> gs.Tensor | None:
    """Part the images from the heads, if the queries come from a tensor that has them first."""
    ones, queries, joined, size = e.inferred[attention.inputs[0]].dims
    *_, (source, order) = orders(e, attention.inputs[0])
    channels = e.inferred[source].dims[-1]
    if ones != 1 or not isinstance(channels, int) or not isinstance(size, int) or channels % size:
        return None
    heads = channels // size
    batch = quotient(joined, heads)
    if batch == 1 or order != swapped(batch, queries, channels):
        return None
    parted = (e.reshape(x, e.size(x, 1), -1, heads, size) for x in attention.inputs)
    inputs = dict(zip(("query", "key", "value"), (_swap(e, x) for x in parted)))
    result = add_plugin(e, nodes.DENSE_ATTN, inputs, "", scale=attention.attrs["scale"]).output
    return e.reshape(_swap(e, result), 1, e.size(result, 1), -1, size)


def _repeated(e: Editor, node: gs.Node, batches: Collection[Dim]) -> gs.Tensor | None:
    """Learned queries, [rows, 1, width], for each image."""
    (x, *_), dims = node.inputs, e.inferred[node.outputs[0]].dims
    if node.op not in ("Expand", "Tile") or not isinstance(x, gs.Constant):
        return None
    if len(dims) != 3 or dims[1] not in batches or tuple(x.shape) != (dims[0], 1, dims[2]):
        return None
    given = node.inputs[1]
    if e.inferred[given].dims != (3,):
        return None
    return _swap(e, e.op("Expand", _swap(e, x), e.join(e.slice(given, 0, 1, 2), 1, 1)))


def _row_wise(e: Editor, node: gs.Node, batches: Collection[Dim]) -> gs.Tensor | None:
    data = node.inputs[:1] if node.op in ("Gemm", "MatMul") else operands(node)
    data = list(node.inputs) if node.op == "Where" else data
    dims, shapes = e.inferred[node.outputs[0]].dims, [e.inferred[x].shape for x in data]
    if None in shapes or any(map(is_unknown, dims)):
        return None
    for tensor, batch in product(data, batches):
        if not (found := _moved_axis(e, tensor)):
            continue
        given, source = e.inferred[tensor].dims, e.inferred[found[0]].dims
        if given[:2] == dims[:2] == (source[found[1]], batch) and _keeps_apart(e, node, 2):
            rank = len(dims if node.op in _ELEMENTWISE else given)
            return _swap(e, _copy(e, node, [_aligned(e, x, rank) for x in data]))
        # A Gemm, and what follows it, has both in one axis.
        rows = (source[found[1]] * batch,)
        merged = given[:-1] == dims[:-1] == rows and len(source) > 2
        known = all(e.inferred[x].dims[:-1] in (rows, (1,), ()) for x in data)
        if merged and known and _keeps_apart(e, node, 1):
            size = e.size(*found)
            result = _copy(e, node, [_swap_merged(e, x, size, -1) for x in data])
            return _swap_merged(e, result, -1, size)
    return None


def _moved_axis(e: Editor, tensor: gs.Tensor) -> tuple[gs.Tensor, int] | None:
    """If a transpose put another axis before the first: its input, and that axis."""
    while view := made_by(tensor, *RESHAPES):
        tensor = view.inputs[0]
    if not (node := made_by(tensor, "Transpose")):
        return None
    order = node.attrs.get("perm")
    return (node.inputs[0], order[0]) if order and order[1] == 0 else None


def _keeps_apart(e: Editor, node: gs.Node, leading: int) -> bool:
    """Whether it computes each row, of those that the leading axes count, from that row alone."""
    x, *others = (e.inferred[tensor] for tensor in node.inputs)
    if node.op == "Gemm":
        plain = not node.attrs.get("transA") and all(len(t.dims) == 1 for t in others[1:])
        return plain and leading == 1
    if node.op in _LAYERS:
        return len(x.dims) > leading and (node.op != "MatMul" or len(others[0].dims) == 2)
    if node.op == "Expand":
        result = e.inferred[node.outputs[0]].dims
        return (
            leading == 2 and len(x.dims) == len(result) and all(type(n) is int for n in result[2:])
        )
    if node.op == "Slice":
        axes = others[2].value if len(others) > 2 else None
        return axes is not None and all(axes % len(x.dims) >= leading)
    if node.op in ("Concat", "Gather"):
        return bool(node.attrs.get("axis", 0) % len(x.dims) >= leading)
    return node.op in _ELEMENTWISE


def _copy(e: Editor, node: gs.Node, data: list[gs.Tensor]) -> gs.Tensor:
    """The node on other operands."""
    others = node.inputs[len(data) :]
    if node.op == "Expand":
        others = [e.constant(np.array([1, 1, *e.inferred[node.outputs[0]].dims[2:]]))]
    return e.op(node.op, *data, *others, domain=node.domain, **node.attrs)


def _aligned(e: Editor, x: gs.Tensor, rank: int) -> gs.Tensor:
    """An operand that is broadcast to that rank, with the first two axes swapped."""
    missing = rank - len(e.inferred[x].dims)
    return x if missing > 1 else _swap(e, e.along("Unsqueeze", x, [0]) if missing == 1 else x)


def _swap_merged(e: Editor, x: gs.Tensor, *sizes: SizeOperand) -> gs.Tensor:
    """Swap the two axes of these sizes that its first one holds, unless that is broadcast."""
    if e.inferred[x].dims[:-1] in ((), (1,)):
        return x
    width = e.size(x, 1)
    return e.reshape(_swap(e, e.reshape(x, *sizes, width)), -1, width)


def _swap(e: Editor, x: gs.Tensor) -> gs.Tensor:
    return e.transpose(x, 1, 0, *range(2, len(e.inferred[x].dims)))
