"""Fusing the nodes around TrtDeformConv into it."""

from __future__ import annotations

from functools import partial
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.analysis.probes import (
    Probe,
    ancestors,
    find_source,
    moves,
    moves_or_rescales,
)
from trt_deform_export.graph.ir.editor import made_by
from trt_deform_export.graph.ir.plugin_nodes import Plugin

from .epilogues import folded_affine


def sigmoid(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """The mask's sigmoid. A factor on it, as in 2·sigmoid(x), goes into the weights."""
    mask = plugin.inputs.get("mask")
    if mask is None or plugin.attrs["mask_sigmoid"] or not probes:
        return None
    weight = plugin.editor.inferred[plugin.inputs["weight"]].value
    for tensor in ancestors(mask, moves_or_rescales):
        if (node := made_by(tensor, "Sigmoid")) is None:
            continue
        ones = np.ones(probes[0].shape(tensor), np.float32)
        top = probes[0].evaluate(mask, [(tensor, ones)])
        if top is None or not top.size or (top.flat[0] != 1 and weight is None):
            continue
        factor = float(top.flat[0])
        candidates = ancestors(node.inputs[0], moves)
        logits = find_source(probes, mask, candidates, 4, partial(_sigmoid, factor))
        if logits is not None:
            plugin.inputs["mask"], plugin.attrs["mask_sigmoid"] = logits, 1
            if factor != 1 and weight is not None:
                _set_constant(plugin, "weight", weight * factor)
            return "the mask's sigmoid"
    return None


def _sigmoid(factor: float, logits: np.ndarray) -> np.ndarray:
    return factor / (1 + np.exp(-logits))


def split(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """One tensor that is cut into the offset and the mask."""
    if plugin.attrs["mask_mode"] != 1:
        return None
    of_mask = {tensor.name for tensor in ancestors(plugin.inputs["mask"], moves)}
    for whole in ancestors(plugin.inputs["offset"], moves):
        if whole.name in of_mask and _holds_both(plugin, probes, whole, whole):
            _pack(plugin, whole)
            return "the offset/mask split"
    return None


def merge_convolutions(plugin: Plugin, probes: Sequence[Probe]) -> str | None:
    """Two convolutions of one input, for the offset and the mask, become one."""
    editor = plugin.editor
    if plugin.attrs["mask_mode"] != 1:
        return None
    one, other = (made_by(plugin.inputs[role], "Conv") for role in ("offset", "mask"))
    if one is None or other is None or one is other or one.inputs[0] is not other.inputs[0]:
        return None
    weights, biases = [], []
    for node in (one, other):
        arrays = [a for t in node.inputs[1:] if (a := editor.inferred[t].value) is not None]
        ranks = [4, 1][: len(node.inputs) - 1]
        if [a.ndim for a in arrays] != ranks or editor.only_reader(node.outputs[0]) is None:
            return None
        weights.append(arrays[0])
        biases.append(arrays[1] if arrays[1:] else np.zeros(len(arrays[0]), arrays[0].dtype))
    if one.attrs != other.attrs or weights[0].shape[1:] != weights[1].shape[1:]:
        return None
    both = editor.op("Conv", one.inputs[0], *map(np.concatenate, (weights, biases)), **one.attrs)
    if not _holds_both(plugin, probes, both, one.inputs[0]):
        return None
    _pack(plugin, both)
    return "the offset's and the mask's convolutions, as one"


def _holds_both(plugin: Plugin, probes: Sequence[Probe], whole: gs.Tensor, fed: gs.Tensor) -> bool:
    for probe in probes:
        feeds = [(fed, probe.random(fed))]
        offset, mask = (probe.evaluate(plugin.inputs[role], feeds) for role in ("offset", "mask"))
        if offset is None or mask is None or offset.shape[2:] != mask.shape[2:]:
            return False
        if not probe.agree(probe.evaluate(whole, feeds), np.concatenate([offset, mask], 1)):
            return False
    return bool(probes)


def _pack(plugin: Plugin, whole: gs.Tensor) -> None:
    plugin.inputs["offset"], plugin.attrs["mask_mode"] = whole, 2
    del plugin.inputs["mask"]


def batch_norm(plugin: Plugin, _: Sequence[Probe]) -> str | None:
    editor = plugin.editor
    weight = editor.inferred[plugin.inputs["weight"]].value
    bias = editor.inferred[plugin.inputs["bias"]].value if "bias" in plugin.inputs else 0.0
    if plugin.attrs["relu"] or weight is None or bias is None:
        return None
    if (folded := folded_affine(editor, plugin.output, weight, bias)) is None:
        return None
    _set_constant(plugin, "weight", folded.weight)
    _set_constant(plugin, "bias", folded.bias.astype(np.float32))
    editor.replace(folded.result, plugin.output)
    return "BatchNorm"


def _set_constant(plugin: Plugin, role: str, values: np.ndarray) -> None:
    plugin.inputs[role] = plugin.editor.constant(values, f"{plugin.scope}/{role}")
