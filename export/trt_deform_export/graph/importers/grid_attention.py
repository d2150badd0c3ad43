"""Finding deformable attention that was exported as GridSample.

Exporters and simplifiers all spell it differently, but each has a weighted sum of GridSamples.
A plugin node is built from the GridSamples' own inputs and the sum's weights, and replaces the
sum only if both give the same numbers. Fusion then removes the layout changes around it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform import reference
from trt_deform.errors import ExportError
from trt_deform.formats.float_types import RESHAPES
from trt_deform.operators import nodes
from trt_deform.operators.deform_attn import MAX_LEVELS
from trt_deform_export.graph.analysis.input_search import confirming
from trt_deform_export.graph.analysis.probes import Feeds, Probe, ancestors, moves_or_rescales
from trt_deform_export.graph.ir.editor import Editor, made_by, unpinned
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin

_BETWEEN = (*RESHAPES, "Cast", "Concat", "Transpose")
_ON_THE_WAY = (*_BETWEEN, "Mul", "ReduceSum", "Add")
_OPTIONS = {"mode": ("bilinear", "linear"), "padding_mode": ("zeros",), "align_corners": (0,)}
CHECKED_QUERIES = 64
UNKNOWN_SHAPES = "its shapes are not known; give rewrite example inputs"
OTHER_NUMBERS = "its sum does not give the same numbers as deformable attention"
#: A term has one level at least, and a level takes a few nodes to join the others.
_MAX_TERMS, _MAX_STEPS = MAX_LEVELS, 16 * MAX_LEVELS


@dataclass
class Match:
    """`total` is a sum of terms: the samples of some levels, times their weights."""

    total: gs.Tensor
    terms: list[tuple[list[gs.Node], gs.Tensor]]

    @property
    def samplers(self) -> list[gs.Node]:
        return [node for samplers, _ in self.terms for node in samplers]


def find(editor: Editor, sampler: gs.Node) -> Match | None:
    """The weighted sum that a GridSample node is part of."""
    match, tensor = None, sampler.outputs[0]
    while (node := editor.only_reader(tensor)) and node.op in _ON_THE_WAY:
        tensor = node.outputs[0]
        if node.op in ("ReduceSum", "Add"):
            if not (terms := _terms(tensor)):
                break
            match = Match(tensor, terms)
    return match if match and any(node is sampler for node in match.samplers) else None


def _terms(total: gs.Tensor) -> list[tuple[list[gs.Node], gs.Tensor]]:
    """Empty unless each summand is a term. The last comes first: in a residual it is the nearer."""
    terms: list[tuple[list[gs.Node], gs.Tensor]] = []
    waiting = [total]
    while waiting and len(terms) + len(waiting) <= _MAX_TERMS:
        if add := made_by(tensor := waiting.pop(), "Add", "Identity"):
            waiting += add.inputs
        elif term := _term(tensor):
            terms.append(term)
        else:
            return []
    return [] if waiting else terms[::-1]


def _term(total: gs.Tensor) -> tuple[list[gs.Node], gs.Tensor] | None:
    if made_by(total, "ReduceSum") is None:
        return None
    while node := made_by(total, "ReduceSum", "Cast", *RESHAPES):
        total = node.inputs[0]
    if (product := made_by(total, "Mul")) is None:
        return None
    for samples, weights in (product.inputs, product.inputs[::-1]):
        if samplers := _samplers(samples):
            return samplers, weights
    return None


def _samplers(samples: gs.Tensor) -> list[gs.Node]:
    found, waiting = [], [samples]
    for _ in range(_MAX_STEPS):
        node = made_by(waiting.pop(), "GridSample", *_BETWEEN)
        if node is None:
            break
        if node.op == "GridSample":
            found.append(node)
        else:
            waiting += node.inputs[: None if node.op == "Concat" else 1][::-1]
        if not waiting:
            return found
    return []


def convert(editor: Editor, match: Match, probes: Sequence[Probe]) -> None:
    """Replace the sum by a plugin node. ExportError gives the reason why it has to stay."""
    for node in match.samplers:
        for name, values in _OPTIONS.items():
            if node.attrs.get(name, values[0]) not in values:
                raise ExportError(f"deformable attention does not use {name}={node.attrs[name]}")
    probes = confirming(editor, probes)
    operands = [tensor for node in match.samplers for tensor in node.inputs]
    operands += [weights for _, weights in match.terms]
    if not probes or not all(probe.shape(t) for probe in probes for t in [*operands, match.total]):
        raise ExportError(UNKNOWN_SHAPES)
    grids = {tuple(probe.shape(node.inputs[1])[2:] for node in match.samplers) for probe in probes}
    channels = {probe.shape(node.inputs[0])[1:-2] for probe in probes for node in match.samplers}
    planar = all(len(probes[0].shape(t)) == 4 for node in match.samplers for t in node.inputs)
    if len(grids) > 1 or len(channels) > 1 or not planar:
        raise ExportError("it does not take a fixed number of points from two-dimensional maps")

    with editor.naming(unpinned(match.samplers[0].name).rpartition("/")[0] or "attention"):
        plugin, total = _build(editor, match, probes)
    for probe in probes:
        feeds = [(tensor, probe.random(tensor)) for tensor in operands]
        if not reproduces(plugin, total, probe, feeds, probe.evaluate(match.total, feeds)):
            raise ExportError(OTHER_NUMBERS)
    editor.replace(match.total, total)


def _heads(editor: Editor, match: Match, probes: Sequence[Probe]) -> int:
    """GridSample's batch is N·M. Any divisor is right, and the model's own needs no transpose."""
    grid, tensor = match.samplers[0].inputs[1], match.total
    around = [(each, 1) for each in ancestors(grid, moves_or_rescales)]
    while (node := editor.only_reader(tensor)) and node.op in _BETWEEN:
        tensor = node.outputs[0]
        around.append((tensor, 0))
    for each, per_query in around:
        found = set()
        for probe in probes:
            (batch, queries, *_), shape = probe.shape(grid), probe.shape(each)
            fits = len(shape) > 2 and (not per_query or shape[1] == queries) and shape[0] > 0
            heads = batch // shape[0] if fits and batch % shape[0] == 0 else 0
            found.add(heads if heads and (not per_query or shape[2] == heads) else 0)
        if len(found) == 1 and min(found) > 1:
            return min(found)
    return 1


def _build(e: Editor, match: Match, probes: Sequence[Probe]) -> tuple[Plugin, gs.Tensor]:
    probe, heads = probes[0], _heads(e, match, probes)
    maps, grids = zip(*(node.inputs for node in match.samplers))
    size, points = probe.shape(maps[0])[1], [probe.shape(grid)[2] for grid in grids]
    queries = e.size(grids[0], 1)

    pixels = e.op("Concat", *(e.reshape(level, 0, 0, -1) for level in maps), axis=2)
    value = e.transpose(e.reshape(pixels, -1, heads, size, e.size(pixels, 2)), 0, 3, 1, 2)
    shapes = e.reshape(e.join(*(e.size(level, axis) for level in maps for axis in (2, 3))), -1, 2)
    grid = e.cast(e.op("Concat", *grids, axis=2), np.float32)
    places = e.reshape(e.op("Add", e.op("Mul", grid, 0.5), 0.5), -1, heads, queries, sum(points), 2)
    weights = [
        e.reshape(tensor, -1, heads, queries, sum(probe.shape(n.inputs[1])[2] for n in samplers))
        for samplers, tensor in match.terms
    ]
    inputs = {
        "value": value,
        "shapes": shapes,
        "locations": e.transpose(places, 0, 2, 1, 3, 4),
        "weights": e.transpose(e.op("Concat", *weights, axis=3), 0, 2, 1, 3),
    }
    for each in probes:
        rows = each.shape(inputs["locations"])[:4]
        if not rows or each.shape(inputs["weights"]) != rows:
            raise ExportError("its weights are not one for each query, head and point")
    plugin = add_plugin(e, nodes.ATTN, inputs, points=points)
    ones = [1] * (len(probe.shape(match.total)) - 3)
    total = e.reshape(
        e.transpose(plugin.output, 0, 2, 1), -1, size, e.size(plugin.output, 1), *ones
    )
    return plugin, e.cast(total, e.inferred[match.total].dtype or plugin.dtype)


def reproduces(
    plugin: Plugin,
    total: gs.Tensor,
    probe: Probe,
    feeds: Feeds,
    original: np.ndarray | None,
    least: float = 0,
) -> bool:
    """Whether `total`, which is made from an attention node's output, is `original`.

    The error is judged against the original's norm, or against `least` if that is more.
    """
    found = [probe.evaluate(tensor, feeds) for tensor in plugin.node.inputs]
    inputs = [array for array in found if array is not None]
    if original is None or len(inputs) < len(found):
        return False
    # The float64 reference is slow, so it computes some queries; the rest are NaN.
    output = np.full(probe.shape(plugin.output), np.nan, np.float32)
    chosen = probe.rng.permutation(output.shape[1])[:CHECKED_QUERIES]
    rows = [array[:, chosen] for array in inputs[2:]]
    output[:, chosen] = reference.compute(nodes.ATTN, inputs[:2] + rows, plugin.attrs)
    ours = probe.evaluate(total, [(plugin.output, output)])
    if ours is None or ours.shape != original.shape:
        return False
    checked = ~np.isnan(ours)
    # FP32 places a sample in a large map only to about 1e-4 of a pixel.
    error = np.linalg.norm(ours[checked] - original[checked])
    return bool(error < 1e-3 * max(float(np.linalg.norm(original[checked])), least))
