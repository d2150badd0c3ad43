"""Small networks on mmcv's operators."""

import torch
from torch import nn
from torchvision.ops import roi_align

from trt_deform_export import without_extensions
from trt_deform_export.models.mmdet.rcnn import best_after_nms


def operators():
    with without_extensions():
        from mmcv import ops
    return ops


class DyHead(nn.Module):
    """DyHead's spatial step for the middle of three levels, whose offsets serve all three."""

    def __init__(self, channels=16):
        super().__init__()
        conv = operators().ModulatedDeformConv2d
        self.stem = nn.Conv2d(3, channels, 4, 4)
        self.offset = nn.Conv2d(channels, 27, 3, padding=1)
        self.low, self.mid, self.high = (conv(channels, channels, 3, s, 1) for s in (2, 1, 1))

    def forward(self, image):
        fine = self.stem(image)
        middle = torch.max_pool2d(fine, 2)
        both = self.offset(middle)
        offset, mask = both[:, :18], both[:, 18:].sigmoid()
        high = self.high(torch.max_pool2d(middle, 2), offset, mask)
        high = nn.functional.interpolate(high, scale_factor=2, mode="bilinear", align_corners=True)
        return self.low(fine, offset, mask) + self.mid(middle, offset, mask) + high


class RoiNms(nn.Module):
    """Pools and suppresses proposals in the first image: one is empty, and some score below 0."""

    def __init__(self, channels=16, count=12):
        super().__init__()
        ops, generator = operators(), torch.Generator().manual_seed(0)
        self.stem = nn.Conv2d(3, channels, 4, 4)
        self.conv = ops.ModulatedDeformConv2dPack(channels, channels, 3, padding=1)
        self.mean, self.max = ops.RoIAlign(3, 0.25), ops.RoIAlign(2, 0.25, 2, "max", False)
        self.nms = ops.nms
        corners, sides = torch.rand(2, count, 2, generator=generator)
        sides = (20 + 10 * sides) * (torch.arange(count) > 0)[:, None]
        self.register_buffer("boxes", torch.cat([24 * corners, 24 * corners + sides], 1))
        self.register_buffer("images", torch.zeros(count, 1))
        # Far enough apart for FP16 to keep their order.
        self.register_buffer("scores", torch.linspace(-1, 1, count))

    def forward(self, image):
        features = self.conv(self.stem(image))
        boxes = self.boxes + image[0, 0, 0, :1]
        rois = torch.cat([self.images, boxes], 1)
        pooled = self.mean(features, rois)
        kept, _ = self.nms(boxes, self.scores + 0.01 * pooled[:, 0, 0, 0], 0.4)
        return {"mean": pooled, "max": self.max(features, rois), "kept": kept}


class Restated(nn.Module):
    """What TensorRT would compute otherwise as it is written, on values that show it."""

    def __init__(self, count=48):
        super().__init__()
        steps = torch.arange(count)
        self.register_buffer("chain", steps[:, None] * torch.tensor([1.0, 0, 1, 0]))
        self.register_buffer("large", (1 << 27) + steps * 7 % 11)
        self.register_buffer("rois", torch.tensor([[0.0, 1, 2, 30, 20], [0] * 5, [0, 9, 2, 9, 30]]))
        self.register_buffer("shown", torch.ones(8, 8).tril(-1))

    def forward(self, image):
        one = (image[0, 0, 0, :1].abs() < 1e3).long()  # keeps all of it from being folded
        chains = (self.chain + one * torch.tensor([0.0, 0, 8, 8])).expand(3, -1, -1)
        allowed = (self.chain[:, 0] >= one * torch.arange(3)[:, None]).float()
        scores = (allowed * torch.linspace(1, 0.1, len(self.chain)))[..., None]
        table = torch.cat([chains, scores, 0 * scores], 2)
        large, rows = self.large * one, image[:, :, :8, :8]
        masked, hidden = rows.clone(), rows < rows.mean()
        masked[~hidden] += rows[~hidden].exp()
        hidden[torch.where(hidden.all(-1))] = False
        return {
            "kept": best_after_nms(table, 0.7, 30)[0],
            "pooled": roi_align(image, self.rois * one, 2, 0.3, aligned=True),
            "largest": large.argmax(0, keepdim=True),
            "sums": large[:15].cumsum(0) % 16,
            "attended": nn.functional.scaled_dot_product_attention(
                rows, rows, rows, self.shown * one > 0
            ),
            "folded": nn.functional.fold(
                image.reshape(1, 48, 16), (11, 7), (2, 3), (3, 1), (0, 1), 2
            ),
            "masked": masked.masked_fill(hidden, -1e4).softmax(-1),
            "repeated": rows[0].repeat_interleave(2, -1),
        }
