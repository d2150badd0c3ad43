"""Other projects' plugin libraries, which a model may need beside this one."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import Iterable, Sequence, Union

from trt_deform.errors import InputError, PluginError
from trt_deform.files import PathLike, quoted
from trt_deform.system import toolchain

from . import backend

Libraries = Union[PathLike, Iterable[PathLike]]


def paths(libraries: Libraries) -> list[Path]:
    """Absolute, so that the loader does not search for another file of the same name."""
    listed = [libraries] if isinstance(libraries, (str, os.PathLike)) else libraries
    try:
        found = [Path(library).absolute() for library in listed]
    except TypeError:
        raise InputError(f"plugins must be paths, got {libraries!r}.") from None
    for path in found:
        if not path.is_file():
            raise InputError(f"There is no plugin library {path}.", "Name its .so file.")
    return found


def load(libraries: Sequence[Path]) -> None:
    """Register their plugins for the rest of the process."""
    for path in libraries:
        _load(path.resolve())


def remedy(needed: Sequence[str] = ()) -> str:
    """For a missing plugin. `needed` has the libraries that an engine was built with."""
    flags = " ".join(f"--plugins {quoted(path)}" for path in needed or ["LIBRARY.so"])
    return f"Name the library that has it: `{flags}`, or `plugins=` in Python."


@functools.lru_cache(maxsize=None)
def _load(path: Path) -> None:
    registry = backend.tensorrt().get_plugin_registry()
    toolchain.share_symbols(toolchain.bound_tensorrt())
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise PluginError(
            f"The plugin library {path} does not load: {error}.",
            f"Compile it for this machine and {backend.version()}.",
        ) from error
    # Most register while they load. The rest hand over their creators, or are TensorRT's own.
    hands_over = any(hasattr(library, name) for name in ("getCreators", "getPluginCreators"))
    if hands_over and hasattr(registry, "load_library"):
        registry.load_library(str(path))
    elif hasattr(library, "initLibNvInferPlugins"):
        library.initLibNvInferPlugins(None, b"")
