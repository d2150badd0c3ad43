"""Seeded nodes for the frame and decoding plugins, with the inputs that break simpler designs."""

from dataclasses import replace

import numpy as np

from benchmarks.detector_workloads import frames, layout, yolo
from benchmarks.workloads import Workload
from trt_deform.operators import nodes
from trt_deform.operators.decode import HEADS
from trt_deform.operators.frame import OUTPUT_TYPES, PIXEL_FORMATS, Layout, Placement


def random_frames(seed):
    """A batch of mixed sizes, formats and pitches; for every fifth seed, of floats."""
    rng = np.random.default_rng(seed)
    size = rng.integers(1, [30, 150])
    attributes = {
        "size": size,
        "fit": rng.integers(0, size + 1) * (seed % 3 == 0),
        "resize": rng.integers(3),
        "round_down": rng.integers(2, size=2),
        "antialias": rng.integers(2),
        "bgr": rng.integers(2),
        "fill": rng.normal(size=3),
    }
    layouts = [
        layout(*rng.integers(1, [90, 400]), rng.choice(PIXEL_FORMATS), *rng.integers(9, size=2))
        for _ in range(3)
    ]
    case = frames(layouts, seed, **attributes)
    if seed % 5:
        return case
    pixels = rng.uniform(-5, 260, (2, *layouts[0][:2], 3)).astype(np.float32)
    return Workload(nodes.FRAME, [pixels], {**case.attributes, "floats": 1 + seed % 2})


def refused_layouts():
    """A right layout that fills its words, an empty slot, and each way to be wrong."""
    right = layout(6, 8, "nv12-bt601")
    wrong = [{"height": n} for n in (-1, 7, 2**31 - 1)] + [{"width": n} for n in (0, 9, -(2**31))]
    wrong += [{"pitch": n} for n in (7, 9, -8, 2**31 - 1)] + [{"format": n} for n in (-1, 0, 9)]
    wrong += [{"chroma": n} for n in (-1, 49, 2**31 - 1)]
    layouts = [right, Layout(0, 0, 0, 0), *(right._replace(**change) for change in wrong)]
    case = frames([right] * len(layouts), size=(5, 7), fill=(1.0, 2.0, 3.0))
    return Workload(case.op, [case.inputs[0], np.int32(layouts)], case.attributes)


def _each_format(height, width, **options):
    return [layout(height, width, format, **options) for format in PIXEL_FORMATS]


FRAMES = {
    "aligned rows": lambda: frames(_each_format(40, 96), size=(18, 70), resize=1),
    "odd rows": lambda: frames(_each_format(41, 97, padding=1, gap=1), size=(17, 70), resize=2),
    "enlarged": lambda: frames(_each_format(3, 5), size=(19, 66)),
    "one pixel": lambda: frames(_each_format(1, 1), size=(3, 3), resize=1),
    "the most taps in the table": lambda: frames(_each_format(32, 9), size=(2, 4)),
    "one tap more": lambda: frames(_each_format(33, 9), size=(2, 4)),
    "a window of several pieces": lambda: frames(_each_format(2, 16384), size=(1, 1)),
    "the tallest": lambda: frames(_each_format(16384, 1), size=(3, 2)),
    "skipped pixels": lambda: frames(_each_format(90, 3001), size=(3, 70), antialias=0),
    "a letterbox of halves": lambda: frames(
        [layout(height, 16) for height in range(1, 12)], size=(8, 8), resize=1
    ),
    "refused layouts": refused_layouts,
    **{
        f"{format} up to the last word": lambda format=format: frames(
            [layout(5, 9, format)], size=(4, 4)
        )
        for format in PIXEL_FORMATS[1:6]
    },
}


def head(
    kind, dtype="float32", batch=2, cells=(5, 7), classes=3, seed=0, placed=True, **attributes
):
    """Any head. Its scores are whole 128ths, so many tie, but none does only by rounding."""
    rng = np.random.default_rng(seed)
    parts = attributes.get("parts", 2 if kind in ("detr-softmax", "centernet") else 1)
    rows, size = cells[0] * cells[1], (40, 56)
    columns = classes + (kind in ("detr-softmax", "yolov5"))
    scores = rng.integers(129, size=(batch, rows, columns)) / 128
    scores = 8 * scores - 5 if attributes.get("logits") else scores
    if kind == "detr-softmax":  # whose rows could tie with their columns in another order
        scores += rng.normal(0, 0.1, scores.shape)
    boxes = rng.uniform([0, 0, 0.1, 0.1], [1, 1, 0.6, 0.6], (batch, rows, 4))
    if kind == "yolo-end2end":
        boxes[..., 2:] += boxes[..., :2]
    boxes *= size[::-1] * 2 if kind.startswith("yolo") else 1
    if kind.endswith("end2end"):
        scores = np.dstack([scores[..., 0], rng.integers(classes, size=(batch, rows))])
    if kind == "centernet":
        maps = scores, 8 * boxes[..., 2:], boxes[..., :2]
        inputs = [x.transpose(0, 2, 1).reshape(batch, -1, *cells).astype(dtype) for x in maps]
    elif parts == 2:
        inputs = [scores.astype(dtype), np.float32(boxes)]
    else:
        table = np.float32(np.dstack([boxes, scores]))
        inputs = [table.transpose(0, 2, 1).copy() if attributes.get("transposed") else table]
    placements = [Placement(4, 2 * n, 31, 50, 310 + n, 500) for n in range(batch)]
    inputs = inputs[:parts] + [np.float32(placements)] * placed
    usual = {"head": HEADS.index(kind), "parts": parts, "size": size, "max_detections": 20}
    return Workload(nodes.DECODE, inputs, {**usual, **attributes})


def random_head(seed, dtype=None):
    rng, kind = np.random.default_rng(seed), HEADS[seed % len(HEADS)]
    parts = int(
        rng.choice({"detr": (1, 2), "detr-softmax": (2,), "centernet": (2, 3)}.get(kind, (1,)))
    )
    return head(
        kind,
        dtype or rng.choice(["float32", "float16"]),
        cells=rng.integers(1, 24, 2),
        classes=rng.choice([1, 2, 7, 8, 21]),
        seed=seed,
        placed=seed % 4 > 0,
        parts=parts,
        transposed=rng.integers(2) * (parts == 1),
        logits=rng.integers(2) * (kind in ("detr", "detr-softmax", "centernet", "yolo")),
        masked=rng.integers(2),
        clip=rng.integers(2),
        threshold=rng.choice([0, 0.25, 0.8]),
        iou=rng.choice([1, 1, 0, 0.3, 0.7]),
        max_detections=rng.choice([1, 30, 100, 600]),
    )


def _in_type(dtype, seed):
    case = random_frames(seed)
    return replace(case, attributes={**case.attributes, "output_type": OUTPUT_TYPES.index(dtype)})


#: As cases.RANDOM, for the operators with several outputs.
RANDOM = {"frame": _in_type, "decode": lambda dtype, seed: random_head(seed, dtype)}


def chain(length):
    """Each box suppresses the next, and not the one after it."""
    table = np.tile([0.0, 30, 8, 8, 0], (1, length, 1))
    table[..., 0], table[..., 4] = np.arange(length), np.linspace(0.9, 0.5, length)
    attributes = {"head": HEADS.index("yolo"), "iou": 0.7, "max_detections": length}
    return Workload(nodes.DECODE, [np.float32(table)], attributes)


def not_finite(kind, **attributes):
    case, rng = head(kind, classes=9, iou=0.5, **attributes), np.random.default_rng(1)
    for array in case.inputs[:-1]:
        array.flat[rng.integers(array.size, size=18)] = [np.nan, np.inf, -np.inf] * 6
    return case


def with_scores(scores, **attributes):
    case = head("detr", batch=1, cells=(len(scores), 1), classes=1, parts=2, **attributes)
    case.inputs[0][0, :, 0] = scores
    return case


def of_heat(heat):
    """Every peak of these maps [C, H, W] is a detection."""
    inputs = [np.float16([heat]), np.ones((1, 2, *np.shape(heat)[1:]), np.float16)]
    attributes = {"head": HEADS.index("centernet"), "parts": 2, "max_detections": np.size(heat)}
    return Workload(nodes.DECODE, inputs, attributes)


def few_levels(*shape):
    return of_heat(np.random.default_rng(0).integers(1, 7, shape) / 8)


def empty_slots():
    case = head("yolo", batch=3, iou=0.5)
    case.inputs[1][:2] = Placement(height=0), Placement(height=-1)
    return case


DECODINGS = {
    "a crowd": lambda: yolo(1, 150, 2100, 1, anchors=14, threshold=0.25),
    "a chain through three chunks": lambda: chain(2500),
    "a chain in shared memory": lambda: chain(768),
    "all tied": lambda: with_scores(np.full(5000, 0.5), max_detections=1500),
    "tied after a few": lambda: with_scores([0.1] * 3000 + [0.9] * 7, max_detections=30),
    "one bit apart": lambda: with_scores(0.5 + np.arange(3000) % 97 * 2**-24, iou=0.9),
    "scores of any size": lambda: with_scores(np.geomspace(1e-44, 3e38, 2000), max_detections=2000),
    "at the threshold": lambda: with_scores([0.25, 0.2500001, 0, -1], threshold=0.25),
    "nothing": lambda: with_scores([0, -0.0, -1], iou=0.5),
    "a plateau": lambda: Workload(
        nodes.DECODE,
        [np.full((1, 2, 30, 30), value, np.float16) for value in (0.5, 2)],
        {"head": HEADS.index("centernet"), "parts": 2},
    ),
    "level neighbours": lambda: few_levels(9, 7, 11),
    "level neighbours in a row": lambda: few_levels(3, 1, 40),
    "level neighbours in a column": lambda: few_levels(3, 40, 1),
    "empty slots": empty_slots,
    **{f"{kind} not finite": lambda kind=kind: not_finite(kind) for kind in HEADS},
    **{
        f"{kind} logits not finite": lambda kind=kind: not_finite(kind, logits=1)
        for kind in ("detr", "detr-softmax", "centernet")
    },
}
