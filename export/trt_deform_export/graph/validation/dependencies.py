"""Which choices of rows each tensor of a graph depends on."""

from __future__ import annotations

from typing import Iterator, Mapping

import onnx

from trt_deform_export.graph.ir import op_families


class Dependencies:
    """Found in one walk of the graph. A set of choices is an integer, with a bit for each.

    Args:
        choosers: the nodes that choose, by the tensor that holds the choice.
    """

    def __init__(self, model: onnx.ModelProto, choosers: Mapping[str, onnx.NodeProto]) -> None:
        self._names = list(choosers)
        #: The tensors that depend on a choice whose number of rows varies.
        self.ragged: set[str] = set()
        #: The choices that depend on another.
        self.later: set[str] = set()
        # For each tensor, the choices behind it, and those of them that are behind another.
        self._behind: dict[str, tuple[int, int]] = {}
        places = {name: place for place, name in enumerate(choosers)}
        for node in model.graph.node if choosers else ():
            if node.op_type in op_families.MEASURES:
                continue
            every = earlier = 0
            for name in node.input:
                own = self._behind.get(name, (0, 0))
                every, earlier = every | own[0], earlier | own[1]
            chooses = node.output[-1] in places
            if chooses:
                if every:
                    self.later.add(node.output[-1])
                every, earlier = every | 1 << places[node.output[-1]], every
            # A scatter has the size of its data, however many places it is given.
            sized_by = node.input[:1] if node.op_type.startswith("Scatter") else node.input
            if (chooses and node.op_type != "TopK") or not self.ragged.isdisjoint(sized_by):
                self.ragged.update(filter(None, node.output))
            self._behind.update(dict.fromkeys(filter(None, node.output), (every, earlier)))

    def last(self, tensor: str) -> tuple[str, ...]:
        """The choices behind the tensor on which no other of them depends, sorted."""
        every, earlier = self._behind.get(tensor, (0, 0))
        return tuple(sorted(self._names[place] for place in _places(every & ~earlier)))


def _places(bits: int) -> Iterator[int]:
    while bits:
        yield (place := bits.bit_length() - 1)
        bits ^= 1 << place
