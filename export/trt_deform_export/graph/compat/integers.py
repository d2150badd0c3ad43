"""Workarounds for ops that a TensorRT has only for floats, exact where FP32 would lose digits."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor, made_by

from .decompositions import like
from .workarounds import INT32_MAX, value, via_fp32

_MAX_FACTORS = 8
#: A power with more than these bits in its exponent overflows, unless its base is 0, 1 or -1.
_EXPONENT_BITS = 6
#: FP32 holds both halves of an INT32.
_HALF = 1 << 16


def exceeds_int32(e: Editor, node: gs.Node) -> bool:
    """Whether it computes with a constant that TensorRT 8 would clamp."""
    values = [e.inferred[tensor].value for tensor in node.inputs]
    wide = [each for each in values if each is not None and each.dtype == np.int64]
    return any((each.astype(np.int32) != each).any() for each in wide)


def _holds_booleans(e: Editor, tensor: gs.Tensor) -> bool:
    while cast := made_by(tensor, "Cast"):
        tensor = cast.inputs[0]
    return bool(e.inferred[tensor].dtype == np.bool_)


def arg_extremum(e: Editor, node: gs.Node) -> gs.Tensor:
    """ArgMax or ArgMin, as the index of an element that equals the largest or the smallest."""
    x = node.inputs[0]
    if _holds_booleans(e, x):
        return via_fp32(e, node)
    extreme = e.along(node.op.replace("Arg", "Reduce"), x, [node.attrs.get("axis", 0)])
    return e.op("ArgMax", e.cast(e.op("Equal", x, extreme), np.float32), **node.attrs)


def cumulative_sum(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """CumSum, by adding to each element the sum that ends 1, 2, 4, … places before it."""
    x, given = node.inputs[0], value(e, node, 1)
    if _holds_booleans(e, x):
        return via_fp32(e, node)
    if given is None or not e.inferred[x].dims:
        return None
    axis = int(given.item()) % len(e.inferred[x].dims)
    known, length = e.inferred[x].dims[axis], e.size(x, axis)
    places = e.op("Range", 0, e.op("Gather", length, 0), 1)
    zero = e.op("Mul", e.slice(x, axis, 0, 1), like(e, x, 0))
    total = x
    for bit in range(((known if isinstance(known, int) else INT32_MAX) - 1).bit_length()):
        if node.attrs.get("reverse"):  # nothing here may exceed INT32
            room = e.op("Min", e.op("Sub", length, places), [1 << bit])
            padded, index = (total, zero), e.op("Add", places, room)
        else:
            padded, index = (zero, total), e.op("Max", e.op("Sub", places, [(1 << bit) - 1]), [0])
        earlier = e.op("Gather", e.op("Concat", *padded, axis=axis), index, axis=axis)
        total = e.op("Add", total, earlier)
    return e.op("Sub", total, x) if node.attrs.get("exclusive") else total


def resized(e: Editor, node: gs.Node) -> gs.Tensor:
    """A nearest-neighbour Resize, of the high and the low 16 bits apart."""
    x, *sizes = node.inputs
    narrow = e.inferred.dtype(x).itemsize < 4 or _holds_booleans(e, x)
    if narrow or node.attrs.get("mode", "nearest") != "nearest":
        return via_fp32(e, node)
    half = like(e, x, _HALF)
    high = e.op("Div", x, half)
    high, low = (
        e.cast(e.op("Resize", e.cast(part, np.float32), *sizes, **node.attrs), half.dtype)
        for part in (high, e.op("Sub", x, e.op("Mul", high, half)))
    )
    return e.op("Add", e.op("Mul", high, half), low)


def power(e: Editor, node: gs.Node) -> gs.Tensor:
    """A product for a small constant exponent, and repeated squaring for any other whole one."""
    (x, y), exponent = node.inputs, value(e, node, 1)
    if exponent is not None and not exponent.ndim and exponent.item() in range(1, _MAX_FACTORS + 1):
        return reduce(partial(e.op, "Mul"), [x] * int(exponent))
    if e.inferred[y].is_float if exponent is None else (exponent % 1).any():
        return e.cast(e.op("Pow", *(e.cast(t, np.float32) for t in (x, y))), e.inferred.dtype(x))
    y = e.cast(y, e.inferred.dtype(x))
    zero, one, two = (like(e, x, number) for number in range(3))
    rest, square, factors = e.op("Abs", y), x, []
    for bit in range(_EXPONENT_BITS):
        halved = e.op("Div", rest, two)
        # The last takes all higher bits too, for a base of 0.
        digit = rest if bit == _EXPONENT_BITS - 1 else e.op("Sub", rest, e.op("Mul", halved, two))
        factors.append(e.op("Where", e.op("Greater", digit, zero), square, one))
        rest, square = halved, e.op("Mul", square, square)
    fraction = e.op("And", e.op("Less", y, zero), e.op("Greater", e.op("Abs", x), one))
    return e.op("Where", fraction, zero, reduce(partial(e.op, "Mul"), factors))
