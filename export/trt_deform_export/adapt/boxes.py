"""mmcv's RoIAlign and NMS, as the standard nodes that TensorRT reads as mmcv computes them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping

import torch
from torch import Tensor

from trt_deform.errors import ExportError
from trt_deform_export.ops.functional import Pair

from .convolutions import both
from .methods import is_captured

if TYPE_CHECKING:
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

#: TensorRT's NMS considers only this many of the best boxes.
_MAX_BOXES = 5000
_LOWEST = torch.finfo(torch.float32).min
_AFTERWARDS = "Return the boxes and scores, and suppress them after the engine."
_NMS_OPTIONS = {"iou_threshold", "offset", "score_threshold", "max_num"}


def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> Tensor:
    from torchvision import ops

    size, ratio, scale = both(output_size), max(int(sampling_ratio), 0), float(spatial_scale)
    if pool_mode == "max" and ratio:
        # ONNX's "max" is of each sample's four weighted corners, so each sample gets its own bin.
        samples = ops.roi_align(input, rois, [ratio * n for n in size], scale, 1, bool(aligned))
        return torch.max_pool2d(samples, [ratio, ratio])
    if pool_mode != "avg":
        raise ExportError(
            f"roi_align with pool_mode={pool_mode!r} and sampling_ratio={ratio} has no ONNX form.",
            "Use pool_mode='avg', or 'max' with a sampling_ratio above 0.",
        )
    pooled = ops.roi_align(input, rois, size, scale, ratio, bool(aligned))
    if ratio or not aligned:
        return pooled
    # An empty box, as padding is, has no samples. mmcv gives 0 for it, and TensorRT NaN.
    corners = rois[:, 1:] * scale - 0.5
    sides = (corners[:, 2:] - corners[:, :2]).ceil().long()  # what becomes an integer stays FP32
    filled = (sides[:, 0] > 0) & (sides[:, 1] > 0)
    return torch.where(filled.reshape(-1, 1, 1, 1), pooled, 0.0)


def nms(
    bboxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> Tensor:
    if offset:  # sides are x2 - x1 + 1
        bboxes = bboxes + torch.tensor([0.0, 0.0, 1.0, 1.0])
    # Without a threshold, TensorRT would drop the scores that are not positive.
    least = float(score_threshold) if score_threshold > 0 else _LOWEST
    options = float(iou_threshold), least, int(max_num)
    if torch.jit.is_tracing():
        return _TracedNms.apply(bboxes, scores, *options)
    kept = _suppress(bboxes, scores, *options)
    if not is_captured() and len(kept) and (scores > scores[kept[-1]]).sum() >= _MAX_BOXES:
        raise ExportError(
            f"nms keeps boxes beyond the best {_MAX_BOXES}, which are all that TensorRT considers.",
            f"Raise score_threshold, lower max_num, or pass it fewer boxes. Or: {_AFTERWARDS}",
        )
    return kept


def nms_by_class(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, float | str] | None,
    class_agnostic: bool,
) -> tuple[Tensor, Tensor]:
    """In one step: the original's loop over the classes, for many boxes, gives the same."""
    if nms_cfg is None:
        kept = scores.sort(descending=True)[1]
    else:
        if nms_cfg.get("type", "nms") != "nms":
            raise ExportError(f"TensorRT has no {nms_cfg['type']}.", _AFTERWARDS)
        given = {"iou_threshold" if key == "iou_thr" else key: nms_cfg[key] for key in nms_cfg}
        options = {key: float(given[key]) for key in _NMS_OPTIONS & given.keys()}
        apart = boxes
        if not nms_cfg.get("class_agnostic", class_agnostic):
            apart = boxes + (idxs.to(boxes) * (boxes.max() + 1))[:, None]
        kept = nms(apart, scores, **options)  # type: ignore[arg-type]
    return torch.cat([boxes[kept], scores[kept][:, None]], 1), kept


def _suppress(boxes: Tensor, scores: Tensor, overlap: float, least: float, most: int) -> Tensor:
    from torchvision import ops

    rows = (scores > least).nonzero()[:, 0]
    kept = ops.nms(boxes[rows], scores[rows], overlap)
    return rows[kept[:most] if most > 0 else kept]


class _TracedNms(torch.autograd.Function):
    """One node with all three limits, so that only one size depends on the values."""

    @staticmethod
    def forward(
        _: object, boxes: Tensor, scores: Tensor, overlap: float, least: float, most: int
    ) -> Tensor:
        return _suppress(boxes, scores, overlap, least, most)

    @staticmethod
    def symbolic(
        graph: GraphContext,
        boxes: torch.Value,
        scores: torch.Value,
        overlap: float,
        least: float,
        most: int,
    ) -> torch.Value:
        def constant(value: object) -> torch.Value:
            return graph.op("Constant", value_t=torch.tensor(value))

        if graph.opset < 16:
            raise ExportError("TensorRT 8.2 pads the result of NMS to a fixed size.", _AFTERWARDS)
        found = graph.op(
            "NonMaxSuppression",
            graph.op("Unsqueeze", boxes, constant([0])),
            graph.op("Unsqueeze", scores, constant([0, 1])),
            constant([most if most > 0 else _MAX_BOXES]),
            constant([overlap]),
            constant([least]),
        )
        return graph.op("Gather", found, constant(2), axis_i=1)
