"""Other projects' deformable nodes as plugin nodes."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import partial
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform.operators.attributes import AttributeValue
from trt_deform.operators.deform_conv import DeformConv
from trt_deform.operators.limits import LimitError, NodeError
from trt_deform_export.graph.analysis.inputs import GUESSES, invented
from trt_deform_export.graph.analysis.shape_inference.inference import ShapeInference
from trt_deform_export.graph.ir.editor import Editor

from . import foreign_decompositions, reinterpret_offsets
from .foreign_node import Converter, ForeignNode

_GEOMETRY = ("stride", "padding", "dilation")
_OFFSET_GROUPS = ("deform_groups", "deformable_groups", "deformable_group")
SPARSE4D_OPS = ("MSDA", "DeformableAttentionAggrPlugin", "DeformableAggregationPlugin")
_SPARSE4D_V2_RANKS = [4, 2, 1, 4, 5]


def _conv(node: ForeignNode, inputs: dict[str, gs.Tensor], **attrs: AttributeValue) -> gs.Tensor:
    e = node.editor
    node.check_ranks(inputs, weight=4)
    inputs["weight"] = e.transpose(inputs["weight"], 0, 2, 3, 1)
    if reads_any_size(node.node):
        with suppress(LimitError, NodeError):  # `add` reports these
            if reinterpret_offsets.exceeds_output(e.inferred, inputs, conv := DeformConv.of(attrs)):
                inputs.update(reinterpret_offsets.reinterpret(e, inputs, conv))
    return node.add(nodes.CONV, inputs, **{"mask_mode": int("mask" in inputs), **attrs})


def _standard_conv(node: ForeignNode) -> gs.Tensor:
    inputs = node.inputs("x weight offset", "bias mask")
    if len(node.editor.inferred[inputs["x"]].dims) in (3, 5):
        raise ExportError("the plugin computes only two-dimensional convolutions")
    return _conv(
        node,
        inputs,
        stride=node.pair("strides", 1),
        padding=node.pair("pads", 0) if "pads" in node.node.attrs else [0] * 4,
        dilation=node.pair("dilations", 1),
        groups=node.number("group", 1),
        offset_groups=node.number("offset_group", 1),
    )


def _mmcv_conv(node: ForeignNode, roles: str = "x offset mask weight") -> gs.Tensor:
    return _conv(node, node.inputs(roles, "bias"), **_geometry(node))


def _geometry(node: ForeignNode) -> dict[str, AttributeValue]:
    return {
        "stride": node.pair("stride", 1),
        "padding": _even_padding(node) * 2,
        "dilation": node.pair("dilation", 1),
        "groups": node.number(node.spelling("groups", "group"), 1),
        "offset_groups": node.number(node.spelling(*_OFFSET_GROUPS), 1),
    }


def _even_padding(node: ForeignNode) -> list[int]:
    """(h, w). Of four values, mmdeploy writes h, h, w, w, and ONNX's own order is h, w, h, w."""
    pads = node.pair("padding", 0)
    if len(pads) != 4:
        return pads
    if pads[0::2] == pads[1::2]:
        return pads[0::2]
    if pads[:2] == pads[2:]:
        return pads[:2]
    raise ExportError(f"its padding {pads} is uneven, and it does not say which side is which")


def _centernet_conv(node: ForeignNode) -> gs.Tensor:
    """Many projects have a node of this name, and some spell it in ways of their own."""
    attrs = node.node.attrs
    numbers = all(isinstance(attrs.get(name, 1), (int, list)) for name in _GEOMETRY)
    if len(node.node.inputs) < 4 or "padding" not in attrs or not numbers:
        raise ExportError(
            "it is not CenterNet's, which takes x, offset, mask, weight and bias, and has "
            "numbers for stride, padding and dilation"
        )
    return _mmcv_conv(node)


def _named_plugin(node: ForeignNode) -> gs.Tensor:
    """tensorRT_Pro's node for any plugin. Its DCNv2 takes the offsets and the mask's logits as one.

    The layer's arguments are in `info`. Where that is empty, they are those of the only kernel.
    """
    e, attrs = node.editor, node.node.attrs
    if attrs.get("name") != "DCNv2":
        raise ExportError("it is no known deformable operator")
    try:
        info = {**json.loads(attrs.get("info", "").strip() or "{}")}
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ExportError("its info is no JSON object") from None
    inputs, others = node.inputs("x offset weight", "bias"), attrs.keys() - {"info"}
    node.check_ranks(inputs, weight=4)
    if "padding" not in info and e.inferred[inputs["weight"]].dims[2:] != (3, 3):
        raise ExportError("its info gives no padding, and its kernel is not 3x3")
    settings = {"padding": 1, **info, **{name: attrs[name] for name in others}}
    node.node = gs.Node(node.node.op, node.node.name, settings, domain=node.node.domain)
    return _conv(node, inputs, mask_mode=2, mask_sigmoid=1, **_geometry(node))


def _aggregate(roles: str, geometry: Sequence[str], scale: str, node: ForeignNode) -> gs.Tensor:
    inputs, groups = node.inputs(roles), node.number("group")
    shape = node.editor.inferred[inputs["x"]].shape
    channels = groups * node.number("group_channels")
    if shape and isinstance(shape[-1], int) and shape[-1] != channels:
        raise node.fault(f"x has {shape[-1]} channels, but its groups have {channels}")
    pairs = [[node.number(stem + axis) for axis in "hw"] for stem in geometry]
    return node.add(
        nodes.AGGREGATE,
        inputs,
        **dict(zip(("kernel", "stride", "padding", "dilation"), pairs)),
        groups=groups,
        offset_scale=float(node.number(scale)),
        remove_center=node.number("remove_center", 0),
        packed=int("mask" not in inputs),
    )


def _attention(node: ForeignNode) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("value shapes starts locations weights")
    node.check_ranks(inputs, value=4, shapes=2, locations=6, weights=5)
    locations, weights = inputs["locations"], inputs["weights"]
    levels = node.static("levels", (inputs["shapes"], 0), (locations, 3), (weights, 3))
    points = node.static("points", (locations, 4), (weights, 4))
    tables = inputs["shapes"], inputs.pop("starts")
    inputs["value"] = _contiguous(e, inputs["value"], *tables, levels)
    inputs["locations"] = e.reshape(locations, 0, 0, 0, -1, 2)
    inputs["weights"] = e.reshape(weights, 0, 0, 0, -1)
    return node.add(nodes.ATTN, inputs, points=[points] * levels)


def _contiguous(
    e: Editor, value: gs.Tensor, shapes: gs.Tensor, starts: gs.Tensor, levels: int
) -> gs.Tensor:
    """`value` with one level after another, as the plugin needs: a copy, if `starts` may differ."""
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


def _bevformer_attention(node: ForeignNode) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("value shapes reference locations weights")
    node.check_ranks(inputs, value=4, shapes=2, reference=4, locations=4, weights=4)
    levels = node.static("levels", (inputs["shapes"], 0))
    points = node.static("points", (inputs["weights"], 3)) // levels
    inputs["locations"] = e.reshape(inputs["locations"], 0, 0, 0, -1, 2)
    return node.add(nodes.ATTN, inputs, points=[points] * levels, reference_mode=1, softmax=1)


def _by_head(convert: Converter, node: ForeignNode) -> gs.Tensor:
    """For the nodes whose output is [N, Q, M, D]."""
    output, value = convert(node), node.node.inputs[0]
    return node.editor.reshape(output, 0, 0, *(node.editor.size(value, i) for i in (2, 3)))


def _sparse4d(node: ForeignNode) -> gs.Tensor:
    """The aggregation of Sparse4D's ports, which all take its Function's arguments."""
    if node.number("num_depths", 0):
        raise ExportError("it also samples a distribution of depths, which the plugin does not")
    editor, inputs = node.editor, node.inputs("features shapes starts locations weights")
    shapes = [editor.inferred[tensor].shape for tensor in inputs.values()]
    ranks = [None if shape is None else len(shape) for shape in shapes]
    if ranks[3] == 6:
        raise ExportError("its locations have six axes, as attention's do, and not Sparse4D's five")
    if ranks[1] == 2 and all(rank in (None, old) for rank, old in zip(ranks, _SPARSE4D_V2_RANKS)):
        inputs = _from_sparse4d_v2(editor, inputs)
    output = node.add(nodes.MULTIVIEW, inputs, gate=1)
    sizes, starts = (editor.inferred[inputs[role]].value for role in ("shapes", "starts"))
    pixels = editor.inferred[editor.size(inputs["features"], 1)].value
    if sizes is not None and starts is not None and pixels is not None:
        ends = starts + sizes.prod(2, np.int64)
        if (sizes < 1).any() or (starts < 0).any() or (ends > pixels).any():
            raise ExportError(f"its maps do not lie within the {pixels[0]} pixels of its features")
    return output


def _from_sparse4d_v2(e: Editor, inputs: dict[str, gs.Tensor]) -> dict[str, gs.Tensor]:
    """Features [N, cams, S, C], one table for all cameras, and no sum over points."""
    cameras, pixels, channels = (e.size(inputs["features"], axis) for axis in (1, 2, 3))
    numbers = e.op("Range", 0, e.along("Squeeze", cameras, [0]), 1)
    firsts = e.reshape(e.op("Mul", numbers, pixels), -1, 1)
    return {
        "features": e.reshape(inputs["features"], 0, -1, channels),
        "shapes": e.op("Expand", inputs["shapes"], e.join(cameras, 1, 1)),
        "starts": e.op("Add", firsts, e.cast(inputs["starts"], np.int64)),
        "locations": e.along("Unsqueeze", inputs["locations"], [2]),
        "weights": e.along("Unsqueeze", inputs["weights"], [2]),
    }


_DCN_V2: dict[str, Converter] = {
    "DCNv2": _centernet_conv,
    "DCNv2_2": _centernet_conv,
    "MMCVModulatedDeformConv2d": _mmcv_conv,
    "ModulatedDeformableConv2dTRT": _mmcv_conv,
    "ModulatedDeformableConv2dTRT2": _mmcv_conv,
    "ModulatedDeformConv2d": _mmcv_conv,
}
#: By op name alone: TensorRT ignores the domain, so files have all sorts.
DEFORMABLE: dict[str, Converter] = {
    **_DCN_V2,
    **dict.fromkeys(SPARSE4D_OPS, _sparse4d),
    "DeformConv": _standard_conv,
    "MMCVDeformConv2d": partial(_mmcv_conv, roles="x offset weight"),
    "TRTDCNv3": partial(
        _aggregate, "x offset mask", ("kernel_", "stride_", "pad_", "dilation_"), "offset_scale"
    ),
    "DCNv4_Plugin": partial(_aggregate, "x offset", "kspd", "offscale"),
    "MMCVMultiScaleDeformableAttention": _attention,
    "MultiScaleDeformableAttentionPlugin": _attention,
    "MultiscaleDeformableAttnPlugin_TRT": partial(_by_head, _attention),
    "MSDAPlugin": partial(_by_head, _attention),
    "MultiScaleDeformableAttnTRT": partial(_by_head, _bevformer_attention),
    "MultiScaleDeformableAttnTRT2": partial(_by_head, _bevformer_attention),
}
_CONVERTERS = {**DEFORMABLE, **foreign_decompositions.CONVERTERS, "Plugin": _named_plugin}
OPS = frozenset(_CONVERTERS)


def reads_any_size(node: gs.Node) -> bool:
    """Whether it is a DCNv2 whose kernel takes offsets larger than its output."""
    return node.op in _DCN_V2 and "padding" in node.attrs


def convert(editor: Editor, node: gs.Node) -> None:
    """Replace one of OPS. ExportError gives the reason why a valid node has to stay."""
    with editor.naming(node.name):
        result = _CONVERTERS[node.op](source := ForeignNode(editor, node))
        source.check_all_read()
        editor.replace(node.outputs[0], result)
