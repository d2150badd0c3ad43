"""What PyTorch computes, at the user's examples and at inputs made from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from itertools import combinations
from typing import Iterable, Mapping, Sequence, cast

import numpy as np
import torch
from torch import Tensor

from trt_deform.comparison.compare import FP32_MOST, compare, compare_case
from trt_deform.errors import ExportError, InputError
from trt_deform.formats.examples import Case
from trt_deform_export.graph.analysis.inputs import InputGenerator
from trt_deform_export.graph.validation.checking import describe, has_nan
from trt_deform_export.patching import registry, swap, upcasting

from . import declared_sizes
from . import dynamic_axes as dynamic
from .declared_sizes import Narrowing
from .dynamic_axes import Domain, Sizes
from .flat_model import ExampleInputs, FlatModel
from .observer import ModelFailure, Observer

_Arrays = Mapping[str, np.ndarray]
_JITTERS = 3
# Each group of inputs that is tried with a batch size of its own costs up to one run.
_MAX_GROUPS = 16
_RANKINGS = ("topk", "sort", "argsort", "argmax", "argmin")
#: What FP32 sums in another order differ by.
_ROUNDING = 1e-6


class Role(Enum):
    GIVEN = "the user's: the graph must be right, and it is saved"
    SECOND = "made up, to be saved as the second shape"
    EXTRA = "made up, and only checked"


@dataclass(frozen=True)
class Reference:
    label: str
    role: Role
    case: Case
    #: Whether its dynamic sizes were made odd.
    odd: bool = False


class References:
    def __init__(
        self,
        flat: FlatModel,
        examples: Sequence[ExampleInputs],
        dynamic_axes: dynamic.DynamicAxes | None,
        second_inputs: ExampleInputs | None,
        narrowed: Narrowing,
    ) -> None:
        self.flat, self.observer = flat, Observer(flat.model, flat.call.hidden_tensors())
        self.all: list[Reference] = []
        try:
            first = self.run(flat.example, validate=True)
        except ExportError as error:
            # A result that is itself BF16 is no failure of the run.
            if error.__cause__ is None or not self.upcast():
                raise
            first = self.run(flat.example, validate=True)
        if self.observer.used:
            raise InputError(
                f"The model reads {', '.join(sorted(self.observer.used))}. A tensor inside such an "
                "object cannot be an input, so the graph would keep the example's values.",
                "In a wrapping module, take it as a tensor and make the object there.",
            )
        self._add("example 1", Role.GIVEN, first)
        self.replaced, assigned = self.observer.replaced, self.observer.assigned

        inputs = dict(zip(flat.input_names, flat.example))
        further = {f"example {number}": each for number, each in enumerate(examples, 2)}
        if second_inputs is not None:
            further["second_inputs"] = second_inputs
        given = {label: flat.tensors_of(each, label) for label, each in further.items()}
        self.axes = dynamic.normalise(dynamic_axes, inputs, flat.output_names)
        guessed = dynamic.guessed_batches(dynamic_axes, self.axes)
        for label, tensors in given.items():
            dynamic.admit(self.axes, guessed, inputs, dict(zip(inputs, tensors)), label)
        shapes = {name: array.shape for name, array in first.inputs.items()}
        domain = Domain(shapes, self.axes, narrowed.rules(self.axes, inputs))
        for label, tensors in {"the example": flat.example, **given}.items():
            declared_sizes.admit(domain, dict(zip(inputs, tensors)), label)
        for label, tensors in given.items():
            try:
                self._add(label, Role.GIVEN, self.run(tensors, validate=label == "second_inputs"))
            except ExportError as error:
                raise ExportError(f"At {label}: {error.cause}", error.remedy) from error

        arrays = {name: first.inputs[name] for name in inputs}
        broadcast = self._separate_batches(arrays, guessed)
        axes = {name: dict(named) for name, named in self.axes.items()}
        # A batch may have got a name of its own.
        self.domain = Domain(shapes, axes, narrowed.rules(axes, inputs))
        self._generator = InputGenerator(arrays, axes, self.domain.rules)
        if self.axes and second_inputs is None and self.unvaried(self.all):
            self._add_second_shape()
        self._add_extras()
        self._vary_every_axis()
        if assigned:
            self._refuse_state(assigned)
        for name in broadcast:
            self.axes[name][0] = f"{name}_0"
        self.axes.update(flat.extra_inputs.axes(self.axes))

    def run(self, inputs: Sequence[Tensor], validate: bool = False) -> Case:
        outputs = self.observer.run(self.flat, inputs, validate)
        named = {**dict(zip(self.flat.input_names, inputs)), **self.flat.extra_inputs.made}
        results = zip(self.flat.output_names, outputs)
        return Case(
            {name: _array(name, tensor) for name, tensor in named.items()},
            {name: _array(name, tensor).copy() for name, tensor in results},
        )

    def upcast(self) -> bool:
        """From now on, run in FP32 what the model has in half. False if that changes nothing."""
        if not self.observer.uses_half or "forward" in vars(self.flat):
            return False
        vars(self.flat)["forward"] = upcasting.in_fp32(self.flat.forward)
        # Validation may have dropped some.
        self.observer.sites[:] = registry.find_sites(self.flat.model)
        self.all[:] = [
            replace(each, case=self.run(self.tensors(each.case.inputs), validate=True))
            for each in self.all
        ]
        return True

    def tensors(self, arrays: _Arrays) -> list[Tensor]:
        """The model's own inputs among the arrays."""
        return [torch.from_numpy(arrays[name]) for name in self.flat.input_names]

    def top_k_indices(self, case: Case) -> list[np.ndarray]:
        """What each of the model's top-k calls chooses, in order."""
        with _Rankings() as rankings:
            self.run(self.tensors(case.inputs))
        return rankings.indices

    def depends_on(self, name: str) -> bool:
        """Whether other values of that input change the outputs at the example."""
        example, place = self.all[0].case, self.flat.input_names.index(name)
        inputs = self.tensors(example.inputs)
        inputs[place] = ~inputs[place] if inputs[place].dtype == torch.bool else inputs[place] + 1
        try:
            return not _agree(self.run(inputs).outputs, example.outputs, 1e-6)
        except ExportError:
            return True

    def is_unstable(self, case: Case, checked: Case) -> bool:
        """Whether rounding alone changes PyTorch's outputs here, as where top-k scores tie.

        `checked` is the same case from a verdict, which knows the rows whose order is free.
        """
        for seed in range(_JITTERS):
            with _Rankings(seed) as rankings:
                other = self._attempt(list(map(rankings.jitter, self.tensors(case.inputs))))
            if other is None:
                return True
            if not all(r.passed for r in compare_case(other.outputs, checked, FP32_MOST)):
                return True
        return False

    def with_fresh_values(self, case: Case) -> Case | None:
        """A made-up case at the same sizes, without the repeats that tie scores."""
        return self._attempt(self.tensors(self._generator.fresh(self.sizes(case))))

    def sizes(self, case: Case) -> Sizes:
        return self.domain.sizes_in(
            [size for array in case.inputs.values() for size in array.shape]
        )

    def unvaried(self, references: Iterable[Reference]) -> dict[str, str]:
        """The axes that may vary, but have one size in all those; each with a name for messages."""
        runs = [self.sizes(each.case) for each in references]
        return {
            label: f"axis {axis} of {name}"
            for name, labels in self.domain.axes.items()
            for axis, label in labels.items()
            if len({run[label] for run in runs}) < min(2, self.domain.count([label]))
        }

    def add_witness(self, candidates: Iterable[Sizes]) -> Reference | None:
        """Check also at the first of these sizes that the model takes."""
        known = [self.sizes(each.case) for each in self.all]
        new = (sizes for sizes in candidates if sizes not in known)
        return self.all[-1] if self._add_first("fresh values at another size", new) else None

    def warnings(self) -> list[str]:
        """For the outputs that a wrong graph could match as well."""
        found = []
        given = [each.case.outputs for each in self.all if each.role is Role.GIVEN]
        for name in self.flat.output_names:
            values = [outputs[name] for outputs in given if outputs[name].size]
            first = values[0].flat[0] if values else None
            lone = sum(array.size for array in values) == 1 and first != 0
            if first is None:
                state = "is empty"
            elif not lone and all((array == first).all() for array in values):
                state = f"is {first} throughout"
            elif self._ignores_inputs(name):
                state = "is the same at other input values as"
            else:
                continue
            found.append(
                f"The output {name} {state} at the example, so checking it proves little. "
                "Export with trained weights and a real input."
            )
        return found

    def _ignores_inputs(self, name: str) -> bool:
        """Only if no output moves: beside others, a fixed one may be a table of anchors."""
        first, *others = (each.case for each in self.all)
        changed = [case for case in others if not _same(case.inputs, first.inputs)]
        real = first.outputs[name].dtype.kind == "f"
        return real and bool(changed) and all(_same(c.outputs, first.outputs) for c in changed)

    def _add(self, name: str, role: Role, case: Case, odd: bool = False) -> None:
        self.all.append(Reference(f"{name} ({describe(case)})", role, case, odd))

    def _attempt(self, inputs: Sequence[Tensor]) -> Case | None:
        """None for made-up inputs that the model does not take."""
        try:
            case = self.run(inputs)
        except ExportError:
            return None
        return None if has_nan(case) else case

    def _add_second_shape(self) -> None:
        failures, ran = [], False
        for sizes in self._generator.larger():
            try:
                case = self.run(self.tensors(self._generator.at(sizes)), validate=True)
            except ModelFailure as failure:
                failures.append(failure)
                continue
            ran = True
            if not has_nan(case):
                return self._add("the second shape", Role.SECOND, case)
        if not ran:
            raise ExportError(
                f"The dynamic axes cannot be checked. {failures[0].cause}",
                "Leave out of dynamic_axes what the model cannot vary, or pass second_inputs.",
            ) from failures[0]

    def _add_first(self, name: str, candidates: Iterable[Sizes], odd: bool = False) -> bool:
        for sizes in candidates:
            inputs = self.tensors(self._generator.fresh(sizes))
            same = all(map(torch.equal, inputs, self.flat.example))
            if not same and (case := self._attempt(inputs)):
                self._add(name, Role.EXTRA, case, odd)
                return True
        return False

    def _add_extras(self) -> None:
        sizes = self._generator.odd() if self.axes else ()
        odd = self._add_first("fresh values at an odd size", sizes, odd=True)
        turned = self._add_first("fresh values in another shape", self._generator.turned())
        if not (odd or turned):
            self._add_first("fresh values", [{}])

    def _vary_every_axis(self) -> None:
        """Nothing shows what is baked in along an axis that never moved."""
        for label, axis in self.unvaried(self.all).items():
            if not self._add_first("fresh values at another size", self._generator.moved(label)):
                raise ExportError(
                    f"The dynamic {axis} cannot be checked: the model fails or gives NaN at each "
                    "other size that was tried.",
                    "Leave it out of dynamic_axes, or pass second_inputs that differ along it.",
                )

    def _refuse_state(self, assigned: Sequence[str]) -> None:
        """A model that assigns to its layers may only be caching. If not, a later call differs."""

        def after_another_call(*inputs: Tensor) -> Sequence[Tensor]:
            self.flat(*(tensor.clone() for tensor in self.tensors(self._generator.fresh({}))))
            return cast("Sequence[Tensor]", self.flat(*inputs))

        try:
            outputs = self.observer.run(after_another_call, self.flat.example, False)
        except ModelFailure:  # it runs only once, or only on the user's values
            return
        later = {name: _array(name, x) for name, x in zip(self.flat.output_names, outputs)}
        if not _agree(later, self.all[0].case.outputs, FP32_MOST):
            raise ExportError(
                f"The model keeps state between calls, in {', '.join(assigned[:5])}: after another "
                "call it gives other outputs. The graph would compute only the first call.",
                "In a wrapping module, set the state from an input and return it as an output, "
                "or reset it before each call.",
            )

    def _separate_batches(self, inputs: _Arrays, guessed: list[str]) -> list[str]:
        """Unnamed first axes are one batch only where the model needs them equal.

        Returns the inputs that must be as large as that batch, or else 1.
        """
        tied = [name for name in guessed if self.axes[name][0] == dynamic.BATCH]
        shared = [name for name, labels in self.axes.items() if labels.get(0) == dynamic.BATCH]

        def runs(group: Sequence[str], size: int) -> bool:
            axes = {name: dict(labels) for name, labels in self.axes.items()}
            for name in group:
                axes[name][0] = ""
            made = InputGenerator(inputs, axes).at({dynamic.BATCH: 2, "": size})
            return self._attempt(self.tensors(made)) is not None

        if len(shared) < 2:
            return []
        groups = [g for count in range(len(shared) // 2) for g in combinations(tied, count + 1)]
        for group in groups[:_MAX_GROUPS]:
            if set(group) < set(shared) and runs(group, 3):
                for name in group:
                    self.axes[name][0] = f"{group[0]}_0"
                    shared.remove(name)
        return [name for name in tied if name in shared and len(shared) > 1 and runs([name], 1)]


class _Rankings(swap.TorchCalls):
    """Records each top-k's indices. With a `seed`, it ranks scores as other rounding might."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(self._call)
        self.indices: list[np.ndarray] = []
        self._random = None if seed is None else torch.Generator().manual_seed(seed)

    def jitter(self, tensor: Tensor, floor: float = 0) -> Tensor:
        """Add a rounding error. With a `floor`, to zeros and other whole numbers too."""
        if self._random is None or not tensor.is_floating_point():
            return tensor
        noise = _ROUNDING * torch.randn(tensor.shape, generator=self._random)
        if floor:
            return tensor * (1 + noise) + floor * noise
        return torch.where(tensor == tensor.round(), tensor, tensor * (1 + noise))  # spares masks

    def _call(self, func: swap.Call, /, *args: object, **kwargs: object) -> object:
        name = getattr(func, "__name__", "")
        if name in _RANKINGS and args and isinstance(args[0], Tensor):
            args = (self.jitter(args[0], floor=1e-6), *args[1:])
        result = func(*args, **kwargs)
        if name == "topk":
            self.indices.append(result[1].numpy().copy())
        return result


def _array(name: str, tensor: Tensor) -> np.ndarray:
    try:
        return tensor.detach().numpy()
    except TypeError as error:
        raise ExportError(
            f"The tensor {name} cannot be an engine's input or output: {error}",
            "Convert it to a dense FP32 tensor in a wrapping module.",
        ) from None


def _agree(actual: _Arrays, expected: _Arrays, tolerance: float) -> bool:
    return all(result.passed for result in compare(actual, expected, tolerance))


def _same(one: _Arrays, other: _Arrays) -> bool:
    return all(np.array_equal(one[name], other[name]) for name in one)
