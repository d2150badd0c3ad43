"""The demo's network and photograph."""

from __future__ import annotations

import math

import timm
import torch
from skimage import data
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from trt_deform.errors import raise_if_exhausted

WEIGHTS = "resnet18.a1_in1k"


class DCNv2(nn.Module):
    """A 3×3 convolution made deformable, with offsets small enough to keep what it has learnt."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        channels, stride = conv.in_channels, conv.stride[0]
        self.offset_mask = nn.Conv2d(channels, 27, 3, stride, 1)
        self.conv = DeformConv2d(channels, conv.out_channels, 3, stride, 1, bias=False)
        nn.init.normal_(self.offset_mask.weight, std=0.25 / math.sqrt(9 * channels))
        self.conv.weight.data = 2 * conv.weight.data  # the mask is near sigmoid(0), a half

    def forward(self, x: Tensor) -> Tensor:
        offset, mask = self.offset_mask(x).split([18, 9], 1)
        return self.conv(x, offset, mask.sigmoid())


def make_model() -> tuple[nn.Module, bool]:
    """ResNet-18 with DCNv2 in its last two stages, and whether its weights are the trained ones."""
    with torch.random.fork_rng([]):
        try:
            model, trained = timm.create_model(WEIGHTS, pretrained=True), True
        except Exception as error:  # the hub's client has many ways to say that it is offline
            raise_if_exhausted(error, f"Cannot load {WEIGHTS}")
            print(f"Could not download {WEIGHTS} ({type(error).__name__}); using seeded weights.")
            torch.manual_seed(0)
            model, trained = timm.create_model("resnet18", zero_init_last=False), False
        torch.manual_seed(0)
        for block in (
            *model.get_submodule("layer3").children(),
            *model.get_submodule("layer4").children(),
        ):
            for name in ("conv1", "conv2"):
                setattr(block, name, DCNv2(getattr(block, name)))
    return model.eval(), trained


def photograph(height: int = 224, width: int = 224) -> Tensor:
    """A cat, as [1, 3, height, width] with ImageNet's normalisation."""
    image = torch.from_numpy(data.chelsea()).permute(2, 0, 1)[None, :, :, 75:375] / 255
    image = nn.functional.interpolate(image, (height, width), mode="bilinear", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((image - mean) / deviation).contiguous()


def labels() -> list[str]:
    classes = timm.data.ImageNetInfo()
    return [classes.index_to_description(index) for index in range(classes.num_classes())]
