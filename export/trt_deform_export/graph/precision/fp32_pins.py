"""Pinning to FP32 the nodes that FP16 would ruin. A pin is a name prefix, which builders act on."""

from __future__ import annotations

import math
import re
from typing import Dict, Iterable, Optional, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import REORDERS, names
from trt_deform.operators import nodes, spec_of
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim
from trt_deform_export.graph.analysis.traversal import downstream, upstream
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import (
    Editor,
    is_pinned,
    made_by,
    operands,
    producer,
    unpinned,
    walk,
)
from trt_deform_export.graph.ir.plugin_nodes import fp32_ports, plugins

from .overflow import overflowing
from .ranges import measure
from .underflow import after_statistic, underflowing, watched

#: An output whose name starts so holds boxes in pixels, for a whole detector to choose among.
BOXES = "candidate_boxes"
#: Coordinates are followed back through these; anything else is a layer of the network.
_COORDINATE = (
    op_families.LAYOUT | op_families.ELEMENTWISE | op_families.REDUCTIONS | op_families.PICKERS
) | names("Atan ConstantOfShape CumSum Range")
_LINEAR = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_FOLLOWED = {("", op) for op in (*_COORDINATE, *_LINEAR)} | {
    (nodes.DOMAIN, op) for op in (nodes.LAYER_NORM, nodes.GROUP_NORM, nodes.GATHER_ROWS)
}
#: The decoding node has outputs of integers, and always computes in FP32. A chain's steps have
#: types of their own.
_UNPINNABLE = op_families.QUANTIZERS | {nodes.DECODE, nodes.CHAIN}
_BROADCASTING = op_families.ARITHMETIC | names("Max Min Mod Pow Sum Where")
#: Homogeneous coordinates in space have four components.
_MAX_COMPONENTS = 4

#: By the id of a node that only reorders values, the node that computed them.
_Origins = Dict[int, Optional[gs.Node]]


def pin_fp32(editor: Editor, examples: Sequence[Example] = ()) -> None:
    """Pin coordinates, norms, and what overflows or underflows, on `examples` too if given."""
    editor.tidy()
    ranges = measure(editor, examples, watched(editor) if examples else ())
    found = _coordinates(editor) + _normalisation(editor) + _around_chains(editor)
    set_pins(editor, found + overflowing(editor, ranges) + underflowing(editor, ranges))


def set_pins(editor: Editor, found: Iterable[gs.Node]) -> None:
    """Pin those of the nodes that can take a pin."""
    chosen = {id(node) for node in found}
    for node in editor.graph.nodes:
        # TensorRT refuses a float precision on a layer of integers, as on a cast to FP16.
        result = editor.inferred[node.outputs[0]]
        downcasts = node.op == "Cast" and result.dtype != np.float32
        pinnable = result.is_float and not downcasts and node.op not in _UNPINNABLE
        if id(node) in chosen and pinnable and not is_pinned(node):
            editor.rename(node, _pinned_name(node.name))


def pin_constants(editor: Editor) -> None:
    """Give the pinned nodes constants of their own, pinned too and of the result's rank.

    trtexec pins layers by name. The parser names a constant's layer after it, but not the layer
    that it would add to raise its rank.
    """
    made: dict[tuple[str, int], gs.Constant] = {}
    for node in filter(is_pinned, editor.graph.nodes):
        data = {tensor.name for tensor in operands(node)}
        shape = editor.inferred[node.outputs[0]].shape if node.op in _BROADCASTING else None
        for index, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant) and tensor.name in data and tensor.dtype == "f4":
                values = tensor.values[(None,) * (len(shape or ()) - tensor.values.ndim) + (...,)]
                key = tensor.name, values.ndim
                if tensor.name.startswith(nodes.FP32_PREFIX) and values.ndim == tensor.values.ndim:
                    continue
                if key not in made:
                    made[key] = editor.constant(values, _pinned_name(unpinned(tensor.name)))
                node.inputs[index] = made[key]


def _pinned_name(name: str) -> str:
    # trtexec's --layerPrecisions gives these three characters a meaning.
    return nodes.FP32_PREFIX + re.sub("[:,*]", "_", name)


def _coordinates(editor: Editor) -> list[gs.Node]:
    """The samplers, and the arithmetic that computes coordinates, back to the network's layers."""
    inferred, origins = editor.inferred, _origins(editor)

    def is_arithmetic(node: gs.Node) -> bool:
        return (node.domain, node.op) in _FOLLOWED and not _finishes_layer(editor, origins, node)

    ends = [
        plugin.inputs[role]
        for plugin in plugins(editor)
        for role in spec_of(plugin.node.op).coordinates(plugin.attrs)
        if role in plugin.inputs
    ]
    samplers = editor.find("GridSample", "RoiAlign")
    ends += [node.inputs[1] for node in samplers]
    ends += [node.inputs[0] for node in editor.find("NonMaxSuppression")]
    ends += [node.inputs[0] for node in editor.find(nodes.DECODE) if len(node.inputs) == 1]
    ends += [tensor for tensor in editor.graph.outputs if tensor.name.startswith(BOXES)]
    # Floats that become indices or sizes, and the inverse sigmoid, log(x / (1 − x)).
    ends += [
        node.inputs[0]
        for node in editor.find("Cast")
        if getattr(inferred[node.outputs[0]].dtype, "kind", "") == "i"
    ]
    ends += [node.outputs[0] for node in editor.find("Log") if made_by(node.inputs[0], "Div")]
    ends += [tensor for node in editor.find("Resize") for tensor in node.inputs[1:]]
    ends += [node.outputs[0] for node in editor.find("Range")]
    return samplers + upstream(editor, ends, is_arithmetic)


def _around_chains(editor: Editor) -> list[gs.Node]:
    """The reshapes that lead to a chain's FP32 inputs, and from its FP32 outputs."""

    def reorders(node: gs.Node) -> bool:
        return node.op in REORDERS

    ports = list(map(fp32_ports, editor.find(nodes.CHAIN)))
    readers = (node for _, outputs in ports for tensor in outputs for node in tensor.outputs)
    inputs = [tensor for inputs, _ in ports for tensor in inputs]
    return upstream(editor, inputs, reorders) + downstream(filter(reorders, readers), reorders)


def _finishes_layer(editor: Editor, origins: _Origins, node: gs.Node) -> bool:
    """Whether it is a linear layer, its bias, or only moves its output. These fuse with it."""
    source = origins.get(id(node), node)
    if source and source.op == "Add":
        variables = [tensor for tensor in source.inputs if not isinstance(tensor, gs.Constant)]
        vector = all(t.values.ndim == 1 for t in source.inputs if isinstance(t, gs.Constant))
        source = producer(variables[0]) if len(variables) == 1 and vector else None
    linear = source is not None and source.op in _LINEAR
    return linear and not _is_projection(editor, origins, source)


def _origins(editor: Editor) -> _Origins:
    found: _Origins = {}
    for node in editor.find(*REORDERS):
        source = producer(node.inputs[0])
        found[id(node)] = found.get(id(source), source)
    return found


def _is_projection(editor: Editor, origins: _Origins, product: gs.Node) -> bool:
    """Whether a product maps points by a camera's or another small matrix, or joins two such."""
    factors = product.inputs if product.op == "Einsum" else product.inputs[:2]
    shapes = [editor.inferred[tensor].dims for tensor in factors]
    sources = [origins.get(id(node), node) for node in map(producer, factors)]
    attends = any(node and node.op == "Softmax" for node in sources)
    if product.op.startswith("Conv") or attends or not all(shapes):
        return False
    matrix = any(len(shape) > 1 and _few(shape[-1:]) and _few(shape[-2:-1]) for shape in shapes)
    if any(isinstance(tensor, gs.Constant) for tensor in factors):
        return matrix and _few(_contracted(product, shapes))
    # A spline or a basis has many terms, and still gives points.
    result = editor.inferred[product.outputs[0]].shape
    return _few(_contracted(product, shapes)) or bool(result and _few(result[-1:]))


def _few(sizes: Sequence[Dim]) -> bool:
    return math.prod(n if isinstance(n, int) else math.inf for n in sizes) <= _MAX_COMPONENTS


def _contracted(product: gs.Node, shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
    """The sizes of the axes that a product sums over, static if one of its factors has them so."""
    if product.op == "Einsum":
        equation = product.attrs["equation"].replace(" ", "")
    elif product.op == "Gemm":
        first, second = (product.attrs.get(name, 0) for name in ("transA", "transB"))
        equation = f"{'ki' if first else 'ik'},{'jk' if second else 'kj'}"
    else:
        equation = "...k,...kj" if len(shapes[1]) > 1 else "...k,k"
    terms, arrow, kept = equation.partition("->")
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms.split(","), shapes):
        before, _, after = term.partition("...")
        for label, size in [*zip(before, shape), *zip(after[::-1], shape[::-1])]:
            summed = label not in kept if arrow else terms.count(label) > 1
            if summed and not isinstance(sizes.get(label), int):
                sizes[label] = size
    return list(sizes.values())


def _normalisation(editor: Editor) -> list[gs.Node]:
    """From the mean to the division, around each sum of squares."""
    found, reductions, means = [], [], {}
    for reduction in editor.find("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare"):
        data = reduction.inputs[0]
        if reduction.op in ("ReduceMean", "ReduceSum"):
            square = made_by(data, "Pow", "Mul")
            if square is None or (square.op == "Mul" and square.inputs[0] is not square.inputs[1]):
                continue
            found.append(square)
            data = square.inputs[0]
        # LayerNorm written by hand may subtract the mean once for each use.
        centring = made_by(data, "Sub")
        if centring and (mean := made_by(centring.inputs[1], "ReduceMean")):
            means[id(mean)] = mean
        reductions.append(reduction)
    for mean in means.values():
        found += [mean, *(node for node in mean.outputs[0].outputs if node.op == "Sub")]
    return found + walk(reductions, lambda node: after_statistic(editor, node))
