"""Decompositions: ops that a TensorRT lacks or gets wrong, as other ops that it has."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Callable, Optional

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.passes.lowering import standardised

_EPSILON = 1e-5
#: A decomposition or a workaround. It gives the tensor that replaces the node's first output, or
#: None if it cannot, or if it has edited the node in place.
Rewrite = Callable[[Editor, gs.Node], Optional[gs.Tensor]]


def like(e: Editor, tensor: gs.Tensor, number: float) -> np.ndarray:
    """The number as a scalar of the tensor's type."""
    return np.array(number, e.inferred[tensor].dtype)


def _affine(e: Editor, node: gs.Node, x: gs.Tensor, *shape: int) -> gs.Tensor:
    for op, tensor in zip(("Mul", "Add"), node.inputs[1:]):
        if tensor.name:
            x = e.op(op, x, e.reshape(tensor, *shape) if shape else tensor)
    return x


def _layer_norm(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x, first = node.inputs[0], node.attrs.get("axis", -1)
    shape = e.inferred[x].dims
    if first >= 0 and first >= len(shape):
        return None
    axes = range(first - len(shape) if first >= 0 else first, 0)
    return _affine(e, node, standardised(e, x, axes, node.attrs.get("epsilon", _EPSILON)))


def _instance_norm(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x = node.inputs[0]
    if e.inferred[x].shape is None:
        return None
    axes = range(2, len(e.inferred[x].dims))
    normal = standardised(e, x, axes, node.attrs.get("epsilon", _EPSILON))
    return _affine(e, node, normal, -1, *[1] * len(axes))


def _group_norm(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x, groups = node.inputs[0], node.attrs["num_groups"]
    epsilon = node.attrs.get("epsilon", _EPSILON)
    grouped = standardised(e, e.reshape(x, 0, groups, -1), [2], epsilon)
    # The scale is per group before opset 21, and per channel from it on.
    rows = e.reshape(grouped, 0, e.size(node.inputs[1], 0), -1)
    return e.reshape(_affine(e, node, rows, -1, 1), e.op("Shape", x))


def _gelu(e: Editor, node: gs.Node) -> gs.Tensor:
    x = node.inputs[0]
    if node.attrs.get("approximate") == "tanh":
        cubic = e.op("Add", e.op("Mul", e.op("Mul", x, like(e, x, 0.044715)), x), like(e, x, 1))
        inner = e.op("Mul", e.op("Mul", x, like(e, x, math.sqrt(2 / math.pi))), cubic)
        curve = e.op("Tanh", inner)
    else:
        curve = e.op("Erf", e.op("Div", x, like(e, x, math.sqrt(2))))
    return e.op("Mul", e.op("Mul", x, e.op("Add", curve, like(e, x, 1))), like(e, x, 0.5))


def _gated(gate: Callable[[Editor, gs.Tensor], gs.Tensor]) -> Rewrite:
    return lambda e, node: e.op("Mul", node.inputs[0], gate(e, node.inputs[0]))


def _is_inf(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x = e.cast(node.inputs[0], np.float32)
    largest = float(np.finfo(np.float32).max)
    tests = [e.op("Greater", x, largest)] * node.attrs.get("detect_positive", 1)
    tests += [e.op("Less", x, -largest)] * node.attrs.get("detect_negative", 1)
    return e.op("Or", tests[0], tests[-1]) if tests else None


def _xor(e: Editor, node: gs.Node) -> gs.Tensor:
    return e.op("And", e.op("Or", *node.inputs), e.op("Not", e.op("And", *node.inputs)))


def integer_mod(e: Editor, node: gs.Node) -> gs.Tensor | None:
    a, b = node.inputs
    if e.inferred[a].is_float:
        return None

    def remainder(x: gs.Tensor) -> gs.Tensor:
        return e.op("Sub", x, e.op("Mul", e.op("Div", x, b), b))

    # Div rounds towards zero; without fmod the result takes the divisor's sign.
    return remainder(a) if node.attrs.get("fmod") else remainder(e.op("Add", remainder(a), b))


def _cast_like(e: Editor, node: gs.Node) -> gs.Tensor | None:
    dtype = e.inferred[node.inputs[1]].dtype
    return None if dtype is None else e.cast(node.inputs[0], dtype)


def _trilu(e: Editor, node: gs.Node) -> gs.Tensor:
    x = node.inputs[0]
    rows, columns = (e.op("Range", 0, e.op("Gather", e.op("Shape", x), i), 1) for i in (-2, -1))
    above = e.op("Sub", columns, e.reshape(rows, -1, 1))
    diagonal = node.inputs[1] if len(node.inputs) > 1 else 0
    outside = e.op("Less" if node.attrs.get("upper", 1) else "Greater", above, diagonal)
    return e.op("Where", outside, like(e, x, 0), x)


def _celu(e: Editor, node: gs.Node) -> gs.Tensor:
    x = node.inputs[0]
    alpha = like(e, x, node.attrs.get("alpha", 1))
    return e.op("Mul", e.op("Elu", e.op("Div", x, alpha)), alpha)


def _mean(e: Editor, node: gs.Node) -> gs.Tensor:
    return e.op("Div", e.op("Sum", *node.inputs), like(e, node.inputs[0], len(node.inputs)))


def _mean_variance(e: Editor, node: gs.Node) -> gs.Tensor:
    return standardised(e, node.inputs[0], node.attrs.get("axes", [0, 2, 3]), 1e-18)


def _log_sum_exp(e: Editor, node: gs.Node) -> gs.Tensor:
    """With the largest term taken out, so that no exponential overflows."""
    x, *axes = node.inputs
    wide = e.cast(x, np.float32)

    def reduced(op: str, tensor: gs.Tensor, keepdims: int = 1) -> gs.Tensor:
        if "axes" in node.attrs:
            return e.along(op, tensor, node.attrs["axes"], keepdims=keepdims)
        return e.op(op, tensor, *axes, keepdims=keepdims)

    # An infinite largest term, as in a row that is all masked, would give NaN.
    limit = float(np.finfo(np.float32).max)
    largest = e.op("Clip", reduced("ReduceMax", wide), -limit, limit)
    total = reduced("ReduceSum", e.op("Exp", e.op("Sub", wide, largest)))
    result = e.op("Add", e.op("Log", total), largest)
    if not node.attrs.get("keepdims", 1):
        result = reduced("ReduceMax", result, keepdims=0)
    return e.cast(result, e.inferred.dtype(x))


def _col2im(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """To a fixed size. Along each axis in turn, a pixel gathers its terms and sums them."""
    x, (image, kernel) = node.inputs[0], (e.inferred[tensor].value for tensor in node.inputs[1:])
    if image is None or kernel is None or not (rank := len(image)) == len(kernel) <= 3:
        return None
    steps = [node.attrs.get(name, [1] * rank) for name in ("dilations", "strides")]
    pads, tables, blocks = node.attrs.get("pads", [0] * 2 * rank), [], []
    for size, taps, dilation, stride, *sides in zip(image, kernel, *steps, pads, pads[rank:]):
        starts = np.arange(-sides[0], size + sides[1] - dilation * (taps - 1), stride)
        pixels = np.add.outer(dilation * np.arange(taps), starts).ravel()
        terms = [np.flatnonzero(pixels == pixel) for pixel in range(size)]
        tables.append(list(zip_longest(*terms, fillvalue=len(pixels))) or [(len(pixels),) * size])
        blocks.append(len(starts))
    order = [axis for tap in range(1, rank + 1) for axis in (tap, tap + rank)]
    maps = e.transpose(e.reshape(x, -1, *kernel.tolist(), *blocks), 0, *order)
    maps = e.op(
        "Pad", e.reshape(maps, 0, *(kernel * blocks).tolist()), [0] * (rank + 2) + [1] * rank
    )
    for axis, table in enumerate(tables, 1):
        maps = e.along("ReduceSum", e.op("Gather", maps, table, axis=axis), [axis], keepdims=0)
    channels = e.op("Div", e.size(x, 1), [int(kernel.prod())])
    return e.reshape(maps, e.size(x, 0), channels, *image.tolist())


#: For a target that lacks the op, or whose parser has a bug in it.
DECOMPOSITIONS: dict[str, Rewrite] = {
    "CastLike": _cast_like,
    "Celu": _celu,
    "Col2Im": _col2im,
    "Gelu": _gelu,
    "GroupNormalization": _group_norm,
    "HardSwish": _gated(lambda e, x: e.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    "InstanceNormalization": _instance_norm,
    "IsInf": _is_inf,
    "LayerNormalization": _layer_norm,
    "Mean": _mean,
    "MeanVarianceNormalization": _mean_variance,
    "Mish": _gated(lambda e, x: e.op("Tanh", e.op("Softplus", x))),
    "Mod": integer_mod,
    "ReduceLogSumExp": _log_sum_exp,
    "Trilu": _trilu,
    "Xor": _xor,
}


def decompose(e: Editor, node: gs.Node) -> gs.Tensor | None:
    return DECOMPOSITIONS[node.op](e, node)
