"""What `quantize` does for a detector: its default drop, and the frames that it saves."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests import released
from tests.graph.build import Net, attributes, image_readers
from tests.graph.quantized import inputs, on_integers, pairs
from trt_deform import Detector, ExportError, InputError, VerificationError, verify
from trt_deform.formats import examples, frames
from trt_deform.operators import nodes
from trt_deform_export import lower, quantize, rewrite
from trt_deform_export.graph.pipeline import run_model
from trt_deform_export.graph.quantization import ranking

STATED = {"head": "yolo", "mean": 0, "std": 1, "resize": "stretch"}


def table(fragile=None, size=6.0, score=1.0, spread=0.4, batch=1, extras=False):
    """Like YOLO's, for 16 cells and 2 classes. The `fragile` branch reads one huge channel."""
    net = Net()
    x = net.input("x", inputs(batch))
    features = net.Conv(x, net.random(16, 3, 4, 4, scale=0.3), strides=[4, 4])
    net.nodes[-1].name = "stem"

    def branch(name, width, spread):
        gains = np.float32([300 if name == fragile else 1] + [1] * 15)[:, None, None]
        weights = net.random(width, 16, 1, 1, scale=spread) * (gains[None] == 1)
        y = net.Conv(net.Mul(features, gains), weights)
        net.nodes[-1].name = name
        return net.Reshape(net.Sigmoid(y), [0, width, 16])

    corners = np.float32([*(4 * np.indices((4, 4)).reshape(2, 16) + 1), [1] * 16, [1] * 16])
    boxes = net.Add(
        net.Mul(branch("boxes", 4, 0.05), np.float32([[2], [2], [size], [size]])), corners
    )
    scores = net.Mul(branch("scores", 2, spread), np.float32([[score], [score / 10]]))
    if not extras:
        return net.model(net.Concat(boxes, scores, axis=1))
    points = net.Add(net.Mul(branch("keypoints", 2, 0.3), 6.0), corners[:2])
    table = net.Concat(boxes, scores, net.Sub(branch("masks", 4, 0.3), 0.5), points, axis=1)
    return net.model(table, net.Conv(x, net.random(4, 3, 2, 2), strides=[2, 2]))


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


def saved_frames(path):
    return [frames.frames_in(case.inputs) for case in examples.load(path).cases]


def with_open_batch(model):
    for info in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        info.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@pytest.mark.parametrize("fragile", ["masks", "keypoints"])
@pytest.mark.slow
def test_by_default_a_layer_that_spoils_what_comes_with_a_box_stays_in_floats(tmp_path, fragile):
    path = whole(tmp_path, table(fragile, extras=True), extras="masks=y1,keypoints=1x2")
    folder, quantized = photos(tmp_path, 12), tmp_path / "q.onnx"
    loose = quantize(path, quantized, folder, max_drop=99, progress=False)
    assert loose.agreement.drop > 10 and f"their {fragile} lose" in loose.agreement.description
    report = quantize(path, quantized, folder, max_drop=8, progress=False)
    assert report.kept[fragile] == "loses too much"
    case = examples.load(quantized).cases[0]
    assert verify(quantized, outputs=run_model(onnx.load(quantized), case.inputs)).passed
    assert Detector(quantized)(frames.frames_in(case.inputs)[0]).masks.any()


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
    assert {x.shape for batch in saved_frames(path) for x in batch} == {(*saved, 3)}


@pytest.mark.parametrize("frame_type", ["uint8", "float32"])
@pytest.mark.parametrize("batch", [3, None])
def test_any_batch_is_calibrated_on_each_frame(tmp_path, frame_type, batch):
    """The brightest frame comes last, in a batch that it cannot fill."""
    rng = np.random.default_rng(0)
    given = [rng.integers(150, size=(16 + n % 2, 16, 3), dtype=np.uint8) for n in range(6)]
    given.append(rng.integers(2, size=(16, 16, 3), dtype=np.uint8) * np.uint8(204))
    path = whole(tmp_path, table(batch=batch or 1), frame_type=frame_type, frame_order="bgr")
    if not batch:
        onnx.save(with_open_batch(onnx.load(path)), path)
    original, options = Detector(path, threshold=0.3)(given), {"method": "max", "max_drop": 99}
    report = quantize(path, tmp_path / "q.onnx", given, progress=False, **options)
    assert "Too few calibration inputs: 7" in report.warnings[0]
    assert report.agreement.inputs == (9 if batch else 7) and report.agreement.drop < 10
    frame = attributes(onnx.load(report.path), nodes.FRAME)
    assert frame["output_scale"] == pytest.approx(204 / 255 / 127)
    for ours, theirs in zip(Detector(report.path, threshold=0.3)(given), original):
        np.testing.assert_allclose(ours.scores[:3], theirs.scores[:3], atol=0.02)
    for saved in saved_frames(report.path):
        assert len(saved) == (batch or 1)
        assert all(any(np.array_equal(x, each) for each in given) for x in saved)
    assert verify(report.path, outputs=examples.load(report.path).cases[0].outputs).passed


@pytest.mark.parametrize("fp16", [False, True])
def test_the_frame_node_writes_int8_itself_and_can_be_lowered_and_rewritten(tmp_path, fp16):
    path = whole(tmp_path, table())
    quantize(path, path, photos(tmp_path, 4), max_drop=99, fp16=fp16, progress=False)
    rewrite(path, again := tmp_path / "again.onnx")
    lower(path, low := tmp_path / "low.onnx")
    case = examples.load(path).cases[0]
    for model in map(onnx.load, (path, again)):
        assert attributes(model, nodes.FRAME)["output_type"] == 2
        assert image_readers(model) == ["DequantizeLinear"] and "stem" in pairs(model)
    for file in (again, low):
        assert verify(path, outputs=on_integers(onnx.load(file), case.inputs)).passed


def test_for_jetpack4_the_frame_node_writes_floats(tmp_path):
    onnx.save(table(), path := tmp_path / "m.onnx")
    rewrite(path, path, detector=STATED, target="jetpack4")
    quantize(path, path, photos(tmp_path, 4), max_drop=99, progress=False)
    assert image_readers(onnx.load(path)) == ["QuantizeLinear"]


def test_a_network_that_is_quantized_already_gets_its_image_in_int8(tmp_path):
    onnx.save(table(), path := tmp_path / "m.onnx")
    quantize(path, path, abs(inputs(8)).clip(0, 1), max_drop=99, progress=False)
    scale = pairs(onnx.load(path))["stem"][0]
    model = onnx.load(whole(tmp_path, onnx.load(path)))
    assert image_readers(model) == ["DequantizeLinear"] and pairs(model)["stem"][0] == scale


def test_a_first_convolution_in_floats_gets_its_image_in_fp16(tmp_path):
    path, options = whole(tmp_path, table()), {"exclude": "stem", "fp16": True, "max_drop": 99}
    quantize(path, path, photos(tmp_path, 4), progress=False, **options)
    model = onnx.load(path)
    assert image_readers(model) == ["Conv"] and attributes(model, nodes.FRAME)["output_type"] == 1


def test_a_detector_of_version_1_is_quantized_as_it_is(tmp_path):
    stored = Path(released.__file__).with_name("cdd8146") / "detector.onnx"
    folder, path = photos(tmp_path, 3, 40, 50), tmp_path / "q.onnx"
    assert quantize(stored, path, folder, max_drop=99, progress=False).quantized
    case = examples.load(path).cases[0]
    assert case.inputs["frame"].shape == (1, 40, 50, 3) and case.outputs["count"].shape == (1,)
    assert verify(path, outputs=on_integers(onnx.load(path), case.inputs)).passed


@pytest.mark.parametrize("shape", [(16, 16), (2, 3, 16, 16), (16, 16, 4), (0, 16, 3)])
def test_arrays_that_are_no_frames_are_refused(tmp_path, shape):
    with pytest.raises(InputError, match="height x width x 3"):
        quantize(whole(tmp_path, table()), tmp_path / "q.onnx", np.ones(shape, np.uint8))
