"""The deformable calls that export knows, and their replacements.

A call is recognised by its name and the names of its parameters, in whichever file it has been
copied to. The replacements therefore keep their originals' parameter names.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Sequence, Union

import torch
from torch import Tensor

from trt_deform.errors import ExportError
from trt_deform_export.functional import deform_aggregate, deform_attn, deform_conv
from trt_deform_export.ops.emit import is_captured
from trt_deform_export.ops.traced_sizes import Pair

from . import box_ops, swap
from .convolutions import check_offset_groups, extension_conv
from .introspection import classes

_Levels = Union[Tensor, Sequence[Sequence[int]]]


def _torchvision(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    mask: Tensor | None,
) -> Tensor:
    return deform_conv(input, offset, weight, bias, stride, padding, dilation, mask)


def torchvision_operator(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: int
) -> Tensor:
    """torch.ops.torchvision.deform_conv2d, whose mask is a dummy unless its last option is set."""
    geometry = options[0:2], options[2:4], options[4:6]
    return deform_conv(x, offset, weight, bias, *geometry, mask if options[8] else None)


def _dcnv2(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    deformable_groups: int,
) -> Tensor:
    check_offset_groups(offset, weight, deformable_groups)
    return deform_conv(input, offset, weight, bias, stride, padding, dilation, mask)


def _centernet(
    self: Any, input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    geometry = self.stride, self.padding, self.dilation
    return _dcnv2(input, offset, mask, weight, bias, *geometry, self.deformable_groups)


def _dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int = 0,
    remove_center: int = 0,
) -> Tensor:
    return deform_aggregate(
        input,
        offset,
        mask,
        kernel_size=(kernel_h, kernel_w),
        stride=(stride_h, stride_w),
        padding=(pad_h, pad_w),
        dilation=(dilation_h, dilation_w),
        groups=group,
        offset_scale=offset_scale,
        remove_center=bool(remove_center),
    )


def _dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int,
    remove_center: int,
) -> Tensor:
    geometry = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    options = group, group_channels, offset_scale, im2col_step, remove_center
    return _dcnv3(input, offset_mask, None, *geometry, *options)


def _attention(
    value: Tensor,
    value_spatial_shapes: _Levels,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    self: torch.nn.Module | None = None,
    value_spatial_shapes_list: _Levels | None = None,
    value_level_start_index: Tensor | None = None,
    level_start_index: Tensor | None = None,
    im2col_step: int | None = None,
) -> Tensor:
    shapes = value_spatial_shapes_list or value_spatial_shapes
    _check_starts(value, shapes, value_level_start_index)
    return deform_attn(value, shapes, sampling_locations, attention_weights)


def _check_starts(value: Tensor, shapes: _Levels, starts: Tensor | None) -> None:
    """A compiled Function reads each level where it is said to start, and the plugin in turn."""
    if starts is None or is_captured():
        return
    areas = torch.as_tensor(shapes).prod(1)
    starts, in_turn = torch.as_tensor(starts).flatten(), areas.cumsum(0) - areas
    # Starts that lead outside the value describe no layout.
    fits = starts.shape == areas.shape and (starts + areas <= value.shape[1]).all()
    if fits and (starts != in_turn).any():
        raise ExportError(
            f"The levels start at {starts.tolist()}, and the plugin needs {in_turn.tolist()}.",
            "Put the levels into the value one after another, in the order of their shapes.",
        )


def _attention_pixels_last(
    value: Tensor,
    value_spatial_shapes: _Levels,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: _Levels | None = None,
) -> Tensor:
    """rfdetr's, whose value is [N, M, D, S]."""
    return deform_attn(
        value.permute(0, 3, 1, 2),
        value_spatial_shapes_hw or value_spatial_shapes,
        sampling_locations,
        attention_weights.reshape(sampling_locations.shape[:-1]),
    )


def _attention_v2(
    discrete: int,
    value: Tensor | Sequence[Tensor],
    value_spatial_shapes: _Levels,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str,
) -> Tensor:
    modes = {"default": 0, "discrete": discrete}
    if method not in modes:
        raise ExportError(f"The sampling method {method!r} is not supported.")
    if not isinstance(value, Tensor):  # D-FINE's authors pass [N, M, D, h·w] for each level
        value = torch.cat(list(value), 3).permute(0, 3, 1, 2)
    return deform_attn(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        points=num_points_list,
        discrete=modes[method],
    )


def _flash_attention(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    K: int,
) -> Tensor:
    _check_starts(value, value_spatial_shapes, value_level_start_index)
    points = [K] * int(value_spatial_shapes.shape[0])
    packed = sampling_loc_attn
    packed = packed if packed.dtype == value.dtype else packed.to(value.dtype)
    return deform_attn(value, value_spatial_shapes, packed, points=points, softmax=True)


#: Several replacements under one name are variants; the one that computes the same is used.
REPLACEMENTS: dict[str, list[swap.Call]] = {
    "deform_conv2d": [_torchvision],  # also kornia's
    "DeformConv2dFunction": [extension_conv],  # mmcv
    "ModulatedDeformConv2dFunction": [extension_conv],
    "RoIAlignFunction": [box_ops.roi_align],
    "NMSop": [box_ops.nms],
    "batched_nms": [box_ops.nms_by_class],
    "_DCNv2": [_dcnv2],  # the DCNv2 repository that CenterNet's users build
    "DCNv2Function": [_centernet],  # CenterNet's own copy, whose Function is called as an instance
    "DCNv3Function": [_dcnv3],  # InternImage
    "dcnv3_core_pytorch": [_dcnv3],
    "DCNv4Function": [_dcnv4],
    "FlashDeformAttnFunction": [_flash_attention],
    "MSDeformAttnFunction": [_attention],  # Deformable-DETR
    "ms_deform_attn_core_pytorch": [_attention, _attention_pixels_last],
    "MultiScaleDeformableAttnFunction": [_attention],  # mmcv
    "multi_scale_deformable_attn_pytorch": [_attention],  # mmcv, ultralytics
    "MultiScaleDeformableAttnFunction_fp16": [_attention],  # BEVFormer
    "MultiScaleDeformableAttnFunction_fp32": [_attention],
    "MultiScaleDeformableAttention.forward": [_attention],  # transformers
    "multi_scale_deformable_attention": [_attention],
    "multi_scale_deformable_attention_v2": [partial(_attention_v2, 1)],
    "_deformable_attention_kernel": [_attention],  # kornia
    "deformable_attention_core_func": [_attention],  # RT-DETR's authors
    # RT-DETRv2's and D-FINE's authors, and copies that fixed its clamp.
    "deformable_attention_core_func_v2": [partial(_attention_v2, 2), partial(_attention_v2, 1)],
}


def patches(model: torch.nn.Module) -> Iterator[swap.Patch]:
    """FlashDeformAttn rounds its locations to FP16, which only its own kernel needs."""

    def without_half(original: swap.Call, *args: object, **kwargs: object) -> object:
        with swap.member(Tensor, "half", lambda _, tensor: tensor):
            return original(*args, **kwargs)

    for kind in classes(model):
        if kind.__name__ == "FlashDeformAttn":
            yield swap.member(kind, "forward", without_half)
