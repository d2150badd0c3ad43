"""The trained detectors on real images, with FP16 as the CPU rounds it."""

import shutil
import sys

import numpy as np
import onnx
import pytest
import torch

from benchmarks import checks, corruptions
from benchmarks.detectors import __main__ as command
from benchmarks.detectors import bccd, decoding, models, train
from tests.data import BCCD
from tests.graph.quantized import on_integers
from trt_deform import Detector, VerificationError, verify
from trt_deform.comparison.compare import FP16_TOLERANCE
from trt_deform.detection import evaluation, labels
from trt_deform.formats import examples
from trt_deform_export import export, quantize
from trt_deform_export.graph.pipeline import run_model, to_fp16

pytestmark = pytest.mark.skipif(not BCCD.exists(), reason=f"needs {BCCD}")
each = pytest.mark.parametrize("name", models.UNTRAINED)


@each
def test_the_weights_are_small_and_find_the_cells(name):
    assert (models.WEIGHTS / f"{name}.safetensors").stat().st_size <= 6e6
    model, found = models.trained(name), []
    for file in sorted((BCCD / "val").iterdir()):
        with torch.no_grad():
            outputs = model(torch.from_numpy(bccd.load_image(file)))
        arrays = {key: x.numpy() for key, x in outputs.items() if isinstance(x, torch.Tensor)}
        found.append(decoding.DECODERS[name](arrays))
    assert bccd.average_precision(BCCD / "val.json", found)[1] >= 0.75
    assert bccd.average_precision(BCCD / "val.json", found[::-1])[1] < 0.1


@each
def test_fp16_passes_and_every_corruption_fails(name, tmp_path, monkeypatch):
    for file in sorted((BCCD / "val").iterdir())[:4]:
        shutil.copy(file, tmp_path)
    folder = str(tmp_path)
    monkeypatch.setattr(sys, "argv", ["detectors", folder, folder, "--raw", "--only", name])
    command.main()
    path = tmp_path / f"{name}.onnx"
    cases, halved = examples.load(path).cases, to_fp16(onnx.load(path))
    runs = [run_model(halved, case.inputs) for case in cases]
    assert len(cases) == 4 and checks.report(cases, runs, FP16_TOLERANCE)


@pytest.mark.slow
@each
def test_int8_loses_less_than_a_point_of_map(name, tmp_path):
    files, path = sorted((BCCD / "val").iterdir()), tmp_path / "m.onnx"
    export(models.trained(name), bccd.load_image(files[0]), path, detector=bccd.DETECTOR)
    report = quantize(path, path, sorted((BCCD / "train").iterdir())[::6], progress=False)
    assert report.warnings == [] and 0 < report.agreement.drop <= 1
    first, other = examples.load(path).cases[:2]
    assert verify(path, outputs=on_integers(onnx.load(path), first.inputs)).passed
    for _, wrong in corruptions.of_detections(first.outputs, other.outputs):
        with pytest.raises(VerificationError):
            verify(path, outputs=wrong)
    with Detector(path) as detector:
        labelled = labels.read(BCCD / "val.json", BCCD / "val", detector.classes)
        found = evaluation.accuracy(detector, labelled).figures["map"]
    assert found > {"centernet": 0.5735, "rtdetr": 0.4001}[name] - 0.01  # PyTorch's


def test_augmented_boxes_follow_their_pixels():
    images, objects = torch.zeros(16, 3, 60, 80), torch.tensor([[[0.3, 0.4, 0.2, 0.2, 1]]] * 16)
    images[:, :, 18:30, 16:32] = 100
    for image, (row,) in zip(*train.augmented(images, objects)):
        y, x = np.nonzero(image[0].numpy() > 40)
        box = [(x.mean() + 0.5) / 80, (y.mean() + 0.5) / 60, np.ptp(x) / 80, np.ptp(y) / 60, 1]
        assert np.allclose(row, box, atol=0.04)
