"""Other projects' plugin libraries: loaded when named, and named when missing."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.data import REPOSITORY
from tests.device import onnx_writer
from tests.device.building.test_build import trt  # noqa: F401
from trt_deform import BuildError, InputError, PluginError, build_engine
from trt_deform.formats import engine_file, examples
from trt_deform.system import toolchain

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def model(folder, op, **options):
    graph = [onnx_writer.node(op, ["x"], ["y"], **options)]
    (folder / "m.onnx").write_bytes(onnx_writer.model(graph, {"x": X}, {"y": X}))
    examples.save(folder / "m.onnx", examples.Examples([examples.Case({"x": X}, {"y": X})]))
    return folder / "m.onnx"


def test_a_missing_plugin_is_named(tmp_path):
    with pytest.raises(BuildError, match="no op or plugin named OtherCopy") as caught:
        build_engine(model(tmp_path, "OtherCopy"))
    assert "--plugins" in caught.value.remedy


def test_a_wrong_library_is_named(tmp_path):
    onnx = model(tmp_path, "Relu")
    with pytest.raises(InputError, match=r"no plugin library .*absent\.so"):
        build_engine(onnx, plugins=[tmp_path / "absent.so"])
    with pytest.raises(InputError, match="must be paths"):
        build_engine(onnx, plugins=5)
    with pytest.raises(PluginError, match=r"m\.onnx does not load"):
        build_engine(onnx, plugins=onnx)
    assert not (tmp_path / "m.engine").exists()


def test_a_library_is_loaded_once_and_recorded(tmp_path, monkeypatch, capfd):
    source = '#include <unistd.h>\nint initLibNvInferPlugins() { return write(1, "called", 6); }'
    monkeypatch.chdir(tmp_path)
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "own.so"], input=source.encode(), check=True
    )
    engine = build_engine(model(tmp_path, "Relu"), plugins=["own.so", "./own.so"])
    assert capfd.readouterr().out.count("called") == 1
    assert engine_file.read_record(engine).plugins[0] == str(tmp_path / "own.so")


@pytest.mark.gpu
def test_an_engine_with_another_projects_plugin(tmp_path, trt):  # noqa: F811
    headers = os.environ.get("TENSORRT_INCLUDE_DIR")
    if not headers or not hasattr(trt, "IPluginV2"):
        pytest.skip("needs TENSORRT_INCLUDE_DIR, and a TensorRT with IPluginV2")
    library, source = tmp_path / "other copy.so", Path(__file__).with_name("copy_plugin.cpp")
    command = [
        toolchain.find_nvcc().path,
        "-shared",
        "-Xcompiler=-fPIC",
        "-w",
        f"-I{headers}",
        source,
    ]
    subprocess.run([*command, "-o", tmp_path / "copy.so"], check=True)
    (tmp_path / "copy.so").rename(library)
    onnx, engine = model(tmp_path, "OtherCopy"), tmp_path / "m.engine"

    def run(*arguments):
        command = [sys.executable, "-m", "trt_deform", *map(str, arguments)]
        return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)

    for arguments in (["build", onnx], ["verify", onnx, engine], ["bench", engine, "--runs=2"]):
        result = run(*arguments, "--plugins", library)
        assert result.returncode == 0, result.stderr
    refusal = run("verify", onnx, engine).stderr
    assert "needs a plugin that is not loaded" in refusal
    assert f"--plugins '{library}'" in refusal
