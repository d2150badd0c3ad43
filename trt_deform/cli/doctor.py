"""`trt-deform doctor`: what this machine has, what is wrong with it, and the fixes."""

from __future__ import annotations

import functools
import importlib
import json
import os
import platform
import sys
import warnings
from dataclasses import asdict, dataclass, field
from typing import Callable, Iterator, Mapping

import numpy as np

from trt_deform.errors import Error, SetupError
from trt_deform.library import abi, native
from trt_deform.operators import SPECS
from trt_deform.system import board, driver, toolchain
from trt_deform.system.toolchain import Found, numbers, sm

from . import selftest

REPORT_VERSION = 1
OK, WARNING, FAULT, SKIPPED = "ok", "warning", "fault", "skipped"
_GIB = 1 << 30
_FOR_COMPILING = ("nvcc", "cuda runtime", "cmake", "tensorrt headers")


@dataclass
class Finding:
    status: str
    detail: str
    fix: str = ""
    facts: Mapping[str, object] = field(default_factory=dict)


def main(as_json: bool = False, device: int = 0) -> int:
    """Print the report. Return 1 if it has a fault, else 0."""
    findings = {}
    for name, finding in _Examination(device).run():
        findings[name] = finding
        if not as_json:  # line by line: if a broken install kills the process, this shows where
            print(_format(name, finding), flush=True)
    faults = [name for name, finding in findings.items() if finding.status == FAULT]
    if as_json:
        checks = {name: asdict(finding) for name, finding in findings.items()}
        print(json.dumps({"version": REPORT_VERSION, "ok": not faults, "checks": checks}, indent=2))
    elif faults:
        print(f"\nNot ready. Fix, from the top: {', '.join(faults)}.")
    else:
        print("\nReady: this machine can build and run engines.")
    return 1 if faults else 0


def _format(name: str, finding: Finding) -> str:
    text = finding.detail + (f"\nFix: {finding.fix}" if finding.fix else "")
    status = finding.status.upper() if finding.status == FAULT else finding.status
    return f"{status:9}{name:20}" + text.replace("\n", "\n" + " " * 29)


def _located(found: Found | toolchain.Nvcc) -> Finding:
    facts = {"version": found.version, "path": str(found.path)}
    return Finding(OK, f"{found.version}, {found.path}", facts=facts)


class _Examination:
    """The checks. Each keeps what it finds for later ones, which skip if that is missing."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.board = board.read_board()
        self.shipped = bool(os.environ.get("TRT_DEFORM_LIBRARY"))
        self.gpu: driver.Device | None = None
        self.nvcc: toolchain.Nvcc | None = None
        self.bound: Found | None = None
        self.library: abi.Library | None = None
        self.faults: set[str] = set()

    def run(self) -> Iterator[tuple[str, Finding]]:
        checks: dict[str, Callable[[], Finding]] = {
            "board": self.check_board,
            "jetpack": self.check_jetpack,
            "python": self.check_python,
            "memory": self.check_memory,
            "driver": self.check_driver,
            "nvcc": self.check_nvcc,
            "cuda runtime": self.check_runtime,
            "cmake": self.check_cmake,
            "tensorrt bindings": self.check_bindings,
            "tensorrt library": self.check_tensorrt,
            "tensorrt headers": self.check_headers,
            "pycuda": self.check_pycuda,
            "plugin library": self.check_library,
            **{op: functools.partial(self.check_launch, op) for op in SPECS},
        }
        for name, check in checks.items():
            try:
                finding = check()
            except Error as error:
                finding = Finding(FAULT, error.cause, error.remedy)
            except Exception as error:  # a broken install can raise anything
                fix = "Reinstall this part. If that does not help, report this output."
                finding = Finding(FAULT, f"{type(error).__name__}: {error}", fix)
            if finding.status == FAULT and self.shipped and name in _FOR_COMPILING:
                finding = Finding(SKIPPED, f"{finding.detail} TRT_DEFORM_LIBRARY does without it.")
            if finding.status == FAULT:
                self.faults.add(name)
            yield name, finding

    def check_board(self) -> Finding:
        model = self.board.model or f"{platform.system()} on {platform.machine()}"
        arch = f", sm_{self.board.arch}" if self.board.arch else ""
        return Finding(OK, model + arch, facts={"model": model, "arch": self.board.arch})

    def check_jetpack(self) -> Finding:
        jetpack = self.board.jetpack
        if not jetpack:
            reason = "/etc/nv_tegra_release is missing" if self.board.is_jetson else "not a Jetson"
            return Finding(SKIPPED, reason)
        name = f"{jetpack.name} (Jetson Linux {self.board.release})"
        facts = {"version": jetpack.name, "release": self.board.release, "target": jetpack.target}
        if not jetpack.target:
            fix = "Flash JetPack 5.1 or later or, on a Nano or TX2, 4.6.1 or later."
            return Finding(FAULT, f"{name} has too old a TensorRT.", fix, facts)
        detail = f"{name}; export with --target {jetpack.target}"
        if jetpack.target == "jetpack4":
            fix = "The runner needs TensorRT 8.5. Use jetson/jetpack4/build.sh and infer.py."
            return Finding(FAULT, detail, fix, facts)
        return Finding(OK, detail, facts=facts)

    def check_python(self) -> Finding:
        facts = {"version": platform.python_version(), "numpy": np.__version__}
        detail = f"{facts['version']} with numpy {facts['numpy']}, {sys.executable}"
        return Finding(OK, detail, facts=facts)

    def check_memory(self) -> Finding:
        rows = board.read_memory()
        if not {"MemTotal", "MemAvailable"} <= set(rows):
            return Finding(SKIPPED, "/proc/meminfo cannot be read")
        total, available, swap = rows["MemTotal"], rows["MemAvailable"], rows.get("SwapTotal", 0)
        facts = {"total": total, "available": available, "swap": swap}
        detail = f"{available / _GIB:.1f} of {total / _GIB:.1f} GiB free, {swap / _GIB:.1f} of swap"
        if available < 2 * _GIB:
            fix = "Builds may be killed. Stop the desktop: `sudo systemctl isolate multi-user`."
            return Finding(WARNING, detail, fix, facts)
        return Finding(OK, detail, facts=facts)

    def check_driver(self) -> Finding:
        try:
            gpu = self.gpu = driver.device(self.device)
        except SetupError as error:
            if not self.board.is_jetson:
                raise
            if any(toolchain.ROOT.glob("usr/lib/*-linux-gnu/*/libcuda.so*")):
                fix = "Run `sudo usermod -aG video,render $USER` and log in again."
            else:
                fix = "Run `sudo apt install --reinstall nvidia-l4t-cuda`."
            fix += " Start a container with `--runtime nvidia`."
            return Finding(FAULT, error.cause, fix)
        detail = (
            f"for CUDA {driver.version()}; GPU {gpu.index} is {gpu.name}, sm_{gpu.arch}, "
            f"{gpu.sm_count} SMs, {gpu.memory / _GIB:.1f} GiB"
        )
        return Finding(OK, detail, facts={"version": driver.version(), **asdict(gpu)})

    def check_nvcc(self) -> Finding:
        arch = self.gpu.arch if self.gpu else self.board.arch
        self.nvcc = toolchain.find_nvcc([arch] if arch else [], driver.version())
        return _located(self.nvcc)

    def check_runtime(self) -> Finding:
        if not self.nvcc:
            return Finding(SKIPPED, "needs nvcc")
        folders = ("lib64", "lib", "lib/*-linux-gnu", "targets/*/lib")
        for folder in folders:
            for path in self.nvcc.home.glob(f"{folder}/libcudart_static.a"):
                return _located(Found(path, ".".join(self.nvcc.version.split(".")[:2])))
        package = "cuda-cudart-dev-{}-{}".format(*numbers(self.nvcc.version))
        fix = f"Run `sudo apt install {package}`."
        return Finding(FAULT, f"libcudart_static.a is missing from {self.nvcc.home}.", fix)

    def check_cmake(self) -> Finding:
        cmake = toolchain.find_cmake()
        toolchain.find_generator()
        return _located(cmake)

    def check_bindings(self) -> Finding:
        try:
            self.bound = toolchain.bound_tensorrt()
        except SetupError as error:
            for package in toolchain.ROOT.glob("usr/lib/python3*/dist-packages/tensorrt"):
                if str(package.parent) not in sys.path:
                    python = f"/usr/bin/{package.parent.parent.name}"
                    fix = (
                        f"They are in {package.parent}, which this Python does not search. Run "
                        f"`{python} -m venv --system-site-packages DIR` and install in that."
                    )
                    return Finding(FAULT, error.cause, fix)
            raise
        name, version = toolchain.import_tensorrt().__name__, self.bound.version
        facts = {"module": name, "version": version}
        if name == "tensorrt" and numbers(version) < (8, 5):
            fix = "Upgrade to JetPack 5.1, or use jetson/jetpack4/build.sh and infer.py."
            return Finding(FAULT, f"The runner needs TensorRT 8.5; this is {version}.", fix, facts)
        return Finding(OK, f"{name} {version}", facts=facts)

    def check_tensorrt(self) -> Finding:
        system = toolchain.system_tensorrt()
        used = self.bound or system
        if not used:
            command = (
                "sudo apt install tensorrt" if self.board.is_jetson else "pip install tensorrt"
            )
            return Finding(FAULT, "libnvinfer was not found.", f"Run `{command}`.")
        finding = _located(used)
        if system and numbers(system.version) != numbers(used.version):
            finding.status = WARNING
            finding.detail += f"; but C++ programs will load {system.version}, {system.path}"
            finding.fix = "To share engines with them, run `pip uninstall tensorrt tensorrt-rtx`."
        return finding

    def check_headers(self) -> Finding:
        tensorrt = self.bound or toolchain.system_tensorrt()
        if not tensorrt:
            return Finding(SKIPPED, "needs the TensorRT library")
        headers = toolchain.find_headers(tensorrt)
        if headers:
            return _located(headers)
        native.require_python_adapter(tensorrt, toolchain.header_sets(tensorrt.path))
        return Finding(
            WARNING,
            f"none for {tensorrt.version}, so the plugins will be registered from Python only",
            "For trtexec, DeepStream or Triton, run `sudo apt install libnvinfer-dev`.",
        )

    def check_pycuda(self) -> Finding:
        try:
            importlib.import_module("pycuda.driver")
        except ImportError as error:
            if "libcuda.so" in str(error) and not self.gpu:
                return Finding(SKIPPED, "installed, but it needs the driver")
            home = self.nvcc.home if self.nvcc else "/usr/local/cuda"
            fix = f"Run `PATH={home}/bin:$PATH CUDA_ROOT={home} pip install pycuda`."
            if self.board.is_jetson:
                fix = "Run `jetson/setup.sh`, which compiles it against JetPack's CUDA and numpy."
            return Finding(FAULT, f"`import pycuda.driver` failed: {error}.", fix)
        version = importlib.import_module("pycuda").VERSION_TEXT
        return Finding(OK, version, facts={"version": version})

    def check_library(self) -> Finding:
        missing = sorted(self.faults & {"nvcc", "cuda runtime", "cmake"})
        if missing:
            return Finding(SKIPPED, f"needs {' and '.join(missing)}")
        # The kernels can be tried even where TensorRT is at fault.
        with_tensorrt = bool(self.bound) and "tensorrt headers" not in self.faults
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", native.StaleLibraryWarning)
            self.library = native.load_library(self.device if self.gpu else 0, with_tensorrt)
        info = self.library.info
        adapter = f"TensorRT {info['tensorrt']}" if info["adapter"] else "no C++ adapter"
        detail = f"{sm(info['archs'])}, CUDA {info['cuda']}, {adapter}\n{self.library.path}"
        fix = " ".join(str(w.message) for w in caught if w.category is native.StaleLibraryWarning)
        return Finding(WARNING if fix else OK, detail, fix, {**info, "path": self.library.path})

    def check_launch(self, op: str) -> Finding:
        if not self.gpu or not self.library:
            return Finding(SKIPPED, "needs the plugin library" if self.gpu else "needs a GPU")
        limits = selftest.TOLERANCES
        errors = {dtype: selftest.measure(self.library, op, dtype, self.device) for dtype in limits}
        detail = "launched; error " + ", ".join(f"{e:.1e} in {d}" for d, e in errors.items())
        facts = {dtype: error if np.isfinite(error) else None for dtype, error in errors.items()}
        if all(errors[dtype] <= limit for dtype, limit in limits.items()):
            return Finding(OK, detail, facts=facts)
        fix = "The kernel gives wrong results on this GPU. Do not use it, and report this output."
        return Finding(FAULT, detail, fix, facts)
