"""Each plugin node in float64 NumPy, written for clarity: the truth that kernels are held to."""

from __future__ import annotations

from itertools import product
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from .operators import nodes


def compute(op: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> np.ndarray:
    """The output of the plugin node `op`, given its inputs and attributes as in the ONNX file."""
    arrays = [np.asarray(array, dtype=np.float64) for array in inputs]
    with np.errstate(invalid="ignore", over="ignore"):
        return _OPERATORS[op](arrays, nodes.with_defaults(op, attributes))


def _sample(maps: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Bilinear samples [N, Q, G, D] of maps [N, H, W, G, D] at y and x [N, Q, G]."""
    batch, height, width, groups, _ = maps.shape
    inside = (y > -1) & (y < height) & (x > -1) & (x < width)
    y, x = np.where(inside, y, 0), np.where(inside, x, 0)
    image, group = np.arange(batch)[:, None, None], np.arange(groups)
    total = np.zeros(y.shape + maps.shape[-1:])
    for row, column in product((np.floor(y), np.floor(y) + 1), (np.floor(x), np.floor(x) + 1)):
        valid = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weight = (1 - abs(y - row)) * (1 - abs(x - column))
        corner = maps[image, (row * valid).astype(int), (column * valid).astype(int), group]
        total += np.where(valid[..., None], corner * weight[..., None], 0)
    return total


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _pixel_grid(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of every pixel, each [Q, 1]."""
    return np.divmod(np.arange(height * width)[:, None], width)


def _conv(inputs: list[np.ndarray], a: Mapping[str, Any]) -> np.ndarray:
    x, offset = inputs.pop(0), inputs.pop(0)
    mask = inputs.pop(0) if a["mask_mode"] == 1 else None
    weight = inputs.pop(0)
    batch, channels, height, width = x.shape
    outputs, kh, kw, _ = weight.shape
    out_h, out_w = offset.shape[2:]
    groups, offset_groups, pixels = a["groups"], a["offset_groups"], out_h * out_w
    samples = offset_groups * kh * kw

    if a["mask_mode"] == 2:
        offset, mask = offset[:, : 2 * samples], offset[:, 2 * samples :]
    if mask is None:
        mask = np.ones((batch, samples, out_h, out_w))
    elif a["mask_sigmoid"]:
        mask = 1 / (1 + np.exp(-mask))
    offset = offset.transpose(0, 2, 3, 1).reshape(batch, pixels, offset_groups, kh, kw, 2)
    mask = mask.transpose(0, 2, 3, 1).reshape(batch, pixels, offset_groups, kh, kw, 1)
    maps = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    maps = maps.reshape(batch, height, width, offset_groups, channels // offset_groups)
    filters = weight.reshape(groups, outputs // groups, kh, kw, channels // groups)

    oy, ox = _pixel_grid(out_h, out_w)
    total = np.zeros((groups, batch * pixels, outputs // groups))
    for i, j in product(range(kh), range(kw)):
        y = oy * a["stride"][0] - a["padding"][0] + i * a["dilation"][0] + offset[..., i, j, 0]
        x = ox * a["stride"][1] - a["padding"][1] + j * a["dilation"][1] + offset[..., i, j, 1]
        column = (_sample(maps, y, x) * mask[..., i, j, :]).reshape(-1, groups, channels // groups)
        total += column.transpose(1, 0, 2) @ filters[:, :, i, j].transpose(0, 2, 1).copy()
    result = total.transpose(1, 0, 2).reshape(batch, out_h, out_w, outputs)
    if inputs:
        result = result + inputs[0]
    return (np.maximum(result, 0) if a["relu"] else result).transpose(0, 3, 1, 2)


def _aggregate(inputs: list[np.ndarray], a: Mapping[str, Any]) -> np.ndarray:
    x, offset = inputs[:2]
    batch, height, width, channels = x.shape
    out_h, out_w = offset.shape[1:3]
    (kh, kw), (dh, dw), groups = a["kernel"], a["dilation"], a["groups"]
    taps = [(i, j) for j in range(kw) for i in range(kh)]
    if a["remove_center"]:
        taps.remove((kh // 2, kw // 2))

    rows, count = (batch, out_h * out_w, groups), len(taps)
    if a["packed"]:
        blocks = offset[..., : 3 * groups * count].reshape(*rows, 3 * count)
        offset, mask = blocks[..., : 2 * count], blocks[..., 2 * count :]
    else:
        mask = inputs[2].reshape(*rows, count)
    offset = offset.reshape(*rows, count, 2)
    if a["softmax"]:
        mask = _softmax(mask)

    maps = x.reshape(batch, height, width, groups, channels // groups)
    oy, ox = _pixel_grid(out_h, out_w)
    cy, cx, scale = dh * (kh - 1) // 2, dw * (kw - 1) // 2, a["offset_scale"]
    total = np.zeros((*rows, channels // groups))
    for k, (i, j) in enumerate(taps):
        y = oy * a["stride"][0] - a["padding"][0] + cy + scale * (i * dh - cy + offset[..., k, 1])
        x = ox * a["stride"][1] - a["padding"][1] + cx + scale * (j * dw - cx + offset[..., k, 0])
        total += _sample(maps, y, x) * mask[..., k, None]
    return total.reshape(batch, out_h, out_w, channels)


def _attn(inputs: list[np.ndarray], a: Mapping[str, Any]) -> np.ndarray:
    value, shapes, locations = inputs[:3]
    batch, _, heads, size = value.shape
    queries, points = locations.shape[1], sum(a["points"])
    if a["packed"]:
        locations, weights = locations[..., : 2 * points], locations[..., 2 * points :]
        locations = locations.reshape(batch, queries, heads, points, 2)
    else:
        weights = inputs[3]
    if a["softmax"]:
        weights = _softmax(weights)

    total = np.zeros((batch, queries, heads, size))
    start = first_point = 0
    for level, ((h, w), count) in enumerate(zip(shapes.astype(int), a["points"])):
        maps = value[:, start : start + h * w].reshape(batch, h, w, heads, size)
        if a["reference_mode"]:
            anchor = inputs[-1][:, :, None, level % inputs[-1].shape[2]]
        for p in range(count):
            # In pixels: a division by the size would round discrete samples off a pixel's edge.
            place = locations[..., first_point + p, :]
            if a["reference_mode"] == 0:
                place = place * (w, h)
            elif a["reference_mode"] == 1:
                pair = 2 * (p % (anchor.shape[-1] // 2))
                place = anchor[..., pair : pair + 2] * (w, h) + place
            else:
                shift = place * anchor[..., 2:] * a["box_scale"] / count
                place = (anchor[..., :2] + shift) * (w, h)
            if a["discrete"]:
                last = (min(w, h) - 1 if a["discrete"] == 2 else w - 1, h - 1)
                nearest = np.clip(np.trunc(place + 0.5), 0, last)
                pixel = np.where(np.isfinite(place), nearest, np.nan)
            else:
                pixel = place - 0.5
            sampled = _sample(maps, pixel[..., 1], pixel[..., 0])
            total += sampled * weights[..., first_point + p, None]
        start, first_point = start + h * w, first_point + count
    return total.reshape(batch, queries, heads * size)


_OPERATORS: dict[str, Callable[[list[np.ndarray], Mapping[str, Any]], np.ndarray]] = {
    nodes.CONV: _conv,
    nodes.AGGREGATE: _aggregate,
    nodes.ATTN: _attn,
}
