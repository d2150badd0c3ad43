"""Integers beyond FP32's digits, in ops that a TensorRT has only for floats. NumPy is the judge."""

import numpy as np
import pytest

from tests.graph.build import Net, ops, run
from tests.graph.steps import legalized
from trt_deform import ExportError

LARGE = (1 << 27) + np.random.default_rng(0).integers(-3, 4, (3, 11))


def for_target(make, x, target="jetpack5", dynamic=None):
    net = Net()
    model = net.model(make(net, net.input("x", x, dynamic)), dtype=np.int64)
    return legalized(model, target)


@pytest.mark.parametrize(("op", "expected"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_the_place_of_an_extreme(op, expected):
    model = for_target(lambda net, x: net.op(op, x, axis=-1, keepdims=0), LARGE)
    assert (expected(np.float32(LARGE), 1) != expected(LARGE, 1)).any()
    np.testing.assert_array_equal(run(model, {"x": LARGE})[0], expected(LARGE, 1))


@pytest.mark.parametrize("dynamic", [None, {1: "length"}])
@pytest.mark.parametrize(("reverse", "exclusive"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_running_sums(reverse, exclusive, dynamic):
    options = {"reverse": reverse, "exclusive": exclusive}
    model = for_target(lambda net, x: net.CumSum(x, -1, **options), LARGE, "jetpack4", dynamic)
    x, step = np.tile(LARGE, 3) if dynamic else LARGE, 1 - 2 * reverse
    expected = x[:, ::step].cumsum(1)[:, ::step] - exclusive * x
    np.testing.assert_array_equal(run(model, {"x": x})[0], expected)


def test_a_count_of_flags_stays_one_node():
    model = for_target(lambda net, x: net.CumSum(net.Cast(net.Less(x, 1 << 27), to=7), 1), LARGE)
    assert ops(model)["CumSum"] == 1
    np.testing.assert_array_equal(run(model, {"x": LARGE})[0], (LARGE < 1 << 27).cumsum(1))


def test_resized_labels():
    x = LARGE * [[1], [-1], [7]]
    model = for_target(lambda net, x: net.Resize(x, "", [1.0, 2.0]), x)
    np.testing.assert_array_equal(run(model, {"x": x})[0], x.repeat(2, 1))


def test_powers():
    pairs = [(3, 19), (-7, 11), (2, 40), (5, 0), (0, 64), (-1, 101), (-1, -3), (4, -1)]
    model = for_target(
        lambda net, x: net.Pow(net.Gather(x, 0), net.Gather(x, 1)), np.array(pairs).T
    )
    assert run(model, {"x": np.array(pairs).T})[0].tolist() == [int(a**b) for a, b in pairs]


def test_a_constant_that_tensorrt_8_would_clamp_needs_a_later_target():
    with pytest.raises(ExportError, match=r"Add with an integer beyond INT32.*needs jetpack6"):
        for_target(lambda net, x: net.Add(x, 1 << 40), LARGE)
    model = for_target(lambda net, x: net.Add(x, 1 << 40), LARGE, "jetpack6")
    np.testing.assert_array_equal(run(model, {"x": LARGE})[0], LARGE + (1 << 40))


@pytest.mark.parametrize("keepdims", [0, 1])
def test_the_extreme_of_a_vector_is_sought_in_a_row(keepdims):
    model = for_target(lambda net, x: net.ArgMax(x, axis=0, keepdims=keepdims), LARGE[0])
    (node,) = (node for node in model.graph.node if node.op_type == "ArgMax")
    assert {a.name: a.i for a in node.attribute}["axis"] == 1
    expected = LARGE[0].argmax(keepdims=bool(keepdims))
    np.testing.assert_array_equal(run(model, {"x": LARGE[0]})[0], expected, strict=True)


def test_remainders_need_no_division_of_floats():
    model = for_target(lambda net, x: net.Mod(x, -16), LARGE)
    assert not ops(model)["Mod"]
    np.testing.assert_array_equal(run(model, {"x": LARGE})[0], LARGE % -16)
