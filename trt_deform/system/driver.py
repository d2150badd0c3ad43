"""A small ctypes layer on the CUDA driver, for what must work without pycuda or is not in it."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_ulonglong, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable, Union

from trt_deform.errors import Error, InputError, SetupError

from . import undo

if TYPE_CHECKING:
    Argument = Union[None, int, ctypes._CData, ctypes._CArgObject]  # the last is `byref`'s

# CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode and CUevent_flags in cuda.h
_SM_COUNT, _INTEGRATED, _CAN_MAP, _MAJOR, _MINOR = 16, 18, 19, 75, 76
_POINTER_DEVICE, _POINTER_RANGE_START = 9, 11
_CAPTURE_THREAD_LOCAL = 1
_EVENT_DISABLE_TIMING = 2
# CUresult
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NOT_READY = 2, 3, 600

FREE_MEMORY = "Close other engines and programs to free memory, or use smaller shapes."
USE_SPAWN = (
    'If you use multiprocessing, start workers with `multiprocessing.get_context("spawn")`, and '
    "load the engine in each. Or fork before anything uses the GPU."
)
_REMEDIES = {
    _OUT_OF_MEMORY: FREE_MEMORY,
    # The driver's answer in a forked child, whichever library the parent used it through.
    _NOT_INITIALIZED: f"CUDA does not survive a fork. {USE_SPAWN} If this process was not forked, "
    "run `trt-deform doctor`.",
}


class DriverError(Error):
    """A CUDA driver call failed."""


@dataclass(frozen=True)
class Device:
    """A GPU. An `integrated` one shares the CPU's memory, as on a Jetson."""

    index: int
    name: str
    arch: int  # 87 for sm_87
    sm_count: int
    integrated: bool
    can_map: bool
    memory: int  # bytes


@functools.lru_cache(maxsize=None)
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "No NVIDIA GPU driver was found: libcuda.so.1 cannot be loaded.",
            "Run this on a machine with an NVIDIA GPU. Start a container with `--runtime nvidia`.",
        ) from error
    status = library.cuInit(0)
    if status:
        raise SetupError(
            f"The NVIDIA driver found no usable GPU: {_describe(library, status)}.",
            _REMEDIES.get(status)
            or "Check CUDA_VISIBLE_DEVICES and, on a Jetson, that you are in the `video` group.",
        )
    return library


def _describe(library: ctypes.CDLL, status: int) -> str:
    text = c_char_p()
    library.cuGetErrorString(status, byref(text))
    return f"{(text.value or b'unknown error').decode()} (CUDA error {status})"


def call(function: str, *arguments: Argument) -> None:
    """Call a driver function. Pointers and sizes must be ctypes values, not plain integers."""
    status = getattr(_library(), function)(*arguments)
    if status:
        raise _failure(function, status)


def _failure(function: str, status: int) -> DriverError:
    return DriverError(
        f"{function} failed: {_describe(_library(), status)}.",
        _REMEDIES.get(status, "Run `trt-deform doctor`."),
    )


def _get(kind: type[c_int | c_size_t | c_void_p], function: str, *arguments: Argument) -> int:
    """Call a function whose first parameter receives its result."""
    result = kind()
    call(function, byref(result), *arguments)
    return int(result.value or 0)


def require_gpu() -> None:
    """Raise a SetupError that says why, if the driver cannot be used."""
    _library()


def device_count() -> int:
    """The number of GPUs: 0 if there is no driver."""
    try:
        return _get(c_int, "cuDeviceGetCount")
    except SetupError:
        return 0


def version() -> str | None:
    """The newest CUDA that the driver supports, such as "11.4"; None if it cannot be used."""
    try:
        number = _get(c_int, "cuDriverGetVersion")
    except SetupError:
        return None
    return f"{number // 1000}.{number % 1000 // 10}"


def device(index: int = 0) -> Device:
    """Describe a GPU, without creating a context on it."""
    count = _get(c_int, "cuDeviceGetCount")
    if not isinstance(index, int) or not 0 <= index < count:
        raise InputError(
            f"There is no GPU {index!r}: this machine has {count}.",
            f"Give a device number from 0 to {count - 1}.",
        )
    handle = _get(c_int, "cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), handle)

    def attribute(code: int) -> int:
        return _get(c_int, "cuDeviceGetAttribute", code, handle)

    return Device(
        index=index,
        name=name.value.decode(errors="replace"),
        arch=10 * attribute(_MAJOR) + attribute(_MINOR),
        sm_count=attribute(_SM_COUNT),
        integrated=bool(attribute(_INTEGRATED)),
        can_map=bool(attribute(_CAN_MAP)),
        memory=_get(c_size_t, "cuDeviceTotalMem_v2", handle),
    )


class PrimaryContext:
    """Inside `with`, a GPU's primary context is current; the caller's comes back afterwards.

    That context is the one that the CUDA runtime uses, and so TensorRT, torch and the plugins.
    """

    def __init__(self, index: int) -> None:
        handle = _get(c_int, "cuDeviceGet", device(index).index)
        context = c_void_p(_get(c_void_p, "cuDevicePrimaryCtxRetain", handle))
        self._push = functools.partial(_library().cuCtxPushCurrent_v2, context)
        self._pop = functools.partial(_library().cuCtxPopCurrent_v2, byref(c_void_p()))

    def __enter__(self) -> None:
        if status := undo.do(self._push, self._pop):
            undo.forget()
            raise _failure("cuCtxPushCurrent_v2", status)

    def __exit__(self, *_: object) -> None:
        undo.last()


@functools.lru_cache(maxsize=None)
def primary_context(index: int) -> PrimaryContext:
    """Retained once and for the life of the process; any thread may enter it."""
    return PrimaryContext(index)


def current_context() -> int:
    """The calling thread's context, or 0."""
    return _get(c_void_p, "cuCtxGetCurrent")


def free_memory() -> int:
    """Free bytes on the current context's GPU."""
    return _get(c_size_t, "cuMemGetInfo_v2", byref(c_size_t()))


def device_of(address: int) -> int | None:
    """The GPU that `address` belongs to, or None if CUDA does not know the address."""
    index = c_int()
    failed = _library().cuPointerGetAttribute(byref(index), _POINTER_DEVICE, c_uint64(address))
    return None if failed else index.value


def allocation_of(address: int) -> int:
    """The start of the allocation that holds `address`, or 0 if CUDA does not know the address."""
    start = c_uint64()
    failed = _library().cuPointerGetAttribute(byref(start), _POINTER_RANGE_START, c_uint64(address))
    return 0 if failed else start.value


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", c_void_p(stream))


def create_event() -> int:
    return _get(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING)


def destroy_event(event: int) -> None:
    call("cuEventDestroy_v2", c_void_p(event))


def synchronize_event(event: int) -> None:
    call("cuEventSynchronize", c_void_p(event))


def has_happened(event: int) -> bool:
    status = _library().cuEventQuery(c_void_p(event))
    if status not in (0, _NOT_READY):
        raise _failure("cuEventQuery", status)
    return not status


def record(event: int, stream: int) -> None:
    call("cuEventRecord", c_void_p(event), c_void_p(stream))


def wait(stream: int, event: int) -> None:
    """Hold later work on `stream` until the event's last record has happened."""
    call("cuStreamWaitEvent", c_void_p(stream), c_void_p(event), 0)


def copy(destination: int, source: int, size: int, stream: int) -> None:
    """Queue a copy between any two of device, pinned and ordinary memory."""
    if size:
        arguments = c_uint64(destination), c_uint64(source), c_size_t(size), c_void_p(stream)
        call("cuMemcpyAsync", *arguments)


class CudaGraph:
    """Captured GPU work that one launch replays."""

    def __init__(self, executable: c_void_p) -> None:
        self._executable = executable

    @classmethod
    @undo.guarded
    def capture(cls, stream: int, enqueue: Callable[[], bool]) -> CudaGraph | None:
        """Record, without running it, what `enqueue` puts on `stream`. None if that fails."""
        library = _library()
        graph, executable = c_void_p(), c_void_p()
        # Thread-local, so that other threads may allocate and synchronise in the meantime.
        begin = functools.partial(
            library.cuStreamBeginCapture_v2, c_void_p(stream), _CAPTURE_THREAD_LOCAL
        )
        end = functools.partial(library.cuStreamEndCapture, c_void_p(stream), byref(graph))
        if undo.do(begin, end):
            undo.forget()
            return None
        enqueued = enqueue()
        failed = undo.last()
        if enqueued and not failed:
            failed = library.cuGraphInstantiateWithFlags(byref(executable), graph, c_ulonglong(0))
        if graph:
            library.cuGraphDestroy(graph)
        return cls(executable) if enqueued and not failed else None

    def launch(self, stream: int) -> None:
        call("cuGraphLaunch", self._executable, c_void_p(stream))

    def destroy(self) -> None:
        _library().cuGraphExecDestroy(self._executable)
