"""Tries torch's exporters in turn until one gives a graph that computes what the model does."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import product
from typing import Iterator, Mapping, Sequence

import numpy as np
import onnx
import torch

from trt_deform.comparison.compare import compare
from trt_deform.errors import ExportError, InputError, raise_if_exhausted
from trt_deform.formats import size_rules
from trt_deform.formats.examples import Case
from trt_deform_export.graph.compat.targets import TARGETS
from trt_deform_export.graph.ir import declared_sizes
from trt_deform_export.graph.pipeline import prepare, run_model
from trt_deform_export.graph.validation.checking import Verdict
from trt_deform_export.patching.autograd_functions import Inliner
from trt_deform_export.tracing.baked_values.accepting import Accept
from trt_deform_export.tracing.baked_values.findings import Frozen
from trt_deform_export.tracing.baked_values.log import Log
from trt_deform_export.tracing.baked_values.tensor_reads import Watch
from trt_deform_export.tracing.baked_values.traced_numbers import Line

from . import check, ties
from .baked_values import accepting
from .baked_values import findings as frozen
from .faults import Faults
from .references import Reference, References, Role
from .retracing import frozen_reads
from .torch_export import capture, rehearse
from .view_writes import Views

#: Following one line can expose the next, as in `n = x.item()` and then `int(n)`.
_MAX_TRACES = 4
#: Marks the verdict of a made-up input at which the graph is right, but `verify` might fail.
_ONLY_CHECKED = "only checked"
_NAMES_TARGET = re.compile(r"; needs jetpack\d")


@dataclass
class Converted:
    model: onnx.ModelProto
    exporter: str
    #: Of the cases to save, all of which it passed.
    verdicts: list[Verdict] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: Faults = field(default_factory=Faults)

    @property
    def passes(self) -> bool:
        """Whether it is right at the second shape."""
        return all(reference.role is Role.EXTRA for reference in self.faults.wrong_at)


@dataclass
class _Draft:
    """A graph as an exporter wrote it."""

    model: onnx.ModelProto
    frozen: list[Frozen]


@dataclass
class _Attempt:
    """One way to capture the model."""

    exporter: str
    #: The inputs to trace.
    reference: Reference
    inliner: Inliner = field(default_factory=Inliner)
    views: Views = field(default_factory=Views)
    #: The inputs that take a branch on sizes, which it froze, the other way.
    other_side: set[str] = field(default_factory=set)


class Unconvertible(Exception):
    """No exporter gave a correct graph. It holds each one's error."""

    def __init__(self, errors: dict[str, ExportError]) -> None:
        self.errors = errors


class Conversion:
    """A model with its reference outputs, ready to be converted for any target."""

    def __init__(
        self, references: References, fp16: bool, exporters: Sequence[str], accept: Accept = None
    ) -> None:
        self.accept = accepting.listed(accept)
        self.references, self.fp16, self.exporters = references, fp16, exporters
        self.flat, self.sites = references.flat, references.observer.sites

    def convert(self, target: str) -> Converted:
        """A graph that is right for all that it declares, but for the accepted lines."""
        result = self._best(target)
        try:
            result.notes = result.faults.notes(self.accept)
        except InputError:
            if not result.faults.unexplained:
                raise
        if result.faults.remain(self.accept):
            raise result.faults.refusal(self.accept, self.references)
        declared_sizes.record(result.model, rules := self.references.declared())
        result.notes += [
            f"The input {name} takes only shapes whose {size_rules.describe(each)}."
            for name, each in rules.items()
        ]
        return result

    def _best(self, target: str) -> Converted:
        """The first graph in which no fault remains, or else the first of all."""
        errors: dict[str, ExportError] = {}
        results: list[Converted] = []
        for attempt in self._attempts(errors):
            # Dynamo is slow, and freezes a branch as the tracer does.
            if attempt.exporter == "dynamo" and any(
                each.passes and not each.faults.unexplained for each in results
            ):
                break
            try:
                results.append(self._convert(target, attempt))
            except ExportError as error:
                raise_if_exhausted(error)
                errors.setdefault(attempt.exporter, error)
                continue
            if not results[-1].faults.remain(self.accept):
                return results[-1]
        if not any(each.passes for each in results) and self.references.widen():
            return self._best(target)
        if not results:
            raise Unconvertible(errors)
        return results[0]

    def _attempts(self, errors: Mapping[str, ExportError]) -> Iterator[_Attempt]:
        """Dynamo comes last: on a detector it takes minutes, and mostly fails at an old opset."""
        axes = self.references.axes
        saved = [each for each in self.references.all if each.role is not Role.EXTRA]
        # Dynamo takes a size of 1 for a constant; the second shape has none on a dynamic axis.
        general = min(
            saved, key=lambda r: sum(r.case.inputs[n].shape[a] == 1 for n in axes for a in axes[n])
        )
        if "tracing" in self.exporters:
            yield from self._traces(saved[0], general, errors)
        if "dynamo" in self.exporters:
            yield _Attempt("dynamo", general)

    def _traces(
        self, example: Reference, general: Reference, errors: Mapping[str, ExportError]
    ) -> Iterator[_Attempt]:
        """A plain trace, and then those that may cure what it met."""
        yield (first := _Attempt("tracing", example))
        # Who names this exporter asks for the nodes that the model's symbolics write.
        asked = len(self.exporters) == 1 and isinstance(errors.get("tracing"), check.ForeignNodes)
        # Code skips work for a batch of one, or for a size that needs no padding. The other side
        # of such a branch often suits every size.
        others = [each for each in self.references.all if each.label in first.other_side]
        others.sort(key=lambda each: (each is not general, "odd" not in each.label))
        for reference, symbolics, assignments in product(
            [example, *others[:2]],
            [True, False] if first.inliner.kept and not asked else [True],
            [False, True] if first.views.assigned else [False],
        ):
            if reference is not example or assignments or not symbolics:
                yield _Attempt("tracing", reference, Inliner(symbolics), Views(assignments))

    def _convert(self, target: str, attempt: _Attempt) -> Converted:
        """The graph that follows the most Python, among those that pass."""
        drafts = list(self._drafts(target, attempt))
        found = [each for draft in drafts for each in draft.frozen if not each.only_at]
        branches = [f for f in found if f.read.is_branch and not f.read.origin.values]
        attempt.other_side = {label for each in branches for label in each.differs_at}
        while True:
            try:
                return self._finish(drafts.pop(), target, attempt.exporter)
            except ExportError as error:
                raise_if_exhausted(error)
                if not drafts:
                    raise

    def _drafts(self, target: str, attempt: _Attempt) -> Iterator[_Draft]:
        """A graph, and then others that follow what the one before froze."""
        axes, opset = self.references.axes, TARGETS[target].opset
        exporter, case = attempt.exporter, attempt.reference.case
        inputs = {name: torch.from_numpy(array) for name, array in case.inputs.items()}
        cures = attempt.views.run, attempt.inliner.run
        followed: set[Line] = set()
        for _ in range(_MAX_TRACES):
            watch = Watch(frozenset(followed), attempt.views, attempt.inliner.symbolics)
            watch = watch if exporter == "tracing" else Watch()
            try:
                model = capture(self.flat, self.sites, inputs, axes, opset, exporter, watch, cures)
            except ExportError:
                if followed:
                    return
                raise
            if exporter == "dynamo":
                # It follows values or fails, but may keep what Python made of sizes silently.
                rehearse(self.flat, self.sites, inputs, axes, watch)
                found = self._frozen(watch, attempt.reference)
                kept = [f for f in found if f.read.is_branch or not f.read.origin.values]
                yield _Draft(model, [f for f in kept if not f.line.chooses])
                return
            found = self._frozen(watch, attempt.reference)
            yield _Draft(model, found)
            if not (more := {each.line for each in found if each.line.followable} - followed):
                return
            followed |= more

    def _frozen(self, watch: Watch, traced: Reference) -> list[Frozen]:
        def log_at(reference: Reference) -> Log:
            inputs = {name: torch.from_numpy(a) for name, a in reference.case.inputs.items()}
            other = Watch(watch.followed, symbolics=watch.symbolics)
            rehearse(self.flat, self.sites, inputs, self.references.axes, other)
            return other.log

        return frozen_reads(watch.log, traced, self.references, log_at)

    def _finish(self, draft: _Draft, target: str, exporter: str) -> Converted:
        check.check_structure(draft.model)
        self._check_unused_inputs(draft)
        suspect = {label for each in draft.frozen for label in each.differs_at}
        feeds = [
            {value.name: each.case.inputs[value.name] for value in draft.model.graph.input}
            for each in self.references.all
            if each.role is Role.GIVEN or (each.role is Role.SECOND and each.label not in suspect)
        ]
        result = Converted(prepare(draft.model, target, self.fp16, feeds), exporter)
        check.check_structure(result.model)
        exact = lru_cache(partial(prepare, draft.model, target, False, feeds))
        judge = check.Judge(result.model, exact if self.fp16 else None)

        faults, right_at = result.faults, []
        for reference in self.references.all:
            named = reference.label in suspect
            verdict = self._judge(judge, result.model, reference, named)
            if verdict is None:
                continue
            if not verdict.failure:
                right_at.append(reference)
                if reference.role is Role.GIVEN and verdict.warning:
                    result.warnings.append(f"At {reference.label}: {verdict.warning}")
                if reference.role is not Role.EXTRA and verdict.warning != _ONLY_CHECKED:
                    result.verdicts.append(verdict)
                continue
            fault = f"At {reference.label}, the graph differs from PyTorch: {verdict.failure}"
            if reference.role is Role.GIVEN or (reference.role is Role.SECOND and not named):
                lines = frozen.described(draft.frozen, [reference.label]).values()
                cause = [fault] if reference is self.references.all[0] else [fault, *lines]
                raise ExportError("\n  ".join(cause), self._remedy(judge, reference))
            if not named and judge.passes_in_fp32(reference.case):
                raise ExportError(fault, check.FP16)
            faults.wrong_at.append(reference)
            if not named:
                faults.unexplained[reference.label] = fault
        right, wrong = ([each.label for each in group] for group in (right_at, faults.wrong_at))
        faults.reads = frozen.harmful(draft.frozen, right, wrong, followed=exporter == "dynamo")
        if unchecked := self.references.unvaried([*right_at, *faults.wrong_at]):
            raise ExportError(
                f"The dynamic {' and '.join(unchecked.values())} cannot be checked: at each other "
                "size that was tried, rounding alone changes the model's outputs.",
                "Export with trained weights, and give real examples of two sizes.",
            )
        return result

    def _judge(
        self, judge: check.Judge, model: onnx.ModelProto, reference: Reference, suspect: bool
    ) -> Verdict | None:
        """None for made-up inputs at which a mismatch says nothing about the graph."""
        case, extra = reference.case, reference.role is Role.EXTRA
        verdict = judge(case)
        if reference.role is Role.GIVEN:
            return ties.excused(verdict, model, self.references)
        if not verdict.failure or verdict.failure.startswith(check.DOES_NOT_RUN):
            return verdict
        right = replace(verdict, failure="", warning=_ONLY_CHECKED)
        if extra and judge.passes_in_fp32(case):
            return verdict if _overflows(model, case) else right
        if not suspect and self.references.is_unstable(case, verdict.case):
            other = None if extra else self.references.with_fresh_values(case)
            if other is not None:
                second = judge(other)
                if not (second.failure and self.references.is_unstable(other, second.case)):
                    return second
            return None if ties.excused(verdict, model, self.references).failure else right
        return verdict if ties.excused(verdict, model, self.references).failure else right

    def _remedy(self, judge: check.Judge, reference: Reference) -> str:
        if judge.passes_in_fp32(reference.case):
            return check.FP16
        first = self.references.all[0].case
        if check.describe(reference.case) != check.describe(first):
            return check.FROZEN
        return check.UNTRACEABLE

    def _check_unused_inputs(self, draft: _Draft) -> None:
        """An input that the graph ignores must not matter to the model either."""
        example = self.references.all[0].case
        for name in set(self.flat.input_names) - check.used_tensors(draft.model.graph):
            inputs = self.references.tensors(example)
            tensor = inputs[name]
            inputs[name] = ~tensor if tensor.dtype == torch.bool else tensor + 1
            try:
                outputs = self.references.run(list(inputs.values())).outputs
                matters = not all(r.passed for r in compare(outputs, example.outputs, 1e-6))
            except ExportError:
                matters = True
            if matters:
                cause = f"The model reads the input {name} in Python, which froze its values."
                raise ExportError(
                    "\n  ".join([cause, *frozen.described(draft.frozen, ()).values()]),
                    "If they never change, supply them from a wrapping module instead.",
                )

    def refusal(self, target: str, failure: Unconvertible) -> ExportError:
        """The error to raise; it names the oldest newer target that does work, if one does."""
        reasons = "".join(
            f"\n  {exporter} exporter: {error.cause}" for exporter, error in failure.errors.items()
        )
        cause = f"The model cannot be exported for {target}.{reasons}"
        targets = list(TARGETS)
        errors = list(failure.errors.values())
        for newer in targets[targets.index(target) + 1 :]:
            try:
                if self._best(newer).passes:
                    return ExportError(cause, f"It needs target={newer!r}, for which it exports.")
            except Unconvertible as other:
                errors += other.errors.values()
        # A target that has the missing operation has just failed for another reason.
        if _NAMES_TARGET.search(cause):
            others = [e for e in errors[len(failure.errors) :] if not _NAMES_TARGET.search(e.cause)]
            cause = _NAMES_TARGET.sub("", cause) + "\nNo newer target takes the model either"
            cause += f": {others[0].cause}" if others else "."
        remedies = [e.remedy for e in errors if e.remedy and "jetpack" not in e.remedy]
        return ExportError(cause, remedies[0] if remedies else "Restate the operation named above.")


def _overflows(model: onnx.ModelProto, case: Case) -> bool:
    """Whether the graph gives NaN or an infinity in an output where PyTorch has none."""
    actual = run_model(model, case.inputs)
    finite = [name for name, array in case.outputs.items() if np.isfinite(array).all()]
    return not all(np.isfinite(actual[name]).all() for name in finite)
