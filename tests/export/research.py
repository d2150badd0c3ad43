"""Imitations of research code that is not on PyPI, with its names and call signatures.

Like the originals where nothing was compiled, their Functions cannot run. Each has instead an
`expected`, which computes it with the float64 reference.
"""

import math

import torch
from torch import nn
from torch.autograd import Function
from torchvision.ops import DeformConv2d

from trt_deform import reference
from trt_deform.operators import nodes


def missing_extension():
    raise AssertionError("the compiled extension was called")


def truth(op, inputs, **attributes):
    arrays = [tensor.detach().numpy() for tensor in inputs]
    return torch.from_numpy(reference.compute(op, arrays, attributes)).float()


def aggregated(inputs, kh, kw, sh, sw, ph, pw, dh, dw, groups, _, scale, __, remove_center):
    return truth(
        nodes.AGGREGATE,
        inputs,
        kernel=(kh, kw),
        stride=(sh, sw),
        padding=(ph, pw),
        dilation=(dh, dw),
        groups=groups,
        offset_scale=scale,
        remove_center=remove_center,
        packed=len(inputs) == 2,
    )


class DCNv3Function(Function):
    @staticmethod
    def forward(
        ctx, input, offset, mask, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w,
        dilation_h, dilation_w, group, group_channels, offset_scale, im2col_step, remove_center,
    ):  # fmt: skip
        missing_extension()

    @staticmethod
    def expected(*args):
        return aggregated(args[:3], *args[3:])


class DCNv4Function(Function):
    @staticmethod
    def forward(
        ctx, input, offset_mask, kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w,
        dilation_h, dilation_w, group, group_channels, offset_scale, im2col_step, remove_center,
    ):  # fmt: skip
        missing_extension()

    @staticmethod
    def expected(*args):
        return aggregated(args[:2], *args[2:])


class Aggregation(nn.Module):
    """What DCNv3 and DCNv4 share: channels last, between two projections."""

    def __init__(self, channels, groups, kernel=(3, 3), scale=1.0, remove_center=0):
        super().__init__()
        self.groups, self.samples = groups, groups * (math.prod(kernel) - remove_center)
        padding = (kernel[0] // 2, kernel[1] // 2)
        self.options = (*kernel, 1, 1, *padding, 1, 1, groups, channels // groups, scale, 256)
        self.options += (remove_center,)
        self.before, self.after = nn.Linear(channels, channels), nn.Linear(channels, channels)


class DCNv3(Aggregation):
    def __init__(self, channels, groups, **options):
        super().__init__(channels, groups, **options)
        self.offset = nn.Linear(channels, 2 * self.samples)
        self.mask = nn.Linear(channels, self.samples)

    def forward(self, x):
        mask = self.mask(x).reshape(*x.shape[:3], self.groups, -1).softmax(-1)
        mask = mask.reshape(*x.shape[:3], -1)
        return self.after(DCNv3Function.apply(self.before(x), self.offset(x), mask, *self.options))


class DCNv4(Aggregation):
    def __init__(self, channels, groups, **options):
        super().__init__(channels, groups, **options)
        self.offset_mask = nn.Linear(channels, math.ceil(3 * self.samples / 8) * 8)

    def forward(self, x):
        return self.after(DCNv4Function.apply(self.before(x), self.offset_mask(x), *self.options))


class AggregationNet(nn.Module):
    """A stem and a residual block for each layer, as in InternImage."""

    def __init__(self, *layers):
        super().__init__()
        channels = layers[0].before.in_features
        self.stem = nn.Conv2d(3, channels, 4, 4)
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in layers)

    def forward(self, image):
        x = self.stem(image).permute(0, 2, 3, 1)
        for layer, norm in zip(self.layers, self.norms):
            x = x + norm(layer(x))
        return x


class ChannelsFirstNet(nn.Module):
    """DCNv4 as YOLO's forks wrap it, and then a head with GroupNorm and a DCNv2 layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.layer, self.norm = nn.Conv2d(3, 64, 4, 4), DCNv4(64, 4), nn.BatchNorm2d(64)
        self.head = nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.GroupNorm(8, 64), nn.ReLU())
        self.offset, self.conv = nn.Conv2d(64, 18, 3, 1, 1), DeformConv2d(64, 32, 3, 1, 1)

    def forward(self, image):
        x = self.layer(self.stem(image).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        x = self.head(self.norm(x).relu())
        return nn.functional.silu(self.conv(x, self.offset(x)))


class _DCNv2(Function):
    @staticmethod
    def forward(
        ctx, input, offset, mask, weight, bias, stride, padding, dilation, deformable_groups
    ):
        missing_extension()

    @staticmethod
    def expected(x, offset, mask, weight, bias, stride, padding, dilation, groups):
        return truth(
            nodes.CONV,
            [x, offset, mask, weight.permute(0, 2, 3, 1), bias],
            stride=(stride,) * 2,
            padding=(padding,) * 4,
            dilation=(dilation,) * 2,
            offset_groups=groups,
            mask_mode=1,
        )


dcn_v2_conv = _DCNv2.apply


class DCN(nn.Conv2d):
    """The DCNv2 repository's layer, which calls an alias of `apply`."""

    def __init__(self, inputs, outputs, stride=1, groups=1):
        super().__init__(inputs, outputs, 3)
        self.options = (stride, 1, 1, groups)
        self.conv_offset_mask = nn.Conv2d(inputs, 27 * groups, 3, stride, 1)

    def forward(self, x):
        first, second, mask = self.conv_offset_mask(x).chunk(3, 1)
        return self.convolve(x, torch.cat([first, second], 1), mask.sigmoid())

    def convolve(self, *tensors):
        return dcn_v2_conv(*tensors, self.weight, self.bias, *self.options)


class DCNv2Function(Function):
    def __init__(self, *options):
        self.stride, self.padding, self.dilation, self.deformable_groups = options

    def forward(self, input, offset, mask, weight, bias):
        missing_extension()

    def expected(self, *tensors):
        options = self.stride, self.padding, self.dilation, self.deformable_groups
        return _DCNv2.expected(*tensors, *options)


class OldDCN(DCN):
    """CenterNet's own copy, in the style from before PyTorch 1.3."""

    def convolve(self, *tensors):
        return DCNv2Function(*self.options)(*tensors, self.weight, self.bias)


class MSDeformAttnFunction(Function):
    @staticmethod
    def forward(
        ctx, value, value_spatial_shapes, value_level_start_index, sampling_locations,
        attention_weights, im2col_step,
    ):  # fmt: skip
        missing_extension()

    @staticmethod
    def expected(value, shapes, _, locations, weights, __):
        inputs = [value, shapes, locations.flatten(3, 4), weights.flatten(3)]
        return truth(nodes.ATTN, inputs, points=[weights.shape[-1]] * len(shapes))


class MultiScaleDeformableAttnFunction_fp32(MSDeformAttnFunction):
    """BEVFormer's name for the same call."""

    forward = staticmethod(lambda *args: missing_extension())
    forward.__func__.__wrapped__ = MSDeformAttnFunction.forward


class FlashDeformAttnFunction(Function):
    @staticmethod
    def forward(
        ctx, value, value_spatial_shapes, value_level_start_index, sampling_loc_attn, im2col_step,
        K=8,
    ):  # fmt: skip
        missing_extension()

    @staticmethod
    def expected(value, shapes, _, packed, __, points):
        inputs = [value, shapes, packed]
        return truth(nodes.ATTN, inputs, points=[points] * len(shapes), packed=1, softmax=1)


class MSDeformAttn(nn.Module):
    """Two heads over an image and its half, with a query at each pixel of the half."""

    def __init__(self, function=MSDeformAttnFunction):
        super().__init__()
        self.function = function
        self.value, self.offsets = nn.Linear(3, 16), nn.Linear(3, 2 * 2 * 3 * 2)
        self.logits = nn.Linear(3, 2 * 2 * 3)

    def forward(self, image):
        levels = [image, nn.functional.avg_pool2d(image, 2)]
        shapes = torch.as_tensor([level.shape[2:] for level in levels])
        pixels = [level.flatten(2).transpose(1, 2) for level in levels]
        value = self.value(torch.cat(pixels, 1)).reshape(len(image), -1, 2, 8)
        rows = (len(image), pixels[1].shape[1], 2)
        locations = self.offsets(pixels[1]).reshape(*rows, 2, 3, 2).sigmoid()
        return self.attend(value, shapes, locations, self.logits(pixels[1]).reshape(*rows, 6))

    def attend(self, value, shapes, locations, logits):
        weights = logits.softmax(-1).reshape(locations.shape[:-1])
        return self.function.apply(value, shapes, None, locations, weights, 64)


class FlashDeformAttn(MSDeformAttn):
    rounded = True

    def attend(self, value, shapes, locations, logits):
        locations = locations.flatten(-3).half() if self.rounded else locations.flatten(-3)
        packed = torch.cat([locations, logits], -1)
        return FlashDeformAttnFunction.apply(value, shapes, None, packed, 64, 3)
