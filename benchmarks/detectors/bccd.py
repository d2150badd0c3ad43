"""The BCCD images and labels, in COCO's format, as both detectors take them."""

from __future__ import annotations

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trt_deform.formats.images import IMAGENET, Preprocessing

CLASSES = ("RBC", "WBC", "Platelets")
HEIGHT, WIDTH = 240, 320
#: The settings that make either network a whole detector, with the boxes of decoding.py.
DETECTOR = {
    "classes": CLASSES,
    "mean": IMAGENET[0],
    "std": IMAGENET[1],
    "resize": "stretch",
    "clip": False,
}


@dataclass(frozen=True)
class Boxes:
    """The objects of one image."""

    #: [n, 4] as (centre x, centre y, width, height), in units of the image's width and height.
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    scores: NDArray[np.float32]


def load_image(path: Path) -> NDArray[np.float32]:
    """[1, 3, HEIGHT, WIDTH], as `trt-deform run --imagenet` reads it."""
    shape = (1, 3, HEIGHT, WIDTH)
    return Preprocessing(*IMAGENET).load(path, shape, np.dtype(np.float32)).copy()


def load_frame(path: Path) -> NDArray[np.uint8]:
    """[height, width, 3], in RGB."""
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def read_labels(annotations: Path) -> dict[str, Boxes]:
    """By file name, in the order of the names."""
    coco = json.loads(annotations.read_bytes())
    classes = {kind["id"]: CLASSES.index(kind["name"]) for kind in coco["categories"]}
    labels = {}
    for image in sorted(coco["images"], key=lambda image: image["file_name"]):
        found = [entry for entry in coco["annotations"] if entry["image_id"] == image["id"]]
        boxes = np.array([entry["bbox"] for entry in found], np.float32).reshape(-1, 4)
        boxes[:, :2] += boxes[:, 2:] / 2
        boxes /= [image["width"], image["height"]] * 2
        kinds = np.array([classes[entry["category_id"]] for entry in found], np.int64)
        labels[image["file_name"]] = Boxes(boxes, kinds, np.ones(len(found), np.float32))
    return labels


def average_precision(annotations: Path, detections: Sequence[Boxes]) -> tuple[float, float]:
    """COCO's mAP and AP50. `detections` has every image's, in the order of the file names."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(annotations))
        ids = {kind["name"]: kind["id"] for kind in truth.cats.values()}
        images = sorted(truth.imgs.values(), key=lambda image: image["file_name"])
        if len(images) != len(detections):
            raise ValueError(f"{annotations} has {len(images)} images, not {len(detections)}")
        rows = []
        for image, found in zip(images, detections):
            boxes = found.boxes * ([image["width"], image["height"]] * 2)
            boxes[:, :2] -= boxes[:, 2:] / 2
            rows += [
                [image["id"], *box, score, ids[CLASSES[label]]]
                for box, score, label in zip(boxes, found.scores, found.labels)
            ]
        evaluation = COCOeval(truth, truth.loadRes(np.array(rows)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0]), float(evaluation.stats[1])
