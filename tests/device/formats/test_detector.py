"""A detector's description, and reading it without the onnx package."""

import pytest

from trt_deform import InputError
from trt_deform.formats import detector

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
        ({"version": 2}, "version 2.*\n.*Upgrade"),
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
