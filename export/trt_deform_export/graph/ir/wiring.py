"""Links between nodes and tensors that take constant time to change, and that note each change.

graphsurgeon keeps a tensor's readers in a list, which it searches whenever one leaves.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Iterable, Iterator, List, NoReturn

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
        readers(self[index]).ports[id(self._node), index] = self._node
        self._changes.rewired[id(self._node)] = self._node

    def _unlink(self, index: int) -> None:
        tensor = self[index]
        del tensor.outputs.ports[id(self._node), index]
        for source in tensor.inputs:
            self._changes.loose[id(source)] = source


def readers(tensor: gs.Tensor) -> Readers:
    fields = vars(tensor)  # Assigning to the attribute would only refill graphsurgeon's list.
    if not isinstance(fields["outputs"], Readers):
        fields["outputs"] = Readers()
        if isinstance(tensor, gs.Constant):
            unlink_constant(tensor)
    return tensor.outputs


def unlink_constant(tensor: gs.Constant) -> None:
    """graphsurgeon's lists refer to their tensor, which only the cycle collector would free."""
    vars(tensor)["inputs"] = ()


def adopt(node: gs.Node, inputs: Iterable[gs.Tensor], changes: Changes) -> None:
    """Give a node of graphsurgeon's these links, and these inputs."""
    vars(node)["inputs"] = Ports(node, changes)
    node.inputs.extend(inputs)
    changes.loose[id(node)] = node
