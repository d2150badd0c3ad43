"""The examples in jetson/. Programs that only a board has are stood in for."""

import configparser
import importlib.util
from pathlib import Path

import pytest


def test_a_failed_jetpack4_build_keeps_the_old_engine(shell, tmp_path):
    onnx, engine = tmp_path / "my model.onnx", tmp_path / "my model.engine"
    onnx.touch()
    shell.environment["BUILD_DIR"] = str(tmp_path / "build")
    shell.stub("cmake", "touch libtrt_deform.so")
    shell.stub("trtexec", 'echo plan > "${2#*=}"')
    assert shell.run("jetpack4/build.sh", onnx, "--fp16").returncode == 0
    assert {f"--plugins={tmp_path}/libtrt_deform.so", "--fp16"} <= set(shell.calls("trtexec")[0])
    shell.stub("trtexec", 'echo half > "${2#*=}"; exit 1')
    assert shell.run("jetpack4/build.sh", onnx).returncode == 1
    assert [path.read_text() for path in tmp_path.glob(f"{engine.name}*")] == ["plan\n"]


def test_jetpack4_builds_no_fp16_engine_of_a_model_with_fp32_marks(shell, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\0\x1a\x08fp32/Add\xff")
    shell.environment["BUILD_DIR"] = str(tmp_path / "build")
    shell.stub("cmake", "touch libtrt_deform.so")
    shell.stub("trtexec", 'echo plan > "${2#*=}"')
    refused = shell.run("jetpack4/build.sh", tmp_path / "m.onnx", "--fp16")
    assert refused.returncode == 1 and "must stay FP32" in refused.stderr
    assert not shell.calls("trtexec")
    assert shell.run("jetpack4/build.sh", tmp_path / "m.onnx").returncode == 0


@pytest.fixture
def demo(shell, tmp_path):
    folder = tmp_path / "demo"
    folder.mkdir()
    (folder / "resnet18_dcn.engine").write_text("plan")
    shell.stub("trt-deform", 'touch "$3"')
    return folder


def test_deepstream_is_given_the_engine_and_the_library(shell, demo):
    shell.stub("gst-launch-1.0")
    assert shell.run("deepstream/run.sh", demo, __file__).returncode == 0
    assert f"config-file-path={demo}/nvinfer.txt" in shell.calls("gst-launch-1.0")[0]
    config = configparser.ConfigParser()
    config.read(demo / "nvinfer.txt")
    for key in ("model-engine-file", "custom-lib-path"):
        assert (demo / config["property"][key]).is_file()


def triton_config(path):
    # Loaded by path, since importing its package needs grpc and an older protobuf.
    package = Path(pytest.importorskip("tritonclient").__path__[0])
    spec = importlib.util.spec_from_file_location("schema", package / "grpc/model_config_pb2.py")
    schema = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(schema)
    parse = pytest.importorskip("google.protobuf.text_format").Parse
    return parse(path.read_text(), schema.ModelConfig())


def test_triton_is_given_a_valid_repository_and_the_library(shell, demo):
    shell.stub("tritonserver")
    assert shell.run("triton/serve.sh", demo).returncode == 0
    options = shell.calls("tritonserver")[0]
    assert f"--backend-config=tensorrt,plugins={demo}/libtrt_deform.so" in options
    assert (demo / "models/resnet18_dcn/1/model.plan").read_text() == "plan"
    config = triton_config(demo / "models/resnet18_dcn/config.pbtxt")
    assert (config.name, config.platform) == ("resnet18_dcn", "tensorrt_plan")
    assert [tensor.name for tensor in (*config.input, *config.output)] == ["image", "logits"]
