"""A quantized model's examples file, and what its source's says about the calibration inputs."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np
import onnx

from trt_deform.errors import ExportError
from trt_deform.formats import images
from trt_deform.formats.examples import Case, Examples
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.checks.checking import Checker, examples_for

from .samples import Arrays, Samples

_FEW = 32
_SAVED = 4


def doubts(samples: Samples, known: Examples | None, scaling: images.Preprocessing) -> list[str]:
    found = []
    if len(samples) < _FEW:
        found.append(
            f"Too few calibration inputs: {len(samples)}. Values beyond their ranges will be "
            f"clipped. Give at least {_FEW}, better 100, as varied as those the model will see."
        )
    tried = [samples[index] for index in samples.spread(_SAVED)]
    if tried[1:] and all(np.array_equal(x, each[n]) for each in tried for n, x in tried[0].items()):
        found.append("The calibration inputs seem to be all the same: give real, varied ones.")
    ends = (np.array([[0], [1]]) - scaling.mean) / scaling.std
    for name, x in known.cases[0].inputs.items() if known and samples.scales_images else ():
        if x.dtype.kind == "f" and x.size and images.fits(x.shape):
            beyond = np.ptp([x.min(), x.max(), *ends.flat]) > 1.05 * np.ptp(ends)
            if beyond or np.ptp(x) < np.ptp(ends) / 4:
                found.append(
                    f"Images become values from {ends.min():.3g} to {ends.max():.3g}, and the "
                    f"model's example of {name!r} runs from {x.min():.3g} to {x.max():.3g}. If "
                    "that was a real image, give the model's own mean and std."
                )
    return found


def inputs_to_save(samples: Samples, known: Examples | None, whole: bool) -> list[Arrays]:
    """Real inputs to verify on, and the source's other shapes: `build` goes by those."""

    def shapes(inputs: Arrays) -> frozenset[tuple[str, tuple[int, ...]]]:
        return frozenset((name, inputs[name].shape) for name in real[0])

    real = [samples[index] for index in samples.spread(_SAVED)]
    if whole or not known:
        return real
    earlier = {shapes(case.inputs): case.inputs for case in known.cases}
    return [
        inputs
        for key, old in earlier.items()
        for inputs in [each for each in real if shapes(each) == key] or [old]
    ]


def checked(
    model: onnx.ModelProto, inputs: Sequence[Arrays], known: Examples | None
) -> tuple[Examples, list[str]]:
    """The graph's own results, for `verify`; and any warning about them."""
    run, checker = pipeline.runner(model), Checker(model)
    verdicts = [checker(Case(each, run(each))) for each in inputs]
    if failure := next((verdict.failure for verdict in verdicts if verdict.failure), ""):
        raise ExportError(f"The quantized graph cannot be checked: {failure}.", "Try --exclude.")
    record = examples_for(model, verdicts, known.target if known else None)
    whole = verdicts[0].case.detector is not None
    warnings = list(dict.fromkeys(verdict.warning for verdict in verdicts if verdict.warning))
    return replace(record, unordered=[]) if whole else record, warnings
