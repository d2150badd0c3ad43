"""Decomposing other projects' plugin nodes that need no plugin: standard ops compute the same."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform_export.graph.ir.editor import Editor

from .foreign_node import Converter, ForeignNode
from .inverse import inverse

_F32 = np.float32
_PADDINGS = ("zeros", "border", "reflection")


def _sampled(e: Editor, x: gs.Tensor, grid: gs.Tensor, **attrs: str | int) -> gs.Tensor:
    """In FP32, since GridSample takes one type for its data and its grid."""
    result = e.op("GridSample", e.cast(x, _F32), grid, domain="", **attrs)
    return e.cast(result, e.inferred[x].dtype or _F32)


def _mode(node: ForeignNode, name: str) -> str:
    old = node.editor.opset < 20
    return node.choice(name, ("bi" * old + "linear", "nearest", "bi" * old + "cubic"))


def _sampler(to_grid: Callable[[Editor, gs.Tensor], gs.Tensor]) -> Converter:
    def convert(node: ForeignNode) -> gs.Tensor:
        e, inputs = node.editor, node.inputs("x grid")
        if any(len(e.inferred[tensor].dims) == 5 for tensor in inputs.values()):
            raise ExportError("it samples a volume, which TensorRT's GridSample cannot")
        for role, tensor in inputs.items():
            node.rank(role, tensor, 4)
        attrs: dict[str, str | int] = {
            "mode": _mode(node, "interpolation_mode"),
            "padding_mode": node.choice("padding_mode", _PADDINGS),
            "align_corners": int(bool(node.number("align_corners", 0))),
        }
        grid = to_grid(e, e.cast(inputs["grid"], _F32))
        if isinstance(last := (e.inferred[grid].dims or [2])[-1], int) and last != 2:
            raise node.fault(f"its grid must hold pairs, and holds {last} values for each point")
        return _sampled(e, inputs["x"], grid, **attrs)

    return convert


def _bevformer_grid(e: Editor, grid: gs.Tensor) -> gs.Tensor:
    """It is [N, 2, H, W], and runs from -10 to 10."""
    return e.op("Div", e.transpose(grid, 0, 2, 3, 1), 10.0)


def _rotate(node: ForeignNode) -> gs.Tensor:
    """An image [C, H, W], turned anticlockwise by degrees around (x, y) in pixels."""
    e, inputs = node.editor, node.inputs("image angle center")
    image, mode = inputs["image"], _mode(node, "interpolation")
    node.rank("image", image, 3)
    for role, count in (("angle", 1), ("center", 2)):
        if (info := e.inferred[inputs[role]]).static and info.count != count:
            raise node.fault(f"the size of {role} must be {count}, got {info.count}")
    angle = e.op("Mul", e.reshape(e.cast(inputs["angle"], _F32), 1, 1, 1, 1), math.pi / 180)
    centre = e.reshape(e.cast(inputs["center"], _F32), 1, 1, 1, 2)
    cos, sin = e.op("Cos", angle), e.op("Sin", angle)
    height, width = e.size(image, 1), e.size(image, 2)

    def along(size: gs.Tensor, part: int, *shape: int) -> gs.Tensor:
        """The pixels' centres, from the centre of rotation."""
        line = e.cast(e.op("Range", 0, e.op("Gather", size, 0), 1), _F32)
        line = e.reshape(e.op("Add", line, 0.5), *shape)
        return e.op("Sub", line, e.slice(centre, 3, part, part + 1))

    across = e.op("Mul", along(width, 0, 1, 1, -1, 1), e.op("Concat", cos, sin, axis=3))
    down = e.op("Mul", along(height, 1, 1, -1, 1, 1), e.op("Concat", e.op("Neg", sin), cos, axis=3))
    places = e.op("Add", e.op("Add", across, centre), down)
    scale = e.op("Div", 2.0, e.cast(e.join(width, height), _F32))
    grid = e.op("Sub", e.op("Mul", places, scale), 1.0)
    return e.along("Squeeze", _sampled(e, e.along("Unsqueeze", image, [0]), grid, mode=mode), [0])


def _instance_norm(node: ForeignNode) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("x scale bias")
    dtype = e.inferred[inputs["x"]].dtype or _F32
    operands = [e.cast(tensor, dtype) for tensor in inputs.values()]
    return e.op("InstanceNormalization", *operands, epsilon=float(node.number("epsilon", 1e-5)))


#: These become a GridSample, which needs opset 16.
SAMPLERS: dict[str, Converter] = {
    "grid_sampler": _sampler(lambda _, grid: grid),
    "GridSampler2DTRT": _sampler(_bevformer_grid),
    "GridSampler2DTRT2": _sampler(_bevformer_grid),
    "RotatePlugin": _rotate,
    "RotateTRT": _rotate,
    "RotateTRT2": _rotate,
}
CONVERTERS: dict[str, Converter] = {
    **SAMPLERS,
    "InversePlugin": inverse,
    "InverseTRT": inverse,
    "TRTInstanceNormalization": _instance_norm,
}
