"""What is known of a node's values when its inputs are not all constant."""

from __future__ import annotations

from typing import Callable, Optional, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import RESHAPES, names
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.onnx_runtime import run_node

from .symbolic import Dim, Size, is_too_complex, never_negative, product, quotient
from .tensor_info import MAX_SIZES, TensorInfo

_MAX_ITEM = 1 << 24
_SHAPED = names("ConstantOfShape Expand Reshape Resize Tile")
_PER_ITEM = (
    op_families.LAYOUT | op_families.ELEMENTWISE | op_families.REDUCTIONS | _SHAPED | {"CumSum"}
)

#: One number of a small integer tensor, or None if it is not known.
Element = Optional[Dim]


def deduce(
    node: gs.Node, inputs: Sequence[TensorInfo], results: Sequence[TensorInfo], opset: int
) -> None:
    """Fill in `results`, whose types and shapes are set."""
    if all(_is_small(result) for result in results):
        for result, sizes in zip(results, _sizes(node, inputs, results, opset)):
            if any(size is None or isinstance(size, Size) for size in sizes.flat):
                result.sizes = sizes
            else:
                result.value = sizes.astype(result.dtype)
    elif node.op == "Cast" and results[0].shape == () and results[0].dtype == np.float32:
        results[0].sizes = inputs[0].sizes  # for a Range of floats
    fill = _fill(node, inputs, opset)
    items = _items(node, inputs, results, opset) if fill is None else None
    for index, result in enumerate(results):
        result.item = items[index] if items else None
        result.fill = _only_value(result.item) if fill is None else fill
        if result.fill is not None and result.static and result.count <= _MAX_ITEM:
            result.value = np.full(result.numbers, result.fill)
        elif result.fill is not None and _is_batch(result):
            result.item = np.broadcast_to(result.fill, (1, *result.numbers))


def elements(info: TensorInfo) -> np.ndarray | None:
    """A small integer tensor as an object array, with None for each unknown element."""
    if not _is_small(info):
        return None
    if info.value is not None:
        return info.value.astype(object)
    return np.full(info.numbers, None) if info.sizes is None else info.sizes


def uniform(info: TensorInfo) -> np.generic | None:
    """The one number that every element holds, or None."""
    return _only_value(info.value) if info.fill is None else info.fill


def _only_value(array: np.ndarray | None) -> np.generic | None:
    if array is None or not array.size or array.flat[0] != array.flat[-1]:
        return None
    return array.flat[0] if (array == array.flat[0]).all() else None


def _is_small(info: TensorInfo) -> bool:
    integers = info.dtype is not None and info.dtype.name in ("int32", "int64", "bool")
    return integers and info.static and info.count <= MAX_SIZES


def _is_batch(info: TensorInfo) -> bool:
    """Whether axis 0, and no other, is dynamic."""
    first, *rest = info.shape or (0,)
    static = all(isinstance(dim, int) for dim in rest)
    return isinstance(first, Size) and static and info.count <= _MAX_ITEM


def _sizes(
    node: gs.Node, inputs: Sequence[TensorInfo], results: Sequence[TensorInfo], opset: int
) -> list[np.ndarray]:
    if node.op in op_families.MEASURES and inputs[0].shape is not None:
        dims = inputs[0].shape[node.attrs.get("start", 0) : node.attrs.get("end")]
        return [np.array(dims if node.op == "Shape" else product(dims), object)]
    if all(info.sizes is None for info in inputs) and node.op != "Concat":
        return []
    arrays = [array for array in map(elements, inputs) if array is not None]
    if len(arrays) < len(inputs):
        return []
    if node.op in RESHAPES or (node.op == "Cast" and results[0].dtype != bool):
        fits = arrays[0].size == results[0].count
        return [arrays[0].reshape(results[0].numbers)] if fits else []
    if node.op in op_families.LAYOUT:
        return _moved(node, inputs, arrays, opset)
    if node.op in _SCALAR_RULES:
        rule = np.frompyfunc(_SCALAR_RULES[node.op], len(arrays), 1)
        return [np.array(rule(*arrays), object)]
    whole = node.op == "ReduceProd" and results[0].count == 1
    if whole and None not in arrays[0].reshape(-1).tolist():
        return [np.full(results[0].numbers, product(arrays[0].flat), object)]
    return []


def _moved(
    node: gs.Node, inputs: Sequence[TensorInfo], arrays: list[np.ndarray], opset: int
) -> list[np.ndarray]:
    """Run a layout op on the elements' numbers, then look the elements up."""
    count = len(arrays) if node.op == "Concat" else 1
    table: list[Element] = []
    numbered = []
    for array in arrays[:count]:
        numbered.append(np.arange(len(table), len(table) + array.size).reshape(array.shape))
        table += array.reshape(-1).tolist()
    rest = [info.value for info in inputs[count:]]
    if any(value is None for value in rest):
        return []
    moved = run_node(node, numbered + rest, opset) or []
    return [np.array(np.array(table, object)[numbers], object) for numbers in moved]


def _known(rule: Callable[[Dim, Dim], Element]) -> Callable[[Element, Element], Element]:
    def apply(a: Element, b: Element) -> Element:
        result = None if a is None or b is None else rule(a, b)
        return None if result is None or is_too_complex(result) else result

    return apply


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b or not (isinstance(a, Size) or isinstance(b, Size)):
        return bool(a == b)
    return False if never_negative(a - b - 1) or never_negative(b - a - 1) else None


def _divide(a: Dim, b: Dim) -> Element:
    return quotient(a, b) if b != 0 and never_negative(a) and never_negative(b) else None


_SCALAR_RULES: dict[str, Callable[..., Element]] = {
    "Add": _known(lambda a, b: a + b),
    "Sub": _known(lambda a, b: a - b),
    "Mul": _known(lambda a, b: a * b),
    "Div": _known(_divide),
    "Equal": _known(_equal),
    "Where": lambda test, a, b: None if test is None else a if test else b,
}


def _fill(node: gs.Node, inputs: Sequence[TensorInfo], opset: int) -> np.generic | None:
    if node.op == "ConstantOfShape":
        return node.attrs["value"].values.flat[0] if "value" in node.attrs else np.float32(0)
    if node.op == "Concat" or node.op in op_families.ELEMENTWISE:
        if any(info.fill is None and info.value is None for info in inputs):
            return None
        fills = [uniform(info) for info in inputs]
        if any(fill is None for fill in fills):
            return None
        if node.op == "Concat":
            return _only_value(np.array(fills))
        outputs = run_node(node, [np.asarray(fill) for fill in fills], opset)
        return _only_value(outputs[0]) if outputs else None
    nearest = node.op == "Resize" and node.attrs.get("mode", "nearest") == "nearest"
    cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return (
        uniform(inputs[0]) if node.op in op_families.LAYOUT or (nearest and not cropped) else None
    )


def _items(
    node: gs.Node, inputs: Sequence[TensorInfo], results: Sequence[TensorInfo], opset: int
) -> list[np.ndarray] | None:
    """With one dynamic axis, leading in inputs and outputs alike, these ops keep items apart."""
    if node.op not in _PER_ITEM or not all(_is_batch(result) for result in results):
        return None
    batch = results[0].dims[0]
    values = []
    for index, (tensor, info) in enumerate(zip(node.inputs, inputs)):
        is_shape = node.op in _SHAPED and (index > 0 or node.op == "ConstantOfShape")
        if info.value is not None or not tensor.name:
            values.append(info.value)
        elif info.item is not None and info.dims[0] == batch:
            values.append(info.item)
        elif is_shape and info.sizes is not None and info.sizes.ndim == 1:
            dims = [1 if dim == batch else dim for dim in info.sizes]
            if not all(isinstance(dim, int) for dim in dims):
                return None
            values.append(np.array(dims, info.dtype))
        else:
            return None
    if node.op == "CumSum":
        axis, rank = values[1], len(results[0].dims)
        if axis is None or axis.size != 1 or axis.item() % rank == 0:
            return None
    if node.op == "Reshape" and inputs[0].item is None:
        return None
    return run_node(node, values, opset)
