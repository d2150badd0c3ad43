"""The forms that TensorRT runs fastest compute what the ordinary ones do."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.graph.build import Net, attributes, error, ops, pinned_ops, run
from trt_deform_export.graph.pipeline import prepare


def prepared(net, *outputs, target="jetpack5", shapes=()):
    model = net.model(*outputs)
    result = prepare(model, target)
    onnx.checker.check_model(result, full_check=True)
    for feeds in [net.feeds, *({"x": net.random(*shape)} for shape in shapes)]:
        for actual, expected in zip(run(result, feeds), run(model, feeds)):
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    return result


def start(axes=None):
    net = Net()
    return net, net.input("x", net.random(2, 5, 8), axes)


def readers_of_gemms(model):
    made = {node.output[0] for node in model.graph.node if node.op_type == "Gemm"}
    return [node.op_type for node in model.graph.node if made & set(node.input)]


def feed_forward(net, x):
    return net.Add(x, net.linear(net.Relu(net.linear(x, 8, 12)), 12, 8))


@pytest.mark.parametrize("target", ["jetpack4", "jetpack5", "jetpack7"])
@pytest.mark.parametrize(
    ("axes", "shapes"),
    [({}, []), ({0: "n"}, [(1, 5, 8)]), ({0: "n", 1: "rows"}, [(3, 1, 8), (1, 7, 8)])],
)
def test_a_linear_layer_is_a_gemm_with_its_relu_or_residual_next(target, axes, shapes):
    net, x = start(axes)
    result = prepared(net, feed_forward(net, x), target=target, shapes=shapes)
    assert readers_of_gemms(result) == ["Relu", "Add"]
    assert ops(result)["Reshape"] == 2


def test_a_result_with_two_uses_or_a_broadcast_stays_outside():
    net, x = start()
    shared = net.linear(x, 8, 8)
    spread = net.Add(net.linear(x, 8, 8), net.ReduceMax(x, axes=[1]))
    result = prepared(net, shared, net.Relu(shared), spread)
    assert readers_of_gemms(result) == ["Reshape", "Reshape"]


def test_two_linear_layers_may_be_summed():
    net, x = start()
    assert ops(prepared(net, net.Add(net.linear(x, 8, 3), net.linear(x, 8, 3))))["Gemm"] == 2


def test_a_sum_of_coordinates_is_not_fused_with_an_fp16_layer():
    net, x = start()
    grid = net.Unsqueeze(net.Add(net.linear(x, 8, 2), net.Slice(x, [0], [2], [2])), [1])
    result = prepared(net, net.GridSample(net.Unsqueeze(x, [1]), grid))
    assert readers_of_gemms(result) == ["Reshape"]
    assert pinned_ops(result)["Add"] == 1


def test_rows_whose_number_depends_on_values_may_be_none():
    net, x = start()
    kept = net.Squeeze(
        net.NonZero(net.Greater(net.ReduceMax(x, axes=[0, 2], keepdims=0), 99.0)), [0]
    )
    assert "Gemm" not in ops(prepared(net, net.linear(net.Gather(x, kept, axis=1), 8, 3)))


def test_a_reader_inside_a_branch_stays_there():
    net, x = start()
    y = net.linear(x, 8, 8)
    bodies = {
        "then_branch": [
            helper.make_node("Neg", [x], ["a"]),
            helper.make_node("Add", [y, "a"], ["b"]),
        ],
        "else_branch": [helper.make_node("Exp", [x], ["b"])],
    }
    output = helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, None)
    branches = {name: helper.make_graph(body, name, [], [output]) for name, body in bodies.items()}
    result = prepared(net, net.If(net.Greater(net.ReduceMax(x, keepdims=0), 0.0), **branches))
    assert readers_of_gemms(result) == ["Reshape"]


@pytest.mark.parametrize(("shared", "left"), [(False, 0), (True, 1)])
def test_attentions_scale_goes_into_weights_that_nothing_else_needs(shared, left):
    net, x = start()
    heads = net.Transpose(net.Reshape(net.linear(x, 8, 8), [2, 5, 2, 4]), perm=[0, 2, 1, 3])
    assert ops(prepared(net, net.Mul(heads, 0.5), *[heads] * shared))["Mul"] == left


@pytest.mark.parametrize(("axes", "keep"), [([-1], 1), ([1, 2], 0)])
def test_a_mean_of_squares_is_a_sum_of_products_in_fp32(axes, keep):
    net, x = start()
    result = prepared(net, net.ReduceMean(net.Pow(x, 2.0), axes=axes, keepdims=keep))
    assert ops(result) == pinned_ops(result) == {"Mul": 2, "ReduceSum": 1}


@pytest.mark.parametrize(("exponent", "axes"), [(3.0, {}), (2.0, {1: "rows"})])
def test_other_powers_and_a_dynamic_count_keep_their_mean(exponent, axes):
    net, x = start(axes)
    result = prepared(net, net.ReduceMean(net.Pow(x, exponent), axes=[1]))
    assert ops(result) == {"Pow": 1, "ReduceMean": 1}


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "left"), [(6, 6, 6, 1), (4, 6, 2, 1), (1024, 1024, 1024, 1024)]
)
def test_grouped_upsampling_gets_one_group_unless_its_weights_would_be_huge(
    inputs, outputs, groups, left
):
    net = Net()
    x = net.input("x", net.random(1, inputs, 3, 4))
    weights = net.random(inputs, outputs // groups, 4, 4), net.random(outputs)
    y = net.ConvTranspose(x, *weights, group=groups, strides=[2, 2], pads=[1] * 4)
    assert attributes(prepared(net, y), "ConvTranspose")["group"] == left


@pytest.mark.parametrize(
    ("residual", "outputs", "taps", "joins"),
    [(True, 8, 1, 0), (False, 8, 1, 1), (True, 32, 1, 1), (True, 8, 3, 1)],
)
def test_a_narrow_1x1_convolution_of_residual_blocks_needs_no_concat(
    residual, outputs, taps, joins
):
    net = Net()
    x = net.input("x", net.random(2, 8, 6, 7), {0: "n"})
    branch = net.conv(x, 8, 8)
    parts = net.Relu(net.Add(branch, x) if residual else branch), x, net.conv(x, 8, 4)
    weight, bias = net.random(outputs, 20, taps, taps, scale=0.2), net.random(outputs)
    y = net.Conv(net.Concat(*parts, axis=1), weight, bias, strides=[2, 1], pads=[1, 0, 0, 1])
    assert ops(prepared(net, y, shapes=[(1, 8, 6, 7)]))["Concat"] == joins


@pytest.mark.parametrize(
    ("change", "joins"),
    [
        ({}, 0),
        ({"order": -1, "mode": "linear"}, 0),
        ({"outputs": 5}, 1),
        ({"taps": 3}, 1),
        ({"strides": [2, 2]}, 1),
        ({"pads": [1] * 4}, 1),
    ],
)
def test_1x1_convolutions_read_a_map_before_it_is_upsampled(change, joins):
    options = {"order": 1, "mode": "nearest", "outputs": 4, "taps": 1, **change}
    order, mode, outputs, taps = map(options.pop, ("order", "mode", "outputs", "taps"))
    net = Net()
    fine = net.input("x", net.random(2, 3, 6, 8), {0: "n"})
    coarse = net.conv(net.MaxPool(fine, kernel_shape=[2, 2], strides=[2, 2]), 3, 8)
    parts = [net.Resize(coarse, "", np.float32([1, 1, 2, 2]), mode=mode), fine][::order]
    joined = net.Concat(*parts, axis=1)
    weights = [(net.random(outputs, 11, taps, taps), net.random(outputs)) for _ in range(2)]
    results = [net.Conv(joined, *each, **options) for each in weights]
    assert ops(prepared(net, *results, shapes=[(1, 3, 6, 8)]))["Concat"] == joins


def test_an_fp16_graph_gets_the_same_forms():
    net, x = start()
    model = net.model(feed_forward(net, x))
    half = prepare(model, "jetpack5", fp16=True)
    assert readers_of_gemms(half) == ["Relu", "Add"]
    assert error(run(half, net.feeds)[0], run(model, net.feeds)[0]) < 2e-3
