"""The convolution and attention from INT8 to INT8."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise
from .attributes import AttributeValue, attribute
from .deform_attn import DeformAttn
from .deform_conv import DeformConv
from .limits import MAX_SCALE, NodeError, within
from .shapes import InputShapes, check_elements, divide
from .spec import FP32, INT32, InputSpec, Operator

#: The channels of a plane of CHW32, and of one load.
_PLANE, VECTOR = 32, 16
MAX_POINTS = 255


def packed(filters: np.ndarray) -> np.ndarray:
    """Whole numbers as INT8, four to a word: TensorRT 8 gives a plugin no INT8 constant."""
    return np.ascontiguousarray(filters, np.int8).view("<i4")


def unpacked(words: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(words, "<i4").view(np.int8)


@dataclass(frozen=True)
class Int8(Operator):
    #: The quantization scales of the first input and of the output.
    input_scale: float = attribute(1.0, 0, MAX_SCALE)
    output_scale: float = attribute(1.0, 0, MAX_SCALE)

    def check_attributes(self) -> None:
        super().check_attributes()
        if not np.float32(min(self.input_scale, self.output_scale)):
            raise NodeError("input_scale and output_scale must be above 0")

    def quantized(self, result: np.ndarray) -> np.ndarray:
        return np.rint(result / self.output_scale).clip(-128, 127)


@dataclass(frozen=True)
class DeformConvInt8(Int8, DeformConv):
    op = "TrtDeformConvInt8"
    packing = 4

    def inputs(self) -> list[InputSpec]:
        _, *places, _, bias = super().inputs()
        filters = [InputSpec("weight", INT32), InputSpec("weight_scale", FP32)]
        return [InputSpec("x", ("int8",)), *places, *filters, bias]

    def check_shapes(self, shapes: InputShapes) -> None:
        super().check_shapes(shapes)
        x, offset, (outputs, *_) = (shapes.expect(r, *"NCHW") for r in ("x", "offset", "weight"))
        shapes.expect("weight_scale", outputs)
        for name, channels, size in (("x", x[1], x[2:]), ("the output", outputs, offset[2:])):
            padded = channels and channels + -channels % _PLANE
            check_elements(f"{name}, with CHW32's padding,", [x[0], padded, *size])

    def columns(self, samples: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.floor(samples * mask.clip(0, 1) + 0.5)

    def in_reals(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs of a DeformConv that computes this, but for the rounding."""
        scales = self.input_scale * arrays["weight_scale"][:, None, None, None]
        return {**arrays, "weight": unpacked(arrays["weight"]) * scales}

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.quantized(super().reference(self.in_reals(arrays)))

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        """Small whole numbers, on which no GPU rounds anything before the result."""
        shapes = (2, 64, 9, 11), (2, 18, 9, 11), (64, 3, 3, 64)
        x, offset, weight = (np.rint(array) for array in noise(dtype, *shapes))
        inputs = [x.astype(np.int8), offset, packed(weight), np.ones(64, np.float32)]
        return {"padding": (1, 1, 1, 1), "output_scale": 2.0}, inputs


@dataclass(frozen=True)
class DeformAttnInt8(Int8, DeformAttn):
    op = "TrtDeformAttnInt8"

    def inputs(self) -> list[InputSpec]:
        return [InputSpec("value", ("int8",)), *super().inputs()[1:]]

    def check_attributes(self) -> None:
        super().check_attributes()
        within("the number of points", sum(self.points), MAX_POINTS)

    def check_shapes(self, shapes: InputShapes) -> None:
        super().check_shapes(shapes)
        divide(shapes.expect("value", *"NSMD")[3], "an INT8 vector's size", VECTOR)

    def factors(self, weights: np.ndarray) -> np.ndarray:
        return super().factors(weights).clip(0, 1)

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.quantized(self.input_scale * super().reference(arrays))

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        """Whole pixels and eighths, on which no GPU rounds anything before the result."""
        attributes, (value, levels, locations, weights) = super().self_test(dtype)
        eighths = np.rint(2 * abs(weights)).clip(0, 7) / 8
        return {**attributes, "discrete": 1}, [
            (20 * value).astype(np.int8),
            levels,
            locations,
            eighths,
        ]
