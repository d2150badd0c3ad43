"""Other projects' deformable nodes as plugin nodes."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.operators import nodes
from trt_deform.operators.attributes import AttributeValue
from trt_deform_export.graph.core.contracts import add_plugin
from trt_deform_export.graph.core.editor import Editor
from trt_deform_export.graph.core.storage import DAMAGED_REMEDY


class _Node:
    """A foreign node, whose attributes and inputs are checked as they are read."""

    def __init__(self, editor: Editor, node: gs.Node) -> None:
        self.editor, self.node = editor, node

    def fault(self, text: str) -> InputError:
        return InputError(f"The {describe(self.node)} is not valid: {text}.", DAMAGED_REMEDY)

    def inputs(self, required: str, optional: str = "") -> dict[str, gs.Tensor]:
        """By role. Some exporters write a missing input as an empty tensor."""
        roles, needed = f"{required} {optional}".split(), required.split()
        found = {
            role: tensor
            for role, tensor in zip(roles, self.node.inputs)
            if tensor.name and (role in needed or self.editor.facts[tensor].shape != (0,))
        }
        if len(self.node.inputs) > len(roles) or not set(needed) <= set(found):
            raise self.fault(f"its inputs must be {', '.join(roles)}; got {len(self.node.inputs)}")
        if len(self.node.outputs) != 1:
            raise self.fault(f"it must have one output, and has {len(self.node.outputs)}")
        return found

    def number(self, name: str, default: int | None = None) -> float:
        value = self.node.attrs.get(name, default)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, (int, float)):
            raise self.fault(f"{name} must be a number, got {value!r}")
        return value

    def pair(self, name: str, default: int) -> list[int]:
        value = self.node.attrs.get(name, default)
        value = value if isinstance(value, list) else [value]
        return value * 2 if len(value) == 1 else value

    def rank(self, role: str, tensor: gs.Tensor, rank: int) -> None:
        shape = self.editor.facts[tensor].shape
        if shape is not None and len(shape) != rank:
            raise self.fault(f"{role} must have {rank} axes, got {len(shape)}")

    def static(self, what: str, *places: tuple[gs.Tensor, int]) -> int:
        """The first of these sizes that is static."""
        for tensor, axis in places:
            shape = self.editor.facts[tensor].shape
            if shape and isinstance(size := shape[axis], int):
                if size < 1:
                    raise self.fault(f"the number of {what} is {size}")
                if size > 1 << 16:  # not even worth listing for the spec to refuse
                    raise ExportError(f"it is beyond the plugin's limits: {size} {what}")
                return size
        raise ExportError(f"its number of {what} is not static")

    def add(self, op: str, inputs: dict[str, gs.Tensor], **attrs: AttributeValue) -> gs.Tensor:
        return add_plugin(self.editor, op, inputs, describe(self.node), **attrs).output

    def conv(self, inputs: dict[str, gs.Tensor], **attrs: AttributeValue) -> gs.Tensor:
        self.rank("weight", inputs["weight"], 4)
        inputs["weight"] = self.editor.transpose(inputs["weight"], 0, 2, 3, 1)
        return self.add(nodes.CONV, inputs, mask_mode=int("mask" in inputs), **attrs)


_Converter = Callable[[_Node], gs.Tensor]


def _standard_conv(node: _Node) -> gs.Tensor:
    inputs = node.inputs("x weight offset", "bias mask")
    if len(node.editor.facts[inputs["x"]].shape or ()) in (3, 5):
        raise ExportError("the plugin computes only two-dimensional convolutions")
    return node.conv(
        inputs,
        stride=node.pair("strides", 1),
        padding=node.node.attrs.get("pads", [0] * 4),
        dilation=node.pair("dilations", 1),
        groups=node.number("group", 1),
        offset_groups=node.number("offset_group", 1),
    )


def _mmcv_conv(
    roles: str, groups: str = "groups", offset_groups: str = "deform_groups"
) -> _Converter:
    def convert(node: _Node) -> gs.Tensor:
        pads = node.pair("padding", 0)
        return node.conv(
            node.inputs(roles, "bias"),
            stride=node.pair("stride", 1),
            # Four values are top, bottom, left, right.
            padding=pads * 2 if len(pads) == 2 else pads[0::2] + pads[1::2],
            dilation=node.pair("dilation", 1),
            groups=node.number(groups, 1),
            offset_groups=node.number(offset_groups, 1),
        )

    return convert


def _aggregate(roles: str, geometry: Sequence[str], scale: str) -> _Converter:
    def convert(node: _Node) -> gs.Tensor:
        inputs, groups = node.inputs(roles), node.number("group")
        shape = node.editor.facts[inputs["x"]].shape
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

    return convert


def _attention(node: _Node) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("value shapes starts locations weights")
    for role, rank in (("value", 4), ("shapes", 2), ("locations", 6), ("weights", 5)):
        node.rank(role, inputs[role], rank)
    locations, weights = inputs["locations"], inputs["weights"]
    levels = node.static("levels", (inputs["shapes"], 0), (locations, 3), (weights, 3))
    points = node.static("points", (locations, 4), (weights, 4))
    sizes, starts = e.facts[inputs["shapes"]].value, e.facts[inputs.pop("starts")].value
    if sizes is not None and starts is not None:
        areas = sizes.prod(1)
        if not np.array_equal(starts.ravel(), areas.cumsum() - areas):
            raise ExportError("its levels do not follow one another in value")
    inputs["locations"] = e.reshape(locations, 0, 0, 0, -1, 2)
    inputs["weights"] = e.reshape(weights, 0, 0, 0, -1)
    return node.add(nodes.ATTN, inputs, points=[points] * levels)


def _bevformer_attention(node: _Node) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("value shapes reference locations weights")
    for role, tensor in inputs.items():
        node.rank(role, tensor, 2 if role == "shapes" else 4)
    levels = node.static("levels", (inputs["shapes"], 0))
    points = node.static("points", (inputs["weights"], 3)) // levels
    inputs["locations"] = e.reshape(inputs["locations"], 0, 0, 0, -1, 2)
    return node.add(nodes.ATTN, inputs, points=[points] * levels, reference_mode=1, softmax=1)


def _by_head(convert: _Converter) -> _Converter:
    """For the nodes whose output is [N, Q, M, D]."""

    def split(node: _Node) -> gs.Tensor:
        output, value = convert(node), node.node.inputs[0]
        return node.editor.reshape(output, 0, 0, *(node.editor.size(value, i) for i in (2, 3)))

    return split


_MODULATED = "x offset mask weight"
#: By op name alone: TensorRT ignores the domain, so files have all sorts.
_CONVERTERS: dict[str, _Converter] = {
    "DeformConv": _standard_conv,
    "MMCVDeformConv2d": _mmcv_conv("x offset weight"),
    "MMCVModulatedDeformConv2d": _mmcv_conv(_MODULATED),
    "ModulatedDeformableConv2dTRT": _mmcv_conv(_MODULATED),
    "ModulatedDeformableConv2dTRT2": _mmcv_conv(_MODULATED),
    "ModulatedDeformConv2d": _mmcv_conv(_MODULATED, "group", "deformable_group"),
    "TRTDCNv3": _aggregate(
        "x offset mask", ("kernel_", "stride_", "pad_", "dilation_"), "offset_scale"
    ),
    "DCNv4_Plugin": _aggregate("x offset", "kspd", "offscale"),
    "MMCVMultiScaleDeformableAttention": _attention,
    "MultiScaleDeformableAttentionPlugin": _attention,
    "MultiscaleDeformableAttnPlugin_TRT": _by_head(_attention),
    "MultiScaleDeformableAttnTRT": _by_head(_bevformer_attention),
    "MultiScaleDeformableAttnTRT2": _by_head(_bevformer_attention),
}
OPS = frozenset(_CONVERTERS)


def describe(node: gs.Node) -> str:
    return f"{'::'.join(filter(None, (node.domain, node.op)))} node {node.name!r}"


def convert(editor: Editor, node: gs.Node) -> None:
    """Replace one of OPS. ExportError gives the reason why a valid node has to stay."""
    with editor.naming(node.name):
        editor.replace(node.outputs[0], _CONVERTERS[node.op](_Node(editor, node)))
