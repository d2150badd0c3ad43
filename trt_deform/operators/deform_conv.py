"""DCNv1 and DCNv2: a convolution whose taps are moved by offsets."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import ClassVar, Mapping

import numpy as np

from .arithmetic import SILU, activate, noise, pixel_grid, sample
from .attributes import AttributeValue, attribute, mode
from .limits import MAX_CHANNELS, MAX_PADDING, MAX_SCALE, MAX_STEP, MAX_TAPS, within
from .shapes import InputShapes, divide, output_size, times
from .spec import FP32, InputSpec, Operator, OutputSpec


@dataclass(frozen=True)
class DeformConv(Operator):
    op = "TrtDeformConv"
    channel_axis = 1
    #: The channels in each of weight's elements.
    packing: ClassVar[int] = 1

    stride: tuple[int, ...] = attribute((1, 1), 1, MAX_STEP)
    #: Top, left, bottom, right.
    padding: tuple[int, ...] = attribute((0, 0, 0, 0), 0, MAX_PADDING)
    dilation: tuple[int, ...] = attribute((1, 1), 1, MAX_STEP)
    groups: int = attribute(1, 1, MAX_CHANNELS)
    offset_groups: int = attribute(1, 1, MAX_CHANNELS)
    #: 0: no mask; 1: an input of its own; 2: the last third of offset's channels.
    mask_mode: int = mode(2)
    mask_sigmoid: int = mode()
    #: 1: ReLU; 2: LeakyReLU with `slope`; 3: SiLU.
    relu: int = mode(SILU)
    slope: float = attribute(0.0, -MAX_SCALE, MAX_SCALE)

    def inputs(self) -> list[InputSpec]:
        mask = [InputSpec("mask", like="offset")] * (self.mask_mode == 1)
        filters = [InputSpec("weight", like="x"), InputSpec("bias", FP32, is_optional=True)]
        return [InputSpec("x"), InputSpec("offset"), *mask, *filters]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("x", 0), ("weight", 0), ("offset", 2), ("offset", 3)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, channels, *size = shapes.expect("x", "N", "C", "H", "W")
        within("the number of input channels", channels, MAX_CHANNELS)
        divide(channels, "offset_groups", self.offset_groups)
        inner = divide(divide(channels, "groups", self.groups), "a word's size", self.packing)
        outputs, *kernel, _ = shapes.expect("weight", "Co", "kh", "kw", inner)
        within("the number of output channels", outputs, MAX_CHANNELS)
        within("the number of taps", times(*kernel), MAX_TAPS)
        divide(outputs, "groups", self.groups)
        shapes.expect("bias", outputs)

        pads = [sum(self.padding[axis::2]) for axis in (0, 1)]
        size = [output_size(*axis) for axis in zip(size, kernel, self.stride, pads, self.dilation)]
        samples = times(self.offset_groups, *kernel)
        shapes.expect("offset", batch, times(3 if self.mask_mode == 2 else 2, samples), *size)
        shapes.expect("mask", batch, samples, *size)

    def columns(self, samples: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """What the filters multiply."""
        return samples * mask

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        x, offset, weight = arrays["x"], arrays["offset"], arrays["weight"]
        mask = arrays.get("mask")
        batch, channels, height, width = x.shape
        outputs, kh, kw, _ = weight.shape
        out_h, out_w = offset.shape[2:]
        groups, offset_groups, pixels = self.groups, self.offset_groups, out_h * out_w
        samples = offset_groups * kh * kw

        if self.mask_mode == 2:
            offset, mask = offset[:, : 2 * samples], offset[:, 2 * samples :]
        if mask is None:
            mask = np.ones((batch, samples, out_h, out_w))
        elif self.mask_sigmoid:
            mask = 1 / (1 + np.exp(-mask))
        offset = offset.transpose(0, 2, 3, 1).reshape(batch, pixels, offset_groups, kh, kw, 2)
        mask = mask.transpose(0, 2, 3, 1).reshape(batch, pixels, offset_groups, kh, kw, 1)
        maps = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
        maps = maps.reshape(batch, height, width, offset_groups, channels // offset_groups)
        filters = weight.reshape(groups, outputs // groups, kh, kw, channels // groups)

        oy, ox = pixel_grid(out_h, out_w)
        total = np.zeros((groups, batch * pixels, outputs // groups))
        for i, j in product(range(kh), range(kw)):
            y = oy * self.stride[0] - self.padding[0] + i * self.dilation[0] + offset[..., i, j, 0]
            x = ox * self.stride[1] - self.padding[1] + j * self.dilation[1] + offset[..., i, j, 1]
            column = self.columns(sample(maps, y, x), mask[..., i, j, :])
            column = column.reshape(-1, groups, channels // groups)
            total += column.transpose(1, 0, 2) @ filters[:, :, i, j].transpose(0, 2, 1).copy()
        result = total.transpose(1, 0, 2).reshape(batch, out_h, out_w, outputs)
        result = result + arrays.get("bias", 0)
        return activate(result, self.relu, self.slope).transpose(0, 3, 1, 2)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        shapes = (2, 64, 9, 11), (2, 18, 9, 11), (2, 9, 9, 11), (64, 3, 3, 64)
        inputs = noise(dtype, *shapes) + noise("float32", (64,))
        return {"padding": (1, 1, 1, 1), "mask_mode": 1}, inputs
