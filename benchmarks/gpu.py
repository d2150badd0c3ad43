"""Runs and times one node through the C ABI, with nothing but the CUDA driver.

A context must be current, as inside `with driver.primary_context(0)`.
"""

from __future__ import annotations

import statistics
import weakref
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Callable, Sequence

import numpy as np

from trt_deform.library import abi, layouts
from trt_deform.system import driver

from . import orin as orin_cache
from .workloads import Workload

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

TOLERANCE = {"float16": 1e-3, "float32": 1e-5}
BATCHES = 7
BATCH_MICROSECONDS = 2000


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    difference = np.linalg.norm(np.subtract(actual, expected, dtype=np.float64))
    return float(difference / (np.linalg.norm(expected) or 1))


def worst_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Of a node's outputs; NaN if any has one."""
    return float(np.max(list(map(relative_error, actual, expected))))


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


class GpuNode:
    """A workload whose inputs are on the GPU. `first` is a type and a format for output 0."""

    buffer = ExactBuffer

    def __init__(
        self,
        library: abi.Library,
        case: Workload,
        hwc8: bool = True,
        first: tuple[int, int] | None = None,
    ) -> None:
        self.op = library.create(case.op, case.attributes)
        self.tensors = layouts.describe(self.op, case.inputs, planar=not hwc8)
        # The padding is NaN, or in INT8 the largest value, which shows if a kernel reads it.
        self.inputs = [
            self.buffer.of(layouts.to_memory(x, t.format, np.nan if x.dtype.kind == "f" else 127))
            for x, t in zip(case.inputs, self.tensors)
        ]
        self.results = self.op.outputs(self.tensors)
        if first:
            self.results[0].type, self.results[0].format = first
        self._stored = [
            layouts.to_memory(np.empty(t.shape, abi.DTYPES[t.type]), t.format) for t in self.results
        ]
        self.outputs = [self.buffer(array.nbytes) for array in self._stored]
        self.workspace = self.buffer(self.op.workspace(self.tensors))

    def plans(self, orin: bool = False) -> list[abi.Plan]:
        device = orin_cache.LIMITS if orin else self.op.library.current_device()
        return self.op.plans(self.tensors, device)

    def tune(self) -> None:
        """Choose a plan as a build with `auto` does; `enqueue` then uses it by default."""
        self.op.configure(self.tensors, self.tensors, self.tensors)

    def enqueue(self, plan: abi.Plan | None = None, stream: int = 0) -> None:
        addresses = [buffer.address for buffer in self.inputs + self.outputs]
        self.op.run(self.tensors, self.results, addresses, self.workspace.address, stream, plan)

    def poison(self) -> None:
        for buffer in (*self.outputs, self.workspace):
            buffer.poison()

    def read(self, output: int = 0) -> np.ndarray:
        stored, result = self._stored[output], self.results[output]
        memory = self.outputs[output].read(stored.shape, stored.dtype)
        padded, channels = layouts.from_memory(memory, result.format), result.shape[1]
        if padded[:, channels:].any():
            raise AssertionError("The output's padding is not zero.")
        return padded[:, :channels]

    def read_all(self) -> list[np.ndarray]:
        return [self.read(output) for output in range(len(self.outputs))]

    def run(self, plan: abi.Plan | None = None) -> np.ndarray:
        self.poison()
        self.enqueue(plan)
        return self.read()

    def time(self, stream: int, plan: abi.Plan | None = None, orin: bool = False) -> float:
        """Microseconds for one launch. `read` then gives what the timed launches computed."""
        return time_graph(lambda: self.enqueue(plan, stream), stream, self.poison, orin)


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


def time_graph(
    launch: Callable[[], object], stream: int, poison: Callable[[], object], orin: bool = False
) -> float:
    """As `time_loop`, but replaying a CUDA graph, after `poison` has spoilt the output."""
    batch, count = _batch(launch, stream)
    graph = (orin_cache.capture if orin else driver.CudaGraph.capture)(stream, batch)
    if graph is None:
        raise RuntimeError("The launch cannot be captured in a CUDA graph.")
    poison()
    microseconds = _median(lambda: graph.launch(stream), stream) / count
    graph.destroy()
    return microseconds
