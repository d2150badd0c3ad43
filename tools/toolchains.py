"""The compilers of the cross-compile: the machine's own where it has them, else installed here."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Sequence

from trt_deform import toolchain
from trt_deform.errors import SetupError
from trt_deform.toolchain import Nvcc

BUILD = Path(__file__).resolve().parent.parent / "build"
FOLDER = BUILD / "toolchains"
ARM_COMPILER = "aarch64-linux-gnu-g++"


class MissingToolError(SetupError):
    """A toolchain is absent, and so is the means to install it."""


def _run(*command: str | Path) -> None:
    print("Running", *command, file=sys.stderr, flush=True)
    done = subprocess.run(command, capture_output=True, errors="replace")
    if done.returncode:
        raise SetupError(f"{command[0]} failed:\n{(done.stderr or done.stdout)[-2000:]}")


def conda(name: str, *packages: str) -> Path:
    """The folder of an environment that holds `packages` from conda-forge."""
    prefix = FOLDER / name
    if not (prefix / "installed").exists():
        if not shutil.which("micromamba"):
            raise MissingToolError(
                f"{name} was not found, nor micromamba to install it with.",
                "Install micromamba and run this again.",
            )
        shutil.rmtree(prefix, ignore_errors=True)
        _run("micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", *packages)
        (prefix / "installed").touch()
    return prefix


def nvcc(release: str, archs: Sequence[int]) -> Nvcc:
    """A compiler that knows `archs`; CUDA `release` from conda-forge if the machine has none."""
    for found in toolchain.compilers():
        if set(archs) <= set(found.archs):
            return found
    prefix = conda(f"cuda-{release}", f"cuda-nvcc-impl={release}", f"cuda-cudart-dev={release}")
    installed = toolchain.read_nvcc(prefix / "bin/nvcc")
    if not installed:
        raise SetupError(f"The nvcc in {prefix} does not run.", "Delete that folder and try again.")
    return installed


def python(version: str, *packages: str) -> Path:
    """A JetPack's Python, with `packages` from PyPI."""
    prefix = conda(f"python-{version}", f"python={version}", "pip")
    _run(prefix / "bin/python", "-m", "pip", "install", "--only-binary=:all:", *packages)
    return prefix / "bin/python"


def cuda_file(compiler: Nvcc, kind: str, name: str) -> Path:
    """A file of the toolkit's `kind` folder, "include" or "lib", in any of the usual layouts."""
    home = compiler.home
    return next(p for d in (".", "targets/*") for p in sorted(home.glob(f"{d}/{kind}*/{name}")))


def cmake(version: str) -> Path:
    """An old CMake from PyPI. Its wheel is for an old Python, but only its program is used."""
    folder = FOLDER / f"cmake-{version}"
    program = folder / "cmake/data/bin/cmake"
    if not (folder / "installed").exists():
        shutil.rmtree(folder, ignore_errors=True)
        wheel = ("--only-binary=:all:", "--python-version=3.6", "--platform=manylinux1_x86_64")
        _run(sys.executable, "-m", "pip", "install", *wheel, "-t", folder, f"cmake=={version}")
        program.chmod(0o755)
        (folder / "installed").touch()
    return program


def arm_compiler() -> str:
    package = "g++-aarch64-linux-gnu"
    if not shutil.which(ARM_COMPILER):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            raise MissingToolError(
                f"{ARM_COMPILER} was not found.", f"Run `sudo apt install {package}`."
            )
        _run("apt-get", "update")
        _run("apt-get", "install", "-y", "--no-install-recommends", package)
    return str(shutil.which(ARM_COMPILER))
