"""What the comparison passes and catches: python -m benchmarks.checks ONNX ENGINE

The engine runs on every saved example of the first one's shapes. Then each output is spoiled in
every way that suits it.
With --annotations, for the trained detectors, it gives PyTorch's and the engine's mAP too.
"""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import Dict, Sequence

import numpy as np

from trt_deform import Engine
from trt_deform.comparison.compare import compare_case, tolerance_for
from trt_deform.formats import engine_file, examples
from trt_deform.formats.examples import Case

from . import corruptions
from .detectors import bccd, decoding

Outputs = Dict[str, np.ndarray]


def missed(
    cases: Sequence[Case], runs: Sequence[Outputs], tolerance: float
) -> tuple[int, Counter[str]]:
    """How many corruptions were tried, and those that passed, by output and kind."""
    random, tried = np.random.default_rng(0), 0
    passed: Counter[str] = Counter()
    for index, (case, outputs) in enumerate(zip(cases, runs)):
        ranked = {name for order in case.orders or () for name in order.axes}
        for name in case.outputs:
            turn = (0, 2, 1) if name in ranked else range(outputs[name].ndim)
            other = runs[index - 1][name].transpose(turn)
            for spoil in corruptions.suited(other.shape, name in ranked):
                values = outputs[name].copy()
                spoil(corruptions.Victim(values.transpose(turn), other, random))
                # An output that has no order is judged by itself.
                judged = case if ranked else Case(case.inputs, {name: case.outputs[name]})
                results = compare_case({**outputs, name: values}, judged, tolerance)
                tried += 1
                if all(result.passed for result in results):
                    passed[f"{name} {spoil.__name__}"] += 1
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--annotations", type=Path, help="the labels of the examples' images")
    options = parser.parse_args()
    saved, record = examples.load(options.onnx), engine_file.read_record(options.engine)
    if saved is None or record is None or len(saved.cases) < 2:
        parser.error("the model needs several examples, and the engine its side file")
    if saved.cases[0].detector:
        parser.error("it is for bare networks: export the detectors with --raw")
    cases = [case for case in saved.cases if _shapes(case) == _shapes(saved.cases[0])]
    with Engine(options.engine) as engine:
        runs = [engine(case.inputs) for case in cases]
    if options.annotations:
        decode = decoding.DECODERS[options.onnx.stem.partition("_")[0]]
        for side, outputs in (("PyTorch", [c.outputs for c in cases]), ("engine", runs)):
            both = bccd.average_precision(options.annotations, list(map(decode, outputs)))
            print("{}: mAP {:.2%}, AP50 {:.2%}".format(side, *both))
    return int(not report(cases, runs, tolerance_for(saved, record.fp16)))


if __name__ == "__main__":
    raise SystemExit(main())
