"""The examples file of a quantized model, and checks on its calibration inputs."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx

from trt_deform.errors import ExportError, InputError
from trt_deform.formats import images, preprocessing
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case, Examples
from trt_deform.formats.frames import frames_in, inputs_for
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.validation.checking import Checker, examples_for

from .samples import Arrays, Samples

_FEW = 32
#: The calibration inputs that become examples.
SAVED = 4
#: Bicubic resizing may widen a picture's range by this factor.
_OVERSHOOT = 1.3


def check(samples: Samples, example: Arrays, scaling: images.Preprocessing) -> None:
    """Refuse calibration inputs that cannot be like those that the model will see."""
    arrays = (x for index in range(samples.count) for x in samples.given(index).values())
    if all(map(_is_blank, arrays)):
        raise InputError(
            "The calibration inputs are blank, so every real input would be clipped.",
            "Give real ones, as varied as those that the model will see.",
        )
    if not samples.scales_images:
        return
    ends = (np.array([[0], [1]]) - scaling.mean) / scaling.std
    for name, x in example.items():
        if not preprocessing.is_picture(x):
            continue
        if np.ptp([*ends.flat, x.min(), x.max()]) > _OVERSHOOT * np.ptp(ends):
            raise InputError(
                f"With these settings images become values from {ends.min():.3g} to "
                f"{ends.max():.3g}, but the picture that the model was exported with, {name!r}, "
                f"runs from {x.min():.3g} to {x.max():.3g}.",
                "Give the mean and std that the network was trained with. If these are the ones, "
                "export again with an example that is normalised so.",
            )


def _is_blank(array: np.ndarray) -> bool:
    """Whether it has one value, or is a picture of one colour."""
    if not images.fits(array.shape):
        return array.size != 1 and bool((array == array.flat[:1]).all())
    planes = array if array.shape[-3] in (1, 3) else np.moveaxis(array, -1, -3)
    return bool((planes == planes[..., :1, :1]).all())


def doubts(samples: Samples) -> list[str]:
    few = (
        f"Too few calibration inputs: {samples.count}. Values beyond their ranges will be "
        f"clipped. Give at least {_FEW}, better 100, as varied as those the model will see."
    )
    found = [few] * (samples.count < _FEW)
    tried = [samples.given(n) for n in {place * samples.count // SAVED for place in range(SAVED)}]
    if tried[1:] and all(np.array_equal(x, each[n]) for each in tried for n, x in tried[0].items()):
        found.append("The calibration inputs seem to be all the same: give real, varied ones.")
    return found


def inputs_to_save(
    real: Sequence[Arrays], known: Examples | None, config: Description | None
) -> list[Arrays]:
    """The `real` inputs to verify on, and the source's other shapes: `build` goes by those."""

    def shapes(inputs: Arrays) -> frozenset[tuple[str, tuple[int, ...]]]:
        return frozenset((name, inputs[name].shape) for name in real[0])

    if config:
        return [
            inputs_for([_within_range(x, config) for x in frames_in(each)], config) for each in real
        ]
    if not known:
        return list(real)
    earlier = {shapes(case.inputs): case.inputs for case in known.cases}
    return [
        inputs
        for key, old in earlier.items()
        for inputs in [each for each in real if shapes(each) == key] or [old]
    ]


def _within_range(frame: np.ndarray, config: Description) -> np.ndarray:
    """At a size that the default engine takes, and in their own proportions if that allows."""
    own = np.array(frame.shape[:2])
    factor = min(max(1, *(config.min_frame / own)), *(config.max_frame / own))
    size = np.clip(np.rint(factor * own), config.min_frame, config.max_frame).astype(int)
    if (size == own).all():
        return frame
    return images.resized(frame, tuple(size.tolist()))


def checked(
    model: onnx.ModelProto, inputs: Sequence[Arrays], known: Examples | None
) -> tuple[Examples, list[str]]:
    """The graph's own results, for `verify`; and any warning about them."""
    run, checker = pipeline.runner(model), Checker(model)
    verdicts = [checker(Case(each, run(each))) for each in inputs]
    if failure := next((verdict.failure for verdict in verdicts if verdict.failure), ""):
        raise ExportError(f"The quantized graph cannot be checked: {failure}.", "Try --exclude.")
    record = examples_for(verdicts, known.target if known else None)
    warnings = list(dict.fromkeys(verdict.warning for verdict in verdicts if verdict.warning))
    return record, warnings
