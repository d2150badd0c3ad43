"""The layers that turn a head's predictions into boxes, found by their place in the graph.

Their values are coordinates: one quantization scale, times a stride, is several pixels.
"""

from __future__ import annotations

from typing import Sequence

import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform_export.graph.analysis.traversal import consumers
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by, operands, producer, walk

#: A box has this many numbers.
_COORDINATES = 4
_BOX_ARITHMETIC = (
    op_families.LAYOUT | op_families.ARITHMETIC | names("Cast Exp Neg Pow Sigmoid Tanh")
)


def decoding_layers(e: Editor, layers: Sequence[gs.Node]) -> set[int]:
    """The ids of those among `layers`, whose weights are constants, that decode boxes."""
    weighted = {id(layer) for layer in layers if not layer.domain}
    converting = [n for n in layers if id(n) in weighted and _converts(n, weighted)]
    return weighted & set(map(id, _around_expectations(e, weighted) + converting))


def _around_expectations(e: Editor, weighted: set[int]) -> list[gs.Node]:
    """Each sum of a softmax times constants, and what reads it up to the next layers.

    That is a distribution focal loss's integral, as a convolution, a product or a reduction.
    Attention multiplies its softmax by values that are no constants.
    """

    def is_linear(node: gs.Node) -> bool:
        variables = [tensor for tensor in operands(node) if not isinstance(tensor, gs.Constant)]
        moves = node.op in op_families.LAYOUT or node.op in ("Cast", "Exp")  # Exp undoes LogSoftmax
        return moves or (node.op in op_families.ARITHMETIC and len(variables) == 1)

    def is_sum(node: gs.Node) -> bool:
        product = node.op in ("Einsum", "Gemm", "MatMul", "Conv")
        constant = any(isinstance(tensor, gs.Constant) for tensor in node.inputs[:2])
        return (product and constant) or node.op in ("ReduceMean", "ReduceSum")

    def reads_coordinates(node: gs.Node) -> list[gs.Node]:
        return [n for n in _readers(node) if n.op in _BOX_ARITHMETIC]

    softmaxes = e.find("Softmax", "LogSoftmax") + list(filter(_is_softmax, e.find("Div")))
    bins = walk(softmaxes, lambda node: list(filter(is_linear, _readers(node))))
    sums = [reader for node in bins for reader in _readers(node) if is_sum(reader)]
    # A layer that makes many channels of a softmax's makes features, and no expectation.
    narrow = [node for node in sums if id(node) not in weighted or _is_narrow(node, inputs=False)]
    return sums + [reader for node in walk(narrow, reads_coordinates) for reader in _readers(node)]


def _readers(node: gs.Node) -> list[gs.Node]:
    """Those that compute with its outputs, and do not take them as indices or sizes."""
    own = set(map(id, node.outputs))
    return [reader for reader in consumers(node) if not own.isdisjoint(map(id, operands(reader)))]


def _is_softmax(division: gs.Node) -> bool:
    """As written by hand: exponentials over their own sum."""
    powers, total = made_by(division.inputs[0], "Exp"), made_by(division.inputs[1], "ReduceSum")
    return bool(powers and total and total.inputs[0] is division.inputs[0])


def _is_narrow(layer: gs.Node, inputs: bool) -> bool:
    """Whether it is pointwise, and each group makes (with `inputs`: and takes) a box at most."""
    shape = layer.inputs[1].shape
    if "Conv" in layer.op:
        made, taken = shape[0] // layer.attrs.get("group", 1), shape[1]
    else:
        made, taken = (shape[0], shape[-1]) if layer.attrs.get("transB") else (shape[-1], shape[0])
    return set(shape[2:]) <= {1} and max(made, taken * inputs) <= _COORDINATES


def _converts(layer: gs.Node, weighted: set[int]) -> bool:
    """Whether it applies strides, anchors or a change of format to another layer's predictions."""

    def before(node: gs.Node) -> list[gs.Node]:
        followed = node is layer or node.op in _BOX_ARITHMETIC
        return [made for t in operands(node) if (made := producer(t))] if followed else []

    narrow = bool(layer.inputs[1].shape) and _is_narrow(layer, inputs=True)
    return narrow and any(id(node) in weighted for node in walk(before(layer), before))
