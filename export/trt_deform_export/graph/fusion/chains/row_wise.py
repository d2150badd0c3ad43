"""Reading a node that computes each row of its result from the same row of its inputs.

A tensor counts as `rows` rows of equal width, whatever its axes, so reshapes change nothing.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES
from trt_deform.operators import nodes
from trt_deform.operators.chain import MAX_WIDTH
from trt_deform.operators.chain_steps import ARITHMETIC, Kind
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, product, quotient
from trt_deform_export.graph.ir.editor import Editor, producer
from trt_deform_export.graph.ir.plugin_nodes import Plugin

from .values import BOX, Value, affine, binary, picked, unary

#: Gives the value of a tensor of this width. If all images share it, the last argument has the
#: axes that count the rows of them all; otherwise it is empty.
Read = Callable[[gs.Tensor, int, "tuple[Dim, ...]"], Value]

_UNARY = {
    **{kind.name.title(): kind for kind in (Kind.RELU, Kind.SIGMOID, Kind.SIN, Kind.EXP, Kind.LOG)},
    **{op: op for op in ("Erf", "Tanh")},
}
_BINARY = {kind.name.title(): kind for kind in ARITHMETIC}


class NotRowWise(Exception):
    """The node mixes rows, or does what no step does."""


def is_view(e: Editor, node: gs.Node) -> bool:
    """Whether it gives its input's numbers in their order, but for rounding."""
    if node.domain or node.op not in RESHAPES | {"Cast", "Transpose"} or e.is_nested(node):
        return False
    before, after = e.inferred[node.inputs[0]], e.inferred[node.outputs[0]]
    if not (before.is_float and after.is_float and before.shape and after.shape):
        return False
    if node.op != "Transpose":
        return True
    order = node.attrs.get("perm") or range(len(before.dims))[::-1]
    moved = [axis for axis in order if before.dims[axis] != 1]
    return moved == sorted(moved)


def viewed(e: Editor, tensor: gs.Tensor) -> gs.Tensor:
    """The tensor that it is a view of, or itself."""
    while (node := producer(tensor)) and is_view(e, node):
        tensor = node.inputs[0]
    return tensor


def row_axes(dims: Sequence[Dim], rows: Dim) -> int:
    """How many leading axes count the rows; 0 if a row ends within an axis."""
    return next((n for n in range(1, len(dims) + 1) if product(dims[:n]) == rows), 0)


class RowWise:
    """`values()` gives one for each of the node's outputs, or raises NotRowWise."""

    def __init__(self, e: Editor, node: gs.Node, rows: Dim, read: Read) -> None:
        self._e, self._node, self._rows, self._read = e, node, rows, read

    def values(self) -> list[Value]:
        node = self._node
        rule = RULES.get(node.op)
        if rule is None or node.name in self._e.inferred.faults:
            raise NotRowWise
        widths = list(map(self._width, node.outputs))
        made = rule(self)
        results = made if isinstance(made, list) else [made]
        _require([value.width for value in results] == widths)
        return results

    def _width(self, tensor: gs.Tensor) -> int:
        info = self._e.inferred[tensor]
        width = quotient(total := product(info.dims), self._rows)
        if not (info.is_float and info.shape and isinstance(width, int)):
            raise NotRowWise
        _require(0 < width <= MAX_WIDTH and self._rows * width == total)
        return width

    def _whole(self, tensor: gs.Tensor) -> Value:
        return self._read(tensor, self._width(tensor), ())

    def _row_shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        dims = self._e.inferred[tensor].dims
        _require(self._width(tensor) and (count := row_axes(dims, self._rows)))
        return tuple(size for size in dims[count:] if isinstance(size, int))

    def _constant(self, index: int, default: object = None) -> np.ndarray:
        inputs = self._node.inputs
        given = index < len(inputs) and inputs[index].name
        value = self._e.inferred[inputs[index]].value if given else default
        _require(value is not None)
        return np.asarray(value)

    def _broadcast(self, tensor: gs.Tensor) -> Value | np.ndarray:
        """For each column of the result, the operand's column, or its number if it is constant."""
        info, wanted = self._e.inferred[tensor], self._e.inferred[self._node.outputs[0]].dims
        if info.value is not None and info.value.size == 1:
            return info.value.reshape(()).astype(float)
        if info.shape == wanted:
            return self._whole(tensor)
        shape = self._row_shape(self._node.outputs[0])
        dims, count = (1,) * (len(wanted) - len(info.dims)) + info.dims, len(wanted) - len(shape)
        own = [size for size in dims[count:] if isinstance(size, int)]
        _require(info.shape is not None and len(own) == len(shape))
        order = np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape).ravel()
        if info.value is not None and info.value.size == math.prod(own):
            return np.asarray(info.value.ravel()[order], float)
        shared = dims[0] != wanted[0]
        _require(dims[1:count] == wanted[1:count] and (not shared or (dims[0] == 1 < count)))
        columns = self._read(tensor, math.prod(own), wanted[:count] * shared).columns
        return picked([columns[index] for index in order])

    def _elementwise(self) -> Value:
        op, x = self._node.op, self._whole(self._node.inputs[0])
        if op == "Gelu":
            tanh = self._node.attrs.get("approximate") == "tanh"
            return unary(Kind.GELU_TANH if tanh else Kind.GELU, x)
        if op == "Cos":
            return unary(Kind.SIN, affine(x, 1, math.pi / 2))
        if op == "Clip":
            bounds = self._constant(1, -np.inf).item(), self._constant(2, np.inf).item()
            return unary(Kind.CLIP, x, bounds)
        if op == "Pow":
            _require((exponent := self._constant(1).ravel().tolist()) in ([2], [3]))
            square = binary(Kind.MUL, x, x)
            return square if exponent == [2] else binary(Kind.MUL, square, x)
        return affine(x, -1) if op == "Neg" else unary(_UNARY[op], x)

    def _arithmetic(self) -> Value:
        kind, (first, second) = _BINARY[self._node.op], map(self._broadcast, self._node.inputs)
        if isinstance(first, Value) and isinstance(second, Value):
            return binary(kind, first, second)
        if isinstance(first, np.ndarray) and isinstance(second, Value) and kind != Kind.DIV:
            first, second, sign = second, first, -1
        else:
            sign = 1
        if not (isinstance(first, Value) and isinstance(second, np.ndarray)):
            raise NotRowWise
        _require(np.isfinite(second).all() and (kind != Kind.DIV or second.all()))
        if kind in (Kind.MUL, Kind.DIV):
            return affine(first, second if kind == Kind.MUL else 1 / second)
        return affine(first, 1, second) if kind == Kind.ADD else affine(first, sign, -sign * second)

    def _linear(self) -> Value:
        attrs, weight, bias = self._node.attrs, self._constant(1), self._constant(2, 0.0)
        usual = ("alpha", 1), ("beta", 1), ("transA", 0)
        _require(weight.ndim in (1, 2) and all(attrs.get(name, v) == v for name, v in usual))
        weight = np.atleast_2d(weight if attrs.get("transB") else weight.T)
        _require(weight.size and bias.size in (1, len(weight)) and bias.shape[:-1] in ((), (1,)))
        x, bias = self._whole(self._node.inputs[0]), np.broadcast_to(bias.ravel(), len(weight))
        groups, rest = divmod(x.width, weight.shape[1])
        if groups != 1 or rest:  # as for the expectation of each side's distribution
            _require(not rest and groups * len(weight) <= BOX)
            weight, bias = np.kron(np.eye(groups), weight), np.tile(bias, groups)
        name = self._node.inputs[1].name
        return Value(Kind.LINEAR, len(weight), (x,), (weight, bias), weights=name)

    def _norm(self) -> Value:
        plugin = Plugin(self._e, self._node)
        x, count = self._whole(plugin.inputs["x"]), len(self._node.inputs)
        scale, bias = self._constant(count - 2), self._constant(count - 1)
        _require(len(scale) == x.width)
        if "residual" in plugin.inputs:
            x = binary(Kind.ADD, x, self._whole(plugin.inputs["residual"]))
        return unary(Kind.NORM, x, scale, bias, plugin.attrs["epsilon"])

    def _along_last_axis(self) -> Value:
        """A softmax of each group of columns, or the largest of them all."""
        node, dims = self._node, self._e.inferred[self._node.inputs[0]].dims
        x, size = self._whole(node.inputs[0]), dims[-1]
        if node.op == "Softmax":
            axes = [node.attrs.get("axis", -1 if self._e.opset >= 13 else 1)]
        else:
            axes = list(self._constant(1, node.attrs.get("axes")))
        if axes not in ([-1], [len(dims) - 1]) or not isinstance(size, int) or x.width % size:
            raise NotRowWise
        if node.op == "Softmax":
            return Value(Kind.SOFTMAX, x.width, (x,), group=size)
        return Value(Kind.MAX, 1, (x,))

    def _rearranged(self) -> list[Value]:
        """It moves columns: here it moves their numbers."""
        node, e = self._node, self._e
        data = node.inputs[: None if node.op == "Concat" else 1]
        rank, parts, count = len(e.inferred[data[0]].dims), [], 0
        for tensor in data:
            parts.append(count + np.arange(self._width(tensor)).reshape(self._row_shape(tensor)))
            count += parts[-1].size

        def within(axis: int) -> int:
            _require(all(rank - axis % rank <= part.ndim for part in parts))
            return int(axis % rank - rank)

        x, axis = parts[0], node.attrs.get("axis", 0)
        if node.op == "Concat":
            parts = [np.concatenate(parts, within(axis))]
        elif node.op == "Split":
            sizes = [e.inferred[tensor].dims[within(axis)] for tensor in node.outputs]
            parts = np.split(x, np.cumsum(np.array(sizes))[:-1], within(axis))
        elif node.op == "Gather":
            axis, index = within(axis), self._constant(1)
            _require(((-x.shape[axis] <= index) & (index < x.shape[axis])).all())
            parts = [x.take(index, axis)]
        elif node.op == "Slice":
            starts, ends = self._constant(1), self._constant(2)
            axes, steps = self._constant(3, range(len(starts))), self._constant(4, starts * 0 + 1)
            for axis, start, end, step in zip(axes, starts, ends, steps):
                _require(step > 0)
                x = x.take(range(x.shape[within(axis)])[start:end:step], within(axis))
            parts = [x]
        else:
            shape = self._row_shape(node.outputs[0])
            _require(len(shape) == x.ndim and len(e.inferred[node.outputs[0]].dims) == rank)
            parts = [np.broadcast_to(x, shape)]
        columns = [column for tensor in data for column in self._whole(tensor).columns]
        return [picked([columns[index] for index in part.ravel()]) for part in parts]


RULES: dict[str, Callable[[RowWise], Value | list[Value]]] = {
    **dict.fromkeys((*_UNARY, "Clip", "Cos", "Gelu", "Neg", "Pow"), RowWise._elementwise),
    **dict.fromkeys(_BINARY, RowWise._arithmetic),
    **dict.fromkeys(("Gemm", "MatMul"), RowWise._linear),
    **dict.fromkeys(("ReduceMax", "Softmax"), RowWise._along_last_axis),
    **dict.fromkeys(("Concat", "Expand", "Gather", "Slice", "Split"), RowWise._rearranged),
    nodes.LAYER_NORM: RowWise._norm,
}


def _require(condition: object) -> None:
    if not condition:
        raise NotRowWise
