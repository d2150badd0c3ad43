"""verify on a whole detector that has a learnt query for each rank of its top-k, as DINO has."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from trt_deform import VerificationError, verify
from trt_deform.formats import examples
from trt_deform_export import export, rewrite
from trt_deform_export.graph import pipeline

FRAME = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
SETTINGS = {"resize": "stretch", "mean": 0.5, "std": 0.25, "frames": [FRAME], "max_detections": 50}


class TwoStage(nn.Module):
    """Its proposals' scores are so close that FP16 reorders them. It keeps all 64 cells."""

    def __init__(self, strength):
        super().__init__()
        torch.manual_seed(0)
        self.cells, self.proposals = nn.Conv2d(3, 16, 8, 8), nn.Linear(16, 1)
        self.classes, self.boxes = nn.Linear(16, 3), nn.Linear(16, 4)
        self.queries = nn.Parameter(strength * torch.randn(64, 16))
        self.proposals.weight.data *= 0.01
        self.proposals.bias.data.fill_(-2)

    def forward(self, image):
        cells = self.cells(image).flatten(2).transpose(1, 2)
        best = self.proposals(cells)[..., 0].topk(64).indices
        rows = cells.gather(1, best[..., None].expand(-1, -1, 16)) + self.queries
        return {"logits": 4 * self.classes(rows), "pred_boxes": self.boxes(rows).sigmoid()}


def exported(folder, strength, **options):
    path, example = folder / "m.onnx", torch.zeros(1, 3, 64, 64)
    report = export(TwoStage(strength).eval(), example, path, detector=SETTINGS, **options)
    assert not [warning for warning in report.warnings if "tied" in warning]
    return path


def in_fp16(path):
    inputs = examples.load(path).cases[0].inputs
    return pipeline.run_model(pipeline.to_fp16(onnx.load(path)), inputs)


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    path = exported(tmp_path_factory.mktemp("ranked"), 0.08)
    return path, in_fp16(path)


def test_a_right_fp16_result_passes_at_the_measured_limit(ranked):
    path, found = ranked
    assert 0.07 <= verify(path, outputs=found, fp16=True).tolerance <= 0.2
    with pytest.raises(VerificationError, match=r"Tolerance: 0\.02"):
        verify(path, outputs=found, fp16=True, tolerance=0.02)


def test_fp32_keeps_its_limit(ranked):
    path, found = ranked
    with pytest.raises(VerificationError, match=r"Tolerance: 0\.0001"):
        verify(path, outputs=found)


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("scores", lambda scores: 0.8 * scores),
        ("boxes", lambda boxes: boxes + 5),
        ("boxes", lambda boxes: boxes[..., [1, 0, 3, 2]]),
        ("labels", lambda labels: (labels + 1) % 3),
    ],
)
def test_wrong_results_fail(ranked, name, corrupt):
    path, found = ranked
    with pytest.raises(VerificationError, match="differ"):
        verify(path, outputs={**found, name: corrupt(found[name])}, fp16=True)


def test_an_fp16_file_has_the_limit_and_no_warning(ranked, tmp_path):
    report = rewrite(ranked[0], tmp_path / "half.onnx", fp16=True)
    assert not [warning for warning in report.warnings if "tied" in warning]
    for path in (tmp_path / "half.onnx", exported(tmp_path, 0.08, fp16=True)):
        assert verify(path, outputs=ranked[1]).tolerance >= 0.07


def test_an_fp32_file_that_breaks_ties_otherwise_still_warns(tmp_path):
    """Its FP32 engine would fail verify, since the measured limit is only for FP16."""
    model, path = TwoStage(0.08).eval(), tmp_path / "m.onnx"
    model.proposals.weight.data.zero_()
    report = export(model, torch.zeros(1, 3, 64, 64), path, detector=SETTINGS)
    assert examples.load(path).cases[0].fp16_tolerance
    assert any("tied scores" in warning for warning in report.warnings)


@pytest.mark.parametrize("strength", [0, 3], ids=["ranks do not matter", "no limit helps"])
def test_other_detectors_keep_the_usual_limit(strength, tmp_path):
    path = exported(tmp_path, strength)
    own = examples.load(path).cases[0].outputs
    assert verify(path, outputs=own, fp16=True).tolerance == 0.02
