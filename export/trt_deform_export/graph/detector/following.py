"""The nodes that gather what comes with a box, by the rows that the decoding node chose."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.detector import COEFFICIENTS, EMBEDDINGS, KEYPOINTS, PROTOTYPES, Description
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, producer
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.precision.fp32_pins import set_pins

from .heads import Extra, Head
from .mask_factors import factors
from .reference import FAR, LEAST_LENGTH, LEAST_PEAK, PEAKS, REACH
from .source import HEAT, MASKS, SHIFT

_F32 = np.float32


class Decoding(NamedTuple):
    """The decoding node's inputs, and the rows [N, K] that it chose."""

    parts: list[gs.Tensor]
    placement: gs.Tensor
    rows: gs.Tensor


def following(
    e: Editor, head: Head, config: Description, outputs: Mapping[str, gs.Tensor], decode: Decoding
) -> list[gs.Tensor]:
    """The detector's further outputs, in its order. `outputs` are the network's."""
    rows, results = decode.rows, {}
    tensors = {role: _uncast(e, outputs[extra.output]) for role, extra in head.extras.items()}
    for role in (*config.extras, *{COEFFICIENTS} & tensors.keys()):
        if role == KEYPOINTS:
            results[role] = _keypoints(e, head, config, tensors, decode)
            continue
        earlier, source = len(e.graph.nodes), producer(tensors[role])
        results[role] = _gathered(e, tensors[role], head.extras[role], rows)
        set_pins(e, e.graph.nodes[earlier:] if source and is_pinned(source) else [])
    if head.has_directions:
        earlier, vectors = len(e.graph.nodes), results[EMBEDDINGS]
        results[EMBEDDINGS] = e.op(
            "Div", vectors, e.op("Max", _length(e, vectors, 2), LEAST_LENGTH)
        )
        set_pins(e, e.graph.nodes[earlier:])
    if MASKS in tensors:
        masks = tensors[MASKS]
        shape = head.places, *head.extras[MASKS].shape
        if COEFFICIENTS in results:
            pass
        elif not head.grid and (found := factors(e, masks, shape)):
            each, masks = found
            width = e.inferred[each].numbers[-1]
            results[COEFFICIENTS] = _gathered(e, each, Extra("", (width,), width), rows)
        else:  # the masks are their own prototypes
            results[COEFFICIENTS] = e.op("Gather", np.eye(head.places, dtype=_F32), rows)
        results[PROTOTYPES] = masks
    return [results[name] for name in config.outputs if name in results]


def _uncast(e: Editor, tensor: gs.Tensor) -> gs.Tensor:
    """An FP16 network's output before its last cast, unless it is to be computed in FP32."""
    cast = made_by(tensor, "Cast")
    return cast.inputs[0] if cast and _is_fp16_layer(e, cast.inputs[0]) else tensor


def _is_fp16_layer(e: Editor, tensor: gs.Tensor) -> bool:
    source = producer(tensor)
    return e.inferred[tensor].dtype == np.float16 and not (source and is_pinned(source))


def _gathered(e: Editor, tensor: gs.Tensor, extra: Extra, rows: gs.Tensor) -> gs.Tensor:
    """FP32 [N, K, ...]."""
    if not e.inferred[tensor].is_float:
        tensor = e.cast(tensor, _F32)
    if extra.transposed:
        index = e.op("Tile", e.reshape(rows, 0, 1, -1), [1, extra.width, 1])
        picked = e.op("GatherElements", e.reshape(tensor, 0, extra.width, -1), index, axis=2)
        picked = e.transpose(picked, 0, 2, 1)
    else:
        index = e.op("Tile", e.reshape(rows, 0, -1, 1), [1, 1, extra.width])
        picked = e.op("GatherElements", e.reshape(tensor, 0, -1, extra.width), index, axis=1)
    if extra.start:
        picked = e.slice(picked, 2, extra.start, extra.start + math.prod(extra.shape))
    return e.cast(e.reshape(picked, 0, 0, *extra.shape), _F32)


def _length(e: Editor, vectors: gs.Tensor, axis: int) -> gs.Tensor:
    return e.op("Sqrt", e.along("ReduceSum", e.op("Mul", vectors, vectors), [axis]))


def _keypoints(
    e: Editor, head: Head, config: Description, tensors: Mapping[str, gs.Tensor], decode: Decoding
) -> gs.Tensor:
    extra, rows = head.extras[KEYPOINTS], decode.rows
    peaks = _peaks(e, tensors[HEAT], head) if HEAT in tensors else None
    earlier = len(e.graph.nodes)
    given = _gathered(e, tensors[KEYPOINTS], extra, rows)
    points = e.slice(given, 3, 0, 2)
    if head.kind == "centernet":
        cells = _cells(e, head, rows)
        points = e.op("Add", points, e.reshape(cells, 0, 0, 1, 2))
        if peaks:
            points = _snapped(e, head, points, cells, peaks, tensors.get(SHIFT), decode)
    start, inner, extent = (
        e.reshape(e.op("Gather", decode.placement, [at + 1, at], axis=1), 0, 1, 1, 2)
        for at in (0, 2, 4)
    )
    span = np.array(config.size[::-1], _F32) if config.pixel_mask else e.op("Max", inner, 1.0)
    points = e.op("Sub", e.op("Mul", points, _F32(head.unit(config.size))), start)
    points = e.op("Mul", points, e.op("Div", extent, span))
    if config.clip:
        points = e.op("Min", e.op("Max", points, 0.0), extent)
    if extra.shape[1] == 2:
        ones = np.ones((1, config.max_detections, extra.shape[0], 1), _F32)
        sure = e.op("Expand", ones, e.join(e.size(rows, 0), 1, 1, 1))
    else:
        sure = e.slice(given, 3, 2, 3)
        sure = e.op("Sigmoid", sure) if extra.logits else sure
    result = e.op("Concat", points, sure, axis=3)
    set_pins(e, e.graph.nodes[earlier:])
    return result


def _cells(e: Editor, head: Head, rows: gs.Tensor) -> gs.Tensor:
    """[N, K, 2]: the column and the line of each."""
    return e.op("Gather", _F32(np.indices(head.shapes[0][2:])[::-1].reshape(2, -1).T), rows)


def _peaks(e: Editor, heat: gs.Tensor, head: Head) -> tuple[gs.Tensor, gs.Tensor]:
    """The scores and the cells [N, P, k] of the best peaks in each keypoint's heat map."""
    heat = e.cast(heat, _F32)
    around = e.op("MaxPool", heat, kernel_shape=[3, 3], pads=[1] * 4, strides=[1, 1])
    scores = e.op("Sigmoid", heat) if head.extras[HEAT].logits else heat
    scores = e.op("Mul", scores, e.op("Sub", 1.0, e.step(e.op("Sub", around, heat))))
    best = e.op("TopK", e.reshape(scores, 0, 0, -1), [min(PEAKS, head.places)], axis=2)
    best.inputs[0].outputs.append(places := Variable(e.name("places")))
    return best, places


def _snapped(
    e: Editor,
    head: Head,
    points: gs.Tensor,
    cells: gs.Tensor,
    peaks: tuple[gs.Tensor, gs.Tensor],
    shift: gs.Tensor | None,
    decode: Decoding,
) -> gs.Tensor:
    """As `reference.snapped`."""

    def pair(maps: gs.Tensor | None, rows: gs.Tensor) -> gs.Tensor:
        half = e.constant(0.5)
        return half if maps is None else _gathered(e, maps, Extra("", (2,), 2, True), rows)

    def blend(choice: gs.Tensor, one: gs.Tensor, zero: gs.Tensor) -> gs.Tensor:
        return e.op("Add", e.op("Mul", choice, one), e.op("Mul", e.op("Sub", 1.0, choice), zero))

    count, rows = head.extras[HEAT].shape[0], decode.rows
    scores, places = e.reshape(peaks[0], 0, -1, 1), e.reshape(peaks[1], 0, -1)
    found = e.op("Add", _cells(e, head, places), pair(shift, places))
    found = blend(e.step(e.op("Sub", scores, LEAST_PEAK)), found, e.constant(FAR))
    points = e.transpose(points, 0, 2, 1, 3)
    apart = e.op("Sub", e.reshape(points, 0, 0, 0, 1, 2), e.reshape(found, 0, count, 1, -1, 2))
    nearest = e.op("ArgMin", e.reshape(_length(e, apart, 4), 0, 0, 0, -1), axis=3)
    index = e.op("Tile", nearest, [1, 1, 1, 2])
    found = e.op("GatherElements", e.reshape(found, 0, count, -1, 2), index, axis=2)

    centres = e.op("Add", cells, pair([*decode.parts, None][2], rows))
    centres, sides = (e.reshape(x, 0, 1, -1, 2) for x in (centres, pair(decode.parts[1], rows)))
    outside = e.op("Sub", e.op("Abs", e.op("Sub", found, centres)), e.op("Mul", sides, 0.5))
    reach = e.op("Mul", e.along("ReduceMax", sides, [3]), REACH)
    beyond = e.op("Sub", _length(e, e.op("Sub", found, points), 3), reach)
    stays = e.step(e.op("Max", e.along("ReduceMax", outside, [3]), beyond))
    return e.transpose(blend(stays, points, found), 0, 2, 1, 3)
