"""One TensorRT execution context, with its buffers, streams and CUDA graph."""

from __future__ import annotations

from contextlib import suppress
from itertools import combinations
from typing import TYPE_CHECKING, Any, Container, Final, Iterable, Mapping, Protocol, Sequence

import numpy as np

from trt_deform.errors import EngineError, InputError
from trt_deform.formats.shapes import Shape, spell
from trt_deform.library import backend
from trt_deform.system import driver

from . import inspector
from .fences import Fence, Timeline, Uses
from .gathering import Gathered, gpu_arrays
from .memory import Gpu, raise_if_logged
from .ports import Fresh, Port
from .tensors import Checked, GpuArray, TensorSpec, overlap

if TYPE_CHECKING:
    import tensorrt

    from .interfaces import Stream

#: Plain runs before a capture: TensorRT needs one, and capturing only pays if calls stay alike.
WARM_RUNS = 2
_NON_BLOCKING = 1
_HOST: Final = Fresh.HOST


class Sequel(Protocol):
    """GPU work that follows a run on its stream, and reads the outputs where they are."""

    @property
    def reads(self) -> Container[str]:
        """The outputs that are for it alone, and so are not copied or returned."""

    def enqueue(self, tensors: Mapping[str, GpuArray], stream: int) -> None: ...

    def finish(self, outputs: Mapping[str, Any]) -> None:
        """The stream has finished, and no other call has started."""


class Session:
    """Not thread-safe. Every method needs the GPU's context to be current.

    Ctrl-C may end a method anywhere, so each forgets what it knows of a thing before it changes it.
    """

    def __init__(
        self,
        gpu: Gpu,
        engine: tensorrt.ICudaEngine,
        inputs: Mapping[str, TensorSpec],
        outputs: Mapping[str, TensorSpec],
        cuda_graph: bool,
        mapped: Container[str],
    ) -> None:
        self.gpu, self.engine = gpu, engine
        self.context = self._create_context()

        def port(spec: TensorSpec) -> Port:
            return Port(
                gpu, spec, spec.name in mapped, engine.get_tensor_location(spec.name).name == "HOST"
            )

        self._inputs = [port(spec) for spec in inputs.values()]
        self._outputs = [port(spec) for spec in outputs.values()]
        self._shape_inputs = [i for i, port in enumerate(self._inputs) if port.on_host]
        self.host_inputs = {port.spec.name for port in self._inputs if port.on_host}
        self._allocators: dict[Port, tensorrt.IOutputAllocator] = {}
        with gpu.owning():
            # The first waits for the default stream, on which torch and CuPy fill arrays unless
            # told otherwise. The second does not, or a capture would break other threads' work.
            self._streams = [gpu.cuda.Stream(), gpu.cuda.Stream(_NON_BLOCKING)]
        self._stream, self._capture_stream = (stream.handle for stream in self._streams)
        self._timeline = Timeline(gpu.current)
        self._ready = self._timeline.event()
        self._pending: Fence | None = None  # the last run, unless it is known to have finished
        self._reads: list[Uses] = []  # the DeviceArrays among the bound inputs
        self._writes: list[Uses] = []  # and among the bound `out`
        self._shapes: list[Shape | bytes] | None = None
        self._addresses: list[int] = []
        # The last call's arguments, if all its arrays were on the GPU.
        self._call: tuple[list[GpuArray], list[str], bool, int, Container[str]] | None = None
        self._several_gpus = driver.device_count() > 1
        self._may_capture = cuda_graph and not any(
            port.on_host for port in self._inputs + self._outputs
        )
        self._runs = 0
        self._profiled = False  # whether the context has a profiler, which cannot be taken off
        self.graph: driver.CudaGraph | None = None

    def _create_context(self) -> tensorrt.IExecutionContext:
        """Keep it in `self.context` alone: until it is destroyed, no other gets the profile."""
        start = backend.mark()
        context = self.engine.create_execution_context()
        # Only an engine's first context is promised the profile.
        if context is not None and context.active_optimization_profile < 0:
            try:
                context.set_optimization_profile_async(0, 0)
            except RuntimeError:
                context = None
            driver.synchronize(0)
        if context is None:
            raise self._failure("TensorRT could not create an execution context", start)
        return context

    def describe(self) -> str:
        """The inspector's JSON, which names no format until the context has inferred its shapes."""
        if self._profiled:
            self._replace_context()
        if self._shapes is None:
            for spec in (port.spec for port in self._inputs if -1 in port.spec.shape):
                self.context.set_input_shape(spec.name, spec.range[1])
            if not self._shape_inputs:  # a refused call's values in those crash TensorRT 8.5
                self.context.infer_shapes()
        return inspector.describe(self.engine, self.context)

    def profile(
        self, arrays: Sequence[Checked | Gathered], profiler: tensorrt.IProfiler, runs: int
    ) -> None:
        """A profiler cannot be taken off a context, so the next call makes a new one."""
        self.run(arrays, {}, False, None)
        self._profiled = True
        self._drop_graph()
        self.context.profiler = profiler
        for _ in range(runs):
            self._run(arrays, {}, False, self._stream, None)

    def run(
        self,
        arrays: Sequence[Checked | Gathered],
        out: Mapping[str, Checked],
        on_device: bool,
        handle: int | None,
        stream: Stream | None = None,
        sequel: Sequel | None = None,
    ) -> dict[str, Any]:
        """`arrays` has an array for each input, and `out` for some outputs.

        `handle` is that of the caller's `stream`.
        """
        if self._profiled:
            self._replace_context()
        queue = self._stream if handle is None else handle
        return self._run(arrays, out, on_device, queue, stream, sequel)

    def _replace_context(self) -> None:
        self._shapes = self._call = self.context = None
        self.context = self._create_context()
        self._profiled = False

    def _run(
        self,
        arrays: Sequence[Checked | Gathered],
        out: Mapping[str, Checked],
        on_device: bool,
        queue: int,
        stream: Stream | None,
        sequel: Sequel | None = None,
    ) -> dict[str, Any]:
        given, left = [*arrays, *out.values()], sequel.reads if sequel else ()
        on_gpu, call = gpu_arrays(given), None
        if all(type(array) is GpuArray for array in given):
            call = on_gpu, list(out), on_device, self.gpu.allocations, left
        # With a second GPU, the same address may since have been freed and handed out there.
        if call is None or call != self._call or self._several_gpus:
            self._call = None
            self._bind(arrays, out, on_device, left)
            self._call = call
        if call is None:
            self._settle()  # the CPU is about to use the pinned buffers
        self._wait_for_others(on_gpu, queue)
        try:
            for port, array, address in zip(self._inputs, arrays, self._addresses):
                port.send(array, address, queue)
            self._execute(queue)
            if out and self._allocators:
                self._check_targets(out)
            if sequel:
                sequel.enqueue(self._tensors(), queue)
            results = self._collect(out, on_device, queue, stream, left)
            if sequel:
                sequel.finish(results)
            return results
        except BaseException:
            # Nothing may still be using the buffers when the next call fills them.
            with suppress(driver.DriverError):
                driver.synchronize(queue)
            raise

    def _tensors(self) -> dict[str, GpuArray]:
        """Where the outputs of the last run are."""
        return {
            port.spec.name: GpuArray(address or port.buffer().address, port.size, port.shape, None)
            for port, address in zip(self._outputs, self._addresses[len(self._inputs) :])
        }

    def _bind(
        self,
        arrays: Sequence[Checked | Gathered],
        out: Mapping[str, Checked],
        on_device: bool,
        left: Container[str],
    ) -> None:
        """Tell TensorRT whichever shapes and addresses differ from the last call's."""
        shapes: list[Shape | bytes] = [array.shape for array in arrays]
        shapes += [np.asarray(arrays[index]).tobytes() for index in self._shape_inputs]
        if shapes != self._shapes:
            self._set_shapes(arrays)
            self._shapes = shapes
        if out and not self._allocators:
            self._check_targets(out)
        for (first, one), (second, other) in combinations(out.items(), 2):
            if overlap(one, other):
                raise InputError(
                    f"out[{first!r}] and out[{second!r}] share memory, so one would overwrite the "
                    "other.",
                    "Give each output an array of its own.",
                )
        sources = gpu_arrays(arrays)
        targets = {name: array for name, array in out.items() if type(array) is GpuArray}
        # A layer would write over values that it or a later one has yet to read.
        aliased = [name for name in targets if any(overlap(targets[name], s) for s in sources)]
        default = None if on_device else _HOST
        addresses = [port.address(array) for port, array in zip(self._inputs, arrays)]
        addresses += [
            0
            if port in self._allocators
            else port.address(None)
            if port.spec.name in left
            else port.address(out.get(port.spec.name, default), port.spec.name not in aliased)
            for port in self._outputs
        ]
        if addresses != self._addresses:
            self._set_addresses(addresses)
        self._reads, self._writes = self._uses(sources), self._uses(targets.values())

    def _uses(self, arrays: Iterable[GpuArray]) -> list[Uses]:
        found = [self.gpu.uses_at(array.address) for array in arrays if array.size]
        return [uses for uses in found if uses]

    def _set_shapes(self, arrays: Sequence[Checked | Gathered]) -> None:
        for port, array in zip(self._inputs, arrays):
            port.spec.check_shape(array.shape)
        self._settle()
        self._drop_graph()
        self._shapes, self._addresses = None, []
        accepted, start = True, backend.mark()
        for port, array in zip(self._inputs, arrays):
            port.resize(array.shape)
            if -1 in port.spec.shape:
                accepted &= self.context.set_input_shape(port.spec.name, array.shape)
            if port.on_host:
                np.copyto(port.staged(), np.asarray(array), casting="unsafe")
                self.context.set_tensor_address(port.spec.name, port.address(array))
        try:
            found = [tuple(self.context.get_tensor_shape(p.spec.name)) for p in self._outputs]
        except (ValueError, OverflowError):  # the length of a shape that cannot be computed
            accepted, found = False, []
        if not accepted or any(len(s) != len(p.spec.shape) for p, s in zip(self._outputs, found)):
            given = ", ".join(f"{p.spec.name} {spell(p.shape)}" for p in self._inputs)
            raise InputError(
                *backend.explain(
                    f"The model cannot take these inputs together ({given})",
                    backend.errors_since(start),
                    "Give all inputs the same batch size, and sizes that the model accepts.",
                )
            )
        for port, shape in zip(self._outputs, found):
            if -1 not in shape:
                port.resize(shape)
            else:
                self._may_capture = False  # TensorRT waits for the GPU to learn such a shape
                if port not in self._allocators:
                    self._allocators[port] = port.allocator(backend.tensorrt())
                self.context.set_output_allocator(port.spec.name, self._allocators[port])

    def _check_targets(self, out: Mapping[str, Checked]) -> None:
        for port in self._outputs:
            name = port.spec.name
            if name in out and out[name].shape != port.shape:
                raise InputError(
                    f"out[{name!r}] has shape {spell(out[name].shape)}; "
                    f"expected {spell(port.shape)}."
                )

    def _set_addresses(self, addresses: list[int]) -> None:
        self._drop_graph()
        self._addresses, start = [], backend.mark()
        for port, address in zip(self._inputs + self._outputs, addresses):
            if address and not self.context.set_tensor_address(port.spec.name, address):
                raise self._failure(f"TensorRT refused the memory of {port.spec.name!r}", start)
        self._addresses = addresses

    def _wait_for_others(self, arrays: Sequence[GpuArray], queue: int) -> None:
        for array in arrays:
            if array.stream is not None and array.stream != queue:
                driver.record(self._ready, array.stream)
                driver.wait(queue, self._ready)
        if self._pending:
            driver.wait(queue, self._pending.event)
        for uses in self._reads:
            writer = uses.writer
            if writer and writer.timeline is not self._timeline:
                driver.wait(queue, writer.event)
        for uses in self._writes:
            uses.before_write(queue, self._timeline)

    def _settle(self) -> None:
        if self._pending:
            driver.synchronize_event(self._pending.event)
            self._pending = None

    def _execute(self, queue: int) -> None:
        due = self._may_capture and self._runs >= WARM_RUNS and not self._profiled
        if self.graph is None and due:
            side = self._capture_stream
            if getattr(self.context, "is_stream_capturable", lambda _: True)(side):
                self.graph = driver.CudaGraph.capture(
                    side, lambda: self.context.execute_async_v3(side)
                )
            self._may_capture = self.graph is not None
        if self.graph is not None:
            self.graph.launch(queue)
            return
        start = backend.mark()
        # TensorRT 8 can report success after a plugin has failed.
        launched = self.context.execute_async_v3(queue)
        for port in self._allocators:
            failure, port.failure = port.failure, None
            if failure:
                raise failure
        if not launched or (backend.mark() != start and backend.plugin_failed(start)):
            raise self._failure("The engine failed to run", start)
        self._runs += 1

    def _collect(
        self,
        out: Mapping[str, Checked],
        on_device: bool,
        queue: int,
        stream: Stream | None,
        left: Container[str],
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}
        on_host, written = [], list(self._writes)
        for port, address in zip(self._outputs, self._addresses[len(self._inputs) :]):
            if port.spec.name in left:
                continue
            target = out.get(port.spec.name, None if on_device else _HOST)
            address = address or port.buffer().address
            if port.on_host:
                driver.synchronize(queue)
            if target is None:
                results[port.spec.name], buffer = port.lend()
                buffer.uses.before_write(queue, self._timeline)  # another engine may be reading it
                driver.copy(buffer.address, address, port.size, queue)
                written.append(buffer.uses)
                continue
            port.fetch(target, address, queue)
            results[port.spec.name] = target
            if type(target) is not GpuArray:
                on_host.append((port, target))
        if stream is None or on_host:
            driver.synchronize(queue)
            self._pending = None
        else:
            self._pending = Fence(self._timeline, self._timeline.event(), queue)
            for uses in self._reads:
                uses.readers[self._timeline] = self._pending
        for uses in written:
            uses.written(self._pending, stream)
        for port, target in on_host:
            if target is _HOST:
                results[port.spec.name] = port.staged().copy()
            else:
                np.copyto(target, port.staged())
        return results

    def _drop_graph(self) -> None:
        graph, self.graph, self._runs = self.graph, None, 0
        if graph is not None:
            graph.destroy()

    @staticmethod
    def _failure(what: str, start: int) -> EngineError:
        messages = backend.errors_since(start)
        raise_if_logged(what, messages)
        return EngineError(*backend.explain(what, messages, "Run `trt-deform doctor`."))

    def close(self) -> None:
        with suppress(driver.DriverError):
            try:
                self._settle()
            finally:
                self._drop_graph()
                self.context = self.engine = self._pending = None
                for port in self._inputs + self._outputs:
                    port.release()
                with self.gpu.owning():
                    self._streams.clear()
                # The events go with the last array that a run on a caller's stream has used.
                del self._timeline, self._reads, self._writes
