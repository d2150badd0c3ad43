"""Sizes as arguments: pairs of constants, and tensors of sizes that a trace follows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence, Union

import torch
from torch import Tensor

from trt_deform.errors import InputError

if TYPE_CHECKING:
    from typing import TypeGuard

Nested = Union[Tensor, float, Sequence["Nested"]]
Pair = Union[int, Sequence[int]]


def pair(value: Pair) -> list[int]:
    sizes = list(value) if isinstance(value, Sequence) else [value]
    if len(sizes) not in (1, 2) or isinstance(value, str):
        raise InputError(f"Expected a number or an (h, w) pair, got {value!r}.")
    return [int(sizes[0]), int(sizes[-1])]


def tensor_of_sizes(sizes: Nested) -> Tensor:
    """A tensor from nested lists whose traced sizes stay connected to the graph."""
    if isinstance(sizes, Tensor):
        return sizes
    if holds_tensor(sizes):
        rows = [tensor_of_sizes(row) for row in sizes]
        dtype = next((row.dtype for row in rows if row.is_floating_point()), rows[0].dtype)
        return torch.stack([row if row.dtype == dtype else row.to(dtype) for row in rows])
    return torch.tensor(sizes)


def holds_tensor(data: object) -> TypeGuard[Sequence[Nested]]:
    return isinstance(data, (list, tuple)) and any(
        (isinstance(entry, Tensor) and entry.dim() == 0) or holds_tensor(entry) for entry in data
    )
