"""Output shapes of the ops whose dynamic sizes onnx's inference drops."""

from __future__ import annotations

from typing import Callable, List, Optional, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators import SPECS, spec_of
from trt_deform.operators.limits import NodeError

from .symbolic import Dim, Size, is_unknown, never_negative, product, quotient
from .tensor_info import TensorInfo
from .value_rules import elements

#: A shape for each output, in which None is an unknown size; empty if the rule does not apply.
_Shapes = List[List[Optional[Dim]]]
_Rule = Callable[[gs.Node, Sequence["TensorInfo"]], Optional[_Shapes]]
_END = (1 << 31) - 1


def shapes(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes:
    rule = _RULES.get(node.op)
    return (rule and rule(node, inputs)) or []


def check_divisors(node: gs.Node) -> None:
    """onnx's inference divides by these, which for zero would end the process."""
    for name in ("strides", "group", "blocksize", "num_outputs"):
        if np.min(node.attrs.get(name, 1), initial=1) < 1:
            raise ValueError(f"{name} must be positive")


def _listed(inputs: Sequence[TensorInfo], index: int) -> list[Dim | None] | None:
    array = elements(inputs[index]) if index < len(inputs) else None
    return None if array is None else array.reshape(-1).tolist()


def _reshape(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    old, new = inputs[0].shape, _listed(inputs, 1)
    if new is None:
        return None
    for axis, dim in enumerate(new):
        if dim == 0 and not node.attrs.get("allowzero"):
            new[axis] = old[axis] if old and axis < len(old) else None
        elif isinstance(dim, Size) and not never_negative(dim) and dim not in (old or ()):
            new[axis] = None
    free = [axis for axis, dim in enumerate(new) if dim in (-1, None)]
    rest = [dim for dim in new if dim is not None and dim != -1]
    for axis in free:
        solvable = len(free) == 1 and 0 not in rest
        new[axis] = quotient(product(old), product(rest)) if solvable and old is not None else None
    return [new]


def _flatten(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    old, axis = inputs[0].shape, node.attrs.get("axis", 1)
    return None if old is None else [[product(old[:axis]), product(old[axis:])]]


def _expand(_: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    old, new = inputs[0].shape, _listed(inputs, 1)
    if old is None or new is None:
        return None
    pairs = zip([1] * (len(new) - len(old)) + list(old), [1] * (len(old) - len(new)) + new)
    return [[_broadcast(a, b) for a, b in pairs]]


def _broadcast(a: Dim | None, b: Dim | None) -> Dim | None:
    if a == 1 or (isinstance(b, int) and b != 1):
        return b
    return a if b in (1, a) or isinstance(a, int) else None


def _constant_of_shape(_: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    shape = _listed(inputs, 0)
    return None if shape is None else [shape]


def _tile(_: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    old, counts = inputs[0].shape, _listed(inputs, 1)
    if old is None or counts is None:
        return None
    return [[None if count is None else dim * count for dim, count in zip(old, counts)]]


def _range(_: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    start, limit, step = map(_whole_number, inputs)
    if start is None or limit is None or step != 1:
        return None
    return [[limit - start]] if never_negative(limit - start) else None


def _whole_number(info: TensorInfo) -> Dim | None:
    """A scalar's, whatever its type."""
    if info.value is not None and info.value.size == 1 and float(info.value.item()).is_integer():
        return int(info.value.item())
    return info.sizes.item() if info.sizes is not None and info.sizes.size == 1 else None


def _concat(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    if any(info.shape is None for info in inputs):
        return None
    columns = list(zip(*(info.shape for info in inputs)))
    shape = [min(column, key=lambda dim: isinstance(dim, Size)) for column in columns]
    shape[node.attrs["axis"]] = sum(columns[node.attrs["axis"]])
    return [shape]


def _split(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    parts, axis = _listed(inputs, 1), node.attrs.get("axis", 0)
    if inputs[0].shape is None or len(inputs) < 2:
        return None
    results: _Shapes = [list(inputs[0].shape) for _ in node.outputs]
    for shape, part in zip(results, parts or [None] * len(results)):
        shape[axis] = part
    return results


def _slice(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    starts, ends, axes, steps = (_listed(inputs, index) for index in range(1, 5))
    given = [bool(tensor.name) for tensor in node.inputs] + [False] * 4
    if inputs[0].shape is None or starts is None or ends is None:
        return None
    axes = axes if given[3] else list(range(len(starts)))
    steps = steps if given[4] else [1] * len(starts)
    shape: list[Dim | None] = list(inputs[0].shape)
    if axes is None or steps is None:
        return None
    for start, end, axis, step in zip(starts, ends, axes, steps):
        if not isinstance(axis, int) or axis not in range(-len(shape), len(shape)):
            return None
        dim = shape[axis]
        bounds = [number for number in (start, end, step) if isinstance(number, int)]
        if step and isinstance(dim, int) and len(bounds) == 3:
            shape[axis] = len(range(dim)[slice(*bounds)])
        else:
            shape[axis] = _extent(dim, start, end) if step == 1 else None
    return [shape]


def _extent(dim: Dim | None, start: Dim | None, end: Dim | None) -> Dim | None:
    """A slice's, where its bounds are known to lie within the axis."""
    if dim is None or start is None or end is None:
        return None
    if isinstance(end, int) and end >= _END:
        end = dim
    if end == dim and start == 0:
        return dim
    if end == dim and start == -1 and not is_unknown(dim):
        return 1
    return end - start if all(map(never_negative, (start, end - start, dim - end))) else None


def _top_k(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    shape: list[Dim | None] = list(inputs[0].dims)
    if not shape or not (count := _listed(inputs, 1)):
        return None
    shape[node.attrs.get("axis", -1)] = count[0]
    return [shape] * len(node.outputs)


def _resize(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    if "axes" in node.attrs or node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if sizes := _listed(inputs, 3):
        return [sizes]
    scales = inputs[2].value if len(inputs) > 2 else None
    if inputs[0].shape is None or scales is None or not scales.size or (scales % 1).any():
        return None
    return [[dim * int(scale) for dim, scale in zip(inputs[0].shape, scales)]]


def _window(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    old, attrs = inputs[0].shape, node.attrs
    weight = inputs[1].shape if node.op == "Conv" else None
    kernel = attrs.get("kernel_shape") or (weight and weight[2:])
    if old is None or not kernel or attrs.get("ceil_mode"):
        return None
    if attrs.get("auto_pad", "NOTSET") != "NOTSET" or (node.op == "Conv" and not weight):
        return None
    count = len(kernel)
    pads = attrs.get("pads", [0] * 2 * count)
    strides, dilations = (attrs.get(name, [1] * count) for name in ("strides", "dilations"))
    shape: list[Dim | None] = [old[0], weight[0] if weight else old[1]]
    for i, dim in enumerate(old[2:]):
        reach = dilations[i] * (kernel[i] - 1) + 1
        shape.append(quotient(dim + pads[i] + pads[count + i] - reach + strides[i], strides[i]))
    return [shape] * len(node.outputs)


def _plugin(node: gs.Node, inputs: Sequence[TensorInfo]) -> _Shapes | None:
    try:
        return spec_of(node.op).of(node.attrs).output_shapes([info.shape for info in inputs])
    except NodeError:  # `Plugin` reports it, with the node's name
        return None


_RULES: dict[str, _Rule] = {
    "AveragePool": _window,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Conv": _window,
    "Expand": _expand,
    "Flatten": _flatten,
    "MaxPool": _window,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "TopK": _top_k,
    **dict.fromkeys(SPECS, _plugin),
}
