"""What `rewrite` does for a file that is a whole detector already."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
import onnx

from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats import detector
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Examples
from trt_deform.formats.frames import frames_in, inputs_for
from trt_deform.formats.shapes import spell
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.importers.converting import RewriteReport
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs

from . import batches, version1
from .settings import photograph

#: The sides of the made-up frames, over the network's.
_SIZES = ((1.0, 1.0), (1.3, 2.1))
#: They are squares of random colours, of this many pixels a side, which resizing does not erase.
_SQUARE = 11


def up_to_date(
    model: onnx.ModelProto,
    path: Path,
    listed: Sequence[Mapping[str, Any]],
    known: Examples | None,
    report: RewriteReport,
) -> tuple[onnx.ModelProto, list[Example], Examples | None]:
    """The detector with the two plugin nodes if it can have them, its inputs and its examples."""
    record = detector.for_record(path)
    config = detector.parse(record, path)
    batch, pictures = batches.rule_of(model).smallest, []
    given: list[Example] = []
    for example in listed:
        if not known and example.keys() == {detector.INPUT}:
            pictures += _frames(example[detector.INPUT], config)
        else:
            given.append(typed_inputs(model, example))
    for numbers in batches.grouped((config.packed or x.shape for x in pictures), batch):
        given.append(typed_inputs(model, inputs_for([pictures[n] for n in numbers], config)))
    if not given:
        given = [typed_inputs(model, inputs_for([x] * batch, config)) for x in _made_up(config)]
        report.notes.append("The file has no examples, so it is checked on made-up frames.")
    if any(node.op_type == nodes.FRAME for node in model.graph.node):
        return model, given, known
    try:
        if record["version"] != 1:
            raise ExportError("they were lowered")
        frames = [frame for example in given for frame in frames_in(example)]
        model, cases = version1.upgraded(model, config, frames, report)
    except (ExportError, InputError) as reason:
        raise_if_exhausted(reason)
        cause = reason.cause.rstrip(".")
        if record["version"] == 1 and version1.has_nms(config):
            raise ExportError(
                f"The NMS in {path} is of an earlier release, and loses boxes in a crowd. It "
                f"cannot be replaced with the exact one: {cause}.",
                "Rewrite the file as it was exported, and then repeat the edit; or export the "
                "model again, with the settings that you want.",
            ) from reason
        report.warnings.append(
            f"The detector keeps its slower steps in standard ops: {cause}. "
            "To get the plugins, export the model again."
        )
        return model, given, known
    if not any(case.outputs["count"].any() for case in cases):
        report.warnings.append("Nothing was detected, so verify will refuse the examples.")
    report.target = known.target if known else None
    return model, [case.inputs for case in cases], Examples(cases)


def _frames(given: Any, config: Description) -> list[np.ndarray]:
    """From a picture's path, a frame or a stack of them."""
    if isinstance(given, (str, os.PathLike)):
        frames = [photograph(Path(given), vars(config))]
    else:
        array = np.asarray(given)
        kinds = "uif" if config.frame_type == "float32" else "ui"
        is_frame = array.ndim in (3, 4) and array.shape[-1] == 3 and array.dtype.kind in kinds
        if not (is_frame and array.size and array.min() >= 0 and array.max() <= 255):
            raise InputError(
                f"A frame cannot be this {array.dtype} array of shape {array.shape}.",
                f"Give a picture, or {config.frame_type} from 0 to 255, as height x width x 3.",
            )
        frames = list(array.reshape(-1, *array.shape[-3:]).astype(config.frame_type))
    least, most = config.min_frame, config.max_frame
    if not np.array_equal(np.clip(size := frames[0].shape[:2], least, most), size):
        raise InputError(
            f"A frame of {spell(size)} is outside the detector's {spell(least)} to {spell(most)}.",
            "Give other frames.",
        )
    return frames


def _made_up(config: Description) -> list[np.ndarray]:
    sizes = np.clip(np.multiply(_SIZES, config.size), config.min_frame, config.max_frame)
    random, frames = np.random.default_rng(0), []
    for size in sizes.astype(int):
        colours = random.integers(256, size=(*(size // _SQUARE + 1), 3), dtype=np.uint8)
        frames.append(colours[tuple(np.indices(size) // _SQUARE)])
    return frames
