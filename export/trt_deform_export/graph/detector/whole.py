"""Adding preprocessing and decoding to a converted network, and checking the whole detector."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx

from trt_deform.comparison.compare import FP16_TOLERANCE, FP32_MOST, FP32_TOLERANCE
from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case, Examples
from trt_deform.formats.frames import inputs_for, nearest
from trt_deform.formats.shapes import Shape, spell
from trt_deform.formats.size_rules import Rule
from trt_deform.operators import nodes
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.ir.onnx_runtime import Runner
from trt_deform_export.graph.ir.storage import input_slots
from trt_deform_export.graph.precision.float_conversion import in_fp32
from trt_deform_export.graph.validation.checking import (
    TIED,
    Checker,
    Verdict,
    allows_ties,
    examples_for,
)

from . import batches, extras, framework_check, heads, reference
from .attach import ONE_IMAGE, attached
from .heads import Head
from .settings import Settings
from .source import MASK, CheckFrame

#: The sides of the synthetic frame that checks a second size, over those of the first frame.
_OTHER_SIZE = (1.3, 2.1)
_GIVE_SETTINGS = "Fix that, or give the preprocessing yourself with --mean, --std and --resize."


@dataclass(frozen=True)
class Whole:
    """A finished whole detector, with the examples to save beside it."""

    model: onnx.ModelProto
    description: Description
    examples: Examples
    #: For each size of frame, the largest relative error.
    errors: dict[str, float]
    notes: list[str]
    warnings: list[str]

    def with_warnings(self, of_network: Sequence[str]) -> list[str]:
        """The network's ties do not concern verify, if the detector's limit allows for them."""
        allowed = allows_ties(self.examples.cases[0], self.examples.tolerance)
        return [text for text in of_network if not (allowed and TIED in text)] + self.warnings


class Plan:
    """The frames to check a detector on, and the inputs that they give its network.

    Call `decide` with the network's outputs for `inputs`, and then `finish`.

    Args:
        images: the user's examples of the network's input. They give its size and its batch, and
            are turned into frames unless the settings have some.
        dynamic: whether the network takes any batch.
    """

    def __init__(
        self, settings: Settings, images: Sequence[np.ndarray], dynamic: bool = False
    ) -> None:
        for image in images:
            if image.ndim != 4 or image.shape[1] != 3 or image.dtype.kind != "f" or not image.size:
                raise InputError(f"The input is {image.dtype} {spell(image.shape)}.", ONE_IMAGE)
        size = images[0].shape[2:]
        if tuple(settings.given.get("size", size)) != size:
            raise InputError(
                f"The detector's size is not the example's, {spell(size)}.", "Leave size out."
            )
        config = settings.config(size)
        self._notes = [] if settings.frames else _range_note(images, config)
        frames = list(settings.frames) or [
            _resampled(reference.frame_of(x, config), config) for batch in images for x in batch
        ]
        if len({frame.shape for frame in frames}) == 1:
            frames.append(_resampled(frames[0], config, _OTHER_SIZE))
        self._settings, self._saved = settings, len(frames)
        self.config = replace(settings, frames=frames).config(size)
        source = settings.source
        if changed := settings.overridden(config) if source.predict else []:
            self._notes.append(
                f"Images are prepared by your {', '.join(changed)}, and not as {source.name} "
                "prepares them, so its prediction was not compared."
            )
        elif source.predict:
            frames += framework_check.frames_like(frames[0], config)
        self._frames = frames
        self._prepared = [_prepared(frame, self.config) for frame in frames]
        self._batch, self._dynamic = max(len(images[0]), 1 + dynamic), dynamic
        groups = batches.grouped([None] * len(frames), self._batch)
        inputs = [[self._prepared[number] for number in group] for group in groups]
        if self._batch > 1:  # the first batch's ends beside negatives, to show if those affect them
            first, negatives = inputs[0], [_prepared(~frames[n], self.config) for n in groups[0]]
            inputs += [first[:1] + negatives[1:], negatives[:-1] + first[-1:]]
        #: For each batch of frames, the network's input and its pixel mask.
        self.inputs = list(map(batches.joined, inputs))

    def decide(self, cases: Sequence[Case], model: object = None) -> None:
        """Find the head, and compare with the framework. `model` is the module, if there is one."""
        if len(cases) < len(self.inputs):
            raise ExportError(
                "The network gives no result on the detector's frames.",
                "Check the scale, mean and std, and see whether it converts without them.",
            )
        runs = [batches.slots(case.outputs, self._batch) for case in cases[: len(self.inputs)]]
        least = self._settings.source.fields.get("threshold", 0)
        if table := self._settings.source.candidates:
            least = max(least, *(table.tied_at(run) for batch in runs for run in batch))
            runs = [list(map(table.of_run, batch)) for batch in runs]
        self._runs = [run for batch in runs for run in batch][: len(self._frames)]
        self._head = extras.find(self._runs, self._settings, self.config.size)
        config = heads.described(self._head, self.config, self._settings, self._runs)
        self.config = extras.described(self._head, config, self._settings)
        if self._batch > 1:
            for batch, slot in zip(runs[-2:], (0, -1)):
                batches.check_independent(self._head, runs[0][slot], batch[slot])
        if self._settings.outputs and (left := [*self._runs[0].keys() - self._head.reads]):
            self._notes.append(f"Outputs that were left out: {', '.join(sorted(left))}.")
        if len(self._frames) > self._saved:
            self._compare_with_framework(model, least)

    def _compare_with_framework(self, model: object, threshold: float) -> None:
        """With the framework's decoding settings, which the user's may override."""
        settings, head, source = self._settings, self._head, self._settings.source
        config = heads.decoding(head, self.config, source.fields)
        config = extras.described(head, config, replace(settings, given={}))
        config = replace(config, threshold=threshold, frame_order="rgb")
        resized, turn = not settings.is_own_size(config.size), self.config.frame_order == "bgr"
        tried = list(zip(self._frames, self._prepared, self._runs))[self._saved :]
        for frame, (image, _), outputs in tried:
            frame = np.ascontiguousarray(frame[..., :: -1 if turn else 1])
            further = {role: outputs[extra.output] for role, extra in head.extras.items()}
            parts = [outputs[name] for name in head.outputs]
            check = CheckFrame(frame, config, resized, image, parts, model, further)
            try:
                assert source.predict
                theirs = source.predict(check)
            except Exception as error:  # from the framework, which may be any version or a fork
                raise_if_exhausted(error)
                cause = f"{source.name}'s own prediction fails: {type(error).__name__}: {error}"
                if not settings.is_stated:
                    raise ExportError(cause, _GIVE_SETTINGS) from error
                self._notes.append(cause)
                return
            if fault := framework_check.difference(check, theirs, head, outputs):
                raise ExportError(
                    f"The whole detector differs from {source.name}'s own prediction on a frame of "
                    f"{spell(frame.shape[:2])}: {fault}.",
                    "If you named the head or its outputs, check them. If a wrapper prepares the "
                    "image further, give what is left to do with --mean, --std and --resize.",
                )
        sizes = " and ".join(spell(frame.shape[:2]) for frame, *_ in tried)
        part = "input to the network" if theirs.rows is None else "prediction"
        part += "".join(f", with its {name}," for name in framework_check.compared(theirs, head))
        self._notes.append(f"It matches {source.name}'s own {part} on frames of {sizes}.")

    def finish(self, network: onnx.ModelProto, target: str | None, fp16: bool) -> Whole:
        """Attach preprocessing and decoding to the converted network, and check each frame."""
        head, config, batch = self._head, self.config, None if self._dynamic else self._batch
        if table := self._settings.source.candidates:
            network = table.attached(network)
        model = attached(network, head, config, batch, target, fp16)
        checker, verdicts = Checker(model, fp16=fp16), []
        errors: dict[str, float] = {}
        warnings = list(self._settings.warnings)
        attached_error = _error_of_attached(network, head, config, batch, target)
        for numbers, save in self._to_check(batches.rule_of(model)):
            frames = [self._frames[n] for n in numbers]
            verdict = checker(_case([self._runs[n] for n in numbers], head, frames, config))
            if verdict.failure:
                limit, fault = FP16_TOLERANCE if fp16 else FP32_MOST, verdict.failure
                verdict = Verdict(verdict.case, attached_error(frames), tolerance=limit)
                if save and not allows_ties(verdict.case, limit):
                    warnings.append(
                        f"Frame {numbers[0] + 1}: rounding breaks tied scores differently, so "
                        f"{fault}. The network and the nodes around it are each right, but verify "
                        "may fail here: use trained weights and real images."
                    )
            verdicts += [verdict] * save
            sizes = ", ".join(dict.fromkeys(spell(frame.shape[:2]) for frame in frames))
            label = (
                f"a frame of {sizes}" if len(frames) == 1 else f"{len(frames)} frames of {sizes}"
            )
            errors[label] = max(verdict.error, errors.get(label, 0))
        if not any(verdict.case.outputs["count"].any() for verdict in verdicts):
            warnings.append(
                "Nothing was detected in the examples, so verify will refuse them: use real images."
            )
        record = examples_for(verdicts, target)
        return Whole(model, config, record, errors, _summary(config, head) + self._notes, warnings)

    def _to_check(self, rule: Rule) -> list[tuple[list[int], bool]]:
        """Batches of the frames' numbers, and whether each is saved. Floats cannot mix sizes."""
        shapes = [self.config.packed or frame.shape for frame in self._frames]
        kinds = [(number < self._saved, shape) for number, shape in enumerate(shapes)]
        found = [(each, each[0] < self._saved) for each in batches.grouped(kinds, rule.smallest)]
        larger = batches.grouped(kinds, rule.fitted(self._batch + 1))[0]
        return found + [(larger, False)] * self._dynamic


def feeds(names: Iterable[str], image: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
    """The arrays for a network's inputs."""
    return {name: mask if name == MASK else image for name in names}


def _prepared(frame: np.ndarray, config: Description) -> tuple[np.ndarray, np.ndarray]:
    return reference.preprocess(frame, config), reference.pixel_mask(frame, config)


def _case(
    runs: Sequence[heads.Arrays], head: Head, frames: Sequence[np.ndarray], config: Description
) -> Case:
    """From the network's outputs for each frame."""
    found = [reference.postprocess(run, head, frame, config) for run, frame in zip(runs, frames)]
    outputs = {name: np.concatenate([each[name] for each in found]) for name in config.outputs}
    return Case(inputs_for(frames, config), outputs)


def _error_of_attached(
    network: onnx.ModelProto, head: Head, config: Description, batch: int | None, target: str | None
) -> Callable[[Sequence[np.ndarray]], float]:
    """A function that checks the attached nodes alone, with one FP32 network on both sides."""

    @functools.lru_cache(maxsize=None)
    def sides() -> tuple[Runner, Runner, Checker]:
        wide = in_fp32(network)
        model = attached(wide, head, config, batch, target, False)
        image = next(node for node in model.graph.node if node.op_type == nodes.FRAME).output[0]
        return pipeline.runner(model, [image], only=True), pipeline.runner(wide), Checker(model)

    def error(frames: Sequence[np.ndarray]) -> float:
        prepare, run, checker = sides()
        image, mask = batches.joined(_prepared(frame, config) for frame in frames)
        # The graph's own image, if it is right: its last bits would break ties otherwise.
        (own,) = prepare(inputs_for(frames, config)).values()
        image = own if abs(own - image).max() <= FP32_TOLERANCE * abs(image).max() else image
        outputs = run(feeds(input_slots(network), image, mask))
        verdict = checker(_case(batches.slots(outputs, len(frames)), head, frames, config))
        if verdict.failure:
            raise ExportError(
                f"The whole detector differs from the model on a frame of "
                f"{spell(frames[0].shape)}: {verdict.failure}.",
                "Use trained weights and real images: tied scores give other boxes.",
            )
        return verdict.error

    return error


def sample_images(
    shapes: Mapping[str, Shape | None], given: Sequence[Example], settings: Settings
) -> list[np.ndarray]:
    """Examples of a network's image: those given, or else noise of the size that it is to have."""
    if len(shapes.keys() - {MASK}) != 1:
        raise InputError(f"The network has the inputs {', '.join(shapes)}.", ONE_IMAGE)
    name, shape = next(item for item in shapes.items() if item[0] != MASK)
    if given:
        return [np.asarray(example[name]) for example in given]
    if shape and (len(shape) != 4 or shape[1] not in (3, -1)):
        raise InputError(f"The input {name} is {spell(shape)}.", ONE_IMAGE)
    if not (size := shape[2:] if shape and -1 not in shape[2:] else settings.size()):
        raise InputError(
            f"{settings.source.objection} The size of the network's input {name} is not known, "
            "and an image's own size does not tell it.".strip(),
            "Give the size that it was trained at, such as --shapes 1x3x640x640.",
        )
    batch = max(shape[0], 1) if shape else 1
    noise = np.random.default_rng(0).integers(256, size=(batch, *size, 3))
    return [np.concatenate([reference.preprocess(each, settings.config(size)) for each in noise])]


def _resampled(
    frame: np.ndarray, config: Description, factors: Sequence[float] = (1, 1)
) -> np.ndarray:
    """The same picture with its sides multiplied, as far as the detector takes such a frame."""
    sizes = np.clip(np.multiply(frame.shape[:2], factors), config.min_frame, config.max_frame)
    return nearest(frame, sizes.astype(int).tolist())


def _range_note(images: Sequence[np.ndarray], config: Description) -> list[str]:
    ends = (np.array([[0], [255]]) * config.scale - config.mean) / config.std
    low, high = min(x.min() for x in images), max(x.max() for x in images)
    if np.ptp([low, high, *ends.flat]) < 1.05 * np.ptp(ends):
        return []
    return [
        f"The example runs from {low:.3g} to {high:.3g}, but these settings give {ends.min():.3g} "
        f"to {ends.max():.3g}. If it is a real image, the scale, mean or std is wrong."
    ]


def _summary(config: Description, head: Head) -> list[str]:
    names = ", ".join(config.classes[:5]) + ", ..." * (len(config.classes) > 5)
    mean, std = ([round(x, 6) for x in values] for values in (config.mean, config.std))
    further = [
        f"{role} {spell(extra.shape or [1])}" + f" from {extra.output}" * (role != extra.output)
        for role, extra in head.extras.items()
    ]
    return [
        f"Before the network: a {config.frame_type} {config.frame_order.upper()} frame, "
        f"{config.resize} to {spell(config.size)} with{'' if config.antialias else 'out'} "
        f"antialiasing{' and with a pixel mask' * config.pixel_mask}, "
        f"{config.network_order.upper()} times {config.scale:.6g}, "
        f"mean {mean}, std {std}.",
        f"After it: a {config.head} head on {', '.join(head.outputs)}"
        + ("" if config.iou is None else f", NMS at {config.iou:g}")
        + f", up to {config.max_detections} boxes above {config.threshold:g}. Classes: {names}.",
        *[f"With each box: {', '.join(further)}."] * bool(further),
    ]
