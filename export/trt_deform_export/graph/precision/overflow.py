"""The nodes whose values are too large for FP16, or would be at other input sizes."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim
from trt_deform_export.graph.analysis.traversal import consumers
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, operands, walk

from .ranges import Ranges

LARGEST = float(np.finfo(np.float16).max)
#: Other inputs may give four times what the examples did. The usual mask of −10,000 stays below.
_NEAR = LARGEST / 4
#: Above this, FP16 skips whole numbers.
_LAST_INTEGER = 2048
#: These pass a huge value on; those in _SATURATING turn it into an ordinary one.
_PASSING = (
    op_families.LAYOUT
    | op_families.ARITHMETIC
    | op_families.PICKERS
    | names("Cast Max Min Neg Where")
)
_SATURATING = names("Clip Exp Log LogSoftmax Sigmoid Softmax Tanh")
_ROUNDING = names("Ceil Floor Round")
_MEANS = names("GlobalAveragePool ReduceMean")
_SUMS = names("CumSum ReduceL1 ReduceSum ReduceSumSquare")
#: These give results of the magnitude of their largest operand.
_KEEPING = (_PASSING | _ROUNDING | _MEANS | _SUMS) | names(
    "Abs CastLike Clip ReduceMax ReduceMin Relu Sum"
)
#: TensorRT's parser builds these from powers and sums, which the file does not show.
_COMPOSITE = names(
    "GlobalLpPool LpNormalization LpPool MeanVarianceNormalization ReduceLogSum ReduceLogSumExp"
)


def overflowing(editor: Editor, ranges: Ranges) -> list[gs.Node]:
    """What makes or reads a large tensor, and what hides a large sum inside."""
    large = {name for name, value in ranges.largest.items() if value > _NEAR}
    large.update(name for name, power in _growth(editor).items() if power > 0)
    found = [
        node
        for node in editor.graph.nodes
        if any(tensor.name in large for tensor in operands(node) + node.outputs)
        or node.op in _COMPOSITE
        or (node.op in _MEANS and _inner_sum(editor, node, ranges) > _NEAR)
    ]
    return found + _large_integers(editor, ranges) + _large_constants(editor)


def _inner_sum(editor: Editor, mean: gs.Node, ranges: Ranges) -> float:
    counts = [n if isinstance(n, int) else math.inf for n in _reduced_sizes(editor, mean)]
    return math.prod(counts) * (ranges.largest.get(mean.outputs[0].name) or 1e-30)


def _reduced_sizes(editor: Editor, node: gs.Node) -> Sequence[Dim]:
    """The sizes of the axes that a node sums over; none if they are not known."""
    shape = editor.inferred[node.inputs[0]].shape
    if not shape:
        return ()
    if node.op == "GlobalAveragePool":
        return tuple(shape[2:])
    if node.op in ("MatMul", "Softmax"):
        axes = node.attrs.get("axis", -1)
    elif len(node.inputs) > 1 and node.inputs[1].name:
        axes = editor.inferred[node.inputs[1]].value
    else:
        axes = node.attrs.get("axes", range(len(shape)))
    return () if axes is None else [shape[axis % len(shape)] for axis in np.ravel(axes)]


def _growth(editor: Editor) -> dict[str, float]:
    """The power of the dynamic sizes with which each tensor's values grow.

    No example bounds a sum over a dynamic axis (1), or the area of a map (2). Their quotient is
    ordinary again (0 or less).
    """
    powers: dict[str, float] = {}
    for node in editor.graph.nodes:
        varies = not node.domain and editor.inferred[node.outputs[0]].value is None
        if varies and (power := _power(editor, node, powers)):
            powers.update((tensor.name, power) for tensor in node.outputs)
    return powers


def _power(editor: Editor, node: gs.Node, powers: dict[str, float]) -> float:
    op, given = node.op, [powers.get(tensor.name, 0) for tensor in node.inputs]
    variables = [t for t in operands(node) if editor.inferred[t].value is None]
    if op in _SUMS or op in ("MatMul", "Softmax"):
        axes = sum(not isinstance(size, int) for size in _reduced_sizes(editor, node))
        if op == "MatMul":
            return sum(given) + axes if len(variables) == 2 else 0
        return -axes if op == "Softmax" else given[0] + axes
    if op in op_families.MEASURES:
        return 1 if op == "Shape" else 2
    if op in ("Mul", "Div"):
        return given[0] + (given[1] if op == "Mul" else -given[1])
    if op == "Pow":
        exponent = editor.inferred[node.inputs[1]].value
        return 0 if exponent is None else given[0] * float(exponent.max(initial=-LARGEST))
    bounded = op == "Clip" and len(node.inputs) > 2 and isinstance(node.inputs[2], gs.Constant)
    if op == "Min" or bounded:
        return min(given)
    if op in _KEEPING:
        return max((powers.get(tensor.name, 0) for tensor in variables), default=0)
    factor = {"Reciprocal": -1, "ReduceProd": 2, "Sqrt": 0.5}.get(op)
    return given[0] * factor if factor else 0


def _large_integers(editor: Editor, ranges: Ranges) -> list[gs.Node]:
    """Indices turned into floats, and the arithmetic that takes them apart."""

    def onwards(node: gs.Node) -> list[gs.Node]:
        readers = consumers(node)
        if any(ranges.largest.get(tensor.name, 0) > _LAST_INTEGER for tensor in node.outputs):
            return [r for r in readers if r.op in _PASSING | _ROUNDING | {"Mod"}]
        return [reader for reader in readers if reader.op in _ROUNDING]

    casts = [
        node
        for node in editor.find("Cast")
        if getattr(editor.inferred[node.inputs[0]].dtype, "kind", "") == "i"
        and ranges.largest.get(node.outputs[0].name, 0) > _LAST_INTEGER
    ]
    return walk(casts, onwards)


def _large_constants(editor: Editor) -> list[gs.Node]:
    """Readers of constants beyond FP16's range, up to where the values are ordinary again."""

    def too_large(tensor: gs.Tensor) -> bool:
        info = editor.inferred[tensor]
        values = info.fill if info.value is None else info.value
        if values is None or not info.is_float:
            return False
        return bool((np.isfinite(values) & (np.abs(values) > LARGEST)).any())

    def onwards(node: gs.Node) -> list[gs.Node]:
        readers = consumers(node) if node.op in _PASSING | {"ConstantOfShape"} else []
        return [reader for reader in readers if reader.op in _PASSING | _SATURATING]

    starts: list[gs.Node] = []
    alone: list[gs.Node] = []
    for node in editor.graph.nodes:
        # As a bound, such a constant is as good as FP16's largest value.
        if node.domain or node.op in ("Clip", "Max", "Min"):
            continue
        tensors = node.outputs if node.op == "ConstantOfShape" else node.inputs
        if any(map(too_large, tensors)):
            (alone if node.op == "Div" else starts).append(node)
    return alone + walk(starts, onwards)
