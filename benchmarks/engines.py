"""Builds and times whole FP16 engines, one at a time, and prints a line of JSON for each.

A model's kinds are NAME.onnx (plugins), NAME.int8.onnx (int8) and NAME.lowered.onnx. The last is
built twice: as `build_engine` does (lowered), and with nothing pinned to FP32, as `trtexec --fp16`
does (unpinned). An engine that is there is built again only if its model has changed.

A whole detector is timed from a frame to boxes: on its first example, or on that at each --frame.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple, Sequence, TypedDict
from unittest import mock

import numpy as np

from trt_deform import Engine, EngineError, Error, InputError, build_engine
from trt_deform.building import precision
from trt_deform.cli import bench
from trt_deform.comparison.compare import compare_case, tolerance_for
from trt_deform.formats import engine_file, examples, frames
from trt_deform.formats.detector import INPUT
from trt_deform.formats.shapes import Shape, spell

from .detector_workloads import CAMERAS
from .enlarging import enlarged
from .replay import Arrays, replay

#: What follows the model's name in the names of each kind's ONNX file and engine.
KINDS = {
    "plugins": ("", ""),
    "int8": (".int8", ".int8"),
    "lowered": (".lowered", ".lowered"),
    "unpinned": (".lowered", ".unpinned"),
}


class Subject(NamedTuple):
    kind: str
    onnx: Path
    engine: Path
    saved: examples.Examples
    case: examples.Case

    def error(self, outputs: Arrays) -> float:
        tolerance = tolerance_for(self.saved, fp16=True)
        results = compare_case(outputs, self.case, tolerance)
        return max(result.error for result in results)


class Timing(TypedDict):
    us: float
    error: float
    layers: list[bench.LayerTime]


class Confined(Timing):
    sms: int


class EngineRow(Timing):
    engine: str
    #: The size of a whole detector's frame, as 1080x1920.
    frame: str | None
    gpu: str
    #: None if the engine was there already.
    build_seconds: float | None
    cuda_graph: bool
    activation_bytes: int
    plugin_share: float
    confined: Confined | None
    #: Why `confined` is None, though it was asked for.
    confined_failure: str | None


def subjects(
    folder: Path, name: str, kinds: Sequence[str] | None, sizes: Sequence[Shape] = ()
) -> list[Subject]:
    """The kinds that were asked for, or else the plugins and every other that has its file."""
    found = []
    for kind in kinds or KINDS:
        model, engine = (f"{name}{suffix}" for suffix in KINDS[kind])
        onnx = folder / f"{model}.onnx"
        if not (kinds or kind == "plugins" or onnx.exists()):
            continue
        reference = onnx if kind == "int8" else folder / f"{name}.onnx"
        if not onnx.exists() or (saved := examples.load(reference)) is None:
            raise InputError(
                f"The {kind} engine needs {onnx} and {examples.path_for(reference)}.",
                "docs/architecture.md#tests has the commands that write them.",
            )
        for case in [enlarged(saved.cases[0], size) for size in sizes] or saved.cases[:1]:
            found.append(Subject(kind, onnx, folder / f"{engine}.engine", saved, case))
    return found


def build(subject: Subject, timing_cache: Path | None) -> float | None:
    """The seconds that it took, if the engine had to be built."""
    kind, onnx, engine, *_ = subject
    if engine.exists() and not engine_file.staleness(engine_file.read_record(engine), onnx):
        return None
    start, unpinned = time.perf_counter(), mock.patch.object(precision, "pin_fp32", return_value=0)
    with unpinned if kind == "unpinned" else nullcontext():
        build_engine(onnx, engine, fp16=True, timing_cache=timing_cache)
    return time.perf_counter() - start


def measure(subject: Subject, timing_cache: Path | None, sms: int | None) -> EngineRow:
    seconds, given = build(subject, timing_cache), subject.case.inputs
    with Engine(subject.engine) as engine:
        inputs = {name: np.asarray(given[name], spec.dtype) for name, spec in engine.inputs.items()}
        outputs = engine(inputs)
    shapes, frame = {name: array.shape for name, array in inputs.items()}, None
    if subject.case.detector:
        sizes = frames.sizes_in(given).tolist()
        shapes, frame = {INPUT: (len(sizes), *sizes[0], 3)}, spell(sizes[0])
    report = bench.measure(subject.engine, shapes, runs=100)
    confined, failure = None, None
    try:
        confined = _confined(subject, sms, inputs, outputs, report["layers"]) if sms else None
    except EngineError as error:
        failure = str(error)
    return {
        "engine": subject.engine.name,
        "frame": frame,
        "gpu": report["gpu"],
        "build_seconds": seconds,
        "us": report["latency_us"]["gpu_arrays"]["median"],
        "cuda_graph": report["cuda_graph"],
        "activation_bytes": report["memory_bytes"]["activations"],
        "error": subject.error(outputs),
        "plugin_share": report["plugin_share"],
        "layers": report["layers"],
        "confined": confined,
        "confined_failure": failure,
    }


def _confined(
    subject: Subject, sms: int, inputs: Arrays, like: Arrays, layers: list[bench.LayerTime]
) -> Confined:
    """In a process of its own, so that later builds have the whole GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(replay, subject.engine, sms, inputs, like).result()
    return {
        "sms": found.sms,
        "us": found.us,
        "error": subject.error(found.outputs),
        "layers": [{**layer, "us": found.layers.get(layer["name"], 0.0)} for layer in layers],
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("names", nargs="+", metavar="name")
    add("--kind", action="append", choices=KINDS, help="default: each that has its file")
    add("--frame", action="append", default=[], choices=CAMERAS, help="for a whole detector")
    add("--sms", type=int, help="also time each engine on only this many SMs")
    add("--timing-cache", type=Path, help="one for all builds, which then are no first builds")
    options = parser.parse_args(arguments)
    rows, sizes = [], [CAMERAS[name] for name in options.frame]
    try:
        wanted = [
            s for name in options.names for s in subjects(options.folder, name, options.kind, sizes)
        ]
        for subject in wanted:
            rows.append(measure(subject, options.timing_cache, options.sms))
            print(json.dumps(rows[-1]), flush=True)
    except Error as error:
        sys.exit(str(error))
    if failures := [row["confined_failure"] for row in rows if row["confined_failure"]]:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
