"""Merging convolutions of one map whose results are added, as a RepVGG block's are in training."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by


class _Branch(NamedTuple):
    """`x` through a convolution, or through none, and then a scale and shift of each channel."""

    x: gs.Tensor
    conv: gs.Node | None
    scale: np.ndarray
    bias: np.ndarray


def merge_branches(e: Editor) -> None:
    for add in e.find("Add"):
        found = [_branch(e, tensor) for tensor in add.inputs]
        branches = sorted(filter(None, found), key=lambda branch: branch.conv is None)
        same = len({e.inferred[tensor].dims[:2] for tensor in add.inputs}) == 1
        if len(branches) == 2 and branches[0].x is branches[1].x and same and not is_pinned(add):
            _merge(e, add, *branches)
    e.tidy()


def _branch(e: Editor, tensor: gs.Tensor) -> _Branch | None:
    def sole(op: str) -> tuple[gs.Node | None, list[np.ndarray]]:
        """Its producer and that one's weights, if nothing else needs the result."""
        node = made_by(tensor, op) if e.only_reader(tensor) else None
        if node is None or is_pinned(node) or len(node.outputs) > 1:
            return None, []
        constant = all(isinstance(each, gs.Constant) for each in node.inputs[1:])
        return (node, [t.values.astype(float) for t in node.inputs[1:]]) if constant else (None, [])

    scale, bias = np.ones(1), np.zeros(1)
    norm, values = sole("BatchNormalization")
    if norm:
        gamma, beta, mean, variance = values
        scale = gamma / np.sqrt(variance + norm.attrs.get("epsilon", 1e-5))
        bias, tensor = beta - mean * scale, norm.inputs[0]
    conv, values = sole("Conv")
    if conv is None:
        return _Branch(tensor, None, scale, bias) if norm else None
    dense = set(conv.attrs.get("dilations", [1])) == {1}
    if not dense or conv.attrs.get("auto_pad", "NOTSET") != "NOTSET" or values[0].ndim != 4:
        return None
    return _Branch(conv.inputs[0], conv, scale, bias + scale * sum(values[1:]))


def _merge(e: Editor, add: gs.Node, first: _Branch, second: _Branch) -> None:
    if first.conv is None or e.inferred[add.outputs[0]].shape is None:
        return
    model = first.conv.inputs[1].values
    outputs, inputs = model.shape[:2]
    filters, pads, geometries = [], [], set()
    for branch in (first, second):
        attrs = branch.conv.attrs if branch.conv else {"group": outputs // inputs}
        identity = np.tile(np.eye(inputs), (outputs // inputs, 1))[..., None, None]
        filters.append(branch.conv.inputs[1].values if branch.conv else identity)
        pads.append(np.reshape(attrs.get("pads", [0] * 4), (2, 2)))
        geometries.add((attrs.get("group", 1), *attrs.get("strides", (1, 1))))
    widest = np.maximum(*pads)
    padded = [
        np.pad(weight * branch.scale[:, None, None, None], [(0, 0), (0, 0), *(widest - own).T])
        for branch, weight, own in zip((first, second), filters, pads)
    ]
    # Crossed filters, such as 1×7 and 7×1, would take more arithmetic as one.
    fits = padded[0].shape == padded[1].shape and padded[0].size <= sum(f.size for f in filters)
    if len(geometries) > 1 or not fits:
        return
    weight, bias = sum(padded), np.broadcast_to(first.bias + second.bias, outputs)
    if max(np.abs(weight).max(), np.abs(bias).max()) <= np.finfo(model.dtype).max:
        larger = second.conv if second.conv and filters[1].size > model.size else first.conv
        constants = (
            e.constant(np.asarray(each, model.dtype), larger.inputs[1].name)
            for each in (weight, bias)
        )
        larger.inputs = [first.x, *constants]
        larger.attrs.update(kernel_shape=list(padded[0].shape[2:]), pads=widest.ravel().tolist())
        e.replace(add.outputs[0], larger.outputs[0])
        e.settle()
