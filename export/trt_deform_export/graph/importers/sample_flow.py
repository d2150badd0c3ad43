"""Dataflow analysis: which tensors hold samples of a feature map, in one pass over the graph.

A sampler is a GridSample, or a gather whose indices come from rounded coordinates. Its samples
stay samples while they are moved, weighted and added to one another.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable

import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import names
from trt_deform.operators.deform_attn import MAX_LEVELS
from trt_deform_export.graph.analysis.shape_inference.value_rules import uniform
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, operands

GATHERS = names("Gather GatherElements GatherND")
PRODUCTS = names("Einsum MatMul")
#: Coordinates and indices are computed with these.
POINTWISE = op_families.ELEMENTWISE | op_families.LAYOUT | op_families.PICKERS
_ROUNDINGS = names("Ceil Floor Round")
_SUMS = names("Add Concat ScatterND Sub Sum Where")
_LINEAR = op_families.LAYOUT | PRODUCTS | _SUMS | names("Cast Div Mul Neg ReduceSum")
#: Four corners of each level. A tensor that has more is not followed.
_MAX_NODES = 4 * MAX_LEVELS


@dataclass(frozen=True)
class Samples:
    #: The samplers' places in the graph.
    samplers: frozenset[int]
    #: Whether they were summed along an axis.
    summed: bool = False


class Flow:
    """It describes the graph as it was when this was made, by the tensors' names."""

    def __init__(self, editor: Editor) -> None:
        self._inferred = editor.inferred
        self.nodes = [node for node in editor.graph.nodes if not node.domain]
        #: For what is computed from rounded coordinates, the places of the nodes that round.
        self.rounded: dict[str, frozenset[int]] = {}
        self.samples: dict[str, Samples] = {}
        for place, node in enumerate(self.nodes):
            if samples := self._samples(place, node):
                self.samples.update((tensor.name, samples) for tensor in node.outputs)
            elif roundings := self._roundings(place, node):
                self.rounded.update((tensor.name, roundings) for tensor in node.outputs)

    def at(self, places: Iterable[int]) -> list[gs.Node]:
        return [self.nodes[place] for place in sorted(places)]

    def coordinates(self, sampler: gs.Node) -> list[gs.Tensor]:
        """A GridSample's grid, or what a gather's indices are rounded from."""
        if sampler.op not in GATHERS:
            return [sampler.inputs[1]]
        return [node.inputs[0] for node in self.at(self.rounded.get(sampler.inputs[1].name, ()))]

    def _samples(self, place: int, node: gs.Node) -> Samples | None:
        gathers = node.op in GATHERS and node.inputs[1].name in self.rounded
        if node.op == "GridSample" or (gathers and self._inferred[node.inputs[0]].is_float):
            return Samples(frozenset([place]))
        if node.op not in _LINEAR or not self.samples:
            return None
        found = [self.samples[t.name] for t in operands(node) if t.name in self.samples]
        if not found:
            return None
        others = [self._inferred[t] for t in operands(node) if t.name not in self.samples]
        if node.op in _SUMS:
            linear = all(uniform(info) == 0 for info in others)
        elif node.op in PRODUCTS:  # a constant is the next layer's weight
            linear = len(found) == 1 and all(info.value is None for info in others)
        else:
            linear = len(found) == 1
        samplers = frozenset().union(*(each.samplers for each in found))
        summed = node.op in PRODUCTS or node.op == "ReduceSum" or any(s.summed for s in found)
        return Samples(samplers, summed) if linear and len(samplers) <= _MAX_NODES else None

    def _roundings(self, place: int, node: gs.Node) -> frozenset[int]:
        if node.op not in POINTWISE:
            return frozenset()
        found = frozenset().union(*(self.rounded.get(tensor.name, ()) for tensor in node.inputs))
        if node.op in _ROUNDINGS or (node.op == "Cast" and not found):
            before, after = self._inferred[node.inputs[0]], self._inferred[node.outputs[0]]
            rounds = node.op != "Cast" or (after.dtype is not None and after.dtype.kind in "iu")
            # Sizes are rounded too, as scalars and vectors.
            if rounds and before.is_float and (before.shape is None or len(before.shape) > 1):
                return frozenset([place])
        return found if len(found) <= _MAX_NODES else frozenset()
