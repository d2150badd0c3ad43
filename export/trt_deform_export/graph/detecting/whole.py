"""Making a checked network a whole detector, and checking that too."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trt_deform.comparison.compare import FP16_TOLERANCE, FP32_MOST
from trt_deform.errors import ExportError, InputError
from trt_deform.formats import detector
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case, Examples
from trt_deform.formats.shapes import Shape, spell
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.checks.checking import Checker, Verdict, examples_for
from trt_deform_export.graph.core.editor import Editor
from trt_deform_export.graph.core.probes import Example
from trt_deform_export.graph.core.runtime import Runner
from trt_deform_export.graph.core.storage import input_slots
from trt_deform_export.graph.passes.opsets import raised
from trt_deform_export.graph.passes.precision import in_fp32

from . import after, before, heads, reference
from .heads import Head
from .settings import Settings

#: The sides of the frame that is made up to check another size, over those of the first.
_OTHER_SIZE = (1.3, 2.1)
#: Every target has it, and it has Min and Max of integers.
_OPSET = 13
ONE_IMAGE = (
    "A whole detector needs a network with one input, a float image of 1x3xHxW. Leave other "
    "inputs to their defaults, or wrap the model."
)


@dataclass(frozen=True)
class Whole:
    model: onnx.ModelProto
    description: Description
    examples: Examples
    #: For each size of frame, the largest relative error.
    errors: dict[str, float]
    notes: list[str]
    warnings: list[str]


class Plan:
    """The frames to check a detector on, and the inputs that they give its network.

    Args:
        images: the user's examples of the network's input. They give its size, and stand in for
            frames unless the settings have some.
    """

    def __init__(self, settings: Settings, images: Sequence[np.ndarray]) -> None:
        for image in images:
            if image.ndim != 4 or image.shape[1] != 3 or image.dtype.kind != "f" or not image.size:
                raise InputError(f"The input is {image.dtype} {spell(image.shape)}.", ONE_IMAGE)
        size = images[0].shape[2:]
        if tuple(settings.fields.get("size", size)) != size:
            raise InputError(
                f"The detector's size is not the example's, {spell(size)}.", "Leave size out."
            )
        steps = settings.steps(size)
        self._notes = [] if settings.frames else _range_note(images, steps)
        frames = list(settings.frames) or [
            _resampled(reference.frame_of(x, steps), steps) for batch in images for x in batch
        ]
        if len({frame.shape for frame in frames}) == 1:
            frames.append(_resampled(frames[0], steps, _OTHER_SIZE))
        self._settings, self._frames = settings, frames
        self._steps = replace(settings, frames=frames).steps(size)
        self.inputs = [reference.before(frame, self._steps) for frame in frames]

    def finish(
        self,
        network: onnx.ModelProto,
        cases: Sequence[Case],
        target: str | None,
        fp16: bool,
    ) -> Whole:
        """`cases` have the model's outputs for `inputs`."""
        runs = [case.outputs for case in cases[: len(self.inputs)]]
        if len(runs) < len(self.inputs):
            raise ExportError(
                "The network gives no result on the detector's frames.",
                "Check the scale, mean and std, and see whether it converts without them.",
            )
        head = heads.find(runs, self._settings)
        steps = heads.described(head, self._steps, self._settings, runs)
        model = attached(network, head, steps, target, fp16)
        checker, verdicts = Checker(model, fp16=fp16), []
        errors: dict[str, float] = {}
        warnings = list(self._settings.warnings)
        own_error = _own_error(network, head, steps, target)
        for number, (frame, outputs) in enumerate(zip(self._frames, runs), 1):
            verdict = checker(_case(outputs, head, frame, steps))
            if verdict.failure:
                warnings.append(
                    f"Frame {number}: rounding breaks tied scores differently, so "
                    f"{verdict.failure}. The network and its steps are each right, but verify may "
                    "fail here: use trained weights and real images."
                )
                limit = FP16_TOLERANCE if fp16 else FP32_MOST
                verdict = Verdict(verdict.case, own_error(frame), tolerance=limit)
            verdicts.append(verdict)
            shape = f"{detector.INPUT} {spell((1, *frame.shape))}"
            errors[shape] = max(verdict.error, errors.get(shape, 0))
        if not any(verdict.case.outputs["count"][0] for verdict in verdicts):
            warnings.append(
                "Nothing was detected in the examples, so verify will say little: use real images."
            )
        record = replace(examples_for(model, verdicts, target), unordered=[])
        return Whole(model, steps, record, errors, _summary(steps, head) + self._notes, warnings)


def _case(outputs: heads.Arrays, head: Head, frame: np.ndarray, steps: Description) -> Case:
    return Case({detector.INPUT: frame[None]}, reference.after(outputs, head, frame, steps))


def _own_error(
    network: onnx.ModelProto, head: Head, steps: Description, target: str | None
) -> Callable[[np.ndarray], float]:
    """A function that checks the steps alone, with the same FP32 network on both sides."""

    @functools.lru_cache(maxsize=None)
    def sides() -> tuple[Runner, Checker]:
        wide = in_fp32(network)
        return pipeline.runner(wide), Checker(attached(wide, head, steps, target, False))

    def error(frame: np.ndarray) -> float:
        run, checker = sides()
        outputs = run(dict.fromkeys(input_slots(network), reference.before(frame, steps)))
        verdict = checker(_case(outputs, head, frame, steps))
        if verdict.failure:
            raise ExportError(
                f"The whole detector differs from the model on a frame of {spell(frame.shape)}: "
                f"{verdict.failure}.",
                "Use trained weights and real images: tied scores give other boxes.",
            )
        return verdict.error

    return error


def sample_images(
    shapes: Mapping[str, Shape | None], given: Sequence[Example], settings: Settings
) -> list[np.ndarray]:
    """Examples of a file's only input: those given, or else noise of the size that it has."""
    if len(shapes) != 1:
        raise InputError(f"The network has the inputs {', '.join(shapes)}.", ONE_IMAGE)
    ((name, shape),) = shapes.items()
    if given:
        return [np.asarray(example[name]) for example in given]
    if shape and (len(shape) != 4 or shape[1] not in (3, -1) or shape[0] not in (1, -1)):
        raise InputError(f"The input {name} is {spell(shape)}.", ONE_IMAGE)
    size = settings.fields.get("size", shape[2:] if shape else (-1,))
    if -1 in size:
        raise InputError(f"The size of {name} is not known.", "Give it: --shapes 1x3x640x640.")
    noise = np.random.default_rng(0).integers(256, size=(*size, 3))
    return [reference.before(noise, settings.steps(size))]


def attached(
    network: onnx.ModelProto, head: Head, steps: Description, target: str | None, fp16: bool
) -> onnx.ModelProto:
    """The network between its steps."""
    e = Editor(raised(network, _OPSET))
    if len(e.graph.inputs) != 1:
        raise InputError(
            f"The network has the inputs {', '.join(input_slots(network))}.", ONE_IMAGE
        )
    image, parts = e.graph.inputs[0], {tensor.name: tensor for tensor in e.graph.outputs}
    if head.kind.startswith("yolo"):
        after.mark_decoding(e, parts[head.outputs[0]])
    e.set_outputs([])
    for name, tensor in e.graph.tensors().items():
        if name in (detector.INPUT, *detector.OUTPUTS):
            tensor.name = e.name(name)
    frame = gs.Variable(detector.INPUT, np.dtype(steps.frame_type), [1, "height", "width", 3])
    e.graph.inputs = [frame]
    e.refresh()
    with e.naming("detector/before"):
        pixels, axes = before.add(e, frame, steps)
        e.replace(image, e.cast(pixels, image.dtype))
    with e.naming("detector/after"), before.in_fp32(e):
        results = after.add(e, [parts[name] for name in head.outputs], head, axes, steps)
    for name, result in zip(detector.OUTPUTS, results):
        result.name = name
    e.set_outputs(results)
    e.tidy()
    e.refresh()
    model = pipeline.refit(e, target, fp16)
    model.metadata_props.add(key=detector.KEY, value=steps.to_json())
    return model


def _resampled(
    frame: np.ndarray, steps: Description, factors: Sequence[float] = (1, 1)
) -> np.ndarray:
    """The same picture with its sides multiplied, as far as the detector takes such a frame."""
    sizes = np.clip(np.multiply(frame.shape[:2], factors), steps.min_frame, steps.max_frame)
    y, x = (np.arange(new) * old // new for old, new in zip(frame.shape, sizes.astype(int)))
    return frame[y[:, None], x]


def _range_note(images: Sequence[np.ndarray], steps: Description) -> list[str]:
    ends = (np.array([[0], [255]]) * steps.scale - steps.mean) / steps.std
    low, high = min(x.min() for x in images), max(x.max() for x in images)
    if np.ptp([low, high, *ends.flat]) < 1.05 * np.ptp(ends):
        return []
    return [
        f"The example runs from {low:.3g} to {high:.3g}, but these steps give {ends.min():.3g} to "
        f"{ends.max():.3g}. If it is a real image, the scale, mean or std is wrong."
    ]


def _summary(steps: Description, head: Head) -> list[str]:
    names = ", ".join(steps.classes[:5]) + ", ..." * (len(steps.classes) > 5)
    mean, std = ([round(x, 6) for x in values] for values in (steps.mean, steps.std))
    return [
        f"Before the network: a {steps.frame_type} {steps.frame_order.upper()} frame, "
        f"{steps.resize} to {spell(steps.size)} with{'' if steps.antialias else 'out'} "
        f"antialiasing, {steps.network_order.upper()} times {steps.scale:.6g}, "
        f"mean {mean}, std {std}.",
        f"After it: a {steps.head} head on {', '.join(head.outputs)}"
        + ("" if steps.iou is None else f", NMS at {steps.iou:g}")
        + f", up to {steps.max_detections} boxes above {steps.threshold:g}. Classes: {names}.",
    ]
