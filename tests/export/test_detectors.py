"""Whole detectors give the boxes that their own packages give, on a frame that export never saw."""

import onnx
import pytest
import torch
import transformers
from skimage import data
from torch import nn
from torchvision.ops import DeformConv2d

from tests.marks import slow
from trt_deform import InputError
from trt_deform.formats import detector
from trt_deform_export import export, graph

from . import detectors

FRAME = data.coffee()[:, :570]


def assert_same_boxes(path, boxes, scores, labels):
    """Their packages round the resized image to bytes, which moves scores a little."""
    found = graph.run_model(onnx.load(path), {"frame": FRAME[None]})
    same = abs(boxes[:, None] - found["boxes"][0]).max(2) < 1
    same &= abs(scores[:, None] - found["scores"][0]) < 0.005
    same &= labels[:, None] == found["labels"][0]
    assert len(scores) >= 20 and abs(found["count"][0] - len(scores)) <= len(scores) / 20
    assert same.any(1)[:5].all() and same.any(1).mean() >= 0.9


@pytest.mark.parametrize("make", [detectors.rt_detr, slow(detectors.d_fine)])
def test_transformers(path, make):
    normalised = make is detectors.d_fine
    model, size = make(), {"height": 96, "width": 128}
    model.config.id2label = dict(enumerate("abcdefgh"))
    processor = transformers.RTDetrImageProcessor(size=size, do_normalize=normalised)
    if normalised:
        example = processor(data.astronaut(), return_tensors="pt")
        example["pixel_mask"] = torch.ones(1, 96, 128, dtype=torch.long)
        export(model, example, path, detector={"preprocessor": processor})
    else:
        processor.save_pretrained(path.parent)
        model.config.name_or_path = str(path.parent)  # as from_pretrained leaves it
        export(model, torch.rand(1, 3, 96, 128), path, detector=True)
    assert detector.read(path).classes == tuple("abcdefgh")
    with torch.no_grad():
        outputs = model(**processor(FRAME, return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0.001, [FRAME.shape[:2]])
    assert_same_boxes(path, *(theirs[name].numpy() for name in detector.OUTPUTS[:3]))


class Deformed(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.offset = nn.Conv2d(channels, 18, 3, padding=1)
        self.conv = DeformConv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offset(x))


def test_an_ultralytics_yolo_with_a_deformable_block(path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(path.parent))
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    from ultralytics.models.yolo.detect import DetectionPredictor

    layers = [[-1, 1, "Conv", [16, 3, stride]] for stride in (8, 2, 2)]
    layout = {"nc": 3, "backbone": layers, "head": [[[0, 1, 2], 1, "Detect", [3]]]}
    model = tasks.DetectionModel(layout, verbose=False)
    model.model[1].act = nn.Sequential(nn.SiLU(), Deformed(16))
    detectors.seeded(model, 1.5).names = {0: "cat", 1: "dog", 2: "owl"}
    model.model[-1].dfl.conv.weight.data = torch.arange(16.0).view(1, 16, 1, 1) / 2
    report = export(model, torch.rand(1, 3, 96, 96), path, detector=True)
    assert report.nodes == {"TrtDeformConv": 1} and report.detector.classes == ("cat", "dog", "owl")
    written = [node for node in onnx.load(path).graph.node if "detector/" not in node.name]
    assert all(node.name.startswith("fp32/") for node in written if node.op_type == "Sub")
    options = {"imgsz": 96, "rect": False, "conf": 0.001, "save": False, "verbose": False}
    predictor = DetectionPredictor(overrides={**options, "project": str(path.parent)})
    # Its summary would run the model on unset memory, and NaN offsets crash torchvision.
    predictor.setup_model(model, verbose=False)
    theirs = predictor(FRAME[..., ::-1].copy())[0].boxes.numpy()
    assert len(theirs) < report.detector.max_detections  # NMS has dropped some
    assert_same_boxes(path, theirs.xyxy, theirs.conf, theirs.cls)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ((torch.ones(1, 3, 8, 8), torch.ones(1, 8, 8)), {}, "2 tensors"),
        (torch.ones(1, 1, 8, 8), {}, "float32 1x1x8x8"),
        (torch.ones(1, 3, 8, 8), {"dynamic_axes": {"input": [0]}}, "without dynamic axes"),
        (torch.ones(2, 3, 8, 8), {}, "a known head"),
    ],
)
def test_what_is_no_detector_is_refused(path, example, options, message):
    with pytest.raises(InputError, match=message):
        export(nn.Conv2d(3, 4, 1), example, path, detector=True, **options)
    assert not path.exists()
