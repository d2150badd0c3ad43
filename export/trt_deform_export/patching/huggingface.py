"""The earlier way to `models.trace_patches`."""

from torch import nn

from trt_deform_export import models

from . import swap


def simplified(model: nn.Module, resizable: bool) -> swap.Patch:
    return swap.applied(models.trace_patches(model, resizable))
