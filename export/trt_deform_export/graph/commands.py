"""`lower` and `rewrite`, from one file to another."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import onnx

from trt_deform import examples, nodes
from trt_deform.compare import compare
from trt_deform.errors import Error, ExportError, InputError
from trt_deform.examples import Case, Examples
from trt_deform.files import PathLike

from . import foreign, kinds, targets
from .pipeline import lower_model, run_model, unordered_outputs
from .precision import in_fp32
from .probes import Example
from .rewriting import Report, rewrite_model
from .runtime import run_standard, typed_inputs
from .storage import DAMAGED_REMEDY, read, save_model

_NO_EXAMPLES = "No examples file was written for verify"
#: By whether the graph is FP16.
_TOLERANCE = {False: 1e-3, True: 2e-2}
#: After these, rounding alone can change the outputs.
_CHOICES = kinds.RANDOM | kinds.names("ArgMax ArgMin NonMaxSuppression NonZero TopK")


def lower(src: PathLike, dst: PathLike) -> None:
    """Write `src` to `dst` with standard ONNX in place of its plugin nodes."""
    model, external = read(src)
    known = examples.load(src)
    if others := {node.op_type for node in model.graph.node} & foreign.OPS - {"DeformConv"}:
        raise ExportError(
            f"{src} has other projects' nodes: {', '.join(sorted(others))}.",
            "Run trt-deform rewrite on it first.",
        )
    with _blaming(src):
        lowered = lower_model(model)
    if known:
        known.cases = [Case(case.inputs, case.outputs) for case in known.cases]
        known.target = "jetpack5" if known.target == "jetpack4" else known.target  # for GridSample
    _save(lowered, dst, external, known)


def rewrite(
    src: PathLike,
    dst: PathLike,
    *,
    target: str | None = None,
    fp16: bool = False,
    inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
) -> Report:
    """Write `src` to `dst` with plugin nodes for its foreign nodes and GridSample attention.

    Prints and returns a report of what was changed, and what was left and why.

    Args:
        target: the JetPack to fit the file to; by default the oldest possible from jetpack5 on.
        fp16: write an FP16 graph, for strongly typed TensorRT.
        inputs: example arrays by name, or a list of such. By default those of the examples file
            beside `src`, or else random ones.
    """
    if target is not None:
        targets.named(target)
    original, external = read(src)
    known = examples.load(src) if inputs is None else None
    given = [inputs] if isinstance(inputs, Mapping) else list(inputs or ())
    given += [case.inputs for case in known.cases] if known else []
    with _blaming(src):
        given = [typed_inputs(original, example) for example in given]
        model, report, tried = rewrite_model(original, given, target, fp16)
        cases = known.cases if known else _original_cases(original, tried, report)
        record = Examples(cases, unordered_outputs(model), report.target)
        checked = bool(cases) and _check(model, record, report)
    _save(model, dst, external, record if checked else None)
    print(report)
    return report


def _original_cases(model: onnx.ModelProto, tried: list[Example], report: Report) -> list[Case]:
    try:
        if not tried:
            raise ExportError("no inputs that fit the graph were found")
        # FP16 coordinates would make a poor reference, and onnxruntime has few float64 kernels.
        model = in_fp32(model)
        return [Case(dict(example), run_standard(model, example)) for example in tried]
    except ExportError as reason:
        report.notes.append(f"{_NO_EXAMPLES}, as the original cannot be run: {reason.cause}")
        return []


def _check(model: onnx.ModelProto, record: Examples, report: Report) -> bool:
    """Compare the new graph with the original's outputs, and note each plugin layer's values."""
    layers = [node.output[0] for node in model.graph.node if node.domain == nodes.DOMAIN]
    fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    errors = []
    for case in record.cases:
        if any(np.isnan(array).any() for array in case.outputs.values()):
            report.notes.append(f"{_NO_EXAMPLES}, as the original gives NaN.")
            return False
        case.inputs = typed_inputs(model, case.inputs)
        actual = run_model(model, case.inputs, layers)
        case.layers = {name: examples.sample(actual[name]) for name in layers}
        for result in compare(actual, case.outputs, _TOLERANCE[fp16], record.unordered):
            errors.append(result.error)
            if result.passed:
                continue
            cause = f"{result.name} differs from the original's by {result.error:.2g}"
            if not fp16 and not any(node.op_type in _CHOICES for node in model.graph.node):
                raise ExportError(f"The rewritten graph's output {cause}.", "Please report this.")
            report.notes.append(
                f"{_NO_EXAMPLES}: the output {cause}, as FP16 rounding "
                "or tied scores can cause. Give real example inputs to check the file."
            )
            return False
    report.notes.append(
        f"The outputs match the original's (relative error {max(errors):.1e}), "
        "and are saved beside the file for verify."
    )
    return True


def _save(model: onnx.ModelProto, path: PathLike, external: bool, record: Examples | None) -> None:
    save_model(model, path, external)
    if record:
        examples.save(path, record)
    else:  # one from an earlier model would make verify fail
        examples.path_for(path).unlink(missing_ok=True)


@contextmanager
def _blaming(path: PathLike) -> Iterator[None]:
    """A damaged graph can break an assumption of any pass, and of onnx and graphsurgeon."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be converted, and may be damaged ({type(error).__name__}: {error}).",
            DAMAGED_REMEDY,
        ) from error
