"""A chain of row-wise layers as standard ONNX."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.operators.chain import Chain
from trt_deform.operators.chain_steps import Kind, Step
from trt_deform_export.graph.ir.editor import Editor, convert
from trt_deform_export.graph.ir.plugin_nodes import Plugin

_F32 = np.dtype(np.float32)


def lower_chain(e: Editor, plugin: Plugin, a: Chain) -> list[gs.Tensor]:
    *given, weights, vectors = plugin.inputs.values()
    words, numbers = e.inferred[weights].value, e.inferred[vectors].value
    if words is None or numbers is None:
        raise ExportError(
            f"The weights of the node {plugin.node.name!r} are not constant.",
            "Export the model again.",
        )
    rows = [0] * a.row_axes
    values: list[gs.Tensor] = []
    # Whether each value may be one image's, where the first input has a batch.
    shared: list[bool] = []

    def batched(index: int) -> gs.Tensor:
        if not shared[index]:
            return values[index]
        return e.op("Expand", values[index], e.join(e.size(values[0], 0), *[1] * a.row_axes))

    def add(step: Step, own: list[np.ndarray]) -> None:
        if step.kind == Kind.INPUT:
            x = given.pop(0)
            shape = e.inferred[x].shape
            flat = shape is not None and len(shape) == a.row_axes + 1
            first = e.inferred[plugin.inputs["x0"]].shape
            shared.append(bool(values) and not (shape and first and shape[0] == first[0]))
            values.append(x if flat else e.reshape(x, *rows, step.width))
            return
        is_exact = step.fp32 or any(a.program[i].fp32 for i in step.operands)
        dtype = _F32 if is_exact or step.kind == Kind.NORM else plugin.dtype
        joins = step.kind == Kind.CONCAT
        operands = [e.cast(batched(i) if joins else values[i], dtype) for i in step.operands]
        result = _step(e, step, operands, [convert(array, dtype) for array in own], dtype, rows)
        values.append(e.cast(result, _F32 if step.fp32 else plugin.dtype))
        shared.append(not joins and all(shared[i] for i in step.operands))

    # The layers' own names, if the node has kept them: a line for each step.
    scopes = str(plugin.attrs.get("scopes", "")).split("\n")
    for index, (step, own) in enumerate(zip(a.program, a.constants(words, numbers))):
        with e.naming((len(scopes) == len(a.program) and scopes[index]) or plugin.scope):
            add(step, own)
    return [
        e.reshape(batched(i), *rows, n, a.program[i].width // n)
        if n
        else e.op("Identity", batched(i))
        for i, n in a.stored
    ]


def standardised(e: Editor, x: gs.Tensor, axes: Sequence[int], epsilon: float) -> gs.Tensor:
    """With a mean of 0 and a variance of 1 along `axes`, computed in FP32."""
    wide = e.cast(x, _F32)
    centred = e.op("Sub", wide, e.along("ReduceMean", wide, axes))
    variance = e.along("ReduceMean", e.op("Pow", centred, 2.0), axes)
    deviation = e.op("Sqrt", e.op("Add", variance, float(epsilon)))
    return e.cast(e.op("Div", centred, deviation), e.inferred.dtype(x))


def _step(
    e: Editor,
    step: Step,
    operands: list[gs.Tensor],
    own: list[np.ndarray],
    dtype: np.dtype,
    rows: list[int],
) -> gs.Tensor:
    x, kind, number = operands[0], Kind(step.kind), partial(np.array, dtype=dtype)
    if kind == Kind.LINEAR:
        return e.op("Add", e.op("MatMul", x, own[0].T), own[1])
    if kind == Kind.NORM:
        x = standardised(e, x, [-1], own[2][0])
    if kind in (Kind.NORM, Kind.AFFINE):
        return e.op("Add", e.op("Mul", x, own[0]), own[1])
    if kind == Kind.CLIP:
        return e.op("Clip", x, *own[0])
    if kind == Kind.INVERSE_SIGMOID:
        x = e.op("Clip", x, number(0), number(1))
        odds = (e.op("Clip", part, own[0][0]) for part in (x, e.op("Sub", number(1), x)))
        return e.op("Log", e.op("Div", *odds))
    if kind == Kind.SOFTMAX:
        groups = e.reshape(x, *rows, step.width // step.second, step.second)
        return e.reshape(e.op("Softmax", groups, axis=len(rows) + 1), *rows, step.width)
    if kind == Kind.MAX:
        return e.along("ReduceMax", x, [len(rows)])
    if kind == Kind.SLICE:
        return e.slice(x, len(rows), step.second, step.second + step.width)
    if kind == Kind.CONCAT:
        return e.op("Concat", *operands, axis=len(rows))
    if kind == Kind.SILU:
        return e.op("Mul", x, e.op("Sigmoid", x))
    if kind == Kind.GELU:
        curve = e.op("Erf", e.op("Div", x, number(2**0.5)))
    elif kind == Kind.GELU_TANH:
        factor = e.op("Add", e.op("Mul", e.op("Mul", x, x), number(0.044715)), number(1))
        curve = e.op("Tanh", e.op("Mul", e.op("Mul", x, factor), number((2 / np.pi) ** 0.5)))
    else:
        return x if kind == Kind.COPY else e.op(kind.name.capitalize(), *operands)
    return e.op("Mul", e.op("Mul", x, e.op("Add", curve, number(1))), number(0.5))
