"""`F.fold` as gathers and sums. No TensorRT has Col2Im, and the older opsets lack it too."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from trt_deform_export.ops.traced_sizes import Pair, pair


def fold(
    input: Tensor,
    output_size: Pair,
    kernel_size: Pair,
    dilation: Pair = 1,
    padding: Pair = 0,
    stride: Pair = 1,
) -> Tensor:
    """One axis after the other, so that the tables of indices are small."""
    sides = list(output_size) if isinstance(output_size, Sequence) else [output_size]
    sides *= 2 // len(sides)
    kernel = pair(kernel_size)
    axes = zip(sides, kernel, pair(dilation), pair(padding), pair(stride))
    (down, rows), (across, columns) = (_sources(*axis) for axis in axes)
    maps = input.reshape(-1, *kernel, down, across).transpose(2, 3)
    maps = pad(maps.reshape(-1, kernel[0] * down, kernel[1] * across), (0, 1, 0, 1))
    maps = maps[:, rows].sum(1)[:, :, columns].sum(2)
    return maps.reshape(*input.shape[:-2], input.shape[-2] // (kernel[0] * kernel[1]), *sides)


def _sources(size: int, taps: int, dilation: int, padding: int, stride: int) -> tuple[int, Tensor]:
    """The number of blocks, and each pixel's terms [terms, size] among taps × blocks and a zero."""
    span = dilation * (taps - 1) + 1
    blocks = (size + 2 * padding - span) // stride + 1
    pixels = torch.arange(size) + padding
    # Where the blocks that may hold a pixel start: by block or by tap, whichever are fewer.
    if span <= taps * stride:
        starts = pixels // stride * stride - torch.arange(0, span, stride)[:, None]
    else:
        starts = pixels - torch.arange(0, span, dilation)[:, None]
    block, tap = starts.clamp(min=0) // stride, (pixels - starts) // dilation
    holds = (block * stride + tap * dilation == pixels) & (starts == block * stride)
    holds = holds & (block < blocks) & (tap < taps)
    return blocks, torch.where(holds, tap * blocks + block, taps * blocks)
