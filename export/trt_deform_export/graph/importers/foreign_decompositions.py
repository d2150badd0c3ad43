"""Decomposing other projects' plugin nodes that need no plugin: standard ops compute the same."""

from __future__ import annotations

import math
from functools import partial
from itertools import combinations, permutations, product
from typing import Callable

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform_export.graph.analysis.traversal import upstream
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, is_pinned
from trt_deform_export.graph.precision.fp32_pins import set_pins

from .foreign_node import Converter, ForeignNode

_F32 = np.float32
_PADDINGS = ("zeros", "border", "reflection")
#: Poses and cameras. Beyond this, the cofactors' terms are many and cancel.
_MAX_BY_COFACTORS = 4
#: Elimination takes about 15 nodes for each row.
_MAX_ROWS = 32


def _sampled(e: Editor, x: gs.Tensor, grid: gs.Tensor, **attrs: str | int) -> gs.Tensor:
    """In FP32, since GridSample takes one type for its data and its grid."""
    result = e.op("GridSample", e.cast(x, _F32), grid, domain="", **attrs)
    return e.cast(result, e.inferred[x].dtype or _F32)


def _mode(node: ForeignNode, name: str) -> str:
    old = node.editor.opset < 20
    return node.choice(name, ("bi" * old + "linear", "nearest", "bi" * old + "cubic"))


def _sampler(to_grid: Callable[[Editor, gs.Tensor], gs.Tensor], node: ForeignNode) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("x grid")
    if any(len(e.inferred[tensor].dims) == 5 for tensor in inputs.values()):
        raise ExportError("it samples a volume, which TensorRT's GridSample cannot")
    node.check_ranks(inputs, x=4, grid=4)
    attrs: dict[str, str | int] = {
        "mode": _mode(node, "interpolation_mode"),
        "padding_mode": node.choice("padding_mode", _PADDINGS),
        "align_corners": int(bool(node.number("align_corners", 0))),
    }
    grid = to_grid(e, e.cast(inputs["grid"], _F32))
    if isinstance(last := (e.inferred[grid].dims or [2])[-1], int) and last != 2:
        raise node.fault(f"its grid must hold pairs, and holds {last} values for each point")
    return _sampled(e, inputs["x"], grid, **attrs)


def _bevformer_grid(e: Editor, grid: gs.Tensor) -> gs.Tensor:
    """It is [N, 2, H, W], and runs from -10 to 10."""
    return e.op("Div", e.transpose(grid, 0, 2, 3, 1), 10.0)


def _rotate(node: ForeignNode) -> gs.Tensor:
    """An image [C, H, W], turned anticlockwise by degrees around (x, y) in pixels."""
    e, inputs = node.editor, node.inputs("image angle center")
    image, mode = inputs["image"], _mode(node, "interpolation")
    node.check_ranks(inputs, image=3)
    for role, count in (("angle", 1), ("center", 2)):
        if (info := e.inferred[inputs[role]]).static and info.count != count:
            raise node.fault(f"the size of {role} must be {count}, got {info.count}")
    angle = e.op("Mul", e.reshape(e.cast(inputs["angle"], _F32), 1, 1, 1, 1), math.pi / 180)
    centre = e.reshape(e.cast(inputs["center"], _F32), 1, 1, 1, 2)
    cos, sin = e.op("Cos", angle), e.op("Sin", angle)
    height, width = e.size(image, 1), e.size(image, 2)

    def along(size: gs.Tensor, part: int, *shape: int) -> gs.Tensor:
        """The pixels' centres, from the centre of rotation."""
        line = e.cast(e.op("Range", 0, e.op("Gather", size, 0), 1), _F32)
        line = e.reshape(e.op("Add", line, 0.5), *shape)
        return e.op("Sub", line, e.slice(centre, 3, part, part + 1))

    across = e.op("Mul", along(width, 0, 1, 1, -1, 1), e.op("Concat", cos, sin, axis=3))
    down = e.op("Mul", along(height, 1, 1, -1, 1, 1), e.op("Concat", e.op("Neg", sin), cos, axis=3))
    places = e.op("Add", e.op("Add", across, centre), down)
    scale = e.op("Div", 2.0, e.cast(e.join(width, height), _F32))
    grid = e.op("Sub", e.op("Mul", places, scale), 1.0)
    return e.along("Squeeze", _sampled(e, e.along("Unsqueeze", image, [0]), grid, mode=mode), [0])


def _instance_norm(node: ForeignNode) -> gs.Tensor:
    e, inputs = node.editor, node.inputs("x scale bias")
    dtype = e.inferred[inputs["x"]].dtype or _F32
    operands = [e.cast(tensor, dtype) for tensor in inputs.values()]
    return e.op("InstanceNormalization", *operands, epsilon=float(node.number("epsilon", 1e-5)))


def _inverse(node: ForeignNode) -> gs.Tensor:
    """Over the last two axes: ONNX has no such op. It stays FP32 in an FP16 engine."""
    e, x = node.editor, node.inputs("x")["x"]
    shape = e.inferred[x].shape
    sizes = {size for size in e.inferred[x].dims[-2:] if isinstance(size, int)}
    if shape is not None and (len(shape) < 2 or len(sizes) > 1):
        raise node.fault("its input must hold square matrices")
    n = node.static("rows", (x, -1), (x, -2))
    if n > _MAX_ROWS:
        raise ExportError(f"its matrices have {n} rows, and at most {_MAX_ROWS} are decomposed")
    first = len(e.graph.nodes)
    matrices = e.reshape(e.cast(x, _F32), -1, n, n)
    result = (_by_cofactors if 1 < n <= _MAX_BY_COFACTORS else _by_elimination)(e, matrices, n)
    result = e.reshape(result, e.op("Shape", x))
    set_pins(e, e.graph.nodes[first:] + _assembling(e, x))
    return e.cast(result, e.inferred[x].dtype or _F32)


def _assembling(e: Editor, x: gs.Tensor) -> list[gs.Node]:
    """The nodes that put the matrices together: inverting magnifies their rounding."""
    ops = op_families.LAYOUT | op_families.ELEMENTWISE | op_families.PICKERS

    def assembles(node: gs.Node) -> bool:
        if node.op == "MatMul":  # a large one is a layer of the network
            sizes = e.inferred[node.inputs[-1]].dims[-2:]
            return all(isinstance(size, int) and size <= _MAX_ROWS for size in sizes)
        return node.op in ops

    return upstream(e, [x], lambda n: not (n.domain or is_pinned(n)) and assembles(n))


def _by_cofactors(e: Editor, matrices: gs.Tensor, n: int) -> gs.Tensor:
    """Entry (i, j) is a sum over the permutations that take row j to column i."""
    orders = list(permutations(range(n)))
    places, signs = [], []
    for i, j in product(range(n), repeat=2):
        terms = [order for order in orders if order[j] == i]
        places.append([[r * n + c for r, c in enumerate(order) if r != j] for order in terms])
        signs.append([(-1) ** sum(a > b for a, b in combinations(order, 2)) for order in terms])
    # With every row's largest entry at 1, the determinant neither overflows nor vanishes.
    scales = e.along("ReduceMax", e.op("Abs", matrices), [2])
    scaled = e.op("Div", matrices, scales)
    entries = e.reshape(scaled, -1, n * n)
    products: gs.Tensor = e.constant(np.array([signs], _F32))
    for factors in np.moveaxis(np.array(places), 2, 0):
        products = e.op("Mul", products, e.op("Gather", entries, factors, axis=1))
    adjugate = e.reshape(e.along("ReduceSum", products, [2], keepdims=0), -1, n, n)
    column = e.reshape(e.slice(adjugate, 2, 0, 1), -1, 1, n)
    determinant = e.along("ReduceSum", e.op("Mul", e.slice(scaled, 1, 0, 1), column), [2])
    return e.op("Div", adjugate, e.op("Mul", determinant, e.reshape(scales, -1, 1, n)))


def _by_elimination(e: Editor, matrices: gs.Tensor, n: int) -> gs.Tensor:
    """Gauss and Jordan's, with partial pivoting. Rows stay in place, and are sorted at the end."""
    identity = e.op("Expand", np.eye(n, dtype=_F32)[None], e.op("Shape", matrices))
    table: gs.Tensor = e.op("Concat", matrices, identity, axis=2)
    rows = np.arange(n).reshape(1, n, 1)
    free: gs.Tensor = e.constant(np.ones((1, n, 1), _F32))
    for step in range(n):
        column = e.slice(table, 2, step, step + 1)
        best = e.op("ArgMax", e.op("Mul", e.op("Abs", column), free), axis=1)
        chosen = e.cast(e.op("Equal", best, rows), _F32)
        others = e.op("Sub", 1.0, chosen)
        pivot = e.along("ReduceSum", e.op("Mul", table, chosen), [1])
        pivot = e.op("Div", pivot, e.slice(pivot, 2, step, step + 1))
        cleared = e.op("Mul", e.op("Sub", table, e.op("Mul", column, pivot)), others)
        table = e.op("Add", cleared, e.op("Mul", chosen, pivot))
        free = e.op("Mul", free, others)
    # The left half is now a permutation. A MatMul might round the right half to TF32.
    order = e.reshape(e.slice(table, 2, 0, n), -1, n, n, 1)
    solved = e.reshape(e.slice(table, 2, n, 2 * n), -1, n, 1, n)
    return e.along("ReduceSum", e.op("Mul", order, solved), [1], keepdims=0)


#: These become a GridSample, which needs opset 16.
SAMPLERS: dict[str, Converter] = {
    "grid_sampler": partial(_sampler, lambda _, grid: grid),
    "GridSampler2DTRT": partial(_sampler, _bevformer_grid),
    "GridSampler2DTRT2": partial(_sampler, _bevformer_grid),
    "RotatePlugin": _rotate,
    "RotateTRT": _rotate,
    "RotateTRT2": _rotate,
}
CONVERTERS: dict[str, Converter] = {
    **SAMPLERS,
    "InversePlugin": _inverse,
    "InverseTRT": _inverse,
    "TRTInstanceNormalization": _instance_norm,
}
