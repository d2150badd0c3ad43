"""What `rewrite` does for a file that is a whole detector already."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats import detector
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Examples
from trt_deform.formats.frames import frames_in, inputs_for
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.importers.converting import RewriteReport
from trt_deform_export.graph.ir.onnx_runtime import typed_inputs

from . import batches, version1

#: The sides of the made-up frames, over the network's.
_SIZES = ((1.0, 1.0), (1.3, 2.1))
#: They are squares of random colours, of this many pixels a side, which resizing does not erase.
_SQUARE = 11


def up_to_date(
    model: onnx.ModelProto,
    path: Path,
    given: list[Example],
    known: Examples | None,
    report: RewriteReport,
) -> tuple[onnx.ModelProto, list[Example], Examples | None]:
    """The detector with the two plugin nodes if it can have them, its inputs and its examples."""
    record = detector.for_record(path)
    config = detector.parse(record, path)
    if not given:
        batch = batches.rule_of(model).smallest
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
        report.warnings.append(
            f"The detector keeps its slower steps in standard ops: {reason.cause.rstrip('.')}. "
            "To get the plugins, export the model again."
        )
        return model, given, known
    if not any(case.outputs["count"].any() for case in cases):
        report.warnings.append("Nothing was detected, so verify will refuse the examples.")
    report.target = known.target if known else None
    return model, [case.inputs for case in cases], Examples(cases)


def _made_up(config: Description) -> list[np.ndarray]:
    sizes = np.clip(np.multiply(_SIZES, config.size), config.min_frame, config.max_frame)
    random, frames = np.random.default_rng(0), []
    for size in sizes.astype(int):
        colours = random.integers(256, size=(*(size // _SQUARE + 1), 3), dtype=np.uint8)
        frames.append(colours[tuple(np.indices(size) // _SQUARE)])
    return frames
