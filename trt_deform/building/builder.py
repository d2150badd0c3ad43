"""From an ONNX file to a TensorRT engine."""

from __future__ import annotations

import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from trt_deform import files
from trt_deform.errors import BuildError, InputError, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats import (
    destinations,
    detector,
    engine_file,
    frame_profile,
    onnx_file,
    preprocessing,
    size_rules,
)
from trt_deform.formats import shapes as shape_rules
from trt_deform.library import abi, backend, others
from trt_deform.system import driver

from . import parsing, precision
from .progress import Progress

if TYPE_CHECKING:
    from types import ModuleType

    from tensorrt import (
        Builder,
        IBuilderConfig,
        IHostMemory,
        INetworkDefinition,
        ITimingCache,
    )

LIBRARY_TACTICS = ("cublas", "cublas_lt", "cudnn")
_MAX_DEFAULT_WORKSPACE = 4 << 30
_log = logging.getLogger("trt_deform")


@dataclass
class Options:
    """`build_engine`'s arguments, and the inner tensors that `verify` wants to see."""

    fp16: bool = False
    block_size: int | str | None = None
    device: int = 0
    shapes: Mapping[str, shape_rules.RangeLike] = field(default_factory=dict)
    tf32: bool = False
    workspace: int | None = None
    timing_cache: Path | None = None
    tactic_sources: Sequence[str] = ()
    progress: bool = True
    plugins: Sequence[Path] = ()
    optimization_level: int | None = None
    batch: int | None = None
    extra_outputs: Sequence[str] = ()
    #: The sizes that the model was exported for. `build` reads them from its file.
    rules: size_rules.Rules = field(default_factory=dict)


def build_engine(
    onnx_path: PathLike,
    engine_path: PathLike | None = None,
    *,
    fp16: bool = False,
    block_size: int | str | None = None,
    device: int = 0,
    shapes: Mapping[str, shape_rules.RangeLike] | None = None,
    tf32: bool = False,
    workspace: int | None = None,
    timing_cache: PathLike | None = None,
    tactic_sources: Sequence[str] = (),
    progress: bool = True,
    plugins: others.Libraries = (),
    optimization_level: int | None = None,
    batch: int | None = None,
) -> Path:
    """Build an engine for this machine from an ONNX file, with its side file beside it.

    Args:
        onnx_path: the model, as `export`, `rewrite` or `quantize` wrote it.
        engine_path: by default the ONNX file's, with the suffix `.engine`.
        fp16: compute in FP16, except for coordinates and normalisation.
        block_size: "auto", "default" or a number of threads. None means the environment
            variable TRT_DEFORM_BLOCK_SIZE, or else "auto".
        device: the GPU's number.
        shapes: for each dynamic input, one shape or (smallest, usual, largest). By default the
            range that spans the examples saved by the exporter, or a whole detector's own. Its
            shapes are frames, such as (1, 1080, 1920, 3).
        tf32: let TensorRT round the factors of FP32 products to 10 bits of mantissa.
        workspace: the most scratch memory that a layer may use, in bytes. By default a quarter
            of the GPU's memory, up to 4 GiB.
        timing_cache: a file of layer timings to reuse and extend; by default `<engine>.timing`.
        tactic_sources: which of "cublas", "cublas_lt" and "cudnn" TensorRT 8 may use. Each costs
            hundreds of megabytes when the engine is loaded.
        progress: show a line on stderr while building.
        plugins: other projects' plugin libraries that the model needs.
        optimization_level: from 0, the quickest build, to 5. TensorRT 8.5 has none, and says so.
        batch: the most frames in one call of a whole detector with a dynamic batch; by default 1.

    Returns:
        The engine's path.

    Example:
        >>> sizes = (1, 3, 224, 224), (4, 3, 224, 224), (8, 3, 224, 224)
        >>> path = build_engine("model.onnx", fp16=True, shapes={"x": sizes})
    """
    source = Path(onnx_path)
    target = Path(engine_path) if engine_path else source.parent / f"{source.stem}.engine"
    options = Options(
        fp16=bool(fp16),
        block_size=block_size,
        device=device,
        shapes=shapes or {},
        tf32=bool(tf32),
        workspace=workspace,
        timing_cache=Path(timing_cache) if timing_cache else timing_cache_for(target),
        tactic_sources=tactic_sources,
        progress=progress,
        plugins=others.paths(plugins),
        optimization_level=optimization_level,
        batch=batch,
    )
    build(source, target, options)
    return target


def timing_cache_for(engine_path: Path) -> Path:
    return files.side_path(engine_path, ".timing")


def build(source: Path, target: Path, options: Options) -> None:
    _check_request(source, target, options)
    try:
        _build(source, target, options)
    except MemoryError as error:
        raise_if_exhausted(error, f"Cannot build {source}")


def _build(source: Path, target: Path, options: Options) -> None:
    graph, digest = onnx_file.read(files.beside_weights(source)), files.digest(source)
    if not options.plugins:
        parsing.refuse_foreign_nodes(source, graph)
    options = replace(options, rules=size_rules.read(source))
    description, image_settings = detector.read(source), preprocessing.read(source)
    recorded = detector.for_record(source)
    frames: shape_rules.Range = ()
    parsing.refuse_lowered_detector(source, graph, description)
    if description:
        shapes, frames = frame_profile.plan(source, description, options.shapes, options.batch)
        options = replace(options, shapes=shapes)
    elif options.batch is not None:
        raise InputError(
            f"A batch is for a whole detector, and {source} is none.",
            "Give its range with --min-shapes and --max-shapes.",
        )
    parsing.refuse_misread_nodes(source, graph)
    trt = backend.tensorrt()
    # Only TensorRT-RTX builds without a GPU, and its engines run on any that it supports.
    portable = backend.is_rtx(trt)
    gpu = None if portable and not driver.device_count() else driver.device(options.device)
    library = backend.load_plugins(options.device)
    with driver.primary_context(options.device) if gpu else nullcontext():
        if gpu:
            library.check_device()
        others.load(options.plugins)
        plan, ranges, timings = _serialize(source, graph, library, gpu, options)
    engine_file.write(
        target,
        memoryview(plan),
        timings,
        onnx=os.path.relpath(source.resolve(), target.resolve().parent),
        onnx_sha256=digest,
        tensorrt=backend.version(),
        gpu=gpu.name if gpu else "",
        arch=gpu.arch if gpu and not portable else 0,
        fp16=options.fp16 or graph.fp16,
        tf32=options.tf32,
        block_size=str(options.block_size or ""),
        shapes=ranges,
        frames=list(frames),
        size_rules=size_rules.to_dict(options.rules),
        preprocessing=preprocessing.to_dict(image_settings),
        plugins=list(map(str, options.plugins)),
        detector=recorded,
    )


def _check_request(source: Path, target: Path, options: Options) -> None:
    """Refuse now what would otherwise fail after minutes of building."""
    abi.block_size_code(options.block_size)
    if not set(options.tactic_sources) <= set(LIBRARY_TACTICS):
        raise InputError(
            f"Unknown tactic sources: {options.tactic_sources!r}.",
            f"Give a list of any of {', '.join(LIBRARY_TACTICS)}.",
        )
    workspace = options.workspace
    if workspace is not None and not (isinstance(workspace, int) and 0 <= workspace < 2**63):
        raise InputError(f"{workspace!r} is not a workspace limit.", "Give a number of bytes.")
    if (level := options.optimization_level) is not None and not (
        isinstance(level, int) and 0 <= level <= 5
    ):
        raise InputError(f"{level!r} is not an optimization level.", "Give a number from 0 to 5.")
    if (batch := options.batch) is not None and not (type(batch) is int and batch >= 1):
        raise InputError(f"{batch!r} is not a batch.", "Give a number of frames, from 1.")
    engine_file.check_destination(target)
    paths = [source, target, engine_file.record_path(target)]
    if options.timing_cache:
        destinations.check(options.timing_cache, destinations.TIMING_CACHE)
        paths.append(options.timing_cache)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError(
            f"The build would overwrite one of its own files: {', '.join(map(str, paths))}.",
            "Give the model, the engine and the timing cache different names.",
        )


def _serialize(
    source: Path,
    graph: onnx_file.Outline,
    library: abi.Library,
    gpu: driver.Device | None,
    options: Options,
) -> tuple[IHostMemory, dict[str, shape_rules.Range], dict[Path, bytes]]:
    """The plan, its shapes, and the timing cache to write with it."""
    trt, start = backend.tensorrt(), backend.mark()
    builder = trt.Builder(backend.logger())
    typed = precision.is_strongly_typed(trt, graph, options.fp16)
    model = None
    if typed and options.fp16 and not graph.fp16:
        model, graph = precision.in_fp16(files.beside_weights(source))
    network = _network(trt, builder, typed)
    parser = trt.OnnxParser(network, backend.logger())  # owns the weights until the build ends
    with Progress(f"Building {source.name}", options.progress) as progress:
        with library.block_size(options.block_size):
            parsing.parse(parser, source, graph, model)
        network.name = size_rules.network_name(options.rules)
        _mark_outputs(network, options.extra_outputs)
        config = _configure(trt, builder, gpu, options)
        ranges = _add_profile(builder, network, config, source, options)
        if not typed:
            precision.configure(trt, network, config, graph, options.fp16)
        if hasattr(trt, "IProgressMonitor"):
            monitor = progress.monitor(trt)
            config.progress_monitor = monitor
        # TensorRT-RTX times nothing while building.
        cache_path = None if backend.is_rtx(trt) else options.timing_cache
        cache = _attach_timing_cache(config, cache_path) if cache_path else None
        plan = builder.build_serialized_network(network, config)
        while plan is None and precision.loosen_pins(trt, network, backend.errors_since(start)):
            start = backend.mark()
            plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise BuildError(
                *backend.explain(
                    f"TensorRT could not build {source}",
                    backend.errors_since(start),
                    "Check the shapes and --workspace. `--verbose` shows TensorRT's log.",
                )
            )
    if cache_path and cache is not None:
        return plan, ranges, {cache_path: bytes(memoryview(config.get_timing_cache().serialize()))}
    return plan, ranges, {}


def _network(trt: ModuleType, builder: Builder, strongly_typed: bool = False) -> INetworkDefinition:
    name = "STRONGLY_TYPED" if strongly_typed else "EXPLICIT_BATCH"
    flag = getattr(trt.NetworkDefinitionCreationFlag, name, None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def _mark_outputs(network: INetworkDefinition, names: Sequence[str]) -> None:
    for index in range(network.num_layers if names else 0):
        layer = network.get_layer(index)
        for tensor in map(layer.get_output, range(layer.num_outputs)):
            if tensor.name in names and not tensor.is_network_output:
                network.mark_output(tensor)


def _configure(
    trt: ModuleType, builder: Builder, gpu: driver.Device | None, options: Options
) -> IBuilderConfig:
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    default = min(gpu.memory // 4, _MAX_DEFAULT_WORKSPACE) if gpu else _MAX_DEFAULT_WORKSPACE
    workspace = default if options.workspace is None else options.workspace
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.optimization_level is not None:
        if hasattr(config, "builder_optimization_level"):
            config.builder_optimization_level = options.optimization_level
        else:
            _log.warning("%s has no optimization levels, and builds as usual.", backend.version())
    sources = config.get_tactic_sources()
    for name in LIBRARY_TACTICS:
        if hasattr(trt.TacticSource, name.upper()):
            bit = 1 << int(getattr(trt.TacticSource, name.upper()))
            sources = sources | bit if name in options.tactic_sources else sources & ~bit
    config.set_tactic_sources(sources)
    return config


def _add_profile(
    builder: Builder,
    network: INetworkDefinition,
    config: IBuilderConfig,
    source: Path,
    options: Options,
) -> dict[str, shape_rules.Range]:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    declared = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    ranges = shape_rules.profile(source, declared, options.shapes, options.rules)
    profile = builder.create_optimization_profile()
    for tensor in inputs:
        if tensor.is_shape_tensor:  # its values decide shapes, so it is they that have a range
            values = shape_rules.span(source, tensor.name, np.ravel)
            profile.set_shape_input(tensor.name, *map(list, values))
        else:
            profile.set_shape(tensor.name, *ranges[tensor.name])
    # Even with fixed inputs, TensorRT 8 needs one for shapes that depend on values (NonZero).
    config.add_optimization_profile(profile)
    return ranges


def _attach_timing_cache(config: IBuilderConfig, path: Path) -> ITimingCache:
    if path.is_file():
        start = backend.mark()
        cache = config.create_timing_cache(path.read_bytes())
        readable = cache is not None and not backend.errors_since(start)
        if readable and config.set_timing_cache(cache, False):
            return cache
        if not readable and path.stat().st_size and not destinations.TIMING_CACHE.is_named(path):
            raise InputError(  # from TensorRT 10 on, its first bytes may as well be an engine's
                f"TensorRT cannot read {path} as a timing cache, so it is not replaced.",
                "Name another timing cache, or move that file away first.",
            )
        _log.warning("Replacing the timing cache %s: it is damaged or from another machine.", path)
    cache = config.create_timing_cache(b"")
    config.set_timing_cache(cache, False)
    return cache
