"""Thin stems on pairs of columns, against onnxruntime on the graph before."""

from itertools import product

import pytest

from tests.graph.build import Net
from trt_deform_export.graph.pipeline import prepare

from .test_fast_forms import prepared

SIZE = (128, 132)


def conv(net, x, inputs, outputs, kernel=3, **attributes):
    weight = net.random(outputs, inputs // attributes.get("group", 1), kernel, kernel, scale=0.1)
    return net.Conv(x, weight, net.random(outputs), **{"pads": [kernel // 2] * 4, **attributes})


def stem(net, inner, size=SIZE, channels=16, axes=None, first=None, last=None):
    x = net.input("x", net.random(2, 3, *size), axes or {0: "n"})
    thin = net.Relu(conv(net, x, 3, channels, **{"kernel": 7, **(first or {})}))
    return conv(net, inner(net, thin), channels, 24, **{"strides": [2, 2], **(last or {})})


def first_width(model):
    sizes = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer}
    return next(sizes[node.input[1]] for node in model.graph.node if node.op_type == "Conv")


def nothing(net, x):
    return x


def silu(net, x):
    return net.Mul(y := conv(net, x, 16, 16), net.Sigmoid(y))


#: What lies between the first and the last convolution, and whether it can be done on pairs.
INNER = {
    "DLA's": (lambda net, x: net.Relu(conv(net, x, 16, 16)), True),
    "SiLU": (silu, True),
    "a residual": (lambda net, x: net.Add(x, conv(net, conv(net, x, 16, 5, 1), 5, 16, 5)), True),
    "a scalar": (lambda net, x: net.Mul(x, net.random(1)), True),
    "a slope for each channel": (lambda net, x: net.PRelu(x, net.random(16, 1, 1)), False),
    "a factor for each column": (lambda net, x: net.Mul(x, net.random(SIZE[1])), False),
    "one channel for all": (lambda net, x: net.Mul(x, conv(net, x, 16, 1)), False),
    "a wide layer": (lambda net, x: conv(net, conv(net, x, 16, 17, 1), 17, 16, 1), False),
    "groups": (lambda net, x: conv(net, x, 16, 16, group=2), False),
    "dilation": (lambda net, x: conv(net, x, 16, 16, dilations=[2, 2]), False),
    "an odd width": (lambda net, x: conv(net, x, 16, 16, 2), False),
    "a softmax": (lambda net, x: net.Softmax(x, axis=1), False),
}


@pytest.mark.parametrize("name", INNER)
def test_columns_are_paired_where_that_is_the_same(name):
    net, (inner, paired) = Net(), INNER[name]
    result = prepared(net, stem(net, inner), shapes=[(1, 3, *SIZE)])
    assert first_width(result) == (32 if paired else 16)


@pytest.mark.parametrize("end", ["first", "last"])
def test_any_kernel_and_padding(end):
    for kernel, left, right in product((1, 2, 3, 4), range(3), range(3)):
        net, options = Net(), {"kernel": kernel, "pads": [1, left, 0, right]}
        odd = end == "first" and (left + right - kernel + 1) % 2
        y = stem(net, nothing, size=(132, 132 + odd), **{end: options})
        assert first_width(prepared(net, y)) == 32


@pytest.mark.parametrize(
    "options", [{"size": (64, 64)}, {"axes": {3: "w"}}, {"last": {"strides": [1, 1]}}]
)
def test_small_maps_unknown_widths_and_stems_with_no_end_stay(options):
    net = Net()
    assert first_width(prepared(net, stem(net, nothing, **options))) == 16


def test_a_map_that_is_an_output_stays():
    net, kept = Net(), []
    y = stem(net, lambda net, x: kept.append(x) or x)
    assert first_width(prepared(net, y, *kept)) == 16


def test_pairs_are_not_paired_again():
    net = Net()
    y = stem(net, lambda net, x: conv(net, x, 4, 4), channels=4)
    once = prepared(net, y)
    assert first_width(once) == 8 and prepare(once, "jetpack5") == once
