"""mmdet's detectors as functions of a batch of images, without data samples or post-processing."""

from __future__ import annotations

import inspect
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, Sequence
from unittest import mock

import torch
from torch import Tensor, nn

from trt_deform_export.patching import swap
from trt_deform_export.patching.introspection import is_a

from . import rcnn

if TYPE_CHECKING:
    from mmdet.models import BaseDetector
    from mmdet.models.dense_heads.base_dense_head import BaseDenseHead

#: A logit whose score is below any threshold in use.
_NOTHING = -30.0
_NO_MASKS = "The mask head is not exported: it runs on the boxes that are left after NMS."


class RawDetector(nn.Module):
    """Gives the heads' raw outputs for normalised images.

    The DETRs take a `pixel_mask` [N, H, W], which is 0 in the padding. Without it there is none.
    """

    def __init__(self, detector: BaseDetector) -> None:
        super().__init__()
        self.detector = detector
        self.training = detector.training
        if is_a(detector, "mmdet", "TwoStageDetector"):
            if not rcnn.is_plain(detector):
                print("Only the first stage is exported: the RoI head needs lists of proposals.")
            elif detector.with_mask:
                print(_NO_MASKS)

    def forward(self, x: Tensor, pixel_mask: Tensor | None = None) -> object:
        detector = self.detector
        if is_a(detector, "mmdet", "DetectionTransformer"):
            with nullcontext() if pixel_mask is None else _padded(detector, pixel_mask):
                scores, boxes = detector(x, _samples(x, 1), mode="tensor")[:2]
            scores, boxes = scores[-1], boxes[-1]  # of the last layer
            if is_a(detector, "mmdet", "DDQDETR"):  # only the queries that its NMS left count
                cache = detector.bbox_head.cache_dict
                distinct = cache["distinct_query_mask"][-1][:: cache["num_heads"], 0, :, None]
                scores = torch.where(distinct, scores, _NOTHING)
            return {"cls_scores": scores, "bbox_preds": boxes}
        if is_a(detector, "mmdet", "MaskFormer"):
            count = 1 if is_a(detector, "mmdet", "Mask2Former") else len(x)
            scores, masks = detector(x, _samples(x, count), mode="tensor")
            return {"cls_scores": scores[-1], "mask_preds": masks[-1]}
        if is_a(detector, "mmdet", "TwoStageDetector"):
            return _two_stages(detector, x)
        if is_a(detector, "mmdet", "SingleStageInstanceSegmentor"):
            return _instances(detector, x)
        if is_a(detector, "mmdet", "SingleStageDetector"):
            return _named(detector.bbox_head, detector(x, None, mode="tensor"))
        return detector(x, _samples(x, len(x)), mode="tensor")


def _padded(detector: BaseDetector, pixel_mask: Tensor) -> swap.Patch:
    """mmdet makes a DETR's mask from sizes in Python, and none in an export. It gets this one."""

    def resized(original: swap.Call, _: Tensor, **options: object) -> object:
        return original(1 - pixel_mask[None].float(), **options)

    def before(original: swap.Call, features: object, samples: Sequence[Any]) -> object:
        samples[0].set_metainfo({"img_shape": (0, 0)})
        with ExitStack() as stack:
            stack.enter_context(swap.member(torch.onnx, "is_in_onnx_export", lambda _: False))
            stack.enter_context(swap.member(nn.functional, "interpolate", resized))
            for name in ("detr", "deformable_detr"):  # whose loop over the batch fills that mask
                where = f"mmdet.models.detectors.{name}.range"
                stack.enter_context(mock.patch(where, lambda _: (), create=True))
            return original(features, samples)

    return swap.member(detector, "pre_transformer", before)


def _two_stages(detector: BaseDetector, x: Tensor) -> dict[str, object]:
    features = detector.extract_feat(x)
    outputs: dict[str, object] = {}
    if rcnn.is_plain(detector):
        outputs.update(rcnn.box_outputs(detector, features, rcnn.limits_of(x)))
    else:
        outputs["features"] = features
        if rcnn.is_named(getattr(detector, "rpn_head", None), "RPNHead"):
            outputs["rpn"] = _named(detector.rpn_head, detector.rpn_head(features))
    if is_a(detector, "mmdet", "TwoStagePanopticSegmentor") and detector.with_semantic_head:
        outputs["seg_preds"] = detector.semantic_head(features)["seg_preds"]
    return outputs


def _instances(detector: BaseDetector, x: Tensor) -> dict[str, object]:
    features, head = detector.extract_feat(x), detector.mask_head
    if not detector.with_bbox:  # SOLO
        return _named(head, head(features))
    outputs = _named(detector.bbox_head, detector.bbox_head(features))
    if hasattr(head, "protonet"):  # YOLACT
        outputs["prototypes"] = head.protonet(features[0])
    elif hasattr(head, "mask_feature_head"):  # CondInst, BoxInst
        outputs["mask_feat"] = head.mask_feature_head(features)
    return outputs


def _samples(inputs: Tensor, count: int) -> list[object]:
    from mmdet.structures import DetDataSample

    size = tuple(inputs.shape[-2:])
    sizes = dict.fromkeys(("img_shape", "pad_shape", "ori_shape", "batch_input_shape"), size)
    return [DetDataSample(metainfo={**sizes, "scale_factor": (1.0, 1.0)})] * count


def _named(head: BaseDenseHead, outputs: Sequence[object] | Tensor) -> dict[str, object]:
    """By the parameters of the head's predict_by_feat, to which mmdet gives them in order."""
    names = list(inspect.signature(head.predict_by_feat).parameters)
    if isinstance(outputs, tuple) and len(outputs) <= len(names):
        return dict(zip(names, outputs))
    return {"output": outputs}
