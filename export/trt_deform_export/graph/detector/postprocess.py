"""The decoding nodes: from a network's outputs to boxes in the frame's pixels, in static shapes."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.detector import Description
from trt_deform.formats.float_types import names
from trt_deform_export.graph.analysis.traversal import upstream
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.precision.fp32_pins import set_pins

from .heads import Head
from .preprocess import Axis, clamped, positive
from .reference import CANDIDATES

#: NMS is exact unless this many boxes form a chain in which each suppresses the next.
ROUNDS = 16
_DECODING = op_families.LAYOUT | op_families.ELEMENTWISE | op_families.PICKERS | names("Cast")


class _Rows(NamedTuple):
    #: [rows, 4], by their corners in the network's pixels.
    boxes: gs.Tensor
    #: [1, rows], best first.
    scores: gs.Tensor
    #: [rows], in FP32.
    labels: gs.Tensor


def add(
    e: Editor, parts: Sequence[gs.Tensor], head: Head, axes: Sequence[Axis], config: Description
) -> list[gs.Tensor]:
    """Add the nodes that decode the head's outputs, `parts`: boxes, scores, labels and count."""
    parts, most = [e.cast(part, np.float32) for part in parts], config.max_detections
    count = most if config.iou is None else min(max(most, CANDIDATES), head.choices)
    rows = (_peaks if head.kind == "centernet" else _table)(e, parts, head, count, config)
    if config.iou is not None:
        kept = e.op("Mul", rows.scores, _nms(e, rows, count, config.iou))
        scores, best = _top_k(e, kept, most)
        rows = _Rows(e.op("Gather", rows.boxes, best), scores, e.op("Gather", rows.labels, best))
    extent, start, ratio = (e.op("Concat", x, y, x, y, axis=0) for y, x in zip(*axes))
    boxes: gs.Tensor = e.op("Mul", e.op("Sub", rows.boxes, start), ratio)
    boxes = clamped(e, boxes, 0.0, extent) if config.clip else boxes
    found = positive(e, e.op("Sub", rows.scores, float(config.threshold)))
    return [
        e.op("Mul", e.reshape(boxes, 1, most, 4), e.reshape(found, 1, most, 1)),
        e.op("Mul", rows.scores, found),
        e.cast(e.op("Mul", e.reshape(rows.labels, 1, most), found), np.int32),
        e.cast(e.along("ReduceSum", found, [1], keepdims=0), np.int32),
    ]


def pin_decoding(e: Editor, table: gs.Tensor) -> None:
    """Pin a head's own arithmetic in pixels: from 512 on, FP16 resolves only half a pixel."""
    set_pins(e, upstream(e, [table], lambda node: node.op in _DECODING and not node.domain))


def _top_k(e: Editor, scores: gs.Tensor, count: int) -> tuple[gs.Tensor, gs.Tensor]:
    """TopK along axis 1 of a matrix: the values, and their indices as a vector."""
    values, places = e.op("TopK", scores, [count], axis=1), Variable(e.name("detector/places"))
    values.inputs[0].outputs.append(places)
    return values, e.reshape(e.cast(places, np.int32), -1)


def _divmod(e: Editor, numbers: gs.Tensor, by: int) -> tuple[gs.Tensor, gs.Tensor]:
    quotient = e.op("Div", numbers, np.array([by], np.int32))
    return quotient, e.op("Sub", numbers, e.op("Mul", quotient, np.array([by], np.int32)))


def _corners(e: Editor, centres: gs.Tensor, sides: gs.Tensor, unit: Sequence[float]) -> gs.Tensor:
    """`unit` is the height and the width, in the network's pixels, that 1 stands for."""
    half = e.op("Mul", sides, 0.5)
    corners = e.op("Concat", e.op("Sub", centres, half), e.op("Add", centres, half), axis=1)
    return e.op("Mul", corners, np.array([[unit[1], unit[0]] * 2], np.float32))


def _peaks(
    e: Editor, parts: Sequence[gs.Tensor], head: Head, count: int, config: Description
) -> _Rows:
    _, _, height, width = head.shapes[0]
    heat = e.op("Sigmoid", parts[0]) if head.logits else parts[0]
    around = e.op("MaxPool", heat, kernel_shape=[3, 3], pads=[1] * 4, strides=[1, 1])
    peaks = e.op("Mul", heat, e.op("Sub", 1.0, positive(e, e.op("Sub", around, heat))))
    scores, best = _top_k(e, e.reshape(peaks, 1, head.choices), count)
    labels, cells = _divmod(e, best, head.places)
    y, x = (e.reshape(e.cast(n, np.float32), count, 1) for n in _divmod(e, cells, width))
    sides, *shifts = (
        e.transpose(e.op("Gather", e.reshape(part, 2, head.places), cells, axis=1), 1, 0)
        for part in parts[1:]
    )
    centres = e.op("Add", e.op("Concat", x, y, axis=1), shifts[0] if shifts else 0.5)
    boxes = _corners(e, centres, sides, (config.size[0] / height, config.size[1] / width))
    return _Rows(boxes, scores, e.cast(labels, np.float32))


def _table(
    e: Editor, parts: Sequence[gs.Tensor], head: Head, count: int, config: Description
) -> _Rows:
    table = e.reshape(parts[0], *head.shapes[0][1:])
    table = e.transpose(table, 1, 0) if head.transposed else table
    columns = head.shapes[0][2 - head.transposed]
    if len(parts) == 2:
        boxes, scores = e.reshape(parts[1], head.places, 4), table
    else:
        boxes, scores = e.slice(table, 1, 0, 4), e.slice(table, 1, 4, columns)
    if head.kind == "detr-softmax":
        scores = e.slice(
            e.op("Softmax", scores, axis=1) if head.logits else scores, 1, 0, head.classes
        )
    elif head.logits:
        scores = e.op("Sigmoid", scores)
    elif head.kind == "yolov5":
        scores = e.op("Mul", e.slice(table, 1, 4, 5), e.slice(table, 1, 5, columns))

    if head.kind == "detr":  # a query may give a box for each class
        scores, best = _top_k(e, e.reshape(scores, 1, head.choices), count)
        best, labels = _divmod(e, best, head.classes)
    elif head.classes:
        highest = e.along("ReduceMax", scores, [1], keepdims=0)
        every, (scores, best) = scores, _top_k(e, e.reshape(highest, 1, head.places), count)
        _, labels = _top_k(e, e.op("Gather", every, best), 1)
    else:
        scores, best = _top_k(e, e.reshape(e.slice(table, 1, 4, 5), 1, head.places), count)
        labels = e.op("Gather", e.reshape(e.slice(table, 1, 5, 6), head.places), best)
    boxes = e.op("Gather", boxes, best)
    if head.kind != "yolo-end2end":
        unit = config.size if head.kind.startswith("detr") else (1, 1)
        boxes = _corners(e, e.slice(boxes, 1, 0, 2), e.slice(boxes, 1, 2, 4), unit)
    return _Rows(boxes, scores, e.cast(labels, np.float32))


def _nms(e: Editor, rows: _Rows, count: int, iou: float) -> gs.Tensor:
    """[1, rows]: 1 for each box that greedy NMS keeps within its class.

    A box is kept if no better one that is kept overlaps it. Applying that to all boxes at once
    settles one more link of every chain in each round. TensorRT's own NMS has a result whose size
    depends on the values, which stalls the stream and cannot be in a CUDA graph.
    """

    def pairs(op: str, column: gs.Tensor) -> gs.Tensor:
        return e.op(op, e.reshape(column, 1, count), e.reshape(column, count, 1))

    x1, y1, x2, y2 = (e.slice(rows.boxes, 1, at, at + 1) for at in range(4))
    width, height = (
        e.op("Relu", e.op("Sub", pairs("Min", high), pairs("Max", low)))
        for low, high in ((x1, x2), (y1, y2))
    )
    # shared / (areas − shared) > iou, without the division.
    areas = e.op("Relu", e.op("Mul", e.op("Sub", x2, x1), e.op("Sub", y2, y1)))
    shares = e.op("Mul", areas, iou / (1 + iou))
    excess = e.op("Sub", e.op("Mul", width, height), pairs("Add", shares))
    # Two keys are less than `count` apart only within a class, and there they follow the ranks.
    keys = e.op("Add", e.op("Mul", rows.labels, 2.0 * count), np.arange(count, dtype=np.float32))
    later = pairs("Sub", keys)
    rivals = e.op("Min", later, e.op("Sub", float(count), later))
    beats = positive(e, e.op("Min", excess, rivals))
    kept = e.op("Relu", e.op("Sub", 1.0, e.along("ReduceSum", beats, [0], keepdims=1)))
    for _ in range(ROUNDS - 1):
        kept = e.op("Relu", e.op("Sub", 1.0, e.op("MatMul", kept, beats)))
    return kept
