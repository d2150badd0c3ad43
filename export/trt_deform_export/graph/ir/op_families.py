"""Families of ONNX operators."""

from __future__ import annotations

from trt_deform.formats.float_types import (
    RESHAPES,
    names,
)

#: These copy elements of their first input (Concat: of every input) and compute nothing.
LAYOUT = RESHAPES | names("Concat Expand Gather Slice Split Tile Transpose")
#: These pick or place elements by index.
PICKERS = names("GatherElements GatherND Pad ScatterElements ScatterND")
ARITHMETIC = names("Add Div Mul Sub")
ELEMENTWISE = ARITHMETIC | names(
    """Abs And Cast Ceil Clip Cos Equal Exp Floor Greater GreaterOrEqual Less LessOrEqual Log Max
    Min Mod Neg Not Or Pow Reciprocal Round Sigmoid Sign Sin Sqrt Sum Tanh Where Xor"""
)
REDUCTIONS = names(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)
#: These read only their input's shape.
MEASURES = names("Shape Size")
RANDOM = names(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)
QUANTIZERS = names("DequantizeLinear QuantizeLinear")
