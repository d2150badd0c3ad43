"""Finding the row-wise nodes that can share a launch.

A node's stage counts how often the rows must leave the chip on the way to it, as for attention.
Nothing else lies on a path between two row-wise nodes of one stage.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Collection, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators.chain_steps import TILE, Kind
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, product
from trt_deform_export.graph.fusion.fuse_norms import fusable
from trt_deform_export.graph.ir.dead_code import producers
from trt_deform_export.graph.ir.editor import Editor, producer, walk

from .row_wise import RULES, NotRowWise, RowWise, is_view, viewed
from .values import BOX, PICK, Value


@dataclass(eq=False)
class Member:
    """A row-wise node."""

    node: gs.Node
    rows: Dim
    #: What it reads, past any views, and whether all images share that.
    sources: list[tuple[gs.Tensor, bool]]
    results: list[Value]
    #: The widest of its sources and results.
    width: int
    #: Whether it only picks or scales a box's numbers for several stages. Each does that anew.
    repeated: bool = False

    @property
    def is_linear(self) -> bool:
        return self.results[0].kind == Kind.LINEAR


def groups(e: Editor, excluded: Collection[int]) -> tuple[list[list[Member]], set[int]]:
    """Those of one stage that are joined by what they read and write, each in the graph's order.

    The repeated ones are in none, and their ids follow.
    """
    candidates = {id(node) for node in fusable(e, *RULES)}.difference(excluded)
    members: dict[int, Member] = {}
    stages: dict[int, int] = {}
    for node in e.graph.nodes:
        if id(node) in candidates and (member := _member(e, node, members)):
            members[id(node)] = member
            sources = [(producer(t), None if one else member.rows) for t, one in member.sources]
        else:
            sources = [(source, None) for source in producers(node)]
        stages[id(node)] = max(
            (
                stages[id(source)] + (id(source) in members and members[id(source)].rows != rows)
                for source, rows in sources
                if id(source) in stages
            ),
            default=0,
        )
    _delay(e, members, stages)

    def joints(node: gs.Node) -> list[tuple[int, Dim, int]]:
        tensors = [*node.outputs, *(tensor for tensor, _ in members[id(node)].sources)]
        return [(stages[id(node)], members[id(node)].rows, id(tensor)) for tensor in tensors]

    joined = defaultdict(list)
    for member in members.values():
        for joint in joints(member.node):
            joined[joint].append(member.node)
    firsts: dict[int, int] = {}
    found: dict[int, list[Member]] = defaultdict(list)
    for key, member in members.items():
        if key not in firsts:
            group = walk([member.node], lambda n: [m for j in joints(n) for m in joined.pop(j, ())])
            firsts.update(dict.fromkeys(map(id, group), key))
        found[firsts[key]] += [] if member.repeated else [member]
    return list(found.values()), {key for key, member in members.items() if member.repeated}


def uses(e: Editor, tensor: gs.Tensor) -> Iterator[tuple[gs.Tensor, gs.Node | None]]:
    """Each view of it that is read, with its reader: None for an output of the graph."""
    pending = [tensor]
    while pending:
        if e.is_output(view := pending.pop()):
            yield view, None
        for reader in view.outputs:
            if is_view(e, reader):
                pending.append(reader.outputs[0])
            else:
                yield view, reader


def halves(group: list[Member]) -> list[list[Member]]:
    """Two parts with linear layers, between which few columns pass; or none."""
    layers = [place for place, member in enumerate(group) if member.is_linear]
    if len(layers) < 2:
        return []
    last = {id(t): place for place, member in enumerate(group) for t, _ in member.sources}
    changes = np.zeros(len(group) + 1)
    for place, member in enumerate(group):
        for tensor, value in zip(member.node.outputs, member.results):
            changes[place + 1] += value.width
            changes[last.get(id(tensor), place) + 1] -= value.width
    quarter = len(layers) // 4
    cut = min(range(layers[-1 - quarter], layers[quarter], -1), key=changes.cumsum().__getitem__)
    return [group[:cut], group[cut:]]


def _member(e: Editor, node: gs.Node, earlier: dict[int, Member]) -> Member | None:
    """With the rows of what it reads if it can, and otherwise those of its last axis."""
    made = (earlier.get(id(producer(viewed(e, tensor)))) for tensor in node.inputs)
    counts = [member.rows for member in made if member]
    shaped = node.inputs[0] if node.op in ("Gather", "ReduceMax") else node.outputs[0]
    sources: list[tuple[gs.Tensor, bool]] = []
    widths: list[int] = []

    def read(tensor: gs.Tensor, width: int, shared: tuple[Dim, ...]) -> Value:
        sources.append((viewed(e, tensor), bool(shared)))
        widths.append(width)
        return Value(Kind.INPUT, width)

    for rows in dict.fromkeys([*counts, product(e.inferred[shaped].dims[:-1])]):
        del sources[:], widths[:]
        with suppress(NotRowWise):
            if rows != 0:
                results = RowWise(e, node, rows, read).values()
                return Member(node, rows, sources, results, max(results[0].width, *widths))
    return None


def _delay(e: Editor, members: dict[int, Member], stages: dict[int, int]) -> None:
    """Compute the inverse sigmoid of a box, and the like, in the stages that need it."""
    for key, member in reversed(members.items()):
        if member.width <= TILE and not member.is_linear:
            readers = [members.get(id(n)) for t in member.node.outputs for _, n in uses(e, t)]
            own = [each for each in readers if each and each.rows == member.rows]
            if own and len(own) == len(readers):
                later = {stages[id(each.node)] for each in own}
                stages[key] = min(later)
                several = len(later) > 1 or any(each.repeated for each in own)
                cheap = member.results[0].kind in (PICK, Kind.AFFINE) and member.width <= BOX
                member.repeated = several and cheap and len(member.sources) == 1
