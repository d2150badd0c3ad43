"""The buffers of one input or output, and the route that its data takes in a call."""

from __future__ import annotations

import math
from enum import Enum
from typing import TYPE_CHECKING, Sequence

import numpy as np

from trt_deform.errors import EngineError, InputError
from trt_deform.formats.shapes import Shape
from trt_deform.system import driver

from .gathering import Gathered, gpu_arrays
from .memory import ALIGNMENT, Buffer, DeviceArray, Gpu
from .tensors import Checked, GpuArray, TensorSpec

if TYPE_CHECKING:
    from types import ModuleType

    import tensorrt


class Fresh(Enum):
    """Stands in for a destination that the caller did not give."""

    HOST = "a new NumPy array"


class Port:
    """Buffers are made when first needed and only grow, so a steady loop allocates nothing.

    With `mapped`, the GPU uses the pinned buffer in place. A tensor `on_host` is one whose values
    are shapes, which TensorRT reads and writes with the CPU.
    """

    def __init__(self, gpu: Gpu, spec: TensorSpec, mapped: bool, on_host: bool) -> None:
        self.gpu, self.spec, self.on_host = gpu, spec, on_host
        self.shape: Shape = ()
        self.size = 0
        self._in_place = mapped or on_host
        self._buffers: dict[bool, Buffer] = {}
        self._pool: list[Buffer] = []
        # Lent buffers too. The collector would free one along with a DeviceArray in a cycle, and
        # only then let the array put it back in the pool.
        self._pooled: set[Buffer] = set()
        self.failure: EngineError | None = None  # the allocator's, which TensorRT cannot pass on

    def resize(self, shape: Shape) -> None:
        self.shape, self.size = shape, math.prod(shape) * self.spec.dtype.itemsize

    def buffer(self, pinned: bool = False) -> Buffer:
        buffer = self._buffers.get(pinned)
        if buffer is None or buffer.size < self.size:
            buffer = self._buffers[pinned] = Buffer(self.gpu, self.size, pinned)
        return buffer

    def staged(self) -> np.ndarray:
        return self.buffer(pinned=True).view(self.shape, self.spec.dtype)

    def address(self, array: Checked | Gathered | Fresh | None, direct: bool = True) -> int:
        """Where TensorRT finds this tensor, if the caller's `array` is its source or destination.

        None stands for an output that stays on the GPU. It is computed in this port's buffer and
        then copied, so that the address, and with it the CUDA graph, is the same in every call.
        So is a GPU array that may not be used `direct`ly.
        """
        if self.on_host:
            return self.buffer(pinned=True).host_address
        if type(array) is GpuArray:
            if self.size:
                self._check_device(array.address)
                if direct and not array.address % ALIGNMENT:
                    return array.address
        elif type(array) is Gathered:
            sources = gpu_arrays([array])
            for source in sources:
                self._check_device(source.address)
            if self._in_place and len(sources) < len(array.pieces):
                return self.buffer(pinned=True).address
        elif array is not None and self._in_place:
            return self.buffer(pinned=True).address
        return self.buffer().address

    def _check_device(self, address: int) -> None:
        found, own = driver.device_of(address), self.gpu.info.index
        if found != own:
            place = "not in GPU memory" if found is None else f"on GPU {found}"
            raise InputError(
                f"The array for {self.spec.name!r} is {place}; the engine is on GPU {own}.",
                f"Move it to GPU {own}, or load the engine with another `device`.",
            )

    def send(self, array: Checked | Gathered, address: int, stream: int) -> None:
        if type(array) is Gathered:
            self._gather(array, address, stream)
        elif type(array) is not GpuArray:
            np.copyto(self.staged(), array, casting="unsafe")
            if not self._in_place:
                driver.copy(address, self.buffer(pinned=True).host_address, self.size, stream)
        elif array.address != address:
            driver.copy(address, array.address, self.size, stream)

    def _gather(self, array: Gathered, address: int, stream: int) -> None:
        """Each piece is on its way to the GPU while the CPU copies the next."""
        for piece in array.pieces:
            offset, source, _ = piece
            if type(source) is GpuArray:
                driver.copy(address + offset, source.address, source.size, stream)
                continue
            pinned = self.buffer(pinned=True)
            size = piece.write(pinned.view((self.size,), np.dtype(np.uint8)), array.dtype)
            if not self._in_place:
                driver.copy(address + offset, pinned.host_address + offset, size, stream)

    def fetch(self, array: Checked | Fresh, address: int, stream: int) -> None:
        """Queue the copy to a caller's GPU array, or else to the pinned buffer."""
        if type(array) is GpuArray:
            target = array.address
        else:
            pinned = self.buffer(pinned=True)
            target = address if address == pinned.address else pinned.host_address
        if target != address:
            driver.copy(target, address, self.size, stream)

    def lend(self) -> tuple[DeviceArray, Buffer]:
        """An array to fill, in a buffer that returns to this port when the caller drops it."""
        buffer = self._pool.pop() if self._pool else None
        if buffer is None or buffer.size < self.size:
            self._pooled.discard(buffer)
            buffer = Buffer(self.gpu, self.size)
            self._pooled.add(buffer)
        return DeviceArray(self.gpu, buffer, self.shape, self.spec.dtype, self._pool), buffer

    def allocator(self, trt: ModuleType) -> tensorrt.IOutputAllocator:
        """For an output whose shape is only known once it is computed."""
        port = self

        class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output(self, _name: str, _memory: int, size: int, *_: int) -> int:
                port.size = size
                try:
                    return port.buffer().address
                except EngineError as error:
                    port.failure = type(error)(error.cause, error.remedy)  # with no traceback
                    return 0

            reallocate_output_async = reallocate_output

            def notify_shape(self, _name: str, shape: Sequence[int]) -> None:
                port.resize(tuple(shape))

        return Allocator()

    def release(self) -> None:
        self._buffers.clear()
        self._pooled.clear()
        self._pool.clear()
        self._pool = []
