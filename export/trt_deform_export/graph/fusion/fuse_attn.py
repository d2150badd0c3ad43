"""Fusing the nodes around TrtDeformAttn, TrtDeformAggregate and TrtDeformMultiview into them."""

from __future__ import annotations

import math
from itertools import product
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import REORDERS, RESHAPES
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.probes import (
    Probe,
    ancestors,
    computes,
    find_source,
    moves,
    moves_or_rescales,
    reshaped,
    reshapes_to,
)
from trt_deform_export.graph.ir.editor import made_by
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin

# Offsets this large make a level size that is wrong by one stand out from the reference.
_OFFSET_SCALE = 100


def cancelling_layouts(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """Splits, transposes and rescalings that bring a tensor back to where it started."""
    editor, found = plugin.editor, False
    for role in ("value", "locations", "weights"):
        if role in plugin.inputs:
            target = plugin.inputs[role]
            near = {t.name for t in ancestors(target, lambda n: n.op in RESHAPES | {"Cast"})}
            far = [t for t in ancestors(target, moves_or_rescales) if t.name not in near]
            if (source := find_source(probes, target, far, 2)) is not None:
                source = editor.cast(source, plugin.dtype) if role == "value" else source
                plugin.inputs[role], found = reshaped(editor, probes[0], source, target, 2), True
    chain = [plugin.output]
    while (node := editor.only_reader(chain[-1])) and node.op in REORDERS:
        chain.append(node.outputs[0])
    for end in chain[:1:-1]:
        same = all(probe.shape(end) == probe.shape(plugin.output) != () for probe in probes)
        if same and computes(probes, plugin.output, end, np.asarray):
            editor.replace(end, plugin.output)
            found = True
            break
    return "layout changes that cancel" if found else None


def softmax(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """The softmax of attention's weights, or of each group's part of an aggregation's mask."""
    is_mask = plugin.node.op == nodes.AGGREGATE
    # The first `lead` axes may be dynamic.
    role, lead, groups = ("mask", 3, plugin.attrs["groups"]) if is_mask else ("weights", 2, 1)
    if role not in plugin.inputs or plugin.attrs["softmax"]:
        return None

    def formula(logits: np.ndarray) -> np.ndarray:
        powers = np.exp(logits).reshape(*logits.shape[:-1], groups, -1)
        return (powers / powers.sum(-1, keepdims=True)).reshape(logits.shape)

    weights = plugin.inputs[role]
    for tensor in ancestors(weights, moves):
        if node := made_by(tensor, "Softmax"):
            source = find_source(probes, weights, ancestors(node.inputs[0], moves), lead, formula)
            if source is not None:
                plugin.inputs[role] = reshaped(plugin.editor, probes[0], source, weights, lead)
                plugin.attrs["softmax"] = 1
                return "the softmax"
    return None


def locations(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """The sum of a reference and scaled offsets."""
    if plugin.attrs["packed"] or plugin.attrs["reference_mode"] or not probes:
        return None
    editor, target = plugin.editor, plugin.inputs["locations"]
    sums = [node for tensor in ancestors(target, moves) if (node := made_by(tensor, "Add"))]
    for steps, anchors in (pair for node in sums for pair in (node.inputs, node.inputs[::-1])):
        scaled = ancestors(steps, lambda node: moves(node) or node.op in ("Mul", "Div"))
        offsets = [tensor for tensor in scaled if reshapes_to(probes, tensor, target, 2)]
        references = [t for t in ancestors(anchors, moves) if _is_per_query(probes, t, target)]
        for offset, reference in product(offsets, references):
            if offset is not reference and (form := _form(plugin, probes, offset, reference)):
                mode, levels, width, scale = form
                plugin.inputs["locations"] = reshaped(editor, probes[0], offset, target, 2)
                plugin.inputs["reference"] = _reference(plugin, reference, levels, width)
                plugin.attrs.update(reference_mode=mode, box_scale=scale)
                return f"the locations, from reference {'points' if mode == 1 else 'boxes'}"
    return None


def _is_per_query(probes: Sequence[Probe], tensor: gs.Tensor, target: gs.Tensor) -> bool:
    pairs = [(probe.shape(tensor), probe.shape(target)) for probe in probes]
    return all(len(a) > 2 and len(b) > 2 and a[0] in (1, b[0]) and a[1] == b[1] for a, b in pairs)


def _reference(plugin: Plugin, tensor: gs.Tensor, levels: int, width: int) -> gs.Tensor:
    if isinstance(tensor, gs.Constant):
        # Without padding, an encoder's reference is the same at every level.
        values = tensor.values.reshape(*tensor.values.shape[:2], levels, width)
        if (values == values[:, :, :1]).all():
            return plugin.editor.constant(values[:, :, :1], tensor.name)
    return plugin.editor.reshape(tensor, 0, 0, levels, width)


def _form(
    plugin: Plugin, probes: Sequence[Probe], offset: gs.Tensor, reference: gs.Tensor
) -> tuple[int, int, int, float] | None:
    """The reference mode, the reference's last two sizes and the box scale that fit every probe."""
    points = np.array(plugin.attrs["points"])
    row = math.prod(probes[0].shape(reference)[2:])
    forms: list[tuple[int, int, int, float | None]] = [
        (mode, levels, row // levels, None)
        for levels in dict.fromkeys((len(points), 1))
        for mode in (1, 2)
        if row and row % (2 * levels) == 0 and (mode == 1 or row == 4 * levels)
    ]
    for probe in probes:
        raw, anchors = probe.random(offset) * _OFFSET_SCALE, probe.random(reference)
        actual = probe.evaluate(plugin.inputs["locations"], [(offset, raw), (reference, anchors)])
        sizes = probe.inferred[plugin.inputs["shapes"]].value
        if actual is None or anchors.size != math.prod(anchors.shape[:2]) * row:
            return None
        matching = []
        for mode, levels, width, scale in forms:
            level = np.repeat(np.arange(len(points)), points)
            rows = anchors.reshape(*anchors.shape[:2], 1, levels, width // 2, 2)
            if mode == 2:
                start, extent = (rows[..., level % levels, index, :] for index in (0, 1))
                step = raw.reshape(actual.shape) * extent / points[level, None].astype(np.float32)
                scale = scale or float(f"{np.median((actual - start) / step):.6g}")
            elif sizes is not None:
                pair = np.concatenate([np.arange(count) for count in points]) % (width // 2)
                start = rows[..., level % levels, pair, :]
                step = raw.reshape(actual.shape) / sizes[level, ::-1].astype(np.float32)
            else:
                continue
            if probe.agree(actual, start + step * (scale or 1)):
                matching.append((mode, levels, width, scale))
        forms = matching
        if not forms:
            return None
    mode, levels, width, scale = forms[0]
    return mode, levels, width, scale or plugin.attrs["box_scale"]


def point_sum(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """Multiview's [N, A·P, C] as [N, A, P, C], summed over P: Sparse4D v2's, and the fallback."""
    editor, rows = plugin.editor, plugin.output
    while (node := editor.only_reader(rows)) and node.op in RESHAPES:
        rows = node.outputs[0]
    if node is None or node.op != "ReduceSum":
        return None
    total, shapes = node.outputs[0], [probe.shape(rows) for probe in probes]
    if {len(shape) for shape in shapes} != {4} or len({shape[2] for shape in shapes}) != 1:
        return None
    count = shapes[0][2]
    pairs = [(probe.shape(plugin.output), probe.shape(total)) for probe in probes]
    if not all(len(b) == 3 and a == (b[0], b[1] * count, b[2]) for a, b in pairs) or not computes(
        probes, plugin.output, total, lambda x: x.reshape(len(x), -1, count, x.shape[2]).sum(2)
    ):
        return None
    inputs = dict(plugin.inputs)
    for role, rank in (("locations", 5), ("weights", 6)):
        points, *rest = (editor.size(inputs[role], axis) for axis in range(2, rank))
        inputs[role] = editor.reshape(inputs[role], 0, -1, editor.op("Mul", points, [count]), *rest)
    attrs = {name: plugin.attrs[name] for name in ("gate", "block_size")}
    editor.replace(total, add_plugin(editor, nodes.MULTIVIEW, inputs, **attrs).output)
    return "the sum over points"
