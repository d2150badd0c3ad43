"""jetson/setup.sh, with stubs for apt and for what only a board has."""

import os
import shutil
import subprocess

import pytest

from tools import installers, toolchains
from trt_deform.system.board import Board

from .shell import JETSON

# What Ubuntu 20.04's own packages show to a virtual environment, among those that setuptools uses.
UBUNTU = ("importlib-metadata==1.5.0", "zipp==1.0.0", "more-itertools==4.2.0", "packaging==20.3")


@pytest.fixture
def board(shell, tmp_path):
    """A JetPack 5 that lacks cmake and python3-venv."""
    shell.stub("dpkg-query", "[[ $4 != cmake && $4 != python3-venv ]] && echo installed")
    shell.stub("apt-get")
    shell.stub("sudo", '"$@"')
    shell.stub("nvcc", folder="cuda/bin")
    shell.stub("python", folder="my venv/bin")
    shell.stub("trt-deform", folder="my venv/bin")
    (tmp_path / "release").write_text("# R35 (release), REVISION: 4.1, GCID: 1\n")
    shell.environment.update(
        PYTHON=shell.stub("python3", "[[ $1 == -m ]] || echo 1.17.4"),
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
        ["numpy==1.17.4", f"{JETSON.parent.resolve()}[eval,video]"],
    ]
    assert board.calls("trt-deform") == [["doctor"]]


def test_gstreamers_bindings_are_added_where_they_are_missing(board, tmp_path):
    board.stub("dpkg-query", "[[ $4 != *-gi && $4 != gir* ]] && echo installed")
    assert board.run("setup.sh", tmp_path / "my venv").returncode == 0
    assert board.calls("apt-get")[-1][2:] == ["python3-gi", "gir1.2-gst-plugins-base-1.0"]


def test_opencv_is_added_where_it_cannot_be_imported(board, tmp_path):
    board.stub("python3", "[[ $2 != *cv2 ]]")
    assert board.run("setup.sh", tmp_path / "my venv").returncode == 0
    assert board.calls("apt-get")[-1][-1] == "nvidia-opencv"


@pytest.mark.parametrize("installed", [True, False])
def test_the_dla_library_is_added_once_tensorrt_asks_for_it(board, tmp_path, installed):
    tensorrt = tmp_path / "tensorrt"
    if installed:
        tensorrt.touch()
        board.stub("dpkg-query", "echo installed")
    else:
        (tmp_path / "cuda/bin/nvcc").unlink()
    board.stub("apt-get", f'[[ $* != *nvidia-jetpack* ]] || touch "{tensorrt}"')
    complaint = f'[[ -e "{tensorrt}" ]] && echo libnvdla_compiler.so || echo No module'
    board.stub("python3", f"[[ $2 != *tensorrt ]] || {{ {complaint}; exit 1; }} >&2")
    assert board.run("setup.sh", tmp_path / "my venv").returncode == 0
    assert board.calls("apt-get")[-2:] == [["update"], ["install", "-y", "nvidia-l4t-dla-compiler"]]


def test_setup_fails_with_the_doctor(board, tmp_path):
    board.stub("trt-deform", "exit 1", folder="my venv/bin")
    assert board.run("setup.sh", tmp_path / "my venv").returncode == 1


@pytest.mark.parametrize(
    "release",
    ["32.6.1", "32.7.1", "34.0.1", "34.1.1", "35.1.0", "35.2.1", "35.10.0", "36.0.0", "38.2.0"],
)
def test_setup_admits_the_releases_that_the_package_runs_on(board, tmp_path, release):
    major, revision = release.split(".", 1)
    (tmp_path / "release").write_text(f"# R{major} (release), REVISION: {revision}, GCID: 1\n# K\n")
    jetpack = Board(None, None, release).jetpack
    done = board.run("setup.sh", tmp_path / "my venv")
    if jetpack.target not in (None, "jetpack4"):
        assert done.returncode == 0
        return
    assert done.returncode == 1
    assert ("JetPack 5.0" if jetpack.name == "5.0" else "jetpack4/build.sh") in done.stderr
    assert not (tmp_path / "calls").read_text()


@pytest.mark.parametrize("file", ["empty", "absent"])
def test_setup_leaves_other_machines_alone(board, tmp_path, file):
    (tmp_path / "empty").touch()
    board.environment["L4T_RELEASE_FILE"] = str(tmp_path / file)
    done = board.run("setup.sh", tmp_path / "my venv")
    assert done.returncode == 1
    assert "not a Jetson" in done.stderr
    assert not (tmp_path / "calls").read_text()


@pytest.mark.slow
def test_setup_works_on_python_3_8_beside_ubuntus_old_packages(board, tmp_path):
    """pip and setuptools are real. pycuda is an empty project, which is also built from source."""
    try:
        python = toolchains.python("3.8", "numpy==1.17.4")
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    # Like the system's packages, the user's come after those of the virtual environment.
    site = tmp_path / "user/lib/python3.8/site-packages"
    subprocess.run([python, "-m", "pip", "install", "--no-deps", "-t", site, *UBUNTU], check=True)
    project = tmp_path / "links/pycuda-9999"
    project.mkdir(parents=True)
    (project / "pyproject.toml").touch()
    (project / "setup.py").write_text(
        "import numpy, setuptools; setuptools.setup(name='pycuda', version='9999')"
    )
    shutil.make_archive(project, "gztar", project.parent, project.name)
    shutil.rmtree(project)
    board.environment.update(
        PYTHON=str(python),
        PYTHONPATH="",
        PYTHONUSERBASE=str(tmp_path / "user"),
        PIP_FIND_LINKS=f"{project.parent} {os.environ.get('PIP_FIND_LINKS', '')}",
        PIP_CACHE_DIR=str(tmp_path / "cache"),
        TRT_DEFORM_LIBRARY=str(tmp_path / "absent.so"),  # so that the doctor compiles nothing
    )
    done = board.run("setup.sh", tmp_path / "venv")
    assert "Successfully installed pycuda-9999" in done.stdout, done.stderr[-4000:]
    assert "tensorrt bindings" in done.stdout, done.stderr[-4000:]
    installed = {path.name.split("-")[0] for path in tmp_path.glob("venv/lib/*/*/*.dist-info")}
    assert "trt_deform" in installed
    assert "numpy" not in installed
    extras = "import av, PIL, pycocotools.cocoeval, tqdm, yaml"
    subprocess.run([tmp_path / "venv/bin/python", "-c", extras], env=board.environment, check=True)
