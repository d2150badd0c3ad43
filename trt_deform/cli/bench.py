"""`trt-deform bench`: latency, throughput, memory, time per layer and a sweep of block sizes."""

from __future__ import annotations

import logging
import re
import time
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence, TypedDict

import numpy as np

from trt_deform.detection.detector import Detector, is_detector, shown_threshold
from trt_deform.errors import EngineError, InputError
from trt_deform.formats import engine_file, examples
from trt_deform.formats.shapes import Shape, by_name, spell
from trt_deform.library import abi, backend, others
from trt_deform.runtime.engine import Engine
from trt_deform.runtime.interfaces import LayerPlan
from trt_deform.system import driver

from . import bench_frames

VERSION = 1
_WARM_UP = 10
_SHOWN_LAYERS = 15


class Latency(TypedDict):
    median: float
    p99: float
    mean: float


class LayerTime(TypedDict):
    name: str
    us: float
    plugin: bool
    int8: bool


class SweepRow(TypedDict, total=False):
    """A block size with its Latency, or with the reason it was refused."""

    block_size: int | str
    median: float
    p99: float
    mean: float
    refused: str


class _Optional(TypedDict, total=False):
    frames: list[int]
    masks: dict[str, float]
    sweep: list[SweepRow]


class BenchReport(_Optional):
    """docs/formats.md describes it. Times are in microseconds."""

    version: int
    engine: str
    gpu: str
    tensorrt: str
    inputs: dict[str, list[int]]
    input_values: str
    runs: int
    cuda_graph: bool
    latency_us: dict[str, Latency]
    throughput: dict[str, float]
    memory_bytes: dict[str, int]
    layers: list[LayerTime]
    plugin_share: float
    plans: list[LayerPlan]


def measure(
    path: Path,
    shapes: Mapping[str, Shape],
    runs: int = 200,
    device: int = 0,
    block_size: int | str | None = None,
    cuda_graph: bool = True,
    sweep: bool = False,
    plugins: others.Libraries = (),
    mapped: bool | None = None,
) -> BenchReport:
    if runs < 1:
        raise InputError(f"Cannot time {runs} runs.", "Ask for one or more.")
    with Engine(
        path, device, block_size=block_size, cuda_graph=cuda_graph, plugins=plugins, mapped=mapped
    ) as engine:
        cases, pictures, masks = _examples(engine), None, None
        if is_detector(engine):
            model = _detector(engine)
            pictures, origin = bench_frames.pictures(engine, shapes, cases)
            inputs = bench_frames.inputs(engine, pictures, model.frame_order)
        else:
            inputs, origin = _inputs(engine, shapes, cases)
        on_gpu = _time_on_gpu(engine, inputs, runs)
        replaying = engine.replaying
        latency = {"gpu_arrays": on_gpu, "host_arrays": _time(lambda: engine(inputs), runs)}
        if pictures:
            has_masks, model.with_masks = model.with_masks, False
            latency["frames_to_boxes"] = _time(lambda: model(pictures), runs)
            if has_masks:
                model.with_masks, model.threshold = True, shown_threshold(model.description)
                latency["frames_to_masks"] = _time(lambda: model(pictures), runs)
                masks = {"count": sum(map(len, model(pictures))), "threshold": model.threshold}
        outputs = engine(inputs)
        int8 = in_int8(engine.layers())  # at this call's shapes, which profiling forgets
        times = engine.profile(inputs, min(runs, 20))
    plugins = {plan["layer"] for plan in engine.plans}
    plugin_time = sum(us for name, us in times.items() if name in plugins)
    batch = next((len(array) for array in inputs.values() if array.ndim), 1)
    report: BenchReport = {
        "version": VERSION,
        "engine": str(path),
        "gpu": driver.device(device).name,
        "tensorrt": backend.version(),
        "inputs": {name: list(array.shape) for name, array in inputs.items()},
        "input_values": origin,
        "runs": runs,
        "cuda_graph": replaying,
        "latency_us": latency,
        "throughput": {
            "calls_per_second": 1e6 / on_gpu["mean"],
            "items_per_second": batch * 1e6 / on_gpu["mean"],
        },
        "memory_bytes": {
            "engine": path.stat().st_size,
            "activations": engine.activation_bytes,
            "inputs_and_outputs": sum(a.nbytes for a in (*inputs.values(), *outputs.values())),
        },
        "layers": [
            {"name": name, "us": us, "plugin": name in plugins, "int8": name in int8}
            for name, us in times.items()
        ],
        "plugin_share": plugin_time / (sum(times.values()) or 1),
        "plans": engine.plans,
    }
    if pictures:
        report["frames"] = [len(pictures), *pictures[0].shape]
    if masks:
        report["masks"] = masks
    if sweep:
        choices = (None, "default", *abi.BLOCK_SIZES)
        report["sweep"] = [_try(path, device, size, cuda_graph, inputs, runs) for size in choices]
    return report


def in_int8(layers: Iterable[Mapping[str, Any] | str]) -> set[str]:
    """The names of the layers that read INT8. An engine from trtexec describes none."""
    described = [layer for layer in layers if not isinstance(layer, str)]
    return {
        layer["Name"]
        for layer in described
        for tensor in layer.get("Inputs", ())
        if re.search(r"(?i)\bint8\b", tensor.get("Format/Datatype") or tensor.get("Datatype", ""))
    }


def _examples(engine: Engine) -> list[examples.Case]:
    record = engine_file.read_record(engine.path)
    model = engine.path.resolve().parent / record.onnx if record else None
    saved, stale = examples.load_if_current(model) if model else (None, "")
    if stale:
        logging.getLogger("trt_deform").warning("%s", stale)
    return saved.cases if saved else []


def _detector(engine: Engine) -> Detector:
    """Without a side file, either order of colours takes the same time."""
    record = engine_file.read_record(engine.path)
    return Detector(engine, frame_order=None if record and record.detector else "rgb")


def _inputs(
    engine: Engine, shapes: Mapping[str, Shape], cases: Sequence[examples.Case]
) -> tuple[dict[str, np.ndarray], str]:
    """A saved example if there is one of these shapes, because offsets decide the speed."""
    wanted = {name: spec.range[1] for name, spec in engine.inputs.items()}
    wanted.update(by_name(shapes, list(wanted)))
    for name, spec in engine.inputs.items():
        spec.check_shape(wanted[name])
    known: dict[str, np.ndarray] = {}
    for case in cases:
        fitting = {n: a for n, a in case.inputs.items() if a.shape == wanted.get(n)}
        known = max(known, fitting, key=len)
    random = np.random.default_rng(0)
    inputs = {}
    for name, spec in engine.inputs.items():
        make: Callable[[Shape], np.ndarray] = (
            random.standard_normal if spec.dtype.kind == "f" else np.ones
        )
        inputs[name] = np.asarray(known[name] if name in known else make(wanted[name]), spec.dtype)
    return inputs, "example" if len(known) == len(wanted) else "random"


def _time(call: Callable[[], object], runs: int) -> Latency:
    times = []
    for _ in range(_WARM_UP + runs):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    median, p99 = np.percentile(times[_WARM_UP:], (50, 99))
    return {"median": float(median), "p99": float(p99), "mean": float(np.mean(times[_WARM_UP:]))}


def _time_on_gpu(engine: Engine, inputs: Mapping[str, np.ndarray], runs: int) -> Latency:
    uploaded = {name: engine.to_device(name, array) for name, array in inputs.items()}
    out = engine(uploaded, on_device=True)
    return _time(lambda: engine(uploaded, out=out), runs)


def _try(
    path: Path,
    device: int,
    block_size: int | str | None,
    cuda_graph: bool,
    inputs: Mapping[str, np.ndarray],
    runs: int,
) -> SweepRow:
    row: SweepRow = {"block_size": block_size or "stored"}
    try:
        with Engine(path, device, block_size=block_size, cuda_graph=cuda_graph) as engine:
            return {**row, **_time_on_gpu(engine, inputs, runs)}
    except EngineError as error:
        return {**row, "refused": error.cause}


def table(report: BenchReport) -> str:
    """The report for people."""
    shapes = ", ".join(f"{name} {spell(shape)}" for name, shape in report["inputs"].items())
    if "frames" in report:
        shapes = f"frames of {spell(report['frames'])}"
    if "masks" in report:
        shapes += ", with {count} masks that score {threshold:g} or more".format(**report["masks"])
    rate = report["throughput"]
    lines = [
        f"{report['engine']} on {report['gpu']}, {report['tensorrt']}",
        f"Inputs: {shapes} ({report['input_values']} values); {report['runs']} runs, "
        f"{'with' if report['cuda_graph'] else 'without'} a CUDA graph",
        "",
        f"{'Latency, us':24}{'median':>10}{'p99':>10}",
        *(_row(kind.replace("_", " "), row) for kind, row in report["latency_us"].items()),
        "",
        f"Throughput: {rate['calls_per_second']:,.1f} calls/s, "
        f"{rate['items_per_second']:,.1f} items/s",
        "Memory: "
        + ", ".join(
            f"{what.replace('_', ' ')} {size / 2**20:,.1f} MiB"
            for what, size in report["memory_bytes"].items()
        ),
        "",
        *_layer_lines(report),
    ]
    if "sweep" in report:
        lines += ["", f"{'Block size':24}{'median':>10}{'p99':>10}"]
        lines += [_row(str(row["block_size"]), row) for row in report["sweep"]]
    return "\n".join(lines)


def _row(title: str, row: Latency | SweepRow) -> str:
    if "refused" in row:
        return f"  {title:22}{row.get('refused')}"
    return f"  {title:22}{row['median']:10.1f}{row['p99']:10.1f}"


def _layer_lines(report: BenchReport) -> list[str]:
    """Every plugin layer, and the slowest of the others."""
    layers = sorted(report["layers"], key=lambda layer: -layer["us"])
    total = sum(layer["us"] for layer in layers) or 1
    plans = {plan["layer"]: plan for plan in report["plans"]}
    lines = [f"Layers: {len(layers)}; plugins take {report['plugin_share']:.0%} of their time"]
    if narrow := [layer["us"] for layer in layers if layer["int8"]]:
        lines[0] += f", and the {len(narrow)} in INT8 {sum(narrow) / total:.0%}"
    for rank, layer in enumerate(layers):
        plan = plans.get(layer["name"])
        if plan or rank < _SHOWN_LAYERS:
            note = f"  [{plan['op']}, block size {plan['block_size']}]" if plan else ""
            note += "  [INT8]" * layer["int8"]
            lines.append(
                f"{layer['us']:10.1f} us {layer['us'] / total:6.1%}  {layer['name'][:70]}{note}"
            )
    return lines
