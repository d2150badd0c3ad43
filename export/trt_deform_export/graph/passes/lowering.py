"""Plugin nodes as standard ONNX, in the usual GridSample formulation.

Coordinates are FP32, and so is GridSample, which takes one type for its data and its grid.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import Callable, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import DTypeLike

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform.operators.arithmetic import LEAKY_RELU, SILU
from trt_deform.operators.deform_aggregate import DeformAggregate
from trt_deform.operators.deform_attn import DeformAttn
from trt_deform.operators.deform_conv import DeformConv
from trt_deform.operators.deform_multiview import DeformMultiview
from trt_deform.operators.dense_attn import DenseAttn
from trt_deform.operators.int8 import DeformAttnInt8, DeformConvInt8, unpacked
from trt_deform.operators.norm import GroupNorm, LayerNorm
from trt_deform.operators.upsample import Upsample
from trt_deform_export.graph.ir.dead_code import all_nodes
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins

from .lower_chain import lower_chain, standardised
from .lower_decode import lower_decode
from .lower_frame import lower_frame
from .lower_rows import lower_flatten_maps, lower_gather_rows
from .normalize_qdq import pair, quantizer
from .opsets import raised

#: The first opset with GridSample.
OPSET = 16
_F32 = np.float32


def opened(model: onnx.ModelProto) -> Editor:
    """The model at an opset in which its plugin nodes can be lowered."""
    if any(node.domain == nodes.DOMAIN for node in model.graph.node):
        model = raised(model, OPSET)
    return Editor(model)


def lower_plugins(editor: Editor, *ops: str) -> None:
    """All of them, or those of some types."""
    for plugin in plugins(editor, *ops):
        with editor.naming(plugin.scope):
            made = _RULES[plugin.node.op](editor, plugin, plugin.operator)
        for output, result in zip(
            [*plugin.node.outputs], made if isinstance(made, list) else [made]
        ):
            # The result keeps the plugin output's name, by which a layer's values are looked up.
            name, is_output = output.name, editor.is_output(output)
            editor.replace(output, result)
            if not is_output:
                output.name, result.name = editor.name(name), name
    editor.tidy()
    for node in all_nodes(editor.graph):
        if node.domain == nodes.DOMAIN and not ops:
            raise ExportError(
                f"The {node.op} node {node.name!r} cannot be lowered inside an If or a Loop.",
                "Export the model without control flow around its deformable layers.",
            )


def _conv(e: Editor, plugin: Plugin, a: DeformConv) -> gs.Tensor:
    x, weight = plugin.inputs["x"], plugin.inputs["weight"]
    return _convolved(e, plugin, a, _columns(e, plugin, a, x, plugin.dtype), weight, plugin.dtype)


def _conv_int8(e: Editor, plugin: Plugin, a: DeformConvInt8) -> gs.Tensor:
    words, scales = (e.inferred[plugin.inputs[role]].value for role in ("weight", "weight_scale"))
    if words is None or scales is None:
        raise ExportError(
            f"The weights of the INT8 node {plugin.node.name!r} are not constant.",
            "Write it again with trt-deform quantize.",
        )
    weight = e.constant(unpacked(words) * scales[:, None, None, None])
    x = quantizer(e, "DequantizeLinear", plugin.inputs["x"], a.input_scale)
    columns = pair(e, _columns(e, plugin, a, x, _F32), a.input_scale)
    result = _convolved(e, plugin, a, columns, weight, _F32)
    return quantizer(e, "QuantizeLinear", result, a.output_scale)


def _columns(e: Editor, plugin: Plugin, a: DeformConv, x: gs.Tensor, dtype: DTypeLike) -> gs.Tensor:
    """The masked samples, as [N, C·K, Ho, Wo]."""
    offset, weight, mask = (
        plugin.inputs["offset"],
        plugin.inputs["weight"],
        plugin.inputs.get("mask"),
    )
    groups, kernel = a.offset_groups, [e.size(weight, 1), e.size(weight, 2)]
    taps = e.op("Mul", *kernel)
    out_size = [e.size(offset, 2), e.size(offset, 3)]
    if a.mask_mode == 2:
        middle = e.op("Mul", taps, [2 * groups])
        mask = e.slice(offset, 1, middle, e.size(offset, 1))
        offset = e.slice(offset, 1, 0, middle)

    pairs = e.reshape(e.cast(offset, _F32), -1, *kernel, 2, *out_size)
    pairs = e.op("Gather", e.transpose(pairs, 0, 1, 2, 4, 5, 3), [1, 0], axis=5)
    tap_places = _pixel_grid(e, kernel, a.dilation, (0, 0))
    origins = _pixel_grid(e, out_size, a.stride, [-pad for pad in a.padding[:2]])
    places = e.op("Add", pairs, e.op("Add", e.reshape(tap_places, 0, 0, 1, 1, 2), origins))
    places = e.reshape(places, 0, taps, -1, 2)  # [N·G, K, Ho·Wo, 2]

    size = [e.size(x, 2), e.size(x, 3)]
    maps = e.reshape(x, -1, e.op("Div", e.size(x, 1), [groups]), *size)
    columns = _sample(e, maps, _normalised(e, places, size), dtype)
    if mask is not None:
        mask = e.op("Sigmoid", mask) if a.mask_sigmoid else mask
        if isinstance(a, DeformConvInt8) and not a.mask_sigmoid:
            mask = e.op("Clip", e.cast(mask, _F32), 0.0, 1.0)
        mask = e.reshape(e.cast(mask, dtype), -1, 1, taps, e.op("Mul", *out_size))
        columns = e.op("Mul", columns, mask)
    return e.reshape(columns, -1, e.op("Mul", e.size(x, 1), taps), *out_size)


def _convolved(
    e: Editor,
    plugin: Plugin,
    a: DeformConv,
    columns: gs.Tensor,
    weight: gs.Tensor,
    dtype: DTypeLike,
) -> gs.Tensor:
    filters = [e.reshape(e.transpose(weight, 0, 3, 1, 2), 0, -1, 1, 1)]
    if "bias" in plugin.inputs:
        filters.append(e.cast(plugin.inputs["bias"], dtype))
    return _activated(e, e.op("Conv", columns, *filters, group=a.groups, kernel_shape=[1, 1]), a)


def _activated(e: Editor, x: gs.Tensor, a: DeformConv | GroupNorm) -> gs.Tensor:
    if a.relu == SILU:
        return e.op("Mul", x, e.op("Sigmoid", x))
    if a.relu == LEAKY_RELU:
        return e.op("LeakyRelu", x, alpha=a.slope)
    return e.op("Relu", x) if a.relu else x


def _layer_norm(e: Editor, plugin: Plugin, a: LayerNorm) -> gs.Tensor:
    x = plugin.inputs["x"]
    rows = e.op("Add", x, plugin.inputs["residual"]) if a.residual else x
    return _scaled(e, plugin, standardised(e, rows, [-1], a.epsilon), -1)


def _group_norm(e: Editor, plugin: Plugin, a: GroupNorm) -> gs.Tensor:
    x = plugin.inputs["x"]
    rows = e.reshape(x, 0, e.op("Div", e.size(x, 1), [a.group_size]), -1)
    maps = e.op("Reshape", standardised(e, rows, [-1], a.epsilon), e.op("Shape", x))
    return _activated(e, _scaled(e, plugin, maps, -1, 1, 1), a)


def _scaled(e: Editor, plugin: Plugin, x: gs.Tensor, *shape: int) -> gs.Tensor:
    for op, role in (("Mul", "scale"), ("Add", "bias")):
        x = e.op(op, x, e.reshape(e.cast(plugin.inputs[role], plugin.dtype), *shape))
    return x


def _dense_attn(e: Editor, plugin: Plugin, a: DenseAttn) -> gs.Tensor:
    query, value = (e.transpose(plugin.inputs[role], 0, 2, 1, 3) for role in ("query", "value"))
    if a.scale != 1:
        query = e.op("Mul", query, np.array(a.scale, plugin.dtype))
    scores = e.op("MatMul", query, e.transpose(plugin.inputs["key"], 0, 2, 3, 1))
    return e.transpose(e.op("MatMul", e.op("Softmax", scores, axis=3), value), 0, 2, 1, 3)


def _upsample(e: Editor, plugin: Plugin, a: Upsample) -> gs.Tensor:
    x, residual, weight = plugin.inputs.values()
    if not e.inferred[weight].static:
        raise ExportError(
            f"The weights of the node {plugin.node.name!r} have no fixed shape.",
            "Export the model again.",
        )
    *kernel, channels = e.inferred[weight].numbers
    filters = e.reshape(e.transpose(weight, 2, 0, 1), channels, 1, *kernel)
    pads, strides = list(a.padding) * 2, list(a.stride)
    larger = e.op(
        "ConvTranspose", x, filters, group=channels, kernel_shape=kernel, pads=pads, strides=strides
    )
    return e.op("Add", larger, residual)


def _aggregate(e: Editor, plugin: Plugin, a: DeformAggregate) -> gs.Tensor:
    x, offset = plugin.inputs["x"], plugin.inputs["offset"]
    if a.channels_first:
        x, offset = (e.transpose(tensor, 0, 2, 3, 1) for tensor in (x, offset))
    (kh, kw), (dh, dw), groups = a.kernel, a.dilation, a.groups
    centre = np.array([dw * (kw - 1) // 2, dh * (kh - 1) // 2])
    taps = np.stack(np.meshgrid(np.arange(kw) * dw, np.arange(kh) * dh, indexing="ij"), -1)
    taps = np.delete(taps.reshape(-1, 2), [kh * kw // 2] * a.remove_center, 0)
    count, out_size = len(taps), [e.size(offset, 1), e.size(offset, 2)]
    if a.packed:
        blocks = e.reshape(e.slice(offset, 3, 0, 3 * groups * count), 0, 0, 0, groups, 3 * count)
        offset, mask = e.slice(blocks, 4, 0, 2 * count), e.slice(blocks, 4, 2 * count, 3 * count)
    else:
        mask = plugin.inputs["mask"]
    mask = e.reshape(mask, 0, -1, groups, count)
    mask = e.op("Softmax", mask, axis=3) if a.softmax else mask

    scale = _F32(a.offset_scale)
    pairs = e.op("Mul", e.reshape(e.cast(offset, _F32), 0, -1, groups, count, 2), scale)
    origins = _pixel_grid(e, out_size, a.stride, [-pad for pad in a.padding])
    tap_places = (centre + scale * (taps - centre)).astype(_F32)
    places = e.op("Add", pairs, e.op("Add", e.reshape(origins, -1, 1, 1, 2), tap_places))
    size = [e.size(x, 1), e.size(x, 2)]
    grid = _heads_first(e, _normalised(e, places, size), count)
    maps = e.reshape(e.transpose(x, 0, 3, 1, 2), -1, e.op("Div", e.size(x, 3), [groups]), *size)
    total = _weighted_sum(e, _sample(e, maps, grid, plugin.dtype), mask, plugin.dtype)
    result = e.reshape(total, -1, e.size(x, 3), *out_size)
    return result if a.channels_first else e.transpose(result, 0, 2, 3, 1)


def _attn(e: Editor, plugin: Plugin, a: DeformAttn) -> gs.Tensor:
    return _attended(e, plugin, a, plugin.inputs["value"], plugin.dtype)


def _attn_int8(e: Editor, plugin: Plugin, a: DeformAttnInt8) -> gs.Tensor:
    value = quantizer(e, "DequantizeLinear", plugin.inputs["value"], a.input_scale)
    return quantizer(e, "QuantizeLinear", _attended(e, plugin, a, value, _F32), a.output_scale)


def _attended(
    e: Editor, plugin: Plugin, a: DeformAttn, value: gs.Tensor, dtype: DTypeLike
) -> gs.Tensor:
    locations, total = plugin.inputs["locations"], sum(a.points)
    if a.value_slice[1]:
        bounds = [e.op("Div", [int(n)], e.size(value, 3)) for n in np.cumsum(a.value_slice)]
        value = e.slice(value, 2, *bounds)
    if a.packed:
        weights = e.slice(locations, 3, 2 * total, 3 * total)
        locations = e.reshape(e.slice(locations, 3, 0, 2 * total), 0, 0, 0, total, 2)
    else:
        weights = plugin.inputs["weights"]
    weights = e.op("Softmax", weights, axis=3) if a.softmax else weights
    if isinstance(a, DeformAttnInt8) and not a.softmax:
        weights = e.op("Clip", e.cast(weights, _F32), 0.0, 1.0)

    shapes = e.cast(plugin.inputs["shapes"], np.int64)
    level_of = np.repeat(np.arange(len(a.points)), a.points)
    extents = e.op("Gather", e.op("Gather", e.cast(shapes, _F32), level_of), [1, 0], axis=1)
    locations = e.cast(locations, _F32)
    if a.reference_mode:
        locations = _located(e, a, plugin.inputs["reference"], locations, extents, level_of)
    if a.discrete:
        last = e.op("Sub", extents, 1.0)
        if a.discrete == 2:
            last = e.op("Min", last, e.slice(last, 1, 1, 2))
        pixels = e.op("Floor", e.op("Add", e.op("Mul", locations, extents), 0.5))
        pixels = e.op("Min", e.op("Max", pixels, 0.0), last)
        locations = e.op("Div", e.op("Add", pixels, 0.5), extents)
    grids = e.op("Sub", e.op("Mul", locations, 2.0), 1.0)

    table, samples, first = e.reshape(shapes, -1), [], 0
    start: gs.Tensor = e.constant([0])
    for level, count in enumerate(a.points):
        size = [e.op("Gather", table, [2 * level + axis]) for axis in (0, 1)]
        end = e.op("Add", start, e.op("Mul", *size))
        maps = e.transpose(e.slice(value, 1, start, end), 0, 2, 3, 1)
        maps = e.reshape(maps, -1, e.size(value, 3), *size)
        grid = _heads_first(e, e.slice(grids, 3, first, first + count), count)
        mode = {"mode": "nearest"} if a.discrete else {}
        samples.append(_sample(e, maps, grid, dtype, **mode))
        start, first = end, first + count
    summed = _weighted_sum(e, e.op("Concat", *samples, axis=3), weights, dtype)
    channels = e.op("Mul", e.size(value, 2), e.size(value, 3))
    return e.transpose(e.reshape(summed, -1, channels, e.size(weights, 1)), 0, 2, 1)


def _multiview(e: Editor, plugin: Plugin, a: DeformMultiview) -> gs.Tensor:
    features, weights = plugin.inputs["features"], plugin.inputs["weights"]
    table = e.inferred[plugin.inputs["shapes"]]
    if not table.static:
        raise ExportError(
            f"The node {plugin.node.name!r} has no fixed number of cameras and levels.",
            "Leave those axes out of dynamic_axes.",
        )
    cameras, levels, _ = table.numbers
    # A point that adds nothing is moved to where it is outside a map of any size.
    locations, reach = e.cast(plugin.inputs["locations"], _F32), 0.0 if a.gate else 0.5
    near = e.op("And", e.op("Greater", locations, -reach), e.op("Less", locations, 1 + reach))
    grids = e.op("Where", near, e.op("Sub", e.op("Mul", locations, 2.0), 1.0), -4.0)

    shapes, starts = (
        e.reshape(e.cast(plugin.inputs[role], np.int64), -1) for role in ("shapes", "starts")
    )
    channels, anchors = e.size(features, 2), e.size(weights, 1)
    width, count = (
        e.op("Div", channels, e.size(weights, 5)),
        e.op("Mul", e.size(weights, 2), [levels]),
    )
    sums = []
    for camera in range(cameras):
        grid, samples = e.op("Gather", grids, camera, axis=3), []
        for number in range(camera * levels, (camera + 1) * levels):
            size = [e.op("Gather", shapes, [2 * number + axis]) for axis in (0, 1)]
            start = e.op("Gather", starts, [number])
            maps = e.slice(features, 1, start, e.op("Add", start, e.op("Mul", *size)))
            maps = e.reshape(e.transpose(maps, 0, 2, 1), 0, 0, *size)
            samples.append(_sample(e, maps, grid, plugin.dtype))
        grouped = e.reshape(e.op("Concat", *samples, axis=3), -1, width, anchors, count)
        own = e.transpose(e.op("Gather", weights, camera, axis=3), 0, 1, 4, 3, 2)
        sums.append(_weighted_sum(e, grouped, e.reshape(own, 0, 0, 0, count), plugin.dtype))
    total = reduce(partial(e.op, "Add"), sums)
    return e.transpose(e.reshape(total, -1, channels, anchors), 0, 2, 1)


def _located(
    e: Editor,
    a: DeformAttn,
    reference: gs.Tensor,
    offsets: gs.Tensor,
    extents: gs.Tensor,
    level_of: np.ndarray,
) -> gs.Tensor:
    """Locations [N, Q, M, P, 2] from raw offsets and the reference."""
    reference = e.cast(reference, _F32)
    rows = e.op("Min", level_of, e.op("Sub", e.size(reference, 2), [1]))
    if a.reference_mode == 2:
        boxes = e.op("Gather", e.reshape(reference, 0, 0, 1, -1, 4), rows, axis=3)
        scales = (a.box_scale / np.array(a.points)[level_of, None]).astype(_F32)
        shifts = e.op("Mul", offsets, e.op("Mul", e.slice(boxes, 4, 2, 4), scales))
        return e.op("Add", e.slice(boxes, 4, 0, 2), shifts)
    pairs = e.op("Div", e.size(reference, 3), [2])
    in_level = np.concatenate([np.arange(count) for count in a.points])
    index = e.op("Add", e.op("Mul", rows, pairs), e.op("Mod", in_level, pairs))
    anchors = e.op("Gather", e.reshape(reference, 0, 0, 1, -1, 2), index, axis=3)
    return e.op("Add", anchors, e.op("Div", offsets, extents))


def _pixel_grid(
    e: Editor, size: Sequence[gs.Tensor], strides: Sequence[int], starts: Sequence[int]
) -> gs.Tensor:
    """[h, w, 2] of (x, y), from arguments that are (h, w)."""
    parts = []
    for axis, unit in enumerate(([0, 1], [1, 0])):
        # TensorRT 8's Range is dependable only for integers.
        line = e.cast(e.op("Range", 0, e.op("Gather", size[axis], 0), 1), _F32)
        line = e.reshape(line, *((-1, 1, 1), (1, -1, 1))[axis])
        parts.append(e.op("Mul", line, np.array(unit, _F32) * _F32(strides[axis])))
    return e.op("Add", e.op("Add", *parts), np.array(starts[::-1], _F32))


def _normalised(e: Editor, places: gs.Tensor, size: Sequence[gs.Tensor]) -> gs.Tensor:
    extent = e.cast(e.join(*size[::-1]), _F32)
    shift = e.op("Div", e.op("Sub", 1.0, extent), 2.0)
    return e.op("Mul", e.op("Add", places, shift), e.op("Div", 2.0, extent))


def _heads_first(e: Editor, grid: gs.Tensor, points: int) -> gs.Tensor:
    """[N, Q, M, P, 2] → [N·M, Q, P, 2]."""
    return e.reshape(e.transpose(grid, 0, 2, 1, 3, 4), -1, e.size(grid, 1), points, 2)


def _sample(
    e: Editor, maps: gs.Tensor, grid: gs.Tensor, dtype: DTypeLike, **mode: str
) -> gs.Tensor:
    return e.cast(e.op("GridSample", e.cast(maps, _F32), grid, **mode), dtype)


def _weighted_sum(e: Editor, samples: gs.Tensor, weights: gs.Tensor, dtype: DTypeLike) -> gs.Tensor:
    """[N·M, D, Q] from samples [N·M, D, Q, P] and weights [N, Q, M, P]."""
    moved = e.transpose(e.cast(weights, dtype), 0, 2, 1, 3)
    moved = e.reshape(moved, -1, 1, e.size(weights, 1), e.size(weights, 3))
    return e.along("ReduceSum", e.op("Mul", samples, moved), [3], keepdims=0)


_RULES: dict[str, Callable[..., gs.Tensor | list[gs.Tensor]]] = {
    DeformConv.op: _conv,
    DeformAggregate.op: _aggregate,
    DeformAttn.op: _attn,
    DeformMultiview.op: _multiview,
    DeformConvInt8.op: _conv_int8,
    DeformAttnInt8.op: _attn_int8,
    LayerNorm.op: _layer_norm,
    GroupNorm.op: _group_norm,
    DenseAttn.op: _dense_attn,
    Upsample.op: _upsample,
    nodes.FLATTEN_MAPS: lower_flatten_maps,
    nodes.GATHER_ROWS: lower_gather_rows,
    nodes.FRAME: lower_frame,
    nodes.DECODE: lower_decode,
    nodes.CHAIN: lower_chain,
}
