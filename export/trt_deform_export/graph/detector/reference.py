"""A whole detector's preprocessing and decoding in NumPy, which its graph is checked against."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trt_deform.comparison.detections import overlaps
from trt_deform.formats.detector import OUTPUTS, Description

from .heads import Arrays, Head

#: NMS compares this many of the best boxes, or as many as it may give.
CANDIDATES = 1024


def placement(frame: np.ndarray, config: Description) -> tuple[np.ndarray, np.ndarray]:
    """Where the frame starts in the network's input, and its size there, as (y, x)."""
    own, size, fit = map(np.array, (frame.shape[:2], config.size, config.fit or config.size))
    if config.resize == "stretch":
        return 0 * size, fit
    exact = own * fit[::-1] / own[::-1]
    inner = np.where(np.array(config.rounding) == "down", np.floor(exact), np.rint(exact))
    inner = np.clip(inner, 1, fit).astype(int)
    return (size - inner) // 2 * (config.resize == "letterbox"), inner


def pixel_mask(frame: np.ndarray, config: Description) -> np.ndarray:
    """[1, height, width]: 1 where the network's input has the frame, and 0 in the bars."""
    (top, left), (height, width) = placement(frame, config)
    mask = np.zeros((1, *config.size), np.int64)
    mask[:, top : top + height, left : left + width] = 1
    return mask


def preprocess(frame: np.ndarray, config: Description) -> np.ndarray:
    """The network's input for a frame [height, width, 3]."""
    (top, left), (height, width) = placement(frame, config)
    pixels = frame.transpose(2, 0, 1)[:: 1 if config.frame_order == config.network_order else -1]
    down, across = (_weights(a, b, config.antialias) for a, b in zip(frame.shape, (height, width)))
    mean, std = (np.reshape(values, (3, 1, 1)) for values in (config.mean, config.std))
    bars = mean if config.fill is None else config.fill * config.scale
    image = np.zeros((3, *config.size)) + bars
    image[:, top : top + height, left : left + width] = down @ pixels @ across.T * config.scale
    return np.asarray((image - mean) / std, np.float32)[None]


def frame_of(image: np.ndarray, config: Description) -> np.ndarray:
    """The frame that comes nearest to giving this input [3, height, width]."""
    pixels = (image.transpose(1, 2, 0) * config.std + config.mean) / config.scale
    pixels = pixels[..., :: 1 if config.frame_order == config.network_order else -1]
    return np.asarray(np.nan_to_num(pixels).clip(0, 255).round(), np.uint8, order="C")


def _weights(old: int, new: int, antialias: bool) -> np.ndarray:
    """[new, old]: a triangle around each new pixel's centre."""
    distances = abs((np.arange(new)[:, None] + 0.5) * old / new - (np.arange(old) + 0.5))
    weights = (1 - distances / (max(old / new, 1) if antialias else 1)).clip(0)
    return np.asarray(weights / weights.sum(1, keepdims=True))


def postprocess(
    outputs: Arrays, head: Head, frame: np.ndarray, config: Description
) -> dict[str, np.ndarray]:
    """The detector's outputs for the network's."""
    boxes, scores, labels = _decoded(outputs, head, config)
    most = config.max_detections
    considered = most if config.iou is None else max(most, CANDIDATES)
    rows = np.argsort(-scores, kind="stable")[:considered]
    rows = rows[scores[rows] > config.threshold]
    if config.iou is not None:
        rivals = overlaps(boxes[rows], boxes[rows]) > config.iou
        rivals &= labels[rows, None] == labels[rows]
        kept = np.zeros(len(rows), bool)
        for rank, its_rivals in enumerate(rivals):
            kept[rank] = not (its_rivals & kept).any()
        rows = rows[kept][:most]
    found = _in_frame(boxes[rows], frame, config), scores[rows], labels[rows]
    result = {}
    for name, values, dtype in zip(OUTPUTS, found, ("f4", "f4", "i4")):
        result[name] = np.zeros((1, most, *values.shape[1:]), dtype)
        result[name][0, : len(rows)] = values
    return {**result, "count": np.array([len(rows)], np.int32)}


def candidates(
    outputs: Arrays, head: Head, frame: np.ndarray, config: Description
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The boxes in the frame's pixels, scores and labels that the detector chooses among."""
    boxes, scores, labels = _decoded(outputs, head, config)
    return _in_frame(boxes, frame, config), scores, labels


def _in_frame(boxes: np.ndarray, frame: np.ndarray, config: Description) -> np.ndarray:
    start, inner = (np.tile(pair[::-1], 2) for pair in placement(frame, config))
    extent = np.tile(frame.shape[1::-1], 2)
    span = np.tile(config.size[::-1], 2) if config.pixel_mask else inner
    boxes = (boxes - start) * extent / span
    return np.asarray(boxes.clip(0, extent) if config.clip else boxes)


def _decoded(
    outputs: Arrays, head: Head, config: Description
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every box that the head predicts, by its corners in the network's pixels."""
    parts = [outputs[name][0] for name in head.outputs]
    first = parts[0].astype(np.float64)
    first = first.T if head.transposed else first
    if head.kind == "detr-softmax" and head.logits:
        first = np.exp(first - np.logaddexp.reduce(first, 1, keepdims=True))
    elif head.logits:
        first = np.exp(-np.logaddexp(0, -first))
    unit = np.array(config.size[::-1] * 2, float) if head.kind.startswith("detr") else np.ones(4)
    if head.kind == "centernet":
        padded = np.pad(first, ((0, 0), (1, 1), (1, 1)))
        peaks = first == sliding_window_view(padded, (3, 3), (1, 2)).max((-2, -1))
        scores = (first * peaks).reshape(len(first), -1).T
        centres = np.indices(first.shape[1:])[::-1] + (parts[2] if len(parts) > 2 else 0.5)
        boxes = np.concatenate([centres, parts[1]]).reshape(4, -1).T
        unit = np.tile(np.divide(config.size, first.shape[1:])[::-1], 2)
    elif len(parts) == 2:
        boxes, scores = parts[1], first[:, : head.classes]
    else:
        boxes, scores = first[:, :4], first[:, 4:]
    if head.kind != "yolo-end2end":
        boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    boxes = boxes * unit
    if head.kind in ("detr", "centernet"):
        places, labels = np.indices(scores.shape).reshape(2, -1)
        return boxes[places], scores.ravel(), labels
    if not head.classes:
        return boxes, scores[:, 0], scores[:, 1]
    if head.kind == "yolov5":
        scores = scores[:, :1] * scores[:, 1:]
    return boxes, scores.max(1), scores.argmax(1)
