"""The scripts and examples in jetson/. Programs that only a board has are stood in for."""

import configparser
import importlib.util
import os
import runpy
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.device.conftest import fake_engine, fake_gpu  # noqa: F401

JETSON = Path(__file__).parents[2] / "jetson"


class Shell:
    """Runs a script with stand-ins first on PATH, and records how they were called."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "PATH": f"{folder}/bin:{os.environ['PATH']}"}
        (folder / "calls").touch()

    def stand_in(self, name, body="", folder="bin"):
        path = self.folder / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/bash\necho {name} "${{@@Q}}" >> "{self.folder}/calls"\n{body}\n')
        path.chmod(0o755)
        return str(path)

    def run(self, script, *arguments):
        command = [JETSON / script, *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)

    def calls(self, name):
        calls = map(shlex.split, (self.folder / "calls").read_text().splitlines())
        return [call[1:] for call in calls if call[0] == name]


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def board(shell, tmp_path):
    """A JetPack 5 that lacks cmake and python3-venv."""
    shell.stand_in("dpkg-query", "[[ $4 != cmake && $4 != python3-venv ]] && echo installed")
    shell.stand_in("apt-get")
    shell.stand_in("sudo", '"$@"')
    shell.stand_in("nvcc", folder="cuda/bin")
    shell.stand_in("python", folder="my venv/bin")
    shell.stand_in("trt-deform", folder="my venv/bin")
    (tmp_path / "release").write_text("# R35 (release), REVISION: 4.1, GCID: 1\n")
    shell.environment.update(
        PYTHON=shell.stand_in("python3", "[[ $1 == -m ]] || echo 1.17.4"),
        CUDA_HOME=str(tmp_path / "cuda"),
        L4T_RELEASE_FILE=str(tmp_path / "release"),
    )
    return shell


def test_setup_installs_what_is_missing_and_keeps_numpy(board, tmp_path):
    assert board.run("setup.sh", tmp_path / "my venv").returncode == 0
    assert board.calls("apt-get")[-1] == ["install", "-y", "cmake", "python3-venv"]
    assert ["-m", "venv", "--system-site-packages", f"{tmp_path}/my venv"] in board.calls("python3")
    assert [call[-2:] for call in board.calls("python")[1:]] == [
        ["numpy==1.17.4", "pycuda"],
        ["numpy==1.17.4", f"{JETSON.parent.resolve()}[images]"],
    ]
    assert board.calls("trt-deform") == [["doctor"]]


def test_setup_completes_a_bare_image_and_fails_with_the_doctor(board, tmp_path):
    (tmp_path / "cuda/bin/nvcc").unlink()
    board.stand_in("python3", "[[ $2 != *tensorrt ]] || echo ImportError: libnvdla_compiler.so >&2")
    board.stand_in("trt-deform", "exit 1", folder="my venv/bin")
    assert board.run("setup.sh", tmp_path / "my venv").returncode == 1
    assert board.calls("apt-get")[-1][-2:] == ["nvidia-jetpack", "nvidia-l4t-dla-compiler"]


@pytest.mark.parametrize(
    ("release", "message"), [("", "not a Jetson"), ("# R32 (release)", "jetpack4/build.sh")]
)
def test_setup_leaves_other_machines_alone(board, tmp_path, release, message):
    (tmp_path / "release").write_text(release)
    done = board.run("setup.sh", tmp_path / "my venv")
    assert done.returncode == 1
    assert message in done.stderr
    assert not (tmp_path / "calls").read_text()


def test_a_failed_jetpack4_build_keeps_the_old_engine(shell, tmp_path):
    onnx, engine = tmp_path / "my model.onnx", tmp_path / "my model.engine"
    onnx.touch()
    shell.environment["BUILD_DIR"] = str(tmp_path / "build")
    shell.stand_in("cmake", "touch libtrt_deform.so")
    shell.stand_in("trtexec", 'echo plan > "${2#*=}"')
    assert shell.run("jetpack4/build.sh", onnx, "--fp16").returncode == 0
    assert {f"--plugins={tmp_path}/libtrt_deform.so", "--fp16"} <= set(shell.calls("trtexec")[0])
    shell.stand_in("trtexec", 'echo half > "${2#*=}"; exit 1')
    assert shell.run("jetpack4/build.sh", onnx).returncode == 1
    assert [path.read_text() for path in tmp_path.glob(f"{engine.name}*")] == ["plan\n"]


@pytest.fixture
def demo(shell, tmp_path):
    folder = tmp_path / "demo"
    folder.mkdir()
    (folder / "resnet18_dcn.engine").write_text("plan")
    shell.stand_in("trt-deform", 'touch "$3"')
    return folder


def test_deepstream_is_given_the_engine_and_the_library(shell, demo):
    shell.stand_in("gst-launch-1.0")
    assert shell.run("deepstream/run.sh", demo, __file__).returncode == 0
    assert f"config-file-path={demo}/nvinfer.txt" in shell.calls("gst-launch-1.0")[0]
    config = configparser.ConfigParser()
    config.read(demo / "nvinfer.txt")
    for key in ("model-engine-file", "custom-lib-path"):
        assert (demo / config["property"][key]).is_file()


def test_triton_is_given_a_valid_repository_and_the_library(shell, demo):
    shell.stand_in("tritonserver")
    assert shell.run("triton/serve.sh", demo).returncode == 0
    options = shell.calls("tritonserver")[0]
    assert f"--backend-config=tensorrt,plugins={demo}/libtrt_deform.so" in options
    assert (demo / "models/resnet18_dcn/1/model.plan").read_text() == "plan"

    # Loaded by path, since importing its package needs grpc and an older protobuf.
    package = Path(pytest.importorskip("tritonclient").__path__[0])
    spec = importlib.util.spec_from_file_location("schema", package / "grpc/model_config_pb2.py")
    schema = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(schema)
    parse = pytest.importorskip("google.protobuf.text_format").Parse
    config = parse((demo / "models/resnet18_dcn/config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.platform) == ("resnet18_dcn", "tensorrt_plan")
    assert [tensor.name for tensor in (*config.input, *config.output)] == ["image", "logits"]


def test_each_frame_of_a_video_is_classified(fake_engine, tmp_path, capsys):  # noqa: F811
    cv2 = pytest.importorskip("cv2")
    main, video = runpy.run_path(str(JETSON / "video.py"))["main"], str(tmp_path / "v.avi")
    writer = cv2.VideoWriter(video, cv2.VideoWriter_fourcc(*"MJPG"), 30, (48, 32))
    for bgr in ((255, 255, 0), (255, 0, 255), (0, 255, 255)):
        writer.write(np.full((32, 48, 3), bgr, np.uint8))
    writer.release()
    engine = str(fake_engine("image"))
    capsys.readouterr()
    main([engine, video])
    # The engine negates its input, so the "class" lies in the darkest of the 4x6 RGB planes.
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[3].rstrip(",")) // 24 for line in lines] == [0, 1, 2]
    with pytest.raises(SystemExit, match="Cannot read a frame"):
        main([engine, str(tmp_path / "absent.avi")])
