"""A whole detector's saved examples, in the shapes that one of its engines takes."""

from __future__ import annotations

from dataclasses import replace
from itertools import cycle, islice
from typing import Iterator, Sequence

import numpy as np

from trt_deform.formats.detector import INPUT, LAYOUT
from trt_deform.formats.examples import Case
from trt_deform.runtime.tensors import TensorSpec


def for_engine(cases: Sequence[Case], spec: TensorSpec) -> Iterator[tuple[str, Case]]:
    """Each example, and then full batches of those that are single frames, with their titles.

    `spec` is that of the input `frame`. An example that the engine cannot take stays as it is.
    """
    least, _, batch = (shape[0] for shape in spec.range)
    kinds: dict[object, list[int]] = {}
    for number, case in enumerate(cases, 1):
        frames = case.inputs[INPUT]
        fits = spec.fits((batch, *_joined([case], spec).inputs[INPUT].shape[1:]))
        if is_composed := fits and len(frames) == 1 < batch:
            kinds.setdefault(LAYOUT in case.inputs or frames.shape, []).append(number)
        if least == 1 or not is_composed:
            yield f"Example {number}", _joined([case], spec) if fits else case
    for numbers in kinds.values():
        for start in range(0, len(numbers), batch):
            chosen = list(islice(cycle(numbers), start, start + batch))
            title = f"Examples {', '.join(map(str, chosen))} in one batch"
            yield title, _joined([cases[number - 1] for number in chosen], spec)


def _joined(cases: Sequence[Case], spec: TensorSpec) -> Case:
    inputs, first = [dict(case.inputs) for case in cases], cases[0]
    if LAYOUT in first.inputs and len(spec.shape) == 2:
        words = max(spec.range[0][1], *(each[INPUT].shape[1] for each in inputs))
        for each in inputs:
            each[INPUT] = np.pad(each[INPUT], [(0, 0), (0, words - each[INPUT].shape[1])])
    return replace(
        first,
        inputs={name: np.concatenate([each[name] for each in inputs]) for name in first.inputs},
        outputs={name: np.concatenate([c.outputs[name] for c in cases]) for name in first.outputs},
        layers=first.layers if len(cases) == 1 else {},
    )
