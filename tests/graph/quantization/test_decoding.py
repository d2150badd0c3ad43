"""Box decoding stays in floating point, in each form that it takes, and under any name."""

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, run
from tests.graph.quantized import inputs, pairs
from trt_deform_export import quantize
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.quantization import layers

BINS = np.arange(16, dtype=np.float32)
#: From the distances to a box's four sides to its centre and size.
TO_CENTRES = np.float32([[-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5], [1, 0, 1, 0], [0, 1, 0, 1]])


def by_hand(net, logits):
    powers = net.Exp(logits)
    return net.Div(powers, net.ReduceSum(powers, [1]))


def as_convolution(net, bins):
    return net.Transpose(net.Conv(bins, BINS.reshape(1, 16, 1, 1)), perm=[0, 2, 1, 3])


def as_product(net, bins):
    sides = net.MatMul(net.Transpose(bins, perm=[0, 2, 3, 1]), BINS[:, None])
    return net.Reshape(sides, [1, 4, 1, -1])


def as_sum(net, bins):
    sides = net.ReduceSum(net.Mul(bins, BINS[:, None, None]), [1])
    return net.Reshape(sides, [1, 4, 1, -1])


SOFTMAXES = {
    "Softmax": lambda net, logits: net.Softmax(logits, axis=1),
    "LogSoftmax": lambda net, logits: net.Exp(net.LogSoftmax(logits, axis=1)),
    "by hand": by_hand,
}


def distribution_head(softmax, expectation):
    net = Net()
    logits = net.conv(net.Relu(net.conv(net.input("x", inputs(1)), 3, 16)), 16, 64)
    learnt = [node.name for node in net.nodes if node.op_type == "Conv"]
    peaked = net.Add(
        net.Reshape(net.Mul(logits, 0.1), [1, 16, 4, -1]), -abs(BINS - 3.3)[:, None, None]
    )
    sides = expectation(net, softmax(net, peaked))
    return net.model(net.Mul(net.Conv(sides, TO_CENTRES[..., None, None]), 32.0)), learnt


@pytest.mark.parametrize("expectation", [as_convolution, as_product, as_sum])
@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_an_expectation_and_what_reads_it_stay_floats(softmax, expectation):
    model, learnt = distribution_head(SOFTMAXES[softmax], expectation)
    names, kept = layers.choose(Editor(model), include=["*"], linear=True)
    assert names == learnt and set(kept.values()) == {"decodes boxes"}


def test_boxes_move_by_a_small_part_of_a_pixel(tmp_path):
    model, _ = distribution_head(SOFTMAXES["Softmax"], as_convolution)
    onnx.save(model, path := tmp_path / "m.onnx")
    quantize(path, path, inputs(32), progress=False)
    got, want = (run(each, {"x": inputs(1, seed=2)})[0] for each in (onnx.load(path), model))
    assert 0 < abs(got - want).mean() < 0.05


def test_anchors_and_strides_get_no_pair(tmp_path):
    net = Net()
    features = net.Relu(net.conv(net.input("x", inputs(1)), 3, 16))
    cells = net.Add(
        net.Sigmoid(net.conv(features, 16, 4)), net.input("grid", net.random(1, 4, 16, 16))
    )
    learnt = [node.name for node in net.nodes if node.op_type == "Conv"]
    boxes = net.Conv(cells, np.full((4, 1, 1, 1), 8, np.float32), group=4)
    onnx.save(net.model(boxes), path := tmp_path / "m.onnx")
    grid = np.indices((16, 16), np.float32).repeat(2, 0)[None]
    report = quantize(path, path, {"x": inputs(32), "grid": grid}, progress=False)
    assert list(pairs(onnx.load(path))) == learnt
    assert list(report.kept.values()) == ["decodes boxes"]


def test_the_layers_around_attention_are_not_taken_for_decoding():
    net = Net()
    rows = net.linear(net.input("x", net.random(1, 8, 16)), 16, 16)
    weights = net.Softmax(net.MatMul(rows, net.Transpose(rows, perm=[0, 2, 1])))
    gated = net.ReduceSum(net.Mul(net.Softmax(rows), rows), [1])
    model = net.model(net.linear(net.Add(net.MatMul(weights, rows), gated), 16, 16))
    names, kept = layers.choose(Editor(model), linear=True)
    assert len(names) == 2 and not kept
