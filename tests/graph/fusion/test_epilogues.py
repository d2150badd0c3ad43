"""Activations within the convolution, and DCNv4 between convolutions."""

import numpy as np
import pytest

from tests.graph.build import Net, attributes, ops
from trt_deform.operators import nodes

from .test_fuse_norms import SIZES, deformed, prepared


@pytest.mark.parametrize(
    ("activation", "relu", "slope"),
    [
        (lambda net, x: net.LeakyRelu(x), 2, 0.01),
        (lambda net, x: net.PRelu(x, np.float32([0.25])), 2, 0.25),
        (lambda net, x: net.LeakyRelu(x, alpha=0.0), 1, 0),
        (lambda net, x: net.Mul(x, net.Sigmoid(x)), 3, 0),
        (lambda net, x: net.PRelu(x, net.random(24, 1, 1)), 0, 0),
        (lambda net, x: net.Mul(net.Sigmoid(x), net.random(24, 1, 1)), 0, 0),
        (lambda net, x: net.Add(net.Mul(x, net.Sigmoid(x)), x), 0, 0),
        (lambda net, x: net.Add(net.Mul(x, gate := net.Sigmoid(x)), gate), 0, 0),
    ],
)
def test_the_convolution_takes_only_an_activation_that_it_has(activation, relu, slope):
    net = Net()
    result = prepared(net, activation(net, net.Mul(deformed(net), net.random(24, 1, 1))))
    found = attributes(result, nodes.CONV)
    assert (found["relu"], found["slope"]) == (relu, pytest.approx(slope))
    assert (ops(result).keys() == {"Conv", nodes.CONV}) == bool(relu)


def block(net, flat=True, channels=16, dynamic=None, sideways=False):
    """As YOLO's forks wrap DCNv4."""
    x = net.conv(net.input("x", net.random(2, 4, 6, 6), dynamic), 4, channels)
    n, h, w = (net.size(x, axis) for axis in (0, 2, 3))
    if flat:
        rows = net.Transpose(net.view(x, n, channels, net.Mul(h, w)), perm=[0, 2, 1])
    else:
        rows = net.Transpose(x, perm=[0, 3, 2, 1] if sideways else [0, 2, 3, 1])
    value, offset = (net.view(net.linear(rows, channels, k), n, h, w, k) for k in (channels, 56))
    y = net.plugin(nodes.AGGREGATE, value, offset, groups=2, packed=1, padding=[1, 1])
    if flat:
        y = net.linear(net.view(y, n, net.Mul(h, w), channels), channels, 8)
        y = net.view(net.Transpose(y, perm=[0, 2, 1]), n, 8, h, w)
    else:
        y = net.Transpose(net.linear(y, channels, 8), perm=[0, 3, 1, 2])
    return net.BatchNormalization(y, *(net.random(8) for _ in range(3)), 1 + net.random(8) ** 2)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("dynamic", [None, SIZES])
@pytest.mark.parametrize("flat", [True, False])
def test_dcnv4_between_convolutions_loses_its_transposes_and_batch_norm(flat, dynamic, fp16):
    net = Net()
    result = prepared(net, block(net, flat, dynamic=dynamic), fp16=fp16)
    assert {**ops(result), "Cast": 0} == {"Conv": 4, nodes.AGGREGATE: 1, "Cast": 0}
    assert attributes(result, nodes.AGGREGATE)["channels_first"] == 1


@pytest.mark.parametrize("options", [{"channels": 12}, {"flat": False, "sideways": True}])
def test_other_layouts_stay(options):
    net = Net()
    result = prepared(net, block(net, **options))
    assert attributes(result, nodes.AGGREGATE)["channels_first"] == 0


def frozen(net, x, shape=(8, 1, 1)):
    return net.Add(net.Mul(x, net.random(*shape)), net.random(*shape))


@pytest.mark.parametrize(
    ("form", "left"),
    [
        (frozen, 0),
        (lambda net, x: net.Add(frozen(net, x), x), 1),
        (lambda net, x: frozen(net, x, (6,)), 1),
        (lambda net, x: frozen(net, x, (2, 8, 1, 1)), 1),
    ],
)
@pytest.mark.parametrize("bias", [False, True])
def test_a_frozen_batch_norm_goes_into_its_convolution(form, left, bias):
    net = Net()
    x = net.input("x", net.random(2, 4, 5, 6))
    y = net.Conv(x, net.random(8, 4, 1, 1), *[net.random(8)] * bias)
    assert ops(prepared(net, form(net, y)))["Mul"] == left
