"""mmdet's dense heads and R-CNNs as the networks of whole detectors, which do their NMS."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from trt_deform.formats.detector import MAX_ROWS
from trt_deform.operators.decode import MAX_DETECTIONS
from trt_deform_export.graph.detector import candidates
from trt_deform_export.graph.detector.candidates import BOXES, FACTORS, SCORES
from trt_deform_export.graph.detector.source import Source
from trt_deform_export.patching.introspection import is_a

from . import coders, dense, rcnn
from .dense import owner

#: Of an R-CNN's proposals times its classes squared, which is what NMS takes on the CPU.
_MOST_SCORES = 1 << 28


class CandidateNetwork(nn.Module):
    """Gives what `graph.detector.candidates` reads.

    Args:
        step: mmdet cuts boxes off at the image's sides, rounded up to a multiple of this. With
            0, at the input's.
    """

    def __init__(self, detector: Any, step: int) -> None:
        super().__init__()
        self.detector, self.step = detector, step
        self.training = detector.training

    def forward(self, x: Tensor, pixel_mask: Tensor | None = None) -> dict[str, Tensor]:
        detector, features = self.detector, self.detector.extract_feat(x)
        if _is_yolox(detector):
            return {BOXES: dense.yolox_table(detector.bbox_head, features)}
        limits = whole = rcnn.limits_of(x)
        if pixel_mask is not None:
            edges = pixel_mask[:, :1].float().sum(2), pixel_mask[:, :, :1].float().sum(1)
            frame = torch.stack(edges * 2, 2).clamp(min=1)
            limits = frame if self.step == 1 else (frame / self.step).ceil() * self.step

        def placed(boxes: Tensor) -> Tensor:
            """Given a pixel mask, the decoding takes the whole input to stand for the frame."""
            return boxes if pixel_mask is None else boxes * (whole / frame)

        if is_a(detector, "mmdet", "TwoStageDetector"):
            found, head = rcnn.box_outputs(detector, features, limits), rcnn.last_head(detector)
            rows, classes = found["proposals"].shape[1], head.num_classes
            deltas = found["bbox_preds"].reshape(x.shape[0], rows, -1, 4)
            proposals, limits = found["proposals"][:, :, None], limits[..., None, :]
            boxes = placed(coders.decoded(head.bbox_coder, proposals, deltas, limits).flatten(1, 2))
            boxes = boxes.reshape(deltas.shape).expand(-1, -1, classes, -1)
            used = found["proposal_scores"].sign()[..., None]
            return {BOXES: boxes, SCORES: dense.activated(head, found["cls_scores"], False) * used}
        outputs = {}
        for number, level in enumerate(dense.levels(detector.bbox_head, features, limits)):
            boxes = placed(level.boxes)
            boxes = torch.cat([coders.centres(boxes), boxes[..., 2:] - boxes[..., :2]], 2)
            parts = {SCORES: level.scores, BOXES: boxes, FACTORS: level.factors}
            outputs.update({f"{n}_{number}": part for n, part in parts.items() if part is not None})
        return outputs


def objection(detector: Any) -> str:
    """Why a whole detector cannot give this one's boxes, and what would help; empty if it can."""
    if owner(detector, "predict") not in ("SingleStageDetector", "TwoStageDetector"):
        return f"{owner(detector, 'predict')} makes its prediction in a way of its own"
    two_stages = is_a(detector, "mmdet", "TwoStageDetector")
    if two_stages and not rcnn.is_plain(detector):
        rpn, roi = (type(getattr(detector, f"{n}_head", None)).__name__ for n in ("rpn", "roi"))
        return (
            "only a standard or cascade RoI head with a SingleRoIExtractor, after an RPNHead with "
            f"nms_pre and plain NMS, can be given fixed shapes, and this is {roi} after {rpn}"
        )
    head, options = _head_and_options(detector)
    own = {"BBoxHead"} if two_stages else {"BaseDenseHead"}
    steps = "predict", "predict_by_feat", "_bbox_post_process"
    kind = owner(head, "_predict_by_feat_single")
    if {owner(head, step) for step in steps} - {"", "YOLOXHead", *own} or (
        kind not in (*dense.KINDS, *own) or not getattr(head, "with_reg", True)
    ):
        return f"its {type(head).__name__} decodes boxes in a way of its own"
    coder = type(getattr(head, "bbox_coder", None)).__name__
    if kind in (*own, "GFLHead") and not _is_yolox(detector) and coder not in coders.DECODERS:
        return f"its {coder} is none of {', '.join(coders.DECODERS)}"
    nms = dict(options.get("nms") or {})
    if nms.get("type", "nms") != "nms" or not {"iou_threshold"} <= nms.keys() <= rcnn.NMS_SETTINGS:
        return (
            f"its test_cfg has nms={nms}, and a whole detector has plain NMS within each class, "
            "which is nms=dict(type='nms', iou_threshold=0.5)"
        )
    if two_stages:
        if detector.rpn_head.test_cfg.max_per_img * head.num_classes**2 > _MOST_SCORES:
            return f"its proposals times the square of its classes exceed {_MOST_SCORES:,}"
    elif not _is_yolox(detector):
        if not 0 < options.get("nms_pre", -1) <= MAX_DETECTIONS:
            return f"its test_cfg needs an nms_pre from 1 to {MAX_DETECTIONS:,}"
        if options.get("min_bbox_size", -1) > 0:
            return "its test_cfg needs a min_bbox_size of 0, since a frame's scale varies"
    return ""


def describe(detector: Any, step: int, source: Source) -> None:
    """Give `source` the decoding of a detector against which there is no objection."""
    (head, options), fields = _head_and_options(detector), source.fields
    fields.setdefault("classes", list(map(str, range(head.num_classes))))
    fields.update(iou=options.nms.iou_threshold, threshold=options.get("score_thr", 0), clip=False)
    if _is_yolox(detector):
        source.heads, source.outputs = ["yolo"], [BOXES]
        return
    most, kind = options.get("max_per_img", -1), owner(head, "_predict_by_feat_single")
    fields["max_detections"] = most if most > 0 else MAX_ROWS
    source.heads, source.outputs = [candidates.HEAD], [candidates.TABLE]
    source.candidates, source.reads_mask = candidates.Every(), step > 0 and kind != "TOODHead"
    if kind in ("FoveaHead", "RepPointsHead") or head.bbox_coder.clip_border:
        fields["clip"] = source.reads_mask and step == 1  # or rounding would take them outside
    if kind != "BBoxHead":
        before = 0.0
        if dense.may_have_factors(head):  # they come after the threshold
            before, fields["threshold"] = float(fields["threshold"]), 0
        drops_empty = options.get("min_bbox_size", -1) == 0
        source.candidates = candidates.BestOfLevels(options.nms_pre, before, drops_empty)


def _head_and_options(detector: Any) -> tuple[Any, Any]:
    if is_a(detector, "mmdet", "TwoStageDetector"):
        return rcnn.last_head(detector), detector.roi_head.test_cfg or {}
    return detector.bbox_head, detector.bbox_head.test_cfg or {}


def _is_yolox(detector: Any) -> bool:
    return owner(getattr(detector, "bbox_head", None), "predict_by_feat") == "YOLOXHead"
