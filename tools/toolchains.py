"""The compilers and the tools of the boards: the machine's own, or else installed here."""

from __future__ import annotations

import sysconfig
from pathlib import Path

from trt_deform.errors import SetupError
from trt_deform.library.compiler import locked
from trt_deform.system import toolchain
from trt_deform.system.toolchain import Nvcc

from .installers import (
    MissingToolError,
    apt_install,
    conda,
    debs,
    once,
    program,
    run,
    unpack,
    wheels,
)

_ARM_WHEELS = "manylinux2014_aarch64"

# Debian's own profile names the system's folders.
_NVCC_PROFILE = """\
USR = $(_HERE_)/../../..
NVVMIR_LIBRARY_DIR = $(_HERE_)/../libdevice
LD_LIBRARY_PATH += $(USR)/lib/x86_64-linux-gnu:
PATH += $(_HERE_):$(USR)/bin:
INCLUDES += "-I$(USR)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(USR)/lib/x86_64-linux-gnu"
"""


def _installed_nvcc(path: Path, folder: Path) -> Nvcc:
    installed = toolchain.read_nvcc(path)
    if not installed:
        raise SetupError(f"The nvcc in {folder} does not run.", "Delete that folder and try again.")
    return installed


def nvcc(release: str) -> Nvcc:
    """The compiler of that CUDA release; from conda-forge if the machine has none."""
    for found in toolchain.compilers():
        if found.version.startswith(f"{release}."):
            return found
    prefix = conda(f"cuda-{release}", f"cuda-nvcc-impl={release}", f"cuda-cudart-dev={release}")
    return _installed_nvcc(prefix / "bin/nvcc", prefix)


def nvcc_11() -> Nvcc:
    """CUDA 11.2 from Debian 11, the nearest to JetPack 5's 11.4 that a package registry has."""
    home, libraries = "usr/lib/nvidia-cuda-toolkit", "usr/lib/x86_64-linux-gnu"
    # The rest of that package is 1.5 GB of mathematical libraries.
    runtime = ["./usr/include", *(f"./{libraries}/libcuda{n}.a" for n in ("devrt", "rt_static"))]

    def install(root: Path) -> None:
        root.mkdir()
        with debs(
            ["nvidia-cuda-toolkit", "nvidia-cuda-dev", "libnvvm4"], "amd64", "bullseye"
        ) as got:
            for deb in got:
                unpack(deb, root, *(runtime if deb.name.startswith("nvidia-cuda-dev") else []))
        for name in ("nvcc.profile", "gcc", "g++"):
            (root / home / "bin" / name).unlink()
        (root / home / "bin/nvcc.profile").write_text(_NVCC_PROFILE)
        (root / home / "include").symlink_to("../../include")
        (root / home / "lib").symlink_to("../x86_64-linux-gnu")

    root = once("cuda-11.2", install)
    return _installed_nvcc(root / home / "bin/nvcc", root)


def gcc(version: str) -> str:
    """The path of an older g++."""
    prefix = conda(f"gcc-{version}", f"gxx_impl_linux-64={version}")
    return str(prefix / "bin/x86_64-conda-linux-gnu-g++")


def python(version: str, *packages: str) -> Path:
    """A JetPack's Python, with `packages` from PyPI."""
    prefix = conda(f"python-{version}", f"python={version}", "pip")
    with locked(prefix):  # tests in two processes may share it
        run(prefix / "bin/python", "-m", "pip", "install", "--only-binary=:all:", *packages)
    return prefix / "bin/python"


def gstreamer() -> Path:
    """The folder of Debian's PyGObject, `gi`, with GStreamer and its common plugins installed."""
    gi, libraries = Path("/usr/lib/python3/dist-packages/gi"), Path("/usr/lib")
    files = (
        "*/girepository-1.0/GstVideo-1.0.typelib",
        *(f"*/gstreamer-1.0/libgst{name}.so" for name in ("app", "avi")),
    )
    if not gi.exists() or not all(any(libraries.glob(file)) for file in files):
        plugins = ("gstreamer1.0-plugins-base", "gstreamer1.0-plugins-good")
        apt_install("GStreamer", "python3-gi", "gir1.2-gst-plugins-base-1.0", *plugins)
    if not (gi / f"_gi{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
        raise MissingToolError(
            "The system's PyGObject is for another Python.", "Run `pip install PyGObject`."
        )
    return gi


def cuda_file(compiler: Nvcc, kind: str, name: str) -> Path:
    """A file of the toolkit's `kind` folder, "include" or "lib", in any of the usual layouts."""
    home = compiler.home
    return next(p for d in (".", "targets/*") for p in sorted(home.glob(f"{d}/{kind}*/{name}")))


def cmake(version: str) -> Path:
    """An old CMake from PyPI. Its wheel is for an old Python, but only its program is used."""
    path = "cmake/data/bin/cmake"

    def install(folder: Path) -> None:
        wheels(folder, "3.6", "manylinux1_x86_64", f"cmake=={version}")
        (folder / path).chmod(0o755)

    return once(f"cmake-{version}", install) / path


def arm_compiler() -> str:
    return program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")


def arm_cuda_runtime(compiler: Nvcc) -> Path:
    """The static runtime for Arm, of the compiler's release."""
    release = compiler.version.rpartition(".")[0]
    package = f"nvidia-cuda-runtime=={release}.*"
    folder = once(f"arm-cudart-{release}", lambda to: wheels(to, "3.8", _ARM_WHEELS, package))
    return next(folder.rglob("libcudart_static.a"))


def arm_python() -> list[str]:
    """The command that runs Debian's arm64 Python, with numpy and pytest, under qemu-user."""

    def install(root: Path) -> None:
        (root / "usr/lib").mkdir(parents=True)
        (root / "lib").symlink_to("usr/lib")
        with debs(["python3", "libstdc++6"], "arm64", dependencies=True) as got:
            for deb in got:
                unpack(deb, root)
        version = (root / "usr/bin/python3").resolve().name[len("python") :]
        wheels(root / "usr/lib/python3/dist-packages", version, _ARM_WHEELS, "numpy", "pytest")

    qemu, root = program("qemu-aarch64", "qemu-user"), once("arm-python", install)
    return [qemu, "-L", str(root), str(root / "usr/bin/python3")]
