"""Which frames of a Python stack are the exporter's, and in what role."""

from __future__ import annotations

from enum import Flag, auto
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from types import FrameType


class Role(Flag):
    #: Any of the exporter's modules. An exception raised in one is our fault; but see REPLACEMENT.
    OURS = auto()
    #: It runs between a line of the model and torch, so what it reads is put down to that line.
    TRANSPARENT = auto()
    #: It computes in the model's place, so it fails as the model would on wrong arguments.
    REPLACEMENT = auto()
    #: It calls the model: every frame outside it belongs to the export.
    CALLER = auto()


#: By module name, or by a pattern of names.
ROLES = {
    "trt_deform_export.functional": Role.TRANSPARENT | Role.REPLACEMENT,
    "trt_deform_export.ops.eager": Role.REPLACEMENT,
    "trt_deform_export.ops.traced_sizes": Role.TRANSPARENT,
    "trt_deform_export.patching.catalog": Role.TRANSPARENT | Role.REPLACEMENT,
    "trt_deform_export.patching.extensions": Role.REPLACEMENT,
    "trt_deform_export.models.*.patches": Role.REPLACEMENT,
    "trt_deform_export.patching.box_ops": Role.TRANSPARENT,
    "trt_deform_export.patching.convolutions": Role.TRANSPARENT,
    "trt_deform_export.patching.folding": Role.TRANSPARENT,
    "trt_deform_export.patching.swap": Role.TRANSPARENT,
    "trt_deform_export.patching.exporter_patches": Role.TRANSPARENT,
    "trt_deform_export.patching.upcasting": Role.TRANSPARENT,
    "trt_deform_export.tracing.baked_values.traced_numbers": Role.TRANSPARENT,
    "trt_deform_export.tracing.masked_writes": Role.TRANSPARENT,
    "trt_deform_export.tracing.torchscript": Role.TRANSPARENT,
    "trt_deform_export.tracing.view_writes": Role.TRANSPARENT,
    "trt_deform_export.tracing.baked_values.tensor_reads": Role.TRANSPARENT,
    "trt_deform_export.tracing.flat_model": Role.CALLER,
}
_PACKAGE = Path(__file__).parent


def role_of(frame: FrameType) -> Role:
    return _role(str(frame.f_globals.get("__name__")))


def role_of_file(file: str) -> Role:
    """For a stack that is known only by its files, as the tracer records it."""
    if _PACKAGE not in Path(file).parents:
        return Role(0)
    return _role(".".join(Path(file).relative_to(_PACKAGE.parent).with_suffix("").parts))


@lru_cache(None)
def _role(module: str) -> Role:
    if not module.startswith(f"{_PACKAGE.name}."):
        return Role(0)
    return Role.OURS | next((ROLES[name] for name in ROLES if fnmatchcase(module, name)), Role(0))
