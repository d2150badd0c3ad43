"""Calibration: what is measured on the inputs, the tensors' ranges and the biases' corrections."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from typing import Collection, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnxruntime.quantization.calibrate import HistogramCollector

from trt_deform.errors import ExportError
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import Plugin, add_plugin
from trt_deform_export.graph.pipeline import runner

from .layers import weights_of
from .placement import rounded_weights
from .samples import Samples

#: onnxruntime's entropy method is left out: it costs the trained detectors 3 to 11 points of mAP.
METHODS = ("percentile", "max")
_PERCENTILE = 99.999
_BINS, _LEVELS = 2048, 255
#: The inputs that the biases' corrections are averaged over.
_AVERAGED = 32


def ranges(
    model: onnx.ModelProto, tensors: Sequence[str], samples: Samples, method: str
) -> dict[str, float]:
    """The magnitude beyond which each tensor's values are clipped, by onnxruntime's histograms."""
    run = runner(model, tensors, only=True)
    largest = dict.fromkeys(tensors, 0.0)
    for number, values in enumerate(map(run, samples.each("Ranges")), 1):
        for name in tensors:
            if not np.isfinite(peak := np.abs(values[name]).max(initial=0)):
                raise ExportError(
                    f"On calibration input {number}, the tensor {name!r} has NaN or an infinity.",
                    "Check how the inputs are scaled, or keep the layers that read it out.",
                )
            largest[name] = max(largest[name], float(peak))
    live = [name for name in tensors if largest[name]]
    if method == "max" or not live:
        return largest

    # onnxruntime's calibrators hold every run's tensors, so only their collector is used. It adds
    # bins without end if the first image is dark, unless it is first shown each range.
    collector = HistogramCollector(method, True, _BINS, _LEVELS, _PERCENTILE, "same")
    with redirect_stdout(io.StringIO()):
        collector.collect({name: np.array([0, largest[name]], "f4") for name in live})
        for counts, *_ in collector.get_histogram_dict().values():
            counts[:] = 0
        for values in map(run, samples.each("Histograms")):
            collector.collect({name: values[name] for name in live})
        found = collector.compute_collection_result()
    clipped = {name: float(np.abs(found[name][:2]).max()) for name in live}
    return {name: clipped.get(name) or peak for name, peak in largest.items()}


def corrected_biases(
    model: onnx.ModelProto, names: Collection[str], samples: Samples
) -> dict[str, np.ndarray]:
    """By layer, a bias that makes up for the quantization error of its weights.

    An input's mean is seldom zero, so that rounding shifts a whole output channel one way. A layer
    with no bias gets none: that takes time.
    """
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
