"""Fusing ordinary attention with no mask into one plugin node.

Beside a plugin, TensorRT 8 runs its transposes, products and softmax one by one, and each passes
over all the scores in memory.
"""

from __future__ import annotations

from contextlib import suppress

import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform.operators.limits import MAX_SCALE
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by
from trt_deform_export.graph.ir.plugin_nodes import add_plugin

from .fuse_norms import fusable

#: A warp takes this many queries at once, and more keys: with fewer it would mostly idle.
_LEAST_ROWS = 16


def fuse_dense_attention(e: Editor) -> None:
    """It runs after pinning: a pinned layer stays as it is."""
    for softmax in fusable(e, "Softmax"):
        # One that is beyond the plugin's limits stays too.
        with e.naming(softmax.name.rpartition("/")[0] or "attention"), suppress(ExportError):
            _fuse(e, softmax)
    e.tidy()


def _fuse(e: Editor, softmax: gs.Node) -> None:
    weights, shape = softmax.outputs[0], e.inferred[softmax.outputs[0]].dims
    axis = softmax.attrs.get("axis", -1 if e.opset >= 13 else 1)
    if len(shape) not in (3, 4) or axis not in (-1, len(shape) - 1):
        return
    if any(isinstance(rows, int) and rows < _LEAST_ROWS for rows in shape[-2:]):
        return
    scores, scale = _unscaled(e, softmax.inputs[0])
    first, second = made_by(scores, "MatMul"), e.only_reader(weights)
    if not (first and second and made_by(second.outputs[0], "MatMul")) or e.is_nested(second):
        return
    if any(map(is_pinned, (first, softmax, second))) or second.inputs[1] is weights:
        return
    if not (e.only_reader(scores) and e.only_reader(softmax.inputs[0])):
        return
    (query, of_query), (key, of_key) = (_unscaled(e, tensor) for tensor in first.inputs)
    value, scale = second.inputs[1], scale * of_query * of_key
    if not abs(scale) <= MAX_SCALE or not _are_supported(e, query, key, value):
        return
    # Folding joins these transposes with the model's own, which mostly leaves none.
    rank = len(shape)
    rows, columns = ((1, 0, 2), (2, 0, 1)) if rank == 3 else ((0, 2, 1, 3), (0, 3, 1, 2))
    inputs = {
        "query": e.transpose(query, *rows),
        "key": e.transpose(key, *columns),
        "value": e.transpose(value, *rows),
    }
    if rank == 3:
        inputs = {role: e.along("Unsqueeze", tensor, [0]) for role, tensor in inputs.items()}
    result = add_plugin(e, nodes.DENSE_ATTN, inputs, "", scale=scale).output
    result = e.along("Squeeze", result, [0]) if rank == 3 else result
    e.replace(second.outputs[0], e.transpose(result, *rows))
    e.settle()


def _are_supported(e: Editor, query: gs.Tensor, key: gs.Tensor, value: gs.Tensor) -> bool:
    """Whether they are floats of one batch and one known head size, with nothing broadcast."""
    tensors = query, key, value
    if any(made_by(t, "DequantizeLinear") or not e.inferred[t].is_float for t in tensors):
        return False
    q, k, v = (e.inferred[tensor].dims for tensor in tensors)
    same = len(q) > 2 and q[:-2] == k[:-2] == v[:-2]
    return same and isinstance(q[-1], int) and q[-1] == v[-1]


def _unscaled(e: Editor, tensor: gs.Tensor) -> tuple[gs.Tensor, float]:
    """What it is a constant multiple of, and the factor."""
    node = made_by(tensor, "Mul", "Div")
    if node is None or is_pinned(node):
        return tensor, 1.0
    x, factor = node.inputs
    if node.op == "Mul" and isinstance(x, gs.Constant):
        x, factor = factor, x
    known = e.inferred[factor].value
    if known is None or known.size != 1 or known.ndim > len(e.inferred[x].dims) or not known.item():
        return tensor, 1.0
    return x, float(known.item()) ** (1 if node.op == "Mul" else -1)
