"""A depthwise transposed convolution added to a finer map, for which TensorRT 8 has no kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise
from .attributes import AttributeValue, attribute
from .limits import MAX_CHANNELS, MAX_PADDING, MAX_SIDE, MAX_STEP, MAX_TAPS, LimitError, within
from .shapes import Extent, InputShapes, times
from .spec import InputSpec, Operator, OutputSpec

_VECTOR, _MAX_OUTPUT_SIDE = 8, 65535


@dataclass(frozen=True)
class Upsample(Operator):
    op = "TrtDeformUpsample"
    is_deformable = False
    channel_axis = 1

    stride: tuple[int, ...] = attribute((1, 1), 1, MAX_STEP)
    #: The rows and the columns that are cut from each side.
    padding: tuple[int, ...] = attribute((0, 0), 0, MAX_PADDING)

    def inputs(self) -> list[InputSpec]:
        return [InputSpec("x"), *(InputSpec(role, like="x") for role in ("residual", "weight"))]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("residual", axis) for axis in range(4)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, channels, *size = shapes.expect("x", "N", "C", "H", "W")
        within("the number of channels", channels, MAX_CHANNELS)
        if channels and channels % _VECTOR:
            raise LimitError(f"the {channels} channels must be a multiple of {_VECTOR}")
        *kernel, _ = shapes.expect("weight", "kh", "kw", channels)
        within("the number of taps", times(*kernel), MAX_TAPS)
        sides = map(_output_side, size, kernel, self.stride, self.padding)
        shapes.expect("residual", batch, channels, *sides)

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        x, residual, weight = (arrays[role] for role in ("x", "residual", "weight"))
        (down, across), (top, left) = self.stride, self.padding
        total = np.pad(residual, [(0, 0), (0, 0), (top, top), (left, left)])
        for i, j in np.ndindex(weight.shape[:2]):
            reached = total[:, :, i::down, j::across][:, :, : x.shape[2], : x.shape[3]]
            reached += x * weight[i, j, :, None, None]
        return total[:, :, top:, left:][:, :, : residual.shape[2], : residual.shape[3]]

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        inputs = noise(dtype, (2, 16, 5, 6), (2, 16, 10, 12), (4, 4, 16))
        return {"stride": (2, 2), "padding": (1, 1)}, inputs


def _output_side(size: Extent, kernel: Extent, stride: int, padding: int) -> Extent:
    within("the map's height or width", size, MAX_SIDE)
    if size is None or kernel is None:
        return None
    side = (size - 1) * stride + kernel - 2 * padding
    within("the output's height or width", side, _MAX_OUTPUT_SIDE)
    return side
