"""The operators as plain PyTorch functions.

They run and train on any device with no compiled extension, and each call becomes one plugin node
under either of torch's ONNX exporters. A call that the plugin would refuse raises InputError.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from trt_deform.errors import InputError
from trt_deform.operators import nodes
from trt_deform.operators.attributes import AttributeValue
from trt_deform.operators.limits import BLOCK_MODES, BLOCK_SIZES

from .ops import emit
from .ops.traced_sizes import Pair, pair, tensor_of_sizes

__all__ = ["deform_aggregate", "deform_attn", "deform_conv", "deform_multiview"]

_BLOCK_SIZES: dict[int | str | None, int] = {threads: threads for threads in BLOCK_SIZES}
_BLOCK_SIZES.update(BLOCK_MODES.items())


def deform_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    mask: Tensor | None = None,
    *,
    block_size: int | str | None = None,
) -> Tensor:
    """DCNv1, or DCNv2 with a mask. The arguments are torchvision's; K = kh·kw.

    Args:
        x: [N, C, H, W].
        offset: [N, 2GK, Ho, Wo] for G offset groups: (dy, dx) in pixels, taps row-major.
        weight: [Co, C / groups, kh, kw].
        bias: [Co].
        stride, padding, dilation: a number, or an (h, w) pair.
        mask: [N, GK, Ho, Wo].

    Returns:
        [N, Co, Ho, Wo].

    Example:
        >>> x, offset = torch.rand(1, 8, 32, 32), torch.randn(1, 18, 32, 32)
        >>> deform_conv(x, offset, torch.rand(16, 8, 3, 3), padding=1).shape
        torch.Size([1, 16, 32, 32])
    """
    stride, padding, dilation = pair(stride), pair(padding), pair(dilation)
    channels = _shape("x", x, "N", "C", "H", "W")[1]
    _, group_channels, *kernel = _shape("weight", weight, "Co", "C/groups", "kh", "kw")
    pairs = _shape("offset", offset, "N", "2GK", "Ho", "Wo")[1]
    offset_groups = _divide("offset's channels", pairs, 2 * kernel[0] * kernel[1])
    groups = _divide("x's channels", channels, group_channels)
    given = [x, offset, mask, weight.permute(0, 2, 3, 1), bias]
    inputs = [tensor for tensor in given if tensor is not None]
    attributes: dict[str, AttributeValue] = {
        "stride": stride,
        "padding": [*padding, *padding],
        "dilation": dilation,
        "groups": groups,
        "offset_groups": offset_groups,
        "mask_mode": int(mask is not None),
    }
    return _node(nodes.CONV, inputs, attributes, block_size)


def deform_aggregate(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    *,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    softmax: bool = False,
    block_size: int | str | None = None,
) -> Tensor:
    """DCNv3, or DCNv4 without a mask. G = groups, and K = kh·kw − remove_center.

    Args:
        x: [N, H, W, G·D].
        offset: [N, Ho, Wo, 2GK]: (dx, dy) in pixels, taps column-major. Without a mask it is
            [N, Ho, Wo, 3GK or more]: for each group, K pairs and then K weights.
        mask: [N, Ho, Wo, GK].
        softmax: the weights are logits, normalised over a group's taps.

    Returns:
        [N, Ho, Wo, G·D].

    Example:
        >>> x, offset_mask = torch.rand(1, 32, 32, 16), torch.randn(1, 32, 32, 54)
        >>> deform_aggregate(x, offset_mask, padding=1, groups=2).shape
        torch.Size([1, 32, 32, 16])
    """
    attributes: dict[str, AttributeValue] = {
        "kernel": pair(kernel_size),
        "stride": pair(stride),
        "padding": pair(padding),
        "dilation": pair(dilation),
        "groups": int(groups),
        "offset_scale": float(offset_scale),
        "remove_center": int(bool(remove_center)),
        "packed": int(mask is None),
        "softmax": int(softmax),
    }
    inputs = [x, offset] if mask is None else [x, offset, mask]
    return _node(nodes.AGGREGATE, inputs, attributes, block_size)


def deform_attn(
    value: Tensor,
    shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor | None = None,
    *,
    points: Sequence[int] | None = None,
    reference_points: Tensor | None = None,
    reference_boxes: Tensor | None = None,
    box_scale: float = 0.5,
    softmax: bool = False,
    discrete: int = 0,
    block_size: int | str | None = None,
) -> Tensor:
    """Multi-scale deformable attention with M heads over L levels, and P points in all.

    Args:
        value: [N, S, M, D]: the levels' pixels, one level after another.
        shapes: [L, 2]: each level's (h, w).
        locations: [N, Q, M, P, 2] or [N, Q, M, L, P/L, 2]: (x, y) in [0, 1], or raw offsets from
            a reference. Without weights it is [N, Q, M, 3P]: P pairs and then P weights.
        weights: as locations, without the last axis.
        points: each level's number of points, if they differ.
        reference_points: [N or 1, Q, L or 1, 2R]; point p lies at pair p mod R + offset / (w, h).
        reference_boxes: [N or 1, Q, L or 1, 4]; a point lies at
            (cx, cy) + offset · (box w, box h) · box_scale / (its level's points).
        softmax: the weights are logits, normalised over P.
        discrete: 1 reads the nearest pixel; 2 also clamps x to h − 1, as RT-DETRv2's authors do.

    Returns:
        [N, Q, M·D].

    Example:
        >>> locations, weights = torch.rand(1, 100, 8, 4, 2), torch.rand(1, 100, 8, 4)
        >>> deform_attn(torch.rand(1, 80, 8, 32), [(8, 8), (4, 4)], locations, weights).shape
        torch.Size([1, 100, 256])
    """
    batch, pixels, heads, _ = _shape("value", value, "N", "S", "M", "D")
    table = tensor_of_sizes(shapes).to(torch.int32)
    levels = int(_shape("shapes", table, "L", 2)[0])
    if not torch.compiler.is_compiling():  # there the table has no values
        with emit.untraced():
            if int(table.prod(1).sum()) != pixels:
                raise InputError(
                    f"The levels {table.tolist()} do not have value's {pixels} pixels."
                )

    if weights is None:
        row = _shape("locations", locations, batch, "Q", heads, "3P")[3]
        total = _divide("The last size of packed locations", row, 3)
        inputs = [value, table, locations]
    else:
        if locations.dim() == 6:
            sizes = _shape("locations", locations, batch, "Q", heads, levels, "P/L", 2)
            _shape("weights", weights, *sizes[:-1])
            merged = (*locations.shape[:2], int(heads), levels * int(sizes[4]))
            locations, weights = locations.reshape(*merged, 2), weights.reshape(merged)
        total = _shape("locations", locations, batch, "Q", heads, "P", 2)[3]
        inputs = [value, table, locations, weights]

    if points is None:
        points = [_divide("The number of points", total, levels)] * levels
    if len(points) != levels or sum(points) != total:
        raise InputError(f"points must be {levels} counts that sum to {total}, got {points}.")
    if discrete not in (0, 1, 2):
        raise InputError(f"discrete must be 0, 1 or 2, got {discrete!r}.")
    if reference_points is not None and reference_boxes is not None:
        raise InputError("Give reference_points or reference_boxes, not both.")
    mode = 1 if reference_points is not None else 2 if reference_boxes is not None else 0
    reference = reference_boxes if reference_points is None else reference_points
    if reference is not None:
        inputs.append(reference)
    attributes: dict[str, AttributeValue] = {
        "points": [int(count) for count in points],
        "reference_mode": mode,
        "box_scale": float(box_scale),
        "softmax": int(softmax),
        "packed": int(weights is None),
        "discrete": int(discrete),
    }
    return _node(nodes.ATTN, inputs, attributes, block_size)


def deform_multiview(
    features: Tensor,
    shapes: Tensor | Sequence[Sequence[Sequence[int]]],
    starts: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    gate: bool = True,
    block_size: int | str | None = None,
) -> Tensor:
    """Sparse4D's deformable aggregation, for A anchors of P points, L levels and G groups.

    Args:
        features: [N, S, C]: the pixels of every camera's levels.
        shapes: [cameras, L, 2]: each map's (h, w).
        starts: [cameras, L]: each map's first pixel.
        locations: [N, A, P, cameras, 2]: (x, y) in [0, 1].
        weights: [N, A, P, cameras, L, G]; channel c has those of group c // (C / G).
        gate: drop a point whose x or y is not between 0 and 1, as the authors' kernel does.
            Without it, samples fade out over half a pixel more, as in `grid_sample`.

    Returns:
        [N, A, C].

    Example:
        >>> locations, weights = torch.rand(1, 9, 13, 1, 2), torch.rand(1, 9, 13, 1, 1, 4)
        >>> deform_multiview(torch.rand(1, 64, 32), [[(8, 8)]], [[0]], locations, weights).shape
        torch.Size([1, 9, 32])
    """
    pixels = _shape("features", features, "N", "S", "C")[1]
    table, firsts = (tensor_of_sizes(each).to(torch.int32) for each in (shapes, starts))
    _shape("starts", firsts, *_shape("shapes", table, "cameras", "L", 2)[:2])
    if not torch.compiler.is_compiling():  # there the tables have no values
        with emit.untraced():
            if ((table < 1).any(2) | (firsts < 0) | (firsts + table.prod(2) > pixels)).any():
                raise InputError(
                    f"The maps {table.tolist()} that start at {firsts.tolist()} do not lie within "
                    f"the features' {pixels} pixels."
                )
    inputs = [features, table, firsts, locations, weights]
    return _node(nodes.MULTIVIEW, inputs, {"gate": int(bool(gate))}, block_size)


def _node(
    op: str,
    inputs: list[Tensor],
    attributes: dict[str, AttributeValue],
    block_size: int | str | None,
) -> Tensor:
    if block_size not in _BLOCK_SIZES:
        raise InputError(f"block_size must be one of {list(_BLOCK_SIZES)}, got {block_size!r}.")
    return emit.node(op, inputs, {**attributes, "block_size": _BLOCK_SIZES[block_size]})


def _shape(name: str, tensor: Tensor, *expected: int | str) -> list[int]:
    """The sizes of `tensor`, which must be those expected; a string stands for any size."""
    with emit.untraced():
        sizes = list(tensor.shape)
    # Comparing symbolic sizes would tie dynamo's dynamic axes down.
    if len(sizes) != len(expected) or any(
        isinstance(size, int) and isinstance(want, int) and size != want
        for size, want in zip(sizes, expected)
    ):
        raise InputError(f"{name} must be [{', '.join(map(str, expected))}], got {sizes}.")
    return sizes


def _divide(name: str, count: int, divisor: int) -> int:
    if divisor < 1 or count < divisor or count % divisor:
        raise InputError(f"{name} must be a multiple of {divisor}, got {count}.")
    return int(count // divisor)
