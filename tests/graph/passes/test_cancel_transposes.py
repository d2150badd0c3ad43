"""Transposes that cancel, against onnxruntime on the graph before."""

import itertools

import numpy as np

from tests.graph.build import Net, run
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.passes.cancel_transposes import cancel_transposes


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
