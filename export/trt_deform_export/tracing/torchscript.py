"""Plain modules in place of a model's TorchScript, which neither exporter takes inside a model.

Where the class that was scripted is known, its Python is exported, so that its deformable calls
are replaced and its lists and loops unrolled. Otherwise its compiled graph is. The reference
outputs are always the TorchScript's own.
"""

from __future__ import annotations

import inspect
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils import _pytree as pytree

from trt_deform.errors import Error, ExportError, raise_if_exhausted
from trt_deform_export.ops.emit import is_captured, untraced
from trt_deform_export.patching import swap

from .observer import DEFORMABLE

_COMPILED: ContextVar[bool] = ContextVar("compiled", default=False)


@contextmanager
def unscripted(model: nn.Module) -> Iterator[nn.Module]:
    with ExitStack() as stack:
        for module in list(model.modules()):
            if not isinstance(module, ScriptModule):
                for name, child in module._modules.items():
                    if isinstance(child, ScriptModule):
                        stack.enter_context(swap.item(module._modules, name, _plain(child)))
            elif getattr(module, "training", False):  # a frozen one has no mode
                stack.callback(setattr, module, "training", True)
                module.training = False
        yield _plain(model) if isinstance(model, ScriptModule) else model


def has_python(model: nn.Module) -> bool:
    """Whether `compiled` makes a difference to a model from `unscripted`."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return any(isinstance(each, _Method) and each.python for each in forwards)


@contextmanager
def compiled(wanted: bool) -> Iterator[None]:
    """Export the compiled graphs, which keep the branches that a trace of Python bakes in."""
    token = _COMPILED.set(wanted)
    try:
        yield
    finally:
        _COMPILED.reset(token)


def _plain(script: Any, is_inner: bool = False) -> nn.Module:
    known = getattr(script, "_concrete_type", None)
    plain = object.__new__(kind := _python_class(script, known and known.py_class))
    nn.Module.__init__(plain)
    plain._parameters.update(script._parameters.items())
    plain._buffers.update(script._buffers.items())
    if known:
        names = known.get_attributes().keys() - {*plain._parameters, *plain._buffers}
        vars(plain).update(known.get_constants(), **{n: getattr(script, n) for n in names})
    methods = script._c._method_names()
    for name, child in script._modules.items():
        plain._modules[name] = _plain(child, is_inner or "forward" in methods)
    for name in methods:
        if getattr(kind, name, nn.Module.forward) is nn.Module.forward:
            vars(plain)[name] = _Method(script, name, None)
        elif name == "forward" and not is_inner:
            plain.forward = _Method(script, name, plain.forward)
    return plain


def _python_class(script: Any, kind: Any) -> type[nn.Module]:
    """For what was traced or loaded, a class with the name alone."""
    if kind is None or isinstance(script, torch.jit.TracedModule):
        return type(script.original_name, (nn.Module,), {})
    if not issubclass(kind, ScriptModule):
        return kind
    bases = [base for base in kind.__mro__[::-1] if base not in ScriptModule.__mro__]
    members = {name: member for base in bases for name, member in vars(base).items()}
    members.update((name, stub.original_method) for name, stub in kind._methods.items())
    return type(kind.__name__, (nn.Module,), members)


class _Method:
    """A method of a ScriptModule, with the Python that it was compiled from, if that is known."""

    def __init__(self, script: Any, name: str, python: swap.Call | None) -> None:
        self.script, self.name, self.python = script, name, python
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        self.__signature__ = inspect.Signature(
            [
                inspect.Parameter(
                    each.name.replace(".", "_"),
                    kind,
                    default=each.default_value if each.has_default_value() else empty,
                )
                for each in script._c._get_method(name).schema.arguments[1:]
            ]
        )

    def __call__(self, *args: object, **kwargs: object) -> object:
        given = self.__signature__.bind(*args, **kwargs)
        given.apply_defaults()
        if is_captured() and self.python and not _COMPILED.get():
            return self.python(*given.args)
        if torch.jit.is_tracing():
            return self._function(*given.args)
        if is_captured():
            raise ExportError(
                f"Dynamo cannot read {self.script.original_name}, which is compiled TorchScript.",
                "Use the tracing exporter.",
            )
        if self.python:
            try:  # for the deformable calls in it to be seen and checked
                self.python(*pytree.tree_map_only(Tensor, Tensor.clone, given.args))
            except Error:
                raise
            except Exception as error:  # it reads what scripting did not keep
                raise_if_exhausted(error)
                self.python = None
        if not self.python:
            self._refuse_deformable()
        hooked = self.script if self.name == "forward" else getattr(self.script, self.name)
        with torch.jit.optimized_execution(False), torch._C.DisableTorchFunction():
            return hooked(*given.args)

    @cached_property
    def _function(self) -> swap.Call:
        """With its weights as constants. A trace calls it by a pointer, so it must be kept."""
        self._refuse_deformable()
        with untraced():
            frozen = torch._C._freeze_module(self.script._c, [self.name])
        graph = frozen._get_method(self.name).graph.copy()
        if next(graph.inputs()).uses():
            raise ExportError(
                f"The TorchScript of {self.script.original_name} keeps state between calls.",
                "Export a wrapper that takes and returns that state.",
            )
        graph.eraseInput(0)
        return torch._C._create_function_from_graph(self.name, graph)

    def _refuse_deformable(self) -> None:
        code = str(self.script._c._get_method(self.name).inlined_graph)
        samples = "aten::grid_sampler" in code or "aten::gather" in code
        names = [module.original_name for module in self.script.modules() if samples]
        if "::deform_conv" in code or any(map(DEFORMABLE.search, names)):
            raise ExportError(
                "This TorchScript has a deformable layer, which cannot be replaced in it.",
                "Pass the model as it was before torch.jit.script or torch.jit.trace.",
            )
