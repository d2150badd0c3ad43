"""A detector's description, and reading it without the onnx package."""

from dataclasses import replace

import numpy as np
import pytest

from trt_deform import InputError
from trt_deform.formats import detector, examples, frames
from trt_deform.formats.examples import Case, Examples

GOOD = detector.Description("yolo", [64, 96], ["cell", "größe"], iou=0.7, fill=114)


def test_it_is_read_from_an_onnx_files_metadata(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], []))
    onnx.save(model, tmp_path / "bare.onnx")
    onnx.helper.set_model_props(model, {"other": "x", detector.KEY: GOOD.to_json()})
    onnx.save(model, tmp_path / "whole.onnx")
    assert detector.read(tmp_path / "bare.onnx") is None
    assert detector.read(tmp_path / "whole.onnx") == GOOD
    assert detector.parse({**GOOD.to_dict(), "later": 1}, "m").size == (64, 96)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "version 4.*\n.*Upgrade"),
        ({"head": ["yolo"]}, "damaged.*head"),
        ({"std": [1, 0, 1]}, "damaged.*std"),
        ({"mean": [0, float("nan"), 0]}, "damaged.*mean"),
        ({"classes": "cell"}, "damaged.*classes"),
        ({"max_frame": [32, 32]}, "not in order"),
    ],
)
def test_a_wrong_one_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        detector.parse({**GOOD.to_dict(), **change}, "m.onnx")


@pytest.mark.parametrize("text", ["", "[]", "3", "{}", '{"version": 1}'])
def test_so_is_other_text(text):
    with pytest.raises(InputError, match=r"m\.onnx is damaged"):
        detector.parse(text, "m.onnx")


def saved_and_loaded(folder, inputs):
    case = Case(inputs, {"count": np.ones((2, 1))}, detector=replace(GOOD, packed=True))
    (folder / "m.onnx").write_bytes(b"any")
    examples.save(folder / "m.onnx", Examples([case]))
    loaded = examples.load(folder / "m.onnx").cases[0].inputs
    assert loaded.keys() == inputs.keys()
    assert all(np.array_equal(loaded[name], array) for name, array in inputs.items())
    with np.load(examples.path_for(folder / "m.onnx")) as archive:
        return [archive[f"0.inputs.{position}"] for position in (0, 1)]


def test_examples_hold_a_packed_batch_as_pictures(tmp_path):
    random = np.random.RandomState(0)
    pictures = [random.randint(256, size=(*size, 3)).astype("u1") for size in ((5, 7), (9, 3))]
    stored = saved_and_loaded(tmp_path, frames.packed(pictures, GOOD.frame_order))
    assert all(np.array_equal(array, picture[None]) for array, picture in zip(stored, pictures))


@pytest.mark.parametrize("layout", [(4, 4, 5, 4, 16), (0, 0, 0, 0, 0), (9, 9, 0, 27, 0)])
def test_examples_keep_other_layouts_as_they_are(tmp_path, layout):
    inputs = frames.packed([np.ones((4, 4, 3), "u1")] * 2, GOOD.frame_order)
    inputs["frame_layout"][1] = layout
    assert saved_and_loaded(tmp_path, inputs)[1].tolist()[1] == list(layout)
