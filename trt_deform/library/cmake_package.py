"""The folder that `cmake --install` makes of plugins/, for those who have only the wheel."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from trt_deform import files

from . import compiler, native


def install(prefix: Path, archs: Sequence[int | str] | None = None, device: int = 0) -> None:
    """Write the library, its C header and what `find_package(trt_deform)` reads."""
    native.compile_library(archs, prefix / "lib" / compiler.LIBRARY_NAME, device)
    sources = compiler.sources_folder()
    files.write_bytes(prefix / "include/trt_deform.h", (sources / "ops/trt_deform.h").read_bytes())
    for path in sorted(sources.glob("cmake/*.cmake")):
        files.write_bytes(prefix / "lib/cmake/trt_deform" / path.name, path.read_bytes())
