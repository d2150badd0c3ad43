"""Seeded nodes for a whole detector's two plugins: frames, and a YOLO's table of anchors."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from trt_deform.formats.images import IMAGENET
from trt_deform.operators import nodes
from trt_deform.operators.decode import HEADS
from trt_deform.operators.frame import PIXEL_FORMATS, Layout, Placement

from .workloads import Workload

#: In a trained YOLO, about this many anchors see each object.
ANCHORS_PER_OBJECT = 10


def layout(height: int, width: int, format: str = "rgb", padding: int = 0, gap: int = 0) -> Layout:
    """With `padding` bytes after each row, and `gap` between NV12's planes."""
    tight = Layout(height, width, PIXEL_FORMATS.index(format), 0)
    pitch = tight.row_bytes + padding
    return tight._replace(pitch=pitch, chroma=(height * pitch + gap) * format.startswith("nv12"))


def frames(layouts: Sequence[Layout], seed: int = 0, **attributes: object) -> Workload:
    """Noise, in as few words as hold the largest frame; by default antialiased to 640×640."""
    words = max(-(-each.end // 4) for each in layouts)
    data = np.random.default_rng(seed).integers(-(2**31), 2**31, (len(layouts), words), np.int32)
    mean, std = np.array(IMAGENET)
    usual = {"size": (640, 640), "antialias": 1, "scale": 1 / (255 * std), "bias": -mean / std}
    return Workload(nodes.FRAME, [data, np.array(layouts, np.int32)], {**usual, **attributes})


def yolo(
    batch: int = 1,
    objects: int = 100,
    rows: int = 8400,
    classes: int = 80,
    anchors: int = ANCHORS_PER_OBJECT,
    seed: int = 0,
    **attributes: object,
) -> Workload:
    """Objects that several anchors each see, among anchors of which a tenth pass the threshold."""
    rng = np.random.default_rng(seed)
    table = np.empty((batch, rows, 4 + classes), np.float32)
    table[..., :2] = rng.uniform(0, 640, (batch, rows, 2))
    table[..., 2:4] = rng.uniform(16, 128, (batch, rows, 2))
    background = np.exp(rng.normal(np.log(0.001) - 1.92, 1.5, (batch, rows, 1))).clip(0, 0.2)
    table[..., 4:] = background * rng.random((batch, rows, classes)) ** 2
    for image in table:
        for seen in rng.permutation(rows)[: objects * anchors].reshape(objects, anchors):
            image[seen, :4] = image[seen[0], :4] + rng.normal(0, 0.5, (anchors, 4))
            image[seen, 4 + rng.integers(classes)] = rng.uniform(0.3, 0.95, anchors)
    placements = np.array([Placement(140, 0, 360, 640, 1080, 1920)] * batch, np.float32)
    usual = {"head": HEADS.index("yolo"), "transposed": 1, "size": (640, 640), "clip": 1}
    limits = {"threshold": 0.001, "iou": 0.7, "max_detections": 300}
    inputs = [np.ascontiguousarray(table.transpose(0, 2, 1)), placements]
    return Workload(nodes.DECODE, inputs, {**usual, **limits, **attributes})
