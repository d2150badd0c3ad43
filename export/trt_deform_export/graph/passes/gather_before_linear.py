"""Picking rows before the linear layers that treat each row alone.

A two-stage DETR predicts a box for each of thousands of pixels, and keeps a few hundred.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by, unpinned, walk

_ROW_WISE = op_families.ELEMENTWISE | names("Erf Gelu LeakyRelu MatMul Relu")


def pick_rows_first(e: Editor) -> bool:
    """Returns whether there were any such layers."""
    moved = False
    for gather in e.find("GatherElements"):
        rows = _rows(e, gather)
        if rows is not None and (head := _head(e, gather.inputs[0])):
            e.replace(gather.outputs[0], _on_rows(e, head, rows, unpinned(gather.name)))
            e.settle()
            moved = True
    e.tidy()
    return moved


def _rows(e: Editor, gather: gs.Node) -> gs.Tensor | None:
    """The indices [batch, picked, 1], if it takes a few whole rows of [batch, rows, width]."""
    data, index = (e.inferred[tensor].dims for tensor in gather.inputs)
    repeat = made_by(gather.inputs[1], "Expand", "Tile")
    if repeat is None or len(data) != 3 or gather.attrs.get("axis", 0) not in (1, -2):
        return None
    if index[::2] != data[::2] or e.inferred[repeat.inputs[0]].dims != (*index[:2], 1):
        return None
    fewer = isinstance(index[1], int) and not (isinstance(data[1], int) and data[1] <= index[1])
    return repeat.inputs[0] if fewer else None


def _head(e: Editor, data: gs.Tensor) -> list[gs.Node]:
    """In order, the nodes from a linear layer to `data` whose other rows nothing reads."""
    leading = e.inferred[data].dims[:2]

    def can_give_rows(tensor: gs.Tensor) -> bool:
        info = e.inferred[tensor]
        if _is_same_for_all_rows(e, tensor):
            return True
        has_rows = info.dims[:-1] in (leading, leading[1:], (1, leading[1]))
        return has_rows and info.is_float and isinstance(info.dims[-1], int)

    def movable(tensor: gs.Tensor) -> list[gs.Node]:
        node, dims = made_by(tensor, *_ROW_WISE), e.inferred[tensor].dims
        if node is None or len(tensor.outputs) != 1 or e.is_output(tensor) or dims[:-1] != leading:
            return []
        if node.op == "MatMul" and len(e.inferred[node.inputs[1]].dims) != 2:
            return []
        return [node] if all(map(can_give_rows, _operands(node))) else []

    found = walk(movable(data), lambda node: [n for t in _operands(node) for n in movable(t)])
    head: dict[int, gs.Node] = {}
    for node in reversed(found):
        if node.op == "MatMul" or any(id(tensor) in head for tensor in node.inputs):
            head[id(node.outputs[0])] = node
    return list(head.values())


def _operands(node: gs.Node) -> list[gs.Tensor]:
    """Its inputs up to any weights or bounds."""
    return list(node.inputs[: 1 if node.op in ("Clip", "MatMul") else None])


def _is_same_for_all_rows(e: Editor, tensor: gs.Tensor) -> bool:
    shape = e.inferred[tensor].shape
    return shape is not None and shape[-2:-1] in ((), (1,))


def _on_rows(e: Editor, head: list[gs.Node], rows: gs.Tensor, scope: str) -> gs.Tensor:
    """What the last of `head` gives for those rows."""
    made: dict[int, gs.Tensor] = {}
    for node in head:
        inputs = list(node.inputs)
        for place, tensor in enumerate(_operands(node)):
            if id(tensor) in made:
                inputs[place] = made[id(tensor)]
            elif not _is_same_for_all_rows(e, tensor):
                with e.naming(scope):
                    inputs[place] = _pick(e, tensor, rows)
        with e.naming(node.name):
            made[id(node.outputs[0])] = e.op(node.op, *inputs, **node.attrs)
    return made[id(head[-1].outputs[0])]


def _pick(e: Editor, tensor: gs.Tensor, rows: gs.Tensor) -> gs.Tensor:
    width = e.inferred[tensor].numbers[-1]
    for_each_image = e.op("Expand", tensor, e.join(e.size(rows, 0), 1, 1))
    return e.op("GatherElements", for_each_image, e.op("Tile", rows, [1, 1, width]), axis=1)
