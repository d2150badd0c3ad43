"""`python -m benchmarks.engines` on the fakes, whose times mean nothing."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import engines, gpu, replay
from tests.device import fake_cuda
from tests.device.models import MODELS, conv_inputs
from trt_deform.building import precision
from trt_deform.formats import examples


def write(folder, name, seed=0):
    path = MODELS["conv"].write(folder / f"{name}.onnx")
    examples.save(path, examples.Examples([MODELS["conv"].case(conv_inputs(3, seed))]))
    return path


@pytest.fixture
def run(fake_gpu, tmp_path, monkeypatch, capsys):
    def allocate(address, size):
        address._obj.value = fake_gpu.allocate(size.value).ctypes.data

    def fill(address, byte, size):
        fake_cuda.array_at(address.value, (size.value,), "u1")[...] = byte

    calls = {
        "cuMemAlloc_v2": allocate,
        "cuMemFree_v2": lambda address: fake_gpu.free(address.value),
        "cuMemsetD8_v2": fill,
        "cuCtxSynchronize": lambda: None,
        "cuEventElapsedTime": lambda time, *_: setattr(time._obj, "value", 1.0),
    }
    vars(fake_gpu).update(calls)
    monkeypatch.setattr(replay, "enter_green_context", lambda sms: sms + 1)
    monkeypatch.setattr(engines, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    for name in ("conv.int8", "conv.lowered"):
        monkeypatch.setitem(MODELS, name, MODELS["conv"])
    write(tmp_path, "conv")

    def run(*arguments):
        engines.main([str(tmp_path), "conv", *arguments])
        return {row["engine"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}

    return run


def test_each_kind_that_has_its_file_is_built_once_and_checked(run, tmp_path, monkeypatch):
    write(tmp_path, "conv.int8", seed=1)
    MODELS["conv"].write(tmp_path / "conv.lowered.onnx")
    build, pin, pinned = engines.build_engine, precision.pin_fp32, []

    def watched(*arguments, **options):
        pinned.append(precision.pin_fp32 is pin)
        build(*arguments, **options)

    monkeypatch.setattr(engines, "build_engine", watched)
    rows = run()
    assert list(rows) == [f"conv{kind}.engine" for kind in ("", ".int8", ".lowered", ".unpinned")]
    assert pinned == [True, True, True, False]
    for row in rows.values():
        assert row["build_seconds"] > 0 and row["error"] < 1e-5 and row["confined"] is None
    assert run("--kind", "int8")["conv.int8.engine"]["build_seconds"] is None


def test_an_engine_of_another_model_is_built_again(run, tmp_path):
    run()
    path = tmp_path / "conv.engine.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "onnx_sha256": "0" * 64}))
    assert run()["conv.engine"]["build_seconds"] > 0


def test_the_confined_run_is_checked_by_what_the_timed_launches_wrote(run, monkeypatch):
    confined = run("--sms", "7")["conv.engine"]["confined"]
    assert confined["sms"] == 8 and confined["error"] < 1e-5
    assert [(layer["plugin"], layer["us"]) for layer in confined["layers"]] == [
        (True, pytest.approx(10)),
        (False, pytest.approx(10)),
    ]
    monkeypatch.setattr(gpu, "_median", lambda work, stream: 1.0)  # which launches nothing
    assert run("--sms", "7")["conv.engine"]["confined"]["error"] == float("inf")


def test_an_engine_that_does_not_load_on_few_sms_loses_no_other_figure(
    run, tmp_path, monkeypatch, capsys
):
    def refused_in_int8(path, *arguments):
        refusing = SimpleNamespace(deserialize_cuda_engine=lambda plan: None)
        with monkeypatch.context() as patch:
            if path.name == "conv.int8.engine":
                patch.setattr(replay.backend.tensorrt(), "Runtime", lambda _: refusing)
            return replay.replay(path, *arguments)

    write(tmp_path, "conv.int8")
    monkeypatch.setattr(engines, "replay", refused_in_int8)
    with pytest.raises(SystemExit, match=r"conv\.int8\.engine did not load on 8 SMs"):
        run("--sms", "7", "--kind", "int8", "--kind", "plugins")
    refused, later = map(json.loads, capsys.readouterr().out.splitlines())
    assert refused["build_seconds"] > 0 and refused["error"] < 1e-5 and not refused["confined"]
    assert "did not load" in refused["confined_failure"]
    assert later["confined"]["sms"] == 8 and later["confined_failure"] is None


def test_a_whole_detector_is_timed_and_checked_at_each_size_of_frame(
    run, tmp_path, monkeypatch, capsys
):
    model, timed, measure = MODELS["packed"], [], engines.bench.measure
    picture = np.random.default_rng(0).integers(40, 216, (20, 30, 3), np.uint8)
    path = model.write(tmp_path / "packed.onnx")
    examples.save(path, examples.Examples([model.frame_case([picture])]))

    def watched(*arguments, **options):
        timed.append(measure(*arguments, **options))
        return timed[-1]

    monkeypatch.setattr(engines.bench, "measure", watched)
    monkeypatch.setattr(engines, "CAMERAS", {"wide": (36, 128), "tall": (90, 60)})
    engines.main([str(tmp_path), "packed", "--frame", "wide", "--frame", "tall", "--sms", "7"])
    wide, tall = map(json.loads, capsys.readouterr().out.splitlines())
    assert (wide["frame"], tall["frame"], tall["build_seconds"]) == ("36x128", "90x60", None)
    assert [report["frames"] for report in timed] == [[1, 36, 128, 3], [1, 90, 60, 3]]
    errors = [each["error"] for row in (wide, tall) for each in (row, row["confined"])]
    assert np.max(errors) < 0.01


def test_a_missing_file_is_named_before_anything_is_built(run, tmp_path):
    with pytest.raises(SystemExit, match=r"unpinned engine needs \S+conv\.lowered\.onnx"):
        run("--kind", "plugins", "--kind", "unpinned")
    assert not list(tmp_path.glob("*.engine"))
