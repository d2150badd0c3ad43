"""Everything that works on ONNX graphs. Nothing here imports torch."""

from .analysis.traits import unordered_outputs
from .commands import lower, rewrite
from .compat.targets import TARGETS, Target
from .ir.storage import load_model, save_model
from .pipeline import (
    fit_target,
    fold_constants,
    fuse,
    lower_model,
    mark_fp32,
    prepare,
    run_model,
    to_fp16,
)
from .quantization.quantize import quantize

__all__ = [
    "TARGETS",
    "Target",
    "fit_target",
    "fold_constants",
    "fuse",
    "load_model",
    "lower",
    "lower_model",
    "mark_fp32",
    "prepare",
    "quantize",
    "rewrite",
    "run_model",
    "save_model",
    "to_fp16",
    "unordered_outputs",
]
