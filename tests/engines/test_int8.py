"""Files with Q/DQ nodes in real engines, against what onnxruntime computed from them."""

import pytest

from benchmarks import checks
from benchmarks.detectors import accuracy, bccd, decoding
from tests.data import BCCD
from trt_deform import Detector, Engine, verify
from trt_deform.cli import bench
from trt_deform.formats import examples

from .layer_types import TIMED, after_the_frame
from .test_models import build

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "fp16"), [("layers.int8", False), ("layers.int8", True), ("layers.int8_fp16", False)]
)
def test_the_quantized_layers_run_in_int8_and_pass_verify(exported, name, fp16, tmp_path):
    path = build(exported(name), tmp_path / "m.engine", fp16)
    assert verify(exported(name), path).passed
    quantized = [
        layer["name"] for layer in bench.measure(path, {}, runs=2)["layers"] if layer["int8"]
    ]
    for layer in ("stem", "block/conv1", "block/conv10", "neck", "head"):
        assert any(f"/{layer}/Conv" in each for each in quantized), quantized


@pytest.mark.parametrize("path", ["", "wmma"])
def test_int8_plugins_between_convolutions_need_no_reformat(exported, path, tmp_path, monkeypatch):
    """The second path is Xavier's, in FP16."""
    monkeypatch.setenv("TRT_DEFORM_FORCE_PATH", path)
    engine = build(exported("neck.int8"), tmp_path / "m.engine", True, **TIMED)
    assert verify(exported("neck.int8"), engine).passed
    report = bench.measure(engine, {}, runs=2)
    assert {plan["kernel"].split()[0] for plan in report["plans"]} == {path or "imma"}
    layers = report["layers"]
    first, *_, last = (i for i, layer in enumerate(layers) if layer["int8"])
    inner = [layer for layer in layers[first : last + 1] if layer["plugin"] or layer["us"] > 0.5]
    assert len(inner) == 6 and all(layer["int8"] for layer in inner), layers


def test_attention_takes_int8_values(exported, tmp_path):
    engine = build(exported("encoder.int8"), tmp_path / "m.engine", True)
    assert verify(exported("encoder.int8"), engine).passed
    layers = bench.measure(engine, {}, runs=2)["layers"]
    assert [layer["int8"] for layer in layers if layer["plugin"]] == [True]


@pytest.mark.parametrize("name", decoding.DECODERS)
def test_a_trained_detector_loses_less_than_a_point(exported, name, tmp_path, record_property):
    onnx, raw = exported(f"{name}.int8"), examples.load(exported(f"{name}_raw")).cases
    if not BCCD.exists():
        pytest.skip(f"needs the labels in {BCCD}")
    path = build(onnx, tmp_path / "m.engine", True)
    with Detector(path) as detector:
        found = accuracy.mean_precision(detector, BCCD)
    theirs = [decoding.DECODERS[name](case.outputs) for case in raw]
    wanted = bccd.average_precision(BCCD / "val.json", theirs)[0]
    record_property(f"mAP of {name} in INT8", found)
    assert found >= wanted - 0.01
    assert verify(onnx, path).passed
    layers = bench.measure(path, {}, runs=2)["layers"]
    assert sum(layer["int8"] for layer in layers) >= {"centernet": 10, "rtdetr": 20}[name], layers
    saved = examples.load(onnx)
    with Engine(path) as engine:
        runs = [engine(case.inputs) for case in saved.cases]
    assert checks.report(saved.cases, runs, saved.tolerance)
    first = after_the_frame(path)
    assert "conv" in first["LayerType"].lower(), str(first)
