"""Runs the file that is being rewritten, for reference outputs to check the new graph with."""

from __future__ import annotations

from typing import Sequence

import onnx
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.formats.examples import Case
from trt_deform_export.graph.analysis.probes import Example
from trt_deform_export.graph.importers.converting import RewriteReport
from trt_deform_export.graph.ir import op_families, well_formed
from trt_deform_export.graph.ir.dead_code import inner_nodes, reads
from trt_deform_export.graph.ir.editor import Editor, unpinned
from trt_deform_export.graph.ir.onnx_runtime import Runner, standard_runner
from trt_deform_export.graph.pipeline import decomposed
from trt_deform_export.graph.precision.float_conversion import in_fp32

from .checking import Checker, has_nan

_UNCHECKED = "The new graph cannot be checked"
_REAL_INPUTS = "Give inputs that the model is meant for, with --inputs."


class Original:
    """Runs it in FP32: FP16 coordinates make a poor reference, and float64 has few kernels."""

    def __init__(self, model: onnx.ModelProto) -> None:
        #: Whether it has plugin nodes, which run as their decompositions into standard ops.
        self.decomposed = False
        self._model = model
        self._run: Runner | None = None
        self._unusable = ""
        #: What is run in its place, if it has random nodes or other libraries' plugins.
        self._part: onnx.ModelProto | None = None
        #: By the id of an example, which is held so that the id stays its own.
        self._cases: dict[int, tuple[Example, Case]] = {}

    def runs(self, example: Example) -> bool:
        """False only if the fault may lie with these inputs."""
        return isinstance(self._result(example), Case) or bool(self._unusable)

    def cases(self, inputs: Sequence[Example], report: RewriteReport) -> list[Case]:
        """Its outputs, as a reference. Empty if only a part of it can be run: see `check_part`."""
        return [] if self._runnable_part() else self._usable_cases(inputs, report)

    def further_cases(self, inputs: Sequence[Example]) -> list[Case]:
        """For a file that has examples already, and so can do without these."""
        results = map(self._result, () if self._runnable_part() else inputs)
        return [case for case in results if isinstance(case, Case) and not has_nan(case)]

    def check_part(
        self, model: onnx.ModelProto, inputs: Sequence[Example], fp16: bool, report: RewriteReport
    ) -> None:
        """If only a part can be run, raise ExportError unless `model` computes the same there."""
        if (part := self._runnable_part()) is None:
            return
        checked = "so the new graph was not checked"
        if part.graph.output:
            cases = self._usable_cases(inputs, report)
            checker = Checker(_checkable_part(model), lambda: part, fp16)
            for number, case in enumerate(cases, 1):
                if failure := checker(case).failure:
                    raise ExportError(
                        f"The rewritten graph differs from the original on example {number}: "
                        f"{failure}.",
                        "If it passes without --fp16, rewrite it so. If not, please report this.",
                    )
            checked = "so the new graph was checked up to those nodes, where it matches"
        report.notes.append(
            f"The original has other plugins or draws random numbers, {checked}. "
            "No examples file is made for verify, unless one is beside the original."
        )

    def _runnable_part(self) -> onnx.ModelProto | None:
        self._runner()
        return self._part

    def _usable_cases(self, inputs: Sequence[Example], report: RewriteReport) -> list[Case]:
        if self._unusable:
            raise ExportError(
                f"{_UNCHECKED}, as the original cannot be run: {self._unusable}",
                "Change what that names, or put an examples file beside the original.",
            )
        if not inputs:
            raise ExportError(
                f"{_UNCHECKED}, as no inputs that fit it were found.",
                "Give their shapes with --shapes, or examples with --inputs.",
            )
        results = [self._result(example) for example in inputs]
        cases = [result for result in results if isinstance(result, Case)]
        reasons = [result for result in results if isinstance(result, str)]
        if not cases:
            cause = f"{_UNCHECKED}, as the original fails on its inputs: {reasons[0]}"
            raise ExportError(cause, _REAL_INPUTS)
        usable = [case for case in cases if not has_nan(case)]
        if not usable:
            raise ExportError(f"{_UNCHECKED}, as the original gives NaN.", _REAL_INPUTS)
        for fault, count in (("fails", len(reasons)), ("gives NaN", len(cases) - len(usable))):
            if count:
                report.warnings.append(
                    f"The original {fault} on {count} of {len(inputs)} examples, "
                    "which were left out."
                )
        return usable

    def release(self) -> None:
        """Free the session, before the new graph needs one."""
        self._run = None

    def _result(self, example: Example) -> Case | str:
        if id(example) not in self._cases:
            try:
                if (run := self._runner()) is None:
                    return self._unusable
                self._cases[id(example)] = example, Case(dict(example), run(example))
            except (ExportError, InputError) as reason:
                return reason.cause
        return self._cases[id(example)][1]

    def _runner(self) -> Runner | None:
        if self._run is None and not self._unusable:
            try:
                plain = decomposed(self._model)
                self.decomposed = plain is not self._model
                self._run = self._load(plain)
            except ExportError as reason:
                self._unusable = reason.cause
        return self._run

    def _load(self, plain: onnx.ModelProto) -> Runner:
        failure = None
        if not any(node.op_type in op_families.RANDOM for node in well_formed.nodes(plain.graph)):
            try:
                return standard_runner(in_fp32(plain))
            except ExportError as reason:
                failure = reason
        part = _checkable_part(plain)
        if failure and part is plain:
            raise failure
        self._part = in_fp32(part)
        return standard_runner(self._part) if part.graph.output else lambda _: {}


def _checkable_part(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model up to its random nodes and other libraries' plugins; itself, if it has none.

    Its outputs are what those nodes read, as "node/input0", and any that does not depend on them.
    The passes keep such nodes' names, so these outputs mean the same before and after them.
    """
    e = Editor(model)

    def is_opaque(node: gs.Node) -> bool:
        return any(n.op in op_families.RANDOM or not e.knows(n) for n in (node, *inner_nodes(node)))

    unknown: set[str] = set()
    outputs = []
    for node in list(e.graph.nodes):
        if opaque := is_opaque(node):
            for index, tensor in enumerate(node.inputs):
                if tensor.name not in unknown and e.inferred[tensor].dtype is not None:
                    outputs.append(e.op("Identity", tensor))
                    outputs[-1].name = f"{unpinned(node.name)}/input{index}"
        if opaque or any(tensor.name in unknown for tensor in reads(node)):
            unknown.update(tensor.name for tensor in node.outputs if tensor.name)
    if not unknown:
        e.discard()
        return model
    e.set_outputs(outputs + [t for t in e.graph.outputs if t.name not in unknown])
    return e.close()
