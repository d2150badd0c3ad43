"""What the file that is being rewritten computes, for its result to be held against."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx

from trt_deform.errors import ExportError, InputError
from trt_deform.formats.examples import Case
from trt_deform_export.graph.core import kinds
from trt_deform_export.graph.core.probes import Example
from trt_deform_export.graph.core.runtime import Runner, standard_runner
from trt_deform_export.graph.passes.precision import in_fp32
from trt_deform_export.graph.pipeline import RewriteReport, spelled_out

_NO_EXAMPLES = "No examples file was written for verify, and the new graph was not checked"


class Original:
    """Runs it in FP32: FP16 coordinates make a poor reference, and float64 has few kernels."""

    def __init__(self, model: onnx.ModelProto) -> None:
        #: Whether it has nodes that onnxruntime runs only as this project writes them out.
        self.restated = False
        self._model = model
        self._run: Runner | None = None
        self._unusable = ""
        #: By the id of an example, which is held so that the id stays its own.
        self._cases: dict[int, tuple[Example, Case]] = {}

    def runs(self, example: Example) -> bool:
        """False only if the fault may lie with these inputs."""
        return isinstance(self._result(example), Case) or bool(self._unusable)

    def cases(self, inputs: Sequence[Example], report: RewriteReport) -> list[Case]:
        """Its outputs, as far as they can serve as a reference; the report says what cannot."""
        if not inputs:
            report.warnings.append(
                f"{_NO_EXAMPLES}, as no inputs that fit the graph were found. "
                "Give their shapes with --shapes, or examples with --inputs."
            )
            return []
        results = [self._result(example) for example in inputs]
        cases = [result for result in results if isinstance(result, Case)]
        reasons = [result for result in results if isinstance(result, str)]
        if not cases:
            report.notes.append(f"{_NO_EXAMPLES}, as the original cannot be run: {reasons[0]}")
            return []
        if any(node.op_type in kinds.RANDOM for node in self._model.graph.node):
            report.notes.append(f"{_NO_EXAMPLES}, as the original draws random numbers.")
            return []
        sound = [case for case in cases if _is_sound(case)]
        if not sound:
            report.notes.append(f"{_NO_EXAMPLES}, as the original gives NaN.")
            return []
        for fault, count in (("fails", len(reasons)), ("gives NaN", len(cases) - len(sound))):
            if count:
                report.warnings.append(
                    f"The original {fault} on {count} of {len(inputs)} examples, "
                    "which were left out."
                )
        return sound

    def further_cases(self, inputs: Sequence[Example]) -> list[Case]:
        """For a file that has examples already, and so can do without these."""
        results = map(self._result, inputs)
        return [case for case in results if isinstance(case, Case) and _is_sound(case)]

    def release(self) -> None:
        """Free the session, before the new graph needs one."""
        self._run = None

    def _result(self, example: Example) -> Case | str:
        if id(example) not in self._cases:
            try:
                self._cases[id(example)] = example, Case(dict(example), self._runner()(example))
            except (ExportError, InputError) as reason:
                return reason.cause
        return self._cases[id(example)][1]

    def _runner(self) -> Runner:
        if self._unusable:
            raise ExportError(self._unusable)
        if self._run is None:
            try:
                plain = spelled_out(self._model)
                self.restated = plain is not self._model
                self._run = standard_runner(in_fp32(plain))
            except ExportError as reason:
                self._unusable = reason.cause
                raise
        return self._run


def _is_sound(case: Case) -> bool:
    return not any(np.isnan(output).any() for output in case.outputs.values())
