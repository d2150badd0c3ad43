"""Recognising a deformable convolution that was decomposed into standard ops, to warn of it.

Each form multiplies a weight with more samples than the maps have elements, and uses every sample
for one pixel of an offset map. A warp takes one sample for each pixel, and attention adds its
samples up before any weight is applied.
"""

from __future__ import annotations

import math
from typing import Sequence

import onnx_graphsurgeon as gs

from trt_deform_export.graph.analysis.probes import Probe, ancestors, moves

from .sample_flow import GATHERS, POINTWISE, PRODUCTS, Flow

#: The (y, x) of two taps.
_MIN_OFFSETS = 4


def find(flow: Flow, probe: Probe) -> list[gs.Node]:
    """For each such convolution, the first node that applies its weights."""
    # Some forms multiply tap by tap, so the products are grouped by their offsets and maps.
    groups: dict[tuple[str, ...], tuple[gs.Node, int, dict[str, int]]] = {}
    for node in flow.nodes if flow.samples else []:
        if node.op not in ("Conv", "Gemm", *PRODUCTS) or len(node.inputs) < 2:
            continue
        for columns, weight in (node.inputs[:2], node.inputs[1::-1]):
            if (samples := flow.samples.get(columns.name)) is None:
                continue
            samplers = flow.at(samples.samplers)
            # Only a single gather of all four corners has a reason to sum before the weights.
            if samples.summed and (samplers[1:] or samplers[0].op not in GATHERS):
                continue
            if offsets := _offsets(flow, probe, samplers[0], node, columns, weight):
                maps = dict(_map(probe, sampler) for sampler in samplers)
                group = groups.setdefault((offsets.name, *maps), (node, sum(maps.values()), {}))
                group[2][columns.name] = _count(probe, columns)
    return [node for node, size, taken in groups.values() if sum(taken.values()) > size]


def _offsets(
    flow: Flow, probe: Probe, sampler: gs.Node, node: gs.Node, columns: gs.Tensor, weight: gs.Tensor
) -> gs.Tensor | None:
    """The farthest map that moves the samples, and has a pixel for each product with `weight`."""
    shape = probe.shape(weight)
    groups: Sequence[int] = [node.attrs.get("group", 1)] if node.op == "Conv" else [1, *shape[:-2]]
    both = _count(probe, columns) * _count(probe, node.outputs[0])
    for tensor in ancestors(flow.coordinates(sampler)[0], lambda each: each.op in POINTWISE):
        if len(dims := probe.shape(tensor)) == 4 and probe.inferred[tensor].value is None:
            pixels = dims[0] * dims[2] * dims[3]
            fits = any(both == pixels**2 * count * math.prod(shape) for count in groups)
            if fits and dims[1] >= _MIN_OFFSETS and min(dims[2:]) > 1:
                return tensor
    return None


def _map(probe: Probe, sampler: gs.Node) -> tuple[str, int]:
    """The name of the map before any padding, and its number of elements."""

    def copies(node: gs.Node) -> bool:
        regroups = node.op in ("Concat", "Gather", "Slice", "Split")
        return node.op == "Pad" or (moves(node) and not regroups)

    source = ancestors(sampler.inputs[0], copies)[0]
    return source.name, _count(probe, source)


def _count(probe: Probe, tensor: gs.Tensor) -> int:
    return math.prod(probe.shape(tensor))
