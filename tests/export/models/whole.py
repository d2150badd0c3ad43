"""Holding a whole detector's file against its package's boxes, on frames that export never saw."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from skimage import data

from trt_deform import Detector, ExportError
from trt_deform.formats import detector, frames, onnx_file
from trt_deform_export import models
from trt_deform_export.graph.pipeline import run_model

#: Wider than any network of these tests, and narrower.
FRAMES = data.coffee()[:301, :570], data.coffee()[:, 100:513]


def assert_same_boxes(path, frame, boxes, scores, labels):
    """Most packages round the resized image to bytes, which moves scores a little."""
    _assert_same(Detector(path)(frame), boxes, scores, labels)


def assert_batches(path, batch, predict):
    """With FRAMES in one run of the graph. A `batch` of None is dynamic."""
    assert onnx_file.input_shapes(path)["frame"][0] == (batch or -1)
    given = (FRAMES * 2)[: batch or 3]
    outputs = run_model(onnx.load(path), frames.inputs_for(given, detector.read(path)))
    for frame, *rows, (count,) in zip(given, *map(outputs.get, detector.OUTPUTS)):
        found = SimpleNamespace(**{n: x[:count] for n, x in zip(detector.OUTPUTS, rows)})
        _assert_same(found, *predict(frame))


def _assert_same(found, boxes, scores, labels):
    boxes, scores, labels = (np.asarray(part) for part in (boxes, scores, labels))
    best = np.argsort(-scores)
    same = abs(boxes[:, None] - found.boxes).max(2) < 1
    same &= abs(scores[:, None] - found.scores) < 0.005
    same &= labels[:, None] == found.labels
    assert len(scores) >= 10 and abs(len(found.scores) - len(scores)) <= len(scores) / 20
    assert same.any(1)[best[:5]].all() and same.any(1).mean() >= 0.9


def assert_refused(monkeypatch, convert, path, **spoilt):
    """`convert` must write nothing once the framework's module gives these wrong settings."""

    def spoiling(right):
        def wrong(*arguments):
            source = right(*arguments)
            source.fields.update({n: v for n, v in spoilt.items() if not hasattr(source, n)})
            vars(source).update({n: v for n, v in spoilt.items() if hasattr(source, n)})
            return source

        return wrong

    with monkeypatch.context() as patch:
        for name in ("of_model", "of_file"):
            patch.setattr(models, name, spoiling(getattr(models, name)))
        with pytest.raises(ExportError, match=r"differs from \w+'s own prediction"):
            convert()
    assert not path.exists()
