"""What each command of the CLI does. A function's name is its command's."""

from __future__ import annotations

import json
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from trt_deform.building import builder, verification
from trt_deform.detection.detector import Detector, is_detector, shown_threshold
from trt_deform.errors import InputError
from trt_deform.files import write_bytes
from trt_deform.formats import (
    arrays,
    destinations,
    detector,
    engine_file,
    feeds,
    images,
    onnx_file,
    shapes,
)
from trt_deform.formats import preprocessing as recorded
from trt_deform.library import cmake_package, native
from trt_deform.runtime.engine import Engine
from trt_deform.system.packages import workstation

from . import bench as benchmark
from . import detector_options, evaluate, run_files, run_frames

MAPPED = {"auto": None, "on": True, "off": False}


def _shapes(texts: Sequence[str] | None) -> dict[str, shapes.Shape]:
    return _merged(list(map(shapes.parse, texts or ())))


def _merged(options: Sequence[dict[str, shapes.Shape]]) -> dict[str, shapes.Shape]:
    """The shapes of an option that is given several times."""
    if len({option[""] for option in options if "" in option}) > 1:
        raise InputError("Several shapes have no name.", "Write NAME:1x3x640x640 for each input.")
    return {name: shape for option in options for name, shape in option.items()}


def _image_options(arguments: Namespace) -> list[str]:
    return [option for option in ("mean", "std", "imagenet", "bgr") if getattr(arguments, option)]


def _need_inputs(arguments: Namespace) -> None:
    if arguments.inputs or detector_options.settings(arguments):
        return
    if options := _image_options(arguments):
        raise InputError(f"--{options[0]} is for images, and none is given.", "Add --inputs.")


def _stated(arguments: Namespace) -> dict[str, Any]:
    """The fields of `Preprocessing` that the options give."""
    mean, std = images.IMAGENET if arguments.imagenet else (None, None)
    given = {"mean": arguments.mean or mean, "std": arguments.std or std, "bgr": arguments.bgr}
    return {name: value for name, value in given.items() if value}


def _detector(arguments: Namespace) -> dict[str, object] | bool:
    """Its settings. Images among the inputs become its frames, and arrays stay the network's."""
    settings = detector_options.settings(arguments)
    if not (settings and arguments.inputs):
        return settings
    return {**(settings if isinstance(settings, dict) else {}), "frames": _pictures(arguments)}


def _pictures(arguments: Namespace) -> list[Path]:
    """Take them out of the inputs."""
    sources = feeds.Sources.parse(arguments.inputs, ()).sampled(feeds.MAX_FROM_FOLDER)
    frames, others = [], []
    for name, files in sources.files.items():
        for file in files:
            if file.suffix.lower() in arrays.SUFFIXES:
                others.append(f"{name}={file}" if name else str(file))
            else:
                frames.append(file)
    arguments.inputs = others
    return frames


def demo(arguments: Namespace) -> int:
    return int(workstation("demo", "demo").main(arguments.output, arguments.fp16))


def export(arguments: Namespace) -> None:
    _need_inputs(arguments)
    if arguments.weights_key is not None and not arguments.weights:
        raise InputError("--weights-key is for a checkpoint, and none is given.", "Add --weights.")
    typed = list(map(shapes.parse_typed, arguments.shapes or ()))
    dynamic: dict[str, list[int]] = {}
    for option in map(shapes.parse, arguments.dynamic or ()):
        for name, axes in option.items():
            dynamic[name] = sorted({*dynamic.get(name, ()), *axes})
    settings = _detector(arguments)
    workstation("loading.command_line", "export").export_named(
        arguments.model,
        arguments.output,
        weights=arguments.weights,
        shapes=_merged([sizes for sizes, _ in typed]),
        types={name: kind for _, types in typed for name, kind in types.items()},
        dynamic=dynamic,
        multiple_of=arguments.multiple_of or (),
        size_range=arguments.size_range or (),
        accept=arguments.accept or (),
        target=arguments.target,
        fp16=arguments.fp16,
        inputs=arguments.inputs or (),
        image_options=_stated(arguments),
        strict=arguments.strict,
        weights_key=arguments.weights_key,
        detector=settings,
    )


def _converted_path(arguments: Namespace, suffix: str) -> Path:
    source = arguments.onnx
    output: Path = arguments.output or source.parent / f"{source.stem}.{suffix}.onnx"
    workstation("graph.ir.storage", "graph").check_destination(output)
    return output


def _shapes_and_examples(
    arguments: Namespace, preprocessing: images.Preprocessing | None
) -> tuple[dict[str, shapes.Shape], list[dict[str, np.ndarray]] | None]:
    if not arguments.shapes and not arguments.inputs:
        return {}, None
    storage = workstation("graph.ir.storage", "graph")
    slots = storage.input_slots(storage.load_model(arguments.onnx))
    pictures = [name for name, slot in slots.items() if images.fits(slot.shape or ())]
    sizes = shapes.by_name(_shapes(arguments.shapes), list(slots), pictures)
    if not arguments.inputs:
        return sizes, None
    for name, shape in sizes.items():
        slots[name] = feeds.Slot(shape, slots[name].dtype)
    reader = feeds.Reader(slots, preprocessing or images.Preprocessing())
    return sizes, reader.examples(arguments.inputs)


def rewrite(arguments: Namespace) -> None:
    _need_inputs(arguments)
    output = _converted_path(arguments, "rewritten")
    settings, preprocessing = _detector(arguments), None
    frames = []
    if arguments.inputs and not settings and detector.read(arguments.onnx):
        if options := _image_options(arguments):
            raise InputError(
                f"{arguments.onnx} is a whole detector, which prepares its frames itself.",
                f"Leave out --{options[0]}.",
            )
        frames = [{detector.INPUT: path} for path in _pictures(arguments)]
    elif arguments.inputs and not settings:
        preprocessing = recorded.read(arguments.onnx)
        if stated := _stated(arguments):
            preprocessing = replace(preprocessing or images.Preprocessing(), **stated)
    sizes, inputs = _shapes_and_examples(arguments, preprocessing)
    workstation("graph", "graph").rewrite(
        arguments.onnx,
        output,
        target=arguments.target,
        fp16=arguments.fp16,
        inputs=[*frames, *(inputs or ())] or None,
        shapes=sizes or None,
        strict=arguments.strict,
        detector=settings,
        preprocessing=preprocessing,
    )
    print(f"Wrote {output}")


def lower(arguments: Namespace) -> None:
    output = _converted_path(arguments, "lowered")
    workstation("graph", "graph").lower(arguments.onnx, output)
    print(f"Wrote {output}")


def quantize(arguments: Namespace) -> None:
    workstation("graph", "graph").quantize(
        arguments.onnx,
        _converted_path(arguments, "int8"),
        arguments.calibration,
        exclude=_listed(arguments.exclude),
        include=_listed(arguments.include),
        linear=arguments.linear,
        max_drop=arguments.max_drop,
        method=arguments.method,
        fp16=arguments.fp16,
        shapes=_shapes(arguments.shapes) or None,
        progress=not arguments.quiet,
        **_stated(arguments),
    )


def _listed(words: Sequence[str]) -> list[str]:
    return [part.strip() for word in words for part in word.split(",") if part.strip()]


def plugins(arguments: Namespace) -> None:
    if arguments.install:
        cmake_package.install(arguments.install, arguments.arch, arguments.device)
    print(native.compile_library(arguments.arch, arguments.output, arguments.device))


def build(arguments: Namespace) -> None:
    low, usual, high = map(_shapes, (arguments.min_shapes, arguments.shapes, arguments.max_shapes))
    path = builder.build_engine(
        arguments.onnx,
        arguments.output,
        fp16=arguments.fp16,
        block_size=arguments.block_size,
        device=arguments.device,
        shapes=shapes.Bounds(low, usual, high),
        tf32=arguments.tf32,
        workspace=arguments.workspace,
        timing_cache=arguments.timing_cache,
        tactic_sources=arguments.tactic_sources,
        progress=not arguments.quiet,
        optimization_level=arguments.optimization_level,
        batch=arguments.batch,
        plugins=arguments.plugins,
    )
    print(f"Wrote {path} ({path.stat().st_size / 2**20:.1f} MiB)")


def _engine(arguments: Namespace, path: Path) -> Engine:
    return Engine(
        path,
        arguments.device,
        block_size=arguments.block_size,
        mapped=MAPPED[arguments.mapped],
        plugins=arguments.plugins,
    )


def run(arguments: Namespace) -> None:
    sizes = _shapes(arguments.shapes)
    path, tensors = arguments.engine, run_frames.wants_tensors(arguments.files, arguments.output)
    if not tensors and destinations.ONNX.is_named(path) and _has_detector(path):
        _detect(arguments, path)
        return
    with _engine(arguments, path) as engine:
        if is_detector(engine) and not tensors:
            _detect(arguments, engine)
        elif arguments.threshold is not None or arguments.json:
            raise InputError(
                "--threshold and --json are for a detector's boxes, and this run gives arrays.",
                "Export with --detector, give it images or videos, and name no .npz file.",
            )
        else:
            preprocessing = recorded.settle(path, recorded.of_engine(path), **_stated(arguments))
            run_files.run(engine, arguments.files, arguments.output, preprocessing, sizes)


def _has_detector(path: Path) -> bool:
    with suppress(InputError):  # Engine then says what is wrong with the file
        return detector.KEY in onnx_file.metadata(path)
    return False


def _detect(arguments: Namespace, model: Path | Engine) -> None:
    if options := _image_options(arguments) + ["shapes"] * bool(arguments.shapes):
        raise InputError(
            f"--{options[0]} does not apply: a whole detector does its own preprocessing.",
            "Leave it out.",
        )
    with Detector(model, threshold=arguments.threshold or 0) as loaded:
        if arguments.threshold is None:
            loaded.threshold = shown_threshold(loaded.description)
        run_frames.run(loaded, arguments.files, arguments.output, arguments.json)


def eval(arguments: Namespace) -> None:
    if len(arguments.files) not in (2, 3):
        raise InputError(
            "eval takes a model, a folder of images, and what to measure against.",
            "For example: `trt-deform eval m.engine images/ annotations.json`, or "
            "`trt-deform eval m.engine data.yaml`.",
        )
    model, folder, *reference = map(Path, arguments.files)

    def load(path: Path) -> Detector:
        return Detector(path, arguments.device, plugins=arguments.plugins)

    report = evaluate.measure(
        load,
        model,
        folder,
        reference[0] if reference else None,
        arguments.threshold,
        arguments.classes,
    )
    print(json.dumps(report.to_dict(), indent=1) if arguments.json else evaluate.table(report))


def verify(arguments: Namespace) -> None:
    files = list(map(Path, arguments.files))
    report = _verify_outputs(arguments, files) if arguments.outputs else _verify(arguments, files)
    print(f"{report}\nPassed.")


def _verify(arguments: Namespace, files: Sequence[Path]) -> verification.VerifyReport:
    models = [file for file in files if destinations.ONNX.is_named(file)]
    engines = [file for file in files if file not in models]
    if len(models) > 1 or len(engines) > 1:
        raise InputError("verify takes one .onnx file, one engine, or one of each.")
    return verification.verify(
        models[0] if models else _model_of(engines[0]),
        engines[0] if engines else None,
        fp16=arguments.fp16,
        tolerance=arguments.tolerance,
        device=arguments.device,
        layers=arguments.layers,
        plugins=arguments.plugins,
    )


def _verify_outputs(arguments: Namespace, files: Sequence[Path]) -> verification.VerifyReport:
    if len(files) > 1 or destinations.ENGINE.is_named(files[0]) or arguments.layers:
        raise InputError(
            "With --outputs, verify runs no engine and cannot look at --layers.",
            "Name the ONNX file alone, and add --fp16 if the outputs are an FP16 engine's.",
        )
    return verification.verify(
        files[0], outputs=arguments.outputs, fp16=arguments.fp16, tolerance=arguments.tolerance
    )


def _model_of(engine: Path) -> Path:
    _, record = engine_file.read(engine)
    return engine.resolve().parent / record.onnx if record else engine.with_suffix(".onnx")


def bench(arguments: Namespace) -> None:
    to_file = arguments.json not in (None, "-")
    if to_file:
        destinations.check(arguments.json, destinations.REPORT)
    report = benchmark.measure(
        arguments.engine,
        _shapes(arguments.shapes),
        runs=arguments.runs,
        device=arguments.device,
        block_size=arguments.block_size,
        cuda_graph=not arguments.no_cuda_graph,
        sweep=arguments.sweep,
        mapped=MAPPED[arguments.mapped],
        plugins=arguments.plugins,
    )
    text = json.dumps(report, indent=1)
    print(text if arguments.json == "-" else benchmark.table(report))
    if to_file:
        write_bytes(arguments.json, f"{text}\n".encode())


def doctor(arguments: Namespace) -> int:
    from .doctor import main

    return main(arguments.json, arguments.device)
