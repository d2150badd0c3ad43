"""`quantize` adds to each bias what rounding the layer's weights takes from its mean output."""

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, run
from trt_deform.operators import nodes
from trt_deform_export import quantize
from trt_deform_export.graph.pipeline import lower_model

RNG = np.random.default_rng(0)
#: Whole numbers up to 127 are on the INT8 grid already, so only the weights are rounded.
MAPS = RNG.integers(100, 128, (32, 32, 4, 4)).astype(np.float32)
BIAS = RNG.standard_normal(8).astype(np.float32)
DEFORMABLE = {"padding": [1] * 4, "mask_mode": 2, "mask_sigmoid": 1}
#: The operator, its weights' shape, their axis of outputs, and its attributes.
LAYERS = {
    "convolution": ("Conv", (8, 32, 3, 3), 0, {}),
    "mostly padding": ("Conv", (8, 32, 3, 3), 0, {"dilations": [3, 3], "pads": [3] * 4}),
    "groups": ("Conv", (8, 8, 3, 3), 0, {"group": 4}),
    "transposed": ("ConvTranspose", (32, 8, 4, 4), 1, {"strides": [2, 2]}),
    "linear": ("Gemm", (512, 8), 1, {"alpha": 0.5}),
    "linear, transposed": ("Gemm", (8, 512), 0, {"transB": 1}),
    "deformable": (nodes.CONV, (8, 3, 3, 32), 0, DEFORMABLE),
}


def one_layer(op, *constants, **attributes):
    net = Net()
    x = net.input("x", MAPS[:1], {0: "n"})
    if op == nodes.CONV:
        places = net.conv(x, 32, 27, scale=0.01)
        return net.model(net.plugin(op, x, places, *constants, **attributes))
    return net.model(net.op(op, net.Flatten(x) if op == "Gemm" else x, *constants, **attributes))


def quantized(model, folder):
    onnx.save(model, path := folder / "m.onnx")
    report = quantize(path, path, MAPS, linear=True, method="max", progress=False)
    return report, onnx.load(path)


def last_input(model):
    node = [node for node in model.graph.node if len(node.input) > 1][-1]
    if node.op_type == "DequantizeLinear":
        (node,) = [node for node in model.graph.node if node.domain]
    found = [tensor for tensor in model.graph.initializer if tensor.name == node.input[-1]]
    return onnx.numpy_helper.to_array(found[0]) if found else None


@pytest.mark.parametrize("kind", LAYERS)
def test_the_bias_takes_up_the_mean_error(kind, tmp_path):
    op, shape, axis, attributes = LAYERS[kind]
    weights = Net().random(*shape)
    scales = abs(weights).max(tuple({*range(len(shape))} - {axis}), keepdims=True) / 127
    exact, rounded = (
        run(lower_model(one_layer(op, each, BIAS, **attributes)), {"x": MAPS})[0]
        for each in (weights, np.rint(weights / scales) * scales)
    )
    shift = (exact - rounded).swapaxes(0, 1).reshape(8, -1).mean(1)
    fused = {"relu": 2, "slope": 0.1} if op == nodes.CONV else {}
    _, model = quantized(one_layer(op, weights, BIAS, **attributes, **fused), tmp_path)
    assert error(last_input(model) - BIAS, shift) < 1e-3


def test_the_report_counts_the_correction(tmp_path):
    weights = Net().random(8, 32, 1, 1)
    plain, model = quantized(one_layer("Conv", weights), tmp_path)
    assert last_input(model) is None
    report, _ = quantized(one_layer("Conv", weights, BIAS), tmp_path)
    assert report.agreement.drop < plain.agreement.drop / 5
    assert report.losses["Conv0"] == pytest.approx(report.agreement.drop, rel=0.2)


def test_a_scaled_bias_is_left(tmp_path):
    _, model = quantized(one_layer("Gemm", Net().random(512, 8), BIAS, beta=2.0), tmp_path)
    assert np.array_equal(last_input(model), BIAS)
