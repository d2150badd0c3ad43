"""Bias correction: biases that make up for the quantization error of their layers' weights.

An input's mean is seldom zero, so that rounding shifts a whole output channel one way.
"""

from __future__ import annotations

from typing import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin
from trt_deform_export.graph.pipeline import runner

from .layers import weights_of
from .placement import rounded_weights
from .samples import Samples

#: The inputs that the shifts are averaged over.
_AVERAGED = 32


def corrected(
    model: onnx.ModelProto, names: Collection[str], samples: Samples
) -> dict[str, np.ndarray]:
    """By layer, the values for its last input. A layer with no bias gets none: that takes time."""
    e, wanted = Editor(model), set(names)
    layers = [node for node in e.graph.nodes if node.name in wanted and _has_bias(e, node)]
    if not layers:
        return {}
    biases = {layer.name: layer.inputs[-1].values for layer in layers}
    lost = {layer.name: _weight_error(e, layer) for layer in layers}
    e.set_outputs(lost.values())
    run = runner(e.close())
    sums, counts = dict.fromkeys(lost, 0.0), dict.fromkeys(lost, 0)
    for results in map(run, samples.each("Biases", _AVERAGED)):
        for name, tensor in lost.items():
            values = results[tensor.name]
            sums[name] += values.sum((0, *range(2, values.ndim)), np.float64)
            counts[name] += values[:, 0].size
    return {
        name: (bias + sums[name] / max(counts[name], 1)).astype(np.float32)
        for name, bias in biases.items()
    }


def _has_bias(e: Editor, layer: gs.Node) -> bool:
    given = "bias" in Plugin(e, layer).inputs if layer.domain else len(layer.inputs) == 3
    return given and isinstance(layer.inputs[-1], gs.Constant) and layer.attrs.get("beta", 1) == 1


def _weight_error(e: Editor, layer: gs.Node) -> gs.Tensor:
    """The layer itself on its weights' quantization error, so that padding and masks count."""
    rest = e.op("Sub", weights_of(layer), rounded_weights(e, layer))
    if not layer.domain:
        return e.op(layer.op, layer.inputs[0], rest, **layer.attrs)
    plugin = Plugin(e, layer)
    inputs = {role: tensor for role, tensor in plugin.inputs.items() if role != "bias"}
    linear = {**vars(plugin.operator), "relu": 0}
    return add_plugin(e, nodes.CONV, {**inputs, "weight": rest}, "", **linear).output
