"""Ordinary attention as a plugin node, against onnxruntime on the graph before."""

import pytest

from tests.graph.build import Net, attributes, ops
from trt_deform.operators import nodes

from .test_fuse_norms import SIZES, deformed, prepared, rows_of


def heads_of(net, rows, heads=2, size=8, order=(0, 2, 1, 3)):
    return net.Transpose(
        net.Reshape(net.linear(rows, 24, heads * size), [0, 0, heads, size]), perm=order
    )


def operands(net, dynamic=None, **sizes):
    rows = rows_of(net, deformed(net, dynamic=dynamic))
    orders = (0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)
    return [heads_of(net, rows, order=order, **sizes) for order in orders]


def attend(net, scores, value, axis=-1):
    return net.MatMul(net.Softmax(scores, axis=axis), value)


SCALINGS = {
    "none": lambda net, q, k: net.MatMul(q, k),
    "scores": lambda net, q, k: net.Mul(0.3, net.MatMul(q, k)),
    "divided": lambda net, q, k: net.Div(net.MatMul(q, k), 3.0),
    "query": lambda net, q, k: net.MatMul(net.Mul(q, 0.3), k),
    "both": lambda net, q, k: net.MatMul(net.Mul(q, 1.5), net.Mul(k, -0.5)),
}


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("dynamic", "fp16"), [(None, False), (SIZES, False), ({0: "n"}, True)])
def test_attention_becomes_one_node_with_no_transpose(scaling, dynamic, fp16):
    net = Net()
    query, key, value = operands(net, dynamic)
    y = attend(net, SCALINGS[scaling](net, query, key), value)
    found = ops(prepared(net, net.Transpose(y, perm=[0, 2, 1, 3]), fp16=fp16))
    assert (found[nodes.DENSE_ATTN], found["Softmax"], found["Transpose"]) == (1, 0, 1)


def test_heads_that_are_merged_with_the_batch():
    """As nn.MultiheadAttention has them, here with fewer queries than keys."""
    net = Net()
    rows = net.Reshape(net.Transpose(deformed(net), perm=[2, 3, 0, 1]), [30, 6, 8])
    query = net.Transpose(net.Slice(rows, [3], [23], [0]), perm=[1, 0, 2])
    scores = net.Div(net.MatMul(query, net.Transpose(rows, perm=[1, 2, 0])), 4.0)
    result = prepared(net, attend(net, scores, net.Transpose(net.Tanh(rows), perm=[1, 0, 2]), 2))
    assert attributes(result, nodes.DENSE_ATTN)["scale"] == 0.25


def _shared_weights(net, q, k, v):
    weights = net.Softmax(net.MatMul(q, k), axis=-1)
    return [net.MatMul(weights, v), weights]


def _first(net, tensor, axis, count):
    return net.Slice(tensor, [0], [count], [axis])


OTHERS = {
    "a mask": lambda n, q, k, v: [attend(n, n.Add(n.MatMul(q, k), n.random(30, 30)), v)],
    "another axis": lambda n, q, k, v: [attend(n, n.MatMul(q, k), v, 2)],
    "weights that are an output": _shared_weights,
    "weights on the right": lambda n, q, k, v: [n.MatMul(k, n.Softmax(n.MatMul(q, k), axis=-1))],
    "keys that heads share": lambda n, q, k, v: [attend(n, n.MatMul(q, _first(n, k, 1, 1)), v)],
    "narrower values": lambda n, q, k, v: [attend(n, n.MatMul(q, k), _first(n, v, 3, 4))],
    "few queries": lambda n, q, k, v: [attend(n, n.MatMul(_first(n, q, 2, 3), k), v)],
    "scores that need FP32": lambda n, q, k, v: [attend(n, n.Mul(n.MatMul(q, k), 1e5), v)],
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_attention_stays(name):
    net = Net()
    assert ops(prepared(net, *OTHERS[name](net, *operands(net))))["Softmax"] == 1


@pytest.mark.parametrize(("size", "left"), [(12, 1), (72, 1), (8, 0)])
@pytest.mark.parametrize("target", ["jetpack5", "jetpack6"])
def test_other_heads_stay_on_every_target(size, left, target):
    net = Net()
    query, key, value = operands(net, size=size)
    y = attend(net, net.MatMul(query, key), value)
    assert ops(prepared(net, y, target=target))["Softmax"] == left


def test_a_graph_with_no_deformable_layer_needs_no_library():
    net = Net()
    x = net.input("x", net.random(2, 20, 8))
    y = attend(net, net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), x)
    assert ops(prepared(net, y))["Softmax"] == 1
