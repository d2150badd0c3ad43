"""The frame and decoding rows of `python -m benchmarks` on the CPU, where times mean nothing."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import gpu, rows
from benchmarks.detector_workloads import CAMERAS, DETECTOR_WORKLOADS
from benchmarks.enlarging import enlarged
from tests.marks import slow
from trt_deform import InputError
from trt_deform.formats import frames
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case
from trt_deform.library import native
from trt_deform.system import driver

from .emulation import GuardedBuffer

QUICK = ("frame-rgb-720p-1", "decode-shown-1")
SINGLE = [name for name in DETECTOR_WORKLOADS if name.endswith("-1")]


@pytest.fixture
def run(emulated, monkeypatch, tmp_path):
    def time_graph(launch, stream, poison, orin):
        poison()
        launch()
        return 1.0

    plans = gpu.GpuNode.plans
    monkeypatch.setattr(gpu.GpuNode, "plans", lambda *given: plans(*given)[:1])
    monkeypatch.setattr(gpu.GpuNode, "buffer", GuardedBuffer)
    monkeypatch.setattr(gpu, "time_graph", time_graph)
    monkeypatch.setattr(native, "load_library", lambda tensorrt: emulated)
    monkeypatch.setattr(benchmarks, "new_stream", lambda: 0)
    monkeypatch.setattr(benchmarks, "enter_green_context", lambda sms: sms)
    monkeypatch.setattr(driver, "require_gpu", lambda: None)
    monkeypatch.setattr(driver, "primary_context", nullcontext)
    monkeypatch.setattr(driver, "device", lambda _: SimpleNamespace(name="CPU"))

    def run(name):
        monkeypatch.setattr(benchmarks, "ROWS", {name: rows.ROWS[name]})
        benchmarks.main(["--sms", "8", "--json", str(tmp_path / "results.json")])
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in SINGLE])
def test_a_row_is_checked_and_reported(run, name, capsys):
    (row,) = run(name)
    assert (row["workload"], row["gpu"], row["fp32"]) == (name, "CPU, 8 SMs", None)
    assert 0 < row["error"] < 1e-3 and name in capsys.readouterr().out


@pytest.mark.parametrize("wrong", range(5))
def test_any_wrong_output_ends_the_run(run, monkeypatch, wrong):
    def expected(folder):
        return [array + (index == wrong) for index, array in enumerate(rows.expected(folder))]

    monkeypatch.setattr(benchmarks, "expected", expected)
    with pytest.raises(SystemExit, match="the timed output has the error"):
        run("decode-shown-1")


def test_the_decoding_rows_are_what_their_names_say():
    shown, crowd = (DETECTOR_WORKLOADS[f"decode-{name}-1"]() for name in ("shown", "crowd"))
    assert shown.expected_all()[3].item() == 100
    assert (crowd.inputs[0][0, 4] > 0.25).all() and 270 < crowd.expected_all()[3].item() < 300


def example(**settings):
    description = Description("detr", (24, 32), ("cell",), packed=True, **settings)
    frame = np.random.default_rng(0).integers(30, 226, (48, 64, 3), np.uint8)
    outputs = {"boxes": np.float32([[[16, 12, 64, 48]]])}
    return Case(frames.inputs_for([frame], description), outputs, detector=description)


def test_an_enlarged_example_gives_the_network_the_same_input():
    small = example(scale=1.0)
    large = enlarged(small, (270, 480))
    before, after = (
        case.detector.preprocess.reference(dict(zip(("frame", "layout"), case.inputs.values())))
        for case in (small, large)
    )
    assert after[1][0, 4:].tolist() == [270, 480] and abs(after[0] - before[0]).max() < 0.2
    assert large.outputs["boxes"].ravel().tolist() == [120, 67.5, 480, 270]


def test_an_example_that_would_change_is_refused():
    with pytest.raises(InputError, match="of its proportions"):
        enlarged(example(resize="letterbox"), CAMERAS["1080p"])
    with pytest.raises(InputError, match="larger frame"):
        enlarged(example(), (10, 10))
    with pytest.raises(InputError, match="Only a whole detector"):
        enlarged(Case({}, {}), CAMERAS["1080p"])
