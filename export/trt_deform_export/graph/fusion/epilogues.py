"""Epilogues, which a layer can compute with its own output: a scale and shift, an activation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.operators.arithmetic import LEAKY_RELU, RELU, SILU
from trt_deform.operators.limits import MAX_SCALE
from trt_deform_export.graph.analysis.probes import Probe
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by
from trt_deform_export.graph.ir.plugin_nodes import Plugin

# A slope measured over a long step is not lost in the rounding of the shift.
_STEP = 1024.0
_NAMES = {RELU: "ReLU", LEAKY_RELU: "LeakyReLU", SILU: "SiLU"}


class Folded(NamedTuple):
    """The filters and bias with which a convolution makes `result` itself."""

    result: gs.Tensor
    weight: np.ndarray
    bias: np.ndarray


def folded_affine(
    editor: Editor, tensor: gs.Tensor, weight: np.ndarray, bias: np.ndarray | float
) -> Folded | None:
    """BatchNorm, or any other scale and shift of each channel, after a convolution's `tensor`."""
    probe = Probe(editor)
    points = np.zeros((3, len(weight), 1, 1), np.float32)
    points[1], points[2] = _STEP, probe.rng.standard_normal(points.shape[1:])
    best, values = None, points
    while (node := editor.only_reader(tensor)) and len(node.outputs) == 1:
        if node.op not in op_families.ARITHMETIC | {"BatchNormalization"} or editor.is_nested(node):
            break
        found = probe.evaluate(node.outputs[0], [(tensor, values)])
        if found is None or found.shape != points.shape:
            break
        tensor, values = node.outputs[0], found
        shift = values[0].astype(np.float64)
        scale = (values[1] - shift) / _STEP
        scaled = weight * scale[..., None]
        fits = (abs(scaled) <= np.finfo(weight.dtype).max).all()
        if not fits or not probe.agree(values[2], points[2] * scale + shift):
            break
        best = Folded(tensor, scaled.astype(weight.dtype), bias * scale.ravel() + shift.ravel())
    return best


def fold_frozen_norms(editor: Editor) -> None:
    """A frozen BatchNorm is traced as a Mul and an Add, which exporters leave after their Conv."""
    for conv in editor.find("Conv"):
        (x, weight, *bias), scaling = conv.inputs, editor.only_reader(conv.outputs[0])
        constant = all(isinstance(tensor, gs.Constant) for tensor in (weight, *bias))
        if not (constant and scaling and scaling.op == "Mul") or len(weight.shape) != 4:
            continue
        shift = editor.only_reader(scaling.outputs[0])
        if not (shift and shift.op == "Add") or is_pinned(shift):
            continue
        folded = folded_affine(editor, conv.outputs[0], weight.values, sum(t.values for t in bias))
        if folded and (abs(folded.bias) <= np.finfo(weight.dtype).max).all():
            values = folded.weight, folded.bias.astype(weight.dtype)
            # `quantize` still finds the layer by the name of its weights.
            conv.inputs = [x, *(editor.constant(each, f"{weight.name}/folded") for each in values)]
            editor.replace(folded.result, conv.outputs[0])
            editor.settle()
    editor.tidy()


def fuse_activation(plugin: Plugin) -> str | None:
    """Fuse the activation after a plugin into it, and give its name. The caller stores it."""
    editor, x = plugin.editor, plugin.output
    if plugin.attrs["relu"] or editor.is_output(x):
        return None
    kind, slope = SILU, 0.0
    if (node := _silu(editor, x)) is None:
        node = editor.only_reader(x)
        if node is None or (found := _slope(editor, x, node)) is None:
            return None
        kind, slope = LEAKY_RELU if found else RELU, found
    plugin.attrs.update(relu=kind, slope=slope)
    editor.replace(node.outputs[0], x)
    return _NAMES[kind]


def _silu(editor: Editor, x: gs.Tensor) -> gs.Node | None:
    """The product of `x` and its sigmoid, if nothing else reads either."""
    readers = {node.op: node for node in x.outputs if node.op != "Shape"}
    if readers.keys() != {"Sigmoid", "Mul"} or sum(n.op != "Shape" for n in x.outputs) != 2:
        return None
    gate, product = readers["Sigmoid"].outputs[0], readers["Mul"]
    own = editor.only_reader(gate) is product and not editor.is_nested(product)
    return product if own and made_by(gate, "Sigmoid") and not product.domain else None


def _slope(editor: Editor, x: gs.Tensor, node: gs.Node) -> float | None:
    """The factor on negative values, if the node leaves all others as they are."""
    if node.op not in ("Relu", "LeakyRelu", "PRelu", "Max", "Clip"):
        return None
    points = np.array([-1, -1e30, -1e-3, 0, 1e-3, 1, 1e30], np.float32).reshape(-1, 1, 1, 1)
    values = Probe(editor).evaluate(node.outputs[0], [(x, points)])
    if values is None or values.shape != points.shape or not abs(values.flat[0]) <= MAX_SCALE:
        return None
    slope = -values.flat[0]
    same = np.array_equal(values, np.where(points < 0, slope * points, points))
    return float(slope) + 0.0 if same else None
