"""Dead-code elimination and topological order, for a whole graph or after one small edit."""

from __future__ import annotations

import math
from itertools import count
from typing import Callable, Sequence

import onnx_graphsurgeon as gs

from trt_deform.errors import InputError

from .wiring import Changes

_Sources = Callable[[gs.Node], Sequence[gs.Node]]
_LAST = (math.inf,)


class NodeOrder:
    """`tidy` goes through the whole graph; `settle` does the same, in time that follows the edit.

    Both return the dead nodes that they dropped.
    """

    def __init__(self, graph: gs.Graph) -> None:
        self.changes = Changes()
        #: For each node inside an If or a Loop, by id, the main graph's node that holds it.
        self.owners: dict[int, gs.Node] = {}
        self._graph = graph
        #: Keys to sort the nodes by. A node put before (3, ∞) gets (3, n, ∞), with a rising n.
        self._places: dict[int, tuple[float, ...]] = {}
        self._placed = 0
        self._clock = count()

    def tidy(self) -> list[gs.Node]:
        graph, places = self._graph, self._places
        if places:
            graph.nodes.sort(key=lambda node: places.get(id(node), _LAST))
        found: dict[int, list[gs.Node]] = {id(node): [] for node in graph.nodes}
        for node in graph.nodes:
            found[id(node)] += [source for source in producers(node) if id(source) in found]

        def sources(node: gs.Node) -> list[gs.Node]:
            return found[id(node)]

        needed = _depth_first([t.inputs[0] for t in graph.outputs if t.inputs], sources)
        # Sorting from the file's own order keeps it wherever it is valid.
        ordered = _depth_first([node for node in graph.nodes if id(node) in needed], sources)
        dropped = [node for node in graph.nodes if id(node) not in needed]
        for node in dropped:
            _disconnect(node)
        graph.nodes = list(ordered.values())
        self.owners = {id(inner): node for node in graph.nodes for inner in inner_nodes(node)}
        self._places, self._placed = {}, len(graph.nodes)
        self.changes.rewired.clear()
        self.changes.loose.clear()
        return dropped

    def settle(self, is_output: Callable[[gs.Tensor], bool]) -> list[gs.Node]:
        """Until the next `tidy`, the graph's list keeps its old order and the dropped nodes."""
        nodes, places, changes = self._graph.nodes, self._places, self.changes
        for node in nodes[self._placed if places else 0 :]:
            places[id(node)] = next(self._clock), math.inf
        self._placed = len(nodes)
        dropped = []
        while changes.loose:
            key, node = changes.loose.popitem()
            if key not in self.owners and not any(t.outputs or is_output(t) for t in node.outputs):
                _disconnect(node)
                dropped.append(node)
        rewired = [self.owners.get(key, node) for key, node in changes.rewired.items()]
        for node in sorted(rewired, key=lambda node: places.get(id(node), _LAST)):
            if id(node) in places:
                self._pull_sources(node)
        changes.rewired.clear()
        return dropped

    def _pull_sources(self, node: gs.Node) -> None:
        """Put straight before the node whatever it needs that comes after it."""
        places = self._places
        place = places[id(node)]

        def later(reader: gs.Node) -> list[gs.Node]:
            return [source for source in producers(reader) if places.get(id(source), ()) >= place]

        for key in list(_depth_first([node], later))[:-1]:
            places[key] = *place[:-1], next(self._clock), math.inf


def all_nodes(graph: gs.Graph) -> list[gs.Node]:
    """The nodes of a graph and of its subgraphs."""
    return [node for part in (graph, *graph.subgraphs(recursive=True)) for node in part.nodes]


def inner_nodes(node: gs.Node) -> list[gs.Node]:
    """The nodes of an If's or a Loop's subgraphs."""
    graphs = [value for value in node.attrs.values() if isinstance(value, gs.Graph)]
    return [inner for graph in graphs for inner in all_nodes(graph)]


def reads(node: gs.Node) -> list[gs.Tensor]:
    """A node's inputs, with those that its subgraphs use."""
    tensors = list(node.inputs)
    for graph in node.attrs.values():
        if isinstance(graph, gs.Graph):
            tensors += [tensor for inner in graph.nodes for tensor in reads(inner)]
    return tensors


def producers(node: gs.Node) -> list[gs.Node]:
    return [tensor.inputs[0] for tensor in reads(node) if tensor.inputs]


def _disconnect(node: gs.Node) -> None:
    for dead in [node, *inner_nodes(node)]:
        dead.inputs.clear()


def _depth_first(roots: Sequence[gs.Node], sources: _Sources) -> dict[int, gs.Node]:
    """Nodes after their sources, by id. graphsurgeon's own sort overflows Python's stack."""
    done: dict[int, gs.Node] = {}
    entered: set[int] = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, leaving = stack.pop()
        if leaving:
            done[id(node)] = node
        elif id(node) not in done:
            if id(node) in entered:
                raise InputError(
                    f"The graph has a cycle through the node {node.name!r}.",
                    "Export the model again.",
                )
            entered.add(id(node))
            stack.append((node, True))
            stack += [(each, False) for each in reversed(sources(node)) if id(each) not in done]
    return done
