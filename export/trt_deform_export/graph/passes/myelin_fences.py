"""Keeping the layers around a DETR's choice of queries out of FP32 on TensorRT 8.

Only Myelin, its fusing compiler, has gathers. Myelin takes every layer around them that it can, and
runs them all in FP32 if one constant is pinned, as anchors are. It cannot take a LeakyRelu, and one
with a slope of 1 changes no value: that is a fence.
"""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.dead_code import producers
from trt_deform_export.graph.ir.editor import Editor, is_pinned, producer, walk


def add_fences(e: Editor) -> None:
    """The graph must have its final FP32 pins, which are not followed through a fence."""

    def index_readers(node: gs.Node) -> list[gs.Node]:
        return [n for t in node.outputs if not e.inferred[t].is_float for n in _readers(e, t)]

    before_attention = {id(node) for node in walk(e.find(nodes.ATTN), producers)}
    choices = [node for node in e.find("TopK") if id(node) in before_attention]
    inside = {id(node): node for node in walk(choices, index_readers)}
    if not any(map(is_pinned, inside.values())):
        return
    for tensor in {id(t): t for n in inside.values() for t in (*n.inputs, *n.outputs)}.values():
        source = producer(tensor)
        # A plugin is a fence already.
        if source and not source.domain and e.inferred[tensor].is_float:
            leaves = id(source) in inside
            _fence(e, tensor, [n for n in _readers(e, tensor) if (id(n) in inside) != leaves])
    e.tidy()


def remove_fences(e: Editor) -> None:
    for node in e.find("LeakyRelu"):
        if node.attrs.get("alpha") == 1:
            e.replace(node.outputs[0], node.inputs[0])
    e.tidy()


def _readers(e: Editor, tensor: gs.Tensor) -> list[gs.Node]:
    return [n for n in tensor.outputs if n.op not in op_families.MEASURES and not e.is_nested(n)]


def _fence(e: Editor, tensor: gs.Tensor, readers: list[gs.Node]) -> None:
    with e.naming(f"{tensor.inputs[0].name}/fence"):  # which is pinned if its source is
        fenced = e.op("LeakyRelu", tensor, alpha=1.0)
    for reader in readers:
        reader.inputs = [fenced if each is tensor else each for each in reader.inputs]
