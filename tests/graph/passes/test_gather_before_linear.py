"""A two-stage DETR's choice of queries: its box head runs after it, and plugins pick the rows."""

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, ops, pinned_ops, run
from trt_deform.operators import nodes
from trt_deform_export import lower, rewrite
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.pipeline import prepare

ROWS, PICKED, WIDTH = 20, 3, 8


def start(axes=None, batch=2):
    net = Net()
    return net, net.input("x", net.random(batch, ROWS, WIDTH), axes)


def best_rows(net, x, count=PICKED):
    scores = net.ReduceMax(net.linear(x, WIDTH, 5), axes=[2], keepdims=0)
    return net.Unsqueeze(net.op("TopK", scores, [count], outputs=2, axis=1)[1], [2])


def pick(net, data, rows, width, repeat="Tile"):
    return net.GatherElements(data, net.op(repeat, rows, [1, 1, width]), axis=1)


def head(net, x):
    return net.linear(net.Relu(net.linear(x, WIDTH, 6)), 6, 4)


def rows_of_products(net, *outputs, shapes=()):
    """How many rows each product of the head takes, once the results are known to be the same."""
    model = net.model(*outputs)
    result = prepare(model, "jetpack6")
    onnx.checker.check_model(result, full_check=True)
    for feeds in [net.feeds, *({"x": net.random(*shape)} for shape in shapes)]:
        for actual, expected in zip(run(result, feeds), run(model, feeds)):
            assert error(actual, expected) < 1e-6
    products = [node.output[0] for node in result.graph.node if node.op_type == "Gemm"]
    values = pipeline.run_model(result, net.feeds, products)
    images = len(net.feeds["x"])
    return [len(values[name]) // images for name in products if values[name].shape[1] != 5]


@pytest.mark.parametrize("repeat", ["Tile", "Expand"])
@pytest.mark.parametrize("anchors", [(1, ROWS, 4), (ROWS, 4), (1, ROWS, 1), (1, 1, 4), ()])
@pytest.mark.parametrize(("axes", "batch"), [(None, 1), (None, 2), ({0: "n"}, 2)])
def test_the_head_runs_on_the_picked_rows(axes, batch, anchors, repeat):
    net, x = start(axes, batch)
    boxes = net.Sub(np.asarray(net.random(*anchors)), head(net, x))
    boxes = pick(net, net.Clip(boxes, "", 1.0), best_rows(net, x), 4, repeat)
    assert rows_of_products(net, boxes, shapes=[(3, ROWS, WIDTH)] if axes else []) == [PICKED] * 2


def test_any_number_of_rows_with_computed_anchors_and_two_heads():
    net, x = start({0: "n", 1: "pixels"})
    boxes = net.Add(net.Mul(head(net, x), head(net, x)), net.Sin(net.Slice(x, [0], [4], [2])))
    boxes = pick(net, boxes, best_rows(net, x), 4)
    assert rows_of_products(net, boxes, shapes=[(1, 7, WIDTH)]) == [PICKED] * 4


def test_the_features_are_gathered_once():
    net, x = start({0: "n"})
    rows = best_rows(net, x)
    model = net.model(pick(net, head(net, x), rows, 4), pick(net, x, rows, WIDTH))
    assert ops(prepare(model, "jetpack6"))["GatherElements"] == 1


def test_a_layer_whose_other_rows_are_read_keeps_them():
    net, x = start()
    hidden = net.Relu(net.linear(x, WIDTH, 6))
    boxes = pick(net, net.linear(hidden, 6, 4), best_rows(net, x), 4)
    assert rows_of_products(net, boxes, hidden) == [ROWS, PICKED]


UNMOVED = {
    "mixed rows": lambda net, y, rows: pick(net, net.Softmax(y, axis=1), rows, 4),
    "a mask": lambda net, y, rows: pick(net, net.Where(net.random(ROWS, 1) > 0, y, 1.0), rows, 4),
    "some columns": lambda net, y, rows: pick(net, y, rows, 2),
    "some images": lambda net, y, rows: pick(net, y, net.Slice(rows, [0], [1], [0]), 4),
    "as many rows": lambda net, y, rows: pick(net, y, net.Tile(rows, [1, 7, 1]), 4),
    "a row for each column": lambda net, y, rows: net.GatherElements(
        y, net.Tile(net.Concat(rows, net.Div(rows, [2]), axis=2), [1, 1, 2]), axis=1
    ),
    "columns": lambda net, y, rows: net.GatherElements(
        y, net.Tile(net.Div(rows, [7]), [1, 1, 4]), axis=2
    ),
}


@pytest.mark.parametrize("case", UNMOVED)
def test_what_is_no_choice_of_whole_rows_stays(case):
    net, x = start()
    assert rows_of_products(net, UNMOVED[case](net, head(net, x), best_rows(net, x))) == [ROWS] * 2


def two_stages(all_boxes=False, attends=True, fenced=False):
    """Its anchors reach infinity, as RT-DETR's do at the borders."""
    net, x = start({0: "n"})
    memory, anchors = net.Tanh(x), net.random(1, ROWS, 4)
    anchors[:, ::2] = np.inf
    boxes, rows = net.Add(head(net, memory), anchors), best_rows(net, memory)
    picked, queries = net.Sigmoid(pick(net, boxes, rows, 4)), pick(net, memory, rows, WIDTH)
    queries = net.LeakyRelu(queries, alpha=1.0) if fenced else queries
    inputs = (
        net.Reshape(x, [0, ROWS, 1, WIDTH]),
        np.int32([[4, 5]]),
        net.Reshape(picked, [0, PICKED, 1, 2, 2]),
        net.Reshape(net.linear(queries, WIDTH, 2), [0, PICKED, 1, 2]),
    )
    result = net.plugin(nodes.ATTN, *inputs, points=[2]) if attends else picked
    return net, net.model(result, *([net.Sigmoid(boxes)] if all_boxes else []))


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("all_boxes", [False, True])
def test_plugins_pick_the_rows_and_the_boxes_stay_fp32(all_boxes, fp16):
    net, model = two_stages(all_boxes)
    result = prepare(model, "jetpack6", fp16)
    expected = pipeline.run_model(model, net.feeds)["y"]
    assert error(pipeline.run_model(result, net.feeds)["y"], expected) < (5e-3 if fp16 else 1e-6)
    assert (ops(result)[nodes.GATHER_ROWS], pinned_ops(result)[nodes.GATHER_ROWS]) == (2, 1)
    assert not {"GatherElements", "Tile", "Expand"} & ops(result).keys()


def test_a_choice_with_no_attention_after_it_needs_no_library():
    result = prepare(two_stages(attends=False)[1], "jetpack5")
    assert ops(result)["GatherElements"] and not any(node.domain for node in result.graph.node)


def test_rewriting_keeps_the_plugins_and_lowering_their_pins(tmp_path):
    path, again, lowered = (tmp_path / f"{name}.onnx" for name in ("m", "again", "lowered"))
    onnx.save(model := prepare(two_stages()[1], "jetpack5"), path)
    rewrite(path, again)
    lower(path, lowered)
    assert ops(onnx.load(again)) == ops(model) and pinned_ops(onnx.load(again)) == pinned_ops(model)
    assert pinned_ops(onnx.load(lowered))["GatherElements"] == 1


def test_a_stored_file_loses_the_nodes_that_fenced_its_choice():
    found = ops(prepare(two_stages(fenced=True)[1], "jetpack5"))
    assert found[nodes.GATHER_ROWS] == 2 and not found["LeakyRelu"]


@pytest.mark.parametrize("axes", [None, {0: "n"}])
@pytest.mark.parametrize(("stride", "left"), [(ROWS, 0), (ROWS - 1, 1)])
def test_plugins_pick_the_rows_that_are_indexed_with_their_images(axes, stride, left):
    net, x = start(axes, batch=3)
    rows = net.Reshape(best_rows(net, x), [-1])
    images = net.Range(0, net.Gather(net.Shape(x), 0), 1)
    images = net.Reshape(net.Tile(net.Unsqueeze(images, [1]), [1, PICKED]), [-1])
    queries = net.Gather(net.Flatten(x, axis=2), net.Add(rows, net.Mul(images, stride)))
    boxes = net.Gather(net.random(1, ROWS, 4), rows, axis=1)
    inputs = (
        net.Reshape(x, [0, ROWS, 1, WIDTH]),
        np.int32([[4, 5]]),
        net.Reshape(net.Sigmoid(boxes), [-1, PICKED, 1, 2, 2]),
        net.Reshape(net.linear(queries, WIDTH, 2), [-1, PICKED, 1, 2]),
    )
    model = net.model(net.plugin(nodes.ATTN, *inputs, points=[2]))
    result = prepare(model, "jetpack6")
    assert error(*(pipeline.run_model(each, net.feeds)["y"] for each in (result, model))) < 1e-6
    assert (ops(result)[nodes.GATHER_ROWS], pinned_ops(result)[nodes.GATHER_ROWS]) == (2 - left, 1)
