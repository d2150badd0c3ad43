"""What comes with a box through `export`, against PyTorch, and in TensorRT-RTX's builder."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.graph.build import ops
from tests.marks import slow
from trt_deform import Detector, build_engine, cli
from trt_deform.system import toolchain
from trt_deform_export import export

from .test_whole_detectors import STATED, Small, pictures


class Segmenter(Small):
    def __init__(self):
        super().__init__()
        self.embed, self.bias = nn.Linear(3, 8), nn.Parameter(torch.tensor([0.05]))

    def forward(self, x):
        found = super().forward(x)
        masks = torch.einsum("bchw,bnc->bnhw", self.stem(x), self.embed(found["logits"]))
        return {**found, "pred_masks": masks + self.bias, "best": found["logits"].argmax(2)}


class Poses(nn.Module):
    """CenterNet's heads for people, with FairMOT's identities."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.small = Small()
        widths = {"hm": 1, "wh": 2, "hps": 6, "reg": 2, "hm_hp": 3, "hp_offset": 2, "id": 4}
        self.stem, self.offset = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 18, 1)
        self.heads = nn.ModuleDict({name: nn.Conv2d(7, n, 1) for name, n in widths.items()})
        with torch.no_grad():
            for name, gain, bias in (
                ("hm", 20, -2),
                ("hm_hp", 20, -2),
                ("wh", 5, 6),
                ("hps", 20, 0),
            ):
                self.heads[name].weight *= gain
                self.heads[name].bias.fill_(bias)

    def forward(self, x):
        x = self.stem(x - 0.5)
        x = self.small.deform(x, self.offset(x))
        return {name: head(x) for name, head in self.heads.items()}


POSES = {**STATED, "head": "centernet", "max_detections": 8}


@torch.no_grad()
@pytest.mark.parametrize(("batch", "exporter"), [(None, "tracing"), slow(2, "dynamo")])
def test_each_frame_of_a_batch_gets_its_own_masks(path, batch, exporter):
    model, axes = Segmenter(), {"x": [0] * (not batch)}
    options = {"dynamic_axes": axes, "exporter": exporter, "target": "jetpack6"}
    export(model, torch.rand(batch or 1, 3, 32, 32), path, detector=STATED, **options)
    assert onnx.load(path).graph.output[5].type.tensor_type.shape.dim[1].dim_value == 8 + 1
    frames = pictures([(32, 32), (32, 32), (64, 32)])
    frames[2] = frames[2][::2].repeat(2, 0)
    for frame, found in zip(frames, Detector(path)(frames)):
        image = torch.tensor(frame).permute(2, 0, 1)[None] / 255
        raw = model(functional.interpolate(image, (32, 32), mode="bilinear", antialias=True))
        rows = raw["logits"].flatten().topk(10).indices // 3
        masks = functional.interpolate(raw["pred_masks"], frame.shape[:2], mode="bilinear")[0, rows]
        assert (found.masks[:10] != (masks > 0).numpy()).mean() < 1e-3 < found.masks.std()
        assert found.extras["best"][:10].tolist() == raw["logits"][0, rows].argmax(1).tolist()


class Stacked(Poses):
    """As CenterNet's own networks, it returns a list with a dict for each stack."""

    def __init__(self, stacks):
        super().__init__()
        self.layers, self.nstack = self._modules.pop("heads"), stacks
        self.heads = {name: layer.out_channels for name, layer in self.layers.items()}

    def forward(self, x):
        x = self.stem(x - 0.5)
        x = self.small.deform(x, self.offset(x))
        earlier = [{name: head(-x) for name, head in self.layers.items()}] * (self.nstack - 1)
        return [*earlier, {name: head(x) for name, head in self.layers.items()}]


@pytest.mark.parametrize("stacks", [slow(1), 2])
def test_centernets_list_of_dicts_needs_no_names(path, stacks):
    frame, found = pictures([(40, 56)])[0], []
    for model in (Poses(), Stacked(stacks)):
        export(model, torch.rand(1, 3, 32, 32), path, detector=POSES)
        found.append(Detector(path)(frame))
    for part in ("boxes", "keypoints", "embeddings"):
        np.testing.assert_allclose(*(getattr(each, part) for each in found), atol=1e-5)
    assert len(found[1]) > 3


@pytest.mark.slow
def test_the_command_line_says_what_an_output_is(path):
    words = f"export {__name__}:Segmenter --shapes 1x3x32x32 --mean 0 --std 1 --resize stretch"
    words += " --head detr --outputs logits,pred_boxes"
    extras = "--extras", "embeddings = logits, maps=pred_masks"
    assert cli.main([*words.split(), *extras, "-o", str(path)]) == 0
    found = Detector(path)(pictures([(32, 32)])[0])
    assert found.masks is None and found.extras["maps"].shape == (16, 4, 4)
    chosen = found.embeddings[range(16), found.labels]
    np.testing.assert_allclose(1 / (1 + np.exp(-chosen)), found.scores, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["jetpack4", "jetpack7"])
@pytest.mark.parametrize(("make", "settings"), [(Segmenter, STATED), (Poses, POSES)])
def test_tensorrt_rtx_builds_them(path, make, settings, target):
    pytest.importorskip("tensorrt_rtx")
    if toolchain.import_tensorrt().__name__ != "tensorrt_rtx":
        pytest.skip("only TensorRT-RTX builds without a GPU")
    fp16, options = target == "jetpack7", {"dynamic_axes": {"x": [0]}, "detector": settings}
    report = export(make(), torch.rand(1, 3, 32, 32), path, target, fp16, **options)
    assert not report.warnings and ops(onnx.load(path))["GatherElements"]
    engine = build_engine(path, fp16=True, batch=2, block_size="default", progress=False)
    assert all(name.encode() in engine.read_bytes() for name in report.detector.outputs)
