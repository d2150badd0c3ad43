"""The Q/DQ nodes that TensorRT takes, and what to tell those whose file has others."""

from __future__ import annotations

from typing import Iterable

from .onnx_file import Outline

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_INT8 = 3  # in onnx.proto

ADVICE = (
    "TensorRT takes only INT8 quantization that is symmetric around zero. Export the model in "
    "floating point, and run `trt-deform quantize float.onnx --calibration images/` on that. Or "
    "quantize it symmetrically with your own tool, in onnxruntime with "
    '`extra_options={"ActivationSymmetric": True}`, and run `trt-deform rewrite` on the result.'
)


def are_refused(graph: Outline, failed_ops: Iterable[str]) -> bool:
    """Whether a parser that failed at nodes of these ops did so over the Q/DQ nodes.

    Over a zero point of another type than INT8, TensorRT 8 fails before it reaches any node.
    """
    types = {**{name: n.result_type for n in graph.nodes for name in n.outputs}, **graph.types}
    zeros = [name for node in graph.nodes if node.op in _QUANTIZERS for name in node.inputs[2:]]
    other_types = any(types.get(name, 0) not in (0, _INT8) for name in zeros)
    return other_types or any(op in _QUANTIZERS for op in failed_ops)
