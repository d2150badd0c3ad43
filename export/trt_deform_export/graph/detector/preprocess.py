"""The preprocessing nodes: from a frame of any size to a network's input, in TensorRT 8.2's ops.

Its Resize does not antialias. So each axis gathers a window of the frame for each new pixel, and
sums it with weights that are computed from the frame's size. A letterbox is the same with zero
weights in its bars, so no later tensor's shape depends on the frame.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.detector import MAX_SIDE, Description
from trt_deform_export.graph.ir.editor import Editor, Operand
from trt_deform_export.graph.precision.fp32_pins import set_pins


class Axis(NamedTuple):
    """One axis of the frame, in FP32 tensors of shape [1]."""

    extent: gs.Tensor
    #: Where the frame starts in the network's input.
    start: gs.Tensor
    #: The frame's pixels for each of the network's.
    ratio: gs.Tensor


@contextmanager
def pinned(e: Editor) -> Iterator[None]:
    """Pin the nodes that the block adds to FP32."""
    count = len(e.graph.nodes)
    yield
    set_pins(e, e.graph.nodes[count:])


def positive(e: Editor, x: gs.Tensor) -> gs.Tensor:
    """1 where x > 0, else 0. A comparison cannot be pinned, and might run in FP16."""
    return e.op("Relu", e.op("Sign", x))


def clamped(e: Editor, x: Operand, least: Operand, most: Operand) -> gs.Tensor:
    return e.op("Min", e.op("Max", x, least), most)


def add(
    e: Editor, frame: gs.Tensor, config: Description
) -> tuple[gs.Tensor, gs.Tensor, list[Axis]]:
    """The network's input; 1 where it has the frame and 0 in the bars; and the y and x axes."""
    pixels = e.cast(frame, np.float32)
    sizes = [e.size(pixels, 1), e.size(pixels, 2)]
    axes, insides = [], []
    for at, size in enumerate(config.size):
        with pinned(e):
            extent = e.cast(sizes[at], np.float32)
            start, inner = (e.cast(x, np.float32) for x in _placement(e, sizes, at, config))
            axes.append(Axis(extent, start, e.op("Div", extent, inner)))
            centres = e.op("Sub", np.arange(size, dtype=np.float32)[:, None] + 0.5, start)
            insides.append(positive(e, e.op("Min", centres, e.op("Sub", inner, centres))))
            centres = e.op("Mul", clamped(e, centres, 0.0, inner), axes[at].ratio)
            places, weights = _windows(e, centres, _taps(e, sizes, at, config), axes[at], config)
            if config.has_bars:
                weights = e.op("Mul", weights, insides[at])
            weights = e.reshape(weights, *[1] * (at + 1), size, -1, *[1] * (2 - at))
        windows = e.op("Gather", pixels, places, axis=at + 1)
        pixels = e.along("ReduceSum", e.op("Mul", windows, weights), [at + 2], keepdims=0)
    image = e.transpose(e.reshape(pixels, 1, *config.size, 3), 0, 3, 1, 2)
    if config.frame_order != config.network_order:
        image = e.op("Gather", image, [2, 1, 0], axis=1)
    mean, std = (np.array(x, np.float32).reshape(1, 3, 1, 1) for x in (config.mean, config.std))
    bias: Operand = -mean / std
    inside = e.op("Mul", e.reshape(insides[0], 1, 1, -1, 1), e.reshape(insides[1], 1, 1, 1, -1))
    if config.has_bars:
        bar = (mean if config.fill is None else np.float32(config.fill * config.scale)) / std
        bias = e.op("Sub", bar - mean / std, e.op("Mul", inside, bar))
    if config.pixel_mask:  # the network's boxes then span its whole input where they span the frame
        with pinned(e):
            axes = [
                Axis(axis.extent, axis.start, e.op("Div", axis.extent, float(size)))
                for axis, size in zip(axes, config.size)
            ]
    return e.op("Add", e.op("Mul", image, np.float32(config.scale) / std), bias), inside, axes


def _placement(
    e: Editor, sizes: list[gs.Tensor], at: int, config: Description
) -> tuple[gs.Tensor, gs.Tensor]:
    """Where the frame starts along an axis of the network's input, and its size there."""
    fit, zero = config.fit or config.size, e.constant([0])
    if config.resize == "stretch":
        return zero, e.constant([fit[at]])
    product, other = e.op("Mul", sizes[at], [fit[1 - at]]), sizes[1 - at]
    inner = e.op("Div", product, other)
    if config.rounding[at] == "nearest":  # with a half going to the even number, as in Python
        odd = e.op("Sub", inner, e.op("Mul", e.op("Div", inner, [2]), [2]))
        half = e.op("Div", e.op("Add", e.op("Sub", other, [1]), odd), [2])
        inner = e.op("Div", e.op("Add", product, half), other)
    inner = clamped(e, inner, [1], [fit[at]])
    if config.resize == "letterbox":
        return e.op("Div", e.op("Sub", [config.size[at]], inner), [2]), inner
    return zero, inner


def _taps(e: Editor, sizes: list[gs.Tensor], at: int, config: Description) -> gs.Tensor:
    """0, 1, … for each pixel of a window. Their number only grows with the frame's sides, which
    lets TensorRT bound it.
    """
    if not config.antialias:
        return e.constant([0.0, 1.0])
    stretch, fit = config.resize == "stretch", config.fit or config.size
    widths = [
        e.op("Div", e.op("Add", e.op("Mul", own, [2]), [size - 1]), [size])
        for own, size in zip(sizes, fit)
    ]
    # A letterbox shrinks both axes alike, but for the rounding of the shorter one.
    width = widths[at] if stretch else e.op("Add", e.op("Max", *widths), [1])
    every = e.constant(np.arange(2 * MAX_SIDE // min(fit) + 3, dtype=np.float32))
    return e.slice(every, 0, 0, e.op("Max", width, [2]))


def _windows(
    e: Editor, centres: gs.Tensor, taps: gs.Tensor, axis: Axis, config: Description
) -> tuple[gs.Tensor, gs.Tensor]:
    """For each centre, the frame's pixels under a triangle around it, and their weights."""
    reach = e.op("Max", axis.ratio, 1.0) if config.antialias else e.constant([1.0])
    first = e.op("Floor", e.op("Add", e.op("Sub", centres, reach), 0.5))
    places = e.op("Add", e.op("Max", first, 0.0), taps)
    distances = e.op("Abs", e.op("Sub", e.op("Add", places, 0.5), centres))
    weights = e.op("Relu", e.op("Sub", reach, distances))
    weights = e.op("Mul", weights, positive(e, e.op("Sub", axis.extent, places)))
    weights = e.op("Div", weights, e.along("ReduceSum", weights, [1], keepdims=1))
    return e.cast(e.op("Min", places, e.op("Sub", axis.extent, 1.0)), np.int32), weights
