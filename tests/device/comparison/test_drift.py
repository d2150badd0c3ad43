"""In INT8, noise passes at a wide tolerance, and errors that all go one way do not."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import corruptions
from tests import released
from trt_deform import VerificationError, verify
from trt_deform.comparison.compare import INT8_TOLERANCES, compare_case
from trt_deform.formats import examples
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case, Examples

YOLO = Description("yolo", (240, 320), ("a", "b"), iou=0.7, max_detections=40)
FRAME = {"frame": np.zeros((1, 480, 640, 3), np.uint8)}


def passes(found, case, tolerance):
    return all(result.passed for result in compare_case(found, case, tolerance))


def detections(count, seed=0, faint=0):
    random = np.random.default_rng(seed)
    table = np.zeros((1, 40, 6))
    low = random.uniform(0, 400, (count + faint, 2))
    scores = [*np.linspace(0.9, 0.3, count), *np.sort(random.uniform(0.003, 0.02, faint))[::-1]]
    table[0, : len(low)] = np.column_stack([low, low + 70, scores, np.arange(len(low)) % 2])
    parts = {"boxes": table[..., :4], "scores": table[..., 4], "labels": table[..., 5]}
    return {**parts, "count": np.array([len(low)])}


@pytest.mark.parametrize("tolerance", [0.07, 0.1])
@pytest.mark.parametrize("count", [8, 40])
def test_noisy_boxes_pass_and_every_corruption_fails(count, tolerance):
    case = Case(FRAME, right := detections(count), detector=YOLO, int8=True)
    random, live = np.random.default_rng(1), right["scores"] > 0
    boxes = right["boxes"] + random.normal(0, 20 * tolerance, (1, 40, 4)) * live[..., None]
    scores = -np.sort(-right["scores"] * random.normal(1, tolerance / 3, (1, 40)))
    noisy = {**right, "boxes": boxes, "scores": scores}
    assert passes(noisy, case, tolerance)
    for kind, spoilt in corruptions.of_detections(noisy, detections(count, seed=2)):
        assert not passes(spoilt, case, tolerance), kind


@pytest.mark.parametrize("tolerance", INT8_TOLERANCES)
@pytest.mark.parametrize("count", [1, 3, 40])
def test_scaled_scores_fail_at_every_tolerance(count, tolerance):
    case = Case(FRAME, right := detections(count), detector=YOLO, int8=True)
    assert passes({**right, "scores": 0.99 * right["scores"]}, case, tolerance)
    for factor in (0.8, 1.15):
        assert not passes({**right, "scores": factor * right["scores"]}, case, tolerance)


def test_only_in_int8_may_faint_rows_come_and_go():
    case = Case(FRAME, want := detections(2, faint=6), detector=YOLO, int8=True)
    found = {**want, "boxes": want["boxes"].copy()}
    found["boxes"][0, 2:8] += 50
    assert passes(found, case, 0.07) and not passes(found, replace(case, int8=False), 0.07)


@pytest.mark.parametrize("classes", [2, 80])
@pytest.mark.parametrize("tolerance", [0.05, 0.2])
def test_a_few_scaled_scores_show_in_a_table_of_anchors(classes, tolerance):
    random = np.random.default_rng(0)
    table = np.hstack([random.uniform(0, 640, (1, 4, 2100)), np.full((1, classes, 2100), 1e-4)])
    table[0, 5, 100:110] = 0.8
    case = Case({"x": np.zeros((1, 3))}, {"y": table}, int8=True)
    noisy = table * random.normal(1, tolerance / 3, table.shape)
    assert passes({"y": noisy}, case, tolerance)
    noisy[:, 4:] *= 0.8
    assert not passes({"y": noisy}, case, tolerance)


def test_a_map_may_be_as_noisy_as_the_tolerance_but_not_as_much_too_small():
    want, noise = np.random.default_rng(0).normal(size=(2, 1, 32, 20, 20))
    case = Case({"x": np.zeros((1, 3))}, {"y": want}, int8=True)
    assert passes({"y": want + 0.16 * noise}, case, 0.2)
    assert not passes({"y": 0.84 * want}, case, 0.2)


@released.each("int8.onnx")
def test_a_stored_file_gets_the_check_too(path):
    right = examples.load(path).cases[0].outputs["output"]
    assert verify(path, outputs={"output": right}).tolerance == 0.05
    with pytest.raises(VerificationError, match="is scaled"):
        verify(path, outputs={"output": 0.955 * right})


def test_examples_in_which_nothing_was_found_verify_nothing(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"a model")
    examples.save(path, Examples([Case(FRAME, detections(0), detector=YOLO)], tolerance=1e-4))
    with pytest.raises(VerificationError, match="Nothing could be checked"):
        verify(path, outputs=detections(0))
