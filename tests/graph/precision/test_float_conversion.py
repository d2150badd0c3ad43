import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests import released
from tests.graph import attention
from tests.graph.build import Net, error, input_types, ops, pinned_ops, run
from tests.graph.foreign import bilinear
from tests.graph.steps import fold_constants, with_pins
from trt_deform.formats import onnx_file
from trt_deform.operators import nodes
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.pipeline import prepare, run_model, to_fp16
from trt_deform_export.graph.validation.checking import is_fp16

LARGEST = float(np.finfo(np.float32).max)


def in_true_fp16(model, feeds):
    """onnxruntime computes FP16 graphs in FP32 on a CPU, which would hide an overflow."""
    onnx.checker.check_model(model, full_check=True)
    return ReferenceEvaluator(model).run(None, feeds)[0]


def start(scale=1.0):
    net = Net()
    return net, net.linear(net.input("x", net.random(2, 5, 8, scale=scale)), 8, 8)


def test_layer_norm_survives_deviations_above_256():
    net, x = start(scale=1000)
    model = net.model(net.linear(net.LayerNormalization(x, *net.random(2, 8)), 8, 8))
    pinned = {"ReduceMean": 1, "Sub": 1, "Mul": 2, "ReduceSum": 1, "Add": 1, "Sqrt": 1, "Div": 1}
    assert pinned_ops(prepare(model, "jetpack5")) == pinned
    half = prepare(model, "jetpack5", fp16=True)
    assert error(in_true_fp16(half, net.feeds), run(model, net.feeds)[0]) < 2e-3
    weights = [tensor for tensor in half.graph.initializer if len(tensor.dims) == 2]
    assert [tensor.data_type for tensor in weights] == [onnx.TensorProto.FLOAT16] * 2


def rms_norm(net, x):
    variance = net.ReduceMean(net.Mul(x, x), axes=[-1])
    return net.Mul(x, net.Reciprocal(net.Sqrt(net.Add(variance, 1e-6))))


def l2_norm(net, x):
    return net.Div(x, net.Clip(net.ReduceL2(x, axes=[-1]), 1e-12))


def additive_mask(net, x):
    hidden = np.zeros((5, 8), np.float32)
    hidden[:, 3], hidden[4] = -LARGEST, -LARGEST
    return net.Softmax(net.Add(x, hidden))


def inverse_sigmoid(net, x):
    p = net.Clip(x, 0.0, 1.0)
    return net.Log(net.Div(net.Clip(p, 1e-5), net.Clip(net.Sub(1.0, p), 1e-5)))


@pytest.mark.parametrize("part", [rms_norm, l2_norm, additive_mask, inverse_sigmoid])
def test_what_would_overflow_stays_fp32_and_the_layers_around_it_do_not(part):
    net, x = start(scale=1000)
    model = net.model(net.Relu(net.linear(part(net, x), 8, 8)))
    found = with_pins(model)
    unpinned = ops(found) - pinned_ops(found)
    assert unpinned == {"MatMul": 2, "Add": 2, "Relu": 1}
    assert error(in_true_fp16(to_fp16(model), net.feeds), run(model, net.feeds)[0]) < 5e-3


def test_location_arithmetic_is_pinned_up_to_the_linear_layers():
    net = Net()
    model = fold_constants(attention.layer(net, attention.plugin, boxes=0.5))
    assert pinned_ops(with_pins(model)) == {"Add": 1, "Mul": 3, "Slice": 2, "Unsqueeze": 1}
    half = to_fp16(model)
    assert input_types(half, nodes.ATTN) == ["float16", "int32", "float32", "float16"]
    assert error(*(run_model(m, net.feeds)["y"] for m in (half, model))) < 5e-3


def test_an_fp16_graphs_coordinates_are_upcast_without_their_rounding():
    net = Net(dtype=np.float16)
    maps = net.input("maps", net.random(1, 2, 200, 200))
    places = net.input("places", 0.99 - 0.1 * net.rng.random((1, 9, 4, 2), np.float32))
    model = net.model(net.GridSample(maps, net.Sub(net.Mul(net.Cast(places, to=10), 2.0), 1.0)))
    x, y = np.moveaxis(net.feeds["places"][0] * 200.0 - 0.5, -1, 0)
    expected = bilinear(net.feeds["maps"][0].transpose(1, 2, 0), y, x).transpose(2, 0, 1)
    assert error(in_true_fp16(prepare(model, "jetpack5"), net.feeds)[0], expected) < 1e-3


def test_pinning_twice_changes_nothing():
    once = with_pins(attention.layer(Net(), attention.grid_samples()))
    assert pinned_ops(once)["GridSample"] == 2 and with_pins(once) == once


def test_a_convolution_keeps_its_bias_and_the_graph_its_interface_in_fp32():
    net = Net()
    x = net.input("x", net.random(1, 4, 6, 7))
    inputs = x, net.conv(x, 4, 18), net.random(5, 3, 3, 4), net.random(5)
    layer = net.plugin(nodes.CONV, *inputs, padding=[1] * 4)
    model = net.model(net.Resize(layer, "", [1.0, 1.0, 2.0, 2.0]), layer)
    half = to_fp16(model)
    assert input_types(half, nodes.CONV) == ["float16", "float16", "float16", "float32"]
    expected, actual = run_model(model, net.feeds), run_model(half, net.feeds)
    for name in ("y", "y1"):
        assert actual[name].dtype == np.float32 and error(actual[name], expected[name]) < 5e-3


def test_run_model_rounds_every_fp16_tensor_as_numpy_does():
    net = Net(dtype=np.float16)
    values = np.float16([[300, 1, 2049, 3, 1e-4]])
    x = net.input("x", values)
    squares = net.Mul(x, x)
    model = net.model(net.Sqrt(net.Transpose(squares)), net.Sub(net.Add(x, 2048.0), 2048.0))
    actual = pipeline.runner(model, [squares])(net.feeds)
    with np.errstate(over="ignore"):
        expected = {squares: values * values, "y1": values + 2048 - 2048}
    expected["y"] = np.sqrt(expected[squares].T)
    assert np.isinf(expected["y"][0]) and expected["y"][4] == expected["y1"][0, 1] == 0
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_a_plugin_is_fp32_inside_and_rounds_its_output():
    def run_in(dtype, weight):
        net = Net(dtype=dtype)
        x = net.input("x", np.full((1, 1, 1, 1), 60000, dtype))
        offset, mask = np.zeros((1, 2, 1, 1), dtype), np.full((1, 1, 1, 1), 4, dtype)
        layer = net.plugin(nodes.CONV, x, offset, mask, np.full_like(mask, weight), mask_mode=1)
        return run_model(net.model(layer), net.feeds)["y"].item()

    assert run_in(np.float16, 0.125) == 30000
    assert (run_in(np.float16, 1), run_in(np.float32, 1)) == (np.inf, 240000)


def rounded_mask(net, x):
    return net.Mul(x, net.Cast(net.Cast(x, to=10), to=1))


def fp16_arithmetic_between_layers(net, x):
    half = net.Cast(net.linear(x, 8, 8), to=10)
    return net.Cast(net.Sqrt(net.Abs(net.Mul(half, half))), to=1)


def fp16_layers(net, x):
    return net.Relu(net.Cast(net.MatMul(net.Cast(x, to=10), np.eye(8, dtype="f2")), to=1))


@pytest.mark.parametrize("part", [rounded_mask, fp16_arithmetic_between_layers, fp16_layers])
def test_workstation_and_device_agree_on_what_is_an_fp16_graph(tmp_path, part):
    net = Net()
    model = net.model(part(net, net.input("x", net.random(2, 8))))
    for each, expected in ((model, part is fp16_layers), (to_fp16(model), True)):
        onnx.save(each, tmp_path / "m.onnx")
        assert is_fp16(each) == onnx_file.read(tmp_path / "m.onnx").fp16 == expected


@released.each("*.onnx")
def test_released_files_keep_their_precision(path):
    assert onnx_file.read(path).fp16 == is_fp16(onnx.load(path)) == ("16" in path.stem)


@pytest.mark.parametrize(
    "step",
    [lambda net, x: net.CumSum(x, np.int64(1)), lambda net, x: net.Where(net.IsInf(x), 0.0, x)],
)
def test_an_op_stays_fp32_where_its_opset_has_no_fp16(step):
    net = Net(opset=13)
    model = net.model(step(net, net.linear(net.input("x", net.random(2, 5, 8)), 8, 8)))
    assert error(in_true_fp16(to_fp16(model), net.feeds), run(model, net.feeds)[0]) < 2e-3
