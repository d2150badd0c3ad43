"""Watches how PyTorch ranks scores, so that the check can tell a tie from a fault."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from trt_deform_export.patching import swap

_RANKINGS = ("topk", "sort", "argsort", "argmax", "argmin")
#: What FP32 sums in another order differ by.
_ROUNDING = 1e-6


class Rankings(swap.TorchCalls):
    """Records each top-k's indices. With a `seed`, it ranks scores as other rounding might."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__(self._call)
        self.indices: list[np.ndarray] = []
        self._random = None if seed is None else torch.Generator().manual_seed(seed)

    def jitter(self, tensor: Tensor, floor: float = 0) -> Tensor:
        """Add a rounding error. With a `floor`, to zeros and other whole numbers too."""
        if self._random is None or not tensor.is_floating_point():
            return tensor
        noise = _ROUNDING * torch.randn(tensor.shape, generator=self._random)
        if floor:
            return tensor * (1 + noise) + floor * noise
        return torch.where(tensor == tensor.round(), tensor, tensor * (1 + noise))  # spares masks

    def _call(self, func: swap.Call, /, *args: object, **kwargs: object) -> object:
        name = getattr(func, "__name__", "")
        if name in _RANKINGS and args and isinstance(args[0], Tensor):
            args = (self.jitter(args[0], floor=1e-6), *args[1:])
        result = func(*args, **kwargs)
        if name == "topk":
            self.indices.append(result[1].numpy().copy())
        return result
