"""Packages that only some commands need, and that a board may lack."""

from __future__ import annotations

import importlib
from types import ModuleType

from trt_deform.errors import SetupError


def workstation(module: str, extra: str) -> ModuleType:
    """Import from the workstation side, whose packages a board does not have."""
    return optional(
        f"trt_deform_export.{module}",
        f"On a workstation, run `pip install '.[{extra}]'` in trt-deform's repository.",
    )


def optional(module: str, remedy: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"This command needs a package that cannot be imported: {error}.", remedy
        ) from error
