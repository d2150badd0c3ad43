"""Foreign nodes that become standard ops, against PyTorch and torchvision."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from tests.graph import attention
from tests.graph.build import Net, attributes, error, ops, pinned_ops, run
from trt_deform import Error
from trt_deform.formats import examples
from trt_deform.operators import nodes
from trt_deform_export.graph.pipeline import run_model

SIDES = {0: "n", 2: "h", 3: "w"}


@pytest.mark.parametrize(
    ("op", "opset", "mode", "padding", "corners"),
    [
        ("mmdeploy::grid_sampler", 11, "bilinear", "zeros", 1),
        ("mmcv::grid_sampler", 9, "nearest", "border", 0),
        ("grid_sampler", 20, "bicubic", "reflection", 1),
        ("GridSampler2DTRT", 13, "bilinear", "reflection", 0),
        ("GridSampler2DTRT2", 13, "bicubic", "zeros", 0),
    ],
)
def test_grid_samplers(rewritten, tmp_path, op, opset, mode, padding, corners):
    net, (domain, _, op) = Net(opset), op.rpartition("::")
    x, grid = net.random(2, 3, 6, 9), net.random(2, 5, 4, 2, scale=0.8)
    theirs = 10 * grid.transpose(0, 3, 1, 2) if "TRT" in op else grid
    output = net.op(
        op,
        net.input("x", x, SIDES),
        net.input("grid", theirs, {0: "n"}),
        domain=domain,
        interpolation_mode=("bilinear", "nearest", "bicubic").index(mode),
        padding_mode=("zeros", "border", "reflection").index(padding),
        align_corners=corners,
    )
    result, report = rewritten(net.model(output), strict=True)
    onnx.checker.check_model(result, full_check=True)
    expected = functional.grid_sample(*map(torch.tensor, (x, grid)), mode, padding, bool(corners))
    assert error(run(result, net.feeds)[0], expected.numpy()) < 1e-5
    assert report.target == "jetpack5" and examples.load(tmp_path / "m.onnx").cases


@pytest.mark.parametrize("target", ["jetpack4", "jetpack5"])
def test_attention_of_grid_samplers_is_fused(rewritten, target):
    net = Net(opset=13)
    model = attention.layer(net, attention.grid_samples())
    standard = onnx.ModelProto.FromString(model.SerializeToString())
    standard.opset_import[0].version = 16
    model.opset_import.add(domain="mmdeploy", version=1)
    for node in model.graph.node:
        if node.op_type == "GridSample":
            node.op_type, node.domain = "grid_sampler", "mmdeploy"
            node.ClearField("attribute")
    result, report = rewritten(model, target=target)
    assert attributes(result, nodes.ATTN)["softmax"] and report.target == target
    assert error(run_model(result, net.feeds)["y"], run(standard, net.feeds)[0]) < 1e-5


@pytest.mark.parametrize(
    ("op", "mode", "dynamic", "dtype"),
    [
        ("RotateTRT", "nearest", {}, np.float32),
        ("RotateTRT2", "bilinear", {}, np.float16),
        ("RotatePlugin", "bilinear", {1: "h", 2: "w"}, np.float32),
    ],
)
def test_rotation(rewritten, op, mode, dynamic, dtype):
    net = Net(opset=13, dtype=dtype)
    image = net.input("image", net.random(3, 10, 14), dynamic)
    angle, centre = net.input("angle", np.array(0, dtype)), net.input("centre", net.random(2))
    output = net.op(op, image, angle, centre, interpolation=int(mode == "nearest"))
    result, _ = rewritten(net.model(output))
    assert {"Cos", "Sin", "GridSample"} <= set(pinned_ops(result))
    for degrees, point in ((0, [7, 5]), (23.5, [7, 5]), (-131, [4.25, 8])):
        feeds = {**net.feeds, "angle": np.array(degrees, dtype), "centre": np.array(point, dtype)}
        source = torch.tensor(feeds["image"]).float()
        expected = rotate(source, degrees, InterpolationMode(mode), center=point).numpy()
        assert error(run(result, feeds)[0], expected) < (1e-5 if dtype == np.float32 else 1e-3)


@pytest.mark.parametrize("shape", [(3, 1, 1), (2, 2), (5, 3, 3), (2, 6, 4, 4), (3, 7, 7)])
def test_inverse(rewritten, shape):
    net = Net(opset=13)
    x = net.input("x", net.random(*shape), {0: "n"} if shape[2:] else {})
    result, _ = rewritten(net.model(net.InverseTRT(net.Neg(x))), fp16=True)
    assert pinned_ops(result)["Neg"]
    # A camera that looks along an axis has zeros on its diagonal.
    turned = np.broadcast_to(np.roll(np.diag(1 + np.arange(shape[-1])), 1, 0), shape)
    for matrices in (net.feeds["x"], np.float32(turned), 1e-12 * net.feeds["x"]):
        expected = torch.linalg.inv(-torch.tensor(matrices).double()).numpy()
        assert error(run_model(result, {"x": matrices})["y"], expected) < 2e-5


@pytest.mark.parametrize("target", ["jetpack5", "jetpack6"])
def test_instance_normalisation(rewritten, target):
    net = Net(opset=11)
    x, scale, bias = net.random(2, 4, 30), net.random(4), net.random(4)
    output = net.TRTInstanceNormalization(net.input("x", x), scale, bias, epsilon=0.5)
    result, _ = rewritten(net.model(output), target=target)
    x, scale, bias = map(torch.tensor, (x, scale, bias))
    expected = functional.instance_norm(x, weight=scale, bias=bias, eps=0.5).numpy()
    assert error(run(result, net.feeds)[0], expected) < 1e-5
    assert ("InstanceNormalization" in ops(result)) == (target == "jetpack6")


@pytest.mark.parametrize(
    ("op", "shapes", "reason"),
    [
        ("grid_sampler", [(1, 2, 3, 4, 5), (1, 3, 4, 5, 3)], "a volume"),
        ("InversePlugin", [(1, 40, 40)], "at most 32"),
        ("DCNv2", [(1, 2, 4, 4), (1, 27, 4, 4), (2, 2, 3, 3), (2,)], "not CenterNet's"),
    ],
)
def test_what_cannot_be_decomposed_stays(rewritten, op, shapes, reason):
    net = Net(opset=11)
    inputs = [net.input(f"x{index}", net.random(*shape)) for index, shape in enumerate(shapes)]
    result, report = rewritten(net.model(net.op(op, *inputs)))
    assert set(ops(result)) == {op} and reason in report.left[0] and op in report.warnings[0]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "fault"),
    [
        ("grid_sampler", [(1, 2, 4, 4), (1, 4, 4, 2)], {"padding_mode": 3}, "from 0 to 2"),
        ("GridSampler2DTRT", [(1, 2, 4, 4), (1, 4, 4, 2)], {}, "pairs"),
        ("RotateTRT", [(2, 4, 4), (3,), (2,)], {}, "angle must be 1"),
        ("InverseTRT", [(2, 3, 4)], {}, "square"),
    ],
)
def test_invalid_nodes_are_refused(rewritten, op, shapes, attrs, fault):
    net = Net(opset=13)
    inputs = [net.input(f"x{index}", net.random(*shape)) for index, shape in enumerate(shapes)]
    with pytest.raises(Error, match=fault):
        rewritten(net.model(net.op(op, *inputs, **attrs)))
