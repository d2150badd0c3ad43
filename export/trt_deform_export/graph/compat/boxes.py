"""Parser bugs in RoiAlign and NonMaxSuppression: the tests that find them, and workarounds."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor

#: Of an image's boxes in all classes, TensorRT's NMS considers only this many of the best.
MAX_CANDIDATES = 5000
FEWER_CANDIDATES = (
    "Keep the best boxes with topk before the NMS. Or leave the NMS out of the model, and add "
    "it with --detector or run it after the engine."
)
#: Ends the name of a RoiAlign that is never given an empty box.
_GUARDED = "/not_empty"
#: Relative to a coordinate, a few ulps of FP32: no rounding makes such a side zero.
_LEAST_SIDE = 2.0**-20


def divides_by_no_samples(e: Editor, node: gs.Node) -> bool:
    """Only an aligned box can be empty, and it has no samples only if its size says how many."""
    attrs = node.attrs
    aligned = attrs.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    averages = attrs.get("mode", "avg") == "avg" and not attrs.get("sampling_ratio")
    return e.opset >= 16 and aligned and averages and _GUARDED not in node.name


def zero_if_empty(e: Editor, node: gs.Node) -> gs.Tensor:
    """An empty box is pooled as a sliver, and its result replaced: TensorRT would give NaN."""
    x, boxes = (e.cast(tensor, np.float32) for tensor in node.inputs[:2])
    scale = float(node.attrs.get("spatial_scale", 1))
    low, high = e.slice(boxes, 1, 0, 2), e.slice(boxes, 1, 2, 4)
    least = e.op("Mul", e.op("Add", e.op("Abs", low), 1 / scale), _LEAST_SIDE)
    slivers = e.op("Concat", low, e.op("Max", high, e.op("Add", low, least)), axis=1)
    pooled = e.op("RoiAlign", x, slivers, node.inputs[2], **node.attrs)
    e.rename(pooled.inputs[0], pooled.inputs[0].name + _GUARDED)

    start, end = (e.op("Sub", e.op("Mul", corner, scale), 0.5) for corner in (low, high))
    shorter = e.along("ReduceMin", e.op("Sub", end, start), [1])
    # What becomes an integer stays FP32.
    cells = e.reshape(e.cast(e.op("Ceil", shorter), np.int32), -1, 1, 1, 1)
    result = e.op("Where", e.op("Greater", cells, np.int32(0)), pooled, 0.0)
    return e.cast(result, e.inferred.dtype(node.inputs[0]))


def has_too_many_boxes(e: Editor, node: gs.Node) -> bool:
    sizes = e.inferred[node.inputs[0]].dims[1:2] + e.inferred[node.inputs[1]].dims[2:]
    return any(isinstance(size, int) and size > MAX_CANDIDATES for size in sizes)


def shares_the_limit(e: Editor, node: gs.Node) -> bool:
    """Whether several classes may together have more candidates than are considered."""
    classes, boxes = e.inferred[node.inputs[1]].dims[1:] or (1, 1)
    if isinstance(classes, int) and isinstance(boxes, int):
        return classes > 1 and classes * boxes > MAX_CANDIDATES
    return classes != 1


def class_by_class(e: Editor, node: gs.Node) -> gs.Tensor:
    """Each class as an image of its own, since the limit is for each image."""
    boxes, scores, *limits = node.inputs
    batch, classes = (e.size(scores, axis) for axis in (0, 1))
    lists = e.op("Mul", batch, classes)
    copies = e.op("Expand", e.along("Unsqueeze", boxes, [1]), e.join(batch, classes, 1, 1))
    apart = e.reshape(copies, lists, -1, 4), e.reshape(scores, lists, 1, -1)
    kept = e.op("NonMaxSuppression", *apart, *limits, **node.attrs)
    row = e.slice(kept, 1, 0, 1)
    image = e.op("Div", row, classes)
    label = e.op("Sub", row, e.op("Mul", image, classes))
    return e.op("Concat", image, label, e.slice(kept, 1, 2, 3), axis=1)
