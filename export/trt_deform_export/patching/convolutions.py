"""Deformable convolution as the extensions of mmcv and its relatives compute it."""

from __future__ import annotations

import math
import re
from typing import Sequence

import torch
from torch import Tensor

from trt_deform.errors import ExportError
from trt_deform_export.functional import deform_conv
from trt_deform_export.ops.emit import untraced
from trt_deform_export.ops.traced_sizes import Pair, pair

#: The names that copies of the Function go by, without underscores.
_COPY = re.compile(
    r"(modulated?|m)?(deform(able)?conv(olution)?|dcn)(v[12]|[123]d)*(f|op)\w*|"
    r"(modulated?)?deform(able)?conv(v[12]|[123]d)*",
    re.IGNORECASE,
)
_OTHER_RANK = re.compile(r"(?:deform|dcn)\w*?([13])d|\bD(3)D\b", re.IGNORECASE)
_ONLY_2D = "Only 2-D has a plugin. Give trt_deform_export.register a replacement for the layer."


def is_copy(name: str) -> bool:
    return bool(_COPY.fullmatch(name.replace("_", "")))


def refusal_by_name(text: str) -> ExportError | None:
    """If `text` names a deformable convolution that is not two-dimensional."""
    found = _OTHER_RANK.search(text)
    return _refusal(int(found[1] or found[2])) if found else None


def _refusal(rank: int) -> ExportError:
    return ExportError(f"{rank}-D deformable convolution is not supported.", _ONLY_2D)


def extension_conv(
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
    """The Functions of mmcv, mmdetection 1.x, detectron2 and their copies, in any spelling.

    The offset and the mask may be larger than the output, as DyHead's are. For each image, the
    extension then reads the start of each as if it had the output's size.
    """
    image = x if input is None else input
    assert image is not None
    bias = bias if isinstance(bias, Tensor) else None
    if weight.dim() in (3, 5):
        raise _refusal(weight.dim() - 2)
    check_offset_groups(offset, weight, deformable_groups or deformable_group or deform_groups or 1)
    strides = pair(stride)
    spans = [d * (k - 1) + 1 for d, k in zip(pair(dilation), _sizes(weight)[2:])]
    margins = [2 * pad - span + s for pad, span, s in zip(pair(padding), spans, strides)]

    def output(sizes: Sequence[int]) -> list[int]:
        grown = [size + margin if margin else size for size, margin in zip(sizes[2:], margins)]
        return [size // s if s > 1 else size for size, s in zip(grown, strides)]

    def as_read(name: str, tensor: Tensor) -> Tensor:
        given, wanted = _sizes(tensor), output(_sizes(image))
        if given[2:] == wanted or len(given) != 4 or min(*wanted, *strides) < 1:
            return tensor
        if math.prod(given[2:]) < math.prod(wanted):
            raise ExportError(
                f"The {name} is {given}, but the output has {wanted[0]}x{wanted[1]} pixels.",
                f"Give the layer that computes the {name} the convolution's stride and padding.",
            )
        height, width = output(image.shape)
        start = tensor.flatten(1)[:, : given[1] * height * width]
        return start.reshape(tensor.shape[0], given[1], height, width)

    mask = None if mask is None else as_read("mask", mask)
    offset = as_read("offset", offset)
    return deform_conv(image, offset, weight, bias, stride, padding, dilation, mask)


def check_offset_groups(offset: Tensor, weight: Tensor, groups: int) -> None:
    """Some extensions read whatever channels they are given; `deform_conv` counts them."""
    expected = 2 * groups * int(weight.shape[2]) * int(weight.shape[3])
    if int(offset.shape[1]) != expected:
        raise ExportError(
            f"{groups} offset groups need {expected} offset channels, got {int(offset.shape[1])}."
        )


def _sizes(tensor: Tensor) -> list[int]:
    """The sizes at the inputs being traced, read without tying either exporter to them."""
    with untraced():
        return [size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape]
