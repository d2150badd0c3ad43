"""An engine on a few SMs. The runner keeps to the primary context, so this drives TensorRT."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Mapping, NamedTuple

import numpy as np

from trt_deform.errors import EngineError
from trt_deform.library import backend
from trt_deform.system import driver

from .gpu import ExactBuffer, new_stream, time_graph
from .green import enter_green_context

_PROFILED_RUNS = 10
Arrays = Mapping[str, np.ndarray]


class Replay(NamedTuple):
    sms: int
    us: float
    #: What the timed launches computed.
    outputs: dict[str, np.ndarray]
    #: Each layer's microseconds, without a CUDA graph.
    layers: dict[str, float]


def replay(path: Path, sms: int, inputs: Arrays, like: Arrays) -> Replay:
    """`like` gives the outputs' shapes and types. The process stays confined afterwards."""
    with driver.primary_context(0):
        return _replay(path, enter_green_context(sms), inputs, like)


def _replay(path: Path, sms: int, inputs: Arrays, like: Arrays) -> Replay:
    trt = backend.tensorrt()
    layers: dict[str, float] = defaultdict(float)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined, misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            layers[name] += 1000 * milliseconds / _PROFILED_RUNS

    start = backend.mark()
    # The stored plans were tuned for the whole GPU.
    with backend.load_plugins(0).block_size("default"):
        engine = trt.Runtime(backend.logger()).deserialize_cuda_engine(path.read_bytes())
    if engine is None:
        what, messages = f"{path} did not load on {sms} SMs", backend.errors_since(start)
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
            raise EngineError(f"{path} did not run on {sms} SMs.", "Time it without --sms.")

    def poison() -> None:
        for buffer in results.values():
            buffer.poison()

    microseconds = time_graph(run, stream, poison)
    outputs = {name: results[name].read(array.shape, array.dtype) for name, array in like.items()}
    context.profiler = Profiler()
    for _ in range(_PROFILED_RUNS):
        run()
        driver.synchronize(stream)
    return Replay(sms, microseconds, outputs, dict(layers))
