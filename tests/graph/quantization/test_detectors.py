"""What `quantize` does for a detector: its default drop, and the frames that it saves."""

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.graph.build import Net
from tests.graph.quantized import inputs
from trt_deform import ExportError, VerificationError, verify
from trt_deform.formats import examples
from trt_deform_export import quantize, rewrite
from trt_deform_export.graph.quantization import ranking

STATED = {"head": "yolo", "mean": 0, "std": 1, "resize": "stretch"}


def table(fragile=None, size=6.0, score=1.0, spread=0.4):
    """Like YOLO's, for 16 cells and 2 classes. The `fragile` branch reads one huge channel."""
    net = Net()
    x = net.input("x", inputs(1))
    features = net.Conv(x, net.random(16, 3, 4, 4, scale=0.3), strides=[4, 4])

    def branch(name, width, spread):
        gains = np.float32([300 if name == fragile else 1] + [1] * 15)[:, None, None]
        weights = net.random(width, 16, 1, 1, scale=spread) * (gains[None] == 1)
        y = net.Conv(net.Mul(features, gains), weights)
        net.nodes[-1].name = name
        return net.Reshape(net.Sigmoid(y), [1, width, 16])

    corners = np.float32([*(4 * np.indices((4, 4)).reshape(2, 16) + 1), [1] * 16, [1] * 16])
    boxes = net.Add(
        net.Mul(branch("boxes", 4, 0.05), np.float32([[2], [2], [size], [size]])), corners
    )
    scores = net.Mul(branch("scores", 2, spread), np.float32([[score], [score / 10]]))
    return net.model(net.Concat(boxes, scores, axis=1))


def whole(folder, model, **settings):
    onnx.save(model, path := folder / "m.onnx")
    rewrite(path, path, detector={**STATED, **settings})
    return path


def photos(folder, count, height=16, width=16):
    (folder := folder / "photos").mkdir()
    for seed in range(count):
        pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).resize((width, height), Image.NEAREST).save(folder / f"{seed}.png")
    return folder


def test_by_default_a_layer_that_moves_boxes_stays_in_floats(tmp_path):
    path, folder = whole(tmp_path, table("boxes")), photos(tmp_path, 12)
    loose = quantize(path, tmp_path / "q.onnx", folder, max_drop=99, progress=False)
    assert loose.agreement.drop > 10 and not loose.kept
    report = quantize(path, tmp_path / "q.onnx", folder, progress=False)
    assert report.kept["boxes"] == "loses too much" and report.agreement.drop <= 1
    assert "mAP" in report.agreement.description

    right = examples.load(report.path).cases[0].outputs
    assert verify(report.path, outputs=right).passed
    with pytest.raises(VerificationError, match=r"scores.*scaled by 0\.85"):
        verify(report.path, outputs={**right, "scores": 0.85 * right["scores"]})


def test_a_detector_that_no_layer_leaves_within_a_point_is_refused(tmp_path):
    path, folder = whole(tmp_path, table("boxes")), photos(tmp_path, 12)
    others = [node.name for node in onnx.load(path).graph.node if node.op_type == "Conv"]
    others.remove("boxes")
    with pytest.raises(ExportError, match=r"(?s)cannot be held to 1:.*--max-drop"):
        quantize(path, tmp_path / "q.onnx", folder, exclude=others, progress=False)
    assert not (tmp_path / "q.onnx").exists()


def test_a_detector_whose_scores_tie_is_judged_by_its_network(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "BOX_DROP", -1)
    path = whole(tmp_path, table(spread=1e-3))
    report = quantize(path, path, photos(tmp_path, 8), progress=False)
    assert "too close in score" in report.agreement.description and report.agreement.drop <= 2


def test_a_detector_that_finds_nothing_is_judged_by_its_network(tmp_path):
    path, folder = whole(tmp_path, table("scores", score=0.1)), photos(tmp_path, 4)
    report = quantize(path, tmp_path / "q.onnx", folder, progress=False)
    assert report.kept == {"scores": "loses too much"} and report.agreement.drop <= 2
    assert "detects nothing" in report.agreement.description
    with pytest.raises(ExportError, match=r"cannot be held to 0\.001"):
        quantize(path, tmp_path / "q.onnx", folder, max_drop=0.001, progress=False)


def test_boxes_in_pixels_do_not_hide_the_scores_beside_them(tmp_path):
    onnx.save(table("scores", size=600.0), path := tmp_path / "m.onnx")
    assert quantize(path, path, inputs(8), progress=False).kept == {"scores": "loses too much"}


@pytest.mark.parametrize(
    ("size", "saved"),
    [((120, 160), (60, 80)), ((20, 400), (16, 100)), ((8, 12), (16, 24)), ((40, 50), (40, 50))],
)
def test_the_saved_frames_are_ones_that_the_default_engine_takes(tmp_path, size, saved):
    path = whole(tmp_path, table(), max_frame=(60, 100))
    quantize(path, path, photos(tmp_path, 2, *size), progress=False)
    assert {case.inputs["frame"].shape for case in examples.load(path).cases} == {(1, *saved, 3)}
