"""Which nodes become a chain's steps, against onnxruntime on the graph before."""

import cProfile

import numpy as np
import pytest

from tests.graph.build import Net, error, ops, run
from tests.graph.decoder import inverse_sigmoid, mlp, norm
from trt_deform.operators import nodes
from trt_deform.operators.chain import Chain
from trt_deform.operators.chain_steps import Kind
from trt_deform_export.graph.fusion.chains import fuse
from trt_deform_export.graph.fusion.fuse_norms import fuse_norms
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import Job, Task, run_model, run_passes

WIDTH = 64
BOTH = {0: "n", 1: "rows"}


@pytest.fixture(autouse=True)
def every_chain_pays(monkeypatch):
    monkeypatch.setattr(fuse, "speedup", lambda chain, rows: 2)


def chained(model, fp16=False):
    """As the pipeline would, if the graph had a deformable layer."""
    e = Editor(model)
    fuse_norms(e)
    fuse.fuse_chains(e, fp16)
    return run_passes(Job(Task.EXPORT, e), {"fold"})


def steps(model):
    """Each chain's."""
    return [Chain.of(node.attrs).program for node in Editor(model).find(nodes.CHAIN)]


def kinds(model):
    named = (Kind(step.kind).name.lower() for program in steps(model) for step in program)
    return " ".join(kind for kind in named if kind != "input")


def start(dynamic=None, opset=17):
    net = Net(opset)
    return net, net.linear(net.input("x", net.random(2, 5, WIDTH), dynamic), WIDTH, WIDTH)


def checked(net, *outputs, shapes=()):
    model = net.model(*outputs)
    result = chained(model)
    for feeds in [net.feeds, *({**net.feeds, "x": net.random(*shape)} for shape in shapes)]:
        for ours, theirs in zip(run_model(result, feeds).values(), run(model, feeds)):
            assert error(ours, theirs) < 1e-5
    return result


def column(net, x, index):
    return net.Gather(x, np.int64(index), axis=2)


def gelu_tanh(net, x):
    inner = net.Mul(net.Add(x, net.Mul(0.044715, net.Pow(x, 3.0))), (2 / np.pi) ** 0.5)
    return net.Mul(net.Mul(0.5, x), net.Add(1.0, net.Tanh(inner)))


def gelu(net, x, root=2**0.5):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, root)), 1.0)), 0.5)


def gate(net, x):
    other = net.Relu(x)
    gates = net.Sigmoid(net.linear(net.Concat(x, other, axis=-1), 2 * WIDTH, 2 * WIDTH))
    first, second = net.Split(gates, [WIDTH, WIDTH], axis=2, outputs=2)
    return net.Add(net.Mul(first, x), net.Mul(second, other))


def sine_embedding(net, x):
    boxes, parts = net.Sigmoid(net.linear(x, WIDTH, 4)), []
    for index in (1, 0, 2, 3):
        angles = net.Unsqueeze(net.Mul(column(net, boxes, index), 6.28), [2])
        angles = net.Div(angles, 1 + abs(net.random(8)))
        waves = (
            net.Unsqueeze(wave(net.Slice(angles, [first], [99], [2], [2])), [3])
            for first, wave in enumerate((net.Sin, net.Cos))
        )
        parts.append(net.Reshape(net.Concat(*waves, axis=3), [0, 0, 8]))
    return net.Concat(*parts, axis=2)


def corners(net, x):
    """Each side's expected distance from a box's centre, one side at a time."""
    bins = net.Softmax(net.Reshape(net.linear(x, WIDTH, 4 * 9), [-1, 9]), axis=1)
    distances = net.Reshape(net.MatMul(bins, net.random(9)), [2, 5, 4])
    boxes, sides = net.Sigmoid(net.Slice(x, [0], [4], [2])), []
    for side, move in enumerate((net.Sub, net.Sub, net.Add, net.Add)):
        step = net.Mul(column(net, distances, side), column(net, boxes, 2 + side % 2))
        sides.append(net.Unsqueeze(move(column(net, boxes, side % 2), step), [2]))
    return net.Concat(*sides, axis=2)


#: What follows a linear layer, and the further steps that it takes.
FORMS = {
    "gelu": (gelu, "gelu"),
    "gelu by tanh": (gelu_tanh, "gelu_tanh"),
    "silu": (lambda n, x: n.Mul(n.Sigmoid(x), x), "silu"),
    "nearly silu": (lambda n, x: n.Mul(n.Sigmoid(n.Mul(x, 1.01)), x), "affine sigmoid mul"),
    "a scale": (lambda n, x: n.Sub(3.0, n.Div(x, 1 + abs(n.random(WIDTH)))), ""),
    "a tiny scale": (lambda n, x: n.Mul(x, 1e-6), "affine"),
    "a residual": (
        lambda n, x: norm(n, n.Add(n.Neg(n.Relu(x)), "x"), WIDTH),
        "relu affine add norm",
    ),
    "bounds": (lambda n, x: n.Clip(n.Exp(x), "", 2.0), "exp clip"),
    "boxes": (lambda n, x: inverse_sigmoid(n, x), "inverse_sigmoid"),
    "positions": (lambda n, x: n.Sub(n.random(1, 5, WIDTH), x), "sub"),
    "a mask": (lambda n, x: n.Mul(n.random(5, 1), x), "mul"),
    "one gate for a row": (
        lambda n, x: n.Mul(x, n.Sub(1.0, n.Sigmoid(n.linear(x, WIDTH, 1)))),
        "linear sigmoid affine mul",
    ),
    "the largest": (lambda n, x: n.Div(x, n.ReduceMax(x, axes=[-1])), "max div"),
    "some columns": (lambda n, x: n.Slice(x, [-9], [99], [-1], [2]), ""),
    "a gate": (gate, "relu concat linear sigmoid slice mul slice mul add"),
    "a sine embedding": (sine_embedding, "linear sigmoid linear sin"),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_becomes_the_fewest_steps(name):
    net, x = start()
    form, wanted = FORMS[name]
    result = checked(net, form(net, x))
    assert ops(result) == {nodes.CHAIN: 1}
    assert kinds(result) == f"linear {wanted}".strip()


def test_a_box_is_computed_whole_and_in_fp32():
    net, x = start()
    (program,) = steps(checked(net, corners(net, x)))
    assert sum(step.kind == Kind.MUL for step in program) == 1
    assert all(step.fp32 == (step.width <= 4) for step in program)


def test_newer_ops():
    net, x = start(opset=20)
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    x = net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 0.1)))
    result = checked(net, net.ReduceMax(net.Gelu(net.Gelu(x), approximate="tanh"), [2]))
    assert kinds(result) == "linear norm gelu gelu_tanh max"


#: These mix rows, or no step computes them.
OTHERS = {
    "Softmax": lambda n, x: n.Softmax(x, axis=1),
    "ReduceMax": lambda n, x: n.Add(x, n.ReduceMax(x, axes=[1])),
    "Slice": lambda n, x: n.Slice(x, [4], [-9], [1], [-1]),
    "Gather": lambda n, x: n.Gather(x, [4, 3, 2, 1, 0], axis=1),
    "Concat": lambda n, x: n.Concat(x, n.Relu(x), axis=1),
    "Transpose": lambda n, x: n.Transpose(x, perm=[1, 0, 2]),
    "Add": lambda n, x: n.Add(x, n.random(2, 1, WIDTH)),
    "Div": lambda n, x: n.Div(1.0, n.Exp(x)),
    "Erf": lambda n, x: gelu(n, x, 1.42),
    "Tanh": lambda n, x: n.Tanh(x),
    "MatMul": lambda n, x: n.MatMul(n.random(5, 5), x),
}


@pytest.mark.parametrize("op", OTHERS)
def test_other_nodes_stay_between_chains(op):
    net, x = start()
    found = ops(checked(net, net.linear(OTHERS[op](net, x), WIDTH, WIDTH)))
    assert found[op] and found[nodes.CHAIN]


@pytest.mark.parametrize("dynamic", [{0: "n"}, BOTH])
def test_dynamic_rows_with_a_residual_around_another_node(dynamic):
    net, x = start(dynamic)
    flat = net.Gemm(net.Reshape(x, [-1, WIDTH]), net.random(32, WIDTH), net.random(32), transB=1)
    mixed = net.Softmax(net.view(flat, net.size("x", 0), net.size("x", 1), 4, 8), axis=1)
    y = net.Add(net.linear(net.Reshape(mixed, [0, 0, 32]), 32, WIDTH), x)
    result = checked(net, y, x, shapes=[(1, 5, WIDTH), (3, 7 if 1 in dynamic else 5, WIDTH)])
    assert ops(result) == {nodes.CHAIN: 2, "Softmax": 1}


def test_a_chain_of_boxes_alone_states_its_type_by_an_input_that_no_step_reads():
    net = Net()
    y = mlp(net, net.input("x", net.random(2, 5, 4), {0: "n"}), 4, WIDTH, WIDTH)
    (program,) = steps(checked(net, net.Add(y, net.random(1, 5, WIDTH)), shapes=[(3, 5, 4)]))
    assert [step.fp32 for step in program if step.kind == Kind.INPUT] == [0, 0, 1]


def test_what_is_beyond_one_nodes_limits_becomes_several():
    net, x = start()
    heads = [net.linear(x, WIDTH, WIDTH) for _ in range(10)]
    assert ops(checked(net, *heads)) == {nodes.CHAIN: 2}


@pytest.mark.slow
def test_a_deep_stack_becomes_several():
    net, x = start()
    x = net.Reshape(x, [-1, WIDTH])
    for _ in range(300):
        x = net.Gemm(x, np.eye(WIDTH, dtype=np.float32)[::-1].copy(), net.random(WIDTH))
    found = ops(checked(net, x))
    assert found[nodes.CHAIN] >= 4 and not found["Gemm"]


def test_weights_beyond_fp16_stay_in_their_layer():
    net, x = start()
    found = ops(checked(net, net.linear(net.linear(x, WIDTH, WIDTH, 1e6), WIDTH, WIDTH)))
    assert (found[nodes.CHAIN], found["MatMul"]) == (2, 1)


@pytest.mark.parametrize(("dynamic", "left"), [(None, 0), ({0: "n"}, 0), ({1: "q"}, 2)])
def test_layers_stay_where_a_chain_would_lose_at_any_size(monkeypatch, dynamic, left):
    monkeypatch.setattr(fuse, "speedup", lambda chain, rows: 2 if rows <= 5 else 0.9)
    net, x = start(dynamic)
    assert ops(checked(net, net.linear(net.Relu(x), WIDTH, 8)))["MatMul"] == left


@pytest.mark.parametrize(("dynamic", "left"), [({0: "n"}, 0), (BOTH, 1)])
def test_rows_that_are_merged_with_the_batch_count_too(monkeypatch, dynamic, left):
    monkeypatch.setattr(fuse, "speedup", lambda chain, rows: 2 if rows <= 5 else 0.9)
    net = Net()
    x = net.Softplus(net.Reshape(net.input("x", net.random(2, 5, WIDTH), dynamic), [-1, WIDTH]))
    assert ops(checked(net, net.linear(x, WIDTH, 8)))["MatMul"] == left


def test_a_mask_still_hides_nan():
    """In FP16 the positions of padded pixels may overflow, so a product cannot stand in for it."""
    net, x = start()
    padded = net.input("padded", net.random(2, 5, 1) > 0)
    net.feeds["x"][net.feeds[padded][..., 0]] = np.nan
    checked(net, net.linear(net.Where(padded, 0.0, x), WIDTH, WIDTH))


def test_a_tensor_that_is_read_both_whole_and_as_shared():
    net, x = start()
    other = net.input("other", net.random(2, 5, WIDTH // 2))
    shared = net.Add(x, net.Reshape(other, [1, 5, WIDTH]))
    checked(net, net.Concat(shared, net.Relu(other), axis=2))
    checked(net, net.Concat(net.Sin(other), net.Mul(x, net.Reshape(other, [5, WIDTH])), axis=2))


def test_narrow_layers_stay():
    net = Net()
    assert not steps(checked(net, mlp(net, net.input("x", net.random(2, 5, 32)), 32, 32, 32)))


@pytest.mark.slow
@pytest.mark.parametrize("between", ["Relu", "Softplus"])
def test_work_grows_with_the_graph(between):
    def calls(layers):
        net, x = start()
        for _ in range(layers):
            x = net.Add(x, net.linear(net.op(between, x), WIDTH, WIDTH))
        e = Editor(net.model(x))
        with cProfile.Profile() as profile:
            fuse.fuse_chains(e)
        assert not e.find("MatMul")
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(320) < 4.6 * calls(80)
