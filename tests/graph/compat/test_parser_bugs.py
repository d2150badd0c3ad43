"""What TensorRT's parsers refuse or misread is worked around with the same numbers, or refused."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.graph.build import Net, attributes, error, input_types, ops, run
from tests.graph.passes.test_lowering import FORMS, single_node
from tests.graph.steps import legalized
from trt_deform import ExportError
from trt_deform_export.graph.compat import parser_bugs, targets
from trt_deform_export.graph.compat.targets import TARGETS
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.pipeline import lower_model

from .test_targets import floats, integers, model_of

NO_AXES, NO_ROI = np.zeros(0, np.int64), np.zeros(0, np.float32)


def lacks(op):
    return lambda model: op not in ops(model)


def has(op, **expected):
    """None stands for an attribute that must be absent."""
    return lambda model: {k: attributes(model, op).get(k) for k in expected} == expected


def takes(op, *types):
    return lambda model: input_types(model, op)[: len(types)] == list(types)


def each(op, test):
    return lambda model: all(test(n) for n in model.graph.node if n.op_type == op)


def no_negative_pads(model):
    constants = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    return each("Pad", lambda node: constants[node.input[1]].min() >= 0)(model)


def no_uint8(model):
    types = onnx.shape_inference.infer_shapes(model).graph.value_info
    return all(info.type.tensor_type.elem_type != onnx.TensorProto.UINT8 for info in types)


def flags(net, x):
    return net.Less(x, 0.5)


def octets(net, x):
    return net.Cast(net.Mul(net.Abs(x), 50.0), to=2)


def computed(net, x, *shape):
    """Weights that depend on the input."""
    return net.Mul(net.random(*shape), net.ReduceMax(x, keepdims=0))


def index(net, x):
    """[1], at run time."""
    return net.Sub(net.size(x, 0), [1])


def warp(net, x, **attributes):
    return net.GridSample(x, net.random(2, 3, 3, 2, scale=0.5), **attributes)


def scatter(net, x, **attributes):
    return net.ScatterND(x, [[1], [0]], net.Neg(x), **attributes)


#: name: a graph at opset 20, and what the result must be like for TensorRT 10.
WORKED_AROUND = {
    "linear warp": (lambda n, x: warp(n, x, mode="linear"), has("GridSample", mode=None)),
    "nearest warp": (lambda n, x: warp(n, x, mode="nearest"), has("GridSample", mode=b"nearest")),
    "cubic warp": (
        lambda n, x: n.Gelu(warp(n, x, mode="cubic")),
        has("GridSample", mode=b"bicubic"),
    ),
    "scatter": (lambda n, x: scatter(n, x, reduction="none"), has("ScatterND", reduction=None)),
    "RoiAlign": (
        lambda n, x: n.RoiAlign(x, [[0.0, 0.0, 5.0, 4.0]], [1]),
        has("RoiAlign", sampling_ratio=0),
    ),
    "Trilu": (lambda n, x: n.Trilu(x), each("Trilu", lambda node: node.attribute[0].i == 1)),
    "lower Trilu": (lambda n, x: n.Trilu(x, -1, upper=0), each("Trilu", lambda n: n.attribute)),
    "upper case": (
        lambda n, x: n.Einsum(x, x, equation="bBij,bAkj->bABik"),
        lambda model: attributes(model, "Einsum")["equation"].islower(),
    ),
    "three factors": (
        lambda n, x: n.Einsum(x, n.Neg(x), n.Abs(x), equation="bcij, bckj, bckl -> bil"),
        each("Einsum", lambda node: len(node.input) == 2),
    ),
    "three factors, implicit": (
        lambda n, x: n.Einsum(x, n.random(6, 3), n.random(3, 2), equation="zcij,jk,ka"),
        each("Einsum", lambda node: len(node.input) == 2),
    ),
    "log-sum-exp": (
        lambda n, x: n.ReduceLogSumExp(n.Mul(x, 90.0), [1, -1], keepdims=0),
        lacks("ReduceLogSumExp"),
    ),
    "log-sum-exp of all": (lambda n, x: n.ReduceLogSumExp(x), lacks("ReduceLogSumExp")),
    "no axes": (lambda n, x: n.ReduceSum(x, NO_AXES), each("ReduceSum", lambda n: not n.input[1:])),
    "no reduction": (lambda n, x: n.ReduceSum(x, noop_with_empty_axes=1), lacks("ReduceSum")),
    "any": (lambda n, x: floats(n, n.ReduceMin(flags(n, x), [1])), takes("ReduceMin", "float32")),
    "boolean Pad": (
        lambda n, x: floats(n, n.Pad(flags(n, x), [0, 0, 1, 0] * 2, True)),
        takes("Pad", "float32"),
    ),
    "boolean Gather": (
        lambda n, x: floats(n, n.Equal(n.Gather(flags(n, x), [1], axis=1), flags(n, x))),
        takes("Gather"),
    ),
    "integer Resize": (
        lambda n, x: floats(n, n.Resize(n.Cast(n.Mul(x, 9.0), to=6), NO_ROI, [1.0, 1.0, 2.0, 2.0])),
        lambda model: ops(model)["Resize"] == 2,  # of the two halves, as floats
    ),
    "integer Neg": (lambda n, x: floats(n, n.Neg(integers(n, x))), lacks("Neg")),
    "integer Relu": (lambda n, x: floats(n, n.Relu(n.Cast(n.Mul(x, 9.0), to=6))), lacks("Relu")),
    "a cube beyond FP32": (
        lambda n, x: floats(n, n.Mod(n.Pow(n.Add(integers(n, x), 1001), 3), 7)),
        lacks("Pow"),
    ),
    "powers of two": (
        lambda n, x: floats(n, n.Pow(2, n.Abs(n.Cast(x, to=7)))),
        lacks("Pow"),
    ),
    "crop": (lambda n, x: n.Pad(x, [0, -1, 2, 0, 0, 0, -1, 3], 0.5), no_negative_pads),
    "crop and reflect": (
        lambda n, x: n.Pad(x, [0, 0, 2, -1, 0, 0, -1, 2], mode="reflect"),
        no_negative_pads,
    ),
    "Pad's axes": (lambda n, x: n.Pad(x, [1, -1, 2, 0], "", [-1, 1]), no_negative_pads),
    "Slice's axes": (
        lambda n, x: n.Slice(x, [0, 1], [1, 4], "", [1, 2]),
        each("Slice", lambda node: node.input[3]),
    ),
    "an empty input": (
        lambda n, x: n.Conv(x, n.random(3, 4, 1, 1), ""),
        each("Conv", lambda node: len(node.input) == 2),
    ),
    "unused indices": (
        lambda n, x: n.MaxPool(x, kernel_shape=[2, 2], outputs=2)[0],
        each("MaxPool", lambda node: len(node.output) == 1),
    ),
    "bare LayerNormalization": (
        lambda n, x: n.LayerNormalization(x, n.random(6), outputs=3)[0],
        each("LayerNormalization", lambda node: (len(node.input), len(node.output)) == (3, 1)),
    ),
    "Resize's axes, sizes": (
        lambda n, x: n.Resize(x, "", "", [9, 7], axes=[3, 2], mode="linear"),
        has("Resize", axes=None),
    ),
    "Resize's axes, scales": (
        lambda n, x: n.Resize(x, "", [2.0], axes=[3]),
        has("Resize", axes=None),
    ),
    "output_shape": (
        lambda n, x: n.ConvTranspose(
            x, n.random(4, 2, 3, 3), strides=[2, 2], output_shape=[10, 11]
        ),
        has("ConvTranspose", output_shape=None, pads=[1, 1, 0, 1]),
    ),
    "computed bias": (
        lambda n, x: n.ConvTranspose(
            x, n.random(4, 2, 2, 2), computed(n, x, 2), strides=[2, 2], output_padding=[1, 1]
        ),
        each("ConvTranspose", lambda node: len(node.input) == 2),
    ),
    "computed weights": (
        lambda n, x: n.Conv(x, computed(n, x, 2, 4, 3, 1)),
        has("Conv", kernel_shape=[3, 1]),
    ),
    "Gemm's factors": (
        lambda n, x: n.Gemm(n.Flatten(x), n.random(120, 3), n.random(3), alpha=0.5, beta=3.0),
        has("Gemm", alpha=None, beta=None),
    ),
    "Mean": (lambda n, x: n.Mean(x, n.Abs(x), n.random(6)), lacks("Mean")),
    "Celu": (lambda n, x: n.Celu(x, alpha=2.0), lacks("Celu")),
    "MeanVarianceNormalization": (
        lambda n, x: n.MeanVarianceNormalization(x, axes=[0, 2]),
        lacks("MeanVarianceNormalization"),
    ),
    "GlobalLpPool": (lambda n, x: n.GlobalLpPool(x, p=3), lambda model: "Abs" in ops(model)),
    "UINT8 moved": (
        lambda n, x: floats(n, n.Concat(*n.Split(octets(n, x), [1, 3], axis=1, outputs=2), axis=1)),
        no_uint8,
    ),
    "UINT8 wrapped": (lambda n, x: floats(n, n.Cast(n.Mul(integers(n, x), 40), to=2)), no_uint8),
    "UINT8 compared": (lambda n, x: floats(n, n.Less(octets(n, x), np.uint8(30))), no_uint8),
}
NOT_IN_JETPACK4 = ("linear warp", "nearest warp", "cubic warp", "RoiAlign", "computed weights")


def assert_same(result, model, feeds):
    onnx.checker.check_model(result, full_check=True)
    assert error(run(result, feeds)[0], run(model, feeds)[0]) < 1e-6


@pytest.mark.parametrize("name", WORKED_AROUND)
def test_a_parser_bug_is_worked_around_for_every_target(name):
    make, is_readable = WORKED_AROUND[name]
    model, feeds = model_of(make, opset=20)
    for target in list(TARGETS)[name in NOT_IN_JETPACK4 :]:
        result = legalized(model, target)
        assert_same(result, model, feeds)
        assert set(ops(result)) <= TARGETS[target].ops
        # A file for an older target must suit TensorRT 10.3 too.
        assert target == "jetpack7" or is_readable(result), target


@pytest.mark.parametrize("name", ["linear warp", "cubic warp", "scatter", "log-sum-exp", "Trilu"])
def test_misreadings_are_worked_around_for_the_newest_target_and_for_none(name):
    make, is_readable = WORKED_AROUND[name]
    model, feeds = model_of(make, opset=20)
    assert is_readable(legalized(model, "jetpack7"))
    editor = Editor(model)
    targets.apply_workarounds(editor, None)
    targets.legalize(editor, None)
    assert_same(result := editor.close(), model, feeds)
    assert is_readable(result)


@pytest.mark.parametrize("target", ["jetpack5", "jetpack6"])
@pytest.mark.parametrize("name", ["linear warp", "cubic warp", "crop", "log-sum-exp"])
def test_parser_bugs_are_worked_around_inside_a_branch(name, target):
    def branching(net, x):
        branches = {}
        for branch in ("then_branch", "else_branch"):
            first = len(net.nodes)
            result = WORKED_AROUND[name][0](net, x if first else net.Neg(x))
            output = helper.make_tensor_value_info(result, 1, None)
            branches[branch] = helper.make_graph(net.nodes[first:], branch, [], [output])
        inner = len(net.nodes)
        result = net.If(net.Less(net.ReduceMax(x, keepdims=0), 9.0), **branches)
        del net.nodes[:inner]
        return result

    model, feeds = model_of(branching, opset=20)
    result = legalized(model, target)
    for scale in (1, 9):
        scaled = {"x": feeds["x"] * scale}
        assert error(run(result, scaled)[0], run(model, scaled)[0]) < 1e-6
    (node,) = [node for node in result.graph.node if node.op_type == "If"]
    for branch in node.attribute:
        branch.g.initializer.extend(result.graph.initializer)
        assert WORKED_AROUND[name][1](helper.make_model(branch.g))


@pytest.mark.parametrize("opset", [17, 20])
def test_plugins_are_lowered_to_nodes_without_parser_bugs(opset):
    for form in FORMS:
        model, _ = single_node(*form, True)
        model.opset_import[0].version = opset
        editor = Editor(lower_model(model))
        for node in editor.graph.nodes:
            assert node.attrs.get("mode") not in ("linear", "cubic")
            assert not [bug.feature for bug in parser_bugs.of(editor, node, (8, 5))], node.op


def test_masked_values_survive():
    def masked(net, x):
        scores = net.Where(net.Less(x, 1.0), -np.inf, x)
        return net.Add(net.Trilu(scores), net.ReduceLogSumExp(scores, [3]))

    model, feeds = model_of(masked, opset=20)
    scores = np.where(feeds["x"] < 1, -np.inf, feeds["x"])
    expected = np.triu(scores) + np.logaddexp.reduce(scores, 3, keepdims=True)
    result = legalized(model, "jetpack5")
    assert "Trilu" not in ops(result)
    np.testing.assert_allclose(run(result, feeds)[0], expected, rtol=1e-6)


def test_uint8_stays_the_type_of_inputs_and_outputs():
    net = Net(opset=17)
    image = net.input("x", net.rng.integers(0, 256, (2, 5, 6, 3), np.uint8), {0: "batch"})
    model = net.model(net.Transpose(net.Gather(image, [2, 1, 0], axis=3)), dtype=np.uint8)
    result = legalized(model, "jetpack5")
    assert no_uint8(result) and ops(result)["Cast"] == 2
    np.testing.assert_array_equal(run(result, net.feeds)[0], run(model, net.feeds)[0], strict=True)
    with pytest.raises(ExportError, match=r"UINT8.*needs jetpack5"):
        legalized(model, "jetpack4")


def test_scales_for_each_channel_get_their_axis():
    def quantized(net, x):
        scales = [0.02, 0.03, 0.04, 0.05], np.zeros(4, np.int8)
        return net.DequantizeLinear(net.QuantizeLinear(x, *scales), *scales)

    model, feeds = model_of(quantized, opset=17)
    result = legalized(model, "jetpack6")
    assert_same(result, model, feeds)
    assert has("QuantizeLinear", axis=1)(result) and has("DequantizeLinear", axis=1)(result)


def lstm(net, x, directions=1, **attributes):
    weights = net.random(directions, 8, 30), net.random(directions, 8, 2)
    return net.LSTM(net.Reshape(x, [0, 4, 30]), *weights, hidden_size=2, **attributes)


def looping(net, x):
    info = helper.make_tensor_value_info
    steps = [helper.make_node("Not", ["go"], ["again"]), helper.make_node("Neg", [x], ["row"])]
    ports = [info("i", 7, []), info("go", 9, [])], [info("again", 9, []), info("row", 1, None)]
    return net.Loop("", True, body=helper.make_graph(steps, "body", *ports))


def resized(net, x, **attributes):
    return net.Resize(x, "", "", [2, 4, 7, 7], **attributes)


#: By the start of their message.
REFUSED = {
    "MaxPool with dilations": lambda n, x: n.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 1]),
    "MaxPool with indices": lambda n, x: floats(n, n.MaxPool(x, kernel_shape=[2, 2], outputs=2)[1]),
    "LayerNormalization with its mean": (
        lambda n, x: n.LayerNormalization(x, n.random(6), outputs=2)[1]
    ),
    "ReduceSum with axes computed": lambda n, x: n.ReduceSum(x, index(n, x)),
    "ReduceL1 with an empty list": lambda n, x: n.ReduceL1(x, noop_with_empty_axes=1),
    "Squeeze with no axes": lambda n, x: n.Squeeze(x),
    "EyeLike with a dynamic": lambda n, x: n.EyeLike(n.Flatten(x)),
    "Hardmax with a dynamic": lambda n, x: n.Hardmax(x, axis=0),
    "OneHot with a depth": lambda n, x: n.OneHot(integers(n, x), index(n, x), [0.0, 1.0]),
    "MatMul with integers": lambda n, x: floats(n, n.MatMul(integers(n, x), np.ones((6, 2), "i8"))),
    "Add with UINT8": lambda n, x: floats(n, n.Add(octets(n, x), np.uint8(200))),
    "Cast with a type": lambda n, x: floats(n, n.Cast(x, to=5)),
    "Unsqueeze with more than 8": lambda n, x: n.Unsqueeze(x, [0, 1, 2, 3, 4]),
    "ArgMax with an axis before": lambda n, x: floats(n, n.ArgMax(n.Unsqueeze(x, [4]), axis=0)),
    "Resize with antialias": lambda n, x: resized(n, x, mode="linear", antialias=1),
    "Resize with that coordinate": (
        lambda n, x: resized(n, x, coordinate_transformation_mode="half_pixel_symmetric")
    ),
    "Resize with keep_aspect": lambda n, x: resized(n, x, keep_aspect_ratio_policy="not_larger"),
    "Resize with interpolation across": (
        lambda n, x: n.Resize(x, "", [1.0, 2.0, 1.0, 1.0], mode="cubic")
    ),
    "ConvTranspose with output_shape": (
        lambda n, x: n.ConvTranspose(
            n.Transpose(x, perm=[2, 1, 0, 3]), n.random(4, 2, 3, 3), output_shape=[4, 8]
        )
    ),
    "ConvTranspose with auto_pad": lambda n, x: n.ConvTranspose(
        x, n.random(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER", output_padding=[1, 1]
    ),
    "ScatterND with a reduction": lambda n, x: scatter(n, x, reduction="add"),
    "ScatterElements with more indices": (
        lambda n, x: n.ScatterElements(n.Slice(x, [0], [2], [3]), integers(n, x), x, axis=3)
    ),
    "Einsum with more than two": lambda n, x: n.Einsum(x, x, x, equation="...i,...i,...i->..."),
    "LpPool with p other": lambda n, x: n.LpPool(x, kernel_shape=[2, 2], p=3),
    "LpPool with one spatial": lambda n, x: n.LpPool(n.Reshape(x, [0, 4, 30]), kernel_shape=[2]),
    "BatchNormalization with training": (
        lambda n, x: n.BatchNormalization(x, *n.random(4, 4), training_mode=1, outputs=3)[0]
    ),
    "Dropout with training": lambda n, x: n.Dropout(x, 0.5, True),
    "QuantizeLinear with a zero point": (
        lambda n, x: floats(n, n.QuantizeLinear(x, 0.1, np.int8(3)))
    ),
    "QuantizeLinear with another type than INT8": lambda n, x: floats(n, n.QuantizeLinear(x, 0.1)),
    "LSTM with layout": lambda n, x: lstm(n, x, layout=1),
    "LSTM with input_forget": lambda n, x: lstm(n, x, input_forget=1),
    "LSTM with other activations": lambda n, x: lstm(
        n, x, 2, direction="bidirectional", activations=["Sigmoid"] * 3 + ["Tanh"] * 3
    ),
    "Loop with scan outputs": looping,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_no_target_takes_is_refused_with_a_remedy(message):
    with pytest.raises(ExportError, match=rf"{message}[^(]*\(node '.*'; in no target") as caught:
        legalized(model_of(REFUSED[message], opset=20)[0], "jetpack7")
    assert caught.value.remedy


@pytest.mark.parametrize(
    ("make", "target", "enough"),
    [
        (lambda n, x: n.Pad(x, [1, 1], "", index(n, x)), "jetpack6", "jetpack7"),
        (
            lambda n, x: n.Einsum(n.Slice(x, [1], [6], [3]), equation="bcii->bc"),
            "jetpack6",
            "jetpack7",
        ),
        (lambda n, x: n.Resize(x, "", floats(n, n.Shape(x))), "jetpack4", "jetpack5"),
        (lambda n, x: n.Range(0.0, n.ReduceMax(x, keepdims=0), 0.5), "jetpack4", "jetpack5"),
        (
            lambda n, x: n.ScatterElements(x, n.Mod(integers(n, x), 2), x, reduction="add"),
            "jetpack5",
            "jetpack6",
        ),
    ],
)
def test_a_parser_bug_ends_with_the_version_that_fixed_it(make, target, enough):
    model, feeds = model_of(make, opset=20)
    with pytest.raises(ExportError, match=f"needs {enough}"):
        legalized(model, target)
    assert error(run(legalized(model, enough), feeds)[0], run(model, feeds)[0]) < 1e-6


def test_nms_without_a_threshold_keeps_negative_scores():
    net = Net()
    corners = np.float32([[[0, 0, 1, 1], [0, 0, 1, 1.1], [3, 3, 4, 4]]])
    boxes, scores = net.input("boxes", corners), net.input("scores", np.float32([[[-2, -1, 1]]]))
    kept = net.NonMaxSuppression(boxes, scores, np.int64([3]), np.float32([0.5]))
    legal = legalized(net.model(net.Cast(kept, to=1)), "jetpack5")
    assert each("NonMaxSuppression", lambda node: len(node.input) == 5)(legal)
    assert run(legal, net.feeds)[0][:, 2].tolist() == [2, 1]
