"""An attention mask that the model repeats for each head is computed once for each image."""

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, ops, pinned_ops, run
from trt_deform.operators import nodes
from trt_deform_export.graph.pipeline import prepare

HEADS, QUERIES, KEYS = 4, 5, 3
DYNAMIC = {0: "n", 2: "keys"}
OTHER_SHAPES = (3, QUERIES, 2), (1, QUERIES, 7)


def start(axes=DYNAMIC, batch=2):
    """The masks' logits [batch, 1, queries, keys], and scores [batch * heads, queries, keys]."""
    net = Net()
    x = net.input("x", net.random(batch, QUERIES, KEYS), axes)
    logits = net.Unsqueeze(x, [1])
    return net, logits, joined(net, net.Sin(net.Mul(logits, net.random(HEADS, QUERIES, 1))))


def joined(net, tensor):
    return net.view(tensor, -1, QUERIES, net.size(tensor, 3))


def blocked(net, logits, repeat="Tile"):
    """As in Mask2Former: a query that would see no key sees them all."""
    hidden = net.Less(joined(net, net.op(repeat, logits, [1, HEADS, 1, 1])), 0.3)
    count = net.ReduceSum(net.Cast(hidden, to=onnx.TensorProto.INT64), [2], keepdims=0)
    return net.And(hidden, net.Unsqueeze(net.Not(net.Equal(count, net.size(hidden, 2))), [-1]))


def repeats_left(net, masked, shapes=OTHER_SHAPES):
    """Once the results are known to be the same."""
    model = net.model(net.Softmax(masked, axis=-1))
    result = prepare(model, "jetpack6")
    onnx.checker.check_model(result, full_check=True)
    for feeds in [net.feeds, *({"x": net.random(*shape)} for shape in shapes)]:
        assert error(run(result, feeds)[0], run(model, feeds)[0]) < 1e-6
    return ops(result)["Tile"] + ops(result)["Expand"]


@pytest.mark.parametrize("repeat", ["Tile", "Expand"])
@pytest.mark.parametrize(("axes", "batch"), [(None, 1), (None, 2), (DYNAMIC, 2)])
@pytest.mark.parametrize("form", ["added", "filled", "by head"])
def test_no_copy_is_left(form, axes, batch, repeat):
    net, logits, scores = start(axes, batch)
    hidden = blocked(net, logits, repeat)
    bias = net.Where(hidden, -np.inf, net.ConstantOfShape(net.Shape(hidden)))
    if form == "by head":
        keys = net.size(scores, 2)
        scores, bias = (net.view(each, -1, HEADS, QUERIES, keys) for each in (scores, bias))
    masked = net.Where(hidden, -np.inf, scores) if form == "filled" else net.Add(bias, scores)
    assert repeats_left(net, masked, OTHER_SHAPES if axes else ()) == 0


def test_a_pin_is_kept():
    net, logits, scores = start()
    mask = net.Abs(joined(net, net.Tile(logits, [1, HEADS, 1, 1])))
    net.nodes[-1].name = nodes.FP32_PREFIX + net.nodes[-1].name
    result = prepare(net.model(net.Softmax(net.Add(scores, mask), axis=-1)), "jetpack6")
    assert pinned_ops(result)["Abs"] == 1 and not ops(result)["Tile"]


def test_queries_that_values_choose_may_be_none():
    net, logits, scores = start({0: "n"})
    kept = net.NonZero(net.Greater(net.ReduceMax("x", axes=[0, 2], keepdims=0), 0.0))
    of_keys = net.Tile(net.Slice(logits, [0], [1], [2]), [1, HEADS, 1, 1])
    masked = net.Add(net.Gather(scores, net.view(kept, -1), axis=1), net.view(of_keys, -1, 1, KEYS))
    result = prepare(net.model(net.Softmax(masked, axis=-1)), "jetpack6")
    assert run(result, {"x": -abs(net.feeds["x"])})[0].shape == (2 * HEADS, 0, KEYS)


def test_a_repeat_along_the_batch_is_another_order():
    net, logits, scores = start()
    assert repeats_left(net, net.Add(scores, joined(net, net.Tile(logits, [HEADS, 1, 1, 1]))))


@pytest.mark.parametrize(
    "change",
    [
        lambda net, mask: net.Mul(mask, net.ReduceSum(mask, [0], keepdims=1)),
        lambda net, mask: net.Mul(mask, net.random(2 * HEADS, 1, 1)),
        lambda net, mask: net.Add(mask, joined(net, net.Tile(mask_of_one(net), [1, 8, 1, 1]))),
    ],
    ids=["a sum over heads", "a slope for each head", "another number of heads"],
)
def test_what_differs_between_heads_stays(change):
    net, logits, scores = start(None)
    mask = change(net, joined(net, net.Tile(logits, [1, HEADS, 1, 1])))
    assert repeats_left(net, net.Add(scores, mask), ())


def mask_of_one(net):
    return net.Unsqueeze(net.Slice("x", [0], [1]), [1])
