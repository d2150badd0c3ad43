"""Parallel convolutions as one, against onnxruntime on the graph before."""

import pytest

from tests.graph.build import Net, ops

from .test_fast_forms import prepared


def conv(net, x, kernel=(3, 3), outputs=8, group=1, bias=True, **attributes):
    weight = net.random(outputs, 8 // group, *kernel, scale=0.2)
    attributes = {"pads": [size // 2 for size in kernel] * 2, "group": group, **attributes}
    return net.Conv(x, weight, *[net.random(outputs)] * bias, **attributes)


def normed(net, x):
    statistics = [net.random(8) for _ in range(3)] + [1 + net.random(8) ** 2]
    return net.BatchNormalization(x, *statistics, epsilon=0.1)


def three(net, x, **options):
    pair = net.Add(normed(net, x), normed(net, conv(net, x, (1, 1), bias=False, **options)))
    return net.Add(pair, normed(net, conv(net, x, **options)))


def pair(first, second):
    return lambda net, x: net.Add(conv(net, x, **first), conv(net, x, **second))


def read_again(net, x):
    shared = conv(net, x)
    return net.Mul(net.Add(shared, conv(net, x, (1, 1))), shared)


POINT, HALVING = {"kernel": (1, 1)}, {"strides": [2, 2]}
#: A block, and the convolutions that are left of it.
BLOCKS = {
    "two": (pair({}, POINT), 1),
    "strided": (pair({**POINT, **HALVING}, HALVING), 1),
    "off the centre": (pair({"pads": [0, 2, 2, 0]}, {"kernel": (1, 3)}), 1),
    "in a corner": (pair({"pads": [0, 2, 2, 0]}, POINT), 1),
    "three with norms": (three, 1),
    "in groups": (lambda net, x: three(net, x, group=4), 1),
    "crossed": (pair({"kernel": (1, 5)}, {"kernel": (5, 1)}), 2),
    "other groups": (pair({"group": 2}, POINT), 2),
    "dilated": (pair({"dilations": [2, 2], "pads": [2] * 4}, POINT), 2),
    "one channel for all": (pair({"outputs": 1}, POINT), 2),
    "one pixel for all": (pair({"kernel": (6, 7), "pads": [0] * 4}, POINT), 2),
    "another map": (lambda net, x: net.Add(conv(net, x), conv(net, net.Relu(x))), 2),
    "read again": (read_again, 2),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_branches_are_merged_where_that_is_the_same_and_less_work(name):
    net, (block, left) = Net(), BLOCKS[name]
    y = block(net, net.input("x", net.random(2, 8, 6, 7), {0: "n"}))
    found = ops(prepared(net, y, shapes=[(1, 8, 6, 7)]))
    assert found["Conv"] == left and (left > 1 or found == {"Conv": 1})
