"""Each operator that a model calls, in plain PyTorch, on its node's inputs and attributes."""

from __future__ import annotations

from itertools import product
from typing import Callable, Mapping, Sequence

import torch
from torch import Tensor

from trt_deform.operators.arithmetic import LEAKY_RELU, SILU
from trt_deform.operators.decode import MAX_LABEL, Decode
from trt_deform.operators.deform_aggregate import DeformAggregate
from trt_deform.operators.deform_attn import DeformAttn
from trt_deform.operators.deform_conv import DeformConv
from trt_deform.operators.deform_multiview import DeformMultiview
from trt_deform.operators.spec import Operator


def compute(operator: Operator, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    if isinstance(operator, Decode):
        return _decode(inputs[0], operator)
    # Coordinates need at least FP32, whatever the data's type.
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    tensors = [tensor.to(wide) if tensor.is_floating_point() else tensor for tensor in inputs]
    return (_RULES[operator.op](operator.by_role(tensors), operator).to(inputs[0].dtype),)


def _sample(maps: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Bilinear samples [B, D, P, Q] of maps [B, D, H, W] at the pixel positions [B, P, Q]."""
    height, width = maps.shape[2:]
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    grid = grid.nan_to_num(4.0).clamp(-4, 4)  # ±4 is outside a map of any size
    return torch.nn.functional.grid_sample(maps, grid, align_corners=False)


def _origins(
    offset: Tensor, size: Sequence[int], a: DeformConv | DeformAggregate
) -> tuple[Tensor, Tensor]:
    """The row [Ho, 1] and the column [Wo] of each output pixel's first tap."""
    rows, columns = (
        torch.arange(size[axis], device=offset.device) * a.stride[axis] - a.padding[axis]
        for axis in (0, 1)
    )
    return rows[:, None], columns


def _conv(inputs: Mapping[str, Tensor], a: DeformConv) -> Tensor:
    x, offset, mask, weight = inputs["x"], inputs["offset"], inputs.get("mask"), inputs["weight"]
    if a.mask_mode == 2:
        offset, mask = offset.split(offset.shape[1] // 3 * 2, 1)
    if mask is not None and a.mask_sigmoid:
        mask = mask.sigmoid()
    batch, channels = x.shape[:2]
    kh, kw = weight.shape[1:3]
    size, maps = offset.shape[2:], batch * a.offset_groups

    x = x.reshape(maps, -1, *x.shape[2:])
    offset = offset.reshape(maps, kh, kw, 2, *size)
    rows, columns = _origins(offset, size, a)
    total = inputs["bias"][:, None, None] if "bias" in inputs else x.new_zeros(())
    for i, j in product(range(kh), range(kw)):
        tap = _sample(
            x,
            rows + i * a.dilation[0] + offset[:, i, j, 0],
            columns + j * a.dilation[1] + offset[:, i, j, 1],
        )
        if mask is not None:
            tap = tap * mask.reshape(maps, 1, kh, kw, *size)[:, :, i, j]
        total = total + torch.nn.functional.conv2d(
            tap.reshape(batch, channels, *size), weight[:, i, j, :, None, None], groups=a.groups
        )
    if a.relu == SILU:
        return torch.nn.functional.silu(total)
    if a.relu == LEAKY_RELU:
        return torch.nn.functional.leaky_relu(total, a.slope)
    return total.relu() if a.relu else total


def _aggregate(inputs: Mapping[str, Tensor], a: DeformAggregate) -> Tensor:
    x, offset = inputs["x"], inputs["offset"]
    if a.channels_first:
        x, offset = x.movedim(1, 3), offset.movedim(1, 3)
    batch, _, _, channels = x.shape
    size, groups, scale = offset.shape[1:3], a.groups, a.offset_scale
    (kh, kw), (dh, dw) = a.kernel, a.dilation
    taps = [(i, j) for j in range(kw) for i in range(kh)]
    if a.remove_center:
        taps.remove((kh // 2, kw // 2))

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.unflatten(3, (groups, -1)).permute(0, 3, 4, 1, 2).flatten(0, 1)

    count = len(taps)
    if a.packed:
        offset, mask = by_group(offset[..., : 3 * groups * count]).split([2 * count, count], 1)
    else:
        offset, mask = by_group(offset), by_group(inputs["mask"])
    if a.softmax:
        mask = mask.softmax(1)

    maps = by_group(x)
    rows, columns = _origins(offset, size, a)
    cy, cx = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    total = x.new_zeros(())
    for k, (i, j) in enumerate(taps):
        y = rows + cy + scale * (i * dh - cy + offset[:, 2 * k + 1])
        x = columns + cx + scale * (j * dw - cx + offset[:, 2 * k])
        total = total + _sample(maps, y, x) * mask[:, k, None]
    return (
        total.reshape(batch, channels, *size).movedim(1, 1 if a.channels_first else 3).contiguous()
    )


def _attn(inputs: Mapping[str, Tensor], a: DeformAttn) -> Tensor:
    value, shapes, locations = inputs["value"], inputs["shapes"], inputs["locations"]
    if a.value_slice[1]:
        value = value.narrow(2, *(channels // value.shape[3] for channels in a.value_slice))
    batch, _, heads, size = value.shape
    points = list(a.points)
    if a.packed:
        locations, weights = locations.split([2 * sum(points), sum(points)], -1)
        locations = locations.unflatten(-1, (-1, 2))
    else:
        weights = inputs["weights"]
    if a.softmax:
        weights = weights.softmax(-1)

    levels = shapes.tolist()
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in levels], -1)
    total = value.new_zeros(())
    for level, (place, weight) in enumerate(
        zip(locations.split(points, 3), weights.split(points, 3))
    ):
        (h, w), count = levels[level], points[level]
        extent = value.new_tensor([w, h])
        if a.reference_mode:
            anchor = inputs["reference"][:, :, None, level % inputs["reference"].shape[2]]
            if a.reference_mode == 1:
                pairs = anchor.unflatten(-1, (-1, 2))
                place = pairs[..., torch.arange(count) % pairs.shape[-2], :] + place / extent
            else:
                box = anchor[..., None, :]
                place = box[..., :2] + place * box[..., 2:] * a.box_scale / count
        if a.discrete:
            last = value.new_tensor([min(w, h) if a.discrete == 2 else w, h]) - 1
            nearest = (place * extent + 0.5).trunc().clamp(min=0).minimum(last)
            pixel = nearest.masked_fill(~place.isfinite(), torch.nan)
        else:
            pixel = place * extent - 0.5
        x, y = pixel.transpose(1, 2).flatten(0, 1).unbind(-1)
        sampled = _sample(maps[level].unflatten(-1, (h, w)), y, x)
        total = total + (sampled * weight.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return total.reshape(batch, heads * size, -1).transpose(1, 2).contiguous()


def _multiview(inputs: Mapping[str, Tensor], a: DeformMultiview) -> Tensor:
    features, locations, weights = inputs["features"], inputs["locations"], inputs["weights"]
    cameras, levels, groups = weights.shape[3:]
    if a.gate:
        locations = locations.masked_fill((locations <= 0) | (locations >= 1), -4)
    shapes, starts = inputs["shapes"].tolist(), inputs["starts"].tolist()
    total = features.new_zeros(())
    for camera, level in product(range(cameras), range(levels)):
        (h, w), start = shapes[camera][level], starts[camera][level]
        maps = features[:, start : start + h * w].transpose(1, 2).unflatten(2, (h, w))
        x, y = locations[:, :, :, camera].unbind(-1)
        sampled = _sample(maps, y * h - 0.5, x * w - 0.5).unflatten(1, (groups, -1))
        weight = weights[:, :, :, camera, level].permute(0, 3, 1, 2)
        total = total + (sampled * weight[:, :, None]).sum(-1)
    return total.flatten(1, 2).transpose(1, 2).contiguous()


def _decode(table: Tensor, a: Decode) -> tuple[Tensor, ...]:
    """Only a yolo-end2end table [N, rows, 6], with no placement."""
    from torchvision.ops import nms

    table = torch.nn.functional.pad(table.float(), (0, 0, 0, a.max_detections))
    table[..., 5] = table[..., 5].clamp(0, MAX_LABEL).trunc()
    # Ranks, unlike scores, never tie. The node prefers the earlier of two equal scores.
    order = table[..., 4].argsort(dim=1, descending=True, stable=True)
    ranks = (order.shape[1] - order.argsort(1)).float()
    kept = torch.zeros_like(ranks)
    kept[:, -a.max_detections :] = 0.5  # the padding comes next
    for image, own in enumerate(table):
        for label in own[:, 5].unique():
            rows = ((own[:, 5] == label) & (own[:, 4] > a.threshold)).nonzero()[:, 0]
            rows = rows[nms(own[rows, :4], ranks[image, rows], a.iou)]
            kept[image, rows] = ranks[image, rows]
    # The export's checks take the indices of this top-k as the node's choice.
    best, rows = kept.topk(a.max_detections, 1)
    chosen, found = table.gather(1, rows[..., None].expand(-1, -1, 6)), best > 0.75
    whole = chosen[..., 5], found.sum(1, keepdim=True), rows * found
    return (chosen[..., :4], chosen[..., 4], *(each.int() for each in whole))


_RULES: dict[str, Callable[..., Tensor]] = {
    DeformConv.op: _conv,
    DeformAggregate.op: _aggregate,
    DeformAttn.op: _attn,
    DeformMultiview.op: _multiview,
}
