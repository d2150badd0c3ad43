"""The scores and boxes of every anchor of mmdet's dense heads, before any is chosen."""

from __future__ import annotations

import inspect
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from . import coders

#: The classes whose way from the outputs of one image to its boxes `levels` has.
KINDS = ("BaseDenseHead", "FoveaHead", "GFLHead", "RepPointsHead", "TOODHead")


class Level(NamedTuple):
    #: [N, anchors, classes]
    scores: Tensor
    #: [N, anchors, 4], by their corners.
    boxes: Tensor
    #: [N, anchors], such as the centerness.
    factors: Tensor | None


def owner(part: object, method: str) -> str:
    """The name of the class from which `part` has this method."""
    return next((kind.__name__ for kind in type(part).__mro__ if method in vars(kind)), "")


def levels(head: Any, features: Sequence[Tensor], limits: Tensor) -> Iterator[Level]:
    kind, (maps, regressions, *factors) = owner(head, "_predict_by_feat_single"), head(features)
    grids = head.prior_generator.grid_priors([each.shape[2:] for each in maps], device="cpu")
    for level, (priors, (stride, _)) in enumerate(zip(grids, head.prior_generator.strides)):
        scores = _rows(maps[level], head.cls_out_channels)
        if kind != "TOODHead":
            scores = activated(head, scores, head.use_sigmoid_cls)
        values = _rows(regressions[level], 4 * (head.reg_max + 1) if kind == "GFLHead" else 4)
        if kind == "GFLHead":
            shares = values.reshape(values.shape[0], -1, 4, head.reg_max + 1).softmax(3)
            distances = (shares * head.integral.project).sum(3) * stride
            boxes = coders.decoded(head.bbox_coder, coders.centres(priors), distances, limits)
        elif kind == "TOODHead":
            boxes = values * stride
        elif kind == "FoveaHead":
            distances = values.exp() * head.base_edge_list[level]
            boxes = coders.clipped(coders.around(priors, distances), limits - 1)
        elif kind == "RepPointsHead":
            boxes = coders.clipped(values * stride + torch.cat([priors, priors], 1), limits)
        else:
            boxes = coders.decoded(head.bbox_coder, priors, values, limits)
        own = factors[0][level].permute(0, 2, 3, 1).flatten(1).sigmoid() if factors else None
        yield Level(scores, boxes, own)


def may_have_factors(head: Any) -> bool:
    """Its loss takes its outputs first, and VFNet's third one serves only training."""
    third = list(inspect.signature(head.loss_by_feat).parameters)[2:3]
    scales = owner(head, "_predict_by_feat_single") == "BaseDenseHead"
    return scales and third not in (["batch_gt_instances"], ["bbox_preds_refine"])


def yolox_table(head: Any, features: Sequence[Tensor]) -> Tensor:
    """[N, anchors, 4 + classes]: centres and sizes, and the scores times the objectness."""
    outputs = head(features)
    sizes = [each.shape[2:] for each in outputs[0]]
    priors = torch.cat(head.prior_generator.grid_priors(sizes, device="cpu", with_stride=True))
    logits, values, objectness = (
        torch.cat([each.flatten(2) for each in maps], 2).transpose(1, 2) for maps in outputs
    )
    centres = values[..., :2] * priors[:, 2:] + priors[:, :2]
    sides = values[..., 2:].exp() * priors[:, 2:]
    return torch.cat([centres, sides, logits.sigmoid() * objectness.sigmoid()], 2)


def activated(head: Any, logits: Tensor, sigmoid: bool) -> Tensor:
    """The scores [N, rows, classes] of a dense head or a box head, without the background's."""
    if getattr(head.loss_cls, "custom_cls_channels", False):
        scores = head.loss_cls.get_activation(logits.flatten(0, 1))
        scores = scores.reshape(-1, logits.shape[1], scores.shape[1])
    else:
        scores = logits.sigmoid() if sigmoid else logits.softmax(2)
    return scores[..., : head.num_classes]


def _rows(maps: Tensor, columns: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(maps.shape[0], -1, columns)
