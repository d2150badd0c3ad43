"""The nodes whose values are too small for FP16, where that changes the result."""

from __future__ import annotations

from typing import Callable, Iterable

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES, names
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by, operands, producer, walk

from .ranges import Ranges

#: Below this FP16 loses digits, and a kernel may take the number for zero.
SMALLEST = float(np.finfo(np.float16).tiny)
#: These can keep a value from zero with an epsilon.
_GUARDS = names("Add Clip Max Sub Sum Where")
#: A tiny value stays tiny through these.
_PASSING = (
    op_families.LAYOUT | op_families.ARITHMETIC | op_families.PICKERS | op_families.REDUCTIONS
) | names("Abs Cast CastLike Clip Max Min Neg Pow Sqrt Sum Where")
_SUMS = names("Add Sub Sum")
#: These make tiny values from ordinary ones.
_SHRINKING = names("Exp Sigmoid Softmax Softplus")
#: An ordinary result of these does not depend on a tiny operand.
_ABSORBING = (_GUARDS | _SHRINKING | op_families.PICKERS | op_families.MEASURES) | names(
    "Concat Cos LogSoftmax Min"
)
#: The operand whose relative error matters however small it is.
_SENSITIVE = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}


def watched(editor: Editor) -> set[str]:
    """The tensors whose smallest elements `underflowing` needs to know."""
    found = _with_sources(_sensitive(editor), lambda _: True)
    return {tensor.name for node in found for tensor in node.inputs + node.outputs}


def underflowing(editor: Editor, ranges: Ranges) -> list[gs.Node]:
    """What makes a tiny divisor, root or logarithm's operand, and what follows its inverse."""
    tiny = {name for name, value in ranges.smallest.items() if value < SMALLEST}
    tiny |= _guarded(editor)
    readers = [node for node in _sensitive(editor) if node.inputs[_SENSITIVE[node.op]].name in tiny]
    factors = [
        node
        for node in editor.find("Div", "Mul")
        if any(_is_tiny(editor, t) and editor.inferred[t].count == 1 for t in node.inputs)
    ]
    inverses = [node for node in readers if _inverts(editor, node)]
    return (
        _with_sources(readers, lambda tensor: tensor.name in tiny)
        + walk(inverses, lambda node: after_statistic(editor, node))
        + factors
        + _subnormal(editor, ranges)
    )


def after_statistic(editor: Editor, node: gs.Node) -> list[gs.Node]:
    """The next nodes that compute a norm's divisor, up to the one that applies it to the data."""
    variables = {t.name for t in node.inputs if editor.inferred[t].value is None}
    if node.op in op_families.ARITHMETIC and len(variables) > 1:
        return []
    ops = RESHAPES | op_families.ARITHMETIC | names("Cast Clip Expand Max Pow Reciprocal Sqrt")
    return [reader for reader in node.outputs[0].outputs if reader.op in ops]


def _is_tiny(editor: Editor, tensor: gs.Tensor) -> bool:
    info = editor.inferred[tensor]
    if not info.is_float or info.value is None:
        return False
    return bool(0 < np.abs(info.value).max(initial=0) < SMALLEST)


def _exponent(editor: Editor, node: gs.Node) -> float:
    value = editor.inferred[node.inputs[1]].value
    return 0 if value is None else float(value.min(initial=np.inf))


def _sensitive(editor: Editor) -> list[gs.Node]:
    return [n for n in editor.find(*_SENSITIVE) if n.op != "Pow" or _exponent(editor, n) < 1]


def _inverts(editor: Editor, node: gs.Node) -> bool:
    """Whether a tiny operand makes its result huge."""
    if node.op == "Div":
        return editor.inferred[node.inputs[0]].value is not None
    return node.op == "Reciprocal" or (node.op == "Pow" and _exponent(editor, node) < 0)


def _guarded(editor: Editor) -> set[str]:
    """The tensors that only an epsilon keeps from zero, whatever the examples hold."""
    found: set[str] = set()
    for node in editor.find(*_PASSING):
        if node.op in _GUARDS and any(_is_tiny(editor, tensor) for tensor in node.inputs):
            guarded = True
        elif node.op in _SUMS:
            guarded = all(tensor.name in found for tensor in node.inputs)
        else:
            data = node.inputs[:1] if node.op == "Div" else operands(node)
            guarded = any(tensor.name in found for tensor in data)
        if guarded:
            found.update(tensor.name for tensor in node.outputs)
    return found


def _with_sources(readers: Iterable[gs.Node], follow: Callable[[gs.Tensor], bool]) -> list[gs.Node]:
    """The sensitive `readers`, and what makes their operands, back to the layers of the network."""

    def sources(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
        found = (made_by(tensor, *_PASSING, *_SHRINKING) for tensor in tensors if follow(tensor))
        return [node for node in found if node and not _may_cancel(node)]

    readers = list(readers)
    starts = sources(node.inputs[_SENSITIVE[node.op]] for node in readers)
    return readers + walk(starts, lambda n: sources(operands(n)) if n.op in _PASSING else [])


def _may_cancel(node: gs.Node) -> bool:
    """Whether it adds a bias or a residual. Such a sum is tiny here and there only by chance."""
    scalar = any(isinstance(t, gs.Constant) and t.values.size == 1 for t in node.inputs)
    terms = any(
        made_by(t, "Abs", "Mul", "Pow", *op_families.REDUCTIONS, *_SHRINKING) for t in node.inputs
    )
    return node.op in _SUMS and not scalar and not terms


def _subnormal(editor: Editor, ranges: Ranges) -> list[gs.Node]:
    """Around tensors that are tiny throughout, if they are outputs or are scaled up again."""
    subnormal = {name for name, value in ranges.largest.items() if 0 < value < SMALLEST}

    def sources(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
        return [node for t in tensors if t.name in subnormal and (node := producer(t))]

    scaling = [
        node
        for node in editor.graph.nodes
        if node.op not in _ABSORBING
        and node.outputs[0].name not in subnormal
        and ranges.largest.get(node.outputs[0].name) != 0
        and any(tensor.name in subnormal for tensor in operands(node))
    ]
    return walk(scaling + sources(editor.graph.outputs), lambda node: sources(operands(node)))
