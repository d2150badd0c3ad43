"""Seeded transformers models with real head sizes, by default as shallow as they can be."""

import math
import re

import torch
import transformers
from torch import nn


def seeded(model, conv_gain=1.0):
    """Give every weight a value that matters: stock initialisation zeroes offsets and box heads."""
    generator = torch.Generator().manual_seed(0)

    def normal(tensor, deviation, mean=0.0):
        tensor.data = mean + deviation * torch.randn(tensor.shape, generator=generator)

    for name, module in model.named_modules():
        weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
        if not isinstance(weight, torch.Tensor):
            continue
        if isinstance(module, nn.Embedding):
            normal(weight, 1)
        elif weight.dim() == 1:
            normal(weight, 0.05, 1)
        else:
            # Steep box heads would make the next layer's samples, and so the outputs, chaotic.
            # Strong attention among queries would spread one swap at the top-k's edge to all rows.
            gain = 0.3 if re.search(r"bbox|decoder.*(self|cross)_attn\.o", name) else 1
            # Without this the image fades from layer to layer, and the top-k scores tie.
            gain *= conv_gain if isinstance(module, nn.Conv2d) else 1
            normal(weight, gain / math.sqrt(weight[0].numel()))
        if isinstance(bias, torch.Tensor):
            normal(bias, 1 if "offset" in name else 0.05)
    return model.eval()


def build(name, conv_gain=1.0, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    config = kind.config_class(**options)
    config.tie_word_embeddings = False  # it would fail to tie the heads of a single layer
    return seeded(kind(config), conv_gain)


def resnet(kind=transformers.ResNetConfig, stages=(2, 3, 4), width=16):
    """Every stage is one block, all of one width."""
    return kind(
        embedding_size=width,
        hidden_sizes=[width] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_indices=list(stages),
    )


def hgnet(stages=(2, 3, 4)):
    return transformers.HGNetV2Config(
        stem_channels=[3, 8, 16],
        stage_in_channels=[16] * 4,
        stage_mid_channels=[8] * 4,
        stage_out_channels=[16] * 4,
        hidden_sizes=[16] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        stage_light_block=[False] * 4,
        stage_kernel_size=[3] * 4,
        out_indices=list(stages),
    )


SHALLOW = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "num_labels": 8,
    "num_queries": 100,
}
HYBRID = {**SHALLOW, "encoder_in_channels": [16] * 3, "encoder_hidden_dim": 32}
HYBRID["decoder_in_channels"] = [32] * 3


def deformable_detr(**options):
    return build("DeformableDetrForObjectDetection", backbone_config=resnet(), **SHALLOW, **options)


def rt_detr(name="RTDetrForObjectDetection", **options):
    backbone = resnet(transformers.RTDetrResNetConfig)
    return shorten(build(name, 1.2, backbone_config=backbone, **HYBRID, **options))


def d_fine(name="DFineForObjectDetection", **options):
    options = {"decoder_n_points": [3, 6, 3], "depth_mult": 0.34, **HYBRID, **options}
    return shorten(build(name, 1.2, backbone_config=hgnet(), **options))


def shorten(model):
    """Drop the neck's repeated blocks, whose number no configuration sets."""
    for module in list(model.modules()):
        if isinstance(getattr(module, "bottlenecks", None), (nn.Sequential, nn.ModuleList)):
            module.bottlenecks = module.bottlenecks[:0]
    return model


def mask2former(backbone=None):
    return build(
        "Mask2FormerForUniversalSegmentation",
        backbone_config=backbone or resnet(stages=(1, 2, 3, 4)),
        encoder_layers=1,
        decoder_layers=2,  # it has one fewer
        encoder_feedforward_dim=64,
        dim_feedforward=64,
        mask_feature_size=32,
        num_labels=8,
        num_queries=20,
    )


def oneformer():
    return build(
        "OneFormerForUniversalSegmentation",
        backbone_config=resnet(stages=(1, 2, 3, 4)),
        encoder_layers=1,
        decoder_layers=2,
        query_dec_layers=1,
        encoder_feedforward_dim=64,
        dim_feedforward=64,
        task_seq_len=8,
        num_labels=8,
        num_queries=20,
    )


VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "out_indices": [1, 2]}
PLAIN = {"decoder_layers": 1, "decoder_ffn_dim": 64, "c2f_num_blocks": 1, "group_detr": 1}
PLAIN.update(num_labels=8, num_queries=20, decoder_n_points=2)


def rf_detr(name="RfDetrForObjectDetection", **options):
    # Trained at another size, so that it resizes its position embeddings with antialiasing.
    backbone = transformers.RfDetrDinov2Config(**VIT, image_size=192, patch_size=16, num_windows=2)
    return build(name, backbone_config=backbone, **PLAIN, **options)


def lw_detr():
    backbone = transformers.LwDetrViTConfig(
        **VIT, image_size=128, num_windows=4, window_block_indices=[0]
    )
    options = {**PLAIN, "projector_scale_factors": [1.0]}
    return build("LwDetrForObjectDetection", backbone_config=backbone, **options)


TEXT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT.update(intermediate_size=32, vocab_size=3000)


def grounding_dino(name="GroundingDinoForObjectDetection"):
    options = {**SHALLOW, "decoder_layers": 2, "max_text_len": 16}
    text = transformers.BertConfig(**TEXT)
    return build(name, backbone_config=resnet(), text_config=text, **options)


def deformable_detr_r50():
    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4])
    return build("DeformableDetrForObjectDetection", backbone_config=backbone, num_labels=91)


def rt_detr_r18():
    backbone = transformers.RTDetrResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    options = {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5}
    options.update(decoder_layers=3, num_labels=80)
    return build("RTDetrForObjectDetection", 1.2, backbone_config=backbone, **options)


class RTDetrDecoder(nn.Module):
    """RT-DETR-R18's three decoder layers and their heads, for a 640×640 image."""

    LEVELS = ((80, 80), (40, 40), (20, 20))

    def __init__(self):
        super().__init__()
        options = {**HYBRID, "decoder_layers": 3, "decoder_ffn_dim": 1024, "num_labels": 80}
        backbone = resnet(transformers.RTDetrResNetConfig)
        whole = build("RTDetrForObjectDetection", backbone_config=backbone, **options)
        self.decoder = whole.model.decoder

    def forward(self, memory, queries, boxes):
        result = self.decoder(
            inputs_embeds=queries,
            encoder_hidden_states=memory,
            reference_points=boxes,
            spatial_shapes=torch.tensor(self.LEVELS),
            spatial_shapes_list=list(self.LEVELS),
        )
        return {
            "logits": result.intermediate_logits[:, -1],
            "pred_boxes": result.intermediate_reference_points[:, -1],
        }
