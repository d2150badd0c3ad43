"""Standard ops in the forms that TensorRT runs fastest without Myelin, its fusing compiler.

Myelin seldom takes the layers around a plugin. TensorRT's other rules fuse far less, and each
layer that they leave is a launch and a pass over memory.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import REORDERS
from trt_deform_export.graph.analysis.shape_inference.symbolic import is_unknown
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, producer, unpinned

_MAX_DENSE_WEIGHTS = 1 << 22


def use_fast_forms(editor: Editor) -> None:
    """The graph must have its FP32 pins, so that no pinned node is fused with a linear layer."""
    for op, rule in (
        ("MatMul", _linear),
        ("Mul", _scale),
        ("ReduceMean", _mean_square),
        ("ConvTranspose", join_groups),
        ("Concat", _joined_upsampling),
        ("Concat", _joined_residuals),
    ):
        for node in editor.find(op):
            with editor.naming(unpinned(node.name)):
                rule(editor, node)
        editor.tidy()


def _linear(e: Editor, product: gs.Node) -> None:
    """A bias, and then a ReLU or a residual, are fused only with a product of two matrices."""
    x, weight = product.inputs
    shape, add = e.inferred[x].shape, _next(e, product)
    # Reshape cannot be given a size of zero, which one that depends on values may be.
    if shape is None or len(shape) < 3 or 0 in shape or any(map(is_unknown, shape)):
        return
    if not _is_weight(e, weight, 2) or add is None or add.op != "Add":
        return
    bias, (inputs, outputs) = _other(add, product), weight.shape
    if not _is_weight(e, bias, 1) or bias.shape[0] != outputs:
        return
    y, last = e.op("Gemm", e.reshape(x, -1, inputs), weight, bias), add
    after, result = _next(e, add), (*shape[:-1], outputs)
    if after and after.op == "Relu":
        y, last = e.op("Relu", y), after
    elif after and after.op == "Add" and e.inferred[_other(after, add)].shape == result:
        y, last = e.op("Add", y, e.reshape(_other(after, add), -1, outputs)), after
    sizes = [e.size(x, axis) for axis in range(len(shape) - 1)]
    e.replace(last.outputs[0], e.reshape(y, *sizes, outputs))
    e.settle()


def _scale(e: Editor, node: gs.Node) -> None:
    """A constant factor, such as attention's, goes into the linear layer before it."""
    x, factor = node.inputs
    if not _is_weight(e, factor, 0) or factor.dtype != np.float32 or not 0 < factor.values <= 1:
        return
    source = producer(x)
    while source and _next(e, source) and source.op in REORDERS:
        source = producer(source.inputs[0])
    if source is None or source.op != "Gemm" or _next(e, source) is None:
        return
    rows, *weights = source.inputs
    if all(isinstance(tensor, gs.Constant) for tensor in weights):
        source.inputs = [rows, *(e.constant(t.values * factor.values, t.name) for t in weights)]
        e.replace(node.outputs[0], x)


def _mean_square(e: Editor, mean: gs.Node) -> None:
    """A square is fused with its reduction only if they are a Mul and a ReduceSum."""
    square, axes = made_by(mean.inputs[0], "Pow"), mean.attrs.get("axes")
    if square is None or not axes:
        return
    x, exponent = square.inputs
    info = e.inferred[x]
    if info.dtype != np.float32 or info.shape is None or not _is_weight(e, exponent, 0):
        return
    if not all(-len(info.shape) <= axis < len(info.shape) for axis in axes):
        return
    sizes = [info.shape[axis] for axis in axes]
    if exponent.values == 2 and all(isinstance(size, int) and size for size in sizes):
        keep = mean.attrs.get("keepdims", 1)
        total = e.along("ReduceSum", e.op("Mul", x, x), axes, keepdims=keep)
        e.replace(
            mean.outputs[0],
            e.op("Mul", total, 1 / math.prod(size for size in sizes if isinstance(size, int))),
        )


def join_groups(e: Editor, node: gs.Node) -> None:
    """Without cuDNN each group is a launch of its own, so zeros join the groups into one."""
    groups, weight = node.attrs.get("group", 1), node.inputs[1]
    if groups < 2 or not isinstance(weight, gs.Constant):
        return
    sound = len(weight.shape) > 2 and weight.values.size and not weight.shape[0] % groups
    if sound and weight.values.size * groups <= _MAX_DENSE_WEIGHTS:
        inputs, outputs, *kernel = weight.shape
        dense = np.zeros((groups, inputs // groups, groups, outputs, *kernel), weight.values.dtype)
        dense[range(groups), :, range(groups)] = weight.values.reshape(groups, -1, outputs, *kernel)
        node.inputs[1] = e.constant(dense.reshape(inputs, groups * outputs, *kernel), weight.name)
        node.attrs["group"] = 1


def _joined_residuals(e: Editor, join: gs.Node) -> None:
    """A 1×1 convolution of residual blocks' results, as DLA has it, is a sum over them.

    A layer that adds a residual cannot write into a Concat, so each part would be copied.
    """
    conv, parts = _next(e, join), list(join.inputs)
    if conv is None or conv.op != "Conv" or join.attrs["axis"] != 1 or len(parts) < 2:
        return
    _, weight, *bias = conv.inputs
    if not _is_weight(e, weight, 4) or tuple(weight.shape[2:]) != (1, 1):
        return
    widths = [n for part in parts for n in e.inferred[part].dims[1:2] if isinstance(n, int)]
    if len(widths) != len(parts) or sum(widths) != weight.shape[1]:
        return
    # Each part writes and reads the whole sum, which only pays if that is no wider than the parts.
    if 2 * min(widths) < weight.shape[0] or not any(map(_ends_residual_block, parts)):
        return
    total = None
    for part, values in zip(parts, np.split(weight.values, np.cumsum(widths)[:-1], 1)):
        own = e.op("Conv", part, e.constant(values, weight.name), *bias, **conv.attrs)
        e.rename(own.inputs[0], conv.name)
        total, bias = own if total is None else e.op("Add", own, total), []
    e.replace(conv.outputs[0], total)
    e.settle()


def _joined_upsampling(e: Editor, join: gs.Node) -> None:
    """The 1×1 convolutions of an upsampled map and a finer one read the first while it is small.

    A Resize cannot write into a Concat, so its result would be copied.
    """
    convs, parts = list(join.outputs[0].outputs), list(join.inputs)
    resizes = [node for part in parts if (node := made_by(part, "Resize")) and _next(e, node)]
    if len(parts) != 2 or len(resizes) != 1 or join.attrs["axis"] != 1:
        return
    resize, place = resizes[0], parts[1] is resizes[0].outputs[0]
    small, *options = resize.inputs
    before, after = e.inferred[small].dims, e.inferred[parts[place]].dims
    if len(before) != 4 or before[:2] != after[:2] or not isinstance(before[1], int):
        return
    factors = e.inferred[options[1]].value if len(options) == 2 else None
    linear = "crop" not in resize.attrs.get("coordinate_transformation_mode", "")
    if factors is None or factors.size != 4 or factors.prod() < 4 or not linear:
        return
    if e.is_output(join.outputs[0]) or not all(_is_pointwise(e, conv) for conv in convs):
        return
    # Their results are upsampled instead, which only pays if those are no wider.
    if sum(conv.inputs[1].shape[0] for conv in convs) <= before[1]:
        for conv in convs:
            _, weight, *bias = conv.inputs
            halves = np.split(weight.values, [-before[1] if place else before[1]], 1)
            with e.naming(f"{conv.name}/coarse"):
                coarse = e.op("Conv", small, e.constant(halves[place], weight.name), **conv.attrs)
            upsampled = e.op("Resize", coarse, *options, **resize.attrs)
            with e.naming(conv.name):
                own = e.constant(halves[not place], weight.name)
                fine = e.op("Conv", parts[not place], own, *bias, **conv.attrs)
            e.replace(conv.outputs[0], e.op("Add", fine, upsampled))
        e.settle()


def _is_pointwise(e: Editor, node: gs.Node) -> bool:
    if node.op != "Conv" or node.domain or is_pinned(node) or e.is_nested(node):
        return False
    weight, attrs = node.inputs[1], node.attrs
    plain = {attrs.get("group", 1), *attrs.get("strides", ())} == {1}
    single = _is_weight(e, weight, 4) and tuple(weight.shape[2:]) == (1, 1)
    return plain and single and not any(attrs.get("pads", ()))


def _ends_residual_block(tensor: gs.Tensor) -> bool:
    relu = made_by(tensor, "Relu")
    add = relu and made_by(relu.inputs[0], "Add")
    return bool(add and any(made_by(each, "Conv") for each in add.inputs))


def _is_weight(e: Editor, tensor: gs.Tensor, rank: int) -> bool:
    constant = isinstance(tensor, gs.Constant)
    return constant and e.inferred[tensor].is_float and len(tensor.shape) == rank


def _next(e: Editor, node: gs.Node) -> gs.Node | None:
    """The one node that reads the node's output, if both may be fused."""
    # Not `only_reader`: a Shape that reads the output would keep the unfused node alive.
    readers = node.outputs[0].outputs
    if len(readers) != 1 or e.is_output(node.outputs[0]):
        return None
    (reader,) = readers
    plain = not any(n.domain or is_pinned(n) for n in (node, reader))
    return reader if plain and not e.is_nested(reader) else None


def _other(node: gs.Node, source: gs.Node) -> gs.Tensor:
    """The operand of `node` that `source` does not make."""
    return next(tensor for tensor in node.inputs if tensor is not source.outputs[0])
