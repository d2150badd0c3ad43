"""mmdet's Faster, Mask and Cascade R-CNN up to their box heads, with outputs of fixed shapes.

mmdet's own code branches on how many proposals survive and which level each falls to.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from trt_deform.formats.detector import MAX_ROWS
from trt_deform.operators.decode import HEADS, Decode
from trt_deform_export.ops import emit

from .coders import DECODERS, decoded

if TYPE_CHECKING:
    from mmdet.models import BaseRoIHead, BBoxHead, RPNHead, SingleRoIExtractor, TwoStageDetector

NMS_SETTINGS = {"type", "iou_threshold", "split_thr"}
_ROI_HEADS = ("StandardRoIHead", "CascadeRoIHead", "DynamicRoIHead", "MaskScoringRoIHead")


def is_plain(detector: TwoStageDetector) -> bool:
    """Whether `box_outputs` computes what this two-stage detector does."""
    if not (detector.with_rpn and detector.with_roi_head):
        return False
    rpn, head = detector.rpn_head, detector.roi_head
    if not (is_named(rpn, "RPNHead") and is_named(head, *_ROI_HEADS)) or not rpn.use_sigmoid_cls:
        return False
    settings, stages = rpn.test_cfg, _stages(head)
    coders = [rpn.bbox_coder, *(box_head.bbox_coder for _, box_head in stages[:-1])]
    return (
        settings.nms.get("type", "nms") == "nms"
        and settings.nms.keys() <= NMS_SETTINGS
        and settings.get("nms_pre", -1) > 0
        and all(is_named(coder, *DECODERS) for coder in coders)
        and all(is_named(extractor, "SingleRoIExtractor") for extractor, _ in stages)
        and not any(box_head.custom_activation for _, box_head in stages[:-1])
    )


def limits_of(x: Tensor) -> Tensor:
    """The far corner of the images `x`, twice."""
    height, width = (torch.as_tensor(size, dtype=x.dtype) for size in x.shape[2:])
    return torch.stack([width, height, width, height])


def last_head(detector: TwoStageDetector) -> BBoxHead:
    return _stages(detector.roi_head)[-1][1]


def box_outputs(
    detector: TwoStageDetector, features: Sequence[Tensor], limits: Tensor
) -> dict[str, Tensor]:
    """Rows after the last proposal have a score of 0."""
    boxes, scores = _proposals(detector.rpn_head, features, limits)
    stages, logits = _stages(detector.roi_head), []
    for stage, (extractor, head) in enumerate(stages, 1):
        pooled = _pooled(extractor, features, boxes)
        if detector.roi_head.with_shared_head:
            pooled = detector.roi_head.shared_head(pooled)
        classes, deltas = (out.reshape(-1, boxes.shape[1], out.shape[1]) for out in head(pooled))
        logits.append(classes)
        if stage < len(stages):
            if not head.reg_class_agnostic:
                best = classes[..., : head.num_classes].argmax(2, keepdim=True)
                deltas = deltas.gather(2, 4 * best + torch.arange(4))
            boxes = decoded(head.bbox_coder, boxes, deltas, limits)
    return {
        "proposals": boxes,
        "proposal_scores": scores,
        "cls_scores": torch.stack(logits).mean(0),
        "bbox_preds": deltas,
    }


def is_named(part: object, *names: str) -> bool:
    return type(part).__name__ in names


def _stages(head: BaseRoIHead) -> list[tuple[SingleRoIExtractor, BBoxHead]]:
    if isinstance(head.bbox_head, nn.ModuleList):
        return list(zip(head.bbox_roi_extractor, head.bbox_head))
    return [(head.bbox_roi_extractor, head.bbox_head)]


def _proposals(rpn: RPNHead, features: Sequence[Tensor], limits: Tensor) -> tuple[Tensor, Tensor]:
    """Boxes [N, K, 4] and scores [N, K], best first."""
    settings, count = rpn.test_cfg, rpn.test_cfg.nms_pre
    anchors = rpn.prior_generator.grid_priors([f.shape[2:] for f in features], device="cpu")
    levels = []
    for level, (logits, deltas, priors) in enumerate(zip(*rpn(features), anchors)):
        scores = logits.permute(0, 2, 3, 1).flatten(1).sigmoid()
        deltas = deltas.permute(0, 2, 3, 1).reshape(scores.shape[0], -1, 4)
        boxes = decoded(rpn.bbox_coder, priors, deltas, limits)
        # Empty boxes fill a small level up, so that every top-k has one size.
        boxes = nn.functional.pad(boxes, (0, 0, 0, count))
        boxes, scores = _best(boxes, nn.functional.pad(scores, (0, count)), count)
        sides = (boxes[..., 2:] - boxes[..., :2]).min(2, keepdim=True)[0]
        scores, large = scores[..., None], (sides > settings.get("min_bbox_size", -1)).float()
        levels.append(torch.cat([boxes, scores, torch.full_like(scores, level)], 2) * large)
    most = min(settings.max_per_img, count * len(levels))
    return best_after_nms(torch.cat(levels, 1), settings.nms.iou_threshold, most)


def _best(boxes: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """An RPN with one level keeps more than TensorRT's TopK can, which is MAX_ROWS."""
    if count > MAX_ROWS:
        scores = scores[..., None]
        return best_after_nms(torch.cat([boxes, scores, torch.zeros_like(scores)], 2), 1, count)
    scores, order = scores.topk(count, 1)
    return boxes.gather(1, order[..., None].expand(-1, -1, 4)), scores


def best_after_nms(table: Tensor, iou: float, count: int) -> tuple[Tensor, Tensor]:
    """Boxes [N, count, 4] and scores, best first and then zeros, from one decoding node.

    Each row of `table` [N, rows, 6] is a box's corners, its score and its group. NMS is within a
    group, and a box whose score is 0 takes no part.
    """
    settings = {"head": HEADS.index("yolo-end2end"), "max_detections": int(count)}
    boxes, scores, *_ = emit.outputs(Decode.op, [table], {**settings, "iou": float(iou)})
    return boxes, scores


def _pooled(extractor: SingleRoIExtractor, features: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Every box is pooled from every level, and as a small one from those that are not its own."""
    images = torch.arange(boxes.shape[0]).float()[:, None, None].expand_as(boxes[..., :1])
    images, boxes = images.flatten(0, 1), boxes.flatten(0, 1)
    size = (boxes[:, 2:] - boxes[:, :2]) / extractor.finest_scale
    area, layers = size[:, :1] * size[:, 1:], extractor.roi_layers
    reaches = [torch.ones_like(area), *((area >= 4**i).float() for i in range(1, len(layers)))]
    parts = []
    for layer, feature, low, high in zip(layers, features, reaches, [*reaches[1:], 0]):
        own = low - high
        rois = torch.cat([images, own * boxes + (1 - own) * torch.tensor([0.0, 0, 8, 8])], 1)
        if is_named(layer, "RoIAlign") and layer.pool_mode == "avg":
            options = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
            pooled = roi_align(feature, rois, *options)
        else:
            pooled = layer(feature, rois)
        parts.append(pooled * own[..., None, None])
    return sum(parts[1:], parts[0])
