"""Sparse4D's aggregation: for each anchor, a weighted sum over its points, cameras and levels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise, sample
from .attributes import AttributeValue, attribute
from .deform_attn import MAX_LEVELS, MAX_PIXELS
from .limits import MAX_CHANNELS, MAX_ELEMENTS, within
from .shapes import InputShapes, divide
from .spec import FP32, INT32, InputSpec, Operator, OutputSpec


@dataclass(frozen=True)
class DeformMultiview(Operator):
    op = "TrtDeformMultiview"

    #: 1: a point counts only if 0 < x < 1 and 0 < y < 1; 0: it fades out over half a pixel more.
    gate: int = attribute(1, 0, 1)

    def inputs(self) -> list[InputSpec]:
        tables = [InputSpec("shapes", INT32), InputSpec("starts", INT32)]
        locations = InputSpec("locations", FP32, is_coordinate=True)
        return [InputSpec("features"), *tables, locations, InputSpec("weights")]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("features", 0), ("locations", 1), ("features", 2)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, pixels, channels = shapes.expect("features", "N", "S", "C")
        within("the number of pixels", pixels, MAX_PIXELS)
        within("the number of channels", channels, MAX_CHANNELS)
        cameras, levels, _ = shapes.expect("shapes", "cameras", "L", 2)
        within("the number of cameras", cameras, MAX_ELEMENTS)
        within("the number of levels", levels, MAX_LEVELS)
        shapes.expect("starts", cameras, levels)
        _, anchors, points, _, _ = shapes.expect("locations", batch, "A", "P", cameras, 2)
        within("the number of points", points, MAX_ELEMENTS)
        groups = shapes.expect("weights", batch, anchors, points, cameras, levels, "G")[5]
        within("the number of groups", groups, MAX_ELEMENTS)
        divide(channels, "the number of groups", groups or 1)

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        features, locations, weights = arrays["features"], arrays["locations"], arrays["weights"]
        batch, anchors, points, cameras, levels, groups = weights.shape
        channels = features.shape[2]
        total = np.zeros((batch, anchors, groups, channels // groups))
        for camera, level in np.ndindex(cameras, levels):
            h, w = arrays["shapes"][camera, level].astype(int)
            start = int(arrays["starts"][camera, level])
            maps = features[:, start : start + h * w].reshape(batch, h, w, 1, channels)
            place = locations[:, :, :, camera].reshape(batch, anchors * points, 1, 2)
            if self.gate:
                place = np.where((place > 0) & (place < 1), place, np.nan)
            sampled = sample(maps, place[..., 1] * h - 0.5, place[..., 0] * w - 0.5)
            sampled = sampled.reshape(batch, anchors, points, *total.shape[2:])
            total += (sampled * weights[:, :, :, camera, level, :, None]).sum(2)
        return total.reshape(batch, anchors, channels)

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        features, weights = noise(dtype, (2, 300, 64), (2, 30, 5, 3, 2, 4))
        locations = np.random.RandomState(1).uniform(-0.5, 1.5, (2, 30, 5, 3, 2))
        shapes = np.array([[[8, 10], [4, 5]]] * 3, np.int32)
        starts = np.array([[0, 80], [100, 180], [200, 280]], np.int32)
        return {}, [features, shapes, starts, locations.astype(np.float32), weights]
