"""Batches and exact NMS through `export`, against Pillow, PyTorch and torchvision."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import DeformConv2d, batched_nms, box_convert

from trt_deform import Detector, ExportError, InputError, cli
from trt_deform.formats import detector, examples, frames, onnx_file, size_rules
from trt_deform.operators import nodes
from trt_deform_export import export
from trt_deform_export.graph.pipeline import run_model

STATED = {"head": "detr", "mean": 0, "std": 1, "resize": "stretch", "clip": False}
SIZES = (40, 56), (90, 33), (32, 32), (17, 120)


class Small(nn.Module):
    """Each of 16 cells is a query."""

    def __init__(self, mix=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.offset = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 18, 1)
        self.deform, self.mix = DeformConv2d(8, 7, 3, padding=1), mix

    def forward(self, x):
        x = self.mix(self.stem(x))
        rows = 8 * self.deform(x, self.offset(x)).flatten(2).transpose(1, 2)
        return {"logits": rows[..., :3], "pred_boxes": rows[..., 3:].sigmoid()}


def pictures(sizes):
    rng = np.random.default_rng(1)
    return [rng.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]


@torch.no_grad()
def assert_each_is_right(path, given):
    """In one run of the graph."""
    found = run_model(onnx.load(path), frames.inputs_for(given, detector.read(path)))
    assert found["count"].tolist() == [[16]] * len(given)
    for slot, frame in enumerate(given):
        planes = [Image.fromarray(plane) for plane in np.float32(frame).transpose(2, 0, 1)]
        image = np.stack([plane.resize((32, 32), Image.Resampling.BILINEAR) for plane in planes])
        logits, boxes = (x[0] for x in Small()(torch.from_numpy(image[None] / 255)).values())
        scores, places = logits.sigmoid().flatten().topk(10)
        corners = box_convert(boxes[places // 3], "cxcywh", "xyxy").numpy()
        np.testing.assert_allclose(found["scores"][slot, :10], scores, atol=1e-4)
        np.testing.assert_allclose(
            found["boxes"][slot, :10], corners * (frame.shape[1::-1] * 2), atol=0.01
        )
        assert found["labels"][slot, :10].tolist() == (places % 3).tolist()


def saved_batches(path):
    return {len(case.inputs["frame"]) for case in examples.load(path).cases}


@pytest.mark.parametrize("frame_type", ["uint8", "float32"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_from_python(path, frame_type, dynamic):
    settings, axes = {**STATED, "frame_type": frame_type}, {"x": [0] * dynamic}
    export(Small(), torch.rand(3, 3, 32, 32), path, dynamic_axes=axes, detector=settings)
    assert onnx_file.input_shapes(path)["frame"][0] == (-1 if dynamic else 3)
    assert saved_batches(path) == {1 if dynamic else 3}
    sizes = SIZES if frame_type == "uint8" else SIZES[:1] * 4
    for count in (1, 4) if dynamic else (3,):
        assert_each_is_right(path, pictures(sizes[:count]))


@pytest.mark.parametrize("inputs", [None, "images", "arrays"])
@pytest.mark.parametrize("options", ["--shapes 4x3x32x32", "--shapes 1x3x32x32 --dynamic 0"])
def test_a_batch_from_the_command_line(path, options, inputs):
    (folder := path.with_name("inputs")).mkdir()
    for number, frame in enumerate(pictures(SIZES[:3])):
        if inputs == "images":
            Image.fromarray(frame).save(folder / f"{number}.png")
        else:
            np.save(folder / str(number), torch.rand(1 if "dynamic" in options else 4, 3, 32, 32))
    options += " --head detr --mean 0 --std 1 --resize stretch --no-clip"
    words = ["export", f"{__name__}:Small", "-o", str(path), *options.split()]
    assert cli.main(words + ["--inputs", str(folder)] * bool(inputs)) == 0
    assert saved_batches(path) == {1 if "dynamic" in options else 4}
    assert_each_is_right(path, pictures(SIZES))


def test_a_size_rule_on_the_batch_is_kept_and_obeyed(path):
    rules = {"multiple_of": {"x": {0: 2}}, "size_range": {"x": {0: (2, 6)}}}
    x = torch.rand(2, 3, 32, 32)
    report = export(Small(), x, path, dynamic_axes={"x": [0]}, detector=STATED, **rules)
    rule = {0: size_rules.Rule(2, 2, 6)}
    assert size_rules.read(path) == {"frame": rule, "frame_layout": rule}
    assert saved_batches(path) == {2} and any("4 frames" in label for label in report.errors)
    each = Detector(path, threshold=0.001)(pictures(SIZES[:3]))
    assert list(map(len, each)) == [16] * 3
    assert_each_is_right(path, pictures(SIZES))


@pytest.mark.parametrize("batch", [1, 2])
def test_jetpack4_takes_packed_frames_too(path, batch):
    export(Small(), torch.rand(batch, 3, 32, 32), path, "jetpack4", detector=STATED)
    model = onnx.load(path)
    assert detector.read(path).packed and model.opset_import[0].version <= 13
    assert {nodes.FRAME, nodes.CONV, nodes.DECODE} <= {node.op_type for node in model.graph.node}
    assert not any(node.name.startswith(nodes.FP32_PREFIX) for node in model.graph.node)
    assert_each_is_right(path, pictures(SIZES[:batch]))


@pytest.mark.parametrize(
    "options",
    [
        {"dynamic_axes": {"x": [0, 2, 3]}},
        {"dynamic_axes": {"x": {3: "width"}}},
        {"dynamic_axes": {"x": [0]}, "second_inputs": torch.zeros(2, 3, 32, 32)},
        {"dynamic_axes": [0]},
    ],
)
def test_only_the_batch_may_be_dynamic(path, options):
    with pytest.raises(InputError, match=r"only the batch|must be a dict"):
        export(Small(), torch.rand(1, 3, 32, 32), path, detector=STATED, **options)


@pytest.mark.parametrize(
    "mix",
    [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x.flip(0).cumsum(0).flip(0)],
    ids=["mean", "earlier", "later"],
)
@pytest.mark.parametrize(("batch", "axes"), [(3, None), (1, {"x": [0]})])
def test_frames_that_affect_one_another_are_refused(path, mix, batch, axes):
    """Even where the example's frames are all alike."""
    x = torch.full((batch, 3, 32, 32), 0.2)
    with pytest.raises(ExportError, match="depends on the other frames"):
        export(Small(mix), x, path, dynamic_axes=axes, detector=STATED)
    assert not path.exists()


def crowd():
    """150 objects with 12 boxes each. The best 1,024 boxes cover only 86 of them."""
    centres = 20 + 40 * torch.cartesian_prod(torch.arange(15), torch.arange(10))
    centres = centres.repeat_interleave(12, 0) + torch.rand(1800, 2)
    return torch.cat([centres, torch.full((1800, 2), 30)], 1), 150


def chain():
    """Each of 200 boxes overlaps only its neighbours enough."""
    return torch.tensor([[20 + 3.0 * step, 50, 24, 24] for step in range(200)]), 100


@pytest.mark.parametrize("scene", [crowd, chain])
def test_nms_is_exact(path, scene):
    boxes, count = scene()
    scores = torch.linspace(0.9, 0.4, len(boxes))

    class Fixed(nn.Module):
        def forward(self, x):
            return torch.cat([boxes.T, scores[None], 0.1 * scores[None]]) + x[
                :, :1, :1, :1
            ].squeeze(1)

    settings = {**STATED, "head": "yolo", "scale": 1e-9}
    export(Fixed(), torch.zeros(1, 3, 64, 64), path, detector=settings)
    corners = box_convert(boxes, "cxcywh", "xyxy")
    kept = batched_nms(corners, scores, torch.zeros(len(boxes)), 0.7)
    assert len(kept) == count
    np.testing.assert_allclose(
        Detector(path)(pictures([(64, 64)])[0]).boxes, corners[kept], atol=1e-3
    )
