"""Running a TensorRT engine."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Sequence, TypeVar, cast, overload

import numpy as np

from trt_deform.errors import EngineError, InputError
from trt_deform.files import PathLike
from trt_deform.formats import engine_file, frames, size_rules
from trt_deform.formats.detector import INPUT, Description
from trt_deform.formats.shapes import by_name
from trt_deform.library import abi, backend, others
from trt_deform.operators import nodes
from trt_deform.system import driver, undo

from . import inspector, mapping, memory
from .gathering import Gathered
from .masks import MaskMaker
from .memory import DeviceArray
from .session import Sequel, Session
from .tensors import Checked, TensorSpec, gpu_interface, with_rules

if TYPE_CHECKING:
    import tensorrt
    from numpy.typing import ArrayLike

    from .interfaces import Destination, Input, LayerPlan, Stream

_Given = TypeVar("_Given", bound="Destination")


class Engine:
    """A loaded engine. Call it with its inputs, from any thread; close it, or use `with`.

    Args:
        path: an engine file, as `build_engine` wrote it.
        device: the GPU's number. The caller's current device and context are left as they are.
        block_size: replaces the plugins' stored choice, without a rebuild.
        cuda_graph: replay a CUDA graph while shapes and addresses stay the same.
        mapped: let the GPU use pinned host memory in place. By default, where it shares the RAM,
            for the tensors that no kernel reads more than once.
        plugins: other projects' plugin libraries that the engine needs.

    Attributes:
        inputs, outputs: a TensorSpec for each name, in the engine's order. It has the `dtype`, the
            `shape` with -1 on dynamic axes, and an input's `range` of shapes.
        plans: each plugin layer's stored launch plan: `layer`, `op`, `block_size`, `kernel` and
            `tuned`.
        mapped: the names of the inputs and outputs that are used in host memory.
        activation_bytes: the GPU memory that one run needs besides weights, inputs and outputs.

    Example:
        >>> with Engine("model.engine") as engine:
        ...     outputs = engine(np.zeros((1, 3, 224, 224), np.float32))
        >>> print({name: array.shape for name, array in outputs.items()})
    """

    def __init__(
        self,
        path: PathLike,
        device: int = 0,
        *,
        block_size: int | str | None = None,
        cuda_graph: bool = True,
        mapped: bool | None = None,
        plugins: others.Libraries = (),
    ) -> None:
        self.path, self.device = Path(path), device
        abi.block_size_code(block_size)
        try:
            self._load(block_size, cuda_graph, mapped, others.paths(plugins))
        except MemoryError as error:
            raise memory.out_of_memory("host", f"loading {self.path}") from error

    @undo.guarded
    def _load(
        self,
        block_size: int | str | None,
        cuda_graph: bool,
        mapped: bool | None,
        plugins: Sequence[Path],
    ) -> None:
        plan, record = engine_file.read(self.path)
        self._gpu = gpu = memory.gpu(self.device)
        gpu.current.check_process()
        if record:
            engine_file.check_origin(
                self.path, record, backend.version(), gpu.info.name, gpu.info.arch
            )
        self._library = library = backend.load_plugins(self.device)
        with gpu.current, library.block_size(block_size):
            library.check_device()
            others.load(plugins)
            library.take_loaded()
            engine = _deserialize(self.path, plan, record.plugins if record else [])
            self.plans = cast("list[LayerPlan]", library.take_loaded())
            self.inputs, self.outputs = _specs(engine, "INPUT"), _specs(engine, "OUTPUT")
            recorded = record.size_rules if record else None
            rules = size_rules.of_engine(engine.name, recorded, self.path)
            self.inputs = with_rules(self.inputs, rules)
            self._packed = frames.is_packed(self.inputs, self.outputs)
            self.activation_bytes: int = (
                engine.device_memory_size_v2
                if hasattr(engine, "device_memory_size_v2")
                else engine.device_memory_size
            )
            self.mapped = {*self.inputs, *self.outputs} if mapped and gpu.info.can_map else set()
            if mapped is None and gpu.info.integrated and gpu.info.can_map:
                layers = inspector.describe(engine)
                self.mapped = mapping.worth_mapping(layers, self.inputs, self.outputs)
                if self._packed and any(plan["op"] == nodes.FRAME for plan in self.plans):
                    self.mapped.add(INPUT)  # the frame kernel makes one pass over it
            self._session = Session(gpu, engine, self.inputs, self.outputs, cuda_graph, self.mapped)
            del engine
            self._key = gpu.current.adopt(self, self._session.close, at_exit=True)
        # Taken inside `gpu.current`: in a forked child, a thread that is gone may hold it.
        self._lock = undo.Holding(threading.Lock())

    @overload
    def __call__(
        self,
        /,
        *arrays: Input | Mapping[str, Input],
        out: Mapping[str, np.ndarray] | None = None,
        stream: Stream | None = None,
        on_device: Literal[False],
        **named: Input,
    ) -> dict[str, np.ndarray]: ...

    @overload
    def __call__(
        self,
        /,
        *arrays: Input | Mapping[str, Input],
        out: Mapping[str, DeviceArray] | None = None,
        stream: Stream | None = None,
        on_device: Literal[True],
        **named: Input,
    ) -> dict[str, DeviceArray]: ...

    @overload
    def __call__(
        self,
        /,
        *arrays: np.ndarray | Mapping[str, np.ndarray],
        out: Mapping[str, np.ndarray] | None = None,
        stream: Stream | None = None,
        on_device: None = None,
        **named: np.ndarray,
    ) -> dict[str, np.ndarray]: ...

    @overload
    def __call__(
        self,
        /,
        *arrays: DeviceArray | Mapping[str, DeviceArray],
        out: Mapping[str, DeviceArray] | None = None,
        stream: Stream | None = None,
        on_device: None = None,
        **named: DeviceArray,
    ) -> dict[str, DeviceArray]: ...

    @overload
    def __call__(
        self,
        /,
        *arrays: Input | Mapping[str, Input],
        out: Mapping[str, _Given] | None = None,
        stream: Stream | None = None,
        on_device: bool | None = None,
        **named: Input,
    ) -> dict[str, np.ndarray | DeviceArray | _Given]: ...

    def __call__(
        self,
        /,
        *arrays: Input | Mapping[str, Input],
        out: Mapping[str, Destination] | None = None,
        stream: Stream | None = None,
        on_device: bool | None = None,
        **named: Input,
    ) -> dict[str, Any]:
        """Run once, and return {name: array}. The arrays stay valid after later calls.

        Inputs are given by name, in order, or as one dict. Each is anything that NumPy reads, or a
        GPU array with `__cuda_array_interface__`.

        Args:
            out: arrays on the host or the GPU to fill and return, for some or all outputs.
                They may overlap inputs, but not each other.
            stream: a CUDA stream, as a handle or as pycuda's, torch's or CuPy's. If every output
                stays on the GPU, the call then returns without waiting for it.
            on_device: return DeviceArrays rather than NumPy arrays. By default, if every input
                is on the GPU.
        """
        return self._call(arrays, named, out, stream, on_device)

    def _mask_maker(self, config: Description) -> MaskMaker:
        return MaskMaker(self._gpu, self._library, config, self.outputs)

    @undo.guarded
    def _call(
        self,
        arrays: tuple[Any, ...],
        named: dict[str, Any],
        out: Mapping[str, Destination] | None = None,
        stream: Stream | None = None,
        on_device: bool | None = False,
        sequel: Sequel | None = None,
    ) -> dict[str, Any]:
        try:
            inputs, all_on_gpu = self._gather(arrays, named)
            on_device = all_on_gpu if on_device is None else on_device
            targets = self._targets(out) if out is not None else {}
            handle = None if stream is None else _stream_handle(stream)
            with self._gpu.current, self._lock:
                self._check_open()
                results = self._session.run(inputs, targets, on_device, handle, stream, sequel)
        except driver.DriverError as error:
            memory.raise_if_logged(f"{self.path} failed", [error.cause])
            raise EngineError(f"{self.path} failed: {error.cause}", error.remedy) from error
        except MemoryError as error:
            raise memory.out_of_memory("host", f"running {self.path}") from error
        if out:
            results.update(out)
        return results

    def _gather(
        self, arrays: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[list[Checked | Gathered], bool]:
        """The inputs in the engine's order, and whether all of them are on the GPU."""
        if arrays:
            is_dict = len(arrays) == 1 and isinstance(arrays[0], Mapping)
            first = dict(arrays[0] if is_dict else zip(self.inputs, arrays))
            if first.keys() & named.keys() or (not is_dict and len(arrays) > len(self.inputs)):
                raise InputError(
                    f"Too many inputs, or one given twice: the inputs are {', '.join(self.inputs)}."
                )
            named = {**first, **named}
        if self._packed and _is_picture(named.get(INPUT)):
            raise frames.picture_refusal(self.path)
        if named.keys() != self.inputs.keys():
            named = by_name(named, list(self.inputs))
            missing = [name for name in self.inputs if name not in named]
            if missing:
                raise InputError(
                    f"No array for {', '.join(missing)}: the inputs are {', '.join(self.inputs)}.",
                    "Give every input.",
                )
        inputs: list[Checked | Gathered] = []
        all_on_gpu = bool(named)
        for name, spec in self.inputs.items():
            if type(named[name]) is Gathered:
                inputs.append(named[name].simplified(spec.dtype.itemsize))
                all_on_gpu = False
                continue
            array = None if name in self._session.host_inputs else spec.gpu_array(named[name])
            all_on_gpu &= array is not None
            inputs.append(spec.host_array(named[name]) if array is None else array)
        return inputs, all_on_gpu

    def _targets(self, out: Mapping[str, Destination]) -> dict[str, Checked]:
        if not isinstance(out, Mapping) or not out.keys() <= self.outputs.keys():
            given = ", ".join(map(str, out)) if isinstance(out, Mapping) else type(out).__name__
            raise InputError(
                f"`out` must be a dict with keys among {', '.join(self.outputs)}; got {given}."
            )
        return {name: self.outputs[name].destination(array) for name, array in out.items()}

    def _check_open(self) -> None:
        if not self._gpu.current.holds(self._key):
            raise EngineError(f"The engine {self.path} is closed.", "Load it again.")

    @property
    def replaying(self) -> bool:
        """Whether the last call replayed a CUDA graph."""
        return self._session.graph is not None

    def to_device(self, name: str, array: ArrayLike) -> DeviceArray:
        """A copy of `array` on the GPU, in the type of the input `name`.

        A whole detector's `frame` stays uint8, as `Detector` takes it.
        """
        spec = self.inputs[next(iter(by_name({name: array}, list(self.inputs))))]
        try:
            if not (self._packed and spec.name == INPUT and _is_picture(array)):
                array = spec.host_array(array).astype(spec.dtype, copy=False)
            return DeviceArray.upload(self._gpu, np.asarray(array))
        except MemoryError as error:
            raise memory.out_of_memory("host", f"converting the input {name!r}") from error

    @undo.guarded
    def layers(self) -> list[dict[str, Any] | str]:
        """The engine inspector's description of each layer: its type, formats and tactic.

        Dynamic shapes are the last call's, or the usual ones before a call and after `profile`.
        If an input's values decide shapes, formats are known only after a call.
        """
        with self._gpu.current, self._lock:
            self._check_open()
            text = self._session.describe()
        return inspector.layers(text)

    @undo.guarded
    def profile(self, inputs: Mapping[str, Input], runs: int = 20) -> dict[str, float]:
        """Each layer's median time in microseconds, in the order that the layers run."""
        times = defaultdict(list)

        class Profiler(backend.tensorrt().IProfiler):  # type: ignore[misc]
            def report_layer_time(self, layer: str, milliseconds: float) -> None:
                times[layer].append(1000 * milliseconds)

        arrays, _ = self._gather((inputs,), {})
        with self._gpu.current, self._lock:
            self._check_open()
            self._session.profile(arrays, Profiler(), runs)
        return {layer: float(np.median(values)) for layer, values in times.items()}

    @undo.guarded
    def close(self) -> None:
        """Wait for any run, and free the engine's memory. Arrays that it returned stay valid."""
        if not self._gpu.current.abandoned:
            with self._lock:
                self._gpu.current.release(self._key)

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_picture(value: object) -> bool:
    """Bytes would pass for INT32, with a word for each."""
    if type(value) is Gathered:
        return False
    if interface := gpu_interface(value, repr(INPUT)):
        return len(interface["shape"]) > 2 or np.dtype(interface["typestr"]) == np.uint8
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # the input's own check says why
        return False
    return bool(array.ndim > 2 or array.dtype == np.uint8)


def _deserialize(path: Path, plan: bytes, built_with: Sequence[str]) -> tensorrt.ICudaEngine:
    start = backend.mark()
    # The bindings keep the runtime alive for as long as the engine.
    engine = backend.tensorrt().Runtime(backend.logger()).deserialize_cuda_engine(plan)
    if engine is None or backend.plugin_failed(start):
        messages = backend.errors_since(start)
        memory.raise_if_logged(f"Cannot load the engine {path}", messages)
        why = engine_file.diagnose(messages)
        remedy = (
            others.remedy(built_with) if why == engine_file.NEEDS_PLUGIN else engine_file.REBUILD
        )
        raise EngineError(*backend.explain(f"The engine {path} {why}", messages, remedy))
    return engine


def _specs(engine: tensorrt.ICudaEngine, mode: str) -> dict[str, TensorSpec]:
    specs = {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_mode(name).name != mode:
            continue
        if engine.get_tensor_format(name).name != "LINEAR":
            raise EngineError(
                f"The engine's tensor {name!r} has the format {engine.get_tensor_format(name).name}"
                "; expected LINEAR.",
                engine_file.REBUILD,
            )
        shape = tuple(engine.get_tensor_shape(name))
        bounds: Sequence[Sequence[int]] = ()
        if mode == "INPUT":
            bounds = engine.get_tensor_profile_shape(name, 0) if -1 in shape else [shape] * 3
        dtype = backend.numpy_dtype(engine.get_tensor_dtype(name), name)
        specs[name] = TensorSpec(name, dtype, shape, tuple(map(tuple, bounds)))
    return specs


def _stream_handle(stream: Stream) -> int:
    for attribute in ("cuda_stream", "ptr", "handle"):  # torch, CuPy, pycuda
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if isinstance(stream, int) and stream >= 0:
        return stream
    raise InputError(
        f"{stream!r} is not a CUDA stream.", "Pass a stream of pycuda, torch or CuPy, or a handle."
    )
