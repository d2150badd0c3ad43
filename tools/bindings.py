"""NVIDIA's Python bindings of TensorRT 10 and 11, importable without TensorRT's libraries.

Their classes, enums and plugin interfaces are real. Nothing can be built or run: in place of the
libraries there are stubs, whose factory functions return null.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .installers import once, program, run

#: The functions that NvInfer.h, NvInferPlugin.h and NvOnnxParser.h declare for the libraries.
_FUNCTIONS = {
    "nvinfer": (
        "createInferBuilder_INTERNAL",
        "createInferRefitter_INTERNAL",
        "createInferRuntime_INTERNAL",
        "getBuilderPluginRegistry",
        "getPluginRegistry",
    ),
    "nvinfer_plugin": ("initLibNvInferPlugins",),
    "nvonnxparser": (
        "createNvOnnxParserRefitter_INTERNAL",
        "createNvOnnxParser_INTERNAL",
        "getNvOnnxParserVersion",
    ),
}
#: The package `tensorrt` only passes on the names of `tensorrt_bindings`.
_PACKAGE = "from tensorrt_bindings import *\nfrom tensorrt_bindings import __version__\n"


def environment(version: str) -> dict[str, str]:
    """The variables under which this Python's `import tensorrt` gives that version's bindings."""

    def install(folder: Path) -> None:
        package = f"tensorrt-cu12-bindings=={version}"
        run(sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, package)
        (folder / "tensorrt.py").write_text(_PACKAGE)
        for library, functions in _FUNCTIONS.items():
            source, name = folder / f"{library}.c", f"lib{library}.so.{version.split('.')[0]}"
            source.write_text("".join(f"void* {f}() {{ return 0; }}\n" for f in functions))
            flags = "-shared", "-fPIC", f"-Wl,-soname,{name}"
            run(program("gcc", "gcc"), *flags, source, "-o", folder / name)

    folder = once(f"tensorrt-bindings-{version}-{sys.implementation.cache_tag}", install)
    paths = {
        name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
    }
    return {**os.environ, **paths}
