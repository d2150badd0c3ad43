"""Trains a detector: python -m benchmarks.detectors.train NAME DATA

DATA holds the folder `train` and its labels, `train.json`.
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.nn import functional

from . import bccd, models

PRETRAINED = "resnet18.a1_in1k"
BATCH = {"centernet": 32, "rtdetr": 16}
STEPS = {"centernet": 1000, "rtdetr": 900}
#: From the name of a weight in timm's ResNet to its name in transformers'.
_RENAMES = (
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample.0", "shortcut.convolution"),
    (r"downsample.1", "shortcut.normalization"),
)


def start_from_resnet(model: nn.Module, file: str | None) -> nn.Module:
    """Load the pretrained weights into the model's backbone, and return that."""
    source = {"file": file} if file else None
    resnet = timm.create_model(PRETRAINED, pretrained=True, pretrained_cfg_overlay=source)
    weights = {}
    for name, tensor in resnet.state_dict().items():
        for old, new in _RENAMES:
            name = re.sub(old, new, name)
        weights[name] = tensor
    backbone = next(m for m in model.modules() if isinstance(m, transformers.ResNetBackbone))
    backbone.load_state_dict({name: weights[name] for name in backbone.state_dict()})
    return backbone


def augmented(images: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """Flipped, zoomed, shifted and tinted at random.

    `objects` is [image, row, 5]: a box as in `bccd.Boxes`, then its class, or -1 for no object.
    """
    count, device = len(images), images.device

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(count, *shape, device=device).uniform_(low, high)

    zoom = uniform(0.8, 1.25, 1) * uniform(0.93, 1.07, 2) * uniform(-1, 1, 2).sign()
    shift = uniform(-0.15, 0.15, 2)
    inverse = torch.cat([torch.diag_embed(1 / zoom), (-2 * shift / zoom)[..., None]], 2)
    grid = functional.affine_grid(inverse, list(images.shape), align_corners=False)
    images = images * uniform(0.8, 1.2, 1, 1, 1) + uniform(-0.25, 0.25, 3, 1, 1)
    images = functional.grid_sample(images, grid, align_corners=False)

    centres = (objects[..., :2] - 0.5) * zoom[:, None] + shift[:, None] + 0.5
    sizes = objects[..., 2:4] * zoom.abs()[:, None]
    low, high = (centres - sizes / 2).clamp(0, 1), (centres + sizes / 2).clamp(0, 1)
    visible = (high - low).prod(-1) > (0.4 * sizes.prod(-1)).clamp(min=1e-4)
    labels = objects[..., 4:].where(visible[..., None], -1)
    return images, torch.cat([(low + high) / 2, high - low, labels], -1)


def peak_loss(heat: Tensor, objects: Tensor) -> Tensor:
    """CenterNet's focal loss, for logits [image, class, y, x] that should peak at the centres."""
    height, width = heat.shape[2:]
    boxes = objects[..., :4] * heat.new_tensor([width, height] * 2)
    cells, spread = boxes[..., :2].floor(), (boxes[..., 2:] / 10).clamp(min=0.5)
    along_x, along_y = (
        (torch.arange(length, device=heat.device) - cells[..., i, None]) / spread[..., i, None]
        for i, length in enumerate((width, height))
    )
    peaks = torch.exp(-(along_y[..., None] ** 2 + along_x[:, :, None] ** 2) / 2)
    kinds = [objects[..., 4, None, None] == kind for kind in range(len(bccd.CLASSES))]
    target = torch.stack([(peaks * kind).amax(1) for kind in kinds], 1)
    hit = -functional.logsigmoid(heat) * (1 - heat.sigmoid()) ** 2
    miss = -functional.logsigmoid(-heat) * heat.sigmoid() ** 2 * (1 - target) ** 4
    return hit.where(target == 1, miss).sum() / (objects[..., 4] >= 0).sum()


def centernet_loss(model: nn.Module, images: Tensor, objects: Tensor) -> Tensor:
    heat, size, shift = model(images).values()
    height, width = heat.shape[2:]
    boxes = objects[..., :4] * heat.new_tensor([width, height] * 2)
    cells, present = boxes[..., :2].floor(), objects[..., 4] >= 0
    places = ((cells[..., 1] * width + cells[..., 0]) * present).long()
    found = torch.cat([shift, size], 1).flatten(2).gather(2, places[:, None].expand(-1, 4, -1))
    wanted = torch.cat([boxes[..., :2] - cells, boxes[..., 2:]], -1)
    errors = (found.transpose(1, 2) - wanted).abs() * heat.new_tensor([1, 1, 0.2, 0.2])
    return peak_loss(heat, objects) + errors[present].sum() / present.sum()


def rtdetr_loss(model: nn.Module, images: Tensor, objects: Tensor) -> Tensor:
    """Its own loss reaches only the cells that became queries, which a platelet's seldom does at
    first. So the scores of the finer level learn as a heat map too.
    """
    present = objects[..., 4] >= 0
    rows, counts = objects[present], present.sum(1).tolist()
    pairs = zip(rows[:, :4].split(counts), rows[:, 4].long().split(counts))
    result = model(images, labels=[{"boxes": b, "class_labels": c} for b, c in pairs])
    height, width = bccd.HEIGHT // 8, bccd.WIDTH // 8
    heat = result.enc_outputs_class[:, : height * width].mT.unflatten(2, (height, width))
    return result.loss + 3 * peak_loss(heat, objects)


LOSSES = {"centernet": centernet_loss, "rtdetr": rtdetr_loss}


def train(name: str, data: Path, steps: int, pretrained: str | None) -> nn.Module:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    labels = bccd.read_labels(data / "train.json")
    pixels = np.concatenate([bccd.load_image(data / "train" / file) for file in labels])
    rows = [torch.tensor(np.c_[one.boxes, one.labels]).float() for one in labels.values()]
    images = torch.from_numpy(pixels).to(device)
    objects = nn.utils.rnn.pad_sequence(rows, True, -1).to(device)

    model = models.UNTRAINED[name]().to(device).train()
    backbone = list(start_from_resnet(model, pretrained).parameters())
    rest = [p for p in model.parameters() if not any(p is other for other in backbone)]
    groups = [{"params": backbone}, {"params": rest}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [5e-4, 1e-3], steps, pct_start=0.1)
    for step in range(steps):
        chosen = torch.randperm(len(images), device=device)[: BATCH[name]]
        loss = LOSSES[name](model, *augmented(images[chosen], objects[chosen]))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"{name}, step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LOSSES)
    parser.add_argument("data", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=models.WEIGHTS, help="a folder")
    parser.add_argument("--steps", type=int, help=f"by default {STEPS}")
    parser.add_argument("--pretrained", help=f"a file of {PRETRAINED}, in place of the download")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    steps = options.steps or STEPS[options.name]
    model = train(options.name, options.data, steps, options.pretrained)
    save_model(model.half().cpu(), str(options.output / f"{options.name}.safetensors"))


if __name__ == "__main__":
    main()
