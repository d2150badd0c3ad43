import numpy as np
import pytest

from tests.graph import attention
from tests.graph.build import Net, attributes, error, ops
from tests.graph.steps import fuse
from trt_deform.operators import nodes
from trt_deform_export.graph.pipeline import run_model

AS_MMCV = {"padding": [1] * 4, "mask_mode": 1}


def fused(model, *cases, given=None):
    result = fuse(model, given)
    for feeds in cases:
        expected, actual = run_model(model, feeds), run_model(result, feeds)
        limit = 1e-5 if expected["y"].dtype == np.float32 else 5e-3
        assert all(error(actual[name], expected[name]) < limit for name in expected)
    return result


def image(net):
    return net.input("x", net.random(2, 4, 6, 7), {0: "batch", 2: "h", 3: "w"})


def deform(net, x, offset, mask, *bias):
    return net.plugin(nodes.CONV, x, offset, mask, net.random(5, 3, 3, 4), *bias, **AS_MMCV)


def chunk_and_cat(net, x):
    one, two, three = net.Split(net.conv(x, 4, 27), axis=1, outputs=3)
    return net.Concat(one, two, axis=1), net.Sigmoid(three)


def slices(net, x):
    both = net.conv(x, 4, 27)
    return net.Slice(both, [0], [18], [1]), net.Sigmoid(net.Slice(both, [18], [99], [1]))


def twins_with_doubled_sigmoid(net, x):
    return net.conv(x, 4, 18), net.Mul(2.0, net.Sigmoid(net.conv(x, 4, 9)))


def batch_norm(net, y):
    return net.BatchNormalization(y, *(net.random(5) for _ in range(3)), 1 + abs(net.random(5)))


def frozen_batch_norm(net, y):
    return net.Add(net.Mul(y, net.random(1, 5, 1, 1)), net.random(5, 1, 1))


@pytest.mark.parametrize("before", [chunk_and_cat, slices, twins_with_doubled_sigmoid])
@pytest.mark.parametrize(
    ("after", "dtype"), [(batch_norm, np.float32), (frozen_batch_norm, np.float16)]
)
def test_a_whole_dcn_block_becomes_two_nodes(before, after, dtype):
    net = Net(dtype=dtype)
    x = image(net)
    bias = [np.float32([1, 2, 3, 4, 5])] * (after is batch_norm)
    model = net.model(net.Relu(after(net, deform(net, x, *before(net, x), *bias))))
    result = fused(model, net.feeds)
    assert ops(result) == {"Conv": 1, nodes.CONV: 1}
    found = attributes(result, nodes.CONV)
    assert (found["mask_mode"], found["mask_sigmoid"], found["relu"]) == (2, 1, 1)


def test_a_layer_may_read_what_the_one_before_it_took_in():
    net = Net()
    x = image(net)
    for _ in range(2):
        layer = net.plugin(nodes.CONV, x, *slices(net, x), net.random(4, 3, 3, 4), **AS_MMCV)
        x = net.Relu(net.Mul(layer, 0.1))
    assert ops(fused(net.model(x), net.feeds)) == {"Conv": 2, nodes.CONV: 2}


def test_a_split_in_another_order_is_kept():
    net = Net()
    x = image(net)
    one, two, three = net.Split(net.conv(x, 4, 27), axis=1, outputs=3)
    model = net.model(deform(net, x, net.Concat(two, one, axis=1), net.Sigmoid(three)))
    found = attributes(fused(model, net.feeds), nodes.CONV)
    assert (found["mask_mode"], found["mask_sigmoid"]) == (1, 1)


@pytest.mark.parametrize(
    "after",
    [
        lambda net, y: [net.Clip(y, 0.0, 6.0)],
        lambda net, y: [net.Mul(y, net.random(1, 1, 1, 7))],
        lambda net, y: [net.Div(net.random(5, 1, 1) * 0.01, net.Add(net.Abs(y), 1.0))],
        lambda net, y: [net.Relu(batch_norm(net, y)), y],
        lambda net, y: [net.Add(net.Relu(y), y)],
    ],
)
def test_what_is_not_the_convolutions_alone_is_kept(after):
    net = Net()
    x = image(net)
    model = net.model(*after(net, deform(net, x, *slices(net, x))))
    result = fused(model, net.feeds, given=[net.feeds])
    (node,) = [node for node in result.graph.node if node.domain]
    assert attributes(result, nodes.CONV)["relu"] == 0 and len(node.input) == 3


@pytest.mark.parametrize(("rows", "expected"), [([2, 9], 1), ([1, 18], 0)])
def test_aggregate_takes_a_softmax_only_over_one_groups_taps(rows, expected):
    net = Net()
    x = net.input("x", net.random(2, 5, 6, 4), {0: "batch"})
    mask = net.Softmax(net.Reshape(net.linear(x, 4, 18), [0, 0, 0, *rows]), axis=-1)
    inputs = x, net.linear(x, 4, 36), net.Reshape(mask, [0, 0, 0, 18])
    model = net.model(net.plugin(nodes.AGGREGATE, *inputs, groups=2, padding=[1, 1]))
    result = fused(model, net.feeds)
    assert attributes(result, nodes.AGGREGATE)["softmax"] == expected
    assert ops(result)["Softmax"] == 1 - expected


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("boxes", "points"), [(None, (2, 2)), (0.5, (3, 3)), (0.25, (3, 5))])
def test_attention_takes_its_softmax_and_locations(boxes, points, dynamic, dtype):
    net = Net(dtype=dtype)
    model = attention.layer(net, attention.plugin, boxes, points, dynamic)
    result = fused(model, net.feeds, *[attention.other_feeds(net)] * dynamic, given=[net.feeds])
    found = attributes(result, nodes.ATTN)
    assert (found["softmax"], found["reference_mode"]) == (1, 2 if boxes else 1)
    assert found["box_scale"] == pytest.approx(boxes or 0.5, rel=1e-3)
    assert not {"Softmax", "Div", "Mul", "Slice"} & set(ops(result))


@pytest.mark.parametrize(
    ("normaliser", "dynamic"),
    [([[6, 9], [3, 4]], False), ([[9, 6], [4, 3]], True)],
    ids=["height and width swapped", "sizes frozen in a dynamic graph"],
)
def test_other_location_arithmetic_is_kept(normaliser, dynamic):
    net = Net()
    model = attention.layer(net, attention.plugin, normaliser=normaliser, dynamic=dynamic)
    result = fused(model, net.feeds, *[attention.other_feeds(net)] * dynamic, given=[net.feeds])
    assert attributes(result, nodes.ATTN)["reference_mode"] == 0


def test_a_softmax_within_each_level_is_kept():
    net = Net()
    result = fused(attention.layer(net, attention.plugin, softmax_over=2), net.feeds)
    assert attributes(result, nodes.ATTN)["softmax"] == 0
