"""Q/DQ nodes as other tools write them."""

import numpy as np
import onnx
import onnx.reference
import pytest
from onnxruntime import quantization

from tests.graph.build import Net, error, ops, run
from tests.graph.quantized import SHAPE, inputs, on_integers, pairs
from trt_deform import ExportError, verify
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import rewrite
from trt_deform_export.graph.pipeline import prepare, rewrite_model, run_model


def rounded(net, x, *constants, **axis):
    return net.DequantizeLinear(net.QuantizeLinear(x, *constants, **axis), *constants, **axis)


def layer(net, zero=None, stored=False, **typed):
    x = net.input("x", net.random(*SHAPE))
    integers = net.rng.integers(-127, 128, (8, 3, 1, 1)).astype(np.int8)
    scales = np.linspace(0.002, 0.01, 8).astype(net.dtype)
    if stored:
        weights = net.DequantizeLinear(integers, scales, axis=0)
        bias = net.DequantizeLinear(np.arange(8, dtype=np.int32), scales, axis=0)
    else:
        floats = integers * scales[:, None, None, None]
        weights, bias = rounded(net, floats, scales, np.zeros(8, np.int8), axis=0), net.random(8)
    step = net.dtype(0.03)
    if typed:
        x = net.DequantizeLinear(net.QuantizeLinear(x, step, **typed), step)
    else:
        x = rounded(net, x, step, np.int8(0) if zero is None else zero)
    return net.model(net.Relu(net.Conv(x, weights, bias)))


FORMS = {
    "pairs": (Net, {}),
    "stored weights and bias": (Net, {"stored": True}),
    "UINT8 around 128": (Net, {"zero": np.uint8(128)}),
    "no zero point": (lambda: Net(21), {"output_dtype": onnx.TensorProto.INT8}),
    "FP16 scales": (lambda: Net(19, dtype=np.float16), {"stored": True}),
}


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_becomes_pairs_that_tensorrt_8_fuses(form, fp16):
    make, options = FORMS[form]
    model = layer(net := make(), **options)
    model.ir_version = 10
    result = prepare(model, "jetpack5", fp16)
    onnx.checker.check_model(result, full_check=True)
    assert [list(each) for each in pairs(result).values()] == [[0, 1]]
    assert ops(result)["DequantizeLinear"] == 2
    limit = 1e-6 if net.dtype == np.float32 else 3e-3
    assert error(run(result, net.feeds)[0], run(model, net.feeds)[0]) < limit


@pytest.mark.parametrize("zero", [np.uint8(0), np.uint8(77), np.int8(-128)])
def test_zero_points_that_int8_lacks_are_refused(zero):
    with pytest.raises(ExportError, match=r"(?s)QuantizeLinear with.*symmetrically"):
        prepare(layer(Net(), zero), "jetpack5")


def test_each_reader_keeps_its_own_pair():
    net = Net()
    x = net.input("x", net.random(*SHAPE))
    model = net.model(*(net.conv(rounded(net, x, 0.03, np.int8(0)), 3, 8) for _ in range(2)))
    assert ops(prepare(model, "jetpack5"))["QuantizeLinear"] == 2


def test_a_plugins_weights_keep_their_rounding_and_take_in_batch_norm():
    net = Net(19)
    x = net.input("x", net.random(1, 3, 5, 6))  # small, since onnx's reference loops in Python
    weights = rounded(net, net.random(8, 3, 3, 3), 0.5, np.int8(0))
    y = net.DeformConv(x, weights, net.conv(x, 3, 18), pads=[1] * 4)
    model = net.model(net.BatchNormalization(y, *(abs(net.random(8)) for _ in range(4))))
    result = rewrite_model(model, [net.feeds], "jetpack5", False)[0]
    assert ops(result) == {"Conv": 1, nodes.CONV: 1}
    (want,) = onnx.reference.ReferenceEvaluator(model).run(None, net.feeds)
    assert error(run_model(result, net.feeds)["y"], want) < 1e-5


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter(inputs(8))

    def get_next(self):
        return next(({"x": x[None]} for x in self.left), None)


def residual_block(path):
    net = Net()
    hidden = net.Relu(net.conv(net.input("x", inputs(1)), 3, 16))
    onnx.save(net.model(net.conv(net.Add(hidden, net.conv(hidden, 16, 16)), 16, 8)), path)
    return path


def test_a_file_from_onnxruntimes_quantizer_is_rewritten_and_verified(tmp_path):
    path = residual_block(tmp_path / "m.onnx")
    symmetric = {"ActivationSymmetric": True}
    quantization.quantize_static(path, path, Reader(), per_channel=True, extra_options=symmetric)
    theirs = onnx.load(path)
    rewrite(path, path)
    assert sum(len(each) == 2 for each in pairs(onnx.load(path)).values()) == 4
    saved = examples.load(path)
    assert verify(path, outputs=on_integers(theirs, saved.cases[0].inputs)).tolerance >= 0.02

    saved.tolerance = 0  # as in a file of version 1
    examples.save(path, saved)
    assert verify(path, outputs=saved.cases[0].outputs).tolerance == 0.05
