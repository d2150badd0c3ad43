"""The commands that need an engine run on the fakes everywhere, and on the GPU where it is."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.models import MODELS, conv_inputs, convolve, relative_error
from tests.device.onnx_writer import node
from trt_deform import VerificationError, build_engine, cli, verify
from trt_deform.building import builder, verification
from trt_deform.cli import bench
from trt_deform.formats import examples


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert cli.main(list(map(str, arguments))) == status, capsys.readouterr().err
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def test_a_failure_prints_cause_and_remedy_and_nothing_heavy_is_imported():
    arguments = [sys.executable, "-X", "importtime", "-m", "trt_deform", "run", "absent.engine"]
    done = subprocess.run(arguments, cwd=REPOSITORY, capture_output=True, text=True, timeout=60)
    *imports, cause, remedy = done.stderr.splitlines()
    assert done.returncode == 1
    assert cause.startswith("Error: Cannot read the engine absent.engine")
    assert remedy.startswith("Remedy: ")
    modules = {line.split("|")[-1].strip() for line in imports}
    assert "numpy" in modules
    assert not modules & {"torch", "onnx", "tensorrt", "pycuda", "PIL", "trt_deform_export"}


def test_a_missing_workstation_package_names_the_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "trt_deform_export.graph", None)
    assert "pip install '.[graph]'" in command("lower", "m.onnx", status=1)


def test_export_passes_its_options_on(command, monkeypatch):
    calls = []
    loading = SimpleNamespace(export_named=lambda *_, **options: calls.append(options))
    monkeypatch.setitem(sys.modules, "trt_deform_export.loading.command_line", loading)
    command("export", "net:make", "--shapes", "a:1X3,b:1,2", "--dynamic", "0", "--dynamic", "b:0,1")
    assert calls[0]["shapes"] == {"a": (1, 3), "b": (1, 2)}
    assert calls[0]["dynamic"] == {"": [0], "b": [0, 1]}


def test_several_plugin_libraries_leave_the_model_alone(command, monkeypatch, tmp_path):
    calls = []
    (built := tmp_path / "m.engine").touch()
    monkeypatch.setattr(builder, "build_engine", lambda *a, **kw: calls.append((a, kw)) or built)
    command("build", "--plugins", "a.so", "b.so.1", "m.onnx", "--plugins", "c")
    assert calls[0][0][0] == Path("m.onnx")
    assert calls[0][1]["plugins"] == [Path("a.so"), Path("b.so.1"), Path("c")]


def test_verify_takes_outputs_from_a_file(command, monkeypatch):
    calls = []
    monkeypatch.setattr(verification, "verify", lambda *files, **kw: calls.append((files, kw)))
    command("verify", "m.onnx", "--outputs", "y.npz", "--fp16")
    options = {"outputs": Path("y.npz"), "fp16": True, "tolerance": None}
    assert calls == [((Path("m.onnx"),), options)]
    assert "runs no engine" in command("verify", "m.engine", "--outputs", "y.npz", status=1)


def test_running_out_of_memory_is_said_so(command, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("std::bad_alloc")

    monkeypatch.setattr(builder, "build_engine", fail)
    assert "this machine is out of memory.\nRemedy" in command("build", "m.onnx", status=1)


def test_no_command_overwrites_a_file_of_another_kind(command, fake_engine, tmp_path):
    engine, inputs = fake_engine("layers"), tmp_path / "inputs.npz"
    np.savez(inputs, **conv_inputs(2))
    (tmp_path / "annotations.json").write_text('{"images": []}')
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert len(before) == 6
    for file in before:
        for arguments in (
            ["bench", engine, "--json"],
            ["run", engine, inputs, "-o"],
            ["plugins", "-o"],
        ):
            assert "would overwrite" in command(*arguments, file, status=1)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_run_pairs_the_files_of_named_inputs(command, fake_engine, tmp_path):
    runs = [conv_inputs(2, seed=seed) for seed in (1, 2)]
    for name in runs[0]:
        (tmp_path / name).mkdir()
        for index, inputs in enumerate(runs):
            np.save(tmp_path / name / f"{index}.npy", inputs[name])
    folders = [f"{name}={tmp_path / name}" for name in runs[0]]
    command("run", fake_engine("conv"), *folders, "-o", tmp_path / "out")
    for index, inputs in enumerate(runs):
        with np.load(tmp_path / "out" / f"{index}.npy.npz") as saved:
            assert relative_error(saved["y"], convolve(**inputs)) < 1e-5


def test_build_passes_its_options_on(command, monkeypatch):
    calls = []
    monkeypatch.setattr(builder, "build_engine", lambda *_, **kw: calls.append(kw) or REPOSITORY)
    command("build", "m.onnx", "--minShapes=x:1x3", "--max-shapes", "x:4,3", "--workspace", "64")
    assert calls[0]["shapes"] == {"x": ((1, 3), (4, 3), (4, 3))}
    assert calls[0]["workspace"] == 64 << 20


def test_run_reads_npz_and_named_npy(command, engine_of, tmp_path):
    engine, inputs = engine_of("conv"), conv_inputs(2)
    np.savez(tmp_path / "both.npz", **inputs)
    np.save(tmp_path / "a=b.npy", inputs["x"].astype(np.float64))
    np.save(tmp_path / "offset.npy", inputs["offset"])
    assert "y: 2x8x5x6" in command("run", engine, tmp_path / "both.npz", "-o", tmp_path / "y.npz")
    offset = f"offset={tmp_path / 'offset.npy'}"
    command("run", engine, offset, "-o", tmp_path / "y.npy", tmp_path / "a=b.npy")
    assert relative_error(np.load(tmp_path / "y.npy"), convolve(**inputs)) < 1e-5
    with np.load(tmp_path / "y.npz") as saved:
        assert relative_error(saved["y"], convolve(**inputs)) < 1e-5

    both = tmp_path / "both.npz"
    assert "overwrite an input" in command("run", engine, both, "-o", both, status=1)
    assert "No array for x" in command("run", engine, offset, status=1)
    assert "no input 'mask'" in command("run", engine, f"mask={both}", status=1)
    assert "no file absent.npy" in command("run", engine, "absent.npy", status=1)


def test_run_reads_a_folder_of_images(command, engine_of, tmp_path):
    image = pytest.importorskip("PIL.Image")
    folder = tmp_path / "my [é] photos"
    folder.mkdir()
    image.new("RGB", (30, 20), (255, 0, 51)).save(folder / "a.PNG")
    image.new("L", (7, 9), 255).save(folder / "a.bmp")
    (folder / "notes.txt").touch()
    printed = command("run", engine_of("image"), folder, "--mean", "0.5", "-o", tmp_path / "out")
    assert "RGB without alpha, stretched bilinearly to 4x6, scaled to [0, 1], mean [0.5]" in printed
    for name, pixel in [("a.PNG", (-0.5, 0.5, 0.3)), ("a.bmp", (-0.5,) * 3)]:
        with np.load(tmp_path / "out" / f"{name}.npz") as saved:
            np.testing.assert_allclose(saved["y"][0, :, 2, 3], pixel, atol=1e-6)


def test_verify_checks_every_example_that_fits(command, engine_of):
    printed = command("verify", engine_of("layers"))
    assert printed.count("ok     y") == 2
    assert "x 9x8x5x6, offset 9x18x5x6: skipped" in printed
    assert "Tolerance: 0.0001" in printed


def test_verify_builds_an_engine_if_given_none(command, engine_of):
    printed = command("verify", engine_of("conv").with_suffix(".onnx"), "--fp16")
    assert "Tolerance: 0.02\nPassed." in printed


def test_verify_fails_on_a_wrong_engine(command, engine_of, tmp_path):
    """Its side file stays behind, or that would name the cause at once."""
    model = engine_of("layers").with_suffix(".onnx")
    (engine := tmp_path / "bare.engine").write_bytes(engine_of("conv").read_bytes())
    printed = command("verify", engine, model, "--layers", status=1)
    assert "FAILED y" in printed
    assert "An engine built afresh" in printed


def test_verify_names_the_first_layer_that_diverges(engine_of, tmp_path):
    engine = engine_of("layers")
    (tmp_path / "other").mkdir()
    model = MODELS["layers"].write(tmp_path / "other" / "layers.onnx")
    case = MODELS["layers"].case(conv_inputs(2))
    case.layers["second"] *= 1.01
    case.outputs["y"] *= 1.01
    examples.save(model, examples.Examples([case]))
    with pytest.raises(VerificationError, match="number 2 of 2, with the output 'second'"):
        verify(model, engine, layers=True)
    assert verify(model, engine, tolerance=0.02).passed

    examples.save(model, examples.Examples([MODELS["layers"].case(conv_inputs(9))]))
    with pytest.raises(VerificationError, match="Nothing could be checked"):
        verify(model, engine)


def test_bench_tells_int8_layers_in_each_inspectors_words():
    layers = [
        {"Name": "old", "Inputs": [{"Format/Datatype": "Thirty-two wide row major Int8 format"}]},
        {"Name": "new", "Inputs": [{"Datatype": "Float"}, {"Datatype": "Int8"}]},
        {"Name": "frame", "Inputs": [{"Datatype": "UInt8"}], "Outputs": [{"Datatype": "Int8"}]},
        "from trtexec",
    ]
    assert bench.in_int8(layers) == {"old", "new"}


@pytest.mark.gpu
def test_bench_tells_int8_layers_whose_shapes_an_inputs_values_decide(tmp_path):
    def rounded(name):
        return [
            node("QuantizeLinear", [name, "scale", "zero"], [f"{name}_steps"]),
            node("DequantizeLinear", [f"{name}_steps", "scale", "zero"], [f"{name}_rounded"]),
        ]

    graph = [
        node("Slice", ["image", "start", "rows", "axis"], ["top"]),
        *rounded("top"),
        *rounded("weight"),
        node("Conv", ["top_rounded", "weight_rounded"], ["y"], name="narrow", kernel_shape=[1, 1]),
    ]
    inputs = {"image": np.ones((1, 32, 8, 8), np.float32), "rows": np.int32([4])}
    constants = {"start": np.int32([0]), "axis": np.int32([2]), "zero": np.int8(0)}
    constants.update(scale=np.float32(0.1), weight=np.ones((32, 32, 1, 1), np.float32))
    onnx = tmp_path / "m.onnx"
    onnx.write_bytes(onnx_writer.model(graph, inputs, {"y": ("float32", None)}, constants))
    cases = [examples.Case({**inputs, "rows": np.int32([rows])}, {}) for rows in (4, 2, 8)]
    examples.save(onnx, examples.Examples(cases))
    layers = bench.measure(build_engine(onnx), {}, runs=2)["layers"]
    assert any(layer["int8"] and "narrow" in layer["name"] for layer in layers), layers


def test_bench(command, engine_of, tmp_path):
    path = tmp_path / "bench.json"
    printed = command("bench", engine_of("layers"), "--runs", 5, "--sweep", "--json", path)
    report = json.loads(path.read_text())
    assert report["input_values"] == "example"
    assert report["cuda_graph"]
    assert (
        0
        < report["latency_us"]["gpu_arrays"]["median"]
        <= report["latency_us"]["gpu_arrays"]["p99"]
    )
    assert [layer["name"] for layer in report["layers"] if layer["plugin"]] == [
        "first_node",
        "second_node",
    ]
    assert 0 < report["plugin_share"] < 1
    assert [row["block_size"] for row in report["sweep"][:3]] == ["stored", "default", 64]
    assert all("median" in row for row in report["sweep"][:2])
    assert "[TrtDeformConv, block size" in printed

    shapes = "--shapes", "x:1x8x5x6,offset:1x18x5x6"
    report = json.loads(command("bench", engine_of("layers"), *shapes, "--runs", 2, "--json"))
    assert (report["input_values"], report["inputs"]["x"]) == ("random", [1, 8, 5, 6])
