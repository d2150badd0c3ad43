import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.graph.build import Net, ops, run
from tests.graph.steps import fold_constants
from trt_deform_export.graph.analysis.shape_inference.symbolic import is_unknown, quotient, symbol
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import prepare
from trt_deform_export.graph.validation.ordering import unordered_outputs

SIZES = {0: "batch", 2: "h", 3: "w"}


def folded(net, *outputs, shapes=((1, 4, 6, 8), (3, 4, 5, 2))):
    model = net.model(*outputs)
    result = fold_constants(model)
    onnx.checker.check_model(result, full_check=True)
    for shape in shapes:
        feeds = {"x": net.random(*shape)}
        for actual, expected in zip(run(result, feeds), run(model, feeds)):
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)
    return ops(result)


def start(axes=SIZES, **options):
    net = Net(**options)
    return net, net.input("x", net.random(1, 4, 6, 8), axes)


def filled(net, shape, value):
    return net.ConstantOfShape(shape, value=numpy_helper.from_array(np.array([value])))


def test_sizes_divide_exactly_or_stay_symbolic():
    n, h, w = map(symbol, "nhw")
    assert quotient(n * 8 * (h * w + 3), (h * w + 3) * 2) == n * 4
    assert quotient(h + 1, 2) == quotient(1 + h, 2) != quotient(h, 2)
    assert (h + 2) - h == 2


def test_computed_shapes_become_one_constant_reshape():
    net, x = start()
    flat = net.view(x, net.size(x, 0), net.size(x, 1), net.Mul(net.size(x, 2), net.size(x, 3)))
    assert folded(net, net.view(flat, net.size(flat, 0), 2, 2, -1)) == {"Reshape": 1}


def test_a_padding_mask_that_hides_nothing_goes():
    net, x = start()
    levels = [net.conv(x, 4, 4), net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])]
    ones = net.Cast(filled(net, net.Shape(x), 1), to=1)
    masks = [net.Cast(net.Resize(ones, "", "", net.Shape(level)), to=9) for level in levels]
    value, mask = (
        net.Concat(*(net.Reshape(part, [0, 0, -1]) for part in parts), axis=2)
        for parts in (levels, masks)
    )
    found = folded(net, net.Where(net.Not(mask), 0.0, value))
    assert found == {"Conv": 1, "MaxPool": 1, "Reshape": 2, "Concat": 1}


@pytest.mark.parametrize(("last", "first", "known"), [(-1, 1.0, 1), (-2, 1.0, 0), (-1, 2.0, 0)])
def test_sizes_are_followed_through_a_position_embedding(last, first, known):
    net, x = start()
    columns = net.Range(first, net.Cast(net.Add(net.Gather(net.Shape(x), 3), 1), to=1), 1.0)
    e = Editor(net.model(net.Div(columns, net.Slice(columns, [last], [2**62], [0]))))
    assert (e.inferred[e.graph.outputs[0]].shape == (symbol("w"),)) == known


def test_a_level_is_sliced_from_all_rows_with_its_own_size():
    net, x = start()
    height, width = net.size(x, 2), net.size(x, 3)
    rows = net.Concat(net.ReduceMax(x, axes=[3], keepdims=0), net.Gather(x, 0, axis=2), axis=2)
    ends = net.Add(height, width), net.Add(height, height)
    e = Editor(net.model(*(net.Slice(rows, height, end, [2]) for end in ends)))
    within, beyond = (e.inferred[output].dims[2] for output in e.graph.outputs)
    assert within == symbol("w") and is_unknown(beyond)


def test_a_mask_that_depends_on_the_input_stays():
    net, x = start()
    assert folded(net, net.Where(net.Less(x, 0.0), 0.0, x))["Where"] == 1


@pytest.mark.parametrize(("axis", "left"), [(2, 0), (0, 1)])
def test_what_every_image_shares_is_computed_once(axis, left):
    net, x = start({0: "batch"})
    embedding = net.Sin(net.CumSum(net.Cast(filled(net, net.Shape(x), 1), to=1), axis))
    found = folded(net, net.Add(x, embedding), shapes=((1, 4, 6, 8), (3, 4, 6, 8)))
    assert found["CumSum"] == found["Sin"] == left


def test_transposes_cancel_but_a_reversal_and_a_rounding_stay():
    net, x = start()
    back = net.Transpose(net.Transpose(net.Relu(x), perm=[0, 2, 3, 1]), perm=[0, 3, 1, 2])
    flipped = net.Slice(back, [-1], [-99], [1], [-1])
    found = folded(net, net.Cast(net.Cast(flipped, to=10), to=1))
    assert found == {"Relu": 1, "Slice": 1, "Cast": 2}


@pytest.mark.parametrize(
    ("index", "axis", "left"), [(-1, 1, 0), (1, -4, 0), ([1], 1, 1), (1, 2, 1)]
)
def test_one_item_of_a_stack_needs_none_of_the_others(index, axis, left):
    net, x = start()
    stack = net.Concat(*(net.Unsqueeze(item, [1]) for item in (net.Exp(x), net.Relu(x))), axis=1)
    found = folded(net, net.Gather(stack, index, axis=axis))
    assert found["Exp"] == found["Concat"] == left


@pytest.mark.parametrize(("axis", "left"), [(1, 0), (0, 1)])
def test_an_if_on_a_static_size_is_inlined(axis, left):
    net, x = start()
    branches = {
        name: helper.make_graph(
            [helper.make_node(op, [net.Relu(x)], ["inner"])],
            name,
            [],
            [helper.make_tensor_value_info("inner", 1, None)],
        )
        for name, op in (("then_branch", "Neg"), ("else_branch", "Exp"))
    }
    assert folded(net, net.If(net.Equal(net.size(x, axis), [1]), **branches))["If"] == left


STEPS = [
    lambda net, x: net.Transpose(x, perm=[0, 2, 3, 1]),
    lambda net, x: net.Transpose(x, perm=[1, 0, 2, 3]),
    lambda net, x: net.view(x, net.size(x, 1), net.size(x, 0), -1, 1),
    lambda net, x: net.Reshape(net.Flatten(x, axis=2), net.Shape(x)),
    lambda net, x: net.Reshape(x, [0, -1, 1, 1]),
    lambda net, x: net.Squeeze(net.Unsqueeze(x, [1]), [1]),
    lambda net, x: net.Concat(x, x, axis=2),
    lambda net, x: net.Slice(x, [0], [2], [3]),
    lambda net, x: net.Slice(x, [0], net.Div(net.Add(net.size(x, 0), [1]), [2]), [0]),
    lambda net, x: net.Slice(x, [-1], [-(1 << 40)], [1], [-1]),
    lambda net, x: net.Tile(x, [2, 1, 1, 1]),
    lambda net, x: net.Expand(net.ReduceMax(x, axes=[1]), net.Shape(x)),
    lambda net, x: net.Mul(net.ReduceMax(x, axes=[0]), filled(net, net.Shape(x), np.float32(1))),
    lambda net, x: net.Add(x, net.CumSum(filled(net, net.Shape(x), np.float32(2)), 1)),
    lambda net, x: net.Add(x, net.CumSum(filled(net, net.Shape(x), np.float32(2)), -4)),
    lambda net, x: net.Sub(0.0, x),
    lambda net, x: net.Div(x, net.Cast(net.size(x, 2), to=1)),
    lambda net, x: net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=6), st.booleans())
def test_folding_never_changes_a_result(steps, only_batch):
    net, x = start({0: "batch"} if only_batch else SIZES)
    for step in steps:
        x = step(net, x)
    assert folded(net, x, shapes=[(1, 4, 6, 8), (3, 4, 6, 8) if only_batch else (3, 4, 1, 5)])


def test_only_rows_that_follow_a_top_k_are_unordered():
    net = Net()
    x = net.input("x", net.random(1, 9, 4), {0: "batch"})
    _, best = net.TopK(net.ReduceMax(x, axes=[2]), [3], axis=1, outputs=2)
    rows = net.GatherElements(x, net.Tile(best, [1, 1, 4]), axis=1)
    model = net.model(rows, net.Relu(x), net.Add(x, net.ReduceMax(rows, axes=[1])))
    assert unordered_outputs(model) == ["y"]


def test_sizes_are_read_after_the_cast_of_a_uint8_input():
    """TensorRT lets only a Cast read UINT8."""
    net = Net()
    pixels = net.input("x", np.ones((1, 4, 6, 8), np.uint8), SIZES)
    floats = net.Cast(pixels, to=onnx.TensorProto.FLOAT)
    model = net.model(net.Mul(floats, net.Cast(net.size(floats, 2), to=onnx.TensorProto.FLOAT)))
    result = prepare(model, "jetpack6")
    assert [node.op_type for node in result.graph.node if "x" in node.input] == ["Cast"]
    np.testing.assert_array_equal(run(result, net.feeds)[0], np.full((1, 4, 6, 8), 6))
