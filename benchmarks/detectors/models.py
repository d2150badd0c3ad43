"""The two networks. Both start with ResNet-18 as far as the first block of its third stage."""

from __future__ import annotations

from pathlib import Path

import transformers
from safetensors.torch import load_model
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from .bccd import CLASSES

WEIGHTS = Path(__file__).with_name("weights")
_CHANNELS = [64, 128, 256]
_NECK = 64


def _backbone(stages: list[int]) -> transformers.ResNetConfig:
    # It reads `out_indices` from keywords that its signature does not declare.
    return transformers.ResNetConfig(  # type: ignore[call-arg]
        hidden_sizes=_CHANNELS, depths=[2, 2, 1], layer_type="basic", out_indices=stages
    )


class Merge(nn.Module):
    """DCNv2 on a coarse map, which is then doubled in size and added to a fine one."""

    def __init__(self, coarse: int, fine: int) -> None:
        super().__init__()
        self.offset_mask = nn.Conv2d(coarse, 27, 3, padding=1)
        self.conv = DeformConv2d(coarse, _NECK, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(_NECK)
        self.lateral = nn.Conv2d(fine, _NECK, 1)
        for parameter in self.offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        offset, mask = self.offset_mask(coarse).split([18, 9], 1)
        coarse = self.norm(self.conv(coarse, offset, mask.sigmoid())).relu()
        return nn.functional.interpolate(coarse, scale_factor=2) + self.lateral(fine)


class CenterNet(nn.Module):
    """At a quarter of the image's size: class logits, and a box's size and shift in cells."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = transformers.ResNetBackbone(_backbone([1, 2, 3]))
        self.eighth, self.quarter = Merge(_CHANNELS[2], _CHANNELS[1]), Merge(_NECK, _CHANNELS[0])
        self.heads = nn.ModuleDict()
        # A size starts near a red cell's, and a score near 0.1.
        for name, count, bias in (
            ("heatmap", len(CLASSES), -2.2),
            ("size", 2, 12),
            ("shift", 2, 0),
        ):
            last = nn.Conv2d(_NECK, count, 1)
            nn.init.constant_(last.get_parameter("bias"), bias)
            self.heads[name] = nn.Sequential(nn.Conv2d(_NECK, _NECK, 3, 1, 1), nn.ReLU(), last)

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        quarter, eighth, sixteenth = self.backbone(image).feature_maps
        features = self.quarter(self.eighth(sixteenth, eighth), quarter)
        return {name: head(features) for name, head in self.heads.items()}


def rtdetr() -> nn.Module:
    options = {
        "backbone_config": _backbone([2, 3]),
        "freeze_backbone_batch_norms": False,
        "id2label": dict(enumerate(CLASSES)),
        "feat_strides": [8, 16],
        "num_feature_levels": 2,
        "encoder_in_channels": _CHANNELS[1:],
        "encoder_hidden_dim": 96,
        "encoder_attention_heads": 3,
        "encoder_ffn_dim": 192,
        "encode_proj_layers": [1],
        "hidden_expansion": 0.5,
        "decoder_in_channels": [96, 96],
        "d_model": 128,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 256,
        "decoder_layers": 2,
        "num_queries": 100,
    }
    return transformers.RTDetrForObjectDetection(transformers.RTDetrConfig.from_dict(options))


UNTRAINED = {"centernet": CenterNet, "rtdetr": rtdetr}


def trained(name: str, folder: Path = WEIGHTS) -> nn.Module:
    """In FP32, ready for inference."""
    model = UNTRAINED[name]()
    load_model(model, folder / f"{name}.safetensors")
    return model.eval()
