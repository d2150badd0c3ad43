"""Builds and times whole FP16 engines, one at a time, and prints a line of JSON for each.

16 images on a whole H200 or H100 give each image about an Orin's SMs, bandwidth and cache. A model
with a dynamic batch is built for 16, and one with a fixed batch runs at its own.

A model's kinds are NAME.onnx (plugins), and NAME.KIND.onnx. The peers are built as `trtexec --fp16`
does, but for cuDNN: `stock` is what torch.onnx.export writes, and `nvidia` is that with TensorRT's
attention plugin. An engine is built again only if its model or TensorRT has changed.

A whole detector is timed from frames to boxes: on its first example, or on that at each --frame.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Sequence, TypedDict
from unittest import mock

import numpy as np

from trt_deform import Engine, EngineError, Error, InputError, build_engine
from trt_deform.building import parsing, precision
from trt_deform.cli import bench
from trt_deform.comparison.compare import compare_case, tolerance_for
from trt_deform.formats import engine_file, examples, frames, onnx_file
from trt_deform.formats.shapes import spell
from trt_deform.library import backend
from trt_deform.system import driver

from . import layer_bytes
from .detector_workloads import CAMERAS
from .enlarging import enlarged
from .replay import Arrays, Replay, replay

BATCH = 16
#: After these, the runner knows whether an engine can be captured in a CUDA graph.
_CALLS_TO_CAPTURE = 3
PEERS = ("stock", "nvidia")
KINDS = ("plugins", "int8", "lowered", *PEERS)


class Subject(NamedTuple):
    kind: str
    onnx: Path
    saved: examples.Examples
    case: examples.Case
    #: The inputs with a dynamic batch, along which the example is repeated.
    repeated: Sequence[str]
    batch: int

    @property
    def own_batch(self) -> int:
        return _batch_of(self.case)

    def inputs(self) -> dict[str, np.ndarray]:
        rows = np.arange(self.batch) % self.own_batch
        return {n: x[rows] if n in self.repeated else x for n, x in self.case.inputs.items()}

    def error(self, outputs: Arrays) -> float:
        """The largest of any output, at any repeat of the example."""
        tolerance, errors = tolerance_for(self.saved, fp16=True), []
        for start in range(0, self.batch, self.own_batch):
            rows = [start * (start + n < self.batch) + n for n in range(self.own_batch)]
            part = dict(outputs)
            for name, like in self.case.outputs.items():
                sizes = enumerate(zip(outputs[name].shape, like.shape))
                for axis in [axis for axis, (got, own) in sizes if got == self.batch != own][:1]:
                    part[name] = outputs[name].take(rows, axis)
            errors += [result.error for result in compare_case(part, self.case, tolerance)]
        return max(errors)


class Layer(bench.LayerTime):
    #: What it reads and writes; None if TensorRT does not say.
    bytes: int | None


class Timing(TypedDict):
    us: float
    error: float
    launches: int | None
    layers: list[Layer]


class Confined(Timing):
    sms: int | None


class EngineRow(Timing):
    engine: str
    kind: str
    batch: int
    #: The size of a whole detector's frames, as 1080x1920.
    frame: str | None
    gpu: str
    tensorrt: str
    optimization_level: int | None
    #: None if the engine was there already.
    build_seconds: float | None
    cuda_graph: bool
    activation_bytes: int
    #: Of the layers that have a figure.
    moved_bytes: int
    plugin_share: float
    #: The stock engine's time over this one's, if that was timed in this run.
    gain_over_stock: float | None
    confined: Confined | None
    #: Why `confined` is None, though it was asked for.
    confined_failure: str | None


def _batch_of(case: examples.Case) -> int:
    return next((len(array) for array in case.inputs.values() if array.ndim), 1)


def subjects(folder: Path, name: str, options: argparse.Namespace) -> list[Subject]:
    """The kinds that were asked for, or else the plugins and every other that has its file.

    The stock export comes first, since the others are compared with it.
    """
    found, sizes = [], [CAMERAS[camera] for camera in options.frame]
    for kind in sorted(options.kind or KINDS, key=lambda kind: kind != "stock"):
        onnx = folder / (f"{name}.onnx" if kind == "plugins" else f"{name}.{kind}.onnx")
        if not (options.kind or kind == "plugins" or onnx.exists()):
            continue
        # A whole detector's peer is the bare network, and has examples of its own.
        is_own = kind == "int8" or (kind in PEERS and examples.path_for(onnx).exists())
        reference = onnx if is_own else folder / f"{name}.onnx"
        if not onnx.exists() or (saved := examples.load(reference)) is None:
            raise InputError(
                f"The {kind} engine needs {onnx} and {examples.path_for(reference)}.",
                "docs/architecture.md#tests has the commands that write them.",
            )
        first, own = saved.cases[0], _batch_of(saved.cases[0])
        repeated = [n for n, shape in onnx_file.input_shapes(onnx).items() if shape[:1] == (-1,)]
        batch = options.batch or (max(BATCH, own) if repeated and not options.sms else own)
        if batch < own or (batch != own and not repeated):
            raise InputError(
                f"{onnx} has an example of {own} images, and cannot be timed on {batch}.",
                f"Export it at a batch of {batch}, or at a smaller one with `--dynamic 0`.",
            )
        for case in [enlarged(first, size) for size in sizes if kind not in PEERS] or [first]:
            found.append(Subject(kind, onnx, saved, case, repeated, batch))
    if len({subject.batch for subject in found}) > 1:
        batches = ", ".join(f"{subject.onnx.name} {subject.batch}" for subject in found)
        raise InputError(f"The batches differ: {batches}.", "Write them at one, or give --batch.")
    return found


def build(subject: Subject, options: argparse.Namespace) -> tuple[Path, float | None]:
    """The engine; and the seconds that it took, if it had to be built."""
    level = options.optimization_level
    marks = [f".b{subject.batch}"] * bool(subject.repeated) + [f".O{level}"] * (level is not None)
    engine = subject.onnx.with_suffix(f"{''.join(marks)}.engine")
    record = engine_file.read_record(engine) if engine.exists() else None
    is_fresh = record and not engine_file.staleness(record, subject.onnx)
    if record and is_fresh and record.tensorrt == backend.version():
        return engine, None
    settings: dict[str, Any] = {"timing_cache": options.timing_cache, "optimization_level": level}
    if subject.case.detector:
        settings["batch"] = subject.batch
    elif subject.repeated:
        settings["shapes"] = {name: array.shape for name, array in subject.inputs().items()}
    start = time.perf_counter()
    with ExitStack() as stack:
        if subject.kind in PEERS:
            stack.enter_context(mock.patch.object(precision, "pin_fp32", return_value=0))
            stack.enter_context(mock.patch.object(parsing, "refuse_foreign_nodes"))
            memory = driver.device(0).memory
            settings.update(tf32=True, workspace=memory, tactic_sources=("cublas", "cublas_lt"))
        build_engine(subject.onnx, engine, fp16=True, **settings)
    return engine, time.perf_counter() - start


def measure(subject: Subject, options: argparse.Namespace, stock: float | None) -> EngineRow:
    (path, seconds), given = build(subject, options), subject.inputs()
    with Engine(path) as engine:
        inputs = {name: np.asarray(given[name], spec.dtype) for name, spec in engine.inputs.items()}
        for _ in range(_CALLS_TO_CAPTURE):
            outputs = engine(inputs)
        graph, activations, described = engine.replaying, engine.activation_bytes, engine.layers()
    plugins, int8 = {plan["layer"] for plan in engine.plans}, bench.in_int8(described)
    moved = {each["Name"]: layer_bytes.moved(each) for each in described if isinstance(each, dict)}

    def timing(found: Replay) -> Timing:
        layers: list[Layer] = [
            {"name": n, "us": us, "plugin": n in plugins, "int8": n in int8, "bytes": moved.get(n)}
            for n, us in found.layers.items()
        ]
        error = subject.error(found.outputs)
        return {"us": found.us, "error": error, "launches": found.launches, "layers": layers}

    whole = timing(replay(path, None, inputs, outputs, graph))
    confined: Confined | None = None
    failure = None
    if options.sms:  # in a process of its own, so that later builds have the whole GPU
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(replay, path, options.sms, inputs, outputs, graph).result()
            confined = {"sms": found.sms, **timing(found)}
        except EngineError as error:
            failure = str(error)
    times = [(layer["us"], layer["us"] * layer["plugin"]) for layer in whole["layers"]]
    return {
        "engine": path.name,
        "kind": subject.kind,
        "batch": subject.batch,
        "frame": spell(frames.sizes_in(given).tolist()[0]) if subject.case.detector else None,
        "gpu": driver.device(0).name,
        "tensorrt": backend.version(),
        "optimization_level": options.optimization_level,
        "build_seconds": seconds,
        "cuda_graph": graph,
        "activation_bytes": activations,
        "moved_bytes": sum(filter(None, moved.values())),
        "plugin_share": sum(own for _, own in times) / (sum(us for us, _ in times) or 1),
        "gain_over_stock": stock and stock / whole["us"],
        **whole,
        "confined": confined,
        "confined_failure": failure,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engines", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("names", nargs="+", metavar="name")
    add("--kind", action="append", choices=KINDS, help="default: each that has its file")
    add("--batch", type=int, help=f"of a dynamic model ({BATCH}; with --sms, its example's)")
    add("--optimization-level", type=int, metavar="0..5", help="for every kind (TensorRT's own)")
    add("--frame", action="append", default=[], choices=CAMERAS, help="for a whole detector")
    add("--sms", type=int, help="also time each engine on only this many SMs")
    add("--timing-cache", type=Path, help="one for all builds, which then are no first builds")
    options, failures = parser.parse_args(arguments), []
    try:
        models = [subjects(options.folder, name, options) for name in options.names]
    except Error as error:
        sys.exit(str(error))
    for model in models:
        stock = None
        for subject in model:
            try:  # a peer may well not build, and the other figures are still wanted
                row = measure(subject, options, stock)
            except Error as error:
                failures.append(str(error))
                continue
            print(json.dumps(row), flush=True)
            stock = row["us"] if subject.kind == "stock" else stock
            failures += filter(None, [row["confined_failure"]])
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
