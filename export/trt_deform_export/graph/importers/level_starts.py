"""Other projects' attention is told where each level starts. The plugin needs them contiguous."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform_export.graph.analysis.inputs import GUESSES, invented
from trt_deform_export.graph.analysis.shape_inference.inference import ShapeInference
from trt_deform_export.graph.ir.editor import Editor


def contiguous(
    e: Editor, value: gs.Tensor, shapes: gs.Tensor, starts: gs.Tensor, levels: int
) -> gs.Tensor:
    """`value` with one level after another: a copy, if the starts can say anything else."""
    known = _are_contiguous(e.inferred, shapes, starts)
    if known is False:
        raise ExportError("its levels do not follow one another in value")
    if known:
        return value
    examples = (invented(e, sizes, None) for sizes in GUESSES)
    if all(x and _are_contiguous(ShapeInference(e.opset, x), shapes, starts) for x in examples):
        return value  # the graph computes them from the sizes
    height, width = (e.op("Gather", e.cast(shapes, np.int64), axis, axis=1) for axis in (0, 1))
    areas, pixels = e.op("Mul", height, width), e.size(value, 1)
    earlier = e.op("Mul", areas, np.tri(levels, k=-1, dtype=np.int64))
    firsts = e.along("ReduceSum", earlier, [1], keepdims=0)
    places = e.op("Range", 0, e.op("Gather", pixels, 0), 1)
    begun = e.op("Less", firsts, e.reshape(e.op("Add", places, 1), -1, 1))
    level = e.op("Sub", e.along("ReduceSum", e.cast(begun, np.int64), [1], keepdims=0), 1)
    shifts = e.op("Sub", e.reshape(e.cast(starts, np.int64), -1), firsts)
    index = e.op("Add", places, e.op("Gather", shifts, level))
    # The rows after the last level are never read.
    inside = e.op("Where", e.op("Less", index, pixels), index, 0)
    return e.op("Gather", value, inside, axis=1)


def _are_contiguous(inferred: ShapeInference, shapes: gs.Tensor, starts: gs.Tensor) -> bool | None:
    """None if it is not known."""
    sizes, firsts = inferred[shapes].value, inferred[starts].value
    if sizes is None or firsts is None:
        return None
    areas = sizes.prod(1)
    return np.array_equal(firsts.ravel(), areas.cumsum() - areas)
