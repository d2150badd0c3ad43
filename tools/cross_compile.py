"""Compile the plugin library for every Jetson, on an x86-64 machine with no GPU.

    python -m tools.cross_compile [--headers DIR]

Results are kept in build/boards until the sources or the options change.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Mapping, Sequence

from trt_deform.errors import Error, InputError
from trt_deform.library import compiler
from trt_deform.system import toolchain

from . import installers, ptxas, toolchains

FOLDER = installers.BUILD / "boards"


@dataclass(frozen=True)
class CrossTarget:
    archs: tuple[int, ...]
    cuda: str
    cmake: str | None = None  # by default, the machine's
    arm: bool = False
    gcc: str | None = None  # by default, the machine's

    def nvcc(self) -> toolchain.Nvcc:
        return toolchains.nvcc_11() if self.cuda == "11.2" else toolchains.nvcc(self.cuda)


#: The older boards are compiled by the CMake that their JetPack has.
TARGETS = {
    "nano-tx2": CrossTarget((53, 62), "12.6", "3.10.3"),
    "orin": CrossTarget((87,), "12.6", "3.16.3.post1"),
    # JetPack 5's generation of compilers. CUDA 11.2 predates Orin, so sm_86 stands in for it.
    "jetpack5": CrossTarget((72, 86), "11.2", "3.16.3.post1", gcc="9.4"),
    "thor": CrossTarget((110,), "13.0"),
    "arm": CrossTarget((87,), "13.0", arm=True),
}


class Job:
    """One CMake build folder. Making a Job installs the toolchain that it needs."""

    def __init__(self, name: str, target: CrossTarget, sources: Mapping[str, bytes]) -> None:
        self.name, self.target, self.sources = name, target, sources
        self.folder = FOLDER / name
        self.log = self.folder / "build.log"
        self.nvcc = target.nvcc()
        self.cmake = toolchains.cmake(target.cmake) if target.cmake else toolchain.find_cmake().path
        self.options = {
            "CMAKE_CUDA_COMPILER": str(self.nvcc.path),
            "TRT_DEFORM_ARCHS": ";".join(map(str, target.archs)),
            "TRT_DEFORM_ADAPTER": "NONE",
            "TRT_DEFORM_PTXAS_REPORT": "ON",
            "TRT_DEFORM_SOURCES_ID": compiler.sources_id(sources),
            **(_host_options(toolchains.gcc(target.gcc)) if target.gcc else {}),
            **(self._arm_options() if target.arm else {}),
        }

    def _arm_options(self) -> dict[str, str]:
        include = toolchains.cuda_file(self.nvcc, "include", "cuda_runtime.h").parent
        # CMake links a test program, for which the toolkit has no Arm runtime.
        unlinked = "--unresolved-symbols=ignore-all"
        return {
            "CMAKE_SYSTEM_NAME": "Linux",
            "CMAKE_SYSTEM_PROCESSOR": "aarch64",
            **_host_options(toolchains.arm_compiler()),
            "CMAKE_CXX_FLAGS": f'-isystem "{include}"',
            "CMAKE_CUDA_FLAGS": f"-I{include} --cudart=none --cudadevrt=none -Xlinker={unlinked}",
            "CMAKE_EXE_LINKER_FLAGS": f"-Wl,{unlinked}",
            "CUDART_STATIC": str(toolchains.arm_cuda_runtime(self.nvcc)),
        }

    def compile(self) -> Job:
        def steps() -> None:
            self._configure({})
            # One compiler at a time, or their reports would interleave in the log.
            self._run("make", "trt_deform")

        self._once([], steps)
        return self

    def compile_adapters(self, header_sets: Sequence[Path]) -> list[str]:
        """Compile each adapter that each TensorRT can use, and name the pairs."""
        pairs = [(folder, adapter) for folder in header_sets for adapter in _adapters(folder)]

        def steps() -> None:
            for folder, adapter in pairs:
                options = {"TENSORRT_INCLUDE_DIR": str(folder), "TRT_DEFORM_ADAPTER": adapter}
                self._configure({**options, "TENSORRT_LIBRARY": ""})
                for old in self.folder.rglob("tensorrt/*.o"):
                    old.unlink()
                makefile = (self.folder / "Makefile").read_text()
                self._run("make", *re.findall(r"^(tensorrt/\w+\.cpp\.o):", makefile, re.MULTILINE))

        headers = {str(path): path.read_bytes() for f in header_sets for path in f.glob("*.h")}
        self._once([compiler.sources_id(headers)], steps)
        return [f"{folder.name} {adapter}" for folder, adapter in pairs]

    def kernels(self) -> list[ptxas.Kernel]:
        return ptxas.parse(self.log.read_text(errors="replace"))

    def objects(self) -> list[Path]:
        return sorted((self.folder / "CMakeFiles/trt_deform_objects.dir").rglob("*.o"))

    def _once(self, inputs: list[str], steps: Callable[[], None]) -> None:
        stamp = self.folder / "done.json"
        key = json.dumps([self.options, str(self.cmake), self.nvcc.version, *inputs])
        if stamp.exists() and stamp.read_text() == key:
            return
        sys.stderr.write(f"Compiling {self.name} with CUDA {self.nvcc.version}\n")  # in one piece
        shutil.rmtree(self.folder, ignore_errors=True)
        compiler.write_sources(self.sources, self.folder / "plugins")
        steps()
        stamp.write_text(key)

    def _configure(self, extra: Mapping[str, str]) -> None:
        options = [f"-D{name}={value}" for name, value in {**self.options, **extra}.items()]
        self._run(str(self.cmake), "plugins", "-G", "Unix Makefiles", *options)

    def _run(self, *command: str) -> None:
        environment = compiler.environment(self.nvcc)
        with open(self.log, "a") as log:
            if subprocess.call(command, cwd=self.folder, env=environment, stdout=log, stderr=log):
                raise compiler.failure(self.log)


def _host_options(cxx: str) -> dict[str, str]:
    return {"CMAKE_CXX_COMPILER": cxx, "CMAKE_CUDA_HOST_COMPILER": cxx}


def _adapters(headers: Path) -> list[str]:
    found = toolchain.read_headers(headers)
    return ["V2", "V3"] if found and toolchain.numbers(found.version) >= (10, 0) else ["V2"]


def _require_x86() -> None:
    if platform.machine() != "x86_64":
        raise installers.MissingToolError(
            "The cross-compile needs an x86-64 machine.", "On a board, run `trt-deform plugins`."
        )


def compile_boards() -> dict[str, Job]:
    _require_x86()
    with compiler.locked(FOLDER):
        sources = compiler.read_sources()
        jobs = [Job(name, target, sources) for name, target in TARGETS.items()]
        with ThreadPoolExecutor(compiler.job_count()) as pool:
            return {job.name: job for job in pool.map(Job.compile, jobs)}


def compile_adapters(headers: Path) -> list[str]:
    """For Arm, against the TensorRT headers in `headers` or in each of its subfolders."""
    _require_x86()
    folders = [headers.resolve(), *sorted(headers.resolve().glob("*"))]
    sets = [folder for folder in folders if toolchain.read_headers(folder)]
    if not sets:
        raise InputError(
            f"Neither {headers} nor a subfolder of it has NvInferVersion.h.",
            "Copy include/ of each release branch of NVIDIA/TensorRT into a subfolder of its own.",
        )
    with compiler.locked(FOLDER):
        return Job("adapters", TARGETS["arm"], compiler.read_sources()).compile_adapters(sets)


def _summary(job: Job, arch: int) -> str:
    kernels = [kernel for kernel in job.kernels() if kernel.arch == arch]
    frames = [f"\n  {kernel.local_memory()}" for kernel in kernels if kernel.stack_bytes]
    return (
        f"sm_{arch}{' for Arm' if job.target.arm else ''}, CUDA {job.nvcc.version}: {len(kernels)} "
        f"kernels, at most {max(k.registers for k in kernels)} registers{''.join(frames)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Compile the plugin library for every Jetson.")
    parser.add_argument(
        "--headers",
        type=Path,
        default=os.environ.get("TRT_DEFORM_HEADER_SETS") or None,
        help="a folder with one subfolder of headers for each TensorRT (TRT_DEFORM_HEADER_SETS)",
    )
    headers = parser.parse_args().headers
    try:
        for job in compile_boards().values():
            print(*(_summary(job, arch) for arch in job.target.archs), sep="\n")
        print("Adapters:", ", ".join(compile_adapters(headers)) if headers else "need --headers")
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
