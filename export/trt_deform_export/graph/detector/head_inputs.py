"""The decoding node's inputs, where they are not the network's outputs as those are."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.wiring import Variable
from trt_deform_export.graph.precision.fp32_pins import set_pins

from .heads import Head


def head_inputs(e: Editor, head: Head, parts: list[gs.Tensor]) -> list[gs.Tensor]:
    """From the outputs that the head reads."""
    if head.grid:
        return _of_masks(e, head, *(e.cast(part, np.float32) for part in parts))
    earlier = len(e.graph.nodes)
    if head.trailing:
        parts = [e.slice(parts[0], 2 - head.transposed, 0, -head.trailing)]
    elif head.clamped:
        centres, sizes = (e.slice(parts[1], 2, at, at + 2) for at in (0, 2))
        parts = [parts[0], e.op("Concat", centres, e.op("Relu", sizes), axis=2)]
    elif head.has_sides:
        heat, sides, *shift = parts[0], *(e.cast(part, np.float32) for part in parts[1:])
        before, after = (e.slice(sides, 1, at, at + 2) for at in (0, 2))
        aside = e.op("Mul", e.op("Sub", after, before), 0.5)
        parts = [heat, e.op("Add", before, after), e.op("Add", aside, *(shift or [0.5]))]
    set_pins(e, e.graph.nodes[earlier:])
    return parts


def _of_masks(e: Editor, head: Head, logits: gs.Tensor, masks: gs.Tensor) -> list[gs.Tensor]:
    """Scores and boxes. Every value is in FP16's range, so no node needs a pin."""
    chances = e.slice(e.op("Softmax", logits, axis=2), 2, 0, -1)
    best = e.op("TopK", e.reshape(chances, 0, 1, -1), [head.places], axis=2)
    best.inputs[0].outputs.append(Variable(e.name("places")))
    below = e.step(e.op("Sub", e.slice(best, 2, head.places - 1, head.places), chances))

    sizes, unused = e.join(e.size(masks, 0), head.places, *head.grid), Variable("")
    masks = e.op("Resize", masks, unused, unused, sizes, mode="linear")
    inside = e.step(masks)
    widths, sums = (
        e.along("ReduceSum", each, [3], keepdims=0)
        for each in (inside, e.op("Mul", e.op("Sigmoid", masks), inside))
    )
    area, total = (e.along("ReduceMean", each, [2]) for each in (widths, sums))
    sureness = e.op("Div", total, e.op("Max", area, 1 / head.grid[0]))
    scores = e.op("Mul", e.op("Mul", chances, e.op("Sub", 1.0, below)), sureness)

    centres, sides = [], []
    for taken, side in (
        (e.along("ReduceMax", inside, [2], keepdims=0), head.grid[1]),
        (e.step(widths), head.grid[0]),
    ):
        counted = np.arange(1, side + 1, dtype=np.float32)
        end, from_start = (
            e.along("ReduceMax", e.op("Mul", taken, each), [2]) for each in (counted, counted[::-1])
        )
        start = e.op("Sub", float(side), from_start)
        centres.append(e.op("Div", e.op("Add", start, end), 2.0 * side))
        sides.append(e.op("Div", e.op("Sub", end, start), float(side)))
    return [scores, e.op("Concat", *centres, *sides, axis=2)]
