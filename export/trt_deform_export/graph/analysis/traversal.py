"""The nodes upstream or downstream of a place in the graph."""

from __future__ import annotations

from typing import Callable, Iterable

import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor, producer, walk

_Filter = Callable[[gs.Node], object]


def consumers(node: gs.Node) -> list[gs.Node]:
    return [reader for tensor in node.outputs for reader in tensor.outputs]


def downstream(starts: Iterable[gs.Node], follows: _Filter | None = None) -> list[gs.Node]:
    """`starts` and all that depends on them, by way of the nodes that `follows` accepts."""
    return walk(starts, lambda node: list(filter(follows, consumers(node))))


def float_producers(e: Editor, tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
    return [node for t in tensors if e.inferred[t].is_float and (node := producer(t))]


def upstream(
    e: Editor, tensors: Iterable[gs.Tensor], follows: _Filter | None = None
) -> list[gs.Node]:
    """The float computation that gives `tensors`, as far back as `follows` accepts its nodes."""
    starts = filter(follows, float_producers(e, tensors))
    return walk(starts, lambda node: list(filter(follows, float_producers(e, node.inputs))))
