"""Layers that have the batch second, against onnxruntime on the graph before."""

import numpy as np
import pytest

from tests.graph.build import Net, ops
from tests.graph.fusion.test_fuse_norms import deformed, layer_norm, prepared, rows_of
from trt_deform.operators import nodes

HEADS, SIZE, ROWS = 3, 8, 30


def attend(net, query, key, value):
    order = [0, 2, 1] if isinstance(query, str) else [0, 1, 3, 2]
    query, key, value = (x if isinstance(x, str) else x[0] for x in (query, key, value))
    scores = net.MatMul(net.Mul(query, 0.3), net.Transpose(key, perm=order))
    return net.MatMul(net.Softmax(scores, axis=-1), value)


def batch_second(net, x, parted, bias=True):
    """As nn.MultiheadAttention is traced: with `parted` through scaled_dot_product_attention."""
    x, operands = net.Transpose(x, perm=[1, 0, 2]), []
    for _ in range(3):
        made = net.linear(x, 24, 24) if bias else net.MatMul(x, net.random(24, 24, scale=0.2))
        heads = net.Transpose(net.Reshape(made, [ROWS, -1, SIZE]), perm=[1, 0, 2])
        operands.append([net.Reshape(heads, [-1, HEADS, ROWS, SIZE])] if parted else heads)
    y = net.Transpose(attend(net, *operands), perm=[2, 0, 1, 3] if parted else [1, 0, 2])
    y = net.Gemm(net.Reshape(y, [-1, 24]), net.random(24, 24), net.random(24), transB=1)
    return net.Transpose(net.Reshape(y, [ROWS, -1, 24]), perm=[1, 0, 2])


def heads_joined(net, x):
    made = (net.Reshape(net.linear(x, 24, 24), [0, 0, HEADS, SIZE]) for _ in range(3))
    operands = (net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [-1, ROWS, SIZE]) for y in made)
    y = net.Reshape(attend(net, *operands), [-1, HEADS, ROWS, SIZE])
    return net.linear(net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, 24]), 24, 24)


@pytest.mark.parametrize("dynamic", [None, {0: "n"}])
@pytest.mark.parametrize(
    "form",
    [
        lambda n, x: batch_second(n, x, False),
        lambda n, x: batch_second(n, x, True),
        lambda n, x: batch_second(n, x, True, bias=False),
        heads_joined,
    ],
)
def test_attention_keeps_the_batch_first(form, dynamic):
    net = Net()
    rows = net.Tanh(rows_of(net, deformed(net, dynamic=dynamic)))
    found = ops(prepared(net, form(net, rows)))
    assert (found[nodes.DENSE_ATTN], found["Transpose"]) == (1, 1)


def swap(net, x):
    return net.Transpose(x, perm=[1, 0, 2])


def learned(net, x):
    queries = net.Tile(net.random(ROWS, 1, 24), net.Concat([1], net.size(x, 1), [1], axis=0))
    return net.Add(net.linear(queries, 24, 24), x)


def embedded(net, x):
    """As DINO embeds one of a box's numbers."""
    column = net.Unsqueeze(net.Mul(net.Gather(x, np.int64(1), axis=2), 6.28), [2])
    angles = net.Div(column, 1 + abs(net.random(24)))
    return net.Concat(net.Sin(net.Slice(angles, [0], [99], [2], [2])), column, axis=-1)


def for_each_level(net, x):
    ones = net.Expand(1.0, net.Concat([1], net.size(x, 1), [3, 24], axis=0))
    return net.Gather(net.Mul(net.Unsqueeze(x, [2]), ones), np.int64(0), axis=2)


def beside_a_gemm(net, x):
    flat = net.Gemm(net.Reshape(x, [-1, 24]), net.random(24, 24), net.random(24))
    return net.Reshape(net.Mul(net.Relu(flat), net.random(1, 24)), [ROWS, -1, 24])


def picked_twice(net, x):
    return net.Reshape(net.Gather(x, [[3], [0]], axis=2), [0, 0, 2])


#: What lies between two transposes, and how many of those stay.
BETWEEN = {
    "a residual": (lambda n, x: layer_norm(n, n.Add(x, n.linear(n.Relu(x), 24, 24))), 0),
    "positions": (lambda n, x: n.Sub(n.random(ROWS, 1, 24), x), 0),
    "a mask": (lambda n, x: n.Where(n.Less(x, 0.0), n.random(24), x), 0),
    "learned queries": (learned, 0),
    "an embedding": (embedded, 0),
    "levels": (for_each_level, 0),
    "a Gemm": (beside_a_gemm, 0),
    "a table of columns": (picked_twice, 0),
    "some rows": (lambda n, x: n.Slice(x, [3], [9], [0]), 2),
    "rows by index": (lambda n, x: n.Gather(x, [5, 2], axis=-3), 2),
    "more images": (lambda n, x: n.Concat(x, x, axis=1), 2),
}


@pytest.mark.parametrize("dynamic", [None, {0: "n"}])
@pytest.mark.parametrize("name", BETWEEN)
def test_transposes_cancel_across_what_keeps_rows_apart(name, dynamic):
    net, (form, left) = Net(), BETWEEN[name]
    rows = net.Tanh(rows_of(net, deformed(net, dynamic=dynamic)))
    assert ops(prepared(net, swap(net, form(net, swap(net, rows)))))["Transpose"] == 1 + left


def test_each_image_keeps_its_own_constant():
    net = Net()
    x = swap(net, net.Tanh(rows_of(net, deformed(net))))
    assert ops(prepared(net, swap(net, net.Add(x, net.random(2, 24)))))["Transpose"] == 1


def test_values_beyond_fp16_keep_their_pins():
    net = Net()
    x = swap(net, rows_of(net, deformed(net)))
    large = net.Relu(net.Mul(net.linear(x, 24, 24), 1e5))
    shifted = net.Sub(large, net.ReduceMax(large, axes=[0]))
    prepared(net, layer_norm(net, swap(net, shifted)), fp16=True)
