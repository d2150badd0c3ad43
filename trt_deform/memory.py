"""GPU memory, pinned memory and streams, from pycuda, on a device's primary context."""

from __future__ import annotations

import functools
import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterator

import numpy as np

from . import driver
from .errors import EngineError, SetupError

#: TensorRT needs this of every tensor's address.
ALIGNMENT = 256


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
        self.current = driver.primary_context(index)
        self._context = cuda.Device(index).retain_primary_context()

    @contextmanager
    def owning(self) -> Iterator[None]:
        """Create or destroy pycuda's objects inside this, from any thread.

        pycuda keeps a context stack of its own, and its push discards the driver's top entry if
        that stack is in use. The outer push gives it one to discard that is not the caller's.
        """
        with self.current:
            self._context.push()
            try:
                yield
            except self.cuda.Error as error:
                raise EngineError(
                    f"CUDA failed on GPU {self.info.index}: {error}.",
                    "If memory ran out, close other engines or build for smaller shapes.",
                ) from error
            finally:
                self.cuda.Context.pop()

    def release(self, free: Callable[[], None]) -> None:
        with self.owning():
            free()


@functools.lru_cache(maxsize=None)
def gpu(index: int) -> Gpu:
    return Gpu(index)


class Buffer:
    """Memory on the GPU, or pinned on the host and mapped for the GPU; freed with this object."""

    def __init__(self, gpu: Gpu, size: int, pinned: bool = False) -> None:
        self.size = size = max(size, ALIGNMENT)
        cuda = gpu.cuda
        with gpu.owning():
            if pinned:
                flags = cuda.host_alloc_flags.DEVICEMAP if gpu.info.can_map else 0
                self._bytes = cuda.pagelocked_empty(size, np.uint8, mem_flags=flags)
                allocation = self._bytes.base
                self.host_address = self._bytes.ctypes.data
                self.address = int(allocation.get_device_pointer()) if flags else 0
            else:
                allocation = cuda.mem_alloc(size)
                self.address = int(allocation)
        weakref.finalize(self, gpu.release, allocation.free)

    def view(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """A pinned buffer's start as an array, which must not outlive the buffer."""
        return np.ndarray(shape, dtype, self._bytes)


class DeviceArray:
    """A contiguous array on the GPU, for anything that reads `__cuda_array_interface__`."""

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
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (0 if 0 in shape else buffer.address, False),
            "strides": None,
            "stream": stream,
        }

    @classmethod
    def upload(cls, gpu: Gpu, array: np.ndarray) -> DeviceArray:
        array = np.require(array, requirements="C")
        buffer = Buffer(gpu, array.nbytes)
        with gpu.current:
            driver.copy(buffer.address, array.ctypes.data, array.nbytes, 0)
            driver.synchronize(0)
        return cls(gpu, buffer, array.shape, array.dtype)

    def numpy(self) -> np.ndarray:
        """A copy on the host, once the work that fills this array has finished."""
        array = np.empty(self.shape, self.dtype)
        with self._gpu.current:
            driver.copy(array.ctypes.data, self._buffer.address, array.nbytes, self._stream or 0)
            driver.synchronize(self._stream or 0)
        return array

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.append(self._buffer)
