"""DCNv3 and DCNv4: a weighted sum of moved taps in each group of channels, channels last."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise, pixel_grid, sample, softmax
from .attributes import AttributeValue, attribute, mode
from .limits import MAX_CHANNELS, MAX_PADDING, MAX_SCALE, MAX_STEP, MAX_TAPS, NodeError, within
from .shapes import InputShapes, divide, output_size
from .spec import InputSpec, Operator, OutputSpec


@dataclass(frozen=True)
class DeformAggregate(Operator):
    op = "TrtDeformAggregate"

    kernel: tuple[int, ...] = attribute((3, 3), 1, MAX_TAPS)
    stride: tuple[int, ...] = attribute((1, 1), 1, MAX_STEP)
    padding: tuple[int, ...] = attribute((0, 0), 0, MAX_PADDING)
    dilation: tuple[int, ...] = attribute((1, 1), 1, MAX_STEP)
    groups: int = attribute(1, 1, MAX_CHANNELS)
    offset_scale: float = attribute(1.0, -MAX_SCALE, MAX_SCALE)
    remove_center: int = mode()
    #: 1: each group's weights follow its pairs in offset.
    packed: int = mode()
    softmax: int = mode()
    #: 1: x, a packed offset and the output are [N, C, H, W].
    channels_first: int = mode()

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1] - self.remove_center

    def inputs(self) -> list[InputSpec]:
        return [
            InputSpec("x"),
            InputSpec("offset"),
            *[InputSpec("mask", like="offset")] * (not self.packed),
        ]

    def outputs(self) -> list[OutputSpec]:
        if self.channels_first:
            return [OutputSpec([("x", 0), ("x", 1), ("offset", 2), ("offset", 3)])]
        return [OutputSpec([("x", 0), ("offset", 1), ("offset", 2), ("x", 3)])]

    def check_attributes(self) -> None:
        if self.remove_center and (self.taps % 2 or not self.taps):
            raise NodeError(
                f"remove_center needs odd kernel sizes and more than one tap, got {self.kernel}"
            )
        if self.channels_first and not self.packed:
            raise NodeError("channels_first needs packed offsets")
        within("the number of taps", self.taps, MAX_TAPS)

    def check_shapes(self, shapes: InputShapes) -> None:
        shapes = shapes.channels_last() if self.channels_first else shapes
        batch, *size, channels = shapes.expect("x", "N", "H", "W", "C")
        divide(channels, "the vector of channels_first", 8 if self.channels_first else 1)
        within("the number of channels", channels, MAX_CHANNELS)
        divide(channels, "groups", self.groups)
        pads = [2 * pad for pad in self.padding]
        geometry = zip(size, self.kernel, self.stride, pads, self.dilation)
        size, samples = [output_size(*axis) for axis in geometry], self.groups * self.taps
        row = shapes.expect("offset", batch, *size, "R" if self.packed else 2 * samples)[3]
        if self.packed and row is not None and row < 3 * samples:
            raise NodeError(f"without a mask, offset needs {3 * samples} channels, got {row}")
        shapes.expect("mask", batch, *size, samples)

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        x, offset = (
            np.moveaxis(arrays[r], 1 if self.channels_first else 3, 3) for r in ("x", "offset")
        )
        batch, height, width, channels = x.shape
        out_h, out_w = offset.shape[1:3]
        (kh, kw), (dh, dw), groups = self.kernel, self.dilation, self.groups
        taps = [(i, j) for j in range(kw) for i in range(kh)]
        if self.remove_center:
            taps.remove((kh // 2, kw // 2))

        rows, count = (batch, out_h * out_w, groups), len(taps)
        if self.packed:
            blocks = offset[..., : 3 * groups * count].reshape(*rows, 3 * count)
            offset, mask = blocks[..., : 2 * count], blocks[..., 2 * count :]
        else:
            mask = arrays["mask"].reshape(*rows, count)
        offset = offset.reshape(*rows, count, 2)
        if self.softmax:
            mask = softmax(mask)

        maps = x.reshape(batch, height, width, groups, channels // groups)
        oy, ox = pixel_grid(out_h, out_w)
        cy, cx, scale = dh * (kh - 1) // 2, dw * (kw - 1) // 2, self.offset_scale
        total = np.zeros((*rows, channels // groups))
        for k, (i, j) in enumerate(taps):
            y = (
                oy * self.stride[0]
                - self.padding[0]
                + cy
                + scale * (i * dh - cy + offset[..., k, 1])
            )
            x = (
                ox * self.stride[1]
                - self.padding[1]
                + cx
                + scale * (j * dw - cx + offset[..., k, 0])
            )
            total += sample(maps, y, x) * mask[..., k, None]
        result = total.reshape(batch, out_h, out_w, channels)
        return np.moveaxis(result, 3, 1 if self.channels_first else 3)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        inputs = noise(dtype, (2, 9, 11, 64), (2, 9, 11, 72), (2, 9, 11, 36))
        return {"padding": (1, 1), "groups": 4}, inputs
