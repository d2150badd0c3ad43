"""Fusing LayerNorm and GroupNorm, whole or decomposed, into one plugin node each.

TensorRT 8.5 has no layer for them: each link is a launch, a pass over FP32 and a kernel to compile.
Later ones have, but leave it to Myelin whether a residual or an activation joins it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.shape_inference.symbolic import Dim, is_unknown
from trt_deform_export.graph.analysis.traversal import downstream
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by, producer, unpinned
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin

from .epilogues import fuse_activation

#: A block takes whole groups, so fewer would leave most of a Jetson's SMs idle.
_LEAST_GROUPS = 4
#: A warp takes a whole row, so a longer one is better left to a reduction.
_LONGEST_ROW = 8192


class _Chain(NamedTuple):
    """`result` is (x - mean) / sqrt(variance + epsilon) along `axes`, scaled and shifted."""

    x: gs.Tensor
    axes: list[int]
    epsilon: float
    result: gs.Tensor
    scale: np.ndarray = np.ones(())
    bias: np.ndarray = np.zeros(())


class _Affine(NamedTuple):
    result: gs.Tensor
    scale: np.ndarray
    bias: np.ndarray


def fuse_norms(e: Editor) -> list[gs.Node]:
    """Returns the new nodes that read pinned ones, and so need a pin too."""
    to_pin = []
    for root in fusable(e, "Sqrt", "LayerNormalization", "InstanceNormalization"):
        chain = _chain(e, root) if root.op == "Sqrt" else _whole(e, root)
        # One that is beyond the plugin's limits stays as it is.
        with e.naming(unpinned(root.name).rpartition("/")[0] or "norm"), suppress(ExportError):
            plugin = chain and (_group_norm(e, chain) or _layer_norm(e, chain))
            if plugin and any(n and is_pinned(n) for n in map(producer, plugin.node.inputs)):
                to_pin.append(plugin.node)
    e.tidy()
    return to_pin


def fusable(e: Editor, *ops: str) -> list[gs.Node]:
    """These nodes but those whose sizes depend on values: TensorRT 8 gives no plugin such."""
    late = downstream(e.find("NonZero", "NonMaxSuppression"))
    unsized = {id(node) for node in late if any(map(is_unknown, e.inferred[node.outputs[0]].dims))}
    return [node for node in e.find(*ops) if id(node) not in unsized]


def _chain(e: Editor, root: gs.Node) -> _Chain | None:
    division, guard = e.only_reader(root.outputs[0]), made_by(root.inputs[0], "Add")
    if not (division and guard and made_by(division.outputs[0], "Div")) or e.is_nested(division):
        return None
    centred = division.inputs[0]
    variance, epsilon = sorted(guard.inputs, key=lambda tensor: isinstance(tensor, gs.Constant))
    spread, centring = made_by(variance, "ReduceMean"), made_by(centred, "Sub")
    if not (spread and centring and _is_square(e, spread.inputs[0], centred)):
        return None
    x, mean = centring.inputs[0], made_by(centring.inputs[1], "ReduceMean")
    value, info = e.inferred[epsilon].value, e.inferred[x]
    if not mean or mean.inputs[0] is not x or not info.is_float or not info.shape:
        return None
    if value is None or value.size != 1 or value.ndim > len(info.shape) or not value.item() >= 0:
        return None
    axes = [sorted(axis % len(info.shape) for axis in e.axes(node)) for node in (mean, spread)]
    if axes[0] != axes[1] or not all(node.attrs.get("keepdims", 1) for node in (mean, spread)):
        return None
    if (upcast := made_by(x, "Cast")) and e.inferred[upcast.inputs[0]].dtype == np.float16:
        x = upcast.inputs[0]
    return _Chain(x, axes[0], value.item(), division.outputs[0])


def _whole(e: Editor, node: gs.Node) -> _Chain | None:
    x, *weights = (tensor for tensor in node.inputs if tensor.name)
    rank, epsilon = len(e.inferred[x].dims), node.attrs.get("epsilon", 1e-5)
    if len(node.outputs) > 1 or not rank or not all(isinstance(t, gs.Constant) for t in weights):
        return None
    first, values = node.attrs.get("axis", -1) % rank, [tensor.values for tensor in weights]
    if node.op == "InstanceNormalization":
        first, values = 2, [each.reshape(-1, *[1] * (rank - 2)) for each in values]
    return _Chain(x, list(range(first, rank)), epsilon, node.outputs[0], *values)


def _is_square(e: Editor, tensor: gs.Tensor, of: gs.Tensor) -> bool:
    node = made_by(tensor, "Mul", "Pow")
    if node is None or node.inputs[0] is not of:
        return False
    if node.op == "Mul":
        return node.inputs[1] is of
    exponent = e.inferred[node.inputs[1]].value
    return exponent is not None and exponent.size == 1 and exponent.item() == 2


def _layer_norm(e: Editor, chain: _Chain) -> Plugin | None:
    shape = e.inferred[chain.x].dims
    last = len(shape) - 1
    if not last or chain.axes != [last] or not (affine := _affine(e, chain, shape, last)):
        return None
    if len(affine.scale) > _LONGEST_ROW:
        return None
    plugin = _replace(e, nodes.LAYER_NORM, chain.x, affine, rank=last + 1, epsilon=chain.epsilon)
    add = made_by(chain.x, "Add")
    if not add or is_pinned(add) or e.only_reader(chain.x) is not plugin.node:
        return plugin
    if all(not isinstance(t, gs.Constant) and e.inferred[t].shape == shape for t in add.inputs):
        plugin.inputs["x"], plugin.inputs["residual"] = add.inputs
        plugin.attrs["residual"] = 1
        plugin.store()
    return plugin


def _group_norm(e: Editor, chain: _Chain) -> Plugin | None:
    """The chain's rows are those of [N, groups, ...], which is a map or a map reshaped."""
    x, rows = chain.x, e.inferred[chain.x].dims
    if len(rows) < 3 or chain.axes != list(range(2, len(rows))):
        return None
    if not isinstance(groups := rows[1], int) or groups < _LEAST_GROUPS:
        return None
    sources = [x]
    while view := made_by(sources[0], "Reshape"):
        sources.insert(0, view.inputs[0])
    for x in sources:
        shape = e.inferred[x].dims
        is_map = len(shape) == 4 and _divides(rows, shape)
        if is_map and (affine := _affine(e, chain, shape, 1)):
            attrs = {"group_size": len(affine.scale) // groups, "epsilon": chain.epsilon}
            plugin = _replace(e, nodes.GROUP_NORM, x, affine, **attrs)
            fuse_activation(plugin)
            plugin.store()
            return plugin
    return None


def _divides(view: Sequence[Dim], shape: Sequence[Dim]) -> bool:
    """Whether a reshaped map keeps its images, and has whole channels along axis 1."""
    if len(view) < 2 or view[0] != shape[0]:
        return False
    parts, channels = view[1], shape[1]
    if not (isinstance(parts, int) and isinstance(channels, int)):
        return False
    return parts > 0 and not channels % parts


def _affine(e: Editor, chain: _Chain, shape: Sequence[Dim], axis: int) -> _Affine | None:
    """The last tensor of `shape` that only scales and shifts the channels of the chain's result."""
    if not isinstance(channels := shape[axis], int) or not channels:
        return None
    best, tensor = None, chain.result
    scale, bias = (_along(v, e.inferred[tensor].dims, axis, channels) for v in chain[-2:])
    if scale is None or bias is None:
        return None
    while True:
        if e.inferred[tensor].shape == shape:
            best = _Affine(tensor, scale, bias)
        node = e.only_reader(tensor)
        if node is None or node.domain or e.is_nested(node):
            return best
        result = e.inferred[node.outputs[0]]
        if node.op in ("Mul", "Add") and not is_pinned(node):
            other = node.inputs[node.inputs[0] is tensor]
            values = _along(e.inferred[other].value, e.inferred[tensor].dims, axis, channels)
            if values is None:
                return best
            scale = scale * values if node.op == "Mul" else scale
            bias = bias * values if node.op == "Mul" else bias + values
        elif node.op == "Reshape":
            if len(shape) != 4 or axis != 1 or not _divides(result.dims, shape):
                return best
        elif node.op != "Cast" or not result.is_float:
            return best
        tensor = node.outputs[0]


def _along(
    values: np.ndarray | None, shape: Sequence[Dim], axis: int, channels: int
) -> np.ndarray | None:
    """A constant's value for each channel, if it varies only along `axis` of that shape."""
    if values is None or values.ndim > len(shape):
        return None
    sizes = (1,) * (len(shape) - values.ndim) + values.shape
    if sizes[axis] != values.size or sizes[axis] not in (1, shape[axis]):
        return None
    return np.repeat(values.astype(np.float64), channels // values.size)


def _replace(e: Editor, op: str, x: gs.Tensor, affine: _Affine, **attrs: float) -> Plugin:
    scale, bias = (e.constant(values.astype(np.float32)) for values in affine[1:])
    plugin = add_plugin(e, op, {"x": x, "scale": scale, "bias": bias}, "", **attrs)
    e.replace(affine.result, e.cast(plugin.output, e.inferred.dtype(affine.result)))
    e.settle()
    return plugin
