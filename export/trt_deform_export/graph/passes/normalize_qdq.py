"""Q/DQ nodes, QuantizeLinear and DequantizeLinear, in the one form that every TensorRT fuses.

That is a pair with FP32 scales and INT8 zero points of 0, also on weights.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by, unpinned, walk
from trt_deform_export.graph.ir.onnx_runtime import run_node
from trt_deform_export.graph.precision import float_conversion

_UINT8_MIDDLE, _LARGEST = 128, 127
#: For a tensor or a filter of zeros: TensorRT takes only positive scales.
_LEAST_SCALE = 1e-10


def scale_for(largest: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(largest / _LARGEST, _LEAST_SCALE), np.float32)


def name_kernels(e: Editor) -> None:
    """TensorRT 8 takes a convolution's kernel from its weights only if they are a constant."""
    for node in e.find("Conv", "ConvTranspose"):
        weights = e.inferred[node.inputs[1]]
        if not isinstance(node.inputs[1], gs.Constant) and weights.static:
            node.attrs.setdefault("kernel_shape", list(weights.numbers[2:]))


def quantizer(e: Editor, op: str, tensor: gs.Tensor, scale: float) -> gs.Tensor:
    """Half of a pair, for the INT8 side of a plugin."""
    return e.op(op, tensor, np.array(scale, np.float32), np.array(0, np.int8))


def pair(
    e: Editor, tensor: gs.Tensor, scale: np.ndarray | float, axis: int | None = None
) -> gs.Tensor:
    """`tensor` through a Q/DQ pair, with one scale, or one for each channel along `axis`."""
    constants = e.constant(np.asarray(scale, np.float32)), e.constant(np.zeros_like(scale, np.int8))
    for op in ("QuantizeLinear", "DequantizeLinear"):
        tensor = e.op(op, tensor, *constants)
        tensor.inputs[0].attrs.update({} if axis is None else {"axis": axis})
    return tensor


def normalise(e: Editor) -> bool:
    """Returns whether the graph has any such node."""
    if not e.find(*op_families.QUANTIZERS):
        return False
    float_conversion.upcast_pinned(e)
    for node in e.find("DequantizeLinear"):
        with e.naming(unpinned(node.name)):
            _normalise_constant(e, node)
    e.tidy()
    for node in e.find("QuantizeLinear"):
        with e.naming(unpinned(node.name)):
            _make_signed(e, node)
    e.refresh()
    e.tidy()
    return True


def _normalise_constant(e: Editor, node: gs.Node) -> None:
    """TensorRT 8 wants a weight in floats before its pair, and a bias with no pair.

    A plugin's weights keep their rounding and lose the pair, so that BatchNorm can be folded in.
    """
    rounding = made_by(node.inputs[0], "QuantizeLinear")
    stored = _evaluate(e, rounding) if rounding else e.inferred[node.inputs[0]].value
    values = None if stored is None else _evaluate(e, node, stored)
    if stored is None or values is None:
        return
    result = e.constant(values, (rounding or node).inputs[0].name)
    moves = walk([node], lambda n: [r for r in n.outputs[0].outputs if r.op in op_families.LAYOUT])
    readers = [reader for move in moves for reader in move.outputs[0].outputs]
    if stored.dtype == np.int32 or any(reader.domain == nodes.DOMAIN for reader in readers):
        e.replace(node.outputs[0], result)
    elif not rounding and _is_symmetric(e, node, stored.dtype):
        scale = np.asarray(e.inferred[node.inputs[1]].value)
        axis = node.attrs.get("axis", 1) if scale.size > 1 else None
        e.replace(node.outputs[0], pair(e, result, scale, axis))


def _evaluate(e: Editor, node: gs.Node, first: np.ndarray | None = None) -> np.ndarray | None:
    values = [e.inferred[tensor].value for tensor in node.inputs if tensor.name]
    values[0] = values[0] if first is None else first
    found = None if any(value is None for value in values) else run_node(node, values, e.opset)
    return found[0] if found else None


def _is_symmetric(e: Editor, node: gs.Node, dtype: np.dtype | None) -> bool:
    """Whether it is symmetric 8-bit quantization: INT8 around 0, or UINT8 around 128."""
    given = len(node.inputs) > 2 and node.inputs[2].name
    zero = e.inferred[node.inputs[2]].value if given else np.zeros(1)
    if zero is None or dtype not in ("i1", "u1") or node.attrs.get("block_size"):
        return False
    return bool((zero == _UINT8_MIDDLE * (dtype == np.uint8)).all())


def _make_signed(e: Editor, node: gs.Node) -> None:
    """UINT8 around 128 is INT8 by another name. TensorRT 8 also needs each zero point given."""
    stored = node.outputs[0]
    group = [node, *stored.outputs]
    if e.is_output(stored) or any(reader.op != "DequantizeLinear" for reader in group[1:]):
        return
    scales = [e.inferred[each.inputs[1]].value for each in group]
    symmetric = all(_is_symmetric(e, each, e.inferred[stored].dtype) for each in group)
    if symmetric and all(scale is not None for scale in scales):
        for each, scale in zip(group, scales):
            each.inputs = [*each.inputs[:2], e.constant(np.zeros_like(scale, np.int8))]
            each.attrs = {name: value for name, value in each.attrs.items() if name == "axis"}
        stored.dtype = None


def is_quantized(model: onnx.ModelProto) -> bool:
    return any(node.op_type in op_families.QUANTIZERS for node in model.graph.node)
