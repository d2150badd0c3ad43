"""YOLO's and VOC's files, after a bad transfer or a slip in an editor."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_deform.detection import labels

from .damage import damaged, mistyped
from .harness import examples, read_or_refused, written

FILES = {
    "data.yaml": "path: .\nval: [images]\nnames: [cat]\nkpt_shape: [1, 3]\nkpt_oks_sigmas: [1]\n",
    "labels/a.txt": "0 0.5 0.5 0.25 0.25 0.5 0.5 2\n0 0.1 0.1 0.2 0.2\n",
    "voc/a.xml": '<?xml version="1.0" encoding="utf-8"?><annotation><filename>a.png</filename>'
    "<size><width>8</width><height>6</height></size><object><name>cat</name><bndbox><xmin>1</xmin>"
    "<ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox></object></annotation>",
}
WORDS = ["-", "e999", "e308", "nan", ",", " ", "\n", "[", "{a: b}", "\0", "..", "/" + "x" * 300]


def spoilt(name):
    typed = mistyped(st.just(FILES[name]), WORDS).map(lambda text: text.encode(errors="replace"))
    return st.tuples(st.just(name), typed | damaged(st.just(FILES[name].encode())))


@pytest.fixture
def read(tmp_path):
    pytest.importorskip("yaml")
    for folder in ("images", "labels", "voc"):
        (tmp_path / folder).mkdir()
    pytest.importorskip("PIL.Image").new("RGB", (8, 6)).save(tmp_path / "images/a.png")

    def call(name, data):
        for other, text in FILES.items():
            written(tmp_path / other, data if other == name else text.encode())
        source = tmp_path / ("voc" if name.endswith("xml") else "data.yaml")
        return read_or_refused(labels.read, source, tmp_path / "images", ("cat",))

    return call


def test_the_undamaged_files_are_read(read):
    found = [read(name, text.encode()).dataset.pictures[0] for name, text in FILES.items()]
    assert [len(picture.boxes) for picture in found] == [2, 2, 1]


@examples(150)
@given(st.sampled_from(list(FILES)).flatmap(spoilt))
def test_a_spoilt_file_is_read_or_refused(read, case):
    found = read(*case)
    for box in found.dataset.pictures[0].boxes if found else ():
        assert box.name in found.dataset.classes and min(*box.bbox[2:], box.area) >= 0
        assert all(map(math.isfinite, [*box.bbox, box.area, *(box.keypoints or ())]))
