"""Export, then compare the written file with the model, apart from export's own check."""

import warnings

import numpy as np
import onnx
import torch
from torch import nn

from trt_deform.comparison.compare import compare
from trt_deform.formats import examples
from trt_deform.formats.orders import along_axis_1
from trt_deform.operators import nodes
from trt_deform_export import export
from trt_deform_export.graph.pipeline import run_model

TARGET = {"tracing": "jetpack5", "dynamo": "jetpack6"}


class Calls(nn.Module):
    """A module made of a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def free_orders(path, outputs):
    """The rows of `outputs` may be in any order where those of the saved example may."""
    return along_axis_1(outputs, [n for o in examples.load(path).cases[0].orders for n in o.axes])


def assert_computes(path, model, *inputs, tolerance=1e-4):
    """Run the file and the unswapped model on inputs that export has not seen."""
    written = onnx.load(path)
    feeds = {value.name: tensor.numpy() for value, tensor in zip(written.graph.input, inputs)}
    with torch.no_grad():
        result = model(*inputs)
    names = [value.name for value in written.graph.output]
    if isinstance(result, torch.Tensor):
        result = [result]
    expected = {n: result[n if hasattr(result, "keys") else i] for i, n in enumerate(names)}
    assert all(np.isfinite(np.asarray(tensor)).any() for tensor in expected.values())
    actual = run_model(written, feeds)
    if not all(outcome.passed for outcome in compare(actual, expected, tolerance)):
        for outcome in compare(actual, expected, tolerance, free_orders(path, expected)):
            assert outcome.passed, outcome


def assert_exports(model, inputs, path, op, layers, exporter="tracing", **options):
    """With a dynamic batch: one plugin node a layer, nothing else that samples, no warning."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    names = options.pop("input_names", [f"in{index}" for index in range(len(inputs))])
    options = {"target": TARGET[exporter], "dynamic_axes": {n: [0] for n in names}, **options}
    with warnings.catch_warnings(record=True) as noise:
        report = export(model, inputs, path, input_names=names, exporter=exporter, **options)
    written = operators(path)
    assert [kind for kind in written if kind in nodes.DEFORMABLE] == [op] * layers
    assert "GridSample" not in written
    assert len(report.errors) == (2 if options["dynamic_axes"] else 1)
    assert max(report.errors.values()) <= (2e-2 if options.get("fp16") else 1e-4)
    assert report.warnings == []
    assert [str(warning.message) for warning in noise] == []
    return report
