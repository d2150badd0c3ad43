"""The decoding node as standard ONNX: a threshold, NonMaxSuppression and TopK."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators.decode import MAX_LABEL, NEIGHBOURS, Decode
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin
from trt_deform_export.graph.ir.wiring import Variable

_F32 = np.float32


def lower_decode(e: Editor, plugin: Plugin, a: Decode) -> list[gs.Tensor]:
    parts = [e.cast(part, _F32) for part in list(plugin.inputs.values())[: a.parts]]
    boxes, scores = (_of_maps if a.kind == "centernet" else _of_table)(e, a, parts)
    labels: gs.Tensor | None = None
    if a.has_labels:
        scores, labels = (e.slice(scores, 2, at, at + 1) for at in (0, 1))
        labels = e.cast(e.op("Min", _above(e, labels, 0), float(MAX_LABEL)), np.int64)
    scores = _above(e, scores, a.threshold)
    if a.kind not in ("detr", "centernet") and not a.has_labels:
        labels, scores = e.op("ArgMax", scores, axis=2), e.along("ReduceMax", scores, [2])
    if a.iou < 1:
        scores = _suppressed(e, a, boxes, scores, labels)

    # Zeros make up for a network with fewer candidates than the result has rows.
    flat = e.op("Pad", e.reshape(scores, 0, -1), [0, 0, 0, a.max_detections])
    best, places = e.op("TopK", flat, [a.max_detections], axis=1), Variable(e.name("places"))
    best.inputs[0].outputs.append(places)
    found = e.op("Greater", best, 0.0)
    placement = plugin.inputs.get("placement")
    if placement is not None:
        height = e.slice(placement, 1, 4, 5)
        found = e.op("And", found, e.op("Greater", height, 0.0))
    index, columns = e.op("Where", found, places, 0), e.size(scores, 2)
    rows = e.op("Div", index, columns)
    if labels is None:
        labels = e.op("Sub", index, e.op("Mul", rows, columns))
    else:
        labels = e.op(
            "Where", found, e.op("GatherElements", e.reshape(labels, 0, -1), rows, axis=1), 0
        )
    corners = e.op("Tile", e.reshape(rows, 0, 0, 1), [1, 1, 4])
    boxes = e.op("GatherElements", boxes, corners, axis=1)
    count = e.along("ReduceSum", e.cast(found, _F32), [1])
    if placement is not None:
        boxes = _in_frame(e, a, boxes, placement)
        count = e.op("Where", e.op("Less", height, 0.0), -1.0, count)
    return [
        e.op("Where", e.reshape(found, 0, 0, 1), boxes, 0.0),
        e.op("Where", found, best, 0.0),
        *(e.cast(whole, np.int32) for whole in (labels, count, rows)),
    ]


def _above(e: Editor, values: gs.Tensor, least: float, other: float = 0.0) -> gs.Tensor:
    """With `other` in place of the rest, and so of NaN."""
    return e.op("Where", e.op("Greater", values, float(least)), values, other)


def _of_table(e: Editor, a: Decode, parts: list[gs.Tensor]) -> tuple[gs.Tensor, gs.Tensor]:
    """Corners [N, rows, 4] in the network's pixels, and scores [N, rows, classes]."""
    table = e.transpose(parts[0], 0, 2, 1) if a.transposed else parts[0]
    boxes = parts[1] if a.parts > 1 else e.slice(table, 2, 0, 4)
    scores = e.slice(table, 2, a.first_score, e.size(table, 2))
    if a.kind == "detr-softmax":
        scores = e.slice(e.op("Softmax", scores, axis=2) if a.logits else scores, 2, 0, -1)
    elif a.logits:
        scores = e.op("Sigmoid", scores)
    elif a.kind == "yolov5":
        scores = e.op("Mul", scores, e.slice(table, 2, 4, 5))
    if a.kind != "yolo-end2end":
        boxes = _corners(e, e.slice(boxes, 2, 0, 2), e.slice(boxes, 2, 2, 4))
    if a.kind.startswith("detr"):
        boxes = e.op("Mul", boxes, np.array(a.size[::-1] * 2, _F32))
    return boxes, scores


def _of_maps(e: Editor, a: Decode, parts: list[gs.Tensor]) -> tuple[gs.Tensor, gs.Tensor]:
    """As `_of_table`, with a row for each cell, and a score of 0 where it is no peak."""
    lowest = float(np.finfo(_F32).min)
    heat = _above(e, parts[0], lowest, lowest)
    scores = e.op("Sigmoid", heat) if a.logits else heat
    around = e.op("MaxPool", heat, kernel_shape=[3, 3], pads=[1] * 4, strides=[1, 1])
    for beaten in (e.op("Less", heat, around), _is_second_of_pair(e, heat, lowest)):
        scores = e.op("Where", beaten, 0.0, scores)
    scores, sides, *shifts = (
        e.transpose(e.reshape(maps, 0, 0, -1), 0, 2, 1) for maps in (scores, *parts[1:])
    )
    height, width = (e.size(heat, axis) for axis in (2, 3))
    cells = e.reshape(e.op("Range", 0, e.along("Squeeze", e.size(scores, 1), [0]), 1), -1, 1)
    y = e.op("Div", cells, width)
    centres = e.cast(e.op("Concat", e.op("Sub", cells, e.op("Mul", y, width)), y, axis=1), _F32)
    centres = e.op("Add", centres, shifts[0] if shifts else 0.5)
    unit = e.op("Div", np.array(a.size[::-1] * 2, _F32), e.cast(e.join(*[width, height] * 2), _F32))
    return e.op("Mul", _corners(e, centres, sides), unit), scores


def _is_second_of_pair(e: Editor, heat: gs.Tensor, lowest: float) -> gs.Tensor:
    """Whether just one neighbour is level with a cell, and comes before it."""
    # A spare row and column let each slice count its end from the back, whatever the map's size.
    padded, levels = e.op("Pad", heat, [0, 0, 1, 1, 0, 0, 2, 2], lowest), []
    for place in NEIGHBOURS:
        ends = [start - 3 for start in place]
        is_level = e.op("Equal", e.op("Slice", padded, list(place), ends, [2, 3]), heat)
        levels.append(e.cast(is_level, _F32))
    later = levels[len(levels) // 2 :]  # counted twice, so that none of them gives a sum of 1
    return e.op("Equal", e.op("Sum", *levels, *later), 1.0)


def _corners(e: Editor, centres: gs.Tensor, sides: gs.Tensor) -> gs.Tensor:
    half = e.op("Mul", sides, 0.5)
    return e.op("Concat", e.op("Sub", centres, half), e.op("Add", centres, half), axis=2)


def _suppressed(
    e: Editor, a: Decode, boxes: gs.Tensor, scores: gs.Tensor, labels: gs.Tensor | None
) -> gs.Tensor:
    """`scores`, with 0 for each box that NMS drops. With `labels`, a row has one score."""
    if labels is not None:
        classes = e.op("Range", 0, e.op("Add", e.op("ReduceMax", labels, keepdims=0), 1), 1)
        scores = e.op("Where", e.op("Equal", labels, classes), scores, 0.0)
    by_class = e.transpose(scores, 0, 2, 1)
    # A box with swapped corners overlaps no other, where ONNX would swap them back.
    low = e.slice(boxes, 2, 0, 2)
    upright = e.op("Concat", low, e.op("Max", low, e.slice(boxes, 2, 2, 4)), axis=2)
    kept = e.op("NonMaxSuppression", upright, by_class, [a.max_detections], [a.iou], [0.0])
    e.rename(kept.inputs[0], f"{kept.inputs[0].name}/{a.op}")  # by which `build` knows it
    zeros = e.op("ConstantOfShape", e.op("Shape", by_class))
    scores = e.transpose(e.op("ScatterND", zeros, kept, e.op("GatherND", by_class, kept)), 0, 2, 1)
    return scores if labels is None else e.along("ReduceMax", scores, [2])


def _in_frame(e: Editor, a: Decode, boxes: gs.Tensor, placement: gs.Tensor) -> gs.Tensor:
    start, inner, extent = (
        e.op("Gather", placement, [[at + 1, at] * 2], axis=1) for at in (0, 2, 4)
    )
    span = np.array(a.size[::-1] * 2, _F32) if a.masked else e.op("Max", inner, 1.0)
    boxes = e.op("Mul", e.op("Sub", boxes, start), e.op("Div", extent, span))
    return e.op("Min", e.op("Max", boxes, 0.0), extent) if a.clip else boxes
