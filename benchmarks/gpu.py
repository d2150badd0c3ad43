"""Runs and times one node through the C ABI, with nothing but the CUDA driver.

A context must be current, as inside `with driver.primary_context(0)`.
"""

from __future__ import annotations

import statistics
import weakref
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np

from trt_deform.library import abi
from trt_deform.operators import nodes
from trt_deform.system import driver

from .workloads import Workload

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

TOLERANCE = {"float16": 1e-3, "float32": 1e-5}
BATCHES = 7
BATCH_MICROSECONDS = 2000


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    difference = np.linalg.norm(np.subtract(actual, expected, dtype=np.float64))
    return float(difference / (np.linalg.norm(expected) or 1))


def _handle(function: str, *arguments: driver.Argument) -> c_void_p:
    handle = c_void_p()
    driver.call(function, byref(handle), *arguments)
    return handle


def new_stream() -> int:
    return _handle("cuStreamCreate", 0).value or 0


class ExactBuffer:
    """Device memory of an exact size, so that a memory checker sees any access beyond it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = _handle("cuMemAlloc_v2", c_size_t(max(size, 1))).value or 0
        weakref.finalize(self, driver.call, "cuMemFree_v2", c_uint64(self.address)).atexit = False

    @classmethod
    def of(cls, array: np.ndarray) -> ExactBuffer:
        array = np.ascontiguousarray(array)
        buffer = cls(array.nbytes)
        driver.copy(buffer.address, array.ctypes.data, array.nbytes, 0)
        driver.synchronize(0)
        return buffer

    def poison(self) -> None:
        """Fill with bytes that read as NaN."""
        driver.call("cuMemsetD8_v2", c_uint64(self.address), 0xFF, c_size_t(self.size))
        driver.synchronize(0)

    def read(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        array = np.empty(shape, dtype)
        driver.call("cuCtxSynchronize")
        driver.copy(array.ctypes.data, self.address, array.nbytes, 0)
        driver.synchronize(0)
        return array


def describe(case: Workload, hwc8: bool = True) -> list[abi.Tensor]:
    """The inputs' descriptions. With `hwc8`, a convolution's FP16 maps are channels last."""
    maps = 3 if case.attributes.get("mask_mode") == 1 else 2
    hwc8 = hwc8 and case.op == nodes.CONV and case.inputs[0].dtype == np.float16
    return [
        abi.Tensor.of(
            x.shape,
            abi.TYPES[x.dtype],
            abi.HWC8 if hwc8 and i < maps and x.dtype == np.float16 else abi.LINEAR,
        )
        for i, x in enumerate(case.inputs)
    ]


def to_hwc8(array: np.ndarray) -> np.ndarray:
    """The padding is NaN, which shows if a kernel reads it."""
    padding = [(0, 0)] * 3 + [(0, -array.shape[1] % 8)]
    return np.pad(array.transpose(0, 2, 3, 1), padding, constant_values=np.nan)


class GpuNode:
    """A workload whose inputs are on the GPU."""

    def __init__(self, library: abi.Library, case: Workload, hwc8: bool = True) -> None:
        self.op = library.create(case.op, case.attributes)
        self.tensors = describe(case, hwc8)
        self.inputs = [
            ExactBuffer.of(to_hwc8(x) if tensor.format == abi.HWC8 else x)
            for x, tensor in zip(case.inputs, self.tensors)
        ]
        self.result = self.op.output(self.tensors)
        self._dtype, self._stored = case.inputs[0].dtype, self.result.shape
        if self.result.format == abi.HWC8:
            batch, channels, height, width = self.result.shape
            self._stored = (batch, height, width, channels + -channels % 8)
        self.output = ExactBuffer(int(np.prod(self._stored)) * self._dtype.itemsize)
        self.workspace = ExactBuffer(self.op.workspace(self.tensors))

    def plans(self) -> list[abi.Plan]:
        return self.op.plans(self.tensors, self.op.library.current_device())

    def tune(self) -> None:
        """Choose a plan as a build with `auto` does; `enqueue` then uses it by default."""
        self.op.configure(self.tensors, self.tensors, self.tensors)

    def enqueue(self, plan: abi.Plan | None = None, stream: int = 0) -> None:
        data = [buffer.address for buffer in self.inputs]
        self.op.enqueue(
            self.tensors, data, self.output.address, self.workspace.address, stream, plan
        )

    def read(self) -> np.ndarray:
        stored = self.output.read(self._stored, self._dtype)
        if self.result.format != abi.HWC8:
            return stored
        channels = self.result.shape[1]
        if stored[..., channels:].any():
            raise AssertionError("The output's HWC8 padding is not zero.")
        return stored[..., :channels].transpose(0, 3, 1, 2)

    def run(self, plan: abi.Plan | None = None) -> np.ndarray:
        self.output.poison()
        self.enqueue(plan)
        return self.read()

    def time(self, stream: int, plan: abi.Plan | None = None) -> float:
        """Microseconds for one launch. `read` then gives what the timed launches computed."""
        return time_graph(lambda: self.enqueue(plan, stream), stream, self.output.poison)


def elapsed(work: Callable[[], object], stream: int) -> float:
    """The GPU's microseconds for what `work` puts on the stream."""
    start, stop = (_handle("cuEventCreate", 0).value or 0 for _ in range(2))
    driver.record(start, stream)
    work()
    driver.record(stop, stream)
    driver.synchronize_event(stop)
    milliseconds = c_float()
    driver.call("cuEventElapsedTime", byref(milliseconds), c_void_p(start), c_void_p(stop))
    driver.destroy_event(start)
    driver.destroy_event(stop)
    return 1000 * milliseconds.value


def _batch(launch: Callable[[], object], stream: int) -> tuple[Callable[[], bool], int]:
    """A function that launches for about BATCH_MICROSECONDS, and how often it does."""
    launch()
    count = int(np.clip(BATCH_MICROSECONDS / elapsed(launch, stream), 2, 100))
    return (lambda: bool([launch() for _ in range(count)])), count


def _median(work: Callable[[], object], stream: int) -> float:
    work()
    return statistics.median(elapsed(work, stream) for _ in range(BATCHES))


def time_loop(launch: Callable[[], object], stream: int) -> float:
    """Microseconds for one launch, from the median batch of launches."""
    batch, count = _batch(launch, stream)
    return _median(batch, stream) / count


def time_graph(launch: Callable[[], object], stream: int, poison: Callable[[], object]) -> float:
    """As `time_loop`, but replaying a CUDA graph, after `poison` has spoilt the output."""
    batch, count = _batch(launch, stream)
    graph = driver.CudaGraph.capture(stream, batch)
    if graph is None:
        raise RuntimeError("The launch cannot be captured in a CUDA graph.")
    poison()
    microseconds = _median(lambda: graph.launch(stream), stream) / count
    graph.destroy()
    return microseconds
