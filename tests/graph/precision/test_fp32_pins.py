"""What the examples' values and the dynamic sizes add to the FP32 pins, and what they do not."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.graph.build import Net, error, input_types, pinned_ops, run
from trt_deform.operators import nodes
from trt_deform_export.graph.pipeline import lower_model, prepare, rewrite_model, run_model
from trt_deform_export.graph.precision import ranges

LOWEST = float(np.finfo(np.float32).min)
ZEROS = np.zeros((2, 8), np.float32)


def in_numpy(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)[0]


def right(actual, expected):
    return np.isfinite(actual).all() and abs(actual - expected).max() <= 5e-3 * abs(expected).max()


def plain_fp16(part, example, fresh):
    net = Net(dtype=np.float16)
    with np.errstate(all="ignore"):
        model = net.model(part(net, net.input("x", example.astype("f2"), {1: "n"})))
        return in_numpy(model, {"x": fresh.astype("f2")})


def positive(scale, *shape):
    return (scale * np.random.default_rng(0).uniform(0.5, 1, shape or (2, 8))).astype(np.float32)


def area(net, x):
    return net.Sqrt(net.Mul(x, net.Add(x, 1.0)))


def total(net, x):
    return net.ReduceSum(x, [1])


def mean_by_hand(net, x):
    return net.Div(total(net, x), net.CastLike(net.size(x, 1), x))


#: The part, its example, and the input at which it must be right.
BEYOND_FP16 = {
    "overflow": (area, positive(600), positive(600)),
    "near overflow": (area, positive(200), positive(600)),
    "large input": (lambda n, x: n.Log(x), positive(1e6), positive(1e6)),
    "softmax by hand": (lambda n, x: n.Div(n.Exp(x), total(n, n.Exp(x))), *[positive(20)] * 2),
    "sum over a dynamic axis": (mean_by_hand, positive(9), positive(9, 2, 20000)),
    "added epsilon": (lambda n, x: n.Div(x, n.Add(total(n, x), 1e-8)), positive(1), ZEROS),
    "epsilon as a bound": (lambda n, x: n.Log(n.Clip(x, 1e-12)), positive(1), ZEROS),
    "inverse of an epsilon": (
        lambda n, x: n.Mul(x, n.Reciprocal(n.Max(total(n, x), 1e-6))),
        positive(1),
        ZEROS,
    ),
    "log of a probability": (lambda n, x: n.Log(n.Softmax(x)), *[positive(60)] * 2),
    "sum of a map": (lambda n, x: n.Div(total(n, x), 2000.0), *[positive(99, 2, 2000)] * 2),
    "tiny throughout": (lambda n, x: n.Mul(n.Mul(x, x), 1e4), *[positive(1e-4)] * 2),
    "tiny factor": (lambda n, x: n.Mul(x, 4e-8), *[positive(9000)] * 2),
    "compared when large": (
        lambda n, x: n.Where(n.Greater(n.Mul(x, x), 2e5), 1.0, 2.0),
        *[positive(600)] * 2,
    ),
}


@pytest.mark.parametrize("kind", BEYOND_FP16)
def test_what_fp16_cannot_hold_is_right_in_an_fp16_graph(kind):
    part, example, fresh = BEYOND_FP16[kind]
    net = Net()
    model = net.model(part(net, net.input("x", example, {1: "n"} if "dynamic" in kind else None)))
    expected = run(model, {"x": fresh})[0]
    assert not right(plain_fp16(part, example, fresh), expected)
    half = prepare(model, "jetpack5", True, [net.feeds])
    assert right(in_numpy(half, {"x": fresh}), expected)
    assert pinned_ops(prepare(model, "jetpack5", False, [net.feeds])) == pinned_ops(half)


def between_layers(part, dynamic=None):
    net = Net()
    x = net.linear(net.input("x", net.random(2, 16, 8), dynamic), 8, 8)
    model = net.model(net.linear(net.Relu(part(net, x)), 8, 8))
    return prepare(model, "jetpack6", False, [net.feeds])


def attention(net, x, hidden=None):
    scores = net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))
    if hidden:
        scores = net.Add(scores, np.float32([0, hidden] * 8))
    return net.MatMul(net.Softmax(scores), x)


@pytest.mark.parametrize(
    ("part", "dynamic", "expected"),
    [
        (attention, {0: "batch", 1: "tokens"}, {}),
        (lambda n, x: attention(n, x, -1e4), None, {}),
        (lambda n, x: attention(n, x, -np.inf), None, {}),
        (lambda n, x: attention(n, x, LOWEST), None, {"Add": 1, "Softmax": 1}),
        (lambda n, x: n.Add(x, n.Mul(x, np.full(8, 1e-6, "f4"))), None, {}),
        (lambda n, x: n.Mul(n.Mul(n.Abs(x), 5e4), 1e-4), None, {"Mul": 2}),
        (mean_by_hand, {1: "tokens"}, {"ReduceSum": 1, "CastLike": 1, "Div": 1}),
        (mean_by_hand, {0: "batch"}, {}),
        (lambda n, x: n.ReduceMean(x, axes=[1]), None, {}),
        (lambda n, x: n.ReduceMean(x, axes=[1]), {1: "tokens"}, {"ReduceMean": 1}),
        (lambda n, x: n.ReduceMean(n.Add(x, 5000.0), axes=[1]), None, {"ReduceMean": 1}),
    ],
)
def test_no_more_is_pinned_than_needs_it(part, dynamic, expected):
    assert pinned_ops(between_layers(part, dynamic)) == expected


def test_an_infinite_element_does_not_hide_a_large_one():
    net = Net()
    x = net.input("x", np.float32([1e6, -np.inf]))
    model = prepare(net.model(net.Neg(x)), "jetpack5", True, [net.feeds])
    assert list(run_model(model, net.feeds)["y"]) == [-1e6, np.inf]


def test_an_index_keeps_its_last_digit():
    net = Net()
    index = net.input("index", np.arange(7990, 8010))
    model = net.model(net.Floor(net.Div(net.Cast(index, to=1), 80.0)))
    half = prepare(model, "jetpack5", True, [net.feeds])
    assert list(in_numpy(half, net.feeds)) == [99] * 10 + [100] * 10


def test_of_many_examples_few_run_and_the_largest_is_one(monkeypatch):
    runs, standard_runner = [], ranges.standard_runner

    def counting(model):
        run = standard_runner(model)
        return lambda example: runs.append(example) or run(example)

    monkeypatch.setattr(ranges, "standard_runner", counting)
    net = Net()
    model = net.model(area(net, net.input("x", positive(1))))
    examples = [{"x": positive(600 if index == 33 else 1)} for index in range(100)]
    assert pinned_ops(prepare(model, "jetpack5", False, examples)) == {"Mul": 1, "Sqrt": 1}
    assert len(runs) <= ranges.MAX_EXAMPLES


@pytest.mark.parametrize("foreign", [False, True])
def test_rewrite_measures_what_it_can_run(foreign):
    net = Net()
    x = net.input("x", positive(600))
    y = net.Log(net.Max(area(net, x), 1e-9))
    model = net.model(net.op("Unknown", y, domain="theirs") if foreign else y)
    found = pinned_ops(rewrite_model(model, [net.feeds], None, False)[0])
    assert set(found) == {"Max", "Log", "Mul", "Sqrt"}


def test_a_plugin_whose_values_overflow_is_fp32_and_so_is_its_lowered_form():
    net = Net()
    x = net.input("x", net.random(1, 4, 6, 7, scale=1e5))
    inputs = x, net.input("offset", net.random(1, 18, 6, 7)), net.random(5, 3, 3, 4)
    model = net.model(net.plugin(nodes.CONV, *inputs, padding=[1] * 4))
    half = prepare(model, "jetpack5", True, [net.feeds])
    assert input_types(half, nodes.CONV)[0] == "float32"
    assert error(*(run_model(m, net.feeds)["y"] for m in (half, model))) < 1e-5
    assert pinned_ops(lower_model(half))["Conv"] == 1


def camera(net):
    return net.input("camera", net.random(1, 4, 4))


PRODUCTS = {
    "camera input": (True, lambda n, p: n.MatMul(p, camera(n))),
    "two matrices": (True, lambda n, p: n.MatMul(p, n.MatMul(camera(n), n.random(4, 4)))),
    "constant camera": (True, lambda n, p: n.Add(n.MatMul(p, n.random(4, 3)), n.random(3))),
    "constant points": (True, lambda n, p: n.MatMul(n.random(1, 6, 4), camera(n))),
    "einsum": (True, lambda n, p: n.Einsum(camera(n), p, equation="bij,bqj->bqi")),
    "linear layer": (False, lambda n, p: n.linear(n.Relu(n.linear(p, 4, 16)), 16, 2)),
    "attention": (False, attention),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_coordinates_go_back_through_a_projection_and_stop_at_a_layer(kind):
    projects, product = PRODUCTS[kind]
    net = Net()
    projected = product(net, net.input("points", net.random(1, 6, 4)))
    grid = net.Unsqueeze(net.Mul(net.Slice(projected, [0], [2], [2]), 0.1), [1])
    model = net.model(net.GridSample(net.input("maps", net.random(1, 2, 5, 5)), grid))
    found = prepare(model, "jetpack5").graph.node
    pins = [n.name.startswith("fp32/") for n in found if n.op_type in ("MatMul", "Gemm", "Einsum")]
    assert set(pins) == {projects}


def test_a_pinned_nodes_constants_have_pinned_names_and_need_no_broadcast_layer():
    model = between_layers(lambda n, x: n.Add(n.Log(n.Add(n.Abs(x), 1e-8)), 3.0))
    onnx.checker.check_model(model, full_check=True)
    named = [tensor for tensor in model.graph.initializer if tensor.name.startswith("fp32/")]
    assert [list(tensor.dims) for tensor in named] == [[1, 1, 1]]
    assert prepare(model, "jetpack6") == model
