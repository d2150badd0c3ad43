"""The layers that simulate INT8 in training, in a form that exporters write as Q/DQ nodes.

They are torch's FakeQuantize, and the TensorQuantizer of ModelOpt and of pytorch-quantization.
Both changes last until `swap.attributes_kept` undoes them.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn

from trt_deform.errors import ExportError

from .introspection import is_a, within

_LEAST, _MOST = -128, 127


def disable_observers(model: nn.Module) -> None:
    """Even in evaluation mode an observer would move its scale with every run."""
    for layer in within(model, "", "FakeQuantizeBase"):
        layer.observer_enabled = torch.zeros_like(layer.get_buffer("observer_enabled"))


def replace_forwards(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if is_a(layer, "", "FakeQuantizeBase") and hasattr(layer, "scale"):
            vars(layer)["forward"] = _of_torch(layer)
        elif is_a(layer, "", "TensorQuantizer") and hasattr(layer, "_if_quant"):
            vars(layer)["forward"] = _of_nvidia(name, layer)


def _of_torch(layer: Any) -> Callable[[Tensor], Tensor]:
    if not layer.fake_quant_enabled[0]:
        return nn.Identity().forward
    least, most = layer.quant_min, layer.quant_max
    # ONNX has no narrow range. It differs only for values that are clipped anyway.
    least = _LEAST if (least, most) == (-_MOST, _MOST) else least
    axis = getattr(layer, "ch_axis", 0)
    return _quantize_dequantize(layer.scale, layer.zero_point, axis, least, most)


def _of_nvidia(name: str, layer: Any) -> Callable[[Tensor], Tensor]:
    factor = getattr(layer, "pre_quant_scale", None)
    rounded: Callable[[Tensor], Tensor] = nn.Identity().forward
    if layer._if_quant and not layer._disabled:
        amax = layer.amax
        axes = [] if amax is None else [at for at, size in enumerate(amax.shape) if size > 1]
        if amax is None or layer.num_bits != 8 or layer.unsigned or len(axes) > 1:
            raise ExportError(
                f"The quantizer {name} is not calibrated, or is not signed INT8 along one axis.",
                "Calibrate the model with ModelOpt's INT8_DEFAULT_CFG, or disable that quantizer.",
            )
        scale = torch.where(amax > 0, amax.float() / _MOST, 1)
        rounded = _quantize_dequantize(scale, torch.zeros_like(scale), sum(axes), _LEAST, _MOST)
    return rounded if factor is None else lambda x: rounded(x * factor)


def _quantize_dequantize(
    scale: Tensor, zero: Tensor, axis: int, least: int, most: int
) -> Callable[[Tensor], Tensor]:
    scale, zero = scale.detach().flatten().clone(), zero.detach().flatten().round().int()
    per_tensor = (scale.item(), int(zero.item())) if len(scale) == 1 else None
    stored = {(_LEAST, _MOST): torch.int8, (0, 255): torch.uint8}.get((least, most))
    constants = (scale.squeeze(), zero.squeeze().to(stored)) if stored else ()

    def rounded(x: Tensor) -> Tensor:
        if stored and torch.compiler.is_compiling():  # dynamo cannot follow torch's own functions
            for op, dtype in (("QuantizeLinear", stored), ("DequantizeLinear", x.dtype)):
                inputs = (x, *constants)
                x = torch.onnx.ops.symbolic(op, inputs, {"axis": axis}, dtype=dtype, shape=x.shape)
            return x
        if per_tensor:
            return torch.fake_quantize_per_tensor_affine(x, *per_tensor, least, most)
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, least, most)

    return rounded
