"""Computing CenterNet's size and shift heads at its heat map's peaks, and not at every cell.

One decoding node finds the peaks. A head's wide convolution becomes a deformable one that makes a
single row, with offsets that move each column to a peak. A second decoding node makes the boxes.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform.operators import nodes
from trt_deform.operators.decode import HEADS, Decode
from trt_deform.operators.limits import MAX_CHANNELS, MAX_STEP, MAX_TAPS
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, unpinned
from trt_deform_export.graph.ir.plugin_nodes import add_operator, add_plugin
from trt_deform_export.graph.precision.fp32_pins import set_pins

#: With fewer multiply-adds to save in an image, the further launches cost as much.
LEAST_SAVED = 2e9
_CELL_WISE = names("Abs Add Cast Clip Div Exp LeakyRelu Mul Relu Sigmoid Softplus Sub Tanh")
_F32 = np.float32


def decoded(
    e: Editor, spec: Decode, parts: list[gs.Tensor], placement: gs.Tensor
) -> list[gs.Tensor]:
    """The decoding node's five outputs: from that node alone, unless this way is quicker."""
    heat, *maps = parts
    sides = tuple(side for side in e.inferred[heat].dims[2:] if isinstance(side, int))
    heads = [_head(e, tensor) for tensor in maps]
    if not _pays(spec, sides, heads):
        return list(add_operator(e, spec, [*parts, placement]).node.outputs)

    with e.naming("detector/peaks"):
        no_sizes = e.op("Expand", np.zeros((1, 1, 1, 1), _F32), e.join(e.size(heat, 0), 2, *sides))
        finder = replace(spec, parts=2, size=sides, masked=0, clip=0)
        points, scores, labels, _, rows = add_operator(e, finder, [heat, no_sizes]).node.outputs
        earlier = len(e.graph.nodes)
        centres = e.reshape(e.transpose(e.slice(points, 2, 0, 2), 0, 2, 1), 0, 2, 1, -1)
        set_pins(e, e.graph.nodes[earlier:])
        made: dict[tuple[int, ...], gs.Tensor] = {}
        size, *shift = [_at(e, head, centres, sides, spec.max_detections, made) for head in heads]

        earlier = len(e.graph.nodes)
        if shift:
            centres = e.op("Add", e.op("Sub", centres, 0.5), e.cast(shift[0], _F32))
        ranks = [e.reshape(e.cast(each, _F32), 0, 1, 1, -1) for each in (scores, labels)]
        table = e.op("Concat", centres, e.cast(size, _F32), *ranks, axis=1)
        units = np.array([*sides[::-1] * 2, 1, 1], _F32)[:, None]
        table = e.op("Div", e.reshape(table, 0, 6, -1), units)
        set_pins(e, e.graph.nodes[earlier:])
        head = HEADS.index("detr-end2end")
        maker = replace(spec, head=head, parts=1, transposed=1, logits=0)
        # The table is sorted already, so its rows stay in the order of the peaks.
        return [*add_operator(e, maker, [table, placement]).node.outputs[:-1], rows]


def _pays(spec: Decode, sides: tuple[int, ...], heads: list[list[gs.Node]]) -> bool:
    """NMS needs every peak's box. The limit keeps strides in range, and offsets exact in FP16."""
    if spec.kind != "centernet" or spec.iou < 1 or len(sides) != 2 or not all(heads):
        return False
    weights = sum(n.inputs[1].values.size for head in heads for n in head if n.op == "Conv")
    saved: int = weights * (math.prod(sides) - spec.max_detections)
    return saved >= LEAST_SAVED and max(*sides, spec.max_detections) <= MAX_STEP


def _head(e: Editor, tensor: gs.Tensor) -> list[gs.Node]:
    """In order, a convolution and the nodes of single cells that make `tensor` from it alone."""
    head: list[gs.Node] = []
    while (node := made_by(tensor, "Conv", *_CELL_WISE)) and len(tensor.outputs) <= 1:
        tensor, *others = node.inputs
        if not all(isinstance(other, gs.Constant) for other in others):
            break
        head.insert(0, node)
        if node.op != "Conv":
            if any(math.prod(other.shape[-2:]) > 1 for other in others):
                break
        elif not _is_plain(e, node):
            break
        elif math.prod(others[0].shape[2:]) > 1:
            return [] if is_pinned(node) else head
    return []


def _is_plain(e: Editor, conv: gs.Node) -> bool:
    """Whether it keeps its map's size, and the plugin can do the same."""
    before, after = (e.inferred[tensor].dims for tensor in (conv.inputs[0], conv.outputs[0]))
    shape, attrs = conv.inputs[1].shape, conv.attrs
    fits = len(shape) == 4 and max(shape[:2]) <= MAX_CHANNELS and math.prod(shape[2:]) <= MAX_TAPS
    usual = attrs.get("group", 1) == 1 and attrs.get("auto_pad", "NOTSET") == "NOTSET"
    dense = max(attrs.get("strides", [1])) == 1 and before[2:] == after[2:]
    return fits and usual and dense


def _at(
    e: Editor,
    head: list[gs.Node],
    centres: gs.Tensor,
    sides: tuple[int, ...],
    count: int,
    made: dict[tuple[int, ...], gs.Tensor],
) -> gs.Tensor:
    """What the head gives for `count` cells, as [N, C, 1, count]. `made` has offsets to share."""
    conv, *rest = head
    x, weight, *bias = conv.inputs
    (height, width), kernel = sides, tuple(weight.shape[2:])
    step = -(-width // count)
    if kernel not in made:
        earlier, taps = len(e.graph.nodes), math.prod(kernel)
        grid = np.tile([np.zeros(count), step * np.arange(count)], (taps, 1))[:, None] + 0.5
        made[kernel] = e.op("Sub", e.op("Gather", centres, [1, 0] * taps, axis=1), _F32(grid))
        set_pins(e, e.graph.nodes[earlier:])
    top, left, bottom, right = conv.attrs.get("pads", [0] * 4)
    relu = bool(rest) and rest[0].op == "Relu"
    with e.naming(conv.name):
        filters = e.constant(weight.values.transpose(0, 2, 3, 1), weight.name)
        result = add_plugin(
            e,
            nodes.CONV,
            dict(zip(("x", "offset", "weight", "bias"), (x, made[kernel], filters, *bias))),
            stride=(height, step),
            padding=(top, left, bottom, right + max((count - 1) * step + 1 - width, 0)),
            dilation=tuple(conv.attrs.get("dilations", (1, 1))),
            mask_mode=0,
            relu=int(relu),
        ).output
    for node in rest[relu:]:
        with e.naming(unpinned(node.name)):
            result = e.op(node.op, result, *node.inputs[1:], **node.attrs)
        set_pins(e, result.inputs if is_pinned(node) else [])
    return result
