"""Whole detectors with their frameworks' settings, through the command line."""

import json

import numpy as np
import pytest

from benchmarks.detectors import bccd
from tests.data import BCCD
from trt_deform import Detector
from trt_deform.cli import main
from trt_deform.formats import examples, frames

from .test_models import build, verified_error

pytestmark = pytest.mark.gpu


@pytest.mark.usefixtures("fp16_plugins")
def test_a_letterboxed_detr_gets_its_pixel_mask(exported, tmp_path, record_property):
    onnx = exported("masked_detr")
    sizes = [frames.sizes_in(case.inputs)[0] for case in examples.load(onnx).cases]
    assert len({round(height / width, 1) for height, width in sizes}) > 1
    error = verified_error(onnx, build(onnx, tmp_path / "m.engine", True), True)
    record_property("worst error of masked_detr", error)


def assert_same_extras(found, wanted):
    """For those of the five best boxes that rounding leaves in place: verify judges the rest."""
    assert {"masks", "keypoints"} & {*wanted}
    alike = abs(wanted["boxes"][:5, None] - found.boxes).max(2) < 2
    alike &= abs(wanted["scores"][:5, None] - found.scores) < 0.02
    alike &= wanted["labels"][:5, None] == found.labels
    assert alike.any(1).sum() >= 3
    for row in np.flatnonzero(alike.any(1)):
        kin = alike[row]
        if "masks" in wanted:
            ours, theirs = found.masks[kin], wanted["masks"][row]
            assert ((ours & theirs).sum((1, 2)) / (ours | theirs).sum((1, 2))).max() >= 0.98
        if "keypoints" in wanted:
            moved = np.linalg.norm(found.keypoints[kin] - wanted["keypoints"][row], axis=2)
            assert moved.max(1).min() <= 1


@pytest.mark.parametrize(
    "name", ["rfdetr_seg", "mask2former_whole", "yolo_segment", "yolo_pose", "centernet_pose"]
)
@pytest.mark.usefixtures("fp16_plugins")
def test_masks_and_keypoints_in_fp16(exported, name, tmp_path, record_property):
    onnx = exported(name)
    engine = build(onnx, tmp_path / "m.engine", True)
    record_property(f"worst error of {name}", verified_error(onnx, engine, True))
    wanted = dict(np.load(onnx.with_suffix(".found.npz")))
    with Detector(engine) as detector:
        assert_same_extras(detector(wanted["frame"]), wanted)


def test_a_padded_folder_keeps_the_accuracy_of_its_pipeline(
    exported, tmp_path, capsys, record_property
):
    onnx = exported("rtdetr_folder")
    if not BCCD.exists():
        pytest.skip(f"needs the labels in {BCCD}")
    theirs = []
    for rows in json.loads(onnx.with_suffix(".pipeline.json").read_text()):
        low, high = np.split(np.array([row["box"] for row in rows]) / ([640, 480] * 2), 2, 1)
        labels = np.array([bccd.CLASSES.index(row["label"]) for row in rows])
        scores = np.array([row["score"] for row in rows])
        theirs.append(bccd.Boxes(np.hstack([(low + high) / 2, high - low]), labels, scores))
    wanted = bccd.average_precision(BCCD / "val.json", theirs)[0]

    def command(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    engine, photo = tmp_path / "m.engine", min((BCCD / "val").iterdir())
    cache = onnx.with_name("models.timing")
    command("build", onnx, "--fp16", "-o", engine, "--timing-cache", cache)
    found = json.loads(command("eval", engine, BCCD / "val", BCCD / "val.json", "--json"))["map"]
    record_property("mAP of the engine, and of the pipeline", (found, wanted))
    assert wanted > 0.35 and abs(found - wanted) <= 0.005
    assert "Passed" in command("verify", onnx, engine)
    command("run", engine, photo, "-o", tmp_path / "boxes.jpg")
    assert json.loads(command("bench", engine, "--runs", 5, "--json"))["layers"]
