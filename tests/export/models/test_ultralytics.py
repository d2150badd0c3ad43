"""Ultralytics' models and files give the boxes of its `predict`."""

from unittest import mock

import onnx
import pytest
import torch
from torch import nn

from tests.export import detectors
from tests.marks import slow
from trt_deform import InputError
from trt_deform.formats import detector
from trt_deform_export import export, models, rewrite
from trt_deform_export.loading.command_line import export_named

from . import packages
from .packages import NAMES
from .whole import FRAMES, assert_batches, assert_refused, assert_same_boxes

EXAMPLE = torch.rand(1, 3, 96, 96)


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def made(task="detect", deformable=False):
        model = packages.built(task, packages.CONVOLUTIONS)
        if deformable:
            model.model.model[1].act = nn.Sequential(nn.SiLU(), packages.Deformed(16))
        detectors.seeded(model.model, 1.5)
        if task != "rtdetr":
            model.model.model[-1].dfl.conv.weight.data = torch.arange(16.0).view(1, 16, 1, 1) / 2
        return model

    return made


def predicted(model, frame):
    options = {"imgsz": 96, "rect": False, "conf": 0.001, "verbose": False, "device": "cpu"}
    theirs = model.predict(frame[..., ::-1].copy(), **options)[0].boxes
    return theirs.xyxy, theirs.conf, theirs.cls


def assert_predicts_as(model, path):
    assert detector.read(path).classes == NAMES
    for frame in FRAMES:
        assert_same_boxes(path, frame, *predicted(model, frame))


@pytest.mark.parametrize(("batch", "axes"), [(None, {"x": [0]}), slow(2, None)])
def test_a_batch(make, path, batch, axes):
    model = make()
    export(model, EXAMPLE.repeat(batch or 1, 1, 1, 1), path, dynamic_axes=axes, detector=True)
    assert_batches(path, batch, lambda frame: predicted(model, frame))


def test_a_release_with_other_predictors_is_not_asked_for_them(make, tmp_path, monkeypatch):
    model = make()
    assert models.of_model(model, {}).predict
    monkeypatch.setattr(packages.ultralytics().__spec__, "submodule_search_locations", [tmp_path])
    source = models.of_model(model, {})
    assert source.predict is None and source.fields["fill"] == 114


def test_a_yolo_object_with_a_deformable_block(make, path):
    model = make(deformable=True)
    with mock.patch.object(type(model), "train", side_effect=AssertionError("it trains")):
        report = export(model, EXAMPLE, path, detector=True)
    assert report.nodes == {"TrtDeformConv": 1} and "ultralytics's own prediction" in str(report)
    written = [node for node in onnx.load(path).graph.node if "detector/" not in node.name]
    assert all(node.name.startswith("fp32/") for node in written if node.op_type == "Sub")
    assert_predicts_as(model, path)


def test_a_yolo_object_in_a_wrapper_is_not_trained(make, path):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.yolo = make()

        def forward(self, x):
            return self.yolo.model(x)[0]

    model = Wrapper()
    with mock.patch.object(type(model.yolo), "train") as train:
        export(model, EXAMPLE, path)
    assert not train.called and "train" not in vars(model.yolo)


@pytest.mark.slow
def test_an_rtdetr_object(make, path):
    model = make("rtdetr")
    export(model, EXAMPLE, path, detector=True)
    assert_predicts_as(model, path)


@pytest.mark.parametrize("nms", [None, True])
def test_its_own_onnx_file(make, path, monkeypatch, nms):
    model = make()
    theirs = model.export(format="onnx", imgsz=96, simplify=False, nms=nms, conf=0.001)
    assert_refused(monkeypatch, lambda: rewrite(theirs, path, detector=True), path, fill=0)
    rewrite(theirs, path, detector=True)
    assert detector.read(path).head == ("yolo-end2end" if nms else "yolo")
    assert_predicts_as(model, path)


@pytest.mark.parametrize(
    "spoilt",
    [{"resize": "letterbox-corner"}, {"antialias": True}, {"iou": 0.3}, {"clip": False}],
    ids=lambda spoilt: next(iter(spoilt)),
)
def test_a_spoilt_setting_is_refused(make, path, monkeypatch, spoilt):
    model = make()
    assert_refused(monkeypatch, lambda: export(model, EXAMPLE, path, detector=True), path, **spoilt)


def own_file(model, **options):
    return model.export(format="onnx", imgsz=packages.SIZE, simplify=False, **options)


def convert(model, way, path):
    if way == "object":
        return export(model, torch.rand(1, 3, packages.SIZE, packages.SIZE), path, detector=True)
    if way == "checkpoint":
        model.ckpt = {"train_args": {"imgsz": packages.SIZE}}
        model.save("best.pt")
        return export_named("best.pt", path, detector=True)
    nms = {"file": None, "file with NMS": True, "file without NMS": False}[way]
    return rewrite(own_file(model, nms=nms, conf=0.001), path, detector=True)


@pytest.mark.parametrize(
    ("task", "way"),
    [
        ("segment", "checkpoint"),
        ("pose", "object"),
        slow("segment", "object"),
        slow("pose", "checkpoint"),
        *(
            slow(task, way)
            for task in ("segment", "pose")
            for way in ("file", "file with NMS", "file without NMS")
        ),
    ],
)
def test_masks_and_keypoints(make, path, task, way):
    final = way == "file without NMS"
    model = packages.yolo(task, deformable="file" not in way, end2end=final)
    extra = "masks" if task == "segment" else "keypoints"
    assert f"ultralytics's own prediction, with its {extra}" in str(convert(model, way, path))
    frame = packages.FRAME
    options = {"rect": False, "retina_masks": True, "verbose": False, "device": "cpu"}
    (theirs,) = model.predict(frame[..., ::-1].copy(), nms=False if final else None, **options)
    values = {extra: getattr(theirs, extra).data.numpy()}
    packages.assert_same_extras(path, frame, theirs.boxes.xyxy, theirs.boxes.cls, **values)


@pytest.mark.slow
def test_the_shifted_masks_of_earlier_releases_refuse_nothing(make, path, monkeypatch):
    model, ops = packages.yolo("segment"), packages.ultralytics().utils.ops

    def whole_cells(prototypes, coefficients, boxes, shape):
        masks = ops.scale_masks(torch.tensordot(coefficients, prototypes, 1)[None], shape)[0]
        return ops.crop_mask(masks, boxes) > 0

    monkeypatch.setattr(ops, "process_mask_native", whole_cells)
    assert "ultralytics's own prediction on" in str(convert(model, "object", path))


@pytest.mark.slow
def test_masks_can_be_left_out(make, path):
    report = rewrite(
        own_file(packages.yolo("segment", False)), path, detector={"outputs": "output0"}
    )
    assert "ultralytics's own prediction" in str(report)
    assert detector.read(path).outputs == detector.OUTPUTS


@pytest.mark.slow
def test_keypoints_without_a_confidence(make, path):
    model = packages.yolo("pose", kpt_shape=[5, 2])
    convert(model, "object", path)
    assert "ScatterND" not in {node.op_type for node in onnx.load(path).graph.node}
    frame = packages.FRAME
    (theirs,) = model.predict(frame[..., ::-1].copy(), rect=False, verbose=False, device="cpu")
    points = nn.functional.pad(theirs.keypoints.data, (0, 1), value=1).numpy()
    packages.assert_same_extras(path, frame, theirs.boxes.xyxy, theirs.boxes.cls, keypoints=points)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "spoilt"),
    [
        ("segment", {"masks": {"drop_empty": True}}),
        ("segment", {"masks": {"drop_empty": True, "crop": True, "bias": 1}}),
        ("pose", {"extras": {"keypoints": (6, 2)}}),
    ],
    ids=["crop", "bias", "keypoints"],
)
def test_wrong_masks_or_keypoints_are_refused(make, path, monkeypatch, task, spoilt):
    model = packages.yolo(task)
    assert_refused(monkeypatch, lambda: convert(model, "object", path), path, **spoilt)


@pytest.mark.parametrize(
    ("head", "result"),
    [
        ([[0, 1, 2], 1, "OBB", [3, 1]], "rotated boxes"),
        ([-1, 1, "Classify", [3]], "a classifier's scores"),
        ([[0, 1], 1, "SemanticSegment", [3]], "a semantic map"),
        ([[0, 1, 2], 1, "Depth", [16]], "a depth map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_tasks_are_refused_by_name(path, head, result):
    model = packages.built(None, packages.CONVOLUTIONS, head)
    remedy = rf"(?s)gives {result},.*without --detector"
    with pytest.raises(InputError, match=remedy):
        export(model, EXAMPLE, path, detector=True)
    file = onnx.ModelProto()
    onnx.helper.set_model_props(file, {"task": model.task, "names": "{0: 'cat'}"})
    with pytest.raises(InputError, match=remedy):
        models.of_file(file, path, {})
