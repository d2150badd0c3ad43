"""Whether an ONNX graph computes mainly in FP16, judged alike on the workstation and the device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Mapping

from trt_deform.operators import nodes

FLOAT16 = 10
DEQUANTIZE = "DequantizeLinear"
#: onnx.proto's codes for FP32, FP16, float64 and BF16.
_FLOATS = (1, FLOAT16, 11, 16)
#: The attributes that name the type of a node's result.
TYPE_ATTRIBUTES = ("to", "dtype")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LAYERS = names("Conv ConvTranspose DeformConv Einsum Gemm GRU LSTM MatMul").union(nodes.DEFAULTS)
_MOVES = names(
    """Concat Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice Split Squeeze
    Tile Transpose Unsqueeze"""
)
_SOURCES = names("Cast CastLike Constant ConstantOfShape")
_NO_FLOATS = names(
    """ArgMax ArgMin Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual NonMaxSuppression
    NonZero QuantizeLinear Shape Size"""
).union(nodes.INT8)


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    #: The type of its result, where an attribute gives it.
    result_type: int = 0


def mainly_fp16(graph: Iterable[Node], sources: Mapping[str, int]) -> bool:
    """Whether most convolutions, matrix products and plugins are FP16.

    In a graph with none of these its arithmetic decides, and failing that the nodes that only move
    values. Casts and marked nodes have no vote. `sources` are the types of inputs and constants.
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
        if code not in _FLOATS or node.op in _NO_FLOATS:
            continue
        results = node.outputs if node.op == "Split" else node.outputs[:1]
        types.update(dict.fromkeys(results, code))
        if node.op not in _SOURCES and not node.name.startswith(nodes.FP32_PREFIX):
            votes = layers if node.op in _LAYERS else moves if node.op in _MOVES else arithmetic
            votes.append(code == FLOAT16)
    if quantized:
        return any(layers + arithmetic + moves)
    votes = layers or arithmetic or moves
    return 2 * sum(votes) > len(votes)
