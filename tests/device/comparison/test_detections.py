"""What a right FP16 engine may do to a detector's boxes, and what it may not."""

from dataclasses import replace

import numpy as np
import pytest

from trt_deform.comparison.compare import FP16_TOLERANCE, compare_case
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case

PEAKS = Description("centernet", (240, 320), ("a", "b"), threshold=0.25, max_detections=8)
NMS, DETR = replace(PEAKS, head="yolo", iou=0.5), replace(PEAKS, head="detr")
#: x1, y1, x2, y2, score, label.
ROWS = np.array(
    [[10, 10, 110, 90, 0.9, 0], [300, 200, 340, 260, 0.6, 1], [500, 50, 600, 150, 0.251, 0]]
)


def outputs(rows):
    table = np.zeros((1, 8, 6))
    table[0, : len(rows)] = sorted(rows, key=lambda row: -row[4]) or 0 * ROWS[:0]
    boxes, scores, labels = table[..., :4], table[..., 4], table[..., 5]
    return {"boxes": boxes, "scores": scores, "labels": labels, "count": np.array([len(rows)])}


def passes(found, description, wanted=ROWS):
    case = Case({"frame": np.zeros((1, 480, 640, 3), "u1")}, outputs(wanted), detector=description)
    return all(result.passed for result in compare_case(found, case, FP16_TOLERANCE))


def test_rounding_and_rows_at_the_threshold_pass():
    assert passes(outputs(ROWS + np.array([0.3, -0.3, 0.2, 0.1, 0.002, 0])), DETR)
    assert passes(outputs(ROWS[:2]), DETR)
    assert passes(outputs([*ROWS, [1, 1, 9, 9, 0.252, 1]]), DETR)
    assert passes(outputs([]), DETR, []) and passes(outputs(ROWS[2:]), DETR, [])


def test_a_tie_may_move_or_double_the_best_peak_of_a_heat_map_only():
    twin = ROWS[0] + [8, 0, 8, 0, 0, 0]
    for found in (outputs([twin, *ROWS[1:]]), outputs([twin, *ROWS])):
        assert passes(found, PEAKS) and not passes(found, DETR)


def test_nms_may_keep_a_box_that_overlaps_by_about_its_limit():
    assert passes(outputs([*ROWS, [44, 10, 144, 90, 0.7, 0]]), NMS)
    assert not passes(outputs([*ROWS, [80, 10, 180, 90, 0.7, 0]]), NMS)
    assert not passes(outputs([*ROWS, [11, 10, 111, 90, 0.7, 0]]), NMS)


@pytest.mark.parametrize("description", [PEAKS, NMS, DETR])
def test_wrong_boxes_fail(description):
    right = outputs(ROWS)
    for wrong in [
        outputs([]),
        outputs(ROWS[1:]),
        outputs(ROWS[::2]),
        outputs([*ROWS, [200, 300, 250, 400, 0.5, 0]]),
        outputs(ROWS + np.array([8, 8, 8, 8, 0, 0])),
        outputs(ROWS[:, [1, 0, 3, 2, 4, 5]]),
        {**right, "scores": right["scores"] * 1.05},
        {**right, "labels": right["labels"] * 0},
        {**right, "boxes": right["boxes"] * np.nan},
        {**right, "count": np.array([8])},
        {name: array[..., ::-1] for name, array in right.items()},
        {"boxes": right["boxes"]},
    ]:
        assert not passes(wrong, description), wrong


def test_each_frame_of_a_batch_is_judged_by_its_own_rows_and_size():
    def batch(*frames):
        each = list(map(outputs, frames))
        joined = {name: np.concatenate([found[name] for found in each]) for name in each[0]}
        return {**joined, "count": joined["count"][:, None]}

    def faults(found):
        results = compare_case(found, case, FP16_TOLERANCE)
        return " ".join(result.detail for result in results if not result.passed)

    layouts = np.int32([[4800, 6400, 4, 6400, 0], [480, 640, 4, 640, 0], [0, 0, 0, 0, 0]])
    inputs = {"frame": np.zeros((3, 4), "i4"), "frame_layout": layouts}
    case = Case(inputs, batch(ROWS, ROWS[:2], []), detector=PEAKS)
    moved = ROWS + np.array([3, 3, 3, 3, 0, 0])
    assert all(r.passed for r in compare_case(batch(moved, ROWS[:2], []), case, FP16_TOLERANCE))
    assert "frame 1 of" in faults(batch(ROWS, moved[:2], []))
    assert "frame 1 of" in faults(batch(ROWS, ROWS[:2] * [1, 1, 1, 1, 1.049, 1], []))
    assert "frame 1 of" in faults(batch(ROWS, [], ROWS[:2]))
    assert "frame 2 of" in faults(batch(ROWS, ROWS[:2], ROWS[:1]))
    assert "is -1" in faults({**case.outputs, "count": np.array([[3], [2], [-1]])})
    assert "has shape" in faults(batch(ROWS, ROWS[:2]))
