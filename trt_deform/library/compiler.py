"""One compile of plugins/ through CMake, and the cache that keeps its result."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Iterator, Mapping, Sequence

from trt_deform import files
from trt_deform.errors import SetupError, raise_if_exhausted, shortage
from trt_deform.system import toolchain
from trt_deform.system.toolchain import Found, Nvcc

LIBRARY_NAME = "libtrt_deform.so"
_RECORD_VERSION = 1
_MEMORY_PER_JOB = 2 << 30


def sources_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "plugins", package.parent / "plugins"):  # a wheel, a checkout
        if (folder / "CMakeLists.txt").is_file():
            return folder
    raise SetupError(f"The plugin sources are missing from {package}.", "Reinstall trt-deform.")


def read_sources() -> dict[str, bytes]:
    """Every file of the CMake project, by relative path."""
    top, sources = sources_folder(), {}
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = [
            name
            for name in subfolders
            if not name.startswith(".") and not Path(folder, name, "CMakeCache.txt").exists()
        ]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            sources[path.relative_to(top).as_posix()] = path.read_bytes()
    return sources


def sources_id(sources: Mapping[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, data in sorted(sources.items()):
        digest.update(f"{name}\0{len(data)}\0".encode() + data)
    return digest.hexdigest()[:16]


def write_sources(sources: Mapping[str, bytes], folder: Path) -> None:
    """Compiling a copy means that an edit made meanwhile cannot be filed under the old hash."""
    for name, data in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def cache_folder() -> Path:
    if os.environ.get("TRT_DEFORM_CACHE"):
        return Path(os.environ["TRT_DEFORM_CACHE"]).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trt-deform")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Exclude other processes and threads. The system frees the lock if its holder is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another process that is compiling the plugins", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def job_count() -> int:
    """A Jetson has more cores than it has memory for compilers."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _MEMORY_PER_JOB))


def environment(nvcc: Nvcc) -> dict[str, str]:
    """The environment for CMake and make."""
    # pip's toolkit keeps the runtime in lib/, but its nvcc looks only in lib64/.
    folders = filter(None, [str(nvcc.home / "lib"), os.environ.get("LIBRARY_PATH")])
    # A calling make's flags name a job server that is closed to us.
    return {**os.environ, "LIBRARY_PATH": ":".join(folders), "MAKEFLAGS": ""}


@dataclass(frozen=True)
class Build:
    """All that decides what is in a library. Without `tensorrt`, it has no C++ adapter."""

    sources: Mapping[str, bytes]
    archs: tuple[int, ...]
    nvcc: Nvcc
    tensorrt: Found | None = None
    headers: Found | None = None

    @property
    def folder(self) -> Path:
        parts = (
            platform.machine(),
            "sm" + "_".join(map(str, self.archs)),
            f"cuda{self.nvcc.version}",
            f"trt{self.tensorrt.version}" if self.tensorrt else "notrt",
            sources_id(self.sources),
        )
        return cache_folder() / "-".join(parts)

    @property
    def library(self) -> Path:
        return self.folder / LIBRARY_NAME

    def ensure(self) -> Path:
        """The path of the cached library, which is compiled first if need be."""
        if self._is_cached():  # checked before locking, so that a read-only cache works
            return self.library
        try:
            with locked(self.folder):
                if not self._is_cached():
                    self._compile()
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise_if_exhausted(error, "Cannot compile the plugins")
            raise SetupError(
                f"Cannot write to the cache {cache_folder()}: {error.strerror or error}.",
                "Name a writable folder that has free space in TRT_DEFORM_CACHE.",
            ) from error
        return self.library

    def _record(self) -> bytes:
        """Ties the library's bytes to its key, so a damaged or copied-in file is not loaded."""
        checksum = hashlib.sha256(self.library.read_bytes()).hexdigest()
        record = {"version": _RECORD_VERSION, "key": self.folder.name, "sha256": checksum}
        return json.dumps(record).encode()

    def _is_cached(self) -> bool:
        try:
            return (self.folder / "build.json").read_bytes() == self._record()
        except OSError:
            return False

    def _compile(self) -> None:
        cmake, generator = str(toolchain.find_cmake().path), toolchain.find_generator()
        for leftover in self.folder.glob("work-*"):  # from a process that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        adapter = f", TensorRT {self.tensorrt.version}" if self.tensorrt else ""
        title = (
            f"Compiling the plugins for {toolchain.sm(self.archs)} "
            f"(CUDA {self.nvcc.version}{adapter}), once"
        )
        work = Path(tempfile.mkdtemp(prefix="work-", dir=self.folder))
        try:
            write_sources(self.sources, work / "plugins")
            with _Progress(title) as progress, open(self.folder / "build.log", "w") as log:
                # Spelled as CMake 3.10 needs: it has no -S, -B or --parallel.
                configure = [cmake, "plugins", "-G", generator, *self._options()]
                build = [cmake, "--build", ".", "--target", "trt_deform", "--", f"-j{job_count()}"]
                for command in (configure, build):
                    if self._run(command, work, log, progress):
                        raise failure(Path(log.name))
            files.write_bytes(self.library, next(work.rglob(LIBRARY_NAME)).read_bytes())
            files.write_bytes(self.folder / "build.json", self._record())
        finally:
            shutil.rmtree(work, ignore_errors=True)

    def _options(self) -> list[str]:
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": self.nvcc.path,
            "TRT_DEFORM_ARCHS": ";".join(map(str, self.archs)),
            "TRT_DEFORM_SOURCES_ID": sources_id(self.sources),
            "TRT_DEFORM_ADAPTER": "AUTO" if self.tensorrt else "NONE",
        }
        if self.tensorrt and self.headers:
            options["TENSORRT_INCLUDE_DIR"] = self.headers.path
            options["TENSORRT_LIBRARY"] = self.tensorrt.path
        return [f"-D{name}={value}" for name, value in options.items()]

    def _run(self, command: Sequence[str], work: Path, log: IO[str], progress: _Progress) -> int:
        print(*command, file=log, flush=True)
        with subprocess.Popen(
            command,
            cwd=work,
            env=environment(self.nvcc),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                for line in process.stdout or ():
                    print(line, end="", file=log, flush=True)
                    progress.update(line)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
        return process.returncode


def failure(log: Path) -> SetupError:
    """The error for a failed compile, quoting its log from the first complaint."""
    lines = log.read_text(errors="replace").splitlines()
    # The system kills a compiler without a word when memory runs out.
    killed = r"Killed signal terminated|Killed \(program|^Killed$|died due to signal 9"
    if lacking := shortage(re.sub(killed, "out of memory", "\n".join(lines), flags=re.M)):
        return SetupError(
            f"Compiling the plugins failed, because {lacking[0]}. The whole output is in {log}.",
            f"{lacking[1]} TRT_DEFORM_CACHE names the folder that is compiled in.",
        )
    # make's own last words, such as "Error 1", never give the cause.
    errors = [i for i, line in enumerate(lines) if re.search(r"(?i)\b(error|fatal) ?(:|at)", line)]
    first = errors[0] if errors else -8
    return SetupError(
        "Compiling the plugins failed:\n" + "\n".join(lines[first:][:8]),
        f"Run `trt-deform doctor`. The whole output is in {log}.",
    )


class _Progress:
    """One line on stderr, which on a terminal follows the build's percentage."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._start = time.monotonic()

    def __enter__(self) -> _Progress:
        print(f"{self._title} ...", end="", file=sys.stderr, flush=True)
        return self

    def update(self, line: str) -> None:
        step = re.match(r"\[ *(\d+%|\d+/\d+)\]", line)
        if step and sys.stderr.isatty():
            print(f"\r{self._title} ... {step[1]}", end="", file=sys.stderr, flush=True)

    def __exit__(self, error: object, *_: object) -> None:
        seconds = time.monotonic() - self._start
        print(" stopped" if error else f" done in {seconds:.0f} s", file=sys.stderr, flush=True)
