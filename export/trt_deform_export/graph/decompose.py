"""Ops that an older TensorRT lacks, written with those that it has."""

from __future__ import annotations

import math
from typing import Callable, Optional, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from .editor import Editor

#: Gives the tensor that replaces the node's first output, or None if it cannot.
Rule = Callable[[Editor, gs.Node], Optional[gs.Tensor]]


def _like(e: Editor, tensor: gs.Tensor, number: float) -> np.ndarray:
    return np.array(number, e.facts[tensor].dtype)


def _standardised(e: Editor, node: gs.Node, x: gs.Tensor, axes: Sequence[int]) -> gs.Tensor:
    wide = e.cast(x, np.float32)
    centred = e.op("Sub", wide, e.along("ReduceMean", wide, axes))
    variance = e.along("ReduceMean", e.op("Pow", centred, 2.0), axes)
    deviation = e.op("Sqrt", e.op("Add", variance, float(node.attrs.get("epsilon", 1e-5))))
    return e.cast(e.op("Div", centred, deviation), e.facts[x].dtype)


def _affine(e: Editor, node: gs.Node, x: gs.Tensor, *shape: int) -> gs.Tensor:
    for op, tensor in zip(("Mul", "Add"), node.inputs[1:]):
        if tensor.name:
            x = e.op(op, x, e.reshape(tensor, *shape) if shape else tensor)
    return x


def _layer_norm(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x, first = node.inputs[0], node.attrs.get("axis", -1)
    shape = e.facts[x].shape
    if first >= 0 and shape is None:
        return None
    axes = range(first - len(shape) if first >= 0 else first, 0)
    return _affine(e, node, _standardised(e, node, x, axes))


def _instance_norm(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x = node.inputs[0]
    if e.facts[x].shape is None:
        return None
    axes = range(2, len(e.facts[x].shape))
    return _affine(e, node, _standardised(e, node, x, axes), -1, *[1] * len(axes))


def _group_norm(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x, groups = node.inputs[0], node.attrs["num_groups"]
    grouped = _standardised(e, node, e.reshape(x, 0, groups, -1), [2])
    # The scale is per group before opset 21, and per channel from it on.
    rows = e.reshape(grouped, 0, e.size(node.inputs[1], 0), -1)
    return e.reshape(_affine(e, node, rows, -1, 1), e.op("Shape", x))


def _gelu(e: Editor, node: gs.Node) -> gs.Tensor:
    x = node.inputs[0]
    if node.attrs.get("approximate") == "tanh":
        cubic = e.op("Add", e.op("Mul", e.op("Mul", x, _like(e, x, 0.044715)), x), _like(e, x, 1))
        inner = e.op("Mul", e.op("Mul", x, _like(e, x, math.sqrt(2 / math.pi))), cubic)
        curve = e.op("Tanh", inner)
    else:
        curve = e.op("Erf", e.op("Div", x, _like(e, x, math.sqrt(2))))
    return e.op("Mul", e.op("Mul", x, e.op("Add", curve, _like(e, x, 1))), _like(e, x, 0.5))


def _gated(gate: Callable[[Editor, gs.Tensor], gs.Tensor]) -> Rule:
    return lambda e, node: e.op("Mul", node.inputs[0], gate(e, node.inputs[0]))


def _is_inf(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x = e.cast(node.inputs[0], np.float32)
    largest = float(np.finfo(np.float32).max)
    tests = [e.op("Greater", x, largest)] * node.attrs.get("detect_positive", 1)
    tests += [e.op("Less", x, -largest)] * node.attrs.get("detect_negative", 1)
    return e.op("Or", tests[0], tests[-1]) if tests else None


def _xor(e: Editor, node: gs.Node) -> gs.Tensor:
    return e.op("And", e.op("Or", *node.inputs), e.op("Not", e.op("And", *node.inputs)))


def _mod(e: Editor, node: gs.Node) -> gs.Tensor | None:
    a, b = node.inputs
    if e.facts[a].is_float:
        return None

    def remainder(x: gs.Tensor) -> gs.Tensor:
        return e.op("Sub", x, e.op("Mul", e.op("Div", x, b), b))

    # Div rounds towards zero; without fmod the result takes the divisor's sign.
    return remainder(a) if node.attrs.get("fmod") else remainder(e.op("Add", remainder(a), b))


def _cast_like(e: Editor, node: gs.Node) -> gs.Tensor | None:
    dtype = e.facts[node.inputs[1]].dtype
    return None if dtype is None else e.cast(node.inputs[0], dtype)


def _on_floats(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """TensorRT 8 has these for floats only. FP32 holds integers exactly up to 2²⁴."""
    x, result = node.inputs[0], e.facts[node.outputs[0]]
    if e.facts[x].is_float:
        return None
    output = e.op(node.op, e.cast(x, np.float32), *node.inputs[1:], **node.attrs)
    return e.cast(output, result.dtype)


def _pow(e: Editor, node: gs.Node) -> gs.Tensor | None:
    base, exponent = (e.facts[tensor] for tensor in node.inputs)
    if base.is_float and exponent.dtype == base.dtype:
        return None
    dtype = base.dtype if base.is_float else np.float32
    power = e.op("Pow", *(e.cast(tensor, dtype) for tensor in node.inputs))
    return power if base.is_float else e.cast(e.op("Round", power), base.dtype)


def _shape(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """TensorRT 8 ignores start and end without a word."""
    if not node.attrs:
        return None
    bounds = node.attrs.get("start", 0), node.attrs.get("end", (1 << 31) - 1)
    return e.slice(e.op("Shape", node.inputs[0]), 0, *bounds)


#: For targets that lack the op.
SUBSTITUTES: dict[str, Rule] = {
    "CastLike": _cast_like,
    "Gelu": _gelu,
    "GroupNormalization": _group_norm,
    "HardSwish": _gated(lambda e, x: e.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)),
    "IsInf": _is_inf,
    "LayerNormalization": _layer_norm,
    "Mish": _gated(lambda e, x: e.op("Tanh", e.op("Softplus", x))),
    "Mod": _mod,
    "Xor": _xor,
}
#: For TensorRT 8, which has the op in part. Its InstanceNormalization would load cuDNN.
FOR_TENSORRT_8: dict[str, Rule] = {
    "ArgMax": _on_floats,
    "ArgMin": _on_floats,
    "CumSum": _on_floats,
    "InstanceNormalization": _instance_norm,
    "Pow": _pow,
    "Shape": _shape,
    "Sign": _on_floats,
}
