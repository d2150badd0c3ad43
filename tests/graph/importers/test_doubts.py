"""What rewrite cannot read or check for certain is got right, left alone or refused."""

import numpy as np
import pytest

from tests.graph import foreign
from tests.graph.build import Net, error, ops
from trt_deform import Error
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.pipeline import run_model

ATTENTION = "MMCVMultiScaleDeformableAttention", "mmdeploy"
SAMPLES = "locations", "weights"


@pytest.mark.parametrize("target", ["jetpack4", None])
def test_levels_are_read_where_an_input_says_that_they_start(rewritten, target):
    net = Net()
    starts = net.input("starts", foreign.STARTS)
    output, expected = foreign.attention_case(net, *ATTENTION, starts=starts)
    result, _ = rewritten(net.model(output), inputs=net.feeds, target=target)
    swapped = {"value": np.roll(net.feeds["value"], 12, 1), "starts": np.array([12, 0])}
    for feeds in (net.feeds, {**net.feeds, **swapped}):
        assert error(run_model(result, feeds)["y"], expected) < 1e-5


def test_starts_that_the_graph_computes_from_the_sizes_cost_no_copy(rewritten):
    net = Net()
    shapes = net.input("shapes", foreign.LEVELS)
    starts = net.CumSum(net.ReduceProd(shapes, axes=[1], keepdims=0), 0, exclusive=1)
    output, expected = foreign.attention_case(net, *ATTENTION, shapes, starts)
    result, _ = rewritten(net.model(output), inputs=net.feeds)
    (node,) = [node for node in result.graph.node if node.op_type == nodes.ATTN]
    assert node.input[0] == "value"
    assert error(run_model(result, net.feeds)["y"], expected) < 1e-5


def test_level_tables_that_are_inputs_are_invented_to_fit(rewritten, tmp_path):
    net = Net()
    tables = net.input("shapes", foreign.LEVELS), net.input("starts", foreign.STARTS)
    rewritten(net.model(foreign.attention_case(net, *ATTENTION, *tables)[0]), strict=True)
    case = examples.load(tmp_path / "m.onnx").cases[0]
    value, shapes, starts, *rest = map(case.inputs.get, ("value", "shapes", "starts", *SAMPLES))
    assert starts.tolist() == [0, shapes[0].prod()] and shapes.prod(1).sum() == value.shape[1]
    expected = foreign.attention(value, shapes, *rest)
    assert error(case.outputs["y"], expected.reshape(*expected.shape[:2], -1)) < 1e-5


def test_an_index_that_picks_all_in_order_only_at_the_example_stays(rewritten):
    net = Net()
    order = net.input("order", np.arange(2))
    output, expected = foreign.attention_case(net, *ATTENTION)
    attention = net.nodes.pop()
    attention.input[0] = net.Gather("value", order, axis=2)
    net.nodes.append(attention)
    result, _ = rewritten(net.model(output), inputs=net.feeds)
    feeds = {**net.feeds, "value": net.feeds["value"][:, :, ::-1], "order": np.array([1, 0])}
    assert error(run_model(result, feeds)["y"], expected) < 1e-5


def convolution(net, **attributes):
    arrays = net.random(1, 2, 9, 6), net.random(1, 30, 9, 6), net.random(1, 15, 9, 6)
    inputs = [net.input(name, array) for name, array in zip(("x", "offset", "mask"), arrays)]
    weight = net.random(2, 2, 3, 5)
    expected = foreign.deform_conv(*arrays, weight, None, (1, 1), (1, 2), (1, 1))
    return net.DCNv2(*inputs, weight, **{"padding": [1, 2], **attributes}), expected


def test_four_paddings_in_the_order_of_onnx(rewritten):
    net = Net(opset=11)
    output, expected = convolution(net, padding=[1, 2, 1, 2], im2col_step=32)
    result, _ = rewritten(net.model(output))
    assert error(run_model(result, net.feeds)["y"], expected) < 1e-5


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"activation": "relu"}, "its attribute 'activation'"),
        ({"dilations": [2, 2]}, "its attribute 'dilations'"),
        ({"padding": [0, 2, 1, 3]}, "uneven"),
    ],
)
def test_a_node_that_may_mean_something_else_is_left(rewritten, attributes, reason):
    net = Net(opset=11)
    result, report = rewritten(net.model(convolution(net, **attributes)[0]))
    assert reason in report.left[0] and nodes.CONV not in ops(result)


def test_an_offset_that_is_smaller_on_one_side_is_no_finer_level(rewritten):
    net = Net(opset=11)
    with pytest.raises(Error, match="offset"):
        rewritten(net.model(convolution(net, padding=[2, 1])[0]))


@pytest.mark.parametrize("lacking", [False, True])
def test_an_option_that_tensorrt_would_ignore_is_refused(rewritten, tmp_path, lacking):
    net = Net(opset=18)
    x = net.input("x", net.random(2, 3))
    x = net.ScatterND(x, [[0], [0]], x, reduction="add")
    with pytest.raises(Error, match=r"(?s)ScatterND with a reduction.*scatter_add"):
        rewritten(net.model(net.Unique(x) if lacking else x))
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda net, x: net.Sqrt(net.Sub(x, 9.0)), "gives NaN"),
        (lambda net, x: net.Gather(x, net.Cast(net.Sub(x, 9.0), to=7)), "fails on its inputs"),
    ],
)
def test_a_graph_that_made_up_inputs_cannot_check_needs_real_ones(
    rewritten, tmp_path, ending, cause
):
    net = Net()
    model = net.model(ending(net, net.input("x", np.float32([9, 10]))))
    with pytest.raises(Error, match=rf"(?s){cause}.*--inputs"):
        rewritten(model)
    assert not (tmp_path / "m.onnx").exists()
    assert "match the original's" in str(rewritten(model, inputs=net.feeds)[1])


@pytest.mark.parametrize("op", ["EfficientNMS_TRT", "RandomUniformLike"])
def test_a_graph_is_checked_up_to_what_the_cpu_cannot_repeat(rewritten, monkeypatch, op):
    def spoil(editor, _):
        editor.find("Relu")[0].op = "Abs"
        return {}

    net = Net(opset=11)
    model = net.model(net.Neg(net.op(op, net.Relu(convolution(net)[0]))))
    assert "checked up to those nodes" in str(rewritten(model)[1])
    monkeypatch.setattr(pipeline, "fuse_plugins", spoil)
    with pytest.raises(Error, match=rf"differs from the original.*{op}\d+/input0"):
        rewritten(model)
