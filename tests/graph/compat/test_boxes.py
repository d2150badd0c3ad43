"""RoiAlign and NMS, held against what TensorRT's own layers would be given."""

import numpy as np
import onnx
import pytest

from tests.graph.build import Net, error, input_types, run
from tests.graph.steps import legalized
from trt_deform import ExportError
from trt_deform_export import graph
from trt_deform_export.graph.pipeline import run_model

#: Whole; a point; a line; swapped corners; and thinner than rounding.
ROIS = np.float32(
    [[1, 2, 13, 9], [0, 0, 0, 0], [3, 2, 3, 9], [5, 6, 9, 5.5], [0, 1, 1e-8, 7], [90, 1, 90, 2]]
)


def samples_in_tensorrt(model, feeds):
    """What its kernel divides each box's sums by, for each RoiAlign."""
    for node in model.graph.node:
        if node.op_type == "RoiAlign":
            scale = next(a.f for a in node.attribute if a.name == "spatial_scale")
            rois = run_model(model, feeds, node.input[1:2])[node.input[1]]
            corners = rois * np.float32(scale) - np.float32(0.5)
            bins = [a.i for n in ("width", "height") for a in node.attribute if n in a.name]
            yield np.ceil((corners[:, 2:] - corners[:, :2]) / bins).prod(1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_empty_roi_gives_zeros_and_tensorrt_no_division_by_zero(tmp_path, dtype):
    net = Net(dtype=dtype)
    x, rois = net.input("x", net.random(1, 2, 6, 8)), net.input("rois", dtype(ROIS), {0: "n"})
    images = net.ConstantOfShape(net.size(rois, 0), value=onnx.helper.make_tensor("", 7, [1], [0]))
    options = {"spatial_scale": 0.3, "output_height": 2, "output_width": 3}
    model = net.model(net.RoiAlign(x, rois, images, **options))
    paths = [tmp_path / f"{name}.onnx" for name in ("theirs", "m", "again")]
    onnx.save(model, paths[0])
    for source, output in zip(paths, paths[1:]):
        graph.rewrite(source, output, inputs=net.feeds)
    assert paths[1].read_bytes() == paths[2].read_bytes()

    result = onnx.load(paths[1])
    (before,), (after,) = (samples_in_tensorrt(each, net.feeds) for each in (model, result))
    assert (before[1:] == 0).all() and (after > 0).all()
    (pooled,) = run(result, net.feeds)
    assert input_types(result, "RoiAlign")[:2] == ["float32"] * 2 and not pooled[1:].any()
    if dtype == np.float32:
        assert error(pooled, run(model, net.feeds)[0]) < 1e-6


def suppressing(classes, count, dynamic=False, most=100_000):
    """Two images of boxes that overlap in pairs."""
    net = Net()
    left = np.float32(np.arange(count) // 2 * 9 + np.arange(count) % 2)
    boxes = np.tile(np.stack([left, 0 * left, left + 6, 0 * left + 6], 1), (2, 1, 1))
    scores = net.rng.permutation(2 * classes * count).reshape(2, classes, -1).astype(np.float32)
    inputs = [
        net.input(name, array, {axis: "count"} if dynamic else None)
        for name, array, axis in (("boxes", boxes, 1), ("scores", scores, 2))
    ]
    kept = net.NonMaxSuppression(*inputs, [most], [0.5], [-1.0])
    return net.model(kept, dtype=np.int64), net.feeds


@pytest.mark.parametrize("dynamic", [False, True])
def test_classes_do_not_share_tensorrts_candidates(dynamic):
    model, feeds = suppressing(30, 200, dynamic)
    result = legalized(model, "jetpack5")
    (node,) = [node for node in result.graph.node if node.op_type == "NonMaxSuppression"]
    outputs = run_model(result, feeds, node.input[1:2])
    assert outputs[node.input[1]].shape == (60, 1, 200)
    np.testing.assert_array_equal(outputs["y"], run(model, feeds)[0])
    if dynamic:
        nothing = {"boxes": feeds["boxes"][:, :0], "scores": feeds["scores"][..., :0]}
        assert run(result, nothing)[0].shape == (0, 3)


def test_more_boxes_than_tensorrt_considers_are_refused(tmp_path):
    def rewrite(model, feeds):
        onnx.save(model, tmp_path / "theirs.onnx")
        graph.rewrite(tmp_path / "theirs.onnx", tmp_path / "m.onnx", inputs=feeds)

    for options in ({"most": 5}, {"dynamic": True}):
        with pytest.raises(ExportError, match=r"(?s)beyond the best 5000.*topk"):
            rewrite(*suppressing(1, 6000, **options))
    assert not (tmp_path / "m.onnx").exists()
    rewrite(*suppressing(1, 5000, most=5))


def test_tensorrt_8_2_would_pad_the_result():
    with pytest.raises(ExportError, match=r"NonMaxSuppression with .*needs jetpack5"):
        legalized(suppressing(1, 8)[0], "jetpack4")
