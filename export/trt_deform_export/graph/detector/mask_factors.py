"""Taking the product that makes each query's mask out of a graph, and keeping its two factors."""

from __future__ import annotations

import math
from string import ascii_uppercase
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats.float_types import REORDERS
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by

from .extras import MAX_PROTOTYPES

#: Stands for a dynamic batch.
_BATCH = 2


def factors(
    e: Editor, masks: gs.Tensor, shape: Sequence[int]
) -> tuple[gs.Tensor, gs.Tensor] | None:
    """Coefficients [N, Q, C] and prototypes [N, C, h, w] of masks [N, *shape], if it has such.

    The product may be followed by changes of layout, and by a scale and a bias for all masks.
    """
    batch = next((n for n in e.inferred[masks].dims[:1] if isinstance(n, int)), _BATCH)
    # Each element's place in the masks is carried back to the product.
    places = order = np.arange(batch * math.prod(shape), dtype=np.int32)
    tensor, scale, bias = masks, 1.0, 0.0
    while node := made_by(tensor, "Cast", *REORDERS, *op_families.ARITHMETIC):
        if node.op == "Transpose":
            if (places := _shaped(e, places, tensor)).ndim < 2:
                return None
            places = places.transpose(np.argsort(node.attrs.get("perm", range(places.ndim)[::-1])))
        tensor = node.inputs[0]
        if node.op in op_families.ARITHMETIC:
            swapped = node.op in ("Add", "Mul") and isinstance(tensor, gs.Constant)
            tensor, other = list(node.inputs)[:: -1 if swapped else 1]
            if not isinstance(other, gs.Constant) or other.values.size != 1:
                return None
            number = float(other.values.item())
            bias += scale * {"Add": number, "Sub": -number}.get(node.op, 0)
            scale *= number ** {"Mul": 1, "Div": -1}.get(node.op, 0)
    product, places = made_by(tensor, "MatMul", "Einsum"), _shaped(e, places, tensor)
    if product is None or not (labels := _labels(e, product)) or places.ndim != len(labels[2]):
        return None

    *terms, result = labels
    shared = [letter for letter in result if all(letter in term for term in terms)]
    (summed,) = {*terms[0], *terms[1]} - {*result}
    sizes = dict(zip(result, places.shape))
    for first, second in ((0, 1), (1, 0)):
        queries, cells = ([x for x in result if x not in terms[n]] for n in (second, first))
        counts = [math.prod(sizes[letter] for letter in each) for each in (shared, queries)]
        arranged = places.transpose([result.index(x) for x in (*shared, *queries, *cells)])
        width = e.inferred[product.inputs[first]].dims[terms[first].index(summed)]
        fits = isinstance(width, int) and width < MAX_PROTOTYPES and counts == [batch, shape[0]]
        if fits and np.array_equal(arranged.ravel(), order):
            rows, maps = (
                e.transpose(product.inputs[n], *map(terms[n].index, (*shared, *letters)))
                for n, letters in ((first, (*queries, summed)), (second, (summed, *cells)))
            )
            rows, maps = (
                e.reshape(rows, -1, shape[0], width),
                e.reshape(maps, -1, width, *shape[1:]),
            )
            return _with(e, rows, maps, scale, bias, shape)
    return None


def _shaped(e: Editor, places: np.ndarray, tensor: gs.Tensor) -> np.ndarray:
    """In the tensor's shape; flat if more than one of its sizes is unknown."""
    dims = [n if isinstance(n, int) else -1 for n in e.inferred[tensor].dims]
    return places.reshape(dims if dims and dims.count(-1) < 2 else -1)


def _labels(e: Editor, product: gs.Node) -> list[str] | None:
    """Those of its two factors and its result, if it sums over one axis and broadcasts none."""
    shapes = [e.inferred[tensor].dims for tensor in product.inputs]
    leading = ascii_uppercase[: max(len(shapes[0]) - 2, 0)]
    equation = product.attrs.get("equation", f"{leading}ik,{leading}kj->{leading}ij")
    labels = equation.replace(" ", "").replace("->", ",").split(",")
    if len(shapes) != 2 or len(labels) != 3 or [*map(len, labels[:2])] != [*map(len, shapes)]:
        return None
    one, other = (dict(zip(term, shape)) for term, shape in zip(labels, shapes))
    summed = {*one, *other} - {*labels[2]}
    same = all((one[x] == 1) == (other[x] == 1) for x in one.keys() & other)
    plain = all(len({*term}) == len(term) for term in labels)
    return labels if same and plain and len(summed) == 1 and summed <= one.keys() & other else None


def _with(
    e: Editor, rows: gs.Tensor, maps: gs.Tensor, scale: float, bias: float, shape: Sequence[int]
) -> tuple[gs.Tensor, gs.Tensor]:
    """The scale goes into the coefficients, and the bias is that of one more prototype."""
    dtype = e.inferred.dtype(rows)

    def joined(tensor: gs.Tensor, more: np.ndarray, axis: int) -> gs.Tensor:
        batch = e.join(e.size(tensor, 0), *[1] * (more.ndim - 1))
        return e.op("Concat", tensor, e.op("Expand", more, batch), axis=axis)

    if scale != 1:
        rows = e.op("Mul", rows, np.array(scale, dtype))
    if bias:
        rows = joined(rows, np.full((1, shape[0], 1), bias, dtype), 2)
        maps = joined(maps, np.ones((1, 1, *shape[1:]), dtype), 1)
    return rows, maps
