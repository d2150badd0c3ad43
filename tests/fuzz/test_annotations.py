"""COCO's JSON, as labelling tools, scripts and editors leave it."""

import json
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trt_deform.formats import coco

from .damage import damaged, json_values, misedited
from .harness import examples, read_or_refused, written

BOX = {"id": 1, "image_id": 1, "category_id": 2, "bbox": [1, 2, 3.5, 4], "area": 14, "iscrowd": 0}
LABELS = {
    "images": [{"id": 1, "file_name": "a.jpg", "height": 48, "width": 64, "frame": 0}],
    "categories": [{"id": 2, "name": "cat"}],
    "annotations": [BOX, {"image_id": "1", "category_id": 2, "segmentation": [[0, 0, 4, 0, 4, 3]]}],
}
DETECTIONS = {
    **LABELS,
    "info": {"description": "trt-deform detections", "version": 2, "threshold": 0.1},
    "annotations": [{**BOX, "score": 0.5}],
}
documents = st.sampled_from([LABELS, DETECTIONS])


def encoded(document):
    return json.dumps(document).encode()


def read(folder, data):
    """Whatever is read must be usable: finite numbers, and names that can be printed."""
    found = read_or_refused(coco.read, written(folder / "labels.json", data))
    for picture in found.pictures if found else ():
        assert math.isfinite(found.threshold or 0)
        for box in picture.boxes:
            assert box.name in found.classes and min(*box.bbox[2:], box.area) >= 0
            assert all(map(math.isfinite, [*box.bbox, box.area, box.score or 0]))
    return found


def test_the_undamaged_files_are_read(tmp_path):
    assert [read(tmp_path, encoded(d)).detections for d in (LABELS, DETECTIONS)] == [False, True]


@examples(100)
@given(damaged(documents.map(encoded)))
def test_a_damaged_file_is_read_or_refused(tmp_path, data):
    read(tmp_path, data)


def with_box(**changes):
    return {**DETECTIONS, "annotations": [{**BOX, "score": 0.5, **changes}]}


@examples(200)
@given(documents.flatmap(misedited) | json_values)
@example({**DETECTIONS, "info": {**DETECTIONS["info"], "threshold": math.nan}})
@example(with_box(area=math.inf))
@example(with_box(score=math.nan))
@example(with_box(bbox=[-1e308, 0, -1e308, 1]))
def test_a_misedited_file_is_read_or_refused(tmp_path, document):
    read(tmp_path, encoded(document))


CLASSES = ["cat", "traffic light", "猫"]
eighths = st.integers(0, 8000).map(lambda count: count / 8)  # which the writer's rounding keeps
boxes = st.builds(
    lambda name, bbox, score: coco.Box(name, bbox, bbox[2] * bbox[3], score=score / 64),
    st.sampled_from(CLASSES),
    st.tuples(eighths, eighths, st.integers(0, 999), st.integers(0, 999)),
    st.integers(0, 64),
)
sizes = st.tuples(st.integers(1, 9999), st.integers(1, 9999))
pictures = st.builds(coco.Picture, st.text(min_size=1), sizes, st.lists(boxes, max_size=3))


@examples(20)
@given(st.lists(pictures, min_size=1, max_size=3))
def test_written_detections_are_read_back_as_pycocotools_reads_them(tmp_path, listed):
    theirs = pytest.importorskip("pycocotools.coco")
    path, dataset = tmp_path / "found.json", coco.Dataset(listed, CLASSES, True, 0.25)
    coco.write_detections(path, dataset)
    assert coco.read(path) == dataset
    index = theirs.COCO(path)
    for picture, (number, image) in zip(listed, index.imgs.items()):
        assert (image["file_name"], (image["height"], image["width"])) == (
            picture.file_name,
            picture.size,
        )
        found = [
            (index.cats[a["category_id"]]["name"], *a["bbox"]) for a in index.imgToAnns[number]
        ]
        assert found == [(box.name, *box.bbox) for box in picture.boxes]
