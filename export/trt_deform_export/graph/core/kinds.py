"""Families of ONNX operators."""

from __future__ import annotations

from trt_deform.formats.float_types import names as names

#: These keep the order of their first input's elements.
RESHAPES = names("Flatten Identity Reshape Squeeze Unsqueeze")
#: These keep all of its elements, in any order.
REORDERS = RESHAPES | {"Transpose"}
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
#: Given a constant as their second input, these are a network's layers.
WEIGHTED = names("Conv ConvTranspose Gemm MatMul")
#: TensorRT computes these within the layer before them.
EPILOGUES = names(
    "Add BatchNormalization Clip HardSigmoid HardSwish LeakyRelu Mul PRelu Relu Sigmoid"
)
#: TensorRT runs these on INT8, where they stand between Q/DQ nodes of one scale.
INT8_MOVES = names("AveragePool Concat MaxPool Resize Slice Split")
