"""The float types of an ONNX graph's nodes, judged alike on the workstation and the device."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Iterable, Mapping, Sequence

from trt_deform.operators import nodes

FLOAT32, FLOAT16 = 1, 10
DEQUANTIZE = "DequantizeLinear"
#: onnx.proto's codes for FP32, FP16, float64 and BF16.
_FLOATS = (FLOAT32, FLOAT16, 11, 16)
#: The attributes that name the type of a node's result.
TYPE_ATTRIBUTES = ("to", "dtype")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: A whole detector's ends. They are no layers, and their inputs do not tell their results' types.
_ENDS = {nodes.FRAME, nodes.DECODE}
LAYERS = names("Conv ConvTranspose DeformConv Einsum Gemm GRU LSTM MatMul").union(
    nodes.SPECS.keys() - _ENDS
)
_MOVES = names(
    """Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice Split Squeeze
    Tile Transpose Unsqueeze"""
)
_SOURCES = names("Cast CastLike Constant ConstantOfShape")
_NO_FLOATS = names(
    """ArgMax ArgMin Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual NonMaxSuppression
    NonZero QuantizeLinear Shape Size"""
).union(nodes.INT8)
#: Given a constant as their second input, these are a network's layers.
WEIGHTED = names("Conv ConvTranspose Gemm MatMul")
#: These keep the order of their first input's elements.
RESHAPES = names("Flatten Identity Reshape Squeeze Unsqueeze")
#: These keep all of its elements, in any order.
REORDERS = RESHAPES | {"Transpose"}
#: TensorRT computes these within the layer before them.
EPILOGUES = names(
    "Add BatchNormalization Clip HardSigmoid HardSwish LeakyRelu Mul PRelu Relu Sigmoid"
)
#: TensorRT runs these on INT8, where they stand between Q/DQ nodes of one scale.
INT8_MOVES = names("AveragePool Concat MaxPool Resize Slice Split")
_BETWEEN_PAIRS = EPILOGUES | INT8_MOVES | {"Cast", "Identity"}


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    #: The type of its result, where an attribute gives it.
    result_type: int = 0
    #: Whether it is inside an If, a Loop or a Scan.
    nested: bool = False
    #: Those that are numbers, lists of numbers or text.
    attributes: Mapping[str, object] = field(default_factory=dict, compare=False)

    @property
    def pinned(self) -> bool:
        return self.name.startswith(nodes.FP32_PREFIX)


def mainly_fp16(graph: Iterable[Node], sources: Mapping[str, int]) -> bool:
    """Whether most convolutions, matrix products and plugins are FP16.

    In a graph with none of these its arithmetic decides, and failing that the nodes that only move
    values. Casts and pinned nodes have no vote. `sources` are the types of inputs and constants.
    Layers that run in INT8 are typed FP32, so beside them one vote for FP16 is enough.
    """
    types = {name: code for name, code in sources.items() if code in _FLOATS}
    layers: list[bool] = []
    arithmetic: list[bool] = []
    moves: list[bool] = []
    quantized = False
    for node in graph:
        quantized |= node.op == DEQUANTIZE
        given = node.inputs[1:] if node.op == "CastLike" else node.inputs
        code = node.result_type or next((types[name] for name in given if name in types), 0)
        if code not in _FLOATS or node.op in _NO_FLOATS or node.op in _ENDS:
            continue
        results = node.outputs if node.op in ("Split", nodes.CHAIN) else node.outputs[:1]
        types.update(dict.fromkeys(results, code))
        if node.op not in _SOURCES and not node.pinned:
            votes = layers if node.op in LAYERS else moves if node.op in _MOVES else arithmetic
            votes.append(code == FLOAT16)
    if quantized:
        return any(layers + arithmetic + moves)
    votes = layers or arithmetic or moves
    return 2 * sum(votes) > len(votes)


def in_int8(graph: Sequence[Node]) -> set[Node]:
    """The Q/DQ nodes, and the nodes that TensorRT fuses with them.

    They are all typed FP32: older opsets have no other Q/DQ, and a cast would stop the fusion.
    """
    producers = {name: node for node in graph for name in node.outputs}
    readers = defaultdict(list)
    for node in (node for node in graph if node.op in _BETWEEN_PAIRS):
        for name in node.inputs:
            readers[name].append(node)

    def behind(name: str) -> list[Node]:
        """The nodes from a DequantizeLinear to a tensor, if they only cast and reorder it."""
        path: list[Node] = []
        while (node := producers.get(name)) and node.inputs and node not in path:
            path.append(node)
            if node.op not in REORDERS and node.op != "Cast":
                break
            name = node.inputs[0]
        return path if path and path[-1].op == DEQUANTIZE else []

    pending = [node for node in graph if node.op == DEQUANTIZE]
    for node in graph if pending else ():
        if node.op in WEIGHTED and all(paths := [behind(name) for name in node.inputs[:2]]):
            pending += [node, *(step for path in paths for step in path)]
    found = {node for node in graph if node.op == "QuantizeLinear"}
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [reader for name in node.outputs if name for reader in readers[name]]
    return {node for node in found if node.op != "Cast"}
