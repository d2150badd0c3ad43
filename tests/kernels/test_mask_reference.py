"""The reference of a mask, against the packages whose steps it stands for."""

from types import SimpleNamespace

import numpy as np
import pytest

from trt_deform.formats.detector import Description

pytestmark = pytest.mark.slow  # for the packages' imports

FRAMES = [(270, 480), (333, 500), (97, 61), (128, 128), (203, 640), (30, 47)]


def noise(frame, cells):
    """White noise, whose masks are all edge."""
    torch, random = pytest.importorskip("torch"), np.random.default_rng(frame)
    corners = np.sort(random.uniform(0, 1, (5, 2, 2)), 1) * frame[::-1] + [[-3], [3]]
    parts = random.normal(size=(5, 8)), random.normal(size=(8, *cells)), corners.reshape(5, 4)
    return [torch.tensor(part, dtype=torch.float32) for part in parts]


def least_iou(steps, parts, frame, theirs, **settings):
    config = Description("yolo", (128, 160), ("a",), masks=steps, **settings)
    ours, theirs = config.masks_of(*(x.numpy() for x in parts), frame), theirs.numpy() > 0
    return ((ours & theirs).sum((1, 2)) / (ours | theirs).sum((1, 2))).min()


@pytest.mark.parametrize("frame", FRAMES)
def test_ultralytics(frame):
    ops = pytest.importorskip("ultralytics.utils.ops")
    coefficients, prototypes, boxes = parts = noise(frame, (32, 40))
    theirs = ops.process_mask_native(prototypes, coefficients, boxes, frame)
    assert least_iou({"crop": True}, parts, frame, theirs, resize="letterbox") > 0.999
    assert least_iou({}, parts, frame, theirs, resize="letterbox") < 0.9
    assert least_iou({"crop": True}, parts, frame, theirs) < 0.9


@pytest.mark.parametrize("frame", FRAMES)
def test_rfdetr(frame):
    torch = pytest.importorskip("torch")
    post = pytest.importorskip("rfdetr.models.postprocess").PostProcess(5)
    coefficients, prototypes, _ = parts = noise(frame, (31, 40))
    outputs = {
        "pred_logits": -torch.arange(5.0).reshape(1, 5, 1),
        "pred_boxes": torch.full((1, 5, 4), 0.5),
        "pred_masks": torch.tensordot(coefficients, prototypes, 1)[None] - 0.7,
    }
    theirs = post(outputs, torch.tensor([frame]))[0]["masks"][:, 0]
    assert least_iou({"bias": -0.7}, parts, frame, theirs) > 0.999
    assert least_iou({}, parts, frame, theirs) < 0.9


@pytest.mark.parametrize("frame", FRAMES)
def test_mask2former(frame):
    torch = pytest.importorskip("torch")
    processor = pytest.importorskip("transformers").Mask2FormerImageProcessor()
    coefficients, prototypes, _ = parts = noise(frame, (32, 40))
    outputs = SimpleNamespace(
        class_queries_logits=torch.tensor([[[4.0 - query, 0] for query in range(5)]]),
        masks_queries_logits=torch.tensordot(coefficients, prototypes, 1)[None],
    )
    (found,) = processor.post_process_instance_segmentation(
        outputs, threshold=0, target_sizes=[frame], return_binary_maps=True
    )
    order = outputs.class_queries_logits[0].softmax(1)[:, 0].topk(5, sorted=False).indices
    parts[0], theirs = coefficients[order], found["segmentation"]
    assert least_iou({"grid": (384, 384), "nearest": True}, parts, frame, theirs) > 0.999
    assert least_iou({}, parts, frame, theirs) < 0.98
