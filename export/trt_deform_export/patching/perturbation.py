"""Noisy arguments, on which a copy of a known function shows what the example hides.

A copy that clamps its offsets, or repeats the map's border, equals the known function for as long
as the offsets are small and the points lie inside.
"""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from . import swap
from .registry import Site

#: The deviations of the noise: enough to cross a normalised border, and one that is in pixels.
_SPREADS = (0.5, 16.0)


def perturbed(
    site: Site, args: swap.Args, kwargs: swap.Kwargs
) -> Iterator[tuple[swap.Args, swap.Kwargs]]:
    """The call with noise on its floats. Nothing, if the site has been tried with these options."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    options = repr([leaf for leaf in leaves if isinstance(leaf, (int, float, str, type(None)))])
    if site.tried is None or options in site.tried:
        return
    site.tried.add(options)
    generator = torch.Generator().manual_seed(0)
    for spread in _SPREADS:
        noisy = [
            leaf + spread * torch.randn(leaf.shape, generator=generator)
            if isinstance(leaf, Tensor) and leaf.dtype == torch.float32
            else leaf
            for leaf in leaves
        ]
        yield pytree.tree_unflatten(noisy, structure)
