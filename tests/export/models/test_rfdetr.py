"""rfdetr's objects and files give the boxes of its `predict`."""

import pytest
import torch

from tests.export.detectors import seeded
from tests.marks import slow
from trt_deform.formats import detector
from trt_deform_export import export, rewrite

from .whole import FRAMES, assert_batches, assert_refused, assert_same_boxes

EXAMPLE = torch.rand(1, 3, 128, 128)


@pytest.fixture(scope="module")
def model():
    rfdetr = pytest.importorskip("rfdetr")
    options = {"num_queries": 20, "num_select": 15, "out_feature_indexes": [1, 2], "device": "cpu"}
    made = rfdetr.RFDETRNano(
        pretrain_weights=None, resolution=128, num_classes=2, dec_layers=1, **options
    )
    encoder = seeded(made.model.model).backbone[0].encoder.encoder.encoder
    encoder.layer = encoder.layer[:2]
    made.model.class_names = ["cat", "dog"]
    return made


def predicted(model, frame):
    theirs = model.predict(frame.copy(), threshold=0.001)
    return theirs.xyxy, theirs.confidence, theirs.class_id


def assert_predicts_as(model, path):
    assert detector.read(path).classes == ("cat", "dog", "2")
    for frame in FRAMES:
        assert_same_boxes(path, frame, *predicted(model, frame))


@pytest.mark.parametrize(("batch", "axes"), [slow(None, {"x": [0]}), slow(2, None)])
def test_a_batch(model, path, batch, axes):
    example = torch.rand(batch or 1, 3, 128, 128)
    export(model, example, path, input_names=["x"], dynamic_axes=axes, detector=True)
    assert_batches(path, batch, lambda frame: predicted(model, frame))


def test_its_object(model, path):
    assert "rfdetr's own prediction" in str(export(model, EXAMPLE, path, detector=True))
    assert_predicts_as(model, path)


def test_its_own_onnx_file(model, path, monkeypatch):
    theirs = model.export(output_dir=str(path.parent), verbose=False)
    assert_refused(monkeypatch, lambda: rewrite(theirs, path, detector=True), path, std=[1] * 3)
    rewrite(theirs, path, detector=True)
    assert_predicts_as(model, path)


@pytest.mark.parametrize("spoilt", [{"antialias": True}, {"max_detections": 20}], ids=str)
def test_a_spoilt_setting_is_refused(model, path, monkeypatch, spoilt):
    assert_refused(monkeypatch, lambda: export(model, EXAMPLE, path, detector=True), path, **spoilt)


def test_its_network_alone_is_decoded_as_it_would_be(model, path, monkeypatch):
    def convert():
        export(model.model.model, EXAMPLE, path, detector={"classes": "cat,dog"})

    assert_refused(monkeypatch, convert, path, clip=False)
