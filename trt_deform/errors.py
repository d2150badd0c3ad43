"""The failures that a user can cause or fix, and the one that is trt-deform's own."""

from __future__ import annotations

import errno
import os
import re
from contextlib import contextmanager
from typing import Iterator

_DISK = "Free some space there, or write to another disk; TMPDIR names the temporary folder."
_HOST = "Close other programs, use smaller shapes, or add swap."
_GPU = "Stop other programs that use the GPU, or use smaller shapes or a lower --workspace."
# As CUDA, TensorRT, torch, onnxruntime, protobuf, compilers and libc say it; the first match wins.
_SHORTAGES = (
    ("no space left on device|database or disk is full", "no space is left on the disk", _DISK),
    ("disk quota exceeded", "the disk quota is used up", _DISK),
    ("file too large", "the file is too large for this disk, or for `ulimit -f`", _DISK),
    (
        r"(cuda|cumem|gpu)[^\n]*out of memory|cuda_error_out_of_memory|cudaerrormemoryallocation"
        r"|outofmemory\b|insufficient (device )?memory",
        "the GPU is out of memory",
        _GPU,
    ),
    (
        "out of memory|bad.alloc|(cannot|can't|failed to|unable to) allocate memory"
        "|not enough memory|arena alloc failed|memory exhausted",
        "this machine is out of memory",
        _HOST,
    ),
)


class Error(Exception):
    """An expected failure: what went wrong, and what to do about it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\nRemedy: {self.remedy}" if self.remedy else self.cause


class SetupError(Error):
    """A package, compiler, driver or GPU is missing, or does not match the others."""


class InputError(Error):
    """An argument, array or file is not what was expected."""


class PluginError(Error):
    """The native library refused an operator's attributes, shapes or launch."""


class ExportError(Error):
    """A model or graph cannot be converted faithfully."""


class BuildError(Error):
    """TensorRT could not parse or build a model."""


class EngineError(Error):
    """An engine could not be loaded or run."""


class VerificationError(Error):
    """An engine's outputs differ from the reference."""


class StaleError(InputError, VerificationError):
    """A side file belongs to another model than the one beside it."""


class ResourceError(Error):
    """Memory or disk space ran out."""


class InternalError(Error):
    """A fault in trt-deform itself. Its `__cause__` is the exception that was not expected."""


def shortage(failure: BaseException | str) -> tuple[str, str] | None:
    """What ran out, and the remedy, if that is what an exception or a log tells of."""
    if isinstance(failure, str):
        text = failure
    elif isinstance(failure, OSError) and failure.errno:  # its text would have a file's name too
        text = os.strerror(failure.errno)
    else:
        text = str(failure)
    for pattern, cause, remedy in _SHORTAGES:
        if re.search(pattern, text.lower()):
            return cause, remedy
    if isinstance(failure, MemoryError):
        return shortage(os.strerror(errno.ENOMEM))
    earlier = None if isinstance(failure, str) else failure.__cause__
    return shortage(earlier) if earlier else None


def raise_if_exhausted(error: BaseException, what: str = "Cannot go on") -> None:
    """Call this first in a broad handler, which would otherwise blame a file or a model."""
    if isinstance(error, ResourceError):
        raise error
    if found := shortage(error):
        raise ResourceError(f"{what}: {found[0]}.", found[1]) from error


@contextmanager
def own_faults(what: str = "Cannot go on") -> Iterator[None]:
    """Raise InternalError for whatever is no Error, no shortage and no refusal by the system."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise_if_exhausted(error, what)
        if isinstance(error, OSError):
            raise
        raise internal(error, what) from error


def internal(error: BaseException, what: str = "Cannot go on") -> InternalError:
    return InternalError(
        f"{what}, because of a fault in trt-deform ({type(error).__name__}: {error}).",
        "Please report it in trt-deform's issue tracker, with the traceback and the output of "
        "`trt-deform doctor`. On the command line, --verbose shows the traceback.",
    )
