"""Workarounds: forms that TensorRT's parser reads, for options and types that it gets wrong.

Each is a `decompositions.Rewrite`. `parser_bugs.BUGS` says when it applies.
"""

from __future__ import annotations

from collections import Counter
from typing import Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor

from .decompositions import like

INT32_MAX = (1 << 31) - 1
#: The values of keep_aspect_ratio_policy under which Resize takes its sizes as they are.
STRETCH = (None, "stretch")


def given(node: gs.Node, index: int) -> gs.Tensor | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def value(e: Editor, node: gs.Node, index: int) -> np.ndarray | None:
    """An input's value, if it is there and constant."""
    tensor = given(node, index)
    return None if tensor is None else e.inferred[tensor].value


def _are_axes(e: Editor, tensor: gs.Tensor, axes: Sequence[int]) -> bool:
    rank = len(e.inferred[tensor].dims)
    return bool(rank) and all(-rank <= axis < rank for axis in axes)


def drop_unused_ports(e: Editor, node: gs.Node, results: set[int]) -> None:
    """The parser counts inputs and outputs, empty and unused ones too. `results` holds ids."""
    schema = onnx.defs.get_schema(node.op, e.opset)
    while len(node.inputs) > schema.min_input and not node.inputs[-1].name:
        node.inputs.pop()
    if node.op in ("Dropout", "LayerNormalization", "MaxPool"):
        extras = node.outputs[1:]
        if not any((tensor.name and tensor.outputs) or id(tensor) in results for tensor in extras):
            node.outputs = node.outputs[:1]


def via_fp32(e: Editor, node: gs.Node) -> gs.Tensor:
    """The op in FP32, for booleans and other small integers, or where only the sign counts."""
    formal = onnx.defs.get_schema(node.op, e.opset).inputs
    data = formal[node.op == "Where"].type_str
    inputs = [
        e.cast(tensor, np.float32) if tensor.name and role.type_str == data else tensor
        for tensor, role in zip(node.inputs, formal)
    ]
    return e.cast(e.op(node.op, *inputs, **node.attrs), e.inferred.dtype(node.outputs[0]))


def exponent_like_base(e: Editor, node: gs.Node) -> gs.Tensor:
    x, exponent = node.inputs
    return e.op("Pow", x, e.cast(exponent, e.inferred.dtype(x)))


def neg_as_sub(e: Editor, node: gs.Node) -> gs.Tensor:
    return e.op("Sub", like(e, node.inputs[0], 0), node.inputs[0])


def relu_as_max(e: Editor, node: gs.Node) -> gs.Tensor:
    return e.op("Max", node.inputs[0], like(e, node.inputs[0], 0))


def slice_shape(e: Editor, node: gs.Node) -> gs.Tensor:
    bounds = node.attrs.get("start", 0), node.attrs.get("end", INT32_MAX)
    return e.slice(e.op("Shape", node.inputs[0]), 0, *bounds)


def no_axes(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """A reduction over an empty list of axes is over all of them, or over none."""
    if not node.attrs.get("noop_with_empty_axes"):
        return e.op(node.op, node.inputs[0], **node.attrs)
    plain = node.op in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
    return node.inputs[0] if plain else None


def slice_axes(e: Editor, node: gs.Node) -> None:
    starts = e.inferred[node.inputs[1]]
    if starts.static and starts.dtype is not None:
        axes = e.constant(np.arange(starts.count, dtype=starts.dtype))
        node.inputs = [*node.inputs[:3], axes, *node.inputs[4:]]


def padding(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """Pads for every axis, and a Slice for those that are negative."""
    x, pads, axes = node.inputs[0], value(e, node, 1), value(e, node, 3)
    if pads is None or pads.size % 2:
        return None
    pads = pads.reshape(2, -1)
    if given(node, 3) is not None:
        if axes is None or axes.shape != pads.shape[1:] or not _are_axes(e, x, axes.tolist()):
            return None
        some, pads = pads, np.zeros((2, len(e.inferred[x].dims)), np.int64)
        pads[:, axes] = some

    def padded(tensor: gs.Tensor) -> gs.Tensor:
        wider = np.maximum(pads, 0).ravel()
        return e.op("Pad", tensor, wider, *node.inputs[2:3], **node.attrs) if any(wider) else tensor

    def cropped(tensor: gs.Tensor) -> gs.Tensor:
        starts, ends = np.maximum(-pads[0], 0), np.where(pads[1] < 0, pads[1], INT32_MAX)
        return e.op("Slice", tensor, starts, ends, np.arange(len(ends)))

    # A crop may reach into the constant on the other side. The other modes copy from what is left.
    constant = node.attrs.get("mode", "constant") == "constant"
    return cropped(padded(x)) if constant else padded(cropped(x))


def resize_axes(e: Editor, node: gs.Node) -> None:
    """Scales or sizes for every axis."""
    x, index = node.inputs[0], 2 if given(node, 3) is None else 3
    stretches = node.attrs.get("keep_aspect_ratio_policy") in STRETCH
    if not (stretches and _are_axes(e, x, node.attrs["axes"])):
        return
    rank = len(e.inferred[x].dims)
    order = np.arange(rank)
    axes = node.attrs.pop("axes")
    order[axes] = rank + np.arange(len(axes))
    others = np.ones(rank, np.float32) if index == 2 else e.op("Shape", x)
    node.inputs[index] = e.op("Gather", e.op("Concat", others, node.inputs[index], axis=0), order)


def kernel_shape(e: Editor, node: gs.Node) -> None:
    kernel = e.inferred[node.inputs[1]].dims[2:]
    if kernel and all(isinstance(size, int) for size in kernel):
        node.attrs["kernel_shape"] = list(kernel)


def separate_bias(e: Editor, node: gs.Node) -> gs.Tensor | None:
    x, weight, bias = node.inputs
    shape = e.inferred[weight].shape
    if shape is None:
        return None
    column = e.reshape(bias, -1, *[1] * (len(shape) - 2))
    return e.op("Add", e.op(node.op, x, weight, **node.attrs), column)


def explicit_pads(e: Editor, node: gs.Node) -> None:
    """ConvTranspose's pads in place of its output_shape."""
    x, weight, attrs = e.inferred[node.inputs[0]], e.inferred[node.inputs[1]], node.attrs
    if x.shape is None or not weight.static or not all(isinstance(d, int) for d in x.shape[2:]):
        return
    sizes, kernel = np.array(x.shape[2:]), np.array(weight.dims[2:])
    full = (sizes - 1) * attrs.get("strides", 1) + (kernel - 1) * attrs.get("dilations", 1) + 1
    total = full + attrs.get("output_padding", 0) - attrs["output_shape"][-len(sizes) :]
    if (total >= 0).all():
        less, more = (total // 2).tolist(), (total - total // 2).tolist()
        attrs["pads"] = less + more if attrs.pop("auto_pad", "") == "SAME_UPPER" else more + less
        del attrs["output_shape"]


def separate_factors(e: Editor, node: gs.Node) -> gs.Tensor:
    attrs, (a, b, *bias) = dict(node.attrs), node.inputs
    alpha, beta = (like(e, a, attrs.pop(name, 1)) for name in ("alpha", "beta"))
    bias = [e.op("Mul", tensor, beta) for tensor in bias]
    if alpha == 1:
        return e.op("Gemm", a, b, *bias, **attrs)
    product = e.op("Mul", e.op("Gemm", a, b, **attrs), alpha)
    return e.op("Add", product, *bias) if bias else product


def zero_bias(e: Editor, node: gs.Node) -> None:
    scale = e.inferred[node.inputs[1]]
    if scale.static:
        node.inputs.append(e.constant(np.zeros(scale.numbers, scale.dtype)))


def lowest_score_threshold(e: Editor, node: gs.Node) -> None:
    overlap = given(node, 3) or e.constant([0.0])
    node.inputs = [*node.inputs[:3], overlap, e.constant([float(np.finfo(np.float32).min)])]


def abs_input(e: Editor, node: gs.Node) -> None:
    node.inputs[0] = e.op("Abs", node.inputs[0])


def channel_axis(_: Editor, node: gs.Node) -> None:
    node.attrs["axis"] = 1


def terms(node: gs.Node) -> list[str]:
    """The labels of each of an Einsum's inputs."""
    return str(node.attrs["equation"]).replace(" ", "").partition("->")[0].split(",")


def pairwise_einsum(e: Editor, node: gs.Node) -> gs.Tensor | None:
    """An Einsum of many inputs, as several of two."""
    labels, equation = terms(node), node.attrs["equation"].replace(" ", "")
    if "." in equation:
        return None
    single = sorted(label for label, count in Counter("".join(labels)).items() if count == 1)
    output = equation.partition("->")[2] if "->" in equation else "".join(single)
    result, left = node.inputs[0], labels[0]
    for index, right in enumerate(labels[1:], 1):
        later = "".join(labels[index + 1 :])
        needed = [label for label in dict.fromkeys(left + right) if label in output + later]
        kept = "".join(needed) if index + 1 < len(labels) else output
        result = e.op("Einsum", result, node.inputs[index], equation=f"{left},{right}->{kept}")
        left = kept
    return result


def arg_of_row(e: Editor, node: gs.Node) -> gs.Tensor:
    """ArgMax or ArgMin of a vector. The layer behind them needs two axes."""
    attrs = {**node.attrs, "axis": 1, "keepdims": 0}
    place = e.op(node.op, e.reshape(node.inputs[0], 1, -1), **attrs)
    return place if node.attrs.get("keepdims", 1) else e.along("Squeeze", place, [0])
