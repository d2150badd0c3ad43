"""Attention with gathers as plain graphs, which need no torch."""

from functools import partial

import numpy as np
import onnx
import pytest

from benchmarks import growth
from tests.graph import attention, test_growth
from tests.graph.build import Net, attributes, error, ops, run
from tests.graph.gathers import core, rewritten, sample, write
from tests.graph.steps import fold_constants
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import rewrite
from trt_deform_export.graph.importers.cast_clip_inputs import cast_clip_inputs
from trt_deform_export.graph.pipeline import run_model


def test_the_file_for_the_engine_tests(tmp_path):
    path, report = write(tmp_path)
    result, (case,) = onnx.load(path), examples.load(path).cases
    assert len(report.changed) == 1 and "and 7 more" in report.changed[0] and not report.left
    found = attributes(result, nodes.ATTN)
    assert (found["points"], found["softmax"], found["reference_mode"]) == ([2, 3], 1, 1)
    assert error(run_model(result, case.inputs)["y"], case.outputs["y"]) < 1e-5
    rewrite(path, again := tmp_path / "again.onnx")
    assert again.read_bytes() == path.read_bytes()


def test_wrong_corner_weights_are_found_out(tmp_path):
    net = Net(opset=13)
    model = attention.layer(net, partial(core, swap=True))
    report = rewritten(model, tmp_path / "m.onnx")
    assert not report.changed and "same numbers" in report.left[0]
    assert ops(onnx.load(tmp_path / "m.onnx"))["GatherND"] == 8


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_the_tracers_clip_of_integers_at_opset_11(dtype):
    net = Net(opset=11)
    x = net.input("x", np.array([-3, 1, 7], dtype))
    model = cast_clip_inputs(net.model(net.Cast(net.Clip(x, 0.0, 4.0), to=7), dtype=np.int64))
    assert run(model, net.feeds)[0].tolist() == [0, 1, 4]
    assert ops(fold_constants(model))["Cast"] == (2 if dtype == np.int64 else 1)


def layer(s, x):
    """One head, with no projection between one layer's sum and the next one's gathers."""
    places = s("Reshape", s("Sigmoid", s.linear(x, 4)), [0, 64, 2, 2])
    maps = s("Reshape", s("Transpose", x, perm=[0, 2, 1]), [0, 16, 8, 8])
    weights = s("Reshape", s("Softmax", s.linear(x, 2)), [0, 64, 2, 1])
    return s("ReduceSum", s("Mul", sample(s, maps, places, 8, 8), weights), [2], keepdims=0)


def test_each_further_layer_costs_what_the_first_did(tmp_path):
    case = growth.Case(layer, (1, 64, 16), 1)
    test_growth.calls(case, 1, tmp_path)  # imports and caches
    few, more, many = (test_growth.calls(case, layers, tmp_path) for layers in (1, 2, 4))
    assert ops(onnx.load(tmp_path / "result.onnx"))[nodes.ATTN] == 4
    assert many - more <= 2.1 * (more - few)
