"""Links between nodes and tensors that take constant time to change, and that note each change.

graphsurgeon keeps a tensor's readers in a list, which it searches whenever one leaves. An editor's
graph is therefore made of the subclasses here: add a `Variable` to it, never a `gs.Variable`.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, List, Mapping, NoReturn

import numpy as np
import onnx_graphsurgeon as gs


@dataclass
class Changes:
    """The nodes, by id, that were affected since the graph was last in order."""

    #: They got an input, whose producer may come after them.
    rewired: dict[int, gs.Node] = field(default_factory=dict)
    #: They lost a reader, or never had one.
    loose: dict[int, gs.Node] = field(default_factory=dict)


class Readers:
    """A tensor's `outputs`: a node for each input that it is, in the order of their linking."""

    __slots__ = ("ports",)

    def __init__(self) -> None:
        #: By the node's id and the input's index.
        self.ports: OrderedDict[tuple[int, int], gs.Node] = OrderedDict()

    def __iter__(self) -> Iterator[gs.Node]:
        return iter(self.ports.values())

    def __len__(self) -> int:
        return len(self.ports)


class Ports(List[gs.Tensor]):
    """A node's `inputs`. They can be replaced, and added or removed at the end."""

    __slots__ = ("_changes", "_node")

    def __init__(self, node: gs.Node, changes: Changes) -> None:
        self._node, self._changes = node, changes

    def __setitem__(self, index: int, tensor: gs.Tensor) -> None:  # type: ignore[override]
        index = range(len(self))[index]
        self._unlink(index)
        super().__setitem__(index, tensor)
        self._link(index)

    def append(self, tensor: gs.Tensor) -> None:
        super().append(tensor)
        self._link(len(self) - 1)

    def extend(self, tensors: Iterable[gs.Tensor]) -> None:
        for tensor in tensors:
            self.append(tensor)

    def pop(self) -> gs.Tensor:  # type: ignore[override]
        self._unlink(len(self) - 1)
        return super().pop()

    def clear(self) -> None:
        while self:
            self.pop()

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("Assign a whole list to the node's inputs instead.")

    __delitem__ = __iadd__ = __imul__ = insert = remove = reverse = _refuse

    def _link(self, index: int) -> None:
        self[index].outputs.ports[id(self._node), index] = self._node
        self._changes.rewired[id(self._node)] = self._node

    def _unlink(self, index: int) -> None:
        tensor = self[index]
        del tensor.outputs.ports[id(self._node), index]
        for source in tensor.inputs:
            self._changes.loose[id(source)] = source


class Variable(gs.Variable):
    """A tensor whose `outputs` are `Readers`. `to_constant` makes a constant of it."""

    # The base class would refill its own lists on assignment.
    __setattr__ = object.__setattr__

    def __init__(self, name: str, *description: Any) -> None:
        super().__init__(name, *description)
        self.outputs = Readers()

    def to_constant(self, values: np.ndarray) -> gs.Constant:
        # The list of producers refers to its tensor, so only the cycle collector would free that.
        self.inputs = ()
        return super().to_constant(values)


class Node(gs.Node):
    """A node whose `inputs` are `Ports`. Assigning to them refills them, as in the base class."""

    def __init__(
        self,
        changes: Changes,
        op: str,
        name: str,
        attrs: Mapping[str, object],
        inputs: Iterable[gs.Tensor],
        outputs: list[gs.Tensor],
        domain: str | None,
    ) -> None:
        self.inputs = Ports(self, changes)
        super().__init__(op, name, attrs, [], outputs, domain)
        self.inputs.extend(inputs)
        changes.loose[id(self)] = self


def relink(graph: gs.Graph, changes: Changes) -> None:
    """Replace the nodes and tensors of an imported graph, and of its subgraphs, with these."""
    copies: dict[int, tuple[gs.Tensor, gs.Tensor]] = {}  # with the original, whose id is the key

    def copy(old: gs.Tensor) -> gs.Tensor:
        if id(old) not in copies:
            if isinstance(old, gs.Constant):
                new = Variable(old.name).to_constant(old.values)
                new.data_location = old.data_location
            else:
                new = Variable(old.name, old.dtype, old.shape, old.type)
            copies[id(old)] = old, new
        return copies[id(old)][1]

    for part in [graph, *graph.subgraphs(recursive=True)]:
        part.inputs, part.outputs = map(copy, part.inputs), map(copy, part.outputs)
        for index, old in enumerate(part.nodes):
            ins, outs = map(copy, old.inputs), list(map(copy, old.outputs))
            part.nodes[index] = Node(changes, old.op, old.name, old.attrs, ins, outs, old.domain)
