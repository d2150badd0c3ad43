"""Choices: the results of TopK, NMS, ArgMax and comparisons, which rounding can change outright.

To tell a tie from a fault, a graph is run with the choices that its reference made.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from trt_deform.formats.float_types import names
from trt_deform.operators.nodes import DECODE
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.pipeline import run_model, runner

Arrays = Mapping[str, np.ndarray]

#: A decoding node inside a network, on a table of corners and scores, is a top-k of its rows.
TOP_K = names("TopK") | {DECODE}
#: These choose rows, and so their order.
RANKING = TOP_K | names("NonMaxSuppression NonZero")
_COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
_CHOOSING = RANKING | _COMPARISONS | names("ArgMax ArgMin")


def find(model: onnx.ModelProto, ops: frozenset[str] = _CHOOSING) -> dict[str, onnx.NodeProto]:
    """The main graph's nodes of these ops, by the tensor that holds their choice."""
    return {
        n.output[-1]: n
        for n in model.graph.node
        if n.op_type in ops and (len(n.input) == 1 if n.op_type == DECODE else not n.domain)
    }


def scores_of(top_k: onnx.NodeProto) -> str:
    """The tensor that holds the scores of the rows that it chose."""
    return str(top_k.output[top_k.op_type == DECODE])


def attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((int(entry.i) for entry in node.attribute if entry.name == name), default)


def own(name: str) -> str:
    """The tensor of a `Forced` graph that holds what it would have chosen itself."""
    return f"{name}/own"


class Dependencies:
    """The choices that each tensor depends on. A set of them is an integer, with a bit for each.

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
            if (chooses and node.op_type not in TOP_K) or not self.ragged.isdisjoint(sized_by):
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


class Forced:
    """Runs a graph with the choices `forced` given to it, and also returns `extra_outputs`."""

    def __init__(
        self, model: onnx.ModelProto, forced: Collection[str], extra_outputs: Iterable[str] = ()
    ) -> None:
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        graph, self._inputs = copy.graph, {name: f"{name}/given" for name in forced}
        graph.ClearField("node")
        self._padded: list[str] = []
        for node in model.graph.node:
            graph.node.append(node)
            if (name := node.output[-1]) not in forced:
                continue
            graph.node[-1].output[:] = map(own, node.output)
            dtype = TensorProto.BOOL if node.op_type in _COMPARISONS else TensorProto.INT64
            graph.input.append(helper.make_tensor_value_info(self._inputs[name], dtype, None))
            graph.node.append(helper.make_node("Identity", [self._inputs[name]], [name]))
            if node.op_type == "TopK":
                inputs, axis = [node.input[0], name], attribute(node, "axis", -1)
                values = helper.make_node("GatherElements", inputs, node.output[:1], axis=axis)
                graph.node.append(values)
            elif node.op_type == DECODE:
                _gather_rows(graph, node)
                self._padded.append(name)
        outputs = {output.name for output in graph.output}
        graph.output.extend(onnx.ValueInfoProto(name=n) for n in extra_outputs if n not in outputs)
        self._run = runner(copy)

    def __call__(self, inputs: Arrays, choices: Arrays) -> dict[str, np.ndarray]:
        choices = dict(choices)
        for name in self._padded:  # a decoding node fills its rows up with 0
            zeros = choices[name] == 0
            choices[name] = np.where(zeros & (zeros.cumsum(1) > 1), -1, choices[name])
        return self._run({**inputs, **{to: choices[name] for name, to in self._inputs.items()}})


def _gather_rows(graph: onnx.GraphProto, decode: onnx.NodeProto) -> None:
    """Its boxes and scores at the given rows. Beyond its table they are zero."""
    boxes, scores, *_, rows = decode.output

    def add(op: str, x: str, other: Any, result: str = "", **attrs: Any) -> str:
        result = result or f"{rows}/{op}"
        if not isinstance(other, str):
            graph.initializer.append(numpy_helper.from_array(np.array(other), f"{result}/operand"))
            other = graph.initializer[-1].name
        graph.node.append(helper.make_node(op, [x, other], [result], **attrs))
        return result

    table = add("Pad", decode.input[0], [0, 0, 0, 0, attribute(decode, "max_detections", 0), 0])
    chosen = add("GatherND", table, add("Unsqueeze", rows, [2]), batch_dims=1)
    add("Gather", chosen, [0, 1, 2, 3], boxes, axis=2)
    add("Gather", chosen, 4, scores, axis=2)


@dataclass(frozen=True)
class Choices:
    """What a reference chose on one case, by the names of a graph's tensors."""

    made: Arrays
    #: What the graph's scores must be with those choices. If they are not, it was no tie.
    scores: Arrays
    #: Whether the expected outputs come from this very run, so that no top-k's rows may move.
    fix_rows: bool = False


def of_graph(model: onnx.ModelProto, reference: onnx.ModelProto, inputs: Arrays) -> Choices:
    """From another form of the graph, such as its FP32 one. Each node's operands must agree."""
    ours, theirs = find(model), find(reference)
    shared = [name for name in ours if name in theirs]
    constants = {t.name for each in (reference, model) for t in each.graph.initializer}
    operands = {
        mine: other
        for name in shared
        for mine, other in zip(ours[name].input, theirs[name].input)
        if mine and constants.isdisjoint((mine, other))
    }
    run = run_model(reference, inputs, [*shared, *operands.values()])
    return Choices({n: run[n] for n in shared}, {n: run[other] for n, other in operands.items()})


def of_top_k(model: onnx.ModelProto, indices: Sequence[np.ndarray], inputs: Arrays) -> Choices:
    """From the indices of PyTorch's top-k calls, in order; none if the graph has other TopKs.

    Rank by rank, the graph must score PyTorch's choice as it scores its own.
    """
    nodes = find(model, TOP_K)
    values = list(map(scores_of, nodes.values()))
    run = run_model(model, inputs, [*nodes, *values])
    if [run[name].shape for name in nodes] != [each.shape for each in indices]:
        return Choices({}, {})
    return Choices(dict(zip(nodes, indices)), {name: run[name] for name in values}, fix_rows=True)
