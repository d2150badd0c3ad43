"""A head is taken from the outputs only where they leave one reading."""

import numpy as np
import pytest

from trt_deform import InputError
from trt_deform_export.graph.detector import extras, heads, settings
from trt_deform_export.graph.detector.source import Source

RANDOM = np.random.default_rng(0)
#: The anchors of three strides at 64x64.
SIZE, ANCHORS = (64, 64), 84


def found(outputs, /, **given):
    run = {name: np.asarray(values, np.float32)[None] for name, values in outputs.items()}
    chosen = settings.gather({"mean": 0, "std": 1, "resize": "stretch", **given}, Source())
    head = extras.find([run], chosen, SIZE)
    heads.described(head, chosen.config(SIZE), chosen, [run])
    return head


def centres(count):
    return np.hstack([RANDOM.uniform(8, 56, (count, 2)), RANDOM.uniform(2, 8, (count, 2))])


def corners(count):
    middle, sides = np.split(centres(count), 2, 1)
    return np.hstack([middle - sides / 2, middle + sides / 2])


def labelled(boxes, scores):
    return np.column_stack([boxes, scores, RANDOM.integers(3, size=len(boxes))])


def falling(count):
    return np.linspace(0.9, 0.3, count)


SCORED = np.hstack([centres(50), RANDOM.random((50, 3))])
HEAT, SHIFT = RANDOM.normal(-3, 1, (3, 8, 8)), RANDOM.random((2, 8, 8))
SIDES = RANDOM.uniform(1, 9, (2, 8, 8))
QUERIES = {"logits": RANDOM.normal(-3, 1, (20, 3)), "pred_boxes": centres(20) / 64}
EMPTY = {**QUERIES, "logits": QUERIES["logits"] + [0, 0, 9]}
ANGLES = np.linspace(-0.7, 2.3, 50)
REPEATED = np.column_stack([corners(5).repeat(2, 0), falling(10), np.zeros(10)])


@pytest.mark.parametrize(
    ("outputs", "given", "kind", "order"),
    [
        ({"y": SCORED.T}, {}, "yolo", "y"),
        ({"y": SCORED}, {"classes": "a,b,c"}, "yolo", "y"),
        ({"y": SCORED}, {"classes": "a,b"}, "yolov5", "y"),
        ({"y": SCORED}, {"head": "yolo"}, "yolo", "y"),
        ({"y": labelled(corners(9), falling(9))}, {}, "yolo-end2end", "y"),
        ({"y": np.zeros((300, 6))}, {"head": "yolo-end2end"}, "yolo-end2end", "y"),
        ({"y": REPEATED}, {"iou": 0.7}, "yolo-end2end", "y"),
        ({"h": HEAT, "a": SHIFT, "b": SIDES}, {}, "centernet", "hba"),
        ({"a": SIDES, "b": SHIFT, "h": HEAT}, {}, "centernet", "hab"),
        ({"h": HEAT, "a": SHIFT, "b": SHIFT}, {"outputs": "h,b,a"}, "centernet", "hba"),
        ({**QUERIES, "m": HEAT}, {"outputs": "logits,pred_boxes"}, "detr", QUERIES),
        (EMPTY, {}, "detr-softmax", QUERIES),
    ],
)
def test_one_reading_is_taken(outputs, given, kind, order):
    head = found(outputs, **given)
    assert (head.kind, head.outputs) == (kind, tuple(order))


@pytest.mark.parametrize(
    ("outputs", "given", "message"),
    [
        ({"y": SCORED}, {}, "(?s)several ways.*--head yolo .*3 classes.*--head yolov5 .*2 classes"),
        ({"y": np.zeros((300, 6))}, {}, "several ways|only zeros"),
        ({"y": np.zeros((7, 300))}, {}, "several ways|only zeros"),
        ({"y": np.hstack([corners(50), SCORED[:, 4:]]).T}, {}, "may be corners"),
        ({"y": labelled(corners(9), falling(9)[::-1])}, {}, "not best first"),
        ({"y": labelled(corners(ANCHORS), np.zeros(ANCHORS))}, {}, "each anchor.*no NMS"),
        ({"y": REPEATED}, {"head": "yolo-end2end"}, "--iou 0.7"),
        ({"y": (SCORED / [64, 64, 64, 64, 1, 1, 1]).T}, {}, "each anchor"),
        ({"h": HEAT, "a": SHIFT, "b": SHIFT}, {}, "(?s)--outputs h,a,b.*--outputs h,b,a"),
        ({"h": HEAT, "a": SIDES, "b": SIDES}, {"head": "centernet"}, "several ways"),
        ({**QUERIES, "masks": HEAT}, {}, "(?s)masks does not fit.*--outputs logits,pred_boxes"),
        ({**QUERIES, "road": HEAT}, {}, "(?s)may be a semantic map.*--outputs logits,pred_boxes"),
        ({**QUERIES, "m": np.ones((20, 8, 8))}, {}, "may be its mask(?s:.*)--extras masks=m"),
        ({**QUERIES, "masks": np.ones((20, 8, 4))}, {}, "cannot be the masks"),
        ({**QUERIES, "keypoints": np.full((20, 5, 2), 40)}, {}, "in the boxes' unit"),
        ({**QUERIES, "keypoints": np.ones((20, 10))}, {}, "has 10 numbers for each row"),
        ({**QUERIES, "labels": np.ones(20)}, {}, "has its own labels(?s:.*)other=labels"),
        ({"hm": HEAT, "wh": SIDES, "hm_hp": HEAT}, {}, "cannot be the keypoint_heat"),
        ({"hm": HEAT[:2], "wh": np.ones((4, 8, 8))}, {}, "two for each class"),
        ({"y": np.c_[SCORED, centres(50)].T}, {}, "(?s)not those of a known head.*--extras"),
        (QUERIES, {"extras": "keypoints=5x3"}, "no table whose columns"),
        (QUERIES, {"extras": "masks=lost"}, "no output 'lost'"),
        (QUERIES, {"extras": "masks"}, "no single output"),
        (QUERIES, {"extras": "a=b,a=c"}, "extras cannot be"),
        (QUERIES, {"extras": ["masks"]}, "extras cannot be"),
        ({"y": np.c_[SCORED, ANGLES].T}, {}, "rotated boxes(?s:.*)without --detector"),
        ({"y": np.c_[labelled(centres(50), falling(50)), ANGLES]}, {}, "rotated boxes"),
        ({**QUERIES, "pred_boxes": np.c_[centres(20) / 64, ANGLES[:20]]}, {}, "rotated boxes"),
        ({"hm": HEAT, "wh": SIDES, "ang": HEAT[:1]}, {}, "rotated boxes"),
        ({"out": HEAT, "aux": HEAT}, {}, "semantic map(?s:.*)without --detector"),
        ({"out": RANDOM.integers(5, size=(64, 64))}, {}, "semantic map"),
        (QUERIES, {"classes": "a,b"}, "2 class names.*has 3"),
        (EMPTY, {"classes": "a,b,nothing"}, "3 class names.*has 2"),
    ],
)
def test_anything_else_is_refused(outputs, given, message):
    with pytest.raises(InputError, match=message):
        found(outputs, **given)
