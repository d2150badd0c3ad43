"""Finding the compiler, CMake and TensorRT."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Iterable, Iterator, Sequence

from trt_deform.errors import SetupError
from trt_deform.files import quoted

ROOT = Path("/")  # tests put a made-up tree in its place
_LIBRARY_NAME = re.compile(r"lib(nvinfer|tensorrt_rtx)\.so(\.\d+)*")


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str  # "11.4.315"
    archs: tuple[int, ...]

    @property
    def home(self) -> Path:
        """The toolkit's folder. nvcc itself is asked, since `path` may be a wrapper script."""
        steps = _output(self.path, "--dryrun", "-E", "-x", "cu", os.devnull)
        here = re.search(r"_HERE_=(.+)", steps)
        return Path(here[1]).parent if here else self.path.parent.parent


@dataclass(frozen=True)
class Found:
    """A program, a library or a folder of headers."""

    path: Path
    version: str


def numbers(version: str, count: int = 2) -> tuple[int, ...]:
    """The first `count` numbers of a version: (8, 5) for "8.5.2.2"."""
    return tuple(int(part) for part in re.findall(r"\d+", version)[:count])


def sm(archs: Iterable[int]) -> str:
    return ", ".join(f"sm_{arch}" for arch in archs)


def _output(*command: str | Path) -> str:
    """What a program prints; nothing if it is missing or broken."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return (done.stdout + done.stderr).decode(errors="replace")


def _nvcc_places() -> Iterator[Path]:
    if os.environ.get("CUDACXX"):
        yield Path(shutil.which(os.environ["CUDACXX"]) or os.environ["CUDACXX"])
        return
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(name):
            yield Path(os.environ[name], "bin/nvcc")
    yield from (Path(folder, "nvcc") for folder in os.get_exec_path() if folder)
    yield ROOT / "usr/local/cuda/bin/nvcc"
    yield from sorted(ROOT.glob("usr/local/cuda-*/bin/nvcc"), reverse=True)
    for folder in _pip_folders():
        yield from folder.glob("nvidia/cu*/bin/nvcc")


def _pip_folders() -> list[Path]:
    return [Path(folder) for folder in sys.path if folder]


def read_nvcc(path: Path) -> Nvcc | None:
    """The compiler at `path`, if it runs."""
    version = re.search(r"release [\d.]+, V([\d.]+)", _output(path, "--version"))
    if not version:
        return None
    # --list-gpu-code would be neater, but CUDA 10.2 lacks it.
    archs = {int(n) for n in re.findall(r"'sm_(\d+)'", _output(path, "--help"))}
    return Nvcc(path, version[1], tuple(sorted(archs)))


def compilers() -> Iterator[Nvcc]:
    """Every nvcc that runs, the preferred one first. CUDACXX, if set, names the only one."""
    # Links are resolved because nvcc looks for its own parts beside the path it was called by.
    paths = dict.fromkeys(path.resolve() for path in _nvcc_places() if os.path.isfile(path))
    return filter(None, map(read_nvcc, paths))


def find_nvcc(archs: Sequence[int] = (), driver: str | None = None) -> Nvcc:
    """The first nvcc that knows `archs` and whose output a driver for CUDA `driver` can run."""
    refusals = []
    for nvcc in compilers():
        name = f"{nvcc.path} (CUDA {nvcc.version})"
        unknown = [arch for arch in archs if arch not in nvcc.archs]
        if unknown:
            refusals.append(f"{name} cannot compile for {sm(unknown)}, only for {sm(nvcc.archs)}")
        elif driver and numbers(nvcc.version, 1) > numbers(driver, 1):
            refusals.append(f"{name} is newer than the driver, which supports CUDA {driver}")
        else:
            return nvcc
    if refusals:
        raise SetupError(
            f"No suitable CUDA compiler: {'; '.join(refusals)}.",
            "Install a CUDA toolkit that suits the GPU and its driver, and name its nvcc in "
            "CUDACXX.",
        )
    named = os.environ.get("CUDACXX")
    raise SetupError(
        "The CUDA compiler nvcc was not found" + (f" at CUDACXX={named}." if named else "."),
        "On a Jetson, run `sudo apt install nvidia-jetpack`. Elsewhere, install the CUDA toolkit "
        'or run `pip install "cuda-toolkit[nvcc,cudart,cccl]"`. '
        "With no compiler, name a ready library in TRT_DEFORM_LIBRARY.",
    )


def find_cmake() -> Found:
    # pip puts its cmake beside this Python, which is not on PATH unless the venv is activated.
    for path in (shutil.which("cmake"), Path(sysconfig.get_path("scripts"), "cmake")):
        version = path and re.search(r"version ([\d.]+)", _output(path, "--version"))
        if path and version and numbers(version[1]) >= (3, 10):
            return Found(Path(path), version[1])
    raise SetupError(
        "CMake 3.10 or later was not found.", "Run `sudo apt install cmake` or `pip install cmake`."
    )


def find_generator() -> str:
    """The CMake generator whose build program is installed."""
    for program, generator in (("make", "Unix Makefiles"), ("ninja", "Ninja")):
        if shutil.which(program) and shutil.which(os.environ.get("CXX") or "g++"):
            return generator
    raise SetupError("g++ or make was not found.", "Run `sudo apt install build-essential`.")


def read_headers(folder: Path) -> Found | None:
    """The TensorRT headers in `folder`, if it has any."""
    try:
        text = (folder / "NvInferVersion.h").read_text(errors="replace")
    except OSError:
        return None
    macros = dict(re.findall(r"^\s*#\s*define\s+(\w+)[ \t]+(\w+)", text, re.MULTILINE))
    parts = [macros.get(f"NV_TENSORRT_{part}", "") for part in ("MAJOR", "MINOR", "PATCH")]
    parts = [macros.get(part, part) for part in parts]  # 10.13 defines them through other macros
    return Found(folder, ".".join(parts)) if all(map(str.isdecimal, parts)) else None


def header_sets(library: Path | None = None) -> list[Found]:
    """Every set of TensorRT headers, the preferred one first."""
    named = os.environ.get("TENSORRT_INCLUDE_DIR")
    if named and not read_headers(Path(named)):
        raise SetupError(
            f"TENSORRT_INCLUDE_DIR={named} has no readable NvInferVersion.h.",
            "Name the folder that holds NvInfer.h, or unset the variable.",
        )
    folders = [Path(named).absolute()] if named else []
    if library:
        folders.append(library.parent.parent / "include")  # NVIDIA's tar file
    folders += sorted(ROOT.glob("usr/include/*-linux-gnu"))
    folders += [ROOT / "usr/include", ROOT / "usr/local/include"]
    return [found for found in map(read_headers, dict.fromkeys(folders)) if found]


def find_headers(tensorrt: Found) -> Found | None:
    """Headers of the same major and minor version as the library; others would crash in it."""
    sets = header_sets(tensorrt.path)
    return next((s for s in sets if numbers(s.version) == numbers(tensorrt.version)), None)


def system_tensorrt() -> Found | None:
    """The libnvinfer that a C++ program such as trtexec would load."""
    folders = [Path(p) for p in os.environ.get("LD_LIBRARY_PATH", "").split(":") if p]
    for folder in [*folders, *sorted(ROOT.glob("usr/lib/*-linux-gnu")), ROOT / "usr/lib64"]:
        for path in sorted(folder.glob("libnvinfer.so*")):
            version = path.resolve().name.partition(".so.")[2]
            if path.is_file() and len(numbers(version)) == 2:
                return Found(path, version)
    return None


def bound_tensorrt() -> Found:
    """Import TensorRT, and describe the library that its Python bindings have loaded."""
    module = import_tensorrt()
    stem = "libtensorrt_rtx" if module.__name__ == "tensorrt_rtx" else "libnvinfer"
    return Found(_mapped(stem), module.__version__)


def share_symbols(tensorrt: Found) -> None:
    """Let a plugin library that was compiled without linking to TensorRT find its functions."""
    ctypes.CDLL(str(tensorrt.path), ctypes.RTLD_GLOBAL)


def _mapped(stem: str) -> Path:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith(stem) and _LIBRARY_NAME.fullmatch(path.name):
            return path
    raise SetupError(
        f"TensorRT's Python bindings did not load {stem}.so.", "Run `trt-deform doctor`."
    )


@functools.lru_cache(maxsize=None)
def import_tensorrt() -> ModuleType:
    """The `tensorrt` module or, failing that, `tensorrt_rtx`."""
    broken = ""
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if getattr(error, "name", None) != name or not isinstance(error, ModuleNotFoundError):
                broken = broken or f"`import {name}` failed: {error}."
            continue
        if hasattr(module, "Builder"):  # and not just a folder that has this name
            if name == "tensorrt_rtx":
                _alias_rtx_library()
            return module
    if "libnvdla_compiler" in broken:
        raise SetupError(
            broken,
            "Run `sudo apt install nvidia-l4t-dla-compiler`. "
            "Start a container with `--runtime nvidia`.",
        )
    raise SetupError(
        broken or "TensorRT's Python bindings were not found: no module named 'tensorrt'.",
        "On a Jetson, run `sudo apt install python3-libnvinfer` and create the virtual environment "
        "with --system-site-packages. Elsewhere, run `pip install tensorrt` or "
        "`pip install tensorrt-rtx`.",
    )


def _alias_rtx_library() -> None:
    """Make dlopen("libtensorrt_rtx.so") succeed: the parser aborts at a plugin if it does not.

    The wheel has only .so.1, and the search path is fixed once a process has started. But dlopen
    first looks among the loaded libraries, so an empty one of that name which links to the real
    one will do.
    """
    name = "libtensorrt_rtx.so"
    try:
        ctypes.CDLL(name)
    except OSError:
        real = _mapped("libtensorrt_rtx")
        with tempfile.TemporaryDirectory() as folder:
            alias = os.path.join(folder, "alias.so")
            flags = ("-shared", "-nostdlib", f"-Wl,-soname,{name},--no-as-needed")
            _output("gcc", *flags, real, "-o", alias)
            try:
                ctypes.CDLL(alias)
            except OSError as error:
                command = f"ln -s {quoted(real)} {quoted(real.parent / name)}"
                raise SetupError(
                    f"TensorRT-RTX needs {name}, and gcc could not make an alias for it.",
                    f"Install gcc, or run `{command}` and add that folder to LD_LIBRARY_PATH.",
                ) from error
