"""The methods of a model's layers, as the plain functions behind their decorators."""

from __future__ import annotations

import inspect
from types import FunctionType

import torch
from torch import nn


def of(model: nn.Module) -> dict[FunctionType, list[nn.Module]]:
    """Each with the layers that have it. Those that torch defines are left out."""
    layers: dict[type, list[nn.Module]] = {}
    for module in model.modules():
        for kind in type(module).__mro__:
            if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
                layers.setdefault(kind, []).append(module)
    found: dict[FunctionType, list[nn.Module]] = {}
    for kind, modules in layers.items():
        for member in vars(kind).values():
            member = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
            if inspect.isfunction(member) and inspect.isfunction(plain := inspect.unwrap(member)):
                found.setdefault(plain, []).extend(modules)
    return found


def is_captured() -> bool:
    """Whether an exporter is recording this run. If not, the run gives the reference."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()
