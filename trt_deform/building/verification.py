"""Checking an engine against the outputs that PyTorch gave at export."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, Mapping, Sequence

import numpy as np

from trt_deform.comparison import host_outputs
from trt_deform.comparison.compare import (
    FP16_TOLERANCE,
    INT8_TOLERANCE,
    Result,
    compare,
    compare_case,
    tolerance_for,
)
from trt_deform.errors import InputError, StaleError, VerificationError
from trt_deform.files import PathLike
from trt_deform.formats import engine_file, examples, onnx_file
from trt_deform.formats.detector import INPUT
from trt_deform.formats.shapes import spell, spell_range
from trt_deform.library import others
from trt_deform.runtime.engine import Engine

from . import builder, frame_cases

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

#: Of more examples than this, a report shows the failures and the worst that passed.
_MOST_SHOWN = 8


@dataclass
class VerifyReport:
    """The results of each example, by its shapes, and the examples that the engine cannot take."""

    tolerance: float
    cases: list[tuple[str, list[Result]]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(result.passed for _, results in self.cases for result in results)

    def __str__(self) -> str:
        lines, shown = [], self.cases
        if len(shown) > _MOST_SHOWN:
            shown = sorted(shown, key=lambda case: -max((r.error for r in case[1]), default=0))
            failed = sum(not all(result.passed for result in results) for _, results in shown)
            lines.append(f"{len(shown) - failed} of {len(shown)} examples pass. The worst:")
            shown = shown[: min(max(failed, 1), _MOST_SHOWN)]
        for title, results in shown:
            lines += [title, *(f"  {'ok' if r.passed else 'FAILED':6} {r}" for r in results)]
        lines += [f"{title}: skipped, outside the engine's shapes" for title in self.skipped]
        return "\n".join([*lines, f"Tolerance: {self.tolerance:g}"])


def verify(
    onnx_path: PathLike,
    engine_path: PathLike | None = None,
    *,
    fp16: bool = False,
    tolerance: float | None = None,
    device: int = 0,
    layers: bool = False,
    outputs: Mapping[str, ArrayLike] | PathLike | None = None,
    plugins: others.Libraries = (),
) -> VerifyReport:
    """Run every saved example that the engine can take, and compare with the saved outputs.

    A whole detector's single frames also run together, in the engine's largest batch.

    Args:
        onnx_path: the model, with its examples file beside it.
        engine_path: without one, an engine is built for the check and thrown away.
        fp16: build that engine in FP16; or say that `outputs`, or an engine with no JSON file,
            is FP16.
        tolerance: of the relative error. By default 1e-4, 2e-2 for FP16 and TF32, and for
            INT8 and some FP16 detectors what was measured when the file was written.
        device: the GPU's index.
        layers: on a mismatch, build again to name the first plugin layer that diverges.
        outputs: in place of an engine, what another host computed for the first example: arrays
            by name, or a .npz, .npy or trtexec's JSON file. That needs no GPU.
        plugins: other projects' plugin libraries that the engine needs.

    Returns:
        Each example's error for each output. As a string, it is what the command prints.

    Raises:
        VerificationError: if an output differs, or if no example could be checked.

    Example:
        >>> print(trt_deform.verify("m.onnx", "m.engine"))
    """
    source = Path(onnx_path)
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise InputError(f"{tolerance} is not a tolerance.", "Give a number such as 1e-3.")
    saved = examples.load(source)
    if saved is None:
        raise InputError(
            f"There is no {examples.path_for(source)} to check against.",
            "The exporter writes it beside the ONNX file: copy both.",
        )
    if not saved.tolerance and source.exists():
        _fill_in_precision(saved, onnx_file.read(source))
    if outputs is not None:
        if engine_path or layers:
            raise InputError("Given outputs, verify runs no engine.", "Give one or the other.")
        limit = tolerance_for(saved, fp16) if tolerance is None else tolerance
        return _verify_outputs(outputs, saved, limit)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "verify.engine")
        options = builder.Options(fp16=fp16, device=device, plugins=others.paths(plugins))
        target = Path(engine_path) if engine_path else scratch
        options.timing_cache = builder.timing_cache_for(scratch)
        if not engine_path:
            builder.build(source, scratch, options)
        elif builder.timing_cache_for(target).is_file():
            options.timing_cache.write_bytes(builder.timing_cache_for(target).read_bytes())
        record = engine_file.read_record(target)
        if record:
            options.fp16, options.tf32 = record.fp16, record.tf32
            options.block_size, options.shapes = record.block_size or None, record.shapes
        if tolerance is None:
            tolerance = tolerance_for(saved, options.fp16 or options.tf32)

        report, failed = _check(target, saved, tolerance, options)
        if failed is None:
            return report
        cause = f"The engine's outputs differ from PyTorch's.\n{report}"
        if stale := engine_file.staleness(record, source):
            raise StaleError(f"{cause}\n{stale}", "Build the engine again.")
        remedy = f"Check that the engine was built from {source}."
        if not record:
            remedy += " If it is an FP16 engine, pass --fp16."
        if layers:
            cause += "\n" + _first_divergence(source, scratch, options, failed, tolerance)
        else:
            remedy += " `--layers` names the first plugin layer that diverges."
        raise VerificationError(cause, remedy)


def _fill_in_precision(saved: examples.Examples, graph: onnx_file.Outline) -> None:
    """From the graph, for an examples file that records no tolerance, as version 1 does not."""
    saved.tolerance = INT8_TOLERANCE if graph.int8 else FP16_TOLERANCE * graph.fp16
    for case in saved.cases:
        case.int8 = graph.int8


def _verify_outputs(
    outputs: Mapping[str, ArrayLike] | PathLike, saved: examples.Examples, tolerance: float
) -> VerifyReport:
    case = saved.cases[0]
    if not case.outputs:
        raise VerificationError("Nothing could be checked: the first example has no outputs.")
    _refuse_blank([case])
    results = compare_case(host_outputs.read(outputs, case), case, tolerance)
    report = VerifyReport(tolerance, [(_describe("Example 1", case.inputs), results)])
    if not report.passed:
        raise VerificationError(
            f"The outputs differ from PyTorch's.\n{report}",
            "Check that they are of the first example's inputs."
            + " If they are an FP16 engine's, pass --fp16." * (tolerance < FP16_TOLERANCE),
        )
    return report


def _describe(title: str, inputs: Mapping[str, np.ndarray]) -> str:
    shapes = ", ".join(f"{name} {spell(array.shape)}" for name, array in inputs.items())
    return f"{title}, {shapes}"


def _inputs(engine: Engine, case: examples.Case) -> dict[str, np.ndarray]:
    """The example's inputs, without any that the model turned out not to use."""
    if not engine.inputs.keys() <= case.inputs.keys():
        raise VerificationError(
            f"The engine takes {', '.join(engine.inputs)}; the model takes "
            f"{', '.join(case.inputs)}.",
            "Name the ONNX file that the engine was built from.",
        )
    return {name: case.inputs[name] for name in engine.inputs}


def _cases(engine: Engine, cases: Sequence[examples.Case]) -> Iterable[tuple[str, examples.Case]]:
    if all(case.detector and case.inputs.keys() == engine.inputs.keys() for case in cases):
        return frame_cases.for_engine(cases, engine.inputs[INPUT])
    return ((f"Example {number}", case) for number, case in enumerate(cases, 1))


def _check(
    path: Path, saved: examples.Examples, tolerance: float, options: builder.Options
) -> tuple[VerifyReport, examples.Case | None]:
    """The report, and the first example that fails."""
    report, failed, checked = VerifyReport(tolerance), None, []
    with Engine(path, options.device, plugins=options.plugins) as engine:
        for title, case in _cases(engine, saved.cases):
            inputs = _inputs(engine, case)
            if not all(spec.fits(inputs[name].shape) for name, spec in engine.inputs.items()):
                report.skipped.append(_describe(title, inputs))
                continue
            results = compare_case(engine(inputs), case, tolerance)
            report.cases.append((_describe(title, inputs), results))
            if failed is None and not report.passed:
                failed = case
            checked.append(case)
        takes = ", ".join(f"{s.name} {spell_range(s.range)}" for s in engine.inputs.values())
    if not any(results for _, results in report.cases):
        raise VerificationError(
            f"Nothing could be checked: the engine takes {takes}, and the examples are "
            f"{'; '.join(report.skipped) or 'without outputs'}.",
            "Build for shapes that include an example's, or export with another example.",
        )
    if failed is None:
        _refuse_blank(checked)
    return report, failed


def _refuse_blank(cases: Sequence[examples.Case]) -> None:
    """An engine that computes nothing would pass on these."""
    # A detector's further outputs have values even where it finds nothing.
    judged = ([c.outputs["count"]] if c.detector else c.outputs.values() for c in cases)
    if not any(array.any() for arrays in judged for array in arrays):
        raise VerificationError(
            "Nothing could be checked: the model's saved outputs are empty or all zero, as when a "
            "detector finds nothing.",
            "Export again with `--inputs`, and images in which the model finds something.",
        )


def _first_divergence(
    source: Path, scratch: Path, options: builder.Options, case: examples.Case, tolerance: float
) -> str:
    if not case.layers:
        return "The examples file has no record of the plugin layers."
    options.extra_outputs = list(case.layers)
    builder.build(source, scratch, options)
    with Engine(scratch, options.device) as engine:
        outputs = engine(_inputs(engine, case))
    expected = {name: values for name, values in case.layers.items() if name in outputs}
    actual = {name: examples.sample(outputs[name]) for name in expected}
    for position, result in enumerate(compare(actual, expected, tolerance), 1):
        if not result.passed:
            caveat = " After a top-k, rows in another order look the same." * bool(case.orders)
            return (
                f"The first plugin layer that diverges is number {position} of {len(expected)}, "
                f"with the output {result.name!r}: error {result.error:.2e}. "
                f"The fault is in it or in the layers just before it.{caveat}"
            )
    if all(r.passed for r in compare_case(outputs, case, tolerance)):
        return f"An engine built afresh from {source} passes, with every plugin layer."
    return "No plugin layer diverges: the fault is after the last one."
