"""Finds the deformable calls that a model can reach, and patches in their replacements."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import ModuleType
from typing import TYPE_CHECKING, AbstractSet, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.utils import _pytree as pytree

from trt_deform.errors import ExportError, InputError
from trt_deform_export import models

from . import catalog, convolutions, swap
from .autograd_functions import function_classes
from .extensions import in_python_alone
from .introspection import classes, source_namespaces

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

Replacement = swap.Call
#: A function, a module's or an autograd Function's class, or one of torch's operators.
Swappable = swap.Call

_REGISTERED: dict[Swappable, tuple[Replacement | None, bool]] = {}
#: The deviations of the noise: enough to cross a normalised border, and one that is in pixels.
_SPREADS = (0.5, 16.0)


def register(target: Swappable, replacement: Replacement | None, *, check: bool = True) -> None:
    """Have `export` call `replacement` wherever a model calls `target`.

    Args:
        target: a Python function, an `nn.Module` class or a `torch.autograd.Function` class.
        replacement: takes the same arguments (for a module, `self` first; for a Function, those of
            `apply`) and computes the same with `trt_deform_export.functional`. None leaves the
            target as it is, to be exported as standard ONNX.
        check: compare the two on the example. Pass False if the target cannot run on a CPU.
            A Function is never run.

    Example:
        >>> register(MyDeformConv, lambda self, x: deform_conv(x, self.offset(x), self.weight))
    """
    is_class = inspect.isclass(target) and issubclass(target, (nn.Module, Function))
    if not (is_class or inspect.isfunction(target)):
        raise InputError(
            f"Cannot register {target!r}.",
            "Pass a Python function, an nn.Module class or a torch.autograd.Function class.",
        )
    if replacement is not None and not callable(replacement):
        raise InputError(f"The replacement must be callable or None, got {replacement!r}.")
    _REGISTERED[target] = replacement, check


def is_left_alone(module: nn.Module) -> bool:
    return any(
        replacement is None and inspect.isclass(target) and isinstance(module, target)
        for target, (replacement, _) in _REGISTERED.items()
    )


@dataclass
class Site:
    """One function or class to replace."""

    name: str
    target: Swappable
    #: The replacements that may still be right; the first is used.
    variants: list[Replacement]
    #: Whether the original can run here, to be compared with.
    runnable: bool
    #: Whether it is a Function that is known by its name alone. If it does run, it is compared.
    copy: bool = False
    #: Whether that comparison must be stopped before it enters a compiled extension.
    guarded: bool = False
    #: Whether it has options that its replacements ignore. If they differ, it is no site.
    tentative: bool = False
    #: For a Function, the namespaces that may hold its `apply`.
    holders: Sequence[swap.Namespace] = ()
    #: The options with which it was compared on perturbed arguments. None if it is trusted.
    tried: set[str] | None = None

    def perturbed(
        self, args: swap.Args, kwargs: swap.Kwargs
    ) -> Iterator[tuple[swap.Args, swap.Kwargs]]:
        """The call with noise on its floats. Nothing, if it has been tried with these options.

        A copy that clamps its offsets, or repeats the map's border, equals the known function for
        as long as the offsets are small and the points lie inside.
        """
        leaves, structure = pytree.tree_flatten((args, kwargs))
        options = repr([leaf for leaf in leaves if isinstance(leaf, (int, float, str, type(None)))])
        if self.tried is None or options in self.tried:
            return
        self.tried.add(options)
        generator = torch.Generator().manual_seed(0)
        for spread in _SPREADS:
            noisy = [
                leaf + spread * torch.randn(leaf.shape, generator=generator)
                if isinstance(leaf, Tensor) and leaf.dtype == torch.float32
                else leaf
                for leaf in leaves
            ]
            yield pytree.tree_unflatten(noisy, structure)


def find_sites(model: nn.Module) -> list[Site]:
    sites: dict[Swappable | str, Site] = {}
    replacements = dict(catalog.REPLACEMENTS)
    for name, added in models.replacements():
        replacements[name] = [*replacements.get(name, ()), added]
    for name, target in _candidates(model, replacements.keys()):
        forward = target.forward if _is_function_class(target) else target
        known = replacements.get(name, ())
        # Only an original that runs can show that an unknown option changes nothing.
        unknown = [_unknown_options(forward, new) for new in known if forward is target]
        fewest: list[str] = min(unknown, key=len, default=[])
        variants = [_adapter(forward, target, new, fewest) for new in known]
        copy = forward is not target
        if copy and not any(variants) and convolutions.is_copy(name):
            variants = [_adapter(forward, target, convolutions.extension_conv)]
        if matching := [variant for variant in variants if variant]:
            label = f"{target.__module__}.{name}"
            sites[target] = Site(
                label, target, matching, not copy, copy, copy and bool(known), bool(fewest)
            )
            sites[target].tried = None if label.startswith("torchvision.") else set()

    operator = getattr(torch.ops.torchvision, "deform_conv2d", None)
    if operator is not None:
        name = "torch.ops.torchvision.deform_conv2d"
        sites[name] = Site(name, operator, [catalog.torchvision_operator], True)

    for owner, (replacement, check) in _REGISTERED.items():
        # A module with a forward of its own is keyed by that, so as to override the catalog.
        is_module = inspect.isclass(owner) and issubclass(owner, nn.Module)
        target = vars(owner).get("forward", owner) if is_module else owner
        if replacement is not None:
            name = f"{owner.__module__}.{owner.__qualname__}"
            runnable = check and not _is_function_class(target)
            sites[target] = Site(name, target, [replacement], runnable)
        else:
            sites.pop(target, None)
    functions = [site for site in sites.values() if _is_function_class(site.target)]
    holders = _holders_of_apply(model) if functions else []
    for site in functions:
        site.holders = holders
    return list(sites.values())


def swapped(model: nn.Module, sites: list[Site], handler: swap.Handler) -> swap.Patch:
    """Send each site's calls to handler(site, original, *args, **kwargs)."""
    swaps = (_swap(site, partial(handler, site)) for site in sites)
    return swap.applied(chain(models.run_patches(model), swaps, catalog.patches(model)))


def _swap(site: Site, handler: swap.Handler) -> swap.Patch:
    target = site.target
    handler = partial(_without_its_extension, handler) if site.guarded else handler
    if inspect.isfunction(target):
        return swap.function(target, handler)
    if hasattr(target, "_op"):  # an operator
        return swap.member(target, "_op", handler)
    if not _is_function_class(target):  # a module that inherits its forward
        return swap.member(target, "forward", handler)
    if _is_called_as_instance(target):
        return swap.member(target, "__call__", handler)
    holders = [*site.holders, inspect.unwrap(target.forward).__globals__]
    return swap.applied(swap.autograd_function(target, handler, holders))


def _without_its_extension(
    handler: swap.Handler, original: swap.Call, *args: object, **kwargs: object
) -> object:
    return handler(partial(in_python_alone, original), *args, **kwargs)


def _namespaces(model: nn.Module) -> list[swap.Namespace]:
    # object's own lookup does not wake lazily loaded modules.
    loaded = [
        object.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if issubclass(type(module), ModuleType)
    ]
    return loaded + source_namespaces(model)


def _holders_of_apply(model: nn.Module) -> list[swap.Namespace]:
    method = type(Function.apply)
    return [
        namespace
        for namespace in (*_namespaces(model), *map(vars, model.modules()))
        if any(type(v) is method and v.__name__ == "apply" for v in list(namespace.values()))
    ]


def _candidates(model: nn.Module, names: AbstractSet[str]) -> Iterator[tuple[str, Swappable]]:
    """Everything loaded that has one of these names."""
    for namespace in _namespaces(model):
        for name in names & namespace.keys():
            if inspect.isfunction(namespace[name]):
                yield name, namespace[name]
    for kind in classes(model):
        for method, member in vars(kind).items():
            name = f"{kind.__name__}.{method}"
            if name in names and inspect.isfunction(member):
                yield name, member
    for kind in function_classes():
        if kind.__name__ in names or convolutions.is_copy(kind.__name__):
            yield kind.__name__, kind


def _unknown_options(forward: swap.Call, replacement: Replacement) -> list[str]:
    """The original's optional parameters that `replacement` lacks."""
    known = inspect.signature(replacement).parameters
    parameters = inspect.signature(forward).parameters.values()
    return [p.name for p in parameters if p.default is not p.empty and p.name not in known]


def _adapter(
    forward: swap.Call, target: Swappable, replacement: Replacement, ignored: Sequence[str] = ()
) -> Replacement | None:
    """`replacement` behind the original's signature, if it has the parameters not `ignored`."""
    parameters = list(inspect.signature(forward).parameters.values())
    if _is_function_class(target) and not _is_called_as_instance(target):
        del parameters[: swap.takes_context(target)]
    names = [parameter.name for parameter in parameters if parameter.name not in ignored]
    try:
        inspect.signature(replacement).bind(**dict.fromkeys(names))
    except TypeError:
        return None
    signature = inspect.Signature(parameters)

    def call(*args: object, **kwargs: object) -> object:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        for name in ignored:  # a tensor may matter on other inputs than the example
            if swap.has_tensor(arguments.arguments[name]):
                raise ExportError(f"The parameter {name!r} is not known.")
        return replacement(**{name: arguments.arguments[name] for name in names})

    return call


def _is_function_class(target: Swappable) -> TypeGuard[type[Function]]:
    return inspect.isclass(target) and issubclass(target, Function)


def _is_called_as_instance(target: type[Function]) -> bool:
    """Whether it is in the style from before PyTorch 1.3: `Function(options)(tensors)`."""
    return inspect.isfunction(inspect.getattr_static(target, "forward")) and (
        "__init__" in vars(target)
    )
