"""Multi-scale deformable attention: for each query and head, a weighted sum of sampled points."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise, sample, softmax
from .attributes import AttributeValue, attribute, mode
from .limits import MAX_CHANNELS, MAX_SCALE, NodeError, within
from .shapes import InputShapes, times
from .spec import FP32, INT32, InputSpec, Operator, OutputSpec

MAX_LEVELS = 32
MAX_POINTS = 1024
MAX_PIXELS = 1 << 24


@dataclass(frozen=True)
class DeformAttn(Operator):
    op = "TrtDeformAttn"

    #: The number of points of each level.
    points: tuple[int, ...] = attribute((), 1, MAX_POINTS)
    #: 0: ready locations; 1: offsets from points; 2: offsets from boxes.
    reference_mode: int = mode(2)
    box_scale: float = attribute(0.5, -MAX_SCALE, MAX_SCALE)
    softmax: int = mode()
    #: 1: the weights follow the pairs in locations.
    packed: int = mode()
    #: 0: bilinear; 1: the nearest pixel; 2: the same, with x also clamped to h − 1.
    discrete: int = mode(2)
    #: The first of value's M·D channels that it reads, and their number; 0 for all.
    value_slice: tuple[int, ...] = attribute((0, 0), 0, MAX_CHANNELS)

    def inputs(self) -> list[InputSpec]:
        maps = [InputSpec("value"), InputSpec("shapes", INT32)]
        weights = [InputSpec("weights")] * (not self.packed)
        if self.reference_mode:
            reference = InputSpec("reference", FP32, is_coordinate=True)
            return [*maps, InputSpec("locations"), *weights, reference]
        return [*maps, InputSpec("locations", FP32, is_coordinate=True), *weights]

    def outputs(self) -> list[OutputSpec]:
        channels = self.value_slice[1] or ("value", slice(2, 4))
        return [OutputSpec([("value", 0), ("locations", 1), channels])]

    def check_attributes(self) -> None:
        within("the number of levels", len(self.points), MAX_LEVELS)
        within("the number of points", sum(self.points), MAX_POINTS)
        if self.value_slice[0] and not self.value_slice[1]:
            raise NodeError("value_slice has a start, but no channels")

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, pixels, heads, size = shapes.expect("value", "N", "S", "M", "D")
        within("the number of pixels", pixels, MAX_PIXELS)
        within("the number of channels", times(heads, size), MAX_CHANNELS)
        start, channels = self.value_slice
        if channels:
            total = times(heads, size) or MAX_CHANNELS
            if start + channels > total or (size and (start % size or channels % size)):
                raise NodeError(f"value_slice must be whole heads of value, got {self.value_slice}")
            heads = channels // size if size else None
        levels, points = len(self.points), sum(self.points)
        shapes.expect("shapes", levels, 2)
        last = [3 * points] if self.packed else [points, 2]
        queries = shapes.expect("locations", batch, "Q", heads, *last)[1]
        shapes.expect("weights", batch, queries, heads, points)

        width = 4 if self.reference_mode == 2 else "2R"
        images, _, rows, numbers = shapes.expect("reference", "N or 1", queries, "L or 1", width)
        if batch is not None and images not in (None, 1, batch):
            raise NodeError(f"reference must be for 1 image or all {batch}, got {images}")
        if rows not in (None, 1, levels):
            raise NodeError(f"reference must be for 1 level or all {levels}, got {rows}")
        if numbers is not None and (numbers < 2 or numbers % 2):
            raise NodeError(f"reference must end in (x, y) pairs, got {numbers} numbers")

    def factors(self, weights: np.ndarray) -> np.ndarray:
        """What the samples are multiplied by."""
        return softmax(weights) if self.softmax else weights

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        value, shapes, locations = arrays["value"], arrays["shapes"], arrays["locations"]
        if self.value_slice[1]:
            first, count = (channels // value.shape[3] for channels in self.value_slice)
            value = value[:, :, first : first + count]
        batch, _, heads, size = value.shape
        queries, points = locations.shape[1], sum(self.points)
        if self.packed:
            locations, weights = locations[..., : 2 * points], locations[..., 2 * points :]
            locations = locations.reshape(batch, queries, heads, points, 2)
        else:
            weights = arrays["weights"]
        weights = self.factors(weights)

        total = np.zeros((batch, queries, heads, size))
        start = first_point = 0
        for level, ((h, w), count) in enumerate(zip(shapes.astype(int), self.points)):
            maps = value[:, start : start + h * w].reshape(batch, h, w, heads, size)
            if self.reference_mode:
                anchor = arrays["reference"][:, :, None, level % arrays["reference"].shape[2]]
            for p in range(count):
                # In pixels: a division by the size would round discrete samples off a pixel's edge.
                place = locations[..., first_point + p, :]
                if self.reference_mode == 0:
                    place = place * (w, h)
                elif self.reference_mode == 1:
                    pair = 2 * (p % (anchor.shape[-1] // 2))
                    place = anchor[..., pair : pair + 2] * (w, h) + place
                else:
                    shift = place * anchor[..., 2:] * self.box_scale / count
                    place = (anchor[..., :2] + shift) * (w, h)
                if self.discrete:
                    last = (min(w, h) - 1 if self.discrete == 2 else w - 1, h - 1)
                    nearest = np.clip(np.trunc(place + 0.5), 0, last)
                    pixel = np.where(np.isfinite(place), nearest, np.nan)
                else:
                    pixel = place - 0.5
                sampled = sample(maps, pixel[..., 1], pixel[..., 0])
                total += sampled * weights[..., first_point + p, None]
            start, first_point = start + h * w, first_point + count
        return total.reshape(batch, queries, heads * size)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        value, weights = noise(dtype, (2, 100, 8, 32), (2, 30, 8, 8))
        locations = np.random.RandomState(1).uniform(-0.1, 1.1, (2, 30, 8, 8, 2))
        levels = np.array([[8, 10], [4, 5]], np.int32)
        return {"points": (4, 4)}, [value, levels, locations.astype(np.float32), weights]
