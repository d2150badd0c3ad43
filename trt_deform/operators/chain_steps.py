"""The steps of a chain: what each computes, and how its constants are stored."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Callable, NamedTuple, Sequence

import numpy as np

from .arithmetic import softmax

#: A linear step's weights are stored in tiles of this many outputs and inputs.
TILE = 32
#: The second plane of weights holds what FP16 lost of each, times this.
REMAINDER_SCALE = 2048
# A tile as (8, 2, 2) outputs by (4, 2, 2, 2) inputs, in the order of mma.sync's fragments.
_SPLIT, _ORDER = (8, 2, 2, -1, 4, 2, 2, 2), (0, 4, 6, 2, 1, 5, 7, 3, 8)


class Kind(IntEnum):
    """Files store these numbers."""

    INPUT = 0
    LINEAR = 1
    NORM = 2
    AFFINE = 3
    CLIP = 4
    #: log(max(x, epsilon) / max(1 − x, epsilon)), with x clipped to [0, 1] first.
    INVERSE_SIGMOID = 5
    SOFTMAX = 6
    SLICE = 7
    CONCAT = 8
    ADD = 9
    SUB = 10
    MUL = 11
    DIV = 12
    COPY = 13
    RELU = 14
    GELU = 15
    SILU = 16
    SIGMOID = 17
    SIN = 18
    GELU_TANH = 19
    EXP = 20
    LOG = 21
    #: The largest of a row, of width 1.
    MAX = 22


ARITHMETIC = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV)


class Step(NamedTuple):
    """It makes one value, which later steps know by the step's place."""

    kind: int
    width: int
    first: int = 0
    #: A second operand; or a slice's start; or the size of a softmax's groups.
    second: int = 0
    #: 1: the value is FP32 whatever the node's type.
    fp32: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        if self.kind in ARITHMETIC or self.kind == Kind.CONCAT:
            return self.first, self.second
        return () if self.kind == Kind.INPUT else (self.first,)

    @property
    def vector_sizes(self) -> list[int]:
        """Of its FP32 constants. Each is stored with zeros up to a multiple of TILE."""
        sizes: dict[int, list[int]] = {
            Kind.LINEAR: [self.width],  # bias
            Kind.NORM: [self.width, self.width, 1],  # scale, bias, epsilon
            Kind.AFFINE: [self.width, self.width],  # scale, bias
            Kind.CLIP: [2],  # least and most
            Kind.INVERSE_SIGMOID: [1],  # epsilon
        }
        return sizes.get(self.kind, [])


def padded(size: int) -> int:
    return size + -size % TILE


def tiled(matrix: np.ndarray) -> np.ndarray:
    """A matrix [outputs, inputs] as a flat run of tiles."""
    whole = np.pad(matrix, [(0, -size % TILE) for size in matrix.shape], "constant")
    return whole.reshape(len(whole) // TILE, *_SPLIT).transpose(_ORDER).ravel()


def untiled(run: np.ndarray, outputs: int, inputs: int) -> np.ndarray:
    split = padded(outputs) // TILE, *_SPLIT
    tiles = run.reshape([split[axis] for axis in _ORDER]).transpose(np.argsort(_ORDER))
    return tiles.reshape(padded(outputs), -1)[:outputs, :inputs]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(-x)))


def _norm(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, epsilon: np.ndarray) -> np.ndarray:
    centred = x - x.mean(-1, keepdims=True)
    return np.asarray(centred / np.sqrt(x.var(-1, keepdims=True) + epsilon) * scale + bias)


_erf = np.vectorize(math.erf, otypes=[float])
_FORMULAS: dict[int, Callable[..., np.ndarray]] = {
    Kind.LINEAR: lambda x, weight, bias: x @ weight.T + bias,
    Kind.NORM: _norm,
    Kind.AFFINE: lambda x, scale, bias: x * scale + bias,
    Kind.CLIP: lambda x, bounds: np.minimum(np.maximum(x, bounds[0]), bounds[1]),
    Kind.INVERSE_SIGMOID: lambda x, least: np.log(
        np.maximum(x.clip(0, 1), least) / np.maximum(1 - x.clip(0, 1), least)
    ),
    Kind.CONCAT: lambda *parts: np.concatenate(parts, -1),
    Kind.ADD: np.add,
    Kind.SUB: np.subtract,
    Kind.MUL: np.multiply,
    Kind.DIV: np.divide,
    Kind.COPY: np.copy,
    Kind.RELU: lambda x: np.maximum(x, 0),
    Kind.GELU: lambda x: x / 2 * (1 + _erf(x / 2**0.5)),
    Kind.SILU: lambda x: x * _sigmoid(x),
    Kind.SIGMOID: _sigmoid,
    Kind.SIN: np.sin,
    Kind.GELU_TANH: lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    Kind.EXP: np.exp,
    Kind.LOG: np.log,
    Kind.MAX: lambda x: x.max(-1, keepdims=True),
}


def computed(step: Step, values: Sequence[np.ndarray], own: Sequence[np.ndarray]) -> np.ndarray:
    """A step's value [rows, width], from the earlier ones and its own constants."""
    x = values[step.first]
    if step.kind == Kind.SLICE:
        return x[:, step.second : step.second + step.width]
    if step.kind == Kind.SOFTMAX:
        return softmax(x.reshape(-1, step.second)).reshape(x.shape)
    return _FORMULAS[step.kind](*(values[i] for i in step.operands), *own)
