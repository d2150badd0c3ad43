"""`python -m benchmarks.engines` on the fakes, whose times mean nothing."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import engines, gpu, layer_bytes, replay
from tests.device import fake_cuda
from tests.device.models import MODELS, conv_inputs
from trt_deform.building import precision
from trt_deform.formats import examples


def write(folder, name, seed=0, batch=3):
    path = MODELS["conv"].write(folder / f"{name}.onnx")
    examples.save(path, examples.Examples([MODELS["conv"].case(conv_inputs(batch, seed))]))
    return path


@pytest.fixture
def run(fake_gpu, tmp_path, monkeypatch, capsys):
    def allocate(address, size):
        address._obj.value = fake_gpu.allocate(size.value).ctypes.data

    def fill(address, byte, size):
        fake_cuda.array_at(address.value, (size.value,), "u1")[...] = byte

    def nodes(graph, handles, count):
        """What was captured, and a node that launches nothing."""
        count._obj.value = len(fake_gpu.graphs[graph.value]) + 1
        for at in range(len(handles or ())):
            handles[at] = at + 1

    calls = {
        "cuGraphGetNodes": nodes,
        "cuGraphNodeGetType": lambda node, kind: setattr(kind._obj, "value", 5 * (node.value == 1)),
        "cuMemAlloc_v2": allocate,
        "cuMemFree_v2": lambda address: fake_gpu.free(address.value),
        "cuMemsetD8_v2": fill,
        "cuCtxSynchronize": lambda: None,
        "cuEventElapsedTime": lambda time, *_: setattr(time._obj, "value", 1.0),
    }
    vars(fake_gpu).update(calls)
    monkeypatch.setattr(replay, "enter_green_context", lambda sms: sms + 1)
    monkeypatch.setattr(engines, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    for name in ("conv.int8", "conv.lowered", "conv.stock"):
        monkeypatch.setitem(MODELS, name, MODELS["conv"])
    monkeypatch.setattr(engines, "BATCH", 4)  # the most that the fakes take
    write(tmp_path, "conv")

    def run(*arguments):
        engines.main([str(tmp_path), "conv", *arguments])
        return {row["kind"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}

    return run


def test_each_kind_that_has_its_file_is_built_once_and_checked(run, tmp_path, monkeypatch):
    write(tmp_path, "conv.int8", seed=1)
    MODELS["conv"].write(tmp_path / "conv.lowered.onnx")
    MODELS["conv"].write(tmp_path / "conv.stock.onnx")
    build, pin, builds = engines.build_engine, precision.pin_fp32, []

    def watched(*arguments, **options):
        builds.append((precision.pin_fp32 is pin, options.get("tf32", False)))
        assert options["optimization_level"] == 2 and options["shapes"]["x"][0] == 4
        build(*arguments, **options)

    monkeypatch.setattr(engines, "build_engine", watched)
    rows = run("--optimization-level", "2")
    assert list(rows) == ["stock", "plugins", "int8", "lowered"]
    assert builds == [(False, True)] + [(True, False)] * 3
    for row in rows.values():
        assert row["build_seconds"] > 0 and row["error"] < 1e-5 and row["confined"] is None
        assert (row["batch"], row["launches"], row["moved_bytes"]) == (4, 1, 4 * 8 * 5 * 6 * 4)
    assert [layer["bytes"] for layer in rows["plugins"]["layers"]] == [3840, None]
    assert rows["int8"]["gain_over_stock"] == rows["stock"]["us"] / rows["int8"]["us"]
    assert run("--kind", "int8", "--optimization-level", "2")["int8"]["build_seconds"] is None


@pytest.mark.parametrize("change", [{"onnx_sha256": "0" * 64}, {"tensorrt": "TensorRT 8.6.0"}])
def test_an_engine_of_another_model_or_tensorrt_is_built_again(run, tmp_path, change):
    run()
    path = tmp_path / "conv.b4.engine.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    assert run()["plugins"]["build_seconds"] > 0


def test_every_repeat_of_the_example_is_checked(run, monkeypatch):
    def spoilt(*arguments):
        found = replay.replay(*arguments)
        found.outputs["y"][-1] *= 2
        return found

    monkeypatch.setattr(engines, "replay", spoilt)
    assert run()["plugins"]["error"] > 0.3
    with pytest.raises(SystemExit, match="example of 3 images, and cannot be timed on 2"):
        run("--batch", "2")


@pytest.mark.parametrize(
    ("described", "size"),
    [
        ("Row major linear FP32", 2 * 3 * 5 * 7 * 4),
        ("Channel major FP16 format where channel % 8 == 0", 2 * 8 * 5 * 7 * 2),
        ("Thirty-two wide channel vectorized row major Int8 format", 2 * 32 * 5 * 7),
        ("Half", 2 * 3 * 5 * 7 * 2),
        ("N/A due to dynamic shapes", None),
    ],
)
def test_a_layer_moves_its_tensors_with_their_padding_and_its_weights(described, size):
    tensors = [{"Dimensions": [2, 3, 5, 7], "Format/Datatype": described}]
    layer = {"Inputs": tensors, "Outputs": tensors, "Weights": {"Type": "Half", "Count": 9}}
    assert layer_bytes.moved(layer) == (size and 2 * size + 18)
    assert layer_bytes.moved({**layer, "LayerType": "NoOp"}) == 0


def test_the_confined_run_is_checked_by_what_the_timed_launches_wrote(run, monkeypatch):
    confined = run("--sms", "7")["plugins"]["confined"]
    assert confined["sms"] == 8 and confined["error"] < 1e-5
    assert [(layer["plugin"], layer["us"]) for layer in confined["layers"]] == [
        (True, pytest.approx(10)),
        (False, pytest.approx(10)),
    ]
    monkeypatch.setattr(gpu, "_median", lambda work, stream: 1.0)  # which launches nothing
    assert run("--sms", "7")["plugins"]["confined"]["error"] == float("inf")


def test_an_engine_that_does_not_load_on_few_sms_loses_no_other_figure(
    run, tmp_path, monkeypatch, capsys
):
    def refused_in_int8(path, sms, *arguments):
        refusing = SimpleNamespace(deserialize_cuda_engine=lambda plan: None)
        with monkeypatch.context() as patch:
            if sms and path.name == "conv.int8.b3.engine":
                patch.setattr(replay.backend.tensorrt(), "Runtime", lambda _: refusing)
            return replay.replay(path, sms, *arguments)

    write(tmp_path, "conv.int8")
    monkeypatch.setattr(engines, "replay", refused_in_int8)
    with pytest.raises(SystemExit, match=r"conv\.int8\.b3\.engine did not load on 8 SMs"):
        run("--sms", "7", "--kind", "int8", "--kind", "plugins")
    refused, later = map(json.loads, capsys.readouterr().out.splitlines())
    assert refused["build_seconds"] > 0 and refused["error"] < 1e-5 and not refused["confined"]
    assert "did not load" in refused["confined_failure"]
    assert later["confined"]["sms"] == 8 and later["confined_failure"] is None


def test_a_whole_detector_is_timed_and_checked_at_each_size_of_frame(
    run, tmp_path, monkeypatch, capsys
):
    model = MODELS["packed"]
    picture = np.random.default_rng(0).integers(40, 216, (20, 30, 3), np.uint8)
    path = model.write(tmp_path / "packed.onnx")
    examples.save(path, examples.Examples([model.frame_case([picture])]))
    monkeypatch.setattr(engines, "CAMERAS", {"wide": (36, 128), "tall": (90, 60)})
    engines.main([str(tmp_path), "packed", "--frame", "wide", "--frame", "tall", "--sms", "7"])
    wide, tall = map(json.loads, capsys.readouterr().out.splitlines())
    assert (wide["frame"], tall["frame"], tall["build_seconds"]) == ("36x128", "90x60", None)
    errors = [each["error"] for row in (wide, tall) for each in (row, row["confined"])]
    assert np.max(errors) < 0.01
    engines.main([str(tmp_path), "packed", "--frame", "wide", "--batch", "2"])
    row = json.loads(capsys.readouterr().out)
    assert row["batch"] == 2 and row["error"] < 0.01


def test_a_missing_file_is_named_before_anything_is_built(run, tmp_path):
    with pytest.raises(SystemExit, match=r"stock engine needs \S+conv\.stock\.onnx"):
        run("--kind", "plugins", "--kind", "stock")
    assert not list(tmp_path.glob("*.engine"))
