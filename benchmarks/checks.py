"""What the comparison passes and catches: python -m benchmarks.checks ONNX [ENGINE]

The engine runs on every saved example of the first one's shapes. Then each output is corrupted in
every way that suits it. Without an engine, the graph runs rounded as an FP16 engine would be.
With --annotations, for the trained detectors, it gives PyTorch's and the engine's mAP too.
"""

from __future__ import annotations

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from trt_deform import Engine
from trt_deform.comparison.compare import compare_case, tolerance_for
from trt_deform.formats import engine_file, examples, feeds, frames, images, preprocessing
from trt_deform.formats.examples import Case

from . import corruptions
from .corruptions import Outputs
from .detectors import bccd, decoding


def missed(
    cases: Sequence[Case], runs: Sequence[Outputs], tolerance: float
) -> tuple[int, Counter[str]]:
    """How many corruptions were tried, and those that passed, by output and kind."""
    random, tried = np.random.default_rng(0), 0
    passed: Counter[str] = Counter()
    for index, (case, outputs) in enumerate(zip(cases, runs)):
        if case.detector:
            for kind, corrupted in corruptions.of_detections(outputs, runs[index - 1]):
                tried += 1
                if all(result.passed for result in compare_case(corrupted, case, tolerance)):
                    passed[kind] += 1
            continue
        ranked = {name for order in case.orders or () for name in order.axes}
        for name in case.outputs:
            turn = (0, 2, 1) if name in ranked else range(outputs[name].ndim)
            other = runs[index - 1][name].transpose(turn)
            for corrupt in corruptions.suited(other.shape, name in ranked, case.int8):
                values = outputs[name].copy()
                corrupt(corruptions.Output(values.transpose(turn), other, random))
                # An output that has no order is judged by itself.
                alone = replace(case, outputs={name: case.outputs[name]}, orders=[])
                judged = case if ranked else alone
                results = compare_case({**outputs, name: values}, judged, tolerance)
                tried += 1
                if all(result.passed for result in results):
                    passed[f"{name} {corrupt.__name__}"] += 1
    return tried, passed


def report(cases: Sequence[Case], runs: Sequence[Outputs], tolerance: float) -> bool:
    """Print both counts; true if every example passes and every corruption fails."""
    results = [compare_case(outputs, case, tolerance) for outputs, case in zip(runs, cases)]
    right = sum(all(result.passed for result in found) for found in results)
    errors = [max(result.error for result in found) for found in results]
    print(
        f"{right} of {len(cases)} examples pass at {tolerance:g}; "
        f"the error's median is {np.median(errors):.1e} and its worst {max(errors):.1e}"
    )
    for number, found in enumerate(results, 1):
        for result in (result for result in found if not result.passed):
            print(f"  example {number}, {result}")
    tried, passed = missed(cases, runs, tolerance)
    print(f"{tried - sum(passed.values())} of {tried} corruptions fail", dict(passed) or "")
    return right == len(cases) and not passed


def _shapes(case: Case) -> list[tuple[int, ...]]:
    return [array.shape for array in case.inputs.values()]


def _on_images(path: Path, first: Case, folder: Path) -> list[Case]:
    """Cases like `first`, with what onnxruntime computes from each image in the folder."""
    from trt_deform_export.graph import pipeline
    from trt_deform_export.graph.ir.storage import load_model

    run, (name, x) = pipeline.runner(load_model(path)), next(iter(first.inputs.items()))
    sources = feeds.Sources.parse([str(folder)], [name])
    given: Iterable[Outputs]
    if whole := first.detector:
        order = -1 if whole.frame_order == "bgr" else 1
        each = (images.frame(file)[..., ::order] for file in sources.leading)
        given = (frames.inputs_for([frame] * len(x), whole) for frame in each)
    else:
        settings = preprocessing.settle(path, preprocessing.read(path))
        given = feeds.Reader({name: feeds.Slot(x.shape, x.dtype)}, settings).runs(sources)
    return [replace(first, inputs=inputs, outputs=run(inputs)) for inputs in given]


def _run(path: Path, engine_path: Path | None, cases: Sequence[Case]) -> list[Outputs]:
    if engine_path:
        with Engine(engine_path) as engine:
            return [engine(case.inputs) for case in cases]
    from trt_deform_export.graph.ir.storage import load_model
    from trt_deform_export.graph.validation.noise import Noise

    noise = Noise(load_model(path))
    return [next(noise.runs(case.inputs)) for case in cases]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("engine", type=Path, nargs="?")
    parser.add_argument("--images", type=Path, help="a folder to use in place of the examples")
    parser.add_argument("--annotations", type=Path, help="the labels of the examples' images")
    options = parser.parse_args()
    saved = examples.load(options.onnx)
    record = engine_file.read_record(options.engine) if options.engine else None
    if saved is None or len(saved.cases) < 2 or (options.engine and not record):
        parser.error("the model needs several examples, and an engine its side file")
    if saved.cases[0].detector and options.annotations:
        parser.error("--annotations is for bare networks: use trt-deform eval")
    cases = [case for case in saved.cases if _shapes(case) == _shapes(saved.cases[0])]
    if options.images:
        cases = _on_images(options.onnx, saved.cases[0], options.images)
    runs = _run(options.onnx, options.engine, cases)
    if options.annotations:
        decode = decoding.DECODERS[options.onnx.stem.partition("_")[0]]
        for side, outputs in (("PyTorch", [c.outputs for c in cases]), ("engine", runs)):
            both = bccd.average_precision(options.annotations, list(map(decode, outputs)))
            print("{}: mAP {:.2%}, AP50 {:.2%}".format(side, *both))
    return int(not report(cases, runs, tolerance_for(saved, not record or record.fp16)))


if __name__ == "__main__":
    raise SystemExit(main())
