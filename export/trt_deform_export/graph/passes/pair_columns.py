"""Running a thin stem, such as DLA's, on pairs of columns.

A tensor-core convolution computes at least 32 channels, and loads its input for each pixel. With
two neighbouring pixels as one of twice the channels, it has half the pixels. The stem's first
convolution makes the pairs and its strided last one ends them, so nothing is copied.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, is_pinned

_MOST_CHANNELS = 16
_LEAST_PIXELS = 128 * 128
_POINTWISE = op_families.ARITHMETIC | names("Clip HardSigmoid HardSwish LeakyRelu Relu Sigmoid")


def pair_columns(e: Editor) -> None:
    seen: set[int] = set()
    stems = [_stem(e, conv, seen) for conv in e.find("Conv") if id(conv) not in seen]
    for stem in filter(None, stems):
        for conv in stem:
            _pair(e, conv, reads=1 if conv is stem[0] else 2, writes=2 if _is_thin(e, conv) else 1)
    if any(stems):
        e.refresh()


def _stem(e: Editor, first: gs.Node, seen: set[int]) -> list[gs.Node]:
    """The convolutions from `first` on, if every path from it ends in one that halves the map."""
    if not _is_thin(e, first):
        return []
    convs, maps = [first], [first.outputs[0]]
    pointwise: dict[int, gs.Node] = {}
    for tensor in maps:
        if e.is_output(tensor):
            return []
        for node in tensor.outputs:
            if node.op in _POINTWISE and _is_plain(e, node):
                if id(node) not in pointwise:
                    pointwise[id(node)] = node
                    maps.append(node.outputs[0])
            elif _is_thin(e, node):
                seen.add(id(node))
                convs.append(node)
                maps.append(node.outputs[0])
            elif _strides(e, node) == (2, 2):
                convs.append(node)
            else:
                return []
    shapes = {tensor.name: e.inferred[tensor].shape for tensor in maps}
    whole = all(
        shapes.get(x.name) == e.inferred[node.outputs[0]].shape or _is_scalar(x)
        for node in pointwise.values()
        for x in node.inputs
    )
    return convs if whole else []


def _is_plain(e: Editor, node: gs.Node) -> bool:
    return not (node.domain or is_pinned(node) or e.is_nested(node))


def _is_scalar(x: gs.Tensor) -> bool:
    return x.is_empty() or (isinstance(x, gs.Constant) and x.values.size == 1)


def _strides(e: Editor, node: gs.Node) -> tuple[int, ...] | None:
    """Those of an ordinary 2-D convolution."""
    if node.op != "Conv" or not _is_plain(e, node):
        return None
    attrs, constant = node.attrs, all(isinstance(each, gs.Constant) for each in node.inputs[1:])
    dense = {attrs.get("group", 1), *attrs.get("dilations", ())} == {1}
    if not (constant and dense) or attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    return tuple(attrs.get("strides", (1, 1))) if len(node.inputs[1].shape) == 4 else None


def _is_thin(e: Editor, node: gs.Node) -> bool:
    if _strides(e, node) != (1, 1) or node.inputs[1].shape[0] > _MOST_CHANNELS:
        return False
    size = [n for n in e.inferred[node.outputs[0]].dims[2:] if isinstance(n, int)]
    return len(size) == 2 and size[1] % 2 == 0 and math.prod(size) >= _LEAST_PIXELS


def _pair(e: Editor, conv: gs.Node, reads: int, writes: int) -> None:
    """`reads` and `writes` are the columns in a pixel of its input and of its output."""
    x, weight, *bias = conv.inputs
    outputs, inputs, height, taps = weight.shape
    top, left, bottom, _ = conv.attrs.get("pads", [0] * 4)
    down, across = conv.attrs.get("strides", (1, 1))
    before, after = (e.inferred[tensor].numbers[-1] for tensor in (x, conv.outputs[0]))

    stride, start = across * writes // reads, -(-left // reads)
    columns = start * reads - left + across * np.arange(writes)[:, None] + np.arange(taps)
    width = int(columns.max()) // reads + 1
    end = max((after // writes - 1) * stride + width - start - before // reads, 0)
    # Taps of zero keep the padding even, for which TensorRT has the most kernels.
    width, end = width + max(start - end, 0), max(start, end)

    filters = np.zeros((writes, outputs, reads, inputs, height, width), weight.dtype)
    for (column, tap), place in np.ndenumerate(columns):
        filters[column, :, place % reads, ..., place // reads] = weight.values[..., tap]
    filters = filters.reshape(writes * outputs, reads * inputs, height, width)
    biases = [e.constant(np.tile(each.values, writes), each.name) for each in bias]
    conv.inputs = [x, e.constant(filters, weight.name), *biases]
    conv.attrs.update(
        kernel_shape=[height, width], pads=[top, start, bottom, end], strides=[down, stride]
    )
