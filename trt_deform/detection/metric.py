"""COCO's mean average precision, by pycocotools."""

from __future__ import annotations

import io
from contextlib import redirect_stdout
from types import ModuleType
from typing import TYPE_CHECKING, Any, Iterator, Sequence

import numpy as np

from trt_deform.formats.coco import Box
from trt_deform.system import packages

if TYPE_CHECKING:
    from pycocotools.coco import COCO

#: COCO counts this many detections of each class in an image, by what it compares.
COCO_LIMITS = {"bbox": 100, "segm": 100, "keypoints": 20}
_SIZES = ("small", "medium", "large")


def library(module: str) -> ModuleType:
    return packages.optional(
        module,
        "Run `pip install '.[eval]'` in trt-deform's repository; docs/detection.md has more.",
    )


class Scores:
    """Each image's `found` boxes against its `true` ones. A figure with no true box is None.

    `kind` is what they are compared by, in pycocotools' words. The keypoints of a box are [P, 3],
    and `sigmas` says how closely each can be labelled.
    """

    def __init__(
        self,
        true: Sequence[Sequence[Box]],
        found: Sequence[Sequence[Box]],
        classes: Sequence[str],
        limit: int | None = None,
        kind: str = "bbox",
        sigmas: Sequence[float] = (),
    ) -> None:
        self._kind, self._sigmas = kind, np.array(sigmas)
        self._ids = {name: number for number, name in enumerate(classes)}
        self._true, self._found = (
            [(n, box) for n, boxes in enumerate(side) for box in boxes if box.name in self._ids]
            for side in (true, found)
        )
        with redirect_stdout(io.StringIO()):
            sides = (self._indexed(side, len(true)) for side in (self._true, self._found))
            self._result = library("pycocotools.cocoeval").COCOeval(*sides, "bbox")
            # Made for boxes, so that each kind has the same three ranges of size.
            params = self._result.params
            params.iouType, params.kpt_oks_sigmas = kind, self._sigmas
            params.maxDets = [limit or COCO_LIMITS[kind]]
            self._result.evaluate()
            self._result.accumulate()

    def _indexed(self, boxes: Sequence[tuple[int, Box]], images: int) -> COCO:
        indexed = library("pycocotools.coco").COCO()
        indexed.dataset = {
            "images": [{"id": n, "height": 0, "width": 0} for n in range(images)],
            "categories": [{"id": number} for number in self._ids.values()],
            "annotations": [
                {
                    "id": number,
                    "image_id": image,
                    "category_id": self._ids[box.name],
                    "bbox": list(box.bbox),
                    "area": box.area,
                    "iscrowd": int(box.crowd),
                    "score": box.score,
                    **self._part(box),
                }
                for number, (image, box) in enumerate(boxes, 1)  # it takes 0 for no match
            ],
        }
        indexed.createIndex()
        return indexed

    def _part(self, box: Box) -> dict[str, Any]:
        if self._kind != "keypoints":
            return {"segmentation": box.mask}
        points = box.keypoints if len(box.keypoints) else np.zeros((len(self._sigmas), 3))
        return {"keypoints": points.ravel(), "num_keypoints": np.count_nonzero(points[:, 2] > 0)}

    def figures(self, name: str | None = None) -> dict[str, float | None]:
        """Of one class, or of all."""
        chosen = slice(None) if name is None else self._ids[name]
        # [IoU from 0.5 to 0.95, recall, (class), size]
        precision = self._result.eval["precision"][:, :, chosen, :, 0]
        parts = {
            "map": precision[..., 0],
            "map50": precision[0, ..., 0],
            "map75": precision[5, ..., 0],
            **{f"map_{size}": precision[..., at] for at, size in enumerate(_SIZES, 1)},
            "recall": self._result.eval["recall"][:, chosen, 0, 0],
        }
        return {key: mean(part[part > -1]) for key, part in parts.items()}

    def pairs(self) -> Iterator[tuple[Box, Box]]:
        """Each true box that a found one of its class overlaps by half or more, with that one."""
        for image in self._result.evalImgs:
            if image and image["aRng"] == self._result.params.areaRng[0]:
                for true, found in zip(image["gtIds"], image["gtMatches"][0]):
                    if found:
                        yield self._true[true - 1][1], self._found[int(found) - 1][1]


def usual_sigmas(count: int) -> list[float]:
    """COCO's for its 17 keypoints of a person; for others 1 / count, as ultralytics takes."""
    people = library("pycocotools.cocoeval").Params("keypoints").kpt_oks_sigmas
    return list(people) if count == len(people) else [1 / count] * count


def mean(values: Sequence[float] | np.ndarray) -> float | None:
    return round(float(np.mean(values)), 6) if len(values) else None


def overlap(first: Box, second: Box) -> float:
    return float(overlaps(np.array([first.bbox], float), np.array([second.bbox], float))[0, 0])


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each pair of COCO's boxes, [N, 4] and [M, 4], as [N, M]."""
    return np.asarray(library("pycocotools.mask").iou(first, second, [0] * len(second)))
