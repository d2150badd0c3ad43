"""The package as users get it: installed outside the checkout, from a wheel or a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.data import REPOSITORY
from tools import installers, toolchains
from trt_deform.library import compiler, native

PIP = (sys.executable, "-m", "pip")
# Strict mypy also reports an `ignore` that is not needed, so each marked line must be an error.
PROGRAM = """
from pathlib import Path

import numpy as np
from typing_extensions import assert_type

from trt_deform import DeviceArray, Engine, build_engine, verify

path = build_engine("m.onnx", fp16=True, shapes={"x": ((1, 3), (2, 3), (4, 3)), "y": "1x3"})
assert_type(path, Path)
assert_type(verify("m.onnx", path).cases[0][1][0].error, float)
with Engine(path) as engine:
    x = np.zeros(engine.inputs["x"].range[1], np.float32)
    assert_type(engine(x), dict[str, np.ndarray])
    assert_type(engine({"x": x}, out={"y": x}), dict[str, np.ndarray])
    assert_type(engine(x=[1.0], on_device=False), dict[str, np.ndarray])
    assert_type(engine(x, on_device=True), dict[str, DeviceArray])
    assert_type(engine(engine.to_device("x", x), stream=0), dict[str, DeviceArray])
    assert_type(engine.plans[0]["block_size"], int)
    engine(x, stream="default")  # type: ignore[call-overload]
    engine(Path("x.npy"))  # type: ignore[call-overload]
build_engine("m.onnx", shapes={"x": 3})  # type: ignore[dict-item]
"""


def run(*command, cwd=None, **variables):
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    pytest.importorskip("hatchling")
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("clone")
    names = run("git", "ls-files", "-zco", "--exclude-standard", cwd=REPOSITORY).split("\0")
    for name in (name for name in names if (REPOSITORY / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name)
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-nm", "Copy")):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", folder, clone)
    return next(folder.glob("trt_deform-*-py3-none-any.whl"))


def test_a_users_type_checker_sees_real_types(wheel, tmp_path):
    pytest.importorskip("mypy")
    with zipfile.ZipFile(wheel) as archive:
        assert {"trt_deform/py.typed", "trt_deform_export/py.typed"} <= set(archive.namelist())
        archive.extractall(tmp_path / "site")
    (tmp_path / "program.py").write_text(PROGRAM)
    # mypy takes what is on PYTHONPATH as installed, and so reads it only if it has py.typed.
    command = (sys.executable, "-m", "mypy", "--strict", "program.py")
    run(*command, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def install(requirement, venv):
    """Install into a new virtual environment, and return its site-packages."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # This borrows torch and the rest, but not the editable install, which is another .pth file.
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run(venv / "bin/python", "-m", "pip", "install", *options, requirement, cwd=venv)
    return site


def test_a_git_url_installs_the_wheels_files(clone, wheel, tmp_path):
    site = install(f"git+{clone.as_uri()}", tmp_path / "venv")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/RECORD")]
        assert [name for name in names if (site / name).read_bytes() != archive.read(name)] == []
    assert "trt_deform/plugins/CMakeLists.txt" in names
    assert "demo" in run(tmp_path / "venv/bin/trt-deform", "--help", cwd=tmp_path)


@pytest.mark.slow
def test_an_install_runs_the_demo(clone, wheel, tmp_path, monkeypatch):
    pytest.importorskip("timm")
    venv, python = tmp_path / "venv", tmp_path / "venv/bin/python"
    site = install(wheel, venv)

    script = (
        "import trt_deform_export; "
        "from trt_deform.library import compiler as c; "
        "print(trt_deform_export.__file__, c.sources_folder(), c.sources_id(c.read_sources()), "
        "sep='\\n')"
    )
    exporter, sources, sources_id = run(python, "-c", script, cwd=tmp_path).splitlines()
    assert exporter == str(site / "trt_deform_export/__init__.py")
    assert sources == str(site.resolve() / "trt_deform/plugins")
    # Equal sources share a cache entry, so the demo need not compile them again.
    monkeypatch.setattr(compiler, "sources_folder", lambda: clone / "plugins")
    assert sources_id == compiler.sources_id(compiler.read_sources())

    report = run(venv / "bin/trt-deform", "demo", "-o", "demo", cwd=tmp_path)
    assert " cat " in report or "tabby" in report or "seeded weights" in report
    assert (tmp_path / "demo/resnet18_dcn.engine").stat().st_size > 1 << 20


def test_the_device_side_passes_its_tests_on_jetpack_5s_python(clone, wheel, tmp_path):
    """Python 3.8 with Ubuntu 20.04's numpy, the oldest Pillow, and no torch or onnx."""
    packages = ("numpy==1.17.4", "pillow==9.1.0", "pyyaml", "pytest", "hypothesis")
    try:
        base = toolchains.python("3.8", *packages)
    except installers.MissingToolError as error:
        pytest.skip(str(error))
    python = tmp_path / "venv/bin/python"
    run(base, "-m", "venv", "--system-site-packages", "--without-pip", tmp_path / "venv")
    report = run(python, "-m", "pip", "install", "--no-index", wheel)
    assert report.splitlines()[-1].split()[2:] == [f"trt-deform-{wheel.name.split('-')[1]}"]

    for folder in ("tests", "benchmarks"):
        shutil.copytree(clone / folder, tmp_path / folder)
    shutil.copy(clone / "pyproject.toml", tmp_path)
    library = native.load_library(tensorrt=False).path
    command = (python, "-m", "pytest", "-q", "-m", "not gpu and not slow", "tests/device")
    run(*command, cwd=tmp_path, TRT_DEFORM_LIBRARY=library)
