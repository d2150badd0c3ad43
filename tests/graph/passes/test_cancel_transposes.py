"""Transposes that cancel, against onnxruntime on the graph before."""

import itertools

import numpy as np
import pytest

from tests.graph.build import Net, ops, run
from tests.graph.fusion.test_fuse_norms import deformed, prepared, rows_of
from trt_deform.operators import nodes
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.passes.cancel_transposes import cancel_transposes

HEADS, SIZE, ROWS = 3, 8, 30


def attend(net, query, key, value):
    order = [0, 2, 1] if isinstance(query, str) else [0, 1, 3, 2]
    query, key, value = (x if isinstance(x, str) else x[0] for x in (query, key, value))
    scores = net.MatMul(net.Mul(query, 0.3), net.Transpose(key, perm=order))
    return net.MatMul(net.Softmax(scores, axis=-1), value)


def batch_second(net, x, parted):
    """As nn.MultiheadAttention is traced: with `parted` through scaled_dot_product_attention."""
    x, operands = net.Transpose(x, perm=[1, 0, 2]), []
    for _ in range(3):
        heads = net.Transpose(net.Reshape(net.linear(x, 24, 24), [ROWS, -1, SIZE]), perm=[1, 0, 2])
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
    [lambda n, x: batch_second(n, x, False), lambda n, x: batch_second(n, x, True), heads_joined],
)
def test_attention_keeps_the_batch_first(form, dynamic):
    net = Net()
    rows = net.Tanh(rows_of(net, deformed(net, dynamic=dynamic)))
    found = ops(prepared(net, form(net, rows)))
    assert (found[nodes.DENSE_ATTN], found["Transpose"]) == (1, 1)


def test_only_what_keeps_every_element_in_place_goes():
    net, results = Net(), []
    x = net.input("x", np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    orders = list(itertools.permutations(range(3)))
    for first, shape, second in itertools.product(orders, [(4, 3, 2), (2, 1, 12)], orders):
        results.append(net.Transpose(net.Reshape(net.Transpose(x, perm=first), shape), perm=second))
    e = Editor(model := net.model(*results))
    cancel_transposes(e)
    ours, theirs = run(result := e.close(), net.feeds), run(model, net.feeds)
    assert all(map(np.array_equal, ours, theirs))
    made = {node.output[0]: node.op_type for node in result.graph.node}
    in_place = [i for i, y in enumerate(theirs) if (np.diff(y.ravel()) == 1).all()]
    assert len(in_place) > 5 and all(made[f"y{i or ''}"] != "Transpose" for i in in_place)
