"""The workstation side of trt-deform: PyTorch models and ONNX files in, plugin nodes out."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trt_deform.errors import SetupError

if TYPE_CHECKING:
    from .exporter import export as export
    from .graph import lower as lower
    from .graph import quantize as quantize
    from .graph import rewrite as rewrite
    from .loading.weights import load_weights as load_weights
    from .models.mmdet import load_mmdet as load_mmdet
    from .patching.extensions import without_extensions as without_extensions
    from .patching.registry import register as register

# Each name is imported on first use, so that lower, quantize and rewrite work without torch.
_HOMES = {
    "export": ("exporter", "export"),
    "load_mmdet": ("models.mmdet", "export"),
    "load_weights": ("loading.weights", "export"),
    "register": ("patching.registry", "export"),
    "without_extensions": ("patching.extensions", "export"),
    "lower": ("graph", "graph"),
    "quantize": ("graph", "graph"),
    "rewrite": ("graph", "graph"),
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, extra = _HOMES[name]
    try:
        return getattr(import_module(f"{__name__}.{module}"), name)
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{name} needs the package {error.name}, which is not installed.",
            f"Run `pip install '.[{extra}]'` in trt-deform's repository.",
        ) from error
