"""Deformable convolution as the extensions of mmcv and its relatives compute it."""

from __future__ import annotations

import math
import re
from typing import Sequence

import torch
from torch import Tensor

from trt_deform.errors import ExportError
from trt_deform_export.functional import Pair, deform_conv
from trt_deform_export.ops.emit import untraced

#: The names that copies of the Function go by, without underscores.
_COPY = re.compile(
    r"(modulated?|m)?(deform(able)?conv(olution)?|dcn)(v[12]|[123]d)*(f|op)\w*|"
    r"(modulated?)?deform(able)?conv(v[12]|[123]d)*",
    re.IGNORECASE,
)
_OTHER_RANK = re.compile(r"(?:deform|dcn)\w*?([13])d|\bD(3)D\b", re.IGNORECASE)
_ONLY_2D = "Only 2-D has a plugin. Restate the layer with trt_deform_export.register."


def is_copy(name: str) -> bool:
    return bool(_COPY.fullmatch(name.replace("_", "")))


def refusal_by_name(text: str) -> ExportError | None:
    """If `text` names a deformable convolution that is not two-dimensional."""
    found = _OTHER_RANK.search(text)
    return _refusal(int(found[1] or found[2])) if found else None


def _refusal(rank: int) -> ExportError:
    return ExportError(f"{rank}-D deformable convolution is not supported.", _ONLY_2D)


def copied_conv(
    *,
    offset: Tensor,
    weight: Tensor,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    input: Tensor | None = None,
    x: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | bool | None = None,
    groups: int = 1,
    group: int = 1,
    deformable_groups: int = 0,
    deformable_group: int = 0,
    deform_groups: int = 0,
    im2col_step: int = 0,
    in_step: int = 0,
) -> Tensor:
    """The Functions of mmdetection 1.x, detectron2 and their copies, in any of their spellings."""
    image = x if input is None else input
    assert image is not None
    bias = bias if isinstance(bias, Tensor) else None
    offset_groups = deformable_groups or deformable_group or deform_groups or 1
    return extension_conv(
        image, offset, mask, weight, bias, stride, padding, dilation, offset_groups
    )


def extension_conv(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    offset_groups: int,
) -> Tensor:
    """`deform_conv`, for an offset and a mask that may be larger than the output, as DyHead's are.

    For each image, the extension reads the start of each as if it had the output's size.
    """
    if weight.dim() in (3, 5):
        raise _refusal(weight.dim() - 2)
    check_offset_groups(offset, weight, offset_groups)
    steps = both(stride)
    spans = [d * (k - 1) + 1 for d, k in zip(both(dilation), _sizes(weight)[2:])]
    margins = [2 * pad - span + step for pad, span, step in zip(both(padding), spans, steps)]

    def output(sizes: Sequence[int]) -> list[int]:
        grown = [size + margin if margin else size for size, margin in zip(sizes[2:], margins)]
        return [size // step if step > 1 else size for size, step in zip(grown, steps)]

    def as_read(name: str, tensor: Tensor) -> Tensor:
        given, wanted = _sizes(tensor), output(_sizes(x))
        if given[2:] == wanted or len(given) != 4 or min(*wanted, *steps) < 1:
            return tensor
        if math.prod(given[2:]) < math.prod(wanted):
            raise ExportError(
                f"The {name} is {given}, but the output has {wanted[0]}x{wanted[1]} pixels.",
                f"Give the layer that computes the {name} the convolution's stride and padding.",
            )
        height, width = output(x.shape)
        start = tensor.flatten(1)[:, : given[1] * height * width]
        return start.reshape(tensor.shape[0], given[1], height, width)

    mask = None if mask is None else as_read("mask", mask)
    return deform_conv(x, as_read("offset", offset), weight, bias, stride, padding, dilation, mask)


def check_offset_groups(offset: Tensor, weight: Tensor, groups: int) -> None:
    """Some extensions read whatever channels they are given; `deform_conv` counts them."""
    expected = 2 * groups * int(weight.shape[2]) * int(weight.shape[3])
    if int(offset.shape[1]) != expected:
        raise ExportError(
            f"{groups} offset groups need {expected} offset channels, got {int(offset.shape[1])}."
        )


def both(value: Pair) -> list[int]:
    pair = value if isinstance(value, Sequence) else [value]
    return [int(pair[0]), int(pair[-1])]


def _sizes(tensor: Tensor) -> list[int]:
    """The sizes at the inputs being traced, read without tying either exporter to them."""
    with untraced():
        return [size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape]
