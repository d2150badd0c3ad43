"""PyTorch, lowering, export and rewrite all follow the operators' specs."""

import random

import numpy as np
import onnx
import pytest
import torch
import torchvision

from tests.device.operators import forms
from tests.export.parity import TARGET, Calls
from tests.graph.build import Net, error, ops, run
from tests.graph.steps import fuse, with_pins
from tests.kernels import cases
from trt_deform import Error, InputError, reference
from trt_deform.operators import SPECS, nodes, spec_of
from trt_deform_export import export, functional, rewrite
from trt_deform_export.graph.pipeline import lower_model, prepare, run_model
from trt_deform_export.ops import eager, emit


def usual_nodes(op, count):
    rng, numbers = random.Random(0), np.random.default_rng(0)
    while count:
        settings = {name: rng.choice(values) for name, values in forms.choices(op).items()}
        attributes, shapes = forms.node(op, **settings)
        try:
            inputs = spec_of(op).of(attributes).inputs()
        except InputError:
            continue
        tables = map(np.int32, forms.TABLES.get(op, ()))
        arrays = [
            next(tables)
            if each.types == ("int32",)
            else numbers.normal(0.4, 0.5, shape).astype("f4")
            for each, shape in zip(inputs, shapes)
        ]
        count -= 1
        yield attributes, arrays


def matters(op, attributes, arrays, name, expected):
    """Whether ignoring this attribute would show."""
    try:
        other = reference.compute(op, arrays, {**attributes, name: forms.choices(op)[name][0]})
    except InputError:
        return True
    return error(other, expected) > 1e-2


# tests/graph/passes holds the frame, decoding and chain nodes to their kernels' own cases.
@pytest.mark.parametrize(
    "op", sorted(SPECS.keys() - {*nodes.INT8, nodes.FRAME, nodes.DECODE, nodes.CHAIN})
)
def test_pytorch_and_lowering_honour_every_attribute(op):
    untried = {(name, v) for name, values in forms.choices(op).items() for v in values[1:]}
    for attributes, arrays in usual_nodes(op, 24):
        expected = reference.compute(op, arrays, attributes)
        if op in nodes.DEFORMABLE:
            (computed,) = eager.compute(spec_of(op).of(attributes), [*map(torch.tensor, arrays)])
            assert error(computed.numpy(), expected) < 1e-5, attributes
        net = Net()
        inputs = [net.input(f"i{index}", array) for index, array in enumerate(arrays)]
        lowered = lower_model(net.model(net.plugin(op, *inputs, **attributes)))
        assert error(run(lowered, net.feeds)[0], expected) < 1e-5, attributes
        tried = untried & attributes.items()
        untried -= {pair for pair in tried if matters(op, attributes, arrays, pair[0], expected)}
    assert {name for name, _ in untried} == {"block_size"}


@pytest.mark.parametrize("seed", range(12))
def test_the_int8_convolution_is_lowered_to_within_a_step(seed):
    case, net = cases.random_conv_int8("float32", seed), Net()
    count = 2 + (case.attributes["mask_mode"] == 1)
    arrays = [x if x.dtype == np.int8 else x.astype("f4") for x in case.inputs[:count]]
    maps = [net.input(f"i{index}", array) for index, array in enumerate(arrays)]
    y = net.plugin(case.op, *maps, *case.inputs[count:], **case.attributes)
    steps = abs(run_model(net.model(y, dtype=np.int8), net.feeds)["y"] - case.expected())
    assert steps.max() <= 1 and steps.mean() < 0.02 and case.expected().std() > 10


@pytest.mark.parametrize("seed", range(12))
def test_int8_attention_is_lowered_to_within_a_step(seed):
    case, net = cases.random_attn_int8("float32", seed), Net()
    arrays = [x.astype("f4") if x.dtype == np.float16 else x for x in case.inputs]
    y = net.plugin(
        case.op, *(net.input(f"i{i}", x) for i, x in enumerate(arrays)), **case.attributes
    )
    steps = abs(run_model(net.model(y, dtype=np.int8), net.feeds)["y"] - case.expected())
    assert steps.max() <= 1 and steps.mean() < 0.02 and case.expected().std() > 3


def test_an_unknown_op_is_refused():
    with pytest.raises(InputError, match="'TrtOther' is not an operator"):
        emit.node("TrtOther", [torch.ones(1)], {})
    net = Net()
    model = net.model(net.plugin("TrtOther", net.input("x", net.random(2))))
    for step in (lower_model, fuse, with_pins):
        with pytest.raises(InputError, match="TrtOther"):
            step(model)


def strided(x, stride=2000, convolve=functional.deform_conv):
    return convolve(x, x[:, :2, :1, :1], torch.ones(2, 4, 1, 1), stride=stride)


def levelled(x, levels=33):
    locations = x.flatten()[: 2 * levels].reshape(1, 1, 1, levels, 2)
    value = x.flatten()[:levels].reshape(1, levels, 1, 1)
    return functional.deform_attn(value, [(1, 1)] * levels, locations, locations[..., 0])


def test_functional_takes_a_layer_at_the_limit_and_no_more():
    x = torch.rand(1, 4, 5, 5)
    assert strided(x, 1024).shape == (1, 2, 1, 1) and levelled(x, 32).shape == (1, 1, 1)
    for call, cause in [
        (lambda: strided(x, 1025), r"limits: stride must be .* to 1024, got \[1025, 1025\]"),
        (lambda: strided(x, 0), "not valid: stride must be"),
        (lambda: levelled(x), "levels must be at most 32, got 33"),
        (lambda: functional.deform_aggregate(x, x, x, kernel_size=33), "taps must be at most"),
        (lambda: functional.deform_aggregate(x, x, x, groups=0), "groups must be"),
    ]:
        with pytest.raises(InputError, match=cause) as caught:
            call()
        assert "docs/plugins.md" in caught.value.remedy


@pytest.mark.parametrize("exporter", TARGET)
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (strided, "stride must be .* to 1024"),
        (lambda x: strided(x, convolve=torchvision.ops.deform_conv2d), "stride must be .* to 1024"),
        (levelled, "levels must be at most 32"),
    ],
)
def test_export_refuses_what_build_would(tmp_path, exporter, function, cause):
    with pytest.raises(Error, match=cause) as caught:
        export(
            Calls(function),
            torch.rand(1, 4, 5, 5),
            tmp_path / "m.onnx",
            TARGET[exporter],
            exporter=exporter,
        )
    assert "docs/plugins.md" in caught.value.remedy
    assert not list(tmp_path.iterdir())


def foreign_conv(net, op, stride):
    x, offset = net.input("x", net.random(1, 4, 5, 5)), net.input("o", net.random(1, 2, 1, 1))
    if op == "DeformConv":
        return net.op(op, x, net.random(2, 4, 1, 1), offset, strides=[stride] * 2)
    return net.op(op, x, offset, net.random(2, 4, 1, 1), domain="mmcv", stride=[stride] * 2)


def foreign_attn(net, op, levels):
    value = net.input("value", net.random(1, levels, 1, 2))
    table = np.ones((levels, 2), np.int64), np.arange(levels)
    samples = net.random(1, 3, 1, levels, 1, 2), net.random(1, 3, 1, levels, 1)
    return net.op(op, value, *table, *samples, domain="mmcv")


def grid_attn(net, _, levels):
    maps = [net.input(f"map{level}", net.random(2, 3, 4, 5)) for level in range(levels)]
    grid = net.input("grid", net.random(2, 6, 2, 2, scale=0.5))
    samples = net.Concat(*(net.GridSample(level, grid) for level in maps), axis=3)
    weights = net.input("weights", net.random(2, 1, 6, 2 * levels))
    return net.ReduceSum(net.Mul(samples, weights), [3], keepdims=0)


@pytest.mark.parametrize(
    ("make", "op", "limit", "reason"),
    [
        (foreign_conv, "DeformConv", 1024, "stride must be"),
        (foreign_conv, "MMCVDeformConv2d", 1024, "stride must be"),
        (foreign_attn, "MMCVMultiScaleDeformableAttention", 32, "levels must be at most 32"),
        (grid_attn, "GridSample", 32, "levels must be at most 32"),
    ],
)
def test_rewrite_leaves_a_node_beyond_the_limits_with_its_reason(tmp_path, make, op, limit, reason):
    for beyond in (0, 1):
        net = Net(opset=19 if op == "DeformConv" else 17)
        onnx.save(net.model(make(net, op, limit + beyond)), tmp_path / "a.onnx")
        report = rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx")
        written = ops(onnx.load(tmp_path / "b.onnx"))
        assert (op in written, bool(written.keys() & SPECS)) == (beyond, not beyond)
    assert len(report.left) == 1 and reason in report.left[0]


def test_a_plugin_node_beyond_the_limits_is_named():
    net = Net()
    attributes, shapes = forms.node(nodes.CONV, stride=(2000, 1))
    inputs = [net.input(f"i{index}", net.random(*shape)) for index, shape in enumerate(shapes)]
    with pytest.raises(InputError, match=r"'TrtDeformConv0' is beyond the plugin's limits: stride"):
        prepare(net.model(net.plugin(nodes.CONV, *inputs, **attributes)), "jetpack5")
