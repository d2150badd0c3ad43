"""GPU memory, pinned memory and streams, from pycuda, on a device's primary context."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from trt_deform.errors import EngineError, ResourceError, SetupError, shortage
from trt_deform.system import driver, undo

from .fences import Uses
from .lifetime import Guard

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from .interfaces import ArrayInterface

#: TensorRT needs this of every tensor's address.
ALIGNMENT = 256


class OutOfMemoryError(EngineError, ResourceError):
    """An engine could not be loaded or run for lack of GPU or host memory."""


def out_of_memory(kind: str, doing: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"Ran out of {kind} memory while {doing}.", driver.FREE_MEMORY)


def raise_if_logged(what: str, messages: list[str]) -> None:
    """Raise if TensorRT's errors say that memory ran out. The others are then only its effects."""
    for message in messages:
        if found := shortage(message):
            raise OutOfMemoryError(f"{what}: {found[0]}.\n  {message}", driver.FREE_MEMORY)


class Gpu:
    """One device. `with gpu.current:` makes its primary context the thread's current one."""

    def __init__(self, index: int) -> None:
        self.info = driver.device(index)
        try:
            import pycuda.driver as cuda
        except ImportError as error:
            raise SetupError(
                f"Running an engine needs pycuda, which cannot be imported: {error}.",
                "Run `pip install pycuda` with nvcc on PATH; on a Jetson, the script in jetson/.",
            ) from error
        cuda.init()
        self.cuda = cuda
        context = driver.primary_context(index)
        self._context = cuda.Device(index).retain_primary_context()
        self.current = Guard(context, keep=self._context)
        self.uses: dict[int, Uses] = {}  # of each Buffer, by its address
        self.allocations = 0  # so far: while this stands, no address has passed to a new Buffer

    def owning(self) -> _Owning:
        """Create or destroy pycuda's objects inside this, from any thread."""
        return _Owning(self, self._context.push)

    def uses_at(self, address: int) -> Uses | None:
        """Those of the Buffer that holds `address`, if one does: it may be in another's view."""
        return self.uses.get(address) or self.uses.get(driver.allocation_of(address))


class _Owning:
    """pycuda keeps a context stack of its own, and its push discards the driver's top entry if
    that stack is in use. The outer push gives it one to discard that is not the caller's.
    """

    def __init__(self, gpu: Gpu, push: undo.Step) -> None:
        self._gpu, self._push = gpu, push

    def __enter__(self) -> None:
        self._gpu.current.__enter__()
        undo.do(self._push, self._gpu.cuda.Context.pop)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        gpu = self._gpu
        undo.last()
        gpu.current.__exit__()
        if isinstance(error, gpu.cuda.Error):
            cause = f"CUDA failed on GPU {gpu.info.index}: {error}."
            if isinstance(error, gpu.cuda.MemoryError):
                raise OutOfMemoryError(cause, driver.FREE_MEMORY) from error
            raise EngineError(cause, "Run `trt-deform doctor`.") from error


@functools.lru_cache(maxsize=None)
def gpu(index: int) -> Gpu:
    return Gpu(index)


class Buffer:
    """Memory on the GPU, or pinned on the host and mapped for the GPU; freed with this object."""

    @undo.guarded
    def __init__(self, gpu: Gpu, size: int, pinned: bool = False) -> None:
        self.size = size = max(size, ALIGNMENT)
        cuda = gpu.cuda
        with gpu.owning():
            try:
                if pinned:
                    flags = cuda.host_alloc_flags.DEVICEMAP if gpu.info.can_map else 0
                    self._bytes = cuda.pagelocked_empty(size, np.uint8, mem_flags=flags)
                    allocation = self._bytes.base
                    self.host_address = self._bytes.ctypes.data
                    address = int(allocation.get_device_pointer()) if flags else 0
                else:
                    allocation = cuda.mem_alloc(size)
                    address = int(allocation)
            except cuda.MemoryError as error:
                kind = "pinned host" if pinned else "GPU"
                raise out_of_memory(kind, f"allocating {size:,} bytes") from error
            self.address = address
            self.uses = gpu.uses[address] = uses = Uses()
            gpu.allocations += 1

            def free() -> None:
                with suppress(driver.DriverError):  # cuMemFree does not promise to wait
                    for fence in uses.fences():
                        driver.synchronize_event(fence.event)
                gpu.uses.pop(address, None)
                uses.written(None)
                with gpu.owning():
                    allocation.free()

            gpu.current.adopt(self, free)

    def view(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A pinned buffer's start as an array, which must not outlive the buffer."""
        return np.ndarray(shape, dtype, self._bytes)


class DeviceArray:
    """A contiguous array on the GPU, for anything that reads `__cuda_array_interface__`.

    An `Engine` makes these, in `to_device` and as outputs. `numpy()` copies one to the host.

    Attributes:
        shape, dtype: as of a NumPy array.

    Example:
        >>> outputs = engine(engine.to_device("x", image))  # they stay on the GPU
        >>> scores = outputs["y"].numpy()
    """

    _pool: list[Buffer] | None = None  # for `__del__`, if Ctrl-C cuts `__init__` short

    def __init__(
        self,
        gpu: Gpu,
        buffer: Buffer,
        shape: tuple[int, ...],
        dtype: np.dtype,
        pool: list[Buffer] | None = None,
        stream: int | None = None,
    ) -> None:
        self._gpu, self._buffer, self._pool, self._stream = gpu, buffer, pool, stream
        self.shape, self.dtype = shape, dtype
        #: The array interface for an engine, which waits for other runs through the buffer's uses.
        self.layout: ArrayInterface = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (0 if 0 in shape else buffer.address, False),
            "strides": None,
            "stream": stream,
        }

    @property
    @undo.guarded
    def __cuda_array_interface__(self) -> ArrayInterface:
        self._gpu.current.check_process()
        fence = self._buffer.uses.writer
        if fence and isinstance(self._buffer.uses.stream, int):
            # Nothing keeps a bare handle valid, so it is named no longer than it must be.
            with self._gpu.current:
                fence = None if driver.has_happened(fence.event) else fence
        # The array interface calls the default stream 1.
        return {**self.layout, "stream": (fence.handle or 1) if fence else self._stream}

    @classmethod
    @undo.guarded
    def upload(cls, gpu: Gpu, array: np.ndarray) -> DeviceArray:
        array = np.require(array, requirements="C")
        buffer = Buffer(gpu, array.nbytes)
        with gpu.current:
            driver.copy(buffer.address, array.ctypes.data, array.nbytes, 0)
            driver.synchronize(0)
        return cls(gpu, buffer, array.shape, array.dtype)

    @undo.guarded
    def numpy(self) -> np.ndarray:
        """A copy on the host, once the work that fills this array has finished."""
        try:
            array = np.empty(self.shape, self.dtype)
        except MemoryError as error:
            raise out_of_memory("host", f"copying {self}") from error
        with self._gpu.current:
            fence = self._buffer.uses.writer
            if fence:
                driver.synchronize_event(fence.event)
            driver.copy(array.ctypes.data, self._buffer.address, array.nbytes, self._stream or 0)
            driver.synchronize(self._stream or 0)
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.append(self._buffer)
