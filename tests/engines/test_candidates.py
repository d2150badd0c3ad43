"""Whole detectors whose tables are made of their networks' outputs, as FP16 engines."""

import numpy as np
import pytest

from trt_deform import Detector

from .test_models import build, verified_error, verify_in_a_new_process

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("fp16_plugins")
def test_atss_with_dyhead_finds_mmdets_boxes(exported, tmp_path, record_property):
    onnx = exported("atss_dyhead")
    engine = build(onnx, tmp_path / "m.engine", True)
    record_property("worst error of atss_dyhead", verified_error(onnx, engine, True))
    wanted = dict(np.load(onnx.with_suffix(".found.npz")))
    with Detector(engine) as detector:
        found = detector(wanted["frame"])
    same = abs(wanted["boxes"][:, None] - found.boxes).max(2) < 2
    same &= abs(wanted["scores"][:, None] - found.scores) < 0.02
    same &= wanted["labels"][:, None] == found.labels
    assert len(same) >= 10 and same.any(1).mean() >= 0.9 and same.any(0).mean() >= 0.9


def test_a_file_that_took_target_sizes(exported, tmp_path):
    onnx = exported("target_sizes")
    status, report = verify_in_a_new_process(onnx, build(onnx, tmp_path / "m.engine", True))
    assert status == 0 and "skipped" not in report, report
