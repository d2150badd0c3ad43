"""Finding the nodes that FP16 would ruin. Their names get a prefix, which builders act on."""

from __future__ import annotations

import re
from typing import Callable, Iterable

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform import nodes

from . import kinds
from .contracts import plugins
from .editor import Editor, made_by, producer

_FP16 = np.finfo(np.float16)
_PICKERS = kinds.names("GatherElements GatherND Pad ScatterElements ScatterND")
#: Coordinates are followed back through these; anything else is a layer of the network.
_COORDINATE = (kinds.LAYOUT | kinds.ELEMENTWISE | kinds.REDUCTIONS | _PICKERS) | kinds.names(
    "ConstantOfShape CumSum Range"
)
_LINEAR = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
#: These pass a huge value on; those in _TAMING turn it into an ordinary one.
_PASSING = kinds.LAYOUT | kinds.ARITHMETIC | _PICKERS | kinds.names("Cast Max Min Neg Where")
_TAMING = kinds.names("Clip Exp Log LogSoftmax Sigmoid Softmax Tanh")
#: What lies between a sum of squares and the division by its root.
_STATISTIC = kinds.RESHAPES | kinds.names("Add Cast Clip Expand Max Pow Reciprocal Sqrt")


def is_marked(node: gs.Node) -> bool:
    return bool(node.name.startswith(nodes.FP32_PREFIX))


def mark(editor: Editor) -> None:
    editor.tidy()
    found = _coordinates(editor) + _normalisation(editor) + _overflowing(editor)
    chosen = {id(node) for node in found}
    for node in editor.graph.nodes:
        # TensorRT refuses a float precision on a layer of integers, as on a cast to FP16.
        result = editor.facts[node.outputs[0]]
        narrows = node.op == "Cast" and result.dtype != np.float32
        if id(node) in chosen and result.is_float and not narrows and not is_marked(node):
            # trtexec's --layerPrecisions gives these three characters a meaning.
            editor.rename(node, nodes.FP32_PREFIX + re.sub("[:,*]", "_", node.name))


def _walk(starts: Iterable[gs.Node], step: Callable[[gs.Node], list[gs.Node]]) -> list[gs.Node]:
    found: dict[int, gs.Node] = {}
    stack = list(starts)
    while stack:
        node = stack.pop()
        if id(node) not in found:
            found[id(node)] = node
            stack += step(node)
    return list(found.values())


def _coordinates(editor: Editor) -> list[gs.Node]:
    facts = editor.facts

    def arithmetic(tensors: Iterable[gs.Tensor]) -> list[gs.Node]:
        sources = [made_by(tensor, *_COORDINATE) for tensor in tensors if facts[tensor].is_float]
        return [node for node in sources if node and not _finishes_linear(node)]

    ends = [
        plugin.inputs["reference" if plugin.attrs["reference_mode"] else "locations"]
        for plugin in plugins(editor, nodes.ATTN)
    ]
    samplers = editor.find("GridSample")
    ends += [node.inputs[1] for node in samplers]
    # Floats that become indices or sizes, and the inverse sigmoid, log(x / (1 − x)).
    ends += [
        node.inputs[0]
        for node in editor.find("Cast")
        if getattr(facts[node.outputs[0]].dtype, "kind", "") == "i"
    ]
    ends += [node.outputs[0] for node in editor.find("Log") if made_by(node.inputs[0], "Div")]
    ends += [tensor for node in editor.find("Resize") for tensor in node.inputs[1:]]
    ends += [node.outputs[0] for node in editor.find("Range")]
    return samplers + _walk(arithmetic(ends), lambda node: arithmetic(node.inputs))


def _finishes_linear(node: gs.Node) -> bool:
    """Whether it is a linear layer's bias or only moves its output. These fuse with the layer."""
    while node.op in kinds.REORDERS:
        source = producer(node.inputs[0])
        if source is None:
            return False
        node = source
    if node.op == "Add":
        variables = [tensor for tensor in node.inputs if not isinstance(tensor, gs.Constant)]
        vector = all(t.values.ndim == 1 for t in node.inputs if isinstance(t, gs.Constant))
        return len(variables) == 1 and vector and made_by(variables[0], *_LINEAR) is not None
    return node.op in _LINEAR


def _normalisation(editor: Editor) -> list[gs.Node]:
    """From the mean to the division, around each sum of squares."""
    found = []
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
            found += [mean, *(node for node in mean.outputs[0].outputs if node.op == "Sub")]
        found += _walk([reduction], lambda node: _after_statistic(editor, node))
    return found


def _after_statistic(editor: Editor, node: gs.Node) -> list[gs.Node]:
    variables = {t.name for t in node.inputs if editor.facts[t].value is None}
    if node.op in kinds.ARITHMETIC and len(variables) > 1:
        return []
    return [n for n in node.outputs[0].outputs if n.op in _STATISTIC | kinds.ARITHMETIC]


def _overflowing(editor: Editor) -> list[gs.Node]:
    """Readers of constants beyond FP16's range, up to where the values are ordinary again."""

    def too_large(tensor: gs.Tensor) -> bool:
        fact = editor.facts[tensor]
        values = fact.fill if fact.value is None else fact.value
        if values is None or not fact.is_float:
            return False
        return bool((np.isfinite(values) & (np.abs(values) > _FP16.max)).any())

    def onwards(node: gs.Node) -> list[gs.Node]:
        if node.op not in _PASSING | {"ConstantOfShape"}:
            return []
        readers = [reader for tensor in node.outputs for reader in tensor.outputs]
        return [reader for reader in readers if reader.op in _PASSING | _TAMING]

    starts: list[gs.Node] = []
    alone: list[gs.Node] = []
    for node in editor.graph.nodes:
        # As a bound, such a constant is as good as FP16's largest value.
        if node.domain or node.op in ("Clip", "Max", "Min"):
            continue
        if any(
            too_large(t) for t in (node.outputs if node.op == "ConstantOfShape" else node.inputs)
        ):
            (alone if node.op == "Div" else starts).append(node)
    return alone + _walk(starts, onwards)
