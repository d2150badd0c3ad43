"""What a chain computes for one row, as expressions that are simplified as they are made."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Callable, Mapping, Sequence, Tuple

import numpy as np
from numpy.typing import ArrayLike

from trt_deform.operators.chain_steps import TILE, Kind, Step, computed

#: Columns of other values. Like "Erf" and "Tanh", which only a GELU may hold, it is no step.
PICK = "Pick"
#: A box has this many numbers.
BOX = 4
#: How many layers of like operations on single columns are joined into operations on all.
_JOIN_DEPTH = 6
_POINTS = np.array([[-3.0], [-1.5], [-0.7], [0.4], [1.1], [2.3]])
_CURVES: dict[object, Callable[[np.ndarray], np.ndarray]] = {
    "Erf": np.vectorize(math.erf),
    "Tanh": np.tanh,
}

Column = Tuple["Value", int]


@dataclass(eq=False)
class Value:
    kind: Kind | str
    width: int
    operands: tuple[Value, ...] = ()
    #: As ChainBuilder takes them.
    constants: tuple[np.ndarray, ...] = ()
    #: The size of a softmax's groups.
    group: int = 0
    picks: Sequence[Column] = ()
    #: The name of its node, and for a linear layer that of the weights too.
    scope: str = ""
    weights: str = ""
    pinned: bool = False

    def column(self, index: int) -> Column:
        return self.picks[index] if self.picks else (self, index)

    @property
    def columns(self) -> list[Column]:
        return list(map(self.column, range(self.width)))


def unary(kind: Kind | str, x: Value, *constants: ArrayLike) -> Value:
    if kind == Kind.LOG and (found := _inverse_sigmoid(x)):
        return found
    return Value(kind, x.width, (x,), tuple(np.asarray(each, float) for each in constants))


def affine(x: Value, scale: ArrayLike = 1, bias: ArrayLike = 0) -> Value:
    return unary(Kind.AFFINE, x, *(np.broadcast_to(each, x.width) for each in (scale, bias)))


def binary(kind: Kind, first: Value, second: Value) -> Value:
    if kind == Kind.MUL and (found := _gated(first, second) or _gated(second, first)):
        return found
    return Value(kind, first.width, (first, second))


def picked(columns: Sequence[Column], depth: int = _JOIN_DEPTH) -> Value:
    """These columns side by side.

    Models compute a box's numbers, or the parts of a sine embedding, one by one and then join them.
    Joining their operands instead leaves one step for all.
    """
    sources = list(dict.fromkeys(value for value, _ in columns))
    first, kinds = sources[0], {value.kind for value in sources}
    if list(columns) == first.columns:
        return first
    pinned = any(value.pinned for value in sources)

    def operand(place: int) -> Value:
        return picked([value.operands[place].column(i) for value, i in columns], depth - 1)

    def like(model: Value, *operands: Value, constants: tuple[np.ndarray, ...] = ()) -> Value:
        changes = {"width": len(columns), "operands": operands, "constants": constants}
        return replace(model, pinned=pinned, **changes)  # type: ignore[arg-type]

    def constants(of: Mapping[Value, Value]) -> tuple[np.ndarray, ...]:
        return tuple(np.array([of[v].constants[n][i] for v, i in columns]) for n in (0, 1))

    if sources == [first] and first.width == 1 and len(columns) > BOX:
        depth = 0  # arithmetic takes one column for all
    scaled = [value for value in sources if value.kind == Kind.AFFINE]
    if depth and scaled and all(value in scaled or value.width <= BOX for value in sources):
        outer = {value: value if value in scaled else affine(value) for value in sources}
        inner = picked([outer[value].operands[0].column(i) for value, i in columns], depth - 1)
        return like(scaled[0], inner, constants=constants(outer))
    shared = kinds == {Kind.LINEAR} and len({value.operands[0] for value in sources}) == 1
    if shared and (len(sources) > 1 or first.width > TILE):
        return like(first, *first.operands, constants=constants(dict(zip(sources, sources))))
    if depth and len(sources) > 1:
        if kinds == {Kind.SIN}:
            return like(first, operand(0))
        if len(columns) <= BOX and kinds in ({Kind.MUL}, {Kind.DIV}):
            return like(first, operand(0), operand(1))
        if len(columns) <= BOX and kinds <= {Kind.ADD, Kind.SUB}:
            signs = [1 if value.kind == Kind.ADD else -1 for value, _ in columns]
            return replace(like(first, operand(0), affine(operand(1), signs)), kind=Kind.ADD)
    return Value(PICK, len(columns), tuple(sources), picks=columns, pinned=pinned)


def _inverse_sigmoid(odds: Value) -> Value | None:
    if odds.kind != Kind.DIV or any(part.kind != Kind.CLIP for part in odds.operands):
        return None
    (x,), (rest,) = (part.operands for part in odds.operands)
    (least, most), other = (part.constants[0].tolist() for part in odds.operands)
    if other != [least, most] or most < 1 or not 0 < least < 1:
        return None
    if x.kind != Kind.CLIP or x.constants[0].tolist() != [0, 1] or rest.kind != Kind.AFFINE:
        return None
    same = np.array_equal(_curve(rest, x), 1 - _POINTS)
    return unary(Kind.INVERSE_SIGMOID, x.operands[0], least) if same else None


def _gated(first: Value, second: Value) -> Value | None:
    """The GELU or SiLU that this product is, however its factors were arranged."""
    for x in (first, *first.operands[: first.kind == Kind.AFFINE]):
        product = _curve(first, x) * _curve(second, x)
        errors = {
            (kind, scale): abs(product / scale - computed(Step(kind, 1), [_POINTS], [])).max()
            for kind in (Kind.GELU, Kind.GELU_TANH, Kind.SILU)
            for scale in (1, 2)
        }
        kind, scale = min(errors, key=errors.__getitem__)
        if errors[kind, scale] < 2e-4:  # an FP16 graph's constants were rounded
            return affine(unary(kind, x), scale)
    return None


def _curve(value: Value, x: Value, depth: int = 9) -> np.ndarray:
    """Its results where `x` is each of the points; NaN unless it is one smooth function of `x`."""
    if value is x:
        return _POINTS
    smooth = value.kind in (Kind.AFFINE, Kind.ADD, Kind.MUL, Kind.SIGMOID, *_CURVES)
    if not (depth and smooth) or any(np.ptp(each) for each in value.constants):
        return _POINTS * np.nan
    operands = [_curve(each, x, depth - 1) for each in value.operands]
    if isinstance(value.kind, str):
        return _CURVES[value.kind](operands[0])
    return computed(Step(value.kind, 1, 0, 1), operands, [each[0] for each in value.constants])
