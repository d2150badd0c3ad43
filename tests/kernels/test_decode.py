"""The decoding kernels against the reference, and the reference against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.detector_workloads import yolo
from trt_deform import reference

from .detector_cases import DECODINGS, chain, head, of_heat, random_head


def expected(case):
    return reference.compute(case.op, case.inputs, case.attributes)


def check(node, case, plan=None):
    node.run(plan)
    (boxes, scores, *whole), right = node.read_all(), expected(case)
    for name, ours, theirs in zip(("labels", "count", "rows"), whole, right[2:]):
        np.testing.assert_array_equal(ours, theirs, name)
    np.testing.assert_allclose(scores, right[1], rtol=1e-5)
    np.testing.assert_allclose(boxes, right[0], rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("name", DECODINGS)
def test_hard_outputs_with_every_block_size(node_of, name):
    case = DECODINGS[name]()
    node = node_of(case)
    assert len(node.plans()) == 5
    for plan in node.plans():
        check(node, case, plan)


@pytest.mark.parametrize("seed", range(70))
def test_every_head(node_of, seed):
    case = random_head(seed)
    node = node_of(case, hwc8=seed % 3 > 0)
    check(node, case, node.plans()[seed % 5])


def test_a_launch_needs_no_clean_workspace(node_of):
    node = node_of(head("yolo", threshold=0.9))
    first = node.run()
    node.enqueue()
    assert first.any() and np.array_equal(node.read(), first)


def test_a_full_sized_yolo(node_of):
    case = yolo(2)
    check(node_of(case), case)
    assert expected(case)[3].tolist() == [[300], [300]]


@pytest.mark.parametrize(
    "change", [{"iou": 0.4}, {"threshold": 0.95}, {"clip": 1}, {"masked": 1}, {"logits": 1}]
)
def test_a_wrong_result_is_seen(node_of, change):
    case = head("yolo", iou=0.2)
    with pytest.raises(AssertionError):
        check(node_of(case), replace(case, attributes={**case.attributes, **change}))


def test_the_reference_is_exact_in_a_crowd_and_on_a_chain():
    assert expected(yolo(1, 150, 2100, 80, 14, threshold=0.25))[3].item() == 150
    *_, count, rows = expected(chain(2500))
    assert rows[0, : int(count.item())].tolist() == list(range(0, 2500, 2))
    assert expected(DECODINGS["empty slots"]())[3].ravel().tolist()[:2] == [0, -1]


@pytest.mark.parametrize(
    ("level", "peaks"),
    [
        ([0, 1], [0]),
        ([3, 7], [3]),
        ([5, 8], [5]),
        ([6, 11], [6]),
        ([3, 4], [3, 4]),  # at opposite edges
        ([0, 2], [0, 2]),
        ([1, 2, 5, 6], [1, 2, 5, 6]),
    ],
)
def test_two_level_neighbours_are_one_object(node_of, level, peaks):
    heat = np.zeros((1, 3, 4))
    heat.flat[level] = 0.75
    node = node_of(case := of_heat(heat))
    check(node, case)
    assert node.read(4)[0, : node.read(3).item()].tolist() == peaks


@pytest.mark.parametrize("kind", ["yolo", "yolov5", "detr", "detr-softmax", "centernet"])
def test_the_reference_matches_torchvision(kind):
    torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
    options = {"logits": int(not kind.startswith("yolo")), "threshold": 0.3, "iou": 0.3}
    parts = {"centernet": 3, "yolo": 1, "yolov5": 1}.get(kind, 2)
    case = head(kind, batch=1, cells=(9, 11), placed=False, parts=parts, **options)
    case.inputs[0] += np.random.default_rng(0).normal(0, 1e-3, case.inputs[0].shape)  # no ties
    first, *others = (torch.tensor(x[0], dtype=torch.float64) for x in case.inputs)
    if kind == "centernet":
        peaks = first.sigmoid() * (torch.max_pool2d(first, 3, 1, 1) == first)
        cells = torch.stack(torch.meshgrid(torch.arange(11), torch.arange(9), indexing="xy"))
        boxes = torch.cat([cells + others[1], others[0]]).flatten(1).T / torch.tensor([11, 9] * 2)
        scores = peaks.flatten(1).T
    elif parts == 2:
        boxes, scores = others[0], first.sigmoid() if kind == "detr" else first.softmax(1)[:, :-1]
    else:
        boxes, scores = (
            first[:, :4],
            first[:, 4:] if kind == "yolo" else first[:, 4:5] * first[:, 5:],
        )
    if kind not in ("detr", "centernet"):
        scores = scores * (scores == scores.amax(1, True))
    rows, labels = (scores > 0.3).nonzero().T
    boxes = ops.box_convert(boxes, "cxcywh", "xyxy") * (torch.tensor([56, 40] * 2) if others else 1)
    kept = ops.batched_nms(boxes[rows], scores[rows, labels], labels, 0.3)[:20]
    theirs = boxes[rows[kept]], scores[rows, labels][kept], labels[kept], [len(kept)], rows[kept]
    assert 5 < len(kept) < len(rows)
    for ours, right in zip(expected(case), theirs):
        np.testing.assert_allclose(ours[0, : len(right)], right, atol=1e-5)
