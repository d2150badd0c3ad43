"""Copies that make rows. TensorRT takes several passes for one, and its compiler for the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise
from .attributes import AttributeValue, attribute
from .deform_attn import MAX_PIXELS
from .limits import MAX_CHANNELS, LimitError, NodeError, within
from .shapes import InputShapes, times
from .spec import INT32, InputSpec, Operator, OutputSpec

_VECTOR, _MAX_MAPS = 8, 6


@dataclass(frozen=True)
class FlattenMaps(Operator):
    op = "TrtDeformFlattenMaps"
    is_deformable = False

    #: The height times the width of each map.
    pixels: tuple[int, ...] = attribute((), 1, MAX_PIXELS)

    def inputs(self) -> list[InputSpec]:
        others = (InputSpec(f"x{i}", like="x0") for i in range(1, len(self.pixels)))
        return [InputSpec("x0"), *others]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("x0", 0), sum(self.pixels), ("x0", 1)])]

    def check_attributes(self) -> None:
        within("the number of maps", len(self.pixels), _MAX_MAPS)

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, channels, *_ = shapes.expect("x0", "N", "C", "H", "W")
        within("the number of channels", channels, MAX_CHANNELS)
        if channels and channels % _VECTOR:
            raise LimitError(f"the {channels} channels must be a multiple of {_VECTOR}")
        for index, pixels in enumerate(self.pixels):
            found = times(*shapes.expect(f"x{index}", batch, channels, "H", "W")[2:])
            if found not in (None, pixels):
                raise NodeError(f"x{index} must have {pixels} pixels, got {found}")

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        flat = [x.reshape(*x.shape[:2], n) for x, n in zip(arrays.values(), self.pixels)]
        return np.concatenate(flat, 2).transpose(0, 2, 1)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        return {"pixels": (30, 6)}, noise(dtype, (2, 16, 5, 6), (2, 16, 2, 3))


@dataclass(frozen=True)
class GatherRows(Operator):
    op = "TrtDeformGatherRows"
    is_deformable = False

    def inputs(self) -> list[InputSpec]:
        return [InputSpec("x"), InputSpec("rows", INT32)]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("rows", 0), ("rows", 1), ("x", 2)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        images, count, channels = shapes.expect("x", "N or 1", "S", "C")
        within("the number of rows", count, MAX_PIXELS)
        within("the number of channels", channels, MAX_CHANNELS)
        shapes.expect("rows", None if images == 1 else images, "K")

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        x, rows = arrays["x"], arrays["rows"].astype(int)
        return np.take_along_axis(x, rows.clip(0, x.shape[1] - 1)[..., None], 1)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        return {}, [*noise(dtype, (2, 9, 20)), np.array([[8, 0, 3], [1, 1, 7]], np.int32)]
