"""The detections that `eval` measures: a model's, or those that `run` saved."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from trt_deform.errors import InputError
from trt_deform.formats import coco
from trt_deform.formats.coco import Dataset, Picture
from trt_deform.formats.shapes import spell

from . import locating, metric, pairing
from .detections import Detections
from .detector import Detector


class Saved:
    """A file of detections, which stands in for the model that found them."""

    description = None

    def __init__(self, path: Path) -> None:
        self.path, self._found = path, coco.read(path)
        if not self._found.detections:
            raise InputError(
                f"{path} holds annotations, and not the detections that `trt-deform run` saves.",
                "Name the model first, then the images, and then the labels.",
            )
        self.classes: Sequence[str] = tuple(self._found.classes)
        self.least_score = self._found.threshold or 0

    def detect(self, paths: Sequence[Path], listed: Sequence[Picture]) -> Dataset:
        folder = Path(os.path.commonpath([os.path.abspath(path.parent) for path in paths]))
        files = locating.search([[p.file_name] for p in self._found.pictures], folder)
        saved = {(file, p.frame or 0): p for file, p in zip(files, self._found.pictures)}
        names, pictures = dict(zip(self._found.classes, self.classes)), []
        for path, labelled in zip(paths, listed):
            found = saved.get((Path(os.path.abspath(path)), labelled.frame or 0))
            if not (found and found.size):
                raise InputError(f"{self.path} has no entry for {path}.", "Run on all the images.")
            if labelled.size not in (None, found.size):
                raise InputError(
                    f"{path} was run at {spell(found.size)} pixels, and labelled at "
                    f"{spell(labelled.size or ())}.",
                    "Name the model itself, which is given an image as it was labelled.",
                )
            boxes = [box._replace(name=names[box.name]) for box in found.boxes]
            pictures.append(replace(found, boxes=boxes))
        return replace(self._found, pictures=pictures, classes=list(self.classes))


def detect(
    detector: Detector | Saved, paths: Sequence[Path], listed: Sequence[Picture], parts: bool = True
) -> Dataset:
    """The detections in each file, with a progress bar. `listed` has its page and its size.

    Without `parts`, masks and keypoints may be left out.
    """
    metric.library("pycocotools.cocoeval")  # before the wait, not after it
    if isinstance(detector, Saved):
        return detector.detect(paths, listed)
    # A model that drops the boxes of empty masks needs its masks for the boxes too.
    if not parts and (steps := detector.description and detector.description.masks):
        detector.with_masks = steps.drop_empty
    interval = 0.1 if sys.stderr.isatty() else 15
    bar = metric.library("tqdm").tqdm(
        desc=detector.path.name, total=len(paths), unit="image", mininterval=interval
    )
    pictures, entries = [], list(zip(paths, listed))
    with bar:
        for start in range(0, len(entries), detector.batch):
            batch, frames = entries[start : start + detector.batch], []
            for path, picture in batch:
                frame = pairing.frame_of(path, picture)
                frames.append(detector.prepare(detector.ordered(frame), str(path)))
                pictures.append(Picture(str(path), frame.shape[:2], [], picture.frame))
            for picture, found in zip(pictures[start:], detector(frames)):
                picture.boxes = _boxes(found, parts)
            bar.update(len(batch))
    seen = (box.name for picture in pictures for box in picture.boxes)
    classes = list(dict.fromkeys([*detector.classes, *seen]))
    return Dataset(pictures, classes, detections=True, threshold=detector.least_score)


def _boxes(found: Detections, parts: bool) -> list[coco.Box]:
    boxes = coco.boxes_of(found.boxes.tolist(), found.scores.tolist(), found.names)
    fields = (found.coco_fields(index) if parts else {} for index in range(len(found)))
    return [
        box._replace(mask=each.get("segmentation"), keypoints=each.get("keypoints"))
        for box, each in zip(boxes, fields)
    ]
