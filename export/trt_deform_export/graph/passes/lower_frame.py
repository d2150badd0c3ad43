"""The frame node as standard ONNX. A resize is two products, with weights made from the sizes."""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators.frame import (
    FIRST_NV12,
    OUTPUT_TYPES,
    PIXEL_BYTES,
    PIXEL_FORMATS,
    RESIZES,
    Preprocess,
    colour_matrix,
)
from trt_deform.operators.limits import MAX_FRAME_SIDE
from trt_deform_export.graph.ir.editor import Editor, Operand
from trt_deform_export.graph.ir.plugin_nodes import Plugin

from .normalize_qdq import quantizer

_F32 = np.float32
_FORMATS = np.arange(len(PIXEL_FORMATS))
_IS_NV12 = (_FORMATS >= FIRST_NV12).astype(np.int64)


def lower_frame(e: Editor, plugin: Plugin, a: Preprocess) -> list[gs.Tensor]:
    """Each number that a frame has is a tensor [N, 1, 1, 1]."""
    frame = plugin.inputs["frame"]
    if a.floats:
        samples: gs.Tensor = e.transpose(e.op("Clip", frame, 0.0, 255.0), 0, 3, 1, 2)
        shape = e.join(e.size(frame, 0), 1, 1, 1)
        height, width, format, valid = (
            e.op("Expand", number, shape)
            for number in (e.size(frame, 1), e.size(frame, 2), [a.floats - 1], [1])
        )
        refused: Operand = 0
    else:
        layout = e.reshape(e.cast(plugin.inputs["layout"], np.int64), 0, -1, 1, 1)
        fields = [e.slice(layout, 1, at, at + 1) for at in range(5)]
        right = _lies_within(e, e.op("Mul", e.size(frame, 1), 4), *fields)
        valid = e.cast(right, np.int64)
        refused = e.op("Mul", e.op("Sub", 1, valid), e.op("Min", e.op("Abs", fields[0]), 1))
        # Any other frame is read as one pixel, and ends up as bars.
        pixel = zip(fields, (1, 1, PIXEL_FORMATS.index("grey"), 1, 0))
        height, width, format, *steps = (e.op("Where", right, *pair) for pair in pixel)
        samples = _samples(e, _bytes(e, frame), height, width, format, *steps)

    sizes = height, width
    starts, lengths = zip(*(_placed(e, a, sizes, axis) for axis in (0, 1)))
    (down, rows), (across, columns) = (
        _weights(e, a, a.size[i], e.size(samples, 2 + i), sizes[i], starts[i], lengths[i])
        for i in (0, 1)
    )
    resized = e.op("MatMul", e.op("MatMul", down, samples), e.transpose(across, 0, 1, 3, 2))
    matrices = np.array([*map(colour_matrix, _FORMATS.tolist())], _F32)[:, :: -1 if a.bgr else 1]
    matrix = e.op("Gather", matrices, e.reshape(format, -1))
    mixed = e.op("MatMul", e.slice(matrix, 2, 0, 3), e.reshape(resized, 0, 3, -1))
    pixels = e.op("Clip", e.op("Add", mixed, e.slice(matrix, 2, 3, 4)), 0.0, 255.0)
    scale, bias, fill = (np.array(x, _F32).reshape(1, 3, 1, 1) for x in (a.scale, a.bias, a.fill))
    image = e.op("Add", e.op("Mul", e.reshape(pixels, 0, 3, *a.size), scale), bias)
    inside = e.op("And", e.op("And", rows, e.cast(valid, bool)), e.transpose(columns, 0, 1, 3, 2))
    image = e.op("Where", inside, image, fill)

    numbers = [e.op("Mul", number, valid) for number in (*starts, *lengths, *sizes)]
    numbers[4] = e.op("Sub", numbers[4], refused)
    placement = e.cast(e.reshape(e.op("Concat", *numbers, axis=1), 0, -1), _F32)
    if OUTPUT_TYPES[a.output_type] == "int8":
        return [quantizer(e, "QuantizeLinear", image, a.output_scale), placement]
    return [e.cast(image, OUTPUT_TYPES[a.output_type]), placement]


def _lies_within(e: Editor, size: gs.Tensor, *layout: gs.Tensor) -> gs.Tensor:
    height, width, format, pitch, chroma = layout
    known = e.op("Max", e.op("Min", format, len(_FORMATS) - 1), 0)
    nv12, step = (e.op("Gather", table, known) for table in (_IS_NV12, PIXEL_BYTES))
    odd = e.op("Mul", e.op("Mod", width, 2), nv12)
    row = e.op("Add", e.op("Mul", width, step), odd)
    last = e.op("Sub", height, 1)
    second = e.op("Mul", e.op("Add", chroma, e.op("Mul", pitch, e.op("Div", last, 2))), nv12)
    end = e.op("Add", e.op("Max", e.op("Mul", pitch, last), second), row)
    ordered: list[tuple[Operand, Operand]] = [
        (1, e.op("Min", height, width)),
        (e.op("Max", height, width), MAX_FRAME_SIDE),
        (e.op("Abs", e.op("Sub", format, known)), 0),
        (row, pitch),
        (0, e.op("Mul", chroma, nv12)),
        (end, size),
    ]
    faults = (e.op("Greater", low, high) for low, high in ordered)
    return e.op("Not", reduce(lambda first, other: e.op("Or", first, other), faults))


def _bytes(e: Editor, words: gs.Tensor) -> gs.Tensor:
    """[N, bytes] in FP32, which is exact for a word's halves. TensorRT has no shifts."""
    high = e.op("Div", words, np.int32(65536))
    low = e.cast(e.op("Sub", words, e.op("Mul", high, np.int32(65536))), _F32)
    # Div rounds towards zero, so a negative word's low half borrows from its high one.
    high = e.op("Add", e.cast(high, _F32), e.op("Floor", e.op("Div", low, 65536.0)))
    halves = e.op("Concat", *(e.reshape(half, 0, -1, 1, 1) for half in (low, high)), axis=2)
    shifted = e.op("Floor", e.op("Div", halves, [1.0, 256.0]))
    above = e.op("Mul", e.op("Floor", e.op("Div", shifted, 256.0)), 256.0)
    return e.reshape(e.op("Sub", shifted, above), 0, -1)


def _samples(e: Editor, data: gs.Tensor, *layout: gs.Tensor) -> gs.Tensor:
    """[N, 3, H, W] at the batch's largest size, up to which a frame repeats its edges."""
    height, width, format, pitch, chroma = layout
    in_chroma, step = np.outer(_IS_NV12, [0, 1, 1]), np.array(PIXEL_BYTES)[:, None]
    offsets = np.where(step > 1, [0, 1, 2], in_chroma * [0, 0, 1])
    second, offset, across = (
        e.reshape(e.op("Gather", table, format), 0, 3, 1, 1)
        for table in (in_chroma, offsets, step + in_chroma)
    )

    def pixels(size: gs.Tensor, *shape: int) -> gs.Tensor:
        every = e.reshape(e.op("Range", 0, e.op("ReduceMax", size, keepdims=0), 1), *shape)
        return e.op("Div", e.op("Min", every, e.op("Sub", size, 1)), e.op("Add", second, 1))

    start = e.op("Add", e.op("Mul", second, chroma), offset)
    rows = e.op("Add", e.op("Mul", pixels(height, -1, 1), pitch), start)
    columns = e.op("Mul", pixels(width, 1, -1), across)
    places = e.op("Add", e.cast(rows, np.int32), e.cast(columns, np.int32))
    found = e.op("GatherElements", data, e.reshape(places, 0, -1), axis=1)
    return e.op("Reshape", found, e.op("Shape", places))


def _placed(
    e: Editor, a: Preprocess, sizes: tuple[gs.Tensor, gs.Tensor], axis: int
) -> tuple[gs.Tensor, gs.Tensor]:
    """Where the frame starts along an axis of the image, and its length there."""
    zero, fit = e.op("Mul", sizes[axis], 0), a.area
    if RESIZES[a.resize] == "stretch":
        return zero, e.op("Add", zero, fit[axis])
    product, other = e.op("Mul", sizes[axis], fit[1 - axis]), sizes[1 - axis]
    length = e.op("Div", product, other)
    if not a.round_down[axis]:  # a half goes to the even number, as in Python
        half = e.op("Div", e.op("Add", e.op("Sub", other, 1), e.op("Mod", length, 2)), 2)
        length = e.op("Div", e.op("Add", product, half), other)
    length = e.op("Min", e.op("Max", length, 1), fit[axis])
    centred = RESIZES[a.resize] == "letterbox"
    return e.op("Div", e.op("Sub", a.size[axis], length), 2) if centred else zero, length


def _weights(
    e: Editor, a: Preprocess, size: int, count: gs.Tensor, *axis: gs.Tensor
) -> tuple[gs.Tensor, gs.Tensor]:
    """[N, 1, size, count], from whole numbers as in the kernel; and which rows have the frame."""
    source, start, length = axis
    outputs = e.op("Sub", np.arange(size)[:, None], start)
    nearest = e.op("Min", e.op("Max", outputs, 0), e.op("Sub", length, 1))
    pixels = e.op("Range", 0, e.along("Squeeze", count, [0]), 1)
    own, centres = (
        e.op("Mul", e.op("Add", e.op("Mul", index, 2), 1), unit)
        for index, unit in ((pixels, length), (nearest, source))
    )
    reach = e.op("Mul", e.op("Max", source, length) if a.antialias else length, 2)
    weights = e.op("Relu", e.cast(e.op("Sub", reach, e.op("Abs", e.op("Sub", own, centres))), _F32))
    weights = e.op("Where", e.op("Less", pixels, source), weights, 0.0)
    weights = e.op("Div", weights, e.along("ReduceSum", weights, [3], keepdims=1))
    return weights, e.op("Equal", outputs, nearest)
