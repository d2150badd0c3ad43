"""Seeded parts and models at their published sizes, for the engines' benchmark."""

import torch
import transformers
from torch import nn

from . import detectors, research


class DFineDecoder(detectors.RTDetrDecoder):
    """D-FINE-S's three decoder layers and their heads, for a 640×640 image."""

    def __init__(self):
        nn.Module.__init__(self)
        whole = detectors.d_fine(decoder_layers=3, decoder_ffn_dim=1024, num_labels=80)
        self.decoder = whole.model.decoder


class RFDetrDecoder(nn.Module):
    """RF-DETR-Nano's two decoder layers and its heads, for a 384×384 image."""

    LEVELS = ((24, 24),)

    def __init__(self):
        super().__init__()
        backbone = transformers.RfDetrDinov2Config(**detectors.VIT)
        options = {
            **detectors.PLAIN,
            "decoder_layers": 2,
            "decoder_ffn_dim": 2048,
            "num_labels": 91,
        }
        whole = detectors.build("RfDetrForObjectDetection", backbone_config=backbone, **options)
        self.decoder, self.classes, self.boxes = (
            whole.model.decoder,
            whole.class_embed,
            whole.bbox_embed,
        )

    def forward(self, memory, queries, boxes):
        boxes = boxes.sigmoid()
        hidden = self.decoder(
            inputs_embeds=queries,
            encoder_hidden_states=memory,
            reference_points=boxes,
            spatial_shapes=torch.tensor(self.LEVELS),
            spatial_shapes_list=list(self.LEVELS),
            valid_ratios=torch.ones(1, 1, 2),
        ).last_hidden_state
        (centres, sizes), (shifts, growth) = boxes.split(2, -1), self.boxes(hidden).split(2, -1)
        refined = torch.cat([centres + shifts * sizes, growth.exp() * sizes], -1)
        return {"logits": self.classes(hidden), "pred_boxes": refined}


def with_inputs(decoder):
    """The decoder, its memory, queries and boxes for two images, and no dynamic axes."""
    torch.manual_seed(0)
    centres, sizes = torch.rand(2, 300, 2), 0.05 + 0.3 * torch.rand(2, 300, 2)
    boxes = torch.cat([centres, sizes], -1).logit(1e-3)
    cells = sum(height * width for height, width in decoder.LEVELS)
    return decoder.eval(), (torch.randn(2, cells, 256), torch.randn(2, 300, 256), boxes), None


class Halving(nn.Module):
    """A strided convolution and a LayerNorm, on channels-last maps."""

    def __init__(self, before, after, bias=True):
        super().__init__()
        self.conv, self.norm = (
            nn.Conv2d(before, after, 3, 2, 1, bias=bias),
            nn.LayerNorm(after, 1e-6),
        )

    def forward(self, x):
        return self.norm(self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mixing = nn.Sequential(nn.LayerNorm(width, 1e-6), research.DCNv4(width, width // 16))
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, 1e-6), *layers)

    def forward(self, x):
        x = x + self.mixing(x)
        return x + self.mlp(x)


class FlashInternImage(nn.Module):
    """The classifier; by default FlashInternImage-T."""

    def __init__(self, depths=(4, 4, 18, 4), width=64):
        super().__init__()
        layers = [Halving(3, width // 2), nn.GELU(), Halving(width // 2, width)]
        for stage, depth in enumerate(depths):
            if stage:
                layers.append(Halving(width, width := 2 * width, bias=False))
            layers += [*(Block(width) for _ in range(depth)), nn.LayerNorm(width, 1e-6)]
        self.stages, wider = nn.Sequential(*layers), width * 3 // 2
        self.neck = nn.Sequential(
            nn.Conv2d(width, wider, 1, bias=False), nn.BatchNorm2d(wider), nn.GELU()
        )
        self.head = nn.Linear(wider, 1000)

    def forward(self, image):
        maps = self.stages(image.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return {"logits": self.head(self.neck(maps).mean((2, 3)))}


def flash_intern_image(**options):
    model = detectors.seeded(FlashInternImage(**options))
    for block in model.modules():
        if isinstance(block, Block):  # or 30 blocks of unnormalised weights would be chaotic
            block.mixing[1].after.weight.data *= 0.1
    return model


@torch.no_grad()
def rf_detr_seg_nano():
    """rfdetr's object, whose masks are discs of about a fifth of a side, in any image.

    Seeded masks would be noise all over the frame. So the backbone follows mainly its positions,
    and the head's last two layers are fitted: each query picks a prototype with one bump.
    """
    import rfdetr

    torch.manual_seed(0)
    made = rfdetr.RFDETRSegNano(pretrain_weights=None, device="cpu")
    network, side = detectors.seeded(made.model.model), made.model.resolution
    head, (count, width) = (
        network.segmentation_head,
        (network.num_queries, network.query_feat.embedding_dim),
    )
    generator = torch.Generator().manual_seed(0)

    def distances(cells, centres):
        places = (torch.arange(cells) + 0.5) / cells
        return torch.cdist(torch.cartesian_prod(places, places), centres)

    table = network.backbone[0].encoder.encoder.embeddings.position_embeddings[0, 1:]
    waves = distances(round(len(table) ** 0.5), torch.rand(table.shape[1], 2, generator=generator))
    table.copy_(30 * torch.cos(12 * waves))
    network.query_feat.weight *= 10

    seen = {head.spatial_features_proj: None, head.query_features_proj: None}
    hooks = [each.register_forward_pre_hook(lambda m, x: seen.update({m: x[0]})) for each in seen]
    network(torch.randn(2, 3, side, side, generator=generator))
    for hook in hooks:
        hook.remove()
    cells, queries = seen.values()
    centres = 0.1 + 0.8 * torch.rand(width, 2, generator=generator)
    bumps = 0.5 ** (distances(cells.shape[2], centres) / 0.1) ** 2
    _fit(head.spatial_features_proj, cells.flatten(2).mT, bumps)
    _fit(head.query_features_proj, queries, 10 * torch.eye(count, width))
    head.bias.fill_(-5)
    return made


def _fit(layer, inputs, wanted):
    """Ridge regression, so that the layer gives `wanted` for each of the batch's rows."""
    rows = nn.functional.pad(inputs.flatten(0, 1), (0, 1), value=1).double()
    gram = rows.T @ rows
    gram += 1e-2 * gram.diag().mean() * torch.eye(len(gram))
    solved = torch.linalg.solve(gram, rows.T @ wanted.repeat(len(inputs), 1).double())
    layer.weight.copy_(solved[:-1].T.reshape(layer.weight.shape))
    layer.bias.copy_(solved[-1])
