"""Normalisation as plugin nodes, against onnxruntime on the graph before."""

import numpy as np
import pytest

from tests.graph.build import Net, attributes, error, ops, pinned_ops, run
from trt_deform.operators import nodes
from trt_deform_export.graph.pipeline import lower_model, prepare, run_model

SIZES = {0: "n", 2: "h", 3: "w"}


def deformed(net, channels=24, dynamic=None):
    x = net.input("x", net.random(2, 4, 5, 6), dynamic)
    filters = net.random(channels, 3, 3, 4, scale=0.3)
    return net.plugin(nodes.CONV, x, net.conv(x, 4, 18), filters, padding=[1] * 4)


def prepared(net, *outputs, target="jetpack5", fp16=False):
    model = net.model(*outputs)
    result = prepare(model, target, fp16, [net.feeds])
    found = run_model(result, net.feeds).values()
    for ours, theirs in zip(found, run(lower_model(model), net.feeds)):
        assert error(ours, theirs) < (3e-3 if fp16 else 1e-5)
    return result


def rows_of(net, x):
    return net.Transpose(net.Reshape(x, [0, 24, -1]), perm=[0, 2, 1])


def layer_norm(net, rows, **options):
    return net.LayerNormalization(rows, net.random(24), net.random(24), **options)


def by_hand(net, x, axes=(-1,), square=None, epsilon=1e-3):
    centred = net.Sub(x, net.ReduceMean(x, axes=axes))
    variance = net.ReduceMean(square(centred) if square else net.Mul(centred, centred), axes=axes)
    return net.Div(centred, net.Sqrt(net.Add(epsilon, variance)))


def group_norm(net, x, groups):
    ones = np.ones(groups, np.float32)
    rows = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), ones, 0 * ones)
    scaled = net.Mul(net.Reshape(rows, net.Shape(x)), net.random(24, 1, 1))
    return net.Add(scaled, net.random(24, 1, 1))


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("dynamic", [None, SIZES])
def test_layer_norm_takes_its_residual(dynamic, fp16):
    net = Net()
    rows = rows_of(net, deformed(net, dynamic=dynamic))
    result = prepared(net, layer_norm(net, net.Add(rows, net.Tanh(rows)), epsilon=0.1), fp16=fp16)
    found = attributes(result, nodes.LAYER_NORM)
    assert (found["rank"], found["residual"], found["epsilon"]) == (3, 1, pytest.approx(0.1))
    assert not {"Add", "Sqrt", "Mul"} & ops(result).keys() and not pinned_ops(result)


def test_a_sum_that_is_read_again_or_broadcasts_stays():
    net = Net()
    rows = rows_of(net, deformed(net))
    shared, spread = net.Add(rows, net.Tanh(rows)), net.Add(rows, net.ReduceMax(rows, axes=[1]))
    result = prepared(net, layer_norm(net, shared), shared, layer_norm(net, spread))
    assert (ops(result)[nodes.LAYER_NORM], ops(result)["Add"]) == (2, 2)


@pytest.mark.parametrize("dynamic", [None, SIZES])
@pytest.mark.parametrize(
    ("activation", "relu"),
    [
        (lambda net, x: x, 0),
        (lambda net, x: net.Relu(x), 1),
        (lambda net, x: net.LeakyRelu(x, alpha=0.2), 2),
        (lambda net, x: net.Mul(net.Sigmoid(x), x), 3),
    ],
)
def test_group_norm_takes_its_activation(activation, relu, dynamic):
    net = Net()
    result = prepared(net, activation(net, group_norm(net, deformed(net, dynamic=dynamic), 4)))
    found = attributes(result, nodes.GROUP_NORM)
    assert (found["group_size"], found["relu"]) == (6, relu)
    assert ops(result).keys() == {"Conv", nodes.CONV, nodes.GROUP_NORM}


def test_instance_norm_is_a_group_for_each_channel():
    net = Net()
    y = net.InstanceNormalization(deformed(net), net.random(24), net.random(24))
    assert attributes(prepared(net, y), nodes.GROUP_NORM)["group_size"] == 1


def test_a_norm_written_by_hand_keeps_what_is_no_scale_of_its_channels():
    net = Net()
    y = net.Add(net.Mul(net.random(24), by_hand(net, rows_of(net, deformed(net)))), 0.5)
    found = ops(prepared(net, net.Mul(y, net.random(30, 1))))
    assert (found[nodes.LAYER_NORM], found["Mul"], found["Add"]) == (1, 1, 0)


@pytest.mark.parametrize(
    "other",
    [
        lambda net, x: by_hand(net, x, axes=[1]),
        lambda net, x: by_hand(net, x, axes=[1, 2, 3]),
        lambda net, x: by_hand(net, x, square=lambda centred: net.Pow(centred, 4.0)),
        lambda net, x: by_hand(net, x, square=lambda _: net.Mul(x, x)),
        lambda net, x: by_hand(net, x, epsilon=np.abs(net.random(5, 1))),
        lambda net, x: group_norm(net, net.Tile(x, [1, 1, 5, 5]), 2),
    ],
)
def test_what_only_looks_like_one_stays(other):
    net = Net()
    found = ops(prepared(net, other(net, deformed(net))))
    assert found["Sqrt"] == 1 and not found.keys() & {nodes.LAYER_NORM, nodes.GROUP_NORM}


def test_rows_whose_number_depends_on_values_stay():
    net = Net()
    rows = net.Reshape(deformed(net), [-1, 24])
    picked = net.Reshape(net.NonZero(net.Relu(net.ReduceMean(rows, axes=[1], keepdims=0))), [-1])
    assert ops(prepared(net, layer_norm(net, net.Gather(rows, picked))))["Sqrt"] == 1


@pytest.mark.parametrize("target", ["jetpack6", "jetpack7"])
def test_whole_norms_of_later_targets_are_fused_too(target):
    net = Net()
    x = net.InstanceNormalization(deformed(net), net.random(24), net.random(24), epsilon=0.2)
    rows = rows_of(net, net.Relu(group_norm(net, x, 4)))
    y = layer_norm(net, net.Add(rows, net.Tanh(rows)), epsilon=0.1)
    over_rows = net.LayerNormalization(rows, net.random(30, 24), axis=1)
    found = ops(prepared(net, y, over_rows, target=target))
    assert (found[nodes.GROUP_NORM], found[nodes.LAYER_NORM]) == (2, 1)
    assert found["LayerNormalization"] == 1 and not {"Add", "Mul", "Relu"} & found.keys()


def test_plain_networks_keep_standard_ops():
    net = Net()
    result = prepared(net, layer_norm(net, net.input("x", net.random(3, 24))))
    assert not any(node.domain for node in result.graph.node)


def test_values_beyond_fp16_pin_the_node():
    net = Net()
    y = layer_norm(net, net.Mul(rows_of(net, deformed(net)), 1e5))
    assert pinned_ops(prepared(net, y, fp16=True))[nodes.LAYER_NORM] == 1
