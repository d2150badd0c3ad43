"""The smallest models of ultralytics and rfdetr, which find something in FRAME."""

import os
import tempfile
from functools import lru_cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from skimage import draw
from torch import nn
from torchvision.ops import DeformConv2d

from tests.export.detectors import seeded
from trt_deform import Detector

NAMES = ("cat", "dog", "owl")
SIZE = 128
CONVOLUTIONS = [[-1, 1, "Conv", [16, 3, stride]] for stride in (8, 2, 2)]
HEADS = {
    "detect": ("Detect", ["nc"]),
    "segment": ("Segment", ["nc", 8, 16]),
    "pose": ("Pose", ["nc", "kpt_shape"]),
    "obb": ("OBB", ["nc", 1]),
    "rtdetr": ("RTDETRDecoder", ["nc", 32, 20, 4, 2, 1, 64]),
}


def _frame():
    """Bright ellipses on a dark ground, in RGB."""
    frame = np.full((192, 256, 3), 30, np.uint8)
    frame[draw.ellipse(58, 72, 30, 42)] = 255, 240, 170
    frame[draw.ellipse(136, 186, 36, 28)] = 170, 235, 255
    return frame


FRAME = _frame()


class Deformed(nn.Module):
    """A fork's block."""

    def __init__(self, channels):
        super().__init__()
        self.offset = nn.Conv2d(channels, 18, 3, padding=1)
        self.conv = DeformConv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return self.conv(x, self.offset(x))


@lru_cache(None)
def ultralytics():
    """The package as a fork with that block, which stays off the network and out of $HOME."""
    folder = tempfile.TemporaryDirectory()
    settings = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": folder.name}
    with mock.patch.dict(os.environ, settings):
        package = pytest.importorskip("ultralytics")
        from ultralytics.nn import tasks
    tasks.Deformed, package.settings_folder = Deformed, folder
    # Its summary would run the model on unset memory, and NaN offsets crash torchvision.
    tasks.BaseModel.info = lambda *_, **__: None
    return package


def built(task, layers, head=None, **more):
    """A `YOLO` or `RTDETR` object with these layers."""
    description = {"nc": 3, "kpt_shape": [4, 3], "backbone": layers, **more}
    description["head"] = [head or [[0, 1, 2], 1, *HEADS[task]]]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "net.yaml")
        file.write_text(yaml.safe_dump(description))
        package = ultralytics()
        model = package.RTDETR(str(file)) if task == "rtdetr" else package.YOLO(str(file), task)
    model.model.names = dict(enumerate(NAMES))
    model.overrides["imgsz"] = model.model.args["imgsz"] = SIZE
    return model


@torch.no_grad()
def yolo(task, deformable=True, **more):
    """Its features follow brightness, and so do its scores and masks."""
    torch.manual_seed(0)
    halving = [-1, 1, "Conv", [16, 3, 2]]
    block = [-1, 1, *(("Deformed", [16]) if deformable else ("Conv", [16, 3]))]
    layers = [halving, halving, halving, block, halving]
    model = built(task, layers, [[3, 4], 1, *HEADS[task]], **more)
    network, head = model.model.eval(), model.model.model[-1]
    for name, layer in network.named_modules():
        if isinstance(layer, (nn.Conv2d, DeformConv2d)) and not name.endswith(
            ("dfl.conv", "offset")
        ):
            layer.weight.copy_(torch.rand_like(layer.weight) ** 6)
            layer.weight *= 1.5 / layer.weight.sum((1, 2, 3), keepdim=True)
    if deformable:
        network.model[3].conv.bias.zero_()
    image = torch.tensor(FRAME[::2, ::2]).permute(2, 0, 1)[None] / 255
    prefixes = ("", "one2one_") if more.get("end2end") else ("",)
    for prefix, level in ((prefix, level) for prefix in prefixes for level in range(2)):
        boxes, scores = (getattr(head, f"{prefix}cv{n}")[level][-1] for n in (2, 3))
        boxes.weight.normal_(0, 0.03)
        boxes.bias.copy_(-(torch.arange(16.0).repeat(4) - 3 + level).abs())
        scores.bias.fill_(-7)
        scores.weight *= 9 / _largest_input(network, image, scores) / 1.5
        if task in ("segment", "pose"):
            last = getattr(head, f"{prefix}cv4")[level][-1]
            last.weight.normal_(0, 0.3 / _largest_input(network, image, last))
            if task == "segment":
                last.bias.copy_(torch.tensor([-4.0] + [2.0] * 7))
    if task == "segment":  # the first prototype is the same everywhere, and acts as a threshold
        proto = head.proto
        proto.upsample.weight.copy_(torch.eye(16)[..., None, None].expand(-1, -1, 2, 2))
        proto.upsample.bias.zero_()
        proto.cv3.conv.weight *= 1.5 / _largest_input(network, image, proto.cv3)
        proto.cv3.conv.weight[0], proto.cv3.bn.bias[0] = 0, 2
    return model


def _largest_input(network, image, layer):
    seen = []
    with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].mean(1).max())):
        network(image)
    return float(seen[0])


def rfdetr(variant="RFDETRNano"):
    package = pytest.importorskip("rfdetr")
    torch.manual_seed(0)
    made = getattr(package, variant)(
        pretrain_weights=None,
        resolution=120 if "Seg" in variant else SIZE,
        num_classes=2,
        dec_layers=1,
        num_queries=20,
        num_select=15,
        group_detr=2,
        out_feature_indexes=[1, 2],
        device="cpu",
    )
    encoder = made.model.model.backbone[0].encoder.encoder.encoder
    encoder.layer = encoder.layer[:2]
    seeded(made.model.model)
    made.model.class_names = ["cat", "dog"]
    return made


def assert_same_extras(path, frame, boxes, labels, masks=None, keypoints=None):
    """The file's detections against a package's five best."""
    found = Detector(path)(frame)
    assert len(boxes) >= 5
    for row, (box, label) in enumerate(zip(np.asarray(boxes)[:5], np.asarray(labels))):
        distances = abs(found.boxes - box).max(1) + 9 * (found.labels != label)
        ours = distances.argmin()
        assert distances[ours] < 1
        if masks is not None:
            one, other = found.masks[ours], masks[row] != 0
            assert 0 < other.mean() < 1 and (one & other).sum() >= 0.98 * (one | other).sum()
        if keypoints is not None:
            assert (abs(found.keypoints[ours] - keypoints[row]) <= (1, 1, 0.01)).all()
