"""rfdetr's objects and files give the boxes of its `predict`."""

from functools import partial

import pytest
import torch

from tests.marks import slow
from trt_deform import Detector, InputError
from trt_deform.formats import detector
from trt_deform_export import export, rewrite

from . import packages
from .whole import FRAMES, assert_batches, assert_refused, assert_same_boxes

EXAMPLE = torch.rand(1, 3, 128, 128)


@pytest.fixture(scope="module")
def model():
    return packages.rfdetr()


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


@pytest.mark.slow
@pytest.mark.parametrize("fp16", [False, True])
def test_queries_beyond_the_proposals_may_have_negative_sizes(path, fp16):
    """At this size there are 16 proposals, and the other queries start from learnt boxes."""
    model = packages.rfdetr()
    model.model.model.refpoint_embed.weight.data[16:20] = torch.tensor([0.5, 0.4, -0.3, 0.2])
    report = export(model, torch.rand(1, 3, 64, 64), path, fp16=fp16, detector=True)
    found = Detector(path)(FRAMES[0])
    widths = found.boxes[:, 2] - found.boxes[:, 0]
    assert "rfdetr's own prediction" in str(report) and widths.min() == 0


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


@pytest.mark.slow
@pytest.mark.parametrize("way", ["object", "network", "file"])
def test_masks(path, monkeypatch, way):
    model, example = packages.rfdetr("RFDETRSegNano"), torch.rand(1, 3, 120, 120)
    model.model.model.segmentation_head.bias.data.fill_(-2)
    if way == "file":
        theirs = model.export(output_dir=str(path.parent), verbose=False)
        convert = partial(rewrite, theirs, path, detector=True)
        assert_refused(monkeypatch, convert, path, masks={"crop": True})
    elif way == "network":
        convert = partial(export, model.model.model, example, path, detector={"max_detections": 15})
    else:
        convert = partial(export, model, example, path, detector=True)
    assert "rfdetr's own prediction" in str(convert())
    found = model.predict(packages.FRAME.copy(), threshold=0.1)
    packages.assert_same_extras(path, packages.FRAME, found.xyxy, found.class_id, found.mask)


def test_keypoints_are_refused_by_name(model, path, monkeypatch):
    monkeypatch.setattr(model.model.model, "use_grouppose_keypoints", True)
    with pytest.raises(InputError, match="gives keypoints that depend on a box's class"):
        export(model, EXAMPLE, path, detector=True)
