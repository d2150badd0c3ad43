"""Tries ways to export a model in turn, until one gives a graph that computes what it does."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Iterator, Sequence

import numpy as np
import onnx

from trt_deform.errors import ExportError, raise_if_exhausted
from trt_deform.formats import size_rules
from trt_deform.formats.examples import Case
from trt_deform_export.graph.compat.targets import TARGETS, TargetTooOld
from trt_deform_export.graph.ir import metadata, well_formed
from trt_deform_export.graph.pipeline import prepare, run_model
from trt_deform_export.graph.validation import checking, choices
from trt_deform_export.graph.validation.checking import Checker, Verdict, describe
from trt_deform_export.patching.autograd_functions import Inliner

from . import blame, torchscript
from .baked_values import findings
from .baked_values.findings import BakedValue
from .baked_values.log import Log
from .baked_values.tensor_reads import Watch
from .baked_values.traced_numbers import Line
from .faults import Accept, Faults, accepted_entries
from .references import Reference, References, Role
from .torch_export import capture, dry_run
from .view_writes import Views

#: Following one line can expose the next, as in `n = x.item()` and then `int(n)`.
_MAX_TRACES = 4
_BAKED_SIZE = (
    "The model turns a size on a dynamic axis into a Python number (a branch, a loop or a cache), "
    "which baked it in. Compute with tensors there, or leave that axis out of dynamic_axes."
)
_NOT_FP16 = "It passes in FP32, so its values do not fit FP16: export it without fp16=True."
_UNTRACEABLE = (
    "Look for randomness, state kept between calls, or tied top-k scores (as with untrained "
    "weights or a blank example)."
)
_REWRITE = "Rewrite that line with operations that export, or register a replacement."


@dataclass
class Converted:
    model: onnx.ModelProto
    exporter: str
    faults: Faults
    #: Of the cases to save, all of which it passed.
    verdicts: list[Verdict] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        """Whether it is right at the second shape."""
        return all(reference.role is Role.EXTRA for reference in self.faults.wrong_at)


@dataclass
class _Attempt:
    """One way to export the model."""

    exporter: str
    #: The inputs to trace.
    reference: Reference
    inliner: Inliner = field(default_factory=Inliner)
    views: Views = field(default_factory=Views)
    #: Whether TorchScript is exported as it was compiled, even where its Python is known.
    compiled: bool = False
    #: The lines on which numbers stay tensors, because an earlier trace baked them in.
    followed: frozenset[Line] = frozenset()
    traces_left: int = _MAX_TRACES
    #: The references that take a baked-in branch on sizes the other way. Retries add to it.
    other_side: set[str] = field(default_factory=set)


@dataclass
class _Draft:
    """A graph as an exporter wrote it."""

    attempt: _Attempt
    model: onnx.ModelProto
    baked: list[BakedValue]

    def retry(self) -> _Attempt | None:
        """The same attempt, also following the lines that this one baked in, if any can be."""
        last = self.attempt
        followed = last.followed | {each.line for each in self.baked if each.line.followable}
        if last.exporter == "dynamo" or followed == last.followed or last.traces_left == 1:
            return None
        return replace(last, followed=followed, traces_left=last.traces_left - 1)


@dataclass
class _Outcome:
    """What the attempts for one target gave."""

    #: The one graph in which no fault remains, or else all, in the order of their attempts.
    graphs: list[Converted] = field(default_factory=list)
    #: Each exporter's first.
    errors: dict[str, ExportError] = field(default_factory=dict)


class Conversion:
    """A model with its reference outputs, ready to be converted for any target."""

    def __init__(
        self, references: References, fp16: bool, exporters: Sequence[str], accept: Accept = None
    ) -> None:
        self.accept = accepted_entries(accept)
        self.references, self.fp16, self.exporters = references, fp16, exporters

    def convert(self, target: str) -> Converted:
        """A graph that is right for all that it declares, but for the accepted lines."""
        outcome = self._search(target)
        if not outcome.graphs:
            raise self._refusal(target, outcome.errors)
        result = outcome.graphs[0]
        if not result.faults.unexplained:
            result.notes = result.faults.notes()
        if result.faults.remain():
            raise result.faults.refusal()
        metadata.record_size_rules(result.model, rules := self.references.domain.declared)
        result.notes += [
            f"The input {name} takes only shapes whose {size_rules.describe(each)}."
            for name, each in rules.items()
        ]
        return result

    def _search(self, target: str) -> _Outcome:
        """Go through the plan until a graph has no fault left.

        A draft that can be retried with fewer baked-in values waits for that retry, and is checked
        only if the retry fails.
        """
        outcome = _Outcome()
        plan = self._plan(outcome)
        waiting: list[_Attempt | _Draft] = []
        while step := waiting.pop() if waiting else next(plan, None):
            attempt = step if isinstance(step, _Attempt) else step.attempt
            try:
                with torchscript.compiled(attempt.compiled):
                    draft = step if isinstance(step, _Draft) else self._draft(step, target)
                if step is attempt and (retry := draft.retry()):
                    waiting += [draft, retry]
                    continue
                graph = self._finish(draft, target)
            except ExportError as error:
                raise_if_exhausted(error)
                if not waiting:
                    outcome.errors.setdefault(attempt.exporter, error)
                continue
            if not graph.faults.remain():
                return _Outcome([graph])
            outcome.graphs.append(graph)
            waiting.clear()
        return outcome

    def _plan(self, outcome: _Outcome) -> Iterator[_Attempt]:
        """The attempts in order. Which of them are worth making depends on the outcome so far."""
        yield from self._attempts(outcome)
        # A model that computes in FP16 or BF16 gets a second round, in FP32.
        if not any(graph.passes for graph in outcome.graphs) and self.references.upcast():
            outcome.graphs, outcome.errors = [], {}
            yield from self._attempts(outcome)

    def _attempts(self, outcome: _Outcome) -> Iterator[_Attempt]:
        """A plain trace, then traces that may avoid what it met, and then dynamo."""
        axes = self.references.axes
        saved = [each for each in self.references.all if each.role is not Role.EXTRA]
        # Dynamo takes a size of 1 for a constant; the second shape has none on a dynamic axis.
        general = min(
            saved, key=lambda r: sum(r.case.inputs[n].shape[a] == 1 for n in axes for a in axes[n])
        )
        if "tracing" in self.exporters:
            yield (first := _Attempt("tracing", saved[0]))
            yield from self._variants(first, general, outcome.errors.get("tracing"))
            if torchscript.has_python(self.references.flat):
                yield _Attempt("tracing", saved[0], compiled=True)
        # On a detector, dynamo takes minutes, and it bakes a branch in as the tracer does.
        explained = any(graph.passes and not graph.faults.unexplained for graph in outcome.graphs)
        if "dynamo" in self.exporters and not explained:
            yield _Attempt("dynamo", general)

    def _variants(
        self, first: _Attempt, general: Reference, error: ExportError | None
    ) -> Iterator[_Attempt]:
        """Of the first trace: at other inputs, without symbolics, with assignments to views."""
        # A user who names this exporter asks for the nodes that the model's symbolics write.
        asked = len(self.exporters) == 1 and isinstance(error, checking.ForeignNodes)
        # Code skips work for a batch of one, or for a size that needs no padding. The other side
        # of such a branch often suits every size.
        others = [each for each in self.references.all if each.label in first.other_side]
        others.sort(key=lambda each: (each is not general, not each.odd))
        for reference, symbolics, assignments in product(
            [first.reference, *others[:2]],
            [True, False] if first.inliner.kept and not asked else [True],
            [False, True] if first.views.assigned else [False],
        ):
            if reference is not first.reference or assignments or not symbolics:
                yield _Attempt("tracing", reference, Inliner(symbolics), Views(assignments))

    def _draft(self, attempt: _Attempt, target: str) -> _Draft:
        """Export the model, and find what the graph has baked in."""
        traced, tracing = attempt.reference, attempt.exporter == "tracing"
        symbolics = tracing and attempt.inliner.symbolics
        export = partial(capture, self.references, traced.case, TARGETS[target].opset)

        def log_at(reference: Reference) -> Log:
            watch = Watch(attempt.followed, symbolics=symbolics)
            return dry_run(self.references, reference.case, watch)

        if not tracing:
            # Dynamo follows values or fails, but may silently keep what Python made of sizes.
            model = export(None)
            baked = findings.find(log_at(traced), traced, self.references, log_at)
            baked = [each for each in baked if each.read.is_branch or not each.read.origin.values]
            return _Draft(attempt, model, [each for each in baked if not each.line.chooses])
        watch = Watch(attempt.followed, attempt.views, symbolics)
        model = export(watch, [attempt.views.run, attempt.inliner.run])
        baked = findings.find(watch.log, traced, self.references, log_at)
        for each in baked:
            if each.read.is_branch and not each.read.origin.values and not each.only_at:
                attempt.other_side |= each.differs_at
        return _Draft(attempt, model, baked)

    def _finish(self, draft: _Draft, target: str) -> Converted:
        """Prepare the draft for the target, and check it at every reference."""
        checking.check_structure(draft.model)
        self._check_unused_inputs(draft)
        suspect = {label for each in draft.baked for label in each.differs_at}
        feeds = [
            {value.name: each.case.inputs[value.name] for value in draft.model.graph.input}
            for each in self.references.all
            if each.role is Role.GIVEN or (each.role is Role.SECOND and each.label not in suspect)
        ]
        model = prepare(draft.model, target, self.fp16, feeds)
        checking.check_structure(model)
        exact = partial(prepare, draft.model, target, False, feeds)
        checker = Checker(model, exact if self.fp16 else None)

        faults, right_at = Faults(self.references, self.accept), []
        result = Converted(model, draft.attempt.exporter, faults)
        for reference in self.references.all:
            explained = reference.label in suspect
            verdict = self._verdict(checker, reference, explained)
            if verdict is None:
                continue
            if not verdict.failure:
                right_at.append(reference)
                if reference.role is Role.GIVEN and verdict.warning:
                    result.warnings.append(f"At {reference.label}: {verdict.warning}")
                if reference.role is not Role.EXTRA and verdict.save:
                    result.verdicts.append(verdict)
                continue
            fault = f"At {reference.label}, the graph differs from PyTorch: {verdict.failure}"
            if reference.role is Role.GIVEN or (reference.role is Role.SECOND and not explained):
                lines = findings.described(draft.baked, [reference.label]).values()
                cause = [fault] if reference is self.references.all[0] else [fault, *lines]
                raise ExportError("\n  ".join(cause), self._remedy(checker, reference))
            if not explained and checker.passes_in_fp32(reference.case):
                raise ExportError(fault, _NOT_FP16)
            faults.wrong_at.append(reference)
            if not explained:
                faults.unexplained[reference.label] = fault
        right, wrong = ([each.label for each in group] for group in (right_at, faults.wrong_at))
        faults.reads = findings.harmful(draft.baked, right, wrong, result.exporter == "dynamo")
        if unchecked := self.references.unvaried([*right_at, *faults.wrong_at]):
            raise ExportError(
                f"The dynamic {' and '.join(unchecked.values())} cannot be checked: at each other "
                "size that was tried, rounding alone changes the model's outputs.",
                "Export with trained weights, and give real examples of two sizes.",
            )
        return result

    def _verdict(self, checker: Checker, reference: Reference, suspect: bool) -> Verdict | None:
        """None for made-up inputs at which a mismatch says nothing about the graph."""
        case, extra = reference.case, reference.role is Role.EXTRA
        verdict = checker.attempt(case)
        if not verdict.failure or not verdict.ran:
            return verdict
        if reference.role is Role.GIVEN:
            return self._excuse_ties(checker, verdict)
        right = replace(verdict, failure="", save=False)
        if extra and checker.passes_in_fp32(case):
            return verdict if _overflows(checker.model, case) else right
        unstable = not suspect and self.references.is_unstable(case, verdict.case)
        if unstable and not extra and (fresh := self.references.with_fresh_values(case)):
            second = checker.attempt(fresh)
            if not (second.failure and self.references.is_unstable(fresh, second.case)):
                return second
        if not self._excuse_ties(checker, verdict).failure:
            return right
        return None if unstable else verdict

    def _excuse_ties(self, checker: Checker, failed: Verdict) -> Verdict:
        if not choices.find(checker.model, choices.TOP_K):
            return failed
        indices = self.references.top_k_indices(failed.case)
        made = choices.of_top_k(checker.model, indices, failed.case.inputs)
        return checker.excuse_ties(failed, made)

    def _remedy(self, checker: Checker, reference: Reference) -> str:
        if checker.passes_in_fp32(reference.case):
            return _NOT_FP16
        same_shapes = describe(reference.case) == describe(self.references.all[0].case)
        return _UNTRACEABLE if same_shapes else _BAKED_SIZE

    def _check_unused_inputs(self, draft: _Draft) -> None:
        """An input that the graph ignores must not matter to the model either."""
        graph = draft.model.graph
        used = {name for node in well_formed.nodes(graph) for name in node.input}
        for name in (
            set(self.references.flat.input_names) - used - {value.name for value in graph.output}
        ):
            if self.references.depends_on(name):
                cause = f"The model reads the input {name} in Python, which baked in its values."
                raise ExportError(
                    "\n  ".join([cause, *findings.described(draft.baked, ()).values()]),
                    "If they never change, supply them from a wrapping module instead.",
                )

    def _refusal(self, target: str, failures: dict[str, ExportError]) -> ExportError:
        """The error to raise; it names the oldest newer target that does work, if one does."""
        targets, errors = list(TARGETS), list(failures.values())
        for error in errors:
            blame.raise_if_ours(error)
        later: list[ExportError] = []
        for newer in targets[targets.index(target) + 1 :]:
            outcome = self._search(newer)
            if not outcome.graphs:
                later += outcome.errors.values()
            elif outcome.graphs[0].passes:
                cause = _cause(target, failures, advise=True)
                return ExportError(cause, f"It needs target={newer!r}, for which it exports.")
        cause = _cause(target, failures, advise=False)
        others = [error for error in later if not isinstance(error, TargetTooOld)]
        # A target that has the missing operation has just failed for another reason.
        if any(isinstance(error, TargetTooOld) for error in errors):
            cause += "\nNo newer target takes the model either"
            cause += f": {others[0].cause}" if others else "."
        remedies = (e.remedy for e in errors + others if not isinstance(e, TargetTooOld))
        return ExportError(cause, next(filter(None, remedies), _REWRITE))


def _cause(target: str, errors: dict[str, ExportError], advise: bool) -> str:
    """With `advise`, a missing operation comes with the target that has it."""
    lines = [f"The model cannot be exported for {target}."]
    for exporter, error in errors.items():
        cause = error.lacks if isinstance(error, TargetTooOld) and not advise else error.cause
        lines.append(f"{exporter} exporter: {cause}")
    return "\n  ".join(lines)


def _overflows(model: onnx.ModelProto, case: Case) -> bool:
    """Whether the graph gives NaN or an infinity in an output where PyTorch has none."""
    actual = run_model(model, case.inputs)
    finite = [name for name, array in case.outputs.items() if np.isfinite(array).all()]
    return not all(np.isfinite(actual[name]).all() for name in finite)
