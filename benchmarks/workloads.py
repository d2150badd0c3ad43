"""The benchmark's rows, with seeded inputs like those of trained models."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, Sequence

import numpy as np

from trt_deform import reference
from trt_deform.operators import nodes
from trt_deform.operators.int8 import packed

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

OFFSET_DEVIATION = 2.0  # pixels, as in the deeper layers of a trained ALIKED
HEADS, HEAD_SIZE, POINTS = 8, 32, 4
ENCODER = ((100, 167), (50, 84), (25, 42), (13, 21))
DECODER = ((80, 80), (40, 40), (20, 20))
SPARSE4D_R50 = ((64, 176), (32, 88), (16, 44), (8, 22))
#: The inputs that all images share.
_SHARED = ("weight", "weight_scale", "scale", "bias", "shapes", "starts", "vectors")


@dataclass(frozen=True)
class Workload:
    """One plugin node with its inputs, in the contract's order and logical layout."""

    op: str
    inputs: list[np.ndarray]
    attributes: dict[str, Any]

    def image(self, index: int) -> Workload:
        """The same node on one image of the batch."""
        by_role = nodes.spec_of(self.op).of(self.attributes).by_role(self.inputs)
        shared = _SHARED + ("weights",) * (self.op == nodes.CHAIN)
        inputs = [
            x if role in shared or len(x) == 1 else x[index : index + 1]
            for role, x in by_role.items()
        ]
        return replace(self, inputs=inputs)

    def expected(self) -> np.ndarray:
        """The float64 result, or the first of several."""
        return self.expected_all()[0]

    def expected_all(self) -> list[np.ndarray]:
        """Images go one by one, to bound memory and to use every core."""
        images = map(self.image, range(len(self.inputs[0])))
        with ThreadPoolExecutor(8) as pool:
            parts = pool.map(lambda c: reference.compute(c.op, c.inputs, c.attributes), images)
            outputs = zip(*(part if isinstance(part, tuple) else [part] for part in parts))
            return list(map(np.concatenate, outputs))


def _normal(rng: np.random.Generator, shape: Sequence[int], deviation: float = 1) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(deviation)


def conv(
    batch: int,
    channels: int,
    height: int,
    width: int,
    dtype: DTypeLike,
    *,
    outputs: int = 0,
    kernel: int = 3,
    groups: int = 1,
    offset_groups: int = 1,
    deviation: float = OFFSET_DEVIATION,
) -> Workload:
    """By default with as many outputs as channels."""
    rng, samples = np.random.default_rng(0), offset_groups * kernel**2
    filters = (outputs or channels, kernel, kernel, channels // groups)
    inputs = [
        _normal(rng, (batch, channels, height, width)),
        _normal(rng, (batch, 2 * samples, height, width), deviation),
        rng.random((batch, samples, height, width), np.float32),
        _normal(rng, filters, math.prod(filters[1:]) ** -0.5),
    ]
    attributes = {
        "padding": (kernel // 2,) * 4,
        "mask_mode": 1,
        "groups": groups,
        "offset_groups": offset_groups,
    }
    return Workload(nodes.CONV, [x.astype(dtype) for x in inputs], attributes)


def in_int8(case: Workload) -> Workload:
    """A convolution or attention, with the scales that its largest values give."""
    arrays = nodes.spec_of(case.op).of(case.attributes).by_role(case.inputs)
    x, filters = arrays.pop(next(iter(arrays))).astype(np.float32), []
    scale = float(abs(x).max()) / 127
    if case.op == nodes.CONV:
        weight = arrays.pop("weight").astype(np.float32)
        weight_scale = abs(weight).max((1, 2, 3)) / 127
        filters = [packed(np.rint(weight / weight_scale[:, None, None, None])), weight_scale]
        filters += [arrays.pop("bias")] if "bias" in arrays else []
    scales = {
        "input_scale": scale,
        "output_scale": float(abs(case.image(0).expected()).max()) / 127,
    }
    inputs = [np.rint(x / scale).astype(np.int8), *arrays.values(), *filters]
    return Workload(
        nodes.CONV_INT8 if filters else nodes.ATTN_INT8, inputs, {**case.attributes, **scales}
    )


def attention(
    batch: int,
    levels: Sequence[tuple[int, int]],
    queries: int | None,
    dtype: DTypeLike,
    size: int = HEAD_SIZE,
) -> Workload:
    """With `queries` at random places, or if None, with one at each pixel."""
    rng = np.random.default_rng(0)
    shapes = np.array(levels, np.int32)
    if queries is None:
        grids = [(np.indices((h, w))[::-1].reshape(2, -1).T + 0.5) / (w, h) for h, w in levels]
        anchors = np.broadcast_to(np.concatenate(grids), (batch, shapes.prod(1).sum(), 2))
    else:
        anchors = rng.random((batch, queries, 2))
    rows = (*anchors.shape[:2], HEADS, len(levels) * POINTS)
    sizes = shapes[:, ::-1].repeat(POINTS, 0)
    locations = anchors[:, :, None, None] + _normal(rng, (*rows, 2), OFFSET_DEVIATION) / sizes
    weights = np.exp(_normal(rng, rows))
    inputs = [
        _normal(rng, (batch, shapes.prod(1).sum(), HEADS, size)).astype(dtype),
        shapes,
        locations.astype(np.float32),
        (weights / weights.sum(-1, keepdims=True)).astype(dtype),
    ]
    return Workload(nodes.ATTN, inputs, {"points": (POINTS,) * len(levels)})


def aggregate(batch: int, side: int, groups: int, group_size: int, dtype: DTypeLike) -> Workload:
    rng = np.random.default_rng(0)
    rows = (batch, side, side, groups)
    blocks = [_normal(rng, (*rows, 18), OFFSET_DEVIATION), rng.random((*rows, 9), np.float32)]
    offset = np.concatenate(blocks, -1).reshape(batch, side, side, -1)
    offset = np.pad(offset, [(0, 0)] * 3 + [(0, -offset.shape[-1] % 8)])
    inputs = [_normal(rng, (batch, side, side, groups * group_size)), offset]
    attributes = {"padding": (1, 1), "groups": groups, "packed": 1}
    return Workload(nodes.AGGREGATE, [x.astype(dtype) for x in inputs], attributes)


def multiview(batch: int, cameras: int, anchors: int, dtype: DTypeLike) -> Workload:
    """Boxes of 13 points, within 50 m of a ring of cameras that each see 70 degrees."""
    rng = np.random.default_rng(0)
    shapes = np.array([SPARSE4D_R50] * cameras, np.int32)
    areas = shapes.prod(2)
    starts = (areas.cumsum().reshape(areas.shape) - areas).astype(np.int32)
    centres = rng.uniform((-50, -50, -1.5), (50, 50, 0), (batch, anchors, 1, 3))
    points = centres + _normal(rng, (batch, anchors, 13, 3)) * (1, 1, 0.4)
    turns = np.exp(-2j * np.pi * np.arange(cameras) / cameras)
    ground = (points[..., :1] + 1j * points[..., 1:2]) * turns  # ahead of each camera, and left
    focal = 0.5 / np.tan(np.radians(35)) / np.maximum(ground.real, 1e-5)  # in the image's widths
    aspect = SPARSE4D_R50[0][1] / SPARSE4D_R50[0][0]
    locations = 0.5 - np.stack([focal * ground.imag, focal * aspect * points[..., 2:]], -1)
    weights = np.exp(_normal(rng, (*locations.shape[:4], len(SPARSE4D_R50), HEADS)))
    inputs = [
        _normal(rng, (batch, areas.sum(), HEADS * HEAD_SIZE)).astype(dtype),
        shapes,
        starts,
        locations.astype(np.float32),
        (weights / weights.sum((2, 3, 4), keepdims=True)).astype(dtype),
    ]
    return Workload(nodes.MULTIVIEW, inputs, {})


#: Each takes the data type.
WORKLOADS: dict[str, Callable[[DTypeLike], Workload]] = {
    "conv-centernet-1": partial(conv, 1, 64, 128, 128),
    "conv-centernet-8": partial(conv, 8, 64, 128, 128),
    "conv-resnet-1": partial(conv, 1, 256, 50, 84),
    "conv-resnet-8": partial(conv, 8, 256, 50, 84),
    "conv-tx2-16": partial(conv, 16, 256, 26, 20),
    "attn-encoder-1": partial(attention, 1, ENCODER, None),
    "attn-decoder-1": partial(attention, 1, DECODER, 300),
    "attn-decoder-8": partial(attention, 8, DECODER, 300),
    "aggregate-yolo-1": partial(aggregate, 1, 160, 4, 16),
    "aggregate-stage1-64": partial(aggregate, 64, 56, 4, 16),
    "aggregate-stage3-64": partial(aggregate, 64, 14, 16, 16),
    "aggregate-large-8": partial(aggregate, 8, 200, 4, 32),
    "conv-basicvsr-1": partial(conv, 1, 128, 180, 320, outputs=64, offset_groups=16, deviation=5),
    "conv-edvr-5": partial(conv, 5, 64, 180, 320, offset_groups=8),
    "conv-narrow-1": partial(conv, 1, 64, 180, 320, offset_groups=16),
    "conv-hrnet-4": partial(conv, 4, 36, 76, 136),
    "conv-stem-1": partial(conv, 1, 3, 512, 512, outputs=32),
    "conv-depthwise-1": partial(conv, 1, 96, 56, 56, kernel=5, groups=96),
    "conv-resnext-1": partial(conv, 1, 256, 100, 168, groups=32),
    "conv-birefnet-1": partial(conv, 1, 64, 128, 128, outputs=256, kernel=7),
    "attn-head12-1": partial(attention, 1, DECODER, None, size=12),
    "attn-head16-1": partial(attention, 1, DECODER, None, size=16),
    "aggregate-stage2-1": partial(aggregate, 1, 28, 8, 16),
    "aggregate-stage3-1": partial(aggregate, 1, 14, 16, 16),
    "aggregate-width12-1": partial(aggregate, 1, 160, 4, 12),
    "multiview-sparse4d-1": partial(multiview, 1, 6, 900),
}
