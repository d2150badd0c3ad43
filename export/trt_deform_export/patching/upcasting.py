"""Runs a model that mixes half and float in FP32 throughout, as its weights already are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import swap

HALF_TYPES = (torch.float16, torch.bfloat16)
_NAMES = ("HalfTensor", "BFloat16Tensor")


def in_fp32(forward: swap.Call) -> swap.Call:
    def run(*inputs: Tensor) -> object:
        with swap.TorchCalls(_call_in_fp32):
            return forward(*inputs)

    return run


def without_autocast() -> swap.Patch:
    """CUDA's has no effect on a CPU. The CPU's would put BF16 in the graph."""

    def unless_on_cpu(original: swap.Call, cast: torch.autocast, *args: object) -> object:
        return None if cast.device == "cpu" and cast._enabled else original(cast, *args)

    outer = [torch.autocast("cpu", enabled=False)] if torch.is_autocast_enabled("cpu") else []
    inner = [swap.member(torch.autocast, name, unless_on_cpu) for name in ("__enter__", "__exit__")]
    return swap.applied([*outer, *inner])


def _call_in_fp32(func: swap.Call, /, *args: Any, **kwargs: object) -> object:
    name = getattr(func, "__name__", "")
    to_half = name == "type" and len(args) > 1 and any(kind in str(args[1]) for kind in _NAMES)
    if to_half or name in ("half", "bfloat16"):
        return args[0].float()
    return func(*map(_upcast, args), **{key: _upcast(value) for key, value in kwargs.items()})


def _upcast(value: object) -> object:
    if isinstance(value, Tensor):  # one that the model holds, but not as a parameter or buffer
        return value.detach().float() if value.dtype in HALF_TYPES else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in HALF_TYPES else value
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_upcast, value))
    return value
