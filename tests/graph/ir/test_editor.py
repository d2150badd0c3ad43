"""An editor holds each weight once, and lets go of it without the cycle collector."""

import gc
import weakref

import numpy as np
import pytest

from tests.graph.build import Net, run
from trt_deform_export.graph.ir.editor import Editor


@pytest.fixture
def linear():
    net = Net()
    model = net.model(net.linear(net.input("x", net.random(2, 64)), 64, 64))
    gc.disable()
    yield model, net.feeds
    gc.enable()


def test_a_weight_is_freed_with_its_last_reader(linear):
    editor = Editor(linear[0])
    (product,) = editor.find("MatMul")
    values = weakref.ref(product.inputs[1].values)
    assert values() is not None
    editor.replace(product.outputs[0], product.inputs[0])
    editor.settle()
    assert values() is None


def test_a_split_shares_the_weights_and_leaves_the_editor_as_it_was(linear):
    model, feeds = linear
    editor = Editor(model)
    graph, weights = editor.split()
    (values,) = weights.values()
    assert values is editor.find("MatMul")[0].inputs[1].values
    np.testing.assert_allclose(run(graph, {**feeds, **weights}), run(model, feeds), atol=1e-6)
    assert editor.close() == Editor(model).close()
