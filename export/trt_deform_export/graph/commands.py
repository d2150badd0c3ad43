"""`lower` and `rewrite`, from one file to another."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Callable, Iterable, Mapping, Sequence

import onnx
from numpy.typing import ArrayLike
from onnx import defs

from trt_deform.errors import ExportError, InputError, own_faults
from trt_deform.files import PathLike
from trt_deform.formats import examples
from trt_deform.formats.detector import KEY
from trt_deform.formats.examples import Case, Examples
from trt_deform.formats.images import Preprocessing
from trt_deform.formats.shapes import Shape, ShapeLike, resolved, spell
from trt_deform.operators import nodes
from trt_deform_export import models

from .analysis.input_search import Search
from .analysis.probes import Example
from .compat import targets
from .detector import file_batch, settings, stored
from .detector.target_sizes import TargetSizes
from .importers import foreign, inner_pairs
from .importers.cast_clip_inputs import cast_clip_inputs
from .importers.converting import RewriteReport
from .ir import metadata, offload
from .ir.onnx_runtime import typed_inputs
from .ir.storage import check_destination, input_slots, read, save_with_examples
from .pipeline import decomposed, lower_model, rewrite_model
from .precision.float_conversion import in_fp32
from .validation.checking import Checker, examples_for
from .validation.ordering import unordered_outputs
from .validation.original import Original

_NOTHING = "Nothing was converted: the new file has no deformable plugin node."
_DECOMPOSED = (
    "onnxruntime lacks the original's plugin nodes, so each ran as standard ops. To check "
    "against the model itself, put an examples file beside the original."
)

_Arrays = Mapping[str, ArrayLike]


def lower(src: PathLike, dst: PathLike) -> None:
    """Write `src` to `dst` with standard ONNX in place of its plugin nodes.

    The result runs in onnxruntime, and builds in TensorRT without the plugin library. A whole
    detector builds only if it takes float frames and has no NMS.

    Args:
        src: an ONNX file from `export`, `rewrite` or `quantize`.
        dst: the ONNX file to write. The examples of `src`, if it has any, go beside it.

    Example:
        >>> lower("model.onnx", "standard.onnx")
    """
    check_destination(dst)
    with own_faults(f"Cannot convert {os.fspath(src)}"), offload.enabled():
        model, external = read(src)
        known, stale = examples.load_if_current(src)
        if stale:
            print(stale)
        ops = {node.op_type for node in model.graph.node} - {"DeformConv"}
        if others := ops & foreign.DEFORMABLE.keys():
            raise ExportError(
                f"{src} has other projects' nodes: {', '.join(sorted(others))}.",
                "Run trt-deform rewrite on it first.",
            )
        lowered = lower_model(model)
        if known:
            known.cases = [replace(case, layers={}) for case in known.cases]
            if known.target == "jetpack4":  # which lacks GridSample
                known.target = "jetpack5"
        save_with_examples(lowered, dst, known, external)


def rewrite(
    src: PathLike,
    dst: PathLike,
    *,
    target: str | None = None,
    fp16: bool = False,
    inputs: _Arrays | Sequence[_Arrays] | None = None,
    shapes: str | Mapping[str, ShapeLike] | None = None,
    strict: bool = False,
    detector: settings.Request = None,
    preprocessing: Preprocessing | None = None,
) -> RewriteReport:
    """Write `src` to `dst` with plugin nodes for its foreign nodes and attention in standard ops.

    Prints what was changed, and what was left and why. Nothing is written if the new graph
    computes something else than the original. A whole detector of an earlier release gets the
    frame and decoding plugins.

    Args:
        src: an ONNX file from any exporter.
        dst: the ONNX file to write. Its examples file goes beside it.
        target: the JetPack that the file is for; by default the oldest possible from jetpack5 on.
        fp16: write an FP16 graph, for strongly typed TensorRT.
        inputs: example arrays by name, or a list of such. By default those of the examples file
            beside `src`, or else random ones. A whole detector takes a `frame` of height x width x
            3, or the Path of a picture.
        shapes: sizes for the dynamic inputs, as "x:1x3x640x640" or by name, at which the graph is
            checked and its engine is built by default. The file's axes stay dynamic, but a
            whole detector has this batch.
        strict: make each warning an error, and write nothing then.
        detector: write a whole detector, from a frame to boxes: True, the name of its head, or a
            dict of the settings in docs/detection.md.
        preprocessing: how the network's images are normalised, for the file to record. A whole
            detector records its own.

    Returns:
        The report: the nodes `changed`, `fused` and `left`, its `notes` and `warnings`, and the
        `target` that the file is for.

    Example:
        >>> report = rewrite("mmdeploy.onnx", "model.onnx", shapes="input:1x3x640x640")
        >>> report.target
        'jetpack5'
    """
    if target is not None:
        targets.named(target)
    check_destination(dst)
    with own_faults(f"Cannot convert {os.fspath(src)}"), offload.enabled():
        original, external = read(src)
        original = cast_clip_inputs(original)
        known, stale = examples.load_if_current(src) if inputs is None else (None, "")
        listed = [*_listed(inputs), *(case.inputs for case in (known.cases if known else ()))]
        earlier, plan, chosen, sized = RewriteReport(notes=[stale] * bool(stale)), None, None, None
        is_whole = any(entry.key == KEY for entry in original.metadata_props)
        if detector not in (None, False):
            stated = settings.listed_settings(detector)
            chosen = settings.gather(stated, models.of_file(original, src, stated))
            if sized := TargetSizes.of(original):
                original, shapes = sized.network, sized.without_sizes(shapes)
                sized.describe(chosen.source)
        if not is_whole:
            given: list[Example] = [typed_inputs(original, each) for each in listed]
        else:
            original, given, known = stored.up_to_date(original, Path(src), listed, known, earlier)
            earlier.notes += ["The shapes were not used: frames give them."] * bool(shapes)
            target, shapes = target or earlier.target, None
        source = Original(original)
        declared = {name: slot.shape for name, slot in input_slots(original).items()}
        sizes = resolved(shapes, declared)
        metadata.check_size_rules(original, sizes)
        if chosen:
            plan, given = file_batch.planned(original, source, sizes, given, chosen, earlier.notes)
            known, sizes = None, {}
            if sized:
                sized.check(given[0], earlier)
        search = Search(sizes, source.runs, not (shapes or known or plan or is_whole), not is_whole)
        model, report, tried = rewrite_model(original, given, target, fp16, search)
        report.changed += earlier.changed
        report.notes += earlier.notes
        report.warnings += earlier.warnings
        if report.dropped:
            source.release()
            source = Original(original := inner_pairs.without(original, report.dropped))
        if known:
            cases = known.cases + source.further_cases(tried[len(given) :])
        else:
            cases = source.cases(tried, report)
        source.check_part(model, tried, fp16, report)
        source.release()
        if plan:
            plan.decide(cases)

        def exact() -> onnx.ModelProto:
            if known:
                return in_fp32(rewrite_model(original, given, target, False, search)[0])
            return in_fp32(decomposed(original))

        saved = _checked(model, exact, fp16, cases, report) if cases else None
        if saved and not known:
            report.notes += [_DECOMPOSED] * source.decomposed
            if not given and not shapes:
                report.notes += _shapes_note(declared, saved)
        if plan:
            whole = plan.finish(model, report.target, fp16)
            model, saved = whole.model, whole.examples
            report.notes += whole.notes
            report.warnings = whole.with_warnings(report.warnings)
        elif not (report.changed or is_whole or _has_deformable(model)):
            report.warnings.append(_NOTHING + (" See what was left, and why." * bool(report.left)))
        if strict and report.warnings:
            print(replace(report, warnings=[]))
            raise ExportError(
                "With strict set, these warnings are errors:\n  " + "\n  ".join(report.warnings),
                "Change what they name, or rewrite without strict.",
            )
        metadata.record_preprocessing(model, None if plan else preprocessing)
        save_with_examples(model, dst, saved, external)
    print(report)
    return report


def _has_deformable(model: onnx.ModelProto) -> bool:
    return any(node.op_type in nodes.DEFORMABLE for node in model.graph.node)


def _listed(inputs: _Arrays | Sequence[_Arrays] | None) -> list[_Arrays]:
    if inputs is None:
        return []
    found = (
        list(inputs)
        if isinstance(inputs, Iterable) and not isinstance(inputs, Mapping)
        else [inputs]
    )
    if not all(isinstance(example, Mapping) for example in found):
        raise InputError(
            f"inputs must be arrays by name, or a list of such; got {type(inputs).__name__}.",
            'Pass inputs={"name": array}.',
        )
    return found


def _shapes_note(declared: Mapping[str, Shape | None], saved: Examples) -> list[str]:
    tried = [
        f"{name} as {' and '.join(dict.fromkeys(spell(c.inputs[name].shape) for c in saved.cases))}"
        for name, shape in declared.items()
        if -1 in (shape or ())
    ]
    note = f"Tried {'; '.join(tried)}. build takes its default shapes from these: see --shapes."
    return [note] if tried else []


def _checked(
    model: onnx.ModelProto,
    exact: Callable[[], onnx.ModelProto],
    fp16: bool,
    cases: Sequence[Case],
    report: RewriteReport,
) -> Examples:
    """What to save beside the new graph."""
    try:
        checker = Checker(model, exact, fp16)
    except ExportError as reason:
        if all(n.domain == nodes.DOMAIN or defs.has(n.op_type, n.domain) for n in model.graph.node):
            raise
        report.notes.append(
            f"The examples are kept for verify, but were not checked here: {reason.cause}"
        )
        kept = [replace(case, layers={}) for case in cases]
        return Examples(kept, unordered_outputs(model), report.target)
    verdicts = []
    for number, case in enumerate(cases, 1):
        verdicts.append(verdict := checker(case))
        if verdict.failure:
            raise ExportError(
                f"The rewritten graph differs from the original on example {number}: "
                f"{verdict.failure}.",
                "If it passes without --fp16, rewrite it so. If the examples are the original's "
                "own, please report this.",
            )
        if verdict.warning:
            report.warnings.append(f"Example {number}: {verdict.warning}")
    report.notes.append(
        f"The outputs match the original's (relative error {max(v.error for v in verdicts):.1e}), "
        "and are saved beside the file for verify."
    )
    return examples_for(verdicts, report.target)
