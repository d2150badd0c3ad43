"""Ultralytics' models and files give the boxes of its `predict`."""

from unittest import mock

import onnx
import pytest
import torch
import yaml
from torch import nn
from torchvision.ops import DeformConv2d

from tests.export import detectors
from tests.marks import slow
from trt_deform import InputError
from trt_deform.formats import detector
from trt_deform_export import export, rewrite

from .whole import FRAMES, assert_batches, assert_refused, assert_same_boxes

NAMES, EXAMPLE = ("cat", "dog", "owl"), torch.rand(1, 3, 96, 96)
DETR = ["RTDETRDecoder", [3, 32, 20, 4, 2, 1, 64]]


class Deformed(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.offset = nn.Conv2d(channels, 18, 3, padding=1)
        self.conv = DeformConv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offset(x))


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    ultralytics = pytest.importorskip("ultralytics")
    # Its summary would run the model on unset memory, and NaN offsets crash torchvision.
    monkeypatch.setattr("ultralytics.nn.tasks.BaseModel.info", lambda *_, **__: None)

    def made(head=("Detect", [3]), deformable=False):
        layers = [[-1, 1, "Conv", [16, 3, stride]] for stride in (8, 2, 2)]
        layout = {"nc": 3, "backbone": layers, "head": [[[0, 1, 2], 1, *head]]}
        (tmp_path / "net.yaml").write_text(yaml.safe_dump(layout))
        model = (ultralytics.RTDETR if head is DETR else ultralytics.YOLO)("net.yaml")
        if deformable:
            model.model.model[1].act = nn.Sequential(nn.SiLU(), Deformed(16))
        detectors.seeded(model.model, 1.5).names = dict(enumerate(NAMES))
        if head is not DETR:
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


@pytest.mark.parametrize("head", [slow(DETR)])
def test_an_rtdetr_object(make, path, head):
    model = make(head)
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


def test_masks_are_not_read_as_classes(make, path):
    with pytest.raises(InputError, match="task 'segment'"):
        export(make(("Segment", [3, 8, 16])), EXAMPLE, path, detector=True)
