"""Layer and group normalisation, which TensorRT 8 would run as a chain of layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import SILU, activate, noise
from .attributes import AttributeValue, attribute, mode
from .limits import MAX_CHANNELS, MAX_ELEMENTS, MAX_RANK, MAX_SCALE, within
from .shapes import InputShapes, divide
from .spec import FP32, InputSpec, Operator, OutputSpec

_AFFINE = [InputSpec("scale", FP32), InputSpec("bias", FP32)]


def _standardised(rows: np.ndarray, epsilon: float) -> np.ndarray:
    centred = rows - rows.mean(-1, keepdims=True)
    return centred / np.sqrt(rows.var(-1, keepdims=True) + epsilon)


def _check_channels(shapes: InputShapes, channels: int | None) -> None:
    within("the number of channels", channels, MAX_CHANNELS)
    for role in ("scale", "bias"):
        shapes.expect(role, channels)


@dataclass(frozen=True)
class LayerNorm(Operator):
    op = "TrtDeformLayerNorm"
    is_deformable = False
    most_batch = MAX_ELEMENTS

    rank: int = attribute(3, 2, MAX_RANK)
    #: 1: a second input is added to x first.
    residual: int = mode()
    epsilon: float = attribute(1e-5, 0, MAX_SCALE)

    def inputs(self) -> list[InputSpec]:
        return [InputSpec("x"), *[InputSpec("residual", like="x")] * self.residual, *_AFFINE]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("x", axis) for axis in range(self.rank)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        sizes = shapes.expect("x", *[None] * (self.rank - 1), "C")
        shapes.expect("residual", *sizes)
        _check_channels(shapes, sizes[-1])

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        rows = _standardised(arrays["x"] + arrays.get("residual", 0), self.epsilon)
        return rows * arrays["scale"] + arrays["bias"]

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        return {"residual": 1}, noise(dtype, *[(2, 37, 256)] * 2) + noise("float32", *[(256,)] * 2)


@dataclass(frozen=True)
class GroupNorm(Operator):
    op = "TrtDeformGroupNorm"
    is_deformable = False
    channel_axis = 1

    #: The channels of a group.
    group_size: int = attribute(1, 1, MAX_CHANNELS)
    epsilon: float = attribute(1e-5, 0, MAX_SCALE)
    relu: int = mode(SILU)
    slope: float = attribute(0.0, -MAX_SCALE, MAX_SCALE)

    def inputs(self) -> list[InputSpec]:
        return [InputSpec("x"), *_AFFINE]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("x", axis) for axis in range(4)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        channels = shapes.expect("x", "N", "C", "H", "W")[1]
        _check_channels(shapes, channels)
        divide(channels, "group_size", self.group_size)

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        x = arrays["x"]
        rows = _standardised(x.reshape(-1, self.group_size * x[0, 0].size), self.epsilon)
        scale, bias = (arrays[role][:, None, None] for role in ("scale", "bias"))
        return activate(rows.reshape(x.shape) * scale + bias, self.relu, self.slope)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        inputs = noise(dtype, (2, 64, 9, 11)) + noise("float32", (64,), (64,))
        return {"group_size": 8, "relu": SILU}, inputs
