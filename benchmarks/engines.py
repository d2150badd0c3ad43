"""Whole FP16 engines, with plugins and lowered: python -m benchmarks.engines DIR NAME...

DIR holds NAME.onnx and NAME.lowered.onnx. The latter is built twice: as `build_engine` does, and
with nothing pinned to FP32, as `trtexec --fp16` does. Engines that are there are not built again.
"""

from __future__ import annotations

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TypedDict
from unittest import mock

from trt_deform import Engine, build_engine
from trt_deform.building import precision
from trt_deform.cli import bench
from trt_deform.comparison.compare import FP16_TOLERANCE, compare_case
from trt_deform.formats import examples


class EngineRow(TypedDict):
    engine: str
    gpu: str
    us: float
    cuda_graph: bool
    activation_bytes: int
    error: float
    plugin_share: float
    layers: list[bench.LayerTime]


def build(source: Path, kind: str) -> Path:
    onnx = source.with_suffix(".lowered.onnx") if kind else source
    path = source.with_suffix(f"{kind}.engine")
    if not path.exists():
        unpinned = mock.patch.object(precision, "pin_fp32", return_value=0)
        with unpinned if kind == ".unpinned" else nullcontext():
            build_engine(onnx, path, fp16=True)
    return path


def measure(path: Path, saved: examples.Examples) -> EngineRow:
    case = saved.cases[0]
    with Engine(path) as engine:
        results = compare_case(engine(case.inputs), case, FP16_TOLERANCE, saved.unordered)
    report = bench.measure(path, {}, runs=100)
    return {
        "engine": path.name,
        "gpu": report["gpu"],
        "us": report["latency_us"]["gpu_arrays"]["median"],
        "cuda_graph": report["cuda_graph"],
        "activation_bytes": report["memory_bytes"]["activations"],
        "error": max(result.error for result in results),
        "plugin_share": report["plugin_share"],
        "layers": report["layers"],
    }


def main(folder: str, *names: str) -> None:
    for name in names:
        source = Path(folder, f"{name}.onnx")
        saved = examples.load(source)
        if saved is None:
            sys.exit(f"There is no {examples.path_for(source)}.")
        for kind in ("", ".lowered", ".unpinned"):
            print(json.dumps(measure(build(source, kind), saved)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
