"""The plugin library that suits this machine: compiled on first use, or shipped and checked."""

from __future__ import annotations

import functools
import logging
import os
import re
import struct
import warnings
from pathlib import Path
from typing import Sequence

from trt_deform import files
from trt_deform.errors import InputError, SetupError
from trt_deform.files import PathLike
from trt_deform.formats import destinations
from trt_deform.operators import nodes
from trt_deform.system import driver, toolchain
from trt_deform.system.toolchain import Found, numbers, sm

from . import abi, compiler

_ORIN = 87
_log = logging.getLogger("trt_deform")
_RECOMPILE = "Unset TRT_DEFORM_LIBRARY to compile one here, or make it again with `{}`."


class StaleLibraryWarning(UserWarning):
    """A shipped library was compiled from other sources than this package has."""


def compile_library(
    archs: Sequence[int | str] | None = None,
    output: PathLike | None = None,
    device: int = 0,
    tensorrt: bool = True,
) -> Path:
    """Compile the library unless the cache has it. Return its path, or `output`, a copy of it.

    `archs` such as [72, 87] default to this machine's GPUs or, with none, to Orin.
    The C++ adapter is included if `tensorrt` is set and TensorRT's own headers are found.
    A copy is for hosts such as trtexec, so with `tensorrt` none is made without that adapter.
    """
    target = None
    if output is not None:
        target = Path(output, compiler.LIBRARY_NAME) if os.path.isdir(output) else Path(output)
        destinations.check(target, destinations.LIBRARY)
    found = _any_tensorrt() if tensorrt else None
    if tensorrt and not (found and toolchain.find_headers(found)):
        lack = f"the headers of TensorRT {found.version} were" if found else "TensorRT was"
        if target:
            raise SetupError(
                f"{target} was not written: {lack} not found, so the library would register no "
                "plugin in trtexec, DeepStream, Triton or a C++ program.",
                "Run `sudo apt install libnvinfer-dev`, or name the folder of this TensorRT's "
                "headers in TENSORRT_INCLUDE_DIR. For TRT_DEFORM_LIBRARY alone, copy the file "
                "that `trt-deform plugins` prints.",
            )
        _log.warning("Only trt-deform itself can register these plugins: %s not found.", lack)
    path = _plan(archs, device, found).ensure()
    if target:
        files.write_bytes(target, path.read_bytes())
    return target or path


def load_library(device: int = 0, tensorrt: bool = True) -> abi.Library:
    """Load the library named by TRT_DEFORM_LIBRARY or, without that, the cached one.

    If its info["adapter"] is None, the caller has to register the Python adapter.
    """
    shipped = os.environ.get("TRT_DEFORM_LIBRARY")
    return _load(device, tensorrt, shipped, compiler.cache_folder())


@functools.lru_cache(maxsize=None)
def _load(device: int, tensorrt: bool, shipped: str | None, _cache: Path) -> abi.Library:
    # Importing TensorRT loads libnvinfer, which is often on no library path.
    bound = toolchain.bound_tensorrt() if tensorrt else None
    if shipped:
        return _load_shipped(Path(shipped).expanduser(), device, bound)
    return _open(_plan(None, device, bound).ensure())


@functools.lru_cache(maxsize=None)
def _open(path: Path) -> abi.Library:
    return abi.Library(path)


def _any_tensorrt() -> Found | None:
    """A library for trtexec or C++ can be compiled without the Python bindings."""
    try:
        return toolchain.bound_tensorrt()
    except SetupError:
        return toolchain.system_tensorrt()


def _gpu(device: int) -> driver.Device | None:
    return driver.device(device) if driver.device_count() else None


def _arch_number(arch: int | str) -> int:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(arch).strip().lower())
    if not match:
        raise InputError(
            f"{arch!r} is not a GPU architecture.",
            "Give 53 for Nano, 62 for TX2, 72 for Xavier, 87 for Orin or 110 for Thor.",
        )
    return int(match[1] + match[2])


def _plan(archs: Sequence[int | str] | None, device: int, tensorrt: Found | None) -> compiler.Build:
    gpu = None if archs else _gpu(device)
    if archs:
        chosen = {_arch_number(arch) for arch in archs}
        nvcc = toolchain.find_nvcc(sorted(chosen))
    elif gpu:
        nvcc = toolchain.find_nvcc([gpu.arch], driver.version())
        # A process can register the plugins only once, so one library must serve all its GPUs.
        chosen = {driver.device(i).arch for i in range(driver.device_count())} & set(nvcc.archs)
    else:
        nvcc = toolchain.find_nvcc()
        chosen = {_ORIN if _ORIN in nvcc.archs else max(nvcc.archs)}

    headers = toolchain.find_headers(tensorrt) if tensorrt else None
    if tensorrt and not headers:
        require_python_adapter(tensorrt, toolchain.header_sets(tensorrt.path))
    return compiler.Build(
        compiler.read_sources(), tuple(sorted(chosen)), nvcc, tensorrt if headers else None, headers
    )


def has_python_adapter(tensorrt: Found) -> bool:
    """IPluginV3 came with TensorRT 10. TensorRT-RTX has it too, and counts from 1."""
    return "rtx" in tensorrt.path.name or numbers(tensorrt.version) >= (10, 0)


def require_python_adapter(tensorrt: Found, other_headers: Sequence[Found]) -> None:
    """Raise if this TensorRT, whose headers are missing, cannot do without them."""
    if not has_python_adapter(tensorrt):
        others = "".join(f" Those in {h.path} are for {h.version}." for h in other_headers)
        raise SetupError(
            f"The headers of TensorRT {tensorrt.version} were not found.{others}",
            "Run `sudo apt install libnvinfer-dev`, or name their folder in TENSORRT_INCLUDE_DIR.",
        )


def _load_shipped(path: Path, device: int, tensorrt: Found | None) -> abi.Library:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise SetupError(
            f"TRT_DEFORM_LIBRARY names {path}, which is not a file that can be read.",
            _RECOMPILE.format("trt-deform plugins"),
        )
    if not _is_whole(path):
        raise SetupError(
            f"The plugin library {path} is cut short, or is no shared library.", "Copy it again."
        )
    if tensorrt:
        toolchain.share_symbols(tensorrt)
    library = _open(path.resolve())
    _check_shipped(library, path, _gpu(device), tensorrt)
    return library


def _is_whole(path: Path) -> bool:
    """Loading a truncated library kills the process. An ELF file ends with its section table."""
    with open(path, "rb") as file:
        header = file.read(64).ljust(64, b"\xff")
    magic, table, entry_size, entries = struct.unpack("<4s36xQ10xHH2x", header)
    return bool(magic == b"\x7fELF" and table + entry_size * entries <= path.stat().st_size)


def _runs_on(archs: Sequence[int], gpu: driver.Device) -> bool:
    """Machine code also runs on later GPUs of its generation, but CUDA excepts Jetsons."""
    family = range(gpu.arch if gpu.integrated else gpu.arch // 10 * 10, gpu.arch + 1)
    return any(arch in family for arch in archs)


def _check_shipped(
    library: abi.Library, path: Path, gpu: driver.Device | None, tensorrt: Found | None
) -> None:
    remedy = _RECOMPILE.format("trt-deform plugins" + (f" --arch {gpu.arch}" if gpu else ""))
    info, cuda, fault = library.info, driver.version(), ""
    # TensorRT would drop these from a node, and the kernel would compute something else.
    unknown = [
        f"{op}'s {name}"
        for op, schema in library.schemas.items()
        for name in nodes.DEFAULTS.get(op, ())
        if name not in schema
    ]
    if info["abi"] != abi.ABI_VERSION:
        fault = f"has ABI version {info['abi']}, but this package needs {abi.ABI_VERSION}"
    elif gpu and not _runs_on(info["archs"], gpu):
        fault = f"was compiled for {sm(info['archs'])}, but {gpu.name} is sm_{gpu.arch}"
    elif cuda and numbers(info["cuda"], 1) > numbers(cuda, 1):
        fault = f"was compiled with CUDA {info['cuda']}, but the driver supports CUDA {cuda}"
    elif tensorrt and info["tensorrt"] and numbers(info["tensorrt"]) != numbers(tensorrt.version):
        fault = f"was compiled for TensorRT {info['tensorrt']}, but this is {tensorrt.version}"
    elif tensorrt and not info["adapter"] and not has_python_adapter(tensorrt):
        fault = f"has no C++ adapter, which TensorRT {tensorrt.version} needs"
    elif unknown:
        fault = f"is from an earlier release, and does not know {', '.join(unknown)}"
    if fault:
        raise SetupError(f"The plugin library {path} {fault}.", remedy)

    # It has the same ABI and attributes. A build made with plain CMake records no hash.
    ours = compiler.sources_id(compiler.read_sources())
    if re.fullmatch(r"[0-9a-f]{16}", info["sources"] or "") and info["sources"] != ours:
        warnings.warn(
            f"The plugin library {path} was compiled from sources {info['sources']}, but this "
            f"package has {ours}. {remedy}",
            StaleLibraryWarning,
            stacklevel=2,
        )
