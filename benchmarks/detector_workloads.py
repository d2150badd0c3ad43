"""Seeded nodes for a whole detector's two plugins: frames, and a YOLO's table of anchors."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import numpy as np

from trt_deform.formats.images import IMAGENET
from trt_deform.operators import nodes
from trt_deform.operators.decode import HEADS
from trt_deform.operators.frame import FIRST_NV12, OUTPUT_TYPES, PIXEL_FORMATS, Layout, Placement

from .workloads import Workload

#: In a trained YOLO, about this many anchors see each object.
ANCHORS_PER_OBJECT = 10
CAMERAS = {"1080p": (1080, 1920), "4k": (2160, 3840)}
#: One scale and bias for all colours, which CV-CUDA can fuse with its change of layout.
_CENTRED = {
    "scale": (1 / 127.5,) * 3,
    "bias": (-1.0,) * 3,
    "output_type": OUTPUT_TYPES.index("float16"),
}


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


def pictures(batch: int, each: Layout) -> Workload:
    """Frames of noisy tiles, whose contrast outlasts shrinking, to an FP16 image.

    NV12's colours stay within RGB's range, so that a peer may convert them before it resizes.
    """
    case, rng = frames([each] * batch, 0, **_CENTRED), np.random.default_rng(0)
    low, span = (96, 64) if each.format >= FIRST_NV12 else (0, 256)
    for data in case.inputs[0].view(np.uint8):
        tiles = rng.integers(
            low, low + span - 16, (len(data) // each.pitch // 16 + 1, 16, 6), np.uint8
        )
        columns = np.arange(each.pitch)
        lines = tiles[:, columns * 16 // each.pitch, columns % 6].repeat(16, 0)
        data[:] = lines.ravel()[: len(data)] + data % 16
    return case


def float_pictures(height: int, width: int) -> Workload:
    """As DeepStream gives them."""
    case = pictures(1, layout(height, width))
    pixels = case.inputs[0].view(np.uint8).reshape(1, height, width, 3).astype(np.float32)
    return Workload(case.op, [pixels], {**case.attributes, "floats": 1})


def yolo(
    batch: int = 1,
    objects: int = 100,
    rows: int = 8400,
    classes: int = 80,
    anchors: int = ANCHORS_PER_OBJECT,
    seed: int = 0,
    labels: int | None = None,
    **attributes: object,
) -> Workload:
    """Objects that several anchors each see, among anchors of which a tenth pass the threshold.

    The objects are of the first `labels` classes, or of all.
    """
    rng = np.random.default_rng(seed)
    table = np.empty((batch, rows, 4 + classes), np.float32)
    table[..., :2] = rng.uniform(0, 640, (batch, rows, 2))
    table[..., 2:4] = rng.uniform(16, 128, (batch, rows, 2))
    background = np.exp(rng.normal(np.log(0.001) - 1.92, 1.5, (batch, rows, 1))).clip(0, 0.2)
    table[..., 4:] = background * rng.random((batch, rows, classes)) ** 2
    for image in table:
        for seen in rng.permutation(rows)[: objects * anchors].reshape(objects, anchors):
            image[seen, :4] = image[seen[0], :4] + rng.normal(0, 0.5, (anchors, 4))
            image[seen, 4 + rng.integers(labels or classes)] = rng.uniform(0.3, 0.95, anchors)
    placements = np.array([Placement(140, 0, 360, 640, 1080, 1920)] * batch, np.float32)
    usual = {"head": HEADS.index("yolo"), "transposed": 1, "size": (640, 640), "clip": 1}
    limits = {"threshold": 0.001, "iou": 0.7, "max_detections": 300}
    inputs = [np.ascontiguousarray(table.transpose(0, 2, 1)), placements]
    return Workload(nodes.DECODE, inputs, {**usual, **limits, **attributes})


def peaks() -> Workload:
    """CenterNet's maps for 80 classes at 512×512, in which every peak passes the threshold."""
    rng = np.random.default_rng(0)
    maps = [rng.normal(mean, 0.5, (1, n, 128, 128)) for mean, n in ((-3, 80), (8, 2), (0.5, 2))]
    attributes = {"head": HEADS.index("centernet"), "parts": 3, "logits": 1, "size": (512, 512)}
    inputs = [each.astype(np.float16) for each in maps]
    return Workload(nodes.DECODE, inputs, {**attributes, "threshold": 0.001})


def _camera(size: str, format: str, batch: int) -> Callable[[], Workload]:
    each = layout(*CAMERAS[size], {"nv12": "nv12-bt601"}.get(format, format))
    return partial(pictures, batch, each)


#: Each has the types of an FP16 engine: an FP16 image, or an FP32 table.
DETECTOR_WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{
        f"frame-{format}-{size}-{batch}": _camera(size, format, batch)
        for batch in (1, 16)
        for size in CAMERAS
        for format in ("rgb", "nv12")
    },
    "frame-bgra-1080p-1": _camera("1080p", "bgra", 1),
    "frame-rgb-720p-1": partial(pictures, 1, layout(720, 1280)),
    "frame-rgb-odd-1": partial(pictures, 1, layout(1079, 1917)),
    "frame-nv12-odd-1": partial(pictures, 1, layout(1079, 1917, "nv12-bt709", 1)),
    "frame-nv12-pitched-1": partial(pictures, 1, layout(1080, 1920, "nv12-bt709", 128, 8 * 2048)),
    "frame-floats-1080p-1": partial(float_pictures, 1080, 1920),
    "decode-yolo-1": yolo,
    # Only the objects pass, each in one class. EfficientNMS then gives the same boxes.
    **{f"decode-shown-{batch}": partial(yolo, batch, threshold=0.25) for batch in (1, 16)},
    # The worst for NMS: every anchor is held against nearly as many kept boxes as there can be.
    "decode-crowd-1": partial(yolo, objects=280, anchors=30, labels=1),
    # The worst for top-k: every pair of a row and a class is a candidate.
    "decode-pairs-1": partial(yolo, head=HEADS.index("detr"), threshold=0.0, iou=1.0, clip=0),
    "decode-peaks-1": peaks,
}
