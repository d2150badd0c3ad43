"""Everything that works on ONNX graphs. Nothing here imports torch."""

from .commands import lower, rewrite
from .quantization.quantize import quantize

__all__ = ["lower", "quantize", "rewrite"]
