"""Runs the unedited model eagerly, for reference outputs and to validate each replacement."""

from __future__ import annotations

import re
import warnings
from contextlib import ExitStack
from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trt_deform.errors import Error, ExportError, raise_if_exhausted
from trt_deform.operators.limits import LimitError
from trt_deform_export.ops import emit
from trt_deform_export.patching import convolutions, registry, swap, upcasting
from trt_deform_export.patching.registry import Site

from . import blame
from .view_writes import tensors_in

DEFORMABLE = re.compile(r"deform(able)?_?(attn|attention|conv)|^dcn", re.IGNORECASE)
_SAMPLERS = ("grid_sample", "gather")
_REGISTER = "Give trt_deform_export.register a replacement for it; docs/export.md shows how."
#: Rounding stays far below this, and any change of meaning far above.
_TOLERANCE = 1e-3


class Observer:
    """`hidden` has the ids of tensors that the model must not use, and their names."""

    def __init__(self, model: nn.Module, hidden: Mapping[int, str]) -> None:
        self.model, self._hidden = model, hidden
        #: The names of those that it has used.
        self.used: set[str] = set()
        self.sites = registry.find_sites(model)
        #: The layers that made each site's calls in the last run, by the site's name.
        self.replaced: dict[str, list[str]] = {}
        #: Whether the model has made or used a tensor in FP16 or BF16.
        self.uses_half = False
        #: The attributes that the model's layers assigned in the last run.
        self.assigned: list[str] = []
        #: Each module that is running, with the counts of operators and samples at its start.
        self._stack: list[tuple[str, int, int]] = []
        self._samples = 0
        self._inside_site = self._validate = False

    def run(
        self, call: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], validate: bool
    ) -> Sequence[Tensor]:
        """`validate` compares each replacement with its original, and drops it if it differs."""
        while True:
            try:
                return self._run(call, inputs, validate)
            except ExportError:
                if not any(site.tentative and not site.variants for site in self.sites):
                    raise
                self.sites[:] = [site for site in self.sites if site.variants]

    def _run(
        self, call: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], validate: bool
    ) -> Sequence[Tensor]:
        self.replaced, self._stack, self._validate = {}, [], validate
        with swap.attributes_kept(self.model), warnings.catch_warnings(), ExitStack() as stack:
            warnings.simplefilter("ignore")
            for name, module in self.model.named_modules():
                for hook in self._watch(name, module):
                    stack.callback(hook.remove)
            stack.enter_context(registry.swapped(self.model, self.sites, self._call))
            before = _attributes(self.model)
            try:
                with upcasting.without_autocast(), swap.TorchCalls(self._see), torch.no_grad():
                    outputs = call(*(tensor.clone() for tensor in inputs))
                after = _attributes(self.model).items()
                self.assigned = [name for name, value in after if before.get(name) is not value]
                return outputs
            except Error as error:
                raise_if_exhausted(error)
                if not self._stack:  # not from the model
                    raise
                raise self._refusal(error, blame.described(error), error.remedy) from error
            except Exception as error:
                raise_if_exhausted(error)
                shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
                if convolutions.refusal_by_name(self._kind()) and _lacks_extension(error):
                    raise self._refusal(error, blame.described(error), "") from error
                raise ModelFailure(
                    f"The model does not run on a CPU with inputs {shapes}. In {self._where()}: "
                    f"{blame.described(error)}",
                    f"Check the example inputs. If that layer needs a GPU: {_REGISTER}",
                ) from error

    def _see(self, func: swap.Call, /, *args: object, **kwargs: object) -> object:
        self._samples += getattr(func, "__name__", "") in _SAMPLERS
        for tensor in tensors_in([*args, *kwargs.values()] if self._hidden else ()):
            if id(tensor) in self._hidden:
                self.used.add(self._hidden[id(tensor)])
        self.uses_half |= any(torch.is_tensor(a) and a.dtype in upcasting.HALF_TYPES for a in args)
        return func(*args, **kwargs)

    def _refusal(self, error: Exception, cause: str, remedy: str) -> ExportError:
        named = convolutions.refusal_by_name(f"{self._kind()} {str(error).partition(' ')[0]}")
        if named and named.cause not in cause:
            cause, remedy = f"{named.cause} {cause}", f"{named.remedy} {remedy}".strip()
        return ExportError(f"In {self._where()}: {cause}", remedy)

    def _kind(self) -> str:
        return self._where().rpartition(" ")[2]

    def _where(self) -> str:
        return self._stack[-1][0] if self._stack else type(self.model).__name__

    def _watch(self, name: str, module: nn.Module) -> list[RemovableHandle]:
        kind = type(module).__name__
        label = f"{name} ({kind})" if name else kind

        def enter(*_: object) -> None:
            self._stack.append((label, emit.calls.get(), self._samples))

        def leave(*_: object) -> None:
            operators, samples = self._stack[-1][1:]
            if registry.is_left_alone(module):
                self._samples = samples
            unconverted = self._samples > samples and emit.calls.get() == operators
            if unconverted and not self._inside_site and DEFORMABLE.search(kind):
                raise ExportError(
                    "this deformable layer samples in a way that export does not know.",
                    f"{_REGISTER} To keep it as standard ONNX, call register({kind}, None); "
                    "`trt-deform rewrite` may then convert its GridSample nodes.",
                )
            self._stack.pop()

        return [module.register_forward_pre_hook(enter), module.register_forward_hook(leave)]

    def _call(self, site: Site, original: swap.Call, *args: object, **kwargs: object) -> object:
        if self._inside_site:  # reached from another site, which answers for it
            return (original if site.runnable else site.variants[0])(*args, **kwargs)
        self.replaced.setdefault(site.name, []).append(self._where())
        self._inside_site = True
        try:
            if not site.runnable:
                result = site.variants[0](*args, **kwargs)
                expected = (
                    _if_it_runs(original, args, kwargs) if site.copy and self._validate else None
                )
                if expected is None:
                    return result
                attempts = [result]
            elif not self._validate:
                emit.calls.set(emit.calls.get() + 1)
                return original(*args, **kwargs)
            else:
                attempts = [_attempt(v, args, kwargs, site.tentative) for v in site.variants]
                expected = original(*args, **kwargs)
            mismatches = [_mismatch(attempt, expected) for attempt in attempts]
            for noisy in site.perturbed(args, kwargs) if isinstance(expected, Tensor) else ():
                wanted = _if_it_runs(original, *noisy)
                mismatches = [
                    mismatch or _perturbed_mismatch(_attempt(variant, *noisy, True), wanted)
                    for variant, mismatch in zip(site.variants, mismatches)
                ]
        finally:
            self._inside_site = False
        site.variants = [
            variant for variant, mismatch in zip(site.variants, mismatches) if not mismatch
        ]
        if site.tentative and not isinstance(expected, Tensor):
            site.variants = []
        if not site.variants:
            raise ExportError(
                f"{site.name} does not compute what its replacement does: {mismatches[0]}",
                _REGISTER,
            )
        return expected


class ModelFailure(ExportError):
    """The model's own code raised."""


def _attributes(model: nn.Module) -> dict[str, object]:
    """Those of every layer, and the entries of those that are dicts, as buffers are."""
    found = {}
    for layer, module in model.named_modules():
        for attribute, value in vars(module).items():
            name = f"{layer}.{attribute}".lstrip(".")
            found[name] = value
            for key, entry in value.items() if type(value) is dict else ():
                found[f"{name}[{key!r}]"] = entry
    return found


def _attempt(variant: swap.Call, args: swap.Args, kwargs: swap.Kwargs, tentative: bool) -> object:
    try:
        return variant(*args, **kwargs)
    except Exception as error:
        raise_if_exhausted(error)
        # Past a limit, no other variant would fit the kernel either.
        differs = isinstance(error, (Error, RuntimeError)) and not isinstance(error, LimitError)
        if differs or tentative:
            return error
        raise


def _if_it_runs(original: swap.Call, args: swap.Args, kwargs: swap.Kwargs) -> object:
    """None if it needs its extension, or a GPU."""
    result = _attempt(original, args, kwargs, tentative=True)
    return None if isinstance(result, Exception) else result


def _lacks_extension(error: Exception) -> bool:
    missing = isinstance(error, (NotImplementedError, NameError, ImportError, AssertionError))
    return missing or bool(re.search("cuda|cpu", str(error), re.IGNORECASE))


def _perturbed_mismatch(actual: object, expected: object) -> str:
    mismatch = "" if expected is None else _mismatch(actual, expected)
    return mismatch and f"at larger values than the example's, {mismatch}"


def _mismatch(actual: object, expected: object) -> str:
    if isinstance(actual, Exception):
        return getattr(actual, "cause", str(actual))
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return ""  # left to the check of the whole graph
    if actual.shape != expected.shape:
        return f"the shapes are {list(expected.shape)} and {list(actual.shape)}."
    finite = expected.isfinite()  # where an original gives NaN, the plugins add nothing
    error, scale = (actual - expected)[finite].norm(), expected[finite].norm()
    return "" if error <= _TOLERANCE * scale else f"the relative error is {error / scale:.2g}."
