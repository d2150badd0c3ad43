"""The order in which a run of reshapes and transposes leaves a tensor's elements."""

from __future__ import annotations

from typing import Iterator, List, Optional, Tuple

import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import REORDERS
from trt_deform_export.graph.ir.editor import Editor, made_by

from .shape_inference.symbolic import Dim, product, quotient

#: The order in which a tensor holds another's elements: a size and a stride for each nested loop.
_Order = Optional[List[Tuple[Dim, Dim]]]
#: No exporter writes a longer run of reshapes and transposes.
_LONGEST_RUN = 12


def in_order(e: Editor, tensor: gs.Tensor) -> _Order:
    return [(product(e.inferred[tensor].dims), 1)]


def swapped(outer: Dim, inner: Dim, width: Dim) -> _Order:
    """That of [inner, outer, width], made from [outer, inner, width]."""
    return [(inner, width), (outer, inner * width), (width, 1)]


def orders(e: Editor, tensor: gs.Tensor) -> Iterator[tuple[gs.Tensor, _Order]]:
    """Itself and each tensor that it reorders, nearest first, with its order of their elements."""
    run: list[gs.Node] = []
    while len(run) <= _LONGEST_RUN:
        order = in_order(e, tensor)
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
