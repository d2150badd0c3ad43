import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, input_types, ops
from trt_deform import Error
from trt_deform.operators import nodes
from trt_deform_export import rewrite
from trt_deform_export.graph.importers.foreign import SPARSE4D_OPS
from trt_deform_export.graph.pipeline import run_model

SHAPES = np.array([[[4, 6], [2, 3]]] * 3)
STARTS = np.array([[0, 24], [30, 54], [60, 84]])
BATCH = {0: "n"}


def aggregated(features, locations, weights):
    """Every pixel by its tent weight, which shares nothing with the code under test."""
    total = 0
    for camera, level in np.ndindex(3, 2):
        (h, w), start = SHAPES[camera, level], STARTS[camera, level]
        x, y = np.moveaxis(locations[:, :, :, camera, :, None].astype(float), 3, 0)
        rows, columns = (
            np.maximum(0, 1 - abs(v * n - 0.5 - np.arange(n))) * ((v > 0) & (v < 1))
            for v, n in ((y, h), (x, w))
        )
        maps = features[:, start : start + h * w].reshape(-1, h, w, 2, 4)
        own = weights[:, :, :, camera, level]
        total = total + np.einsum("naph,napw,nhwgd,napg->nagd", rows, columns, maps, own)
    return total.reshape(*total.shape[:2], -1)


def arrays(net):
    locations = net.rng.uniform(-0.2, 1.2, (2, 7, 5, 3, 2)).astype(net.dtype)
    locations[0, 0], locations[0, 1] = 0, 1  # TAO moves the points that it hides to 0
    return net.random(2, 90, 8), locations, net.random(2, 7, 5, 3, 2, 2)


def node(net, op, values, tables=(SHAPES, STARTS), **attributes):
    features, *rest = (net.input(name, a, BATCH) for name, a in zip("flw", values))
    return net.op(op, features, *tables, *rest, **attributes)


def rewritten(model, folder):
    onnx.save(model, folder / "theirs.onnx")
    report = rewrite(folder / "theirs.onnx", folder / "m.onnx")
    return onnx.load(folder / "m.onnx"), report


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("op", "domain"), list(zip(SPARSE4D_OPS, ("nv", "custom", ""))))
def test_each_node(tmp_path, op, domain, dtype):
    net = Net(opset=13, dtype=dtype)
    values = arrays(net)
    tables = net.input("shapes", SHAPES), net.input("starts", STARTS.astype(np.int32))
    first = node(net, op, values, tables if domain == "custom" else (SHAPES, STARTS), domain=domain)
    result, report = rewritten(net.model(first), tmp_path)
    assert len(report.changed) == 1 and not report.left
    assert input_types(result, nodes.MULTIVIEW)[1:4] == ["int32", "int32", "float32"]
    actual = run_model(result, net.feeds)["y"]
    assert error(actual, aggregated(*values)) < (1e-5 if dtype == np.float32 else 2e-3)


@pytest.mark.parametrize("axis", [2, 1])
def test_the_layout_of_v2_and_its_sum_over_points(tmp_path, axis):
    """A sum over the other axis has the same shapes, and must stay outside the node."""
    net = Net(opset=13)
    features, locations, weights = arrays(net)
    older = features.reshape(2, 3, 30, 8), locations.reshape(2, 35, 3, 2)
    values = *older, weights.reshape(2, 35, 3, 2, 2)
    rows = node(net, SPARSE4D_OPS[1], values, (SHAPES[0], STARTS[0]), domain="custom")
    rows = net.Reshape(rows, [0, 7, 5, 8] if axis == 2 else [0, 5, 7, 8])
    result, _ = rewritten(net.model(net.ReduceSum(rows, [axis], keepdims=0)), tmp_path)
    if axis == 1:
        locations, weights = (
            a.reshape(2, 5, 7, *a.shape[3:]).swapaxes(1, 2) for a in (locations, weights)
        )
    assert ops(result)["ReduceSum"] == (axis == 1)
    expected = aggregated(features, locations, weights)
    assert error(run_model(result, net.feeds)["y"], expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"num_depths": 8}, "depths"), ({"tables": (SHAPES, STARTS + 1)}, "90 pixels")],
)
def test_what_the_plugin_does_not_compute_is_left(tmp_path, options, reason):
    net = Net()
    output = node(net, SPARSE4D_OPS[2], arrays(net), domain="custom_op", **options)
    result, report = rewritten(net.model(output), tmp_path)
    assert reason in report.left[0] and nodes.MULTIVIEW not in ops(result)


def test_weights_for_other_cameras_are_refused(tmp_path):
    net = Net()
    features, locations, weights = arrays(net)
    output = node(net, "MSDA", (features, locations, weights[:, :, :, :2]), domain="nv")
    with pytest.raises(Error, match=r"nv::MSDA.*weights must be"):
        rewritten(net.model(output), tmp_path)
