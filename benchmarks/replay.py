"""An engine's time as a CUDA graph, on the whole GPU or on a few SMs.

The runner keeps to the primary context, and waits for each call, so this drives TensorRT.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import nullcontext
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Callable, Mapping, NamedTuple

import numpy as np

from trt_deform.errors import EngineError
from trt_deform.library import backend
from trt_deform.system import driver

from .gpu import ExactBuffer, new_stream, time_graph, time_loop
from .green import enter_green_context

_PROFILED_RUNS = 10
_THREAD_LOCAL = 1  # a CUstreamCaptureMode
_KERNEL_COPY_OR_FILL = (0, 1, 2)  # of CUgraphNodeType
Arrays = Mapping[str, np.ndarray]


class Replay(NamedTuple):
    sms: int | None
    us: float
    #: The kernels, copies and fills in one run; None if it was timed without a graph.
    launches: int | None
    #: What the timed launches computed.
    outputs: dict[str, np.ndarray]
    #: Each layer's microseconds, without a CUDA graph.
    layers: dict[str, float]


def replay(path: Path, sms: int | None, inputs: Arrays, like: Arrays, graph: bool = True) -> Replay:
    """`like` gives the outputs' shapes and types. With `sms`, the process stays confined."""
    with driver.primary_context(0):
        return _replay(path, sms and enter_green_context(sms), inputs, like, graph)


def _launches(run: Callable[[], None], stream: int) -> int:
    graph, count, kind = c_void_p(), c_size_t(), c_int()
    driver.call("cuStreamBeginCapture_v2", c_void_p(stream), _THREAD_LOCAL)
    try:
        run()
    finally:
        driver.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
    driver.call("cuGraphGetNodes", graph, None, byref(count))
    nodes, launches = (c_void_p * count.value)(), 0
    driver.call("cuGraphGetNodes", graph, nodes, byref(count))
    for node in nodes:
        driver.call("cuGraphNodeGetType", c_void_p(node), byref(kind))
        launches += kind.value in _KERNEL_COPY_OR_FILL
    driver.call("cuGraphDestroy", graph)
    return launches


def _replay(path: Path, sms: int | None, inputs: Arrays, like: Arrays, graph: bool) -> Replay:
    trt = backend.tensorrt()
    layers: dict[str, float] = defaultdict(float)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined, misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            layers[name] += 1000 * milliseconds / _PROFILED_RUNS

    start, library = backend.mark(), backend.load_plugins(0)
    where = f"{sms} SMs" if sms else "the whole GPU"
    # The stored plans were tuned for the whole GPU.
    with library.block_size("default") if sms else nullcontext():
        engine = trt.Runtime(backend.logger()).deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        what, messages = f"{path} did not load on {where}", backend.errors_since(start)
        raise EngineError(*backend.explain(what, messages, "Time it without --sms."))
    context, stream = engine.create_execution_context(), new_stream()
    sources = {name: ExactBuffer.of(array) for name, array in inputs.items()}
    results = {name: ExactBuffer(array.nbytes) for name, array in like.items()}
    for name, array in inputs.items():
        context.set_input_shape(name, array.shape)
    for name, buffer in {**sources, **results}.items():
        context.set_tensor_address(name, buffer.address)

    def run() -> None:
        if not context.execute_async_v3(stream):
            raise EngineError(f"{path} did not run on {where}.", "Time it without --sms.")

    def poison() -> None:
        for buffer in results.values():
            buffer.poison()

    microseconds = time_graph(run, stream, poison) if graph else time_loop(run, stream)
    outputs = {name: results[name].read(array.shape, array.dtype) for name, array in like.items()}
    launches = _launches(run, stream) if graph else None
    context.profiler = Profiler()
    for _ in range(_PROFILED_RUNS):
        run()
        driver.synchronize(stream)
    return Replay(sms, microseconds, launches, outputs, dict(layers))
