"""What each command of the CLI does. A function's name is its command's."""

from __future__ import annotations

import importlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any, Sequence

from . import bench as benchmark
from . import builder, engine_file, images, native, run_files, shapes, verification
from .engine import Engine
from .errors import InputError, SetupError
from .files import write_bytes


def _workstation(module: str, extra: str) -> Any:
    """Import from the workstation side, whose packages a board does not have."""
    try:
        return importlib.import_module(f"trt_deform_export.{module}")
    except ImportError as error:
        raise SetupError(
            f"This command needs a package that cannot be imported: {error}.",
            f"On a workstation, run `pip install '.[{extra}]'` in trt-deform's repository.",
        ) from error


def _shapes(texts: Sequence[str] | None) -> dict[str, shapes.Shape]:
    return {name: shape for text in texts or () for name, shape in shapes.parse(text).items()}


def demo(arguments: Namespace) -> int:
    return int(_workstation("demo", "demo").main(arguments.output, arguments.fp16))


def export(arguments: Namespace) -> None:
    given, dynamic = _shapes(arguments.shapes), _shapes(arguments.dynamic)
    if "" in given:
        if len(given) > 1:
            raise InputError("An input's name is missing in --shapes.", "Write NAME:1x3x640x640.")
        given = {next(iter(dynamic), "") or "x": given[""]}
    if "" in dynamic:  # bare axes are for every input
        if not given:
            raise InputError("An input's name is missing in --dynamic.", "Write NAME:0,2,3.")
        dynamic = {**dict.fromkeys(given, dynamic.pop("")), **dynamic}
    _workstation("loading", "export").export_named(
        arguments.model,
        arguments.output,
        weights=arguments.weights,
        shapes=given or None,
        dynamic=dynamic or None,
        target=arguments.target,
        fp16=arguments.fp16,
    )


def _convert(arguments: Namespace, suffix: str, **options: Any) -> None:
    source = arguments.onnx
    output = arguments.output or source.parent / f"{source.stem}.{suffix}.onnx"
    getattr(_workstation("graph", "graph"), arguments.command)(source, output, **options)
    print(f"Wrote {output}")


def rewrite(arguments: Namespace) -> None:
    _convert(arguments, "rewritten", target=arguments.target, fp16=arguments.fp16)


def lower(arguments: Namespace) -> None:
    _convert(arguments, "lowered")


def plugins(arguments: Namespace) -> None:
    print(native.compile_library(arguments.arch, arguments.output, arguments.device))


def build(arguments: Namespace) -> None:
    low, usual, high = map(_shapes, (arguments.min_shapes, arguments.shapes, arguments.max_shapes))
    usual = {**low, **high, **usual}
    path = builder.build_engine(
        arguments.onnx,
        arguments.output,
        fp16=arguments.fp16,
        block_size=arguments.block_size,
        device=arguments.device,
        shapes={n: (low.get(n, shape), shape, high.get(n, shape)) for n, shape in usual.items()},
        tf32=arguments.tf32,
        workspace=arguments.workspace,
        timing_cache=arguments.timing_cache,
        tactic_sources=arguments.tactic_sources,
        progress=not arguments.quiet,
    )
    print(f"Wrote {path} ({path.stat().st_size / 2**20:.1f} MiB)")


def run(arguments: Namespace) -> None:
    mean, std = images.IMAGENET if arguments.imagenet else ((0,), (1,))
    preprocessing = images.Preprocessing(
        arguments.mean or mean, arguments.std or std, arguments.bgr
    )
    sizes = _shapes(arguments.shapes)
    with Engine(arguments.engine, arguments.device, block_size=arguments.block_size) as engine:
        run_files.run(engine, arguments.files, arguments.output, preprocessing, sizes)


def verify(arguments: Namespace) -> None:
    files = list(map(Path, arguments.files))
    models = [file for file in files if file.suffix.lower() == ".onnx"]
    engines = [file for file in files if file not in models]
    if len(models) > 1 or len(engines) > 1:
        raise InputError("verify takes one .onnx file, one engine, or one of each.")
    report = verification.verify(
        models[0] if models else _model_of(engines[0]),
        engines[0] if engines else None,
        fp16=arguments.fp16,
        tolerance=arguments.tolerance,
        device=arguments.device,
        layers=arguments.layers,
    )
    print(f"{report}\nPassed.")


def _model_of(engine: Path) -> Path:
    _, record = engine_file.read(engine)
    return engine.resolve().parent / record.onnx if record else engine.with_suffix(".onnx")


def bench(arguments: Namespace) -> None:
    report = benchmark.measure(
        arguments.engine,
        _shapes(arguments.shapes),
        runs=arguments.runs,
        device=arguments.device,
        block_size=arguments.block_size,
        cuda_graph=not arguments.no_cuda_graph,
        sweep=arguments.sweep,
    )
    text = json.dumps(report, indent=1)
    print(text if arguments.json == "-" else benchmark.table(report))
    if arguments.json not in (None, "-"):
        write_bytes(arguments.json, f"{text}\n".encode())


def doctor(arguments: Namespace) -> int:
    from .doctor import main

    return main(arguments.json, arguments.device)
