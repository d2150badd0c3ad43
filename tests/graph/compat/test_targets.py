import numpy as np
import onnx
import pytest

from tests.graph.build import Net, attributes, error, ops, run
from tests.graph.steps import legalized
from trt_deform import Error
from trt_deform.building import parsing
from trt_deform_export.graph.compat.targets import TARGETS, TargetTooOld


def integers(net, x):
    return net.Cast(net.Mul(x, 9.0), to=7)


def floats(net, x):
    return net.Cast(x, to=1)


NEWER = {
    "LayerNormalization": lambda net, x: net.LayerNormalization(x, *net.random(2, 5, 6), axis=2),
    "InstanceNormalization": lambda net, x: net.InstanceNormalization(x, *net.random(2, 4)),
    "GroupNormalization": lambda net, x: net.GroupNormalization(x, *net.random(2, 4), num_groups=2),
    "Gelu": lambda net, x: net.Add(net.Gelu(x), net.Gelu(net.Neg(x), approximate="tanh")),
    "Col2Im": lambda net, x: net.Col2Im(
        net.Reshape(x, [0, 12, 10]),
        [5, 8],
        [2, 3],
        dilations=[3, 1],
        pads=[1, 0, 2, 2],
        strides=[1, 4],
    ),
    "Col2Im of a row": lambda net, x: net.Col2Im(
        net.Reshape(x, [0, 20, 6]), [14], [4], strides=[2]
    ),
    "Mish": lambda net, x: net.Mish(x),
    "HardSwish": lambda net, x: net.HardSwish(net.Mul(x, 3.0)),
    "IsInf": lambda net, x: floats(net, net.IsInf(net.Div(x, net.Round(x)), detect_negative=0)),
    "Xor": lambda net, x: floats(net, net.Xor(net.Less(x, 1.0), net.Less(x, 0.0))),
    "Mod": lambda net, x: floats(net, net.Mod(integers(net, x), [4, -4, 3, -3, 7, 2])),
    "CastLike": lambda net, x: net.CastLike(integers(net, x), x),
    "integer CumSum": lambda net, x: floats(net, net.CumSum(integers(net, x), 2)),
    "integer Pow": lambda net, x: floats(net, net.Pow(net.Sign(integers(net, x)), 3)),
    "integer exponent": lambda net, x: net.Pow(x, 3),
    "axes as an input": lambda net, x: net.ReduceMax(x, [1], keepdims=0),
    "num_outputs": lambda net, x: net.Split(x, axis=2, num_outputs=2, outputs=2)[0],
    "Shape's range": lambda net, x: floats(net, net.Shape(x, start=0, end=-2)),
    "allowzero": lambda net, x: net.Reshape(x, [-1, 3], allowzero=1),
    "default attributes": lambda net, x: net.Resize(x, "", [1.0, 1.0, 2.0, 2.0], antialias=0),
}


def model_of(make, opset=21):
    net = Net(opset=opset)
    return net.model(make(net, net.input("x", net.random(2, 4, 5, 6), {0: "batch"}))), net.feeds


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NEWER)
def test_newer_ops_are_decomposed(name, target):
    model, feeds = model_of(NEWER[name])
    result = legalized(model, target)
    onnx.checker.check_model(result, full_check=True)
    assert result.opset_import[0].version == TARGETS[target].opset
    assert set(ops(result)) <= TARGETS[target].ops
    assert error(run(result, feeds)[0], run(model, feeds)[0]) < 1e-6


@pytest.mark.parametrize("op", ["LayerNormalization", "InstanceNormalization"])
def test_normalisation_is_decomposed_only_for_tensorrt_8(op):
    model, _ = model_of(NEWER[op])
    assert op not in ops(legalized(model, "jetpack5"))
    assert op in ops(legalized(model, "jetpack6"))


def test_build_knows_the_same_targets():
    assert {name: target.version for name, target in TARGETS.items()} == parsing.TARGETS


def test_tensorrt_8_never_gets_a_shape_with_a_range():
    result = legalized(model_of(NEWER["Shape's range"], opset=17)[0], "jetpack5")
    assert attributes(result, "Shape") == {} and "Slice" in ops(result)


def test_grid_sample_keeps_its_mode_in_an_older_opset():
    model, feeds = model_of(lambda net, x: net.GridSample(x, net.random(2, 3, 3, 2), mode="cubic"))
    assert error(run(legalized(model, "jetpack5"), feeds)[0], run(model, feeds)[0]) < 1e-6


@pytest.mark.parametrize(
    ("make", "target", "message"),
    [
        (lambda n, x: n.GridSample(x, n.random(2, 3, 3, 2)), "jetpack4", "GridSample.*jetpack5"),
        (lambda n, x: n.TopK(x, n.size(x, 0), outputs=2)[0], "jetpack5", "TopK with k.*jetpack6"),
        (lambda n, x: n.Pad(x, [1] * 8, mode="wrap"), "jetpack5", "mode=wrap.*jetpack6"),
        (lambda n, x: n.Einsum(x, equation="...i->..."), "jetpack6", "ellipsis.*jetpack7"),
        (lambda n, x: n.Unique(x), "jetpack7", "Unique.*in no target"),
        (lambda n, x: n.Relu(x), "jetpack9", "no target 'jetpack9'"),
    ],
)
def test_what_a_target_lacks_is_named_with_the_oldest_that_has_it(make, target, message):
    with pytest.raises(Error, match=message):
        legalized(model_of(make)[0], target)


def test_float64_is_downcast_even_where_it_broke_the_types():
    model, feeds = model_of(lambda net, x: net.Add(net.Cast(x, to=11), net.Mul(x, np.float64(2))))
    result = legalized(model, "jetpack5")
    assert error(run(result, feeds)[0], 3 * feeds["x"]) < 1e-6


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("given", [{}, {"alpha": 2.0}])
def test_selu_does_not_rely_on_the_parsers_defaults(target, given):
    model, feeds = model_of(lambda net, x: net.Selu(x, **given))
    result = legalized(model, target)
    assert attributes(result, "Selu").keys() == {"alpha", "gamma"}
    assert error(run(result, feeds)[0], run(model, feeds)[0]) < 1e-7


def test_an_op_of_a_newer_target_is_named_with_and_without_the_advice():
    model, _ = model_of(lambda net, x: net.Hardmax(x))
    with pytest.raises(TargetTooOld, match="; needs jetpack6") as refusal:
        legalized(model, "jetpack5")
    assert refusal.value.lacks == refusal.value.cause.replace("; needs jetpack6", "")
