"""Tries torch's exporters in turn until one gives a graph that computes what the model does."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Iterable, Mapping, Sequence

import onnx
import torch
from torch import Tensor

from trt_deform.compare import compare
from trt_deform.errors import ExportError
from trt_deform.examples import Case

from . import axes as dynamic
from . import check, graph
from .capture import capture
from .graph.checking import Verdict
from .probe import ModelFailure, Probe
from .wrapper import FlatModel


@dataclass
class Result:
    model: onnx.ModelProto
    exporter: str
    verdicts: list[Verdict]
    warnings: list[str]


class Unconvertible(Exception):
    """No exporter gave a correct graph. It holds each one's error."""

    def __init__(self, errors: dict[str, ExportError]) -> None:
        self.errors = errors


class Conversion:
    """A model with its reference outputs, ready to be converted for any target."""

    def __init__(
        self,
        flat: FlatModel,
        examples: Sequence[Any],
        dynamic_axes: Mapping[str, Any] | None,
        second_inputs: Any,
        fp16: bool,
        exporters: Sequence[str],
    ) -> None:
        self.flat, self.fp16, self.exporters = flat, fp16, exporters
        self.probe = Probe(flat.model)
        self.cases = [self._run(flat.example)]
        self.replaced = self.probe.replaced

        inputs = dict(zip(flat.input_names, flat.example))
        self.axes = dynamic.normalise(dynamic_axes, inputs, flat.output_names)
        for example in examples:
            further = FlatModel(flat.model, example, flat.input_names, None)
            self.cases.append(self._run(further.example))
        self.given = len(self.cases)
        if second_inputs is not None:
            second = FlatModel(flat.model, second_inputs, flat.input_names, None)
            self.cases.append(self._run(second.example))
        elif self.axes:
            self.cases.append(self._run_any(dynamic.other_inputs(inputs, self.axes)))
        self.axes.update(flat.text_masks.axes(self.axes))

    def _run(self, inputs: Sequence[Tensor]) -> Case:
        outputs = self.probe.run(self.flat, inputs)
        named = {**dict(zip(self.flat.input_names, inputs)), **self.flat.text_masks.made}
        return Case(
            {name: tensor.numpy() for name, tensor in named.items()},
            {
                name: out.detach().numpy().copy()
                for name, out in zip(self.flat.output_names, outputs)
            },
        )

    def _run_any(self, candidates: Iterable[Sequence[Tensor]]) -> Case:
        failures = []
        for inputs in candidates:
            try:
                return self._run(inputs)
            except ModelFailure as failure:
                failures.append(failure)
        raise ExportError(
            f"The dynamic axes cannot be checked. {failures[0].cause}",
            "Leave out of dynamic_axes what the model cannot vary, or pass second_inputs.",
        ) from failures[0]

    def convert(self, target: str) -> Result:
        errors = {}
        for exporter in self.exporters:
            # Dynamo takes a size of 1 for a constant; the second shape has none on a dynamic axis.
            case = self.cases[-1 if exporter == "dynamo" else 0]
            inputs = {name: torch.from_numpy(array) for name, array in case.inputs.items()}
            opset = graph.TARGETS[target].opset
            try:
                model = capture(self.flat, self.probe.sites, inputs, self.axes, opset, exporter)
                check.check_structure(model)
                self._check_unused_inputs(model)
                names = [value.name for value in model.graph.input]
                feeds = [{name: case.inputs[name] for name in names} for case in self.cases]
                exact = lru_cache(partial(graph.prepare, model, target, False, feeds))
                model = graph.prepare(model, target, self.fp16, feeds)
                check.check_structure(model)
                verdicts = []
                for index, case in enumerate(self.cases):
                    verdicts.append(check.judge(model, case, exact if self.fp16 else None))
                    if failure := verdicts[-1].failure:
                        given = index < self.given
                        remedy = check.FP16 if self.fp16 else check.UNTRACEABLE
                        raise ExportError(
                            f"At {f'example {index + 1}' if given else 'the second shape'} "
                            f"({check.describe(case)}), it differs from PyTorch: {failure}",
                            remedy if given else check.FROZEN,
                        )
                return Result(model, exporter, verdicts, [v.warning for v in verdicts if v.warning])
            except ExportError as error:
                errors[exporter] = error
        raise Unconvertible(errors)

    def _check_unused_inputs(self, model: onnx.ModelProto) -> None:
        """An input that the graph ignores must not matter to the model either."""
        example = self.cases[0]
        for name in set(self.flat.input_names) - check.used_tensors(model.graph):
            inputs = {key: torch.from_numpy(example.inputs[key]) for key in self.flat.input_names}
            tensor = inputs[name]
            inputs[name] = ~tensor if tensor.dtype == torch.bool else tensor + 1
            try:
                outputs = self._run(list(inputs.values())).outputs
                matters = not all(r.passed for r in compare(outputs, example.outputs, 1e-6))
            except ExportError:
                matters = True
            if matters:
                raise ExportError(
                    f"The model reads the input {name} in Python, which froze its values.",
                    "If they never change, supply them from a wrapping module instead.",
                )

    def refusal(self, target: str, failure: Unconvertible) -> ExportError:
        """The error to raise; it names the oldest newer target that does work, if one does."""
        reasons = "".join(
            f"\n  {exporter} exporter: {error.cause}" for exporter, error in failure.errors.items()
        )
        cause = f"The model cannot be exported for {target}.{reasons}"
        targets = list(graph.TARGETS)
        for newer in targets[targets.index(target) + 1 :]:
            try:
                self.convert(newer)
            except Unconvertible:
                continue
            return ExportError(cause, f"It needs target={newer!r}, for which it exports.")
        remedies = [error.remedy for error in failure.errors.values() if error.remedy]
        return ExportError(cause, remedies[0] if remedies else "Restate the operation named above.")
