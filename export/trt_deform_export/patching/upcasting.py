"""Runs a model that mixes half and float in FP32 throughout, as its weights already are."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Iterator, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import swap

NARROW = (torch.float16, torch.bfloat16)
_NAMES = ("HalfTensor", "BFloat16Tensor")


def widened(forward: swap.Call) -> swap.Call:
    def run(*inputs: Tensor) -> object:
        with _Widening():
            return forward(*inputs)

    return run


@contextmanager
def without_autocast() -> Iterator[None]:
    """CUDA's has no effect on a CPU. The CPU's would put BF16 in the graph."""

    def unless_on_cpu(original: swap.Call, cast: torch.autocast, *args: object) -> object:
        return None if cast.device == "cpu" and cast._enabled else original(cast, *args)

    with ExitStack() as stack:
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(torch.autocast("cpu", enabled=False))
        for name in ("__enter__", "__exit__"):
            stack.enter_context(swap.member(torch.autocast, name, unless_on_cpu))
        yield


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self,
        func: swap.Call,
        types: Sequence[type],
        args: swap.Args = (),
        kwargs: swap.Kwargs | None = None,
    ) -> object:
        name = getattr(func, "__name__", "")
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name == "type" and len(args) > 1 and any(kind in str(args[1]) for kind in _NAMES):
            return args[0].float()
        return func(*map(_wide, args), **{key: _wide(v) for key, v in (kwargs or {}).items()})


def _wide(value: object) -> object:
    if isinstance(value, Tensor):  # one that the model holds, but not as a parameter or buffer
        return value.detach().float() if value.dtype in NARROW else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in NARROW else value
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_wide, value))
    return value
