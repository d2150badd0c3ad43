"""DCNv2 as CenterNet's converters and DyHead write it, and plugin nodes that stay."""

import numpy as np
import onnx
import pytest

from tests.graph import foreign
from tests.graph.build import Net, attributes, error, input_types, ops, run
from trt_deform import Error
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export import rewrite
from trt_deform_export.graph.pipeline import run_model

SIDES = {0: "n", 2: "h", 3: "w"}


def dcn(net, x, offset, mask, weight, stride=1):
    attrs = {"stride": [stride] * 2, "padding": [1, 1], "domain": "mmdeploy"}
    return net.MMCVModulatedDeformConv2d(x, offset, mask, weight, **attrs)


@pytest.mark.parametrize("opset", [9, 10, 11])
def test_centernet_with_the_ops_of_its_opset(rewritten, opset):
    def ending(net, x):
        scales = np.float32([1, 1, 2, 2])
        x = net.Upsample(x, scales, mode="linear") if opset == 9 else net.Resize(x, *roi, scales)
        return net.Softmax(net.Clip(x, min=-1.0) if opset < 11 else x, axis=2)

    roi = [np.float32([])] * (opset == 11)
    net, rest = Net(opset), Net(opset)
    x, packed = net.random(1, 4, 6, 8), net.random(1, 27, 6, 8)
    weight, bias = net.random(4, 4, 3, 3), net.random(4)
    first, second, logits = net.Split(net.input("packed", packed), axis=1, outputs=3)
    inputs = net.input("x", x), net.Concat(first, second, axis=1), net.Sigmoid(logits), weight, bias
    node = net.DCNv2(*inputs, stride=1, padding=1, dilation=1, deformable_group=1)
    model = net.model(ending(net, node))
    # Files of that time list their weights among the inputs.
    model.ir_version = 3
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in net.constants
    )
    result, _ = rewritten(model, strict=True)
    assert attributes(result, nodes.CONV)["mask_mode"] == 2 and len(result.graph.input) == 2
    mask = 1 / (1 + np.exp(-packed[:, 18:]))
    y = foreign.deform_conv(x, packed[:, :18], mask, weight, bias, *[(1, 1)] * 3)
    (expected,) = run(rest.model(ending(rest, rest.input("y0", np.float32(y)))), rest.feeds)
    assert error(run_model(result, net.feeds)["y"], expected) < 1e-5


@pytest.mark.parametrize("levels", ["static", "pooled", "inputs"])
def test_dyhead_reads_the_start_of_a_finer_levels_offsets(rewritten, levels):
    net = Net(opset=11)
    packed = net.input("packed", net.random(2, 27, 8, 12), {} if levels == "static" else SIDES)
    if levels == "inputs":
        x = net.input("x", net.random(2, 2, 4, 6), {0: "n", 2: "h2", 3: "w2"})
    else:
        x = net.MaxPool(net.Slice(packed, [0], [2], [1]), kernel_shape=[1, 1], strides=[2, 2])
    offset, mask = net.Split(packed, axis=1, split=[18, 9], outputs=2)
    weight = net.random(4, 2, 3, 3)
    sizes = {name: array.shape for name, array in net.feeds.items()}
    result, _ = rewritten(net.model(dcn(net, x, offset, mask, weight)), shapes=sizes)
    for n, h, w in [(2, 8, 12), *[(1, 10, 6)] * (levels != "static")]:
        fine = net.random(n, 27, h, w)
        feeds = {"packed": fine, "x": fine[:, :2, ::2, ::2]}
        read = [
            part.reshape(n, -1)[:, : part[0].size // 4].reshape(n, -1, h // 2, w // 2)
            for part in (fine[:, :18], fine[:, 18:])
        ]
        expected = foreign.deform_conv(feeds["x"], *read, weight, None, *[(1, 1)] * 3)
        assert error(run_model(result, feeds)["y"], expected) < 1e-5


def test_offsets_of_the_right_dynamic_size_are_still_fused(rewritten):
    net = Net(opset=11)
    x = net.input("x", net.random(1, 4, 8, 12), SIDES)
    packed = net.Conv(x, net.random(27, 4, 3, 3), pads=[1] * 4, strides=[2, 2])
    offset, logits = net.Split(packed, axis=1, split=[18, 9], outputs=2)
    model = net.model(dcn(net, x, offset, net.Sigmoid(logits), net.random(4, 4, 3, 3), 2))
    assert set(ops(rewritten(model, inputs=net.feeds)[0])) == {"Conv", nodes.CONV}


def test_offsets_that_are_too_small_are_refused(rewritten):
    net = Net(opset=11)
    x = net.input("x", net.random(1, 4, 8, 8))
    rest = net.random(1, 18, 4, 4), net.random(1, 9, 4, 4), net.random(4, 4, 3, 3)
    with pytest.raises(Error, match="offset"):
        rewritten(net.model(dcn(net, x, *rest)))


@pytest.mark.parametrize(
    ("op", "target", "lacking"),
    [
        ("GatherTopk", None, True),
        ("GatherTopk", "jetpack4", True),
        ("EfficientNMS_TRT", "jetpack4", False),
        ("ROIAlign_TRT", "jetpack4", True),
        ("ROIAlign_TRT", None, False),
    ],
)
def test_the_graph_around_another_plugin_is_legalized(rewritten, op, target, lacking):
    net = Net(opset=17)
    x = net.input("x", net.random(1, 4, 6, 8))
    x = dcn(net, x, net.random(1, 18, 6, 8), net.random(1, 9, 6, 8), net.random(4, 4, 3, 3))
    # Its output has no declared type.
    x = net.Transpose(net.op(op, x, plugin_version="1"), perm=[0, 1, 3, 2])
    model = net.model(net.LayerNormalization(x, net.random(6), net.random(6)))
    result, report = rewritten(model, target=target)
    assert report.target == (target or "jetpack5") and "LayerNormalization" not in ops(result)
    assert attributes(result, op) == {"plugin_version": b"1"} and ops(result)[nodes.CONV] == 1
    assert [op in text and "--plugins" in text for text in report.warnings] == [True] * lacking


@pytest.mark.parametrize("fp16", [False, True])
def test_examples_are_kept_for_a_file_that_only_tensorrt_runs(tmp_path, fp16):
    net = Net(opset=11)
    x, expected = foreign.conv_case(net, "DCNv2", "")
    source, output = tmp_path / "theirs.onnx", tmp_path / "m.onnx"
    onnx.save(net.model(net.Neg(net.Swish_TRT(x))), source)
    examples.save(source, examples.Examples([examples.Case(net.feeds, {"y": expected})]))
    assert "not checked" in str(rewrite(source, output, fp16=fp16))
    (case,) = examples.load(output).cases
    assert np.array_equal(case.outputs["y"], expected)
    # The plugin may have no FP16 form.
    assert input_types(onnx.load(output), "Swish_TRT") == ["float32"]


def test_what_pytorch_could_not_export_is_no_plugin(rewritten):
    net = Net(opset=11)
    x, _ = foreign.conv_case(net, "DCNv2", "")
    _, report = rewritten(net.model(net.lgamma(x, domain="aten")))
    (warning,) = report.warnings
    assert report.target is None and "aten::lgamma" in warning and "--plugins" not in warning
