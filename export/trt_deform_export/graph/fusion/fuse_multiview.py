"""Fusing the sum over points after TrtDeformMultiview into it."""

from __future__ import annotations

from typing import Sequence

from trt_deform.formats.float_types import RESHAPES
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.probes import Probe, computes
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin


def point_sum(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """[N, A·P, C] as [N, A, P, C], summed over P: Sparse4D v2's Function, and the fallback."""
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
