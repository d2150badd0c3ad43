"""Depthwise upsampling as a plugin node, against onnxruntime on the graph before."""

import numpy as np
import pytest

from tests.graph.build import Net, ops
from trt_deform.operators import nodes

from .test_fuse_norms import SIZES, deformed, prepared


def upsampled(net, x, channels=24, bias=(), **changes):
    options = {"group": channels, "strides": [2, 2], "pads": [1, 0, 1, 0], **changes}
    weight = net.random(channels, channels // options["group"], 4, 2)
    return net.ConvTranspose(x, weight, *bias, **options)


def finer(net, x):
    return net.Resize(x, "", np.float32([1, 1, 2, 2]))


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("dynamic", [None, SIZES])
def test_it_takes_the_sum_on_either_side(dynamic, fp16):
    net = Net()
    x = deformed(net, dynamic=dynamic)
    y = net.Add(upsampled(net, x), net.Add(finer(net, x), upsampled(net, net.Tanh(x))))
    result = prepared(net, y, fp16=fp16)
    assert [ops(result)[op] for op in (nodes.UPSAMPLE, "ConvTranspose", "Add")] == [2, 0, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 12},
        {"group": 12},
        {"bias": [np.ones(24, np.float32)]},
        {"pads": [2, 0, 0, 0]},
        {"pads": [1, 1, 1, 1], "dilations": [1, 3]},
    ],
)
def test_other_upsampling_stays(options):
    net = Net()
    x = deformed(net, options.get("channels", 24))
    y = net.Add(upsampled(net, x, **options), finer(net, x))
    assert ops(prepared(net, y))["ConvTranspose"] == 1


@pytest.mark.parametrize("dynamic", [None, SIZES])
@pytest.mark.parametrize("axes", [[0], [1], [2, 3]])
def test_a_sum_that_broadcasts_stays(axes, dynamic):
    net = Net()
    x = deformed(net, dynamic=dynamic)
    y = net.Add(upsampled(net, x), net.ReduceMax(finer(net, x), axes=axes))
    assert ops(prepared(net, y))["ConvTranspose"] == 1


def test_an_upsampled_map_that_is_read_twice_stays():
    net = Net()
    x = deformed(net)
    larger = upsampled(net, x)
    assert ops(prepared(net, net.Add(larger, finer(net, x)), larger))["ConvTranspose"] == 1
