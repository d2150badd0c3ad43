"""CenterNet's size and shift heads at the peaks, against the same heads at every cell."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from trt_deform import ExportError
from trt_deform.formats import frames
from trt_deform.operators import nodes
from trt_deform_export import export, lower, quantize, rewrite
from trt_deform_export.graph.detector import peaks
from trt_deform_export.graph.pipeline import run_model

PICTURES = list(np.random.default_rng(0).integers(256, size=(2, 50, 70, 3), dtype=np.uint8))


class Exp(nn.Module):
    def forward(self, x):
        return 3 * x.exp()


def head(outputs, kernel=3, dilation=1, *last):
    wide = nn.Conv2d(16, 16, kernel, 1, dilation * (kernel // 2), dilation)
    return nn.Sequential(wide, nn.ReLU(), nn.Conv2d(16, outputs, 1), *last)


class Net(nn.Module):
    def __init__(self, size=None, shift=True):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 4, 4)
        self.heads = nn.ModuleDict({"heatmap": head(3), "size": size or head(2, 3, 1, Exp())})
        self.heads.update({"shift": head(2, 5, 2)} if shift else {})

    def forward(self, image):
        features = self.stem(image).relu()
        return {name: each(features) for name, each in self.heads.items()}


@pytest.fixture
def written(tmp_path, monkeypatch):
    def written(model, least_saved=0, settings=None, **options):
        monkeypatch.setattr(peaks, "LEAST_SAVED", least_saved)
        stated = {"mean": 0.5, "std": 0.1, "resize": "letterbox", "max_detections": 20}
        path, image = tmp_path / f"{least_saved}.onnx", torch.randn(1, 3, 40, 56)
        export(model.eval(), image, path, detector={**stated, **(settings or {})}, **options)
        return path

    torch.manual_seed(0)
    return written


def plugins_in(path):
    found = Counter(node.op_type for node in onnx.load(path).graph.node)
    return found[nodes.CONV], found[nodes.DECODE]


@pytest.mark.parametrize(
    ("most", "shift", "fp16"), [(1, True, False), (5, False, False), (100, True, True)]
)
def test_it_gives_the_boxes_of_the_whole_maps(written, most, shift, fp16):
    model, settings = Net(shift=shift), {"max_detections": most}
    paths = [
        written(model, n, settings, dynamic_axes={"image": [0]}, fp16=fp16) for n in (0, 10**9)
    ]
    assert list(map(plugins_in, paths)) == [(1 + shift, 2), (0, 1)]
    inputs = frames.packed([*PICTURES, PICTURES[0]], "rgb")
    inputs["frame_layout"][2] = 0
    sparse, dense = (run_model(onnx.load(path), inputs) for path in paths)
    assert dense["count"][:2].all() and not dense["count"][2]
    for name, wanted in dense.items():
        limit = 0.1 if fp16 and name == "boxes" else 1e-4
        np.testing.assert_allclose(sparse[name], wanted, 0, limit, err_msg=name)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (None, {"iou": 0.5}),
        (nn.Conv2d(16, 2, 1), {}),
        (head(2, 3, 1, nn.AvgPool2d(3, 1, 1)), {}),
        (nn.Conv2d(16, 2, 3, 1, 1, groups=2), {}),
    ],
    ids=["NMS", "pointwise", "pooled", "grouped"],
)
def test_other_heads_stay_as_they_are(written, size, settings):
    assert plugins_in(written(Net(size), 0, settings)) == (0, 1)


@pytest.mark.parametrize("least_saved", [0, 10**9])
def test_box_sizes_are_made_in_fp32(written, least_saved):
    graph = onnx.load(written(Net(), least_saved, fp16=True)).graph
    pinned = [n.name for n in graph.node if n.name.startswith("fp32/") and "Conv" in n.op_type]
    assert len(pinned) == 1 and "/size.2/" in pinned[0]


def test_the_export_sees_a_wrong_cell(written, monkeypatch):
    right = peaks._at
    monkeypatch.setattr(peaks, "_at", lambda e, h, at, *r: right(e, h, e.op("Add", at, 1.0), *r))
    with pytest.raises(ExportError, match="differs"):
        written(Net())


@pytest.mark.slow
def test_the_other_commands_take_such_a_file(written, tmp_path):
    path, inputs = written(Net()), frames.packed(PICTURES[:1], "rgb")
    wanted = run_model(onnx.load(path), inputs)["boxes"]
    for command in (rewrite, lower):
        command(path, tmp_path / "other.onnx")
        found = run_model(onnx.load(tmp_path / "other.onnx"), inputs)
        np.testing.assert_allclose(found["boxes"], wanted, atol=1e-3)
    quantize(path, tmp_path / "int8.onnx", PICTURES * 4, max_drop=99)
    assert run_model(onnx.load(tmp_path / "int8.onnx"), inputs)["count"] == 20
