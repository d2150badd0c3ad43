"""`lower` and `rewrite`, from one file to another."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Iterable, Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from trt_deform.errors import ExportError, InputError, own_faults
from trt_deform.files import PathLike
from trt_deform.formats import examples
from trt_deform.formats.examples import Case

from .checks.checking import Checker, Verdict, examples_for
from .core import kinds, stubs
from .core.probes import Example
from .core.runtime import standard_runner, typed_inputs
from .core.storage import check_destination, read, save_with_examples
from .fitting import targets
from .importers import foreign
from .passes.precision import in_fp32
from .pipeline import lower_model
from .rewriting import RewriteReport, rewrite_model

_NO_EXAMPLES = "No examples file was written for verify, and the new graph was not checked"

_Arrays = Mapping[str, ArrayLike]


def lower(src: PathLike, dst: PathLike) -> None:
    """Write `src` to `dst` with standard ONNX in place of its plugin nodes."""
    check_destination(dst)
    with own_faults(f"Cannot convert {os.fspath(src)}"), stubs.set_aside():
        model, external = read(src)
        known, stale = examples.load_if_current(src)
        if stale:
            print(stale)
        if others := {node.op_type for node in model.graph.node} & foreign.OPS - {"DeformConv"}:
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
) -> RewriteReport:
    """Write `src` to `dst` with plugin nodes for its foreign nodes and GridSample attention.

    Prints and returns a report of what was changed, and what was left and why. Nothing is written
    if the new graph computes something else than the original.

    Args:
        target: the JetPack to fit the file to; by default the oldest possible from jetpack5 on.
        fp16: write an FP16 graph, for strongly typed TensorRT.
        inputs: example arrays by name, or a list of such. By default those of the examples file
            beside `src`, or else random ones.
    """
    if target is not None:
        targets.named(target)
    check_destination(dst)
    with own_faults(f"Cannot convert {os.fspath(src)}"), stubs.set_aside():
        original, external = read(src)
        known, stale = examples.load_if_current(src) if inputs is None else (None, "")
        given = [typed_inputs(original, example) for example in _listed(inputs)]
        given += [typed_inputs(original, case.inputs) for case in known.cases] if known else []
        model, report, tried = rewrite_model(original, given, target, fp16)
        report.notes += [stale] if stale else []

        def exact() -> onnx.ModelProto:
            return in_fp32(rewrite_model(original, given, target, False)[0] if known else original)

        cases = known.cases if known else _original_cases(original, given or tried, tried, report)
        record = _check(Checker(model, exact, fp16), cases, report) if cases else []
        saved = examples_for(model, record, report.target) if record else None
        save_with_examples(model, dst, saved, external)
    print(report)
    return report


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


def _original_cases(
    model: onnx.ModelProto,
    given: Sequence[Example],
    tried: Sequence[Example],
    report: RewriteReport,
) -> list[Case]:
    """What the original gives on the user's examples, and on the other shapes that were tried."""

    def shapes(example: Example) -> list[tuple[int, ...]]:
        return [np.shape(example[name]) for name in sorted(example)]

    seen = [shapes(example) for example in given]
    try:
        if not given:
            raise ExportError("no inputs that fit the graph were found")
        # FP16 coordinates would make a poor reference, and onnxruntime has few float64 kernels.
        run = standard_runner(in_fp32(model))
        inputs = [*given, *(example for example in tried if shapes(example) not in seen)]
        cases = [Case(dict(example), run(example)) for example in inputs]
    except ExportError as reason:
        report.notes.append(f"{_NO_EXAMPLES}, as the original cannot be run: {reason.cause}")
        return []
    if any(node.op_type in kinds.RANDOM for node in model.graph.node):
        report.notes.append(f"{_NO_EXAMPLES}, as the original draws random numbers.")
        return []
    sound = [case for case in cases if not any(np.isnan(y).any() for y in case.outputs.values())]
    if not sound:
        report.notes.append(f"{_NO_EXAMPLES}, as the original gives NaN.")
    elif len(sound) < len(cases):
        report.warnings.append(
            f"The original gives NaN on {len(cases) - len(sound)} of {len(cases)} examples, "
            "which were left out."
        )
    return sound


def _check(checker: Checker, cases: Sequence[Case], report: RewriteReport) -> list[Verdict]:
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
    return verdicts
