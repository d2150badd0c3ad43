"""TensorRT with the plugins registered, and the errors that it logs."""

from __future__ import annotations

import functools
import logging
import threading
from collections import deque
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from trt_deform.errors import EngineError, SetupError, shortage
from trt_deform.system import toolchain

from . import abi, native, plugin_v3

if TYPE_CHECKING:
    from tensorrt import DataType, ILogger

PLUGIN_PREFIX = "trt_deform: "
_OLDEST = (8, 5)
_SHOWN_ERRORS = 4
_DTYPES = {"FLOAT": "float32", "HALF": "float16"}  # the others are spelled as in NumPy

_lock = threading.Lock()
_log = logging.getLogger("trt_deform.tensorrt")
# TensorRT keeps one logger for the process and calls it from threads of its own.
# Each error has its place in the log, its thread and its text.
_errors: deque[tuple[int, int, str]] = deque([(0, 0, "")], maxlen=256)
_timed = 0


@functools.lru_cache(maxsize=None)
def tensorrt() -> ModuleType:
    trt = toolchain.import_tensorrt()
    if not is_rtx(trt) and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise SetupError(
            f"The runner needs TensorRT 8.5 or later, and this is {trt.__version__}.",
            "On JetPack 4, use trtexec and the script in jetson/, as docs/jetson.md describes.",
        )
    return trt


def is_rtx(trt: ModuleType) -> bool:
    return "rtx" in trt.__name__


def version() -> str:
    """Such as "TensorRT 8.5.2.2" or "TensorRT-RTX 1.7.1.116"."""
    trt = tensorrt()
    return f"TensorRT{'-RTX' * is_rtx(trt)} {trt.__version__}"


def numpy_dtype(data_type: DataType, name: str) -> np.dtype:
    """Stands in for trt.nptype, which in 8.5 crashes with NumPy 1.24."""
    try:
        return np.dtype(_DTYPES.get(data_type.name, data_type.name.lower()))
    except TypeError:
        raise EngineError(
            f"{name!r} has the type {data_type.name}, which NumPy lacks.",
            "Give the model FP32 or FP16 inputs and outputs.",
        ) from None


def _record(message: str) -> None:
    _errors.append((_errors[-1][0] + 1, threading.get_ident(), message.strip()))


@functools.lru_cache(maxsize=None)
def logger() -> ILogger:
    """Keeps errors for `explain`; everything goes to the `trt_deform.tensorrt` Python logger."""
    trt = tensorrt()
    error, warning = int(trt.ILogger.Severity.ERROR), int(trt.ILogger.Severity.WARNING)

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: ILogger.Severity, message: str) -> None:
            if int(severity) <= error:
                _record(message)
            elif "Timing Runner" in message:
                global _timed
                _timed += 1
            _log.log(logging.INFO if int(severity) <= warning else logging.DEBUG, "%s", message)

    return Logger()


def timed() -> int:
    """How many kinds of kernel TensorRT 8 has begun to time for a layer, in all builds."""
    return _timed


def mark() -> int:
    """The present place in the error log."""
    return _errors[-1][0]


def errors_since(start: int) -> list[str]:
    return list(dict.fromkeys(text for place, _, text in list(_errors) if place > start))


def plugin_failed(start: int) -> bool:
    """Whether a plugin has logged an error on this thread since `start`."""
    own = threading.get_ident()
    return any(p > start and t == own and PLUGIN_PREFIX in text for p, t, text in list(_errors))


def explain(what: str, messages: list[str], remedy: str) -> tuple[str, str]:
    """A cause and a remedy. A plugin's own error says more than those that TensorRT adds to it."""
    for message in messages:
        if PLUGIN_PREFIX in message and not shortage(message):
            cause, _, own_remedy = message.partition(PLUGIN_PREFIX)[2].partition("\n")
            return f"{what}: {cause}", own_remedy.strip() or remedy
    if lacking := shortage("\n".join(messages)):
        what, remedy = f"{what}, because {lacking[0]}", lacking[1]
    details = "".join(f"\n  {message}" for message in messages[:_SHOWN_ERRORS])
    return f"{what}{':' if details else '.'}{details}", remedy


def load_plugins(device: int) -> abi.Library:
    """The native library for a GPU, with its plugins in TensorRT's registry."""
    with _lock:
        _register_builtin_plugins()
        library = native.load_library(device)
        if library.info["adapter"] is None:
            plugin_v3.register(tensorrt(), library, lambda text: _record(PLUGIN_PREFIX + text))
        return library


@functools.lru_cache(maxsize=None)
def _register_builtin_plugins() -> None:
    # Before TensorRT 10, InstanceNormalization is one of these, and its engines need it to load.
    trt, log = tensorrt(), logger()
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(log, "")
